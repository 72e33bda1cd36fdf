#include "targets/cuda/hopper/costs.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "targets/gpu/codegen/tile.h"

namespace ingot::cuda {

double wgmma_clocks(int n) { return std::max(n / 2.0, 16 + n / 4.0); }

double epilogue_clocks(const Fused& epilogue, int results, int warpgroups) {
  // A SiLU that is bound for 8 bits is one tanh.
  const bool is_rough =
      std::ranges::all_of(epilogue.stores, [](const Store& store) { return size_of(store.view.dtype) == 1; });
  double instructions = 1;
  const std::vector<bool> is_data = gpu::following_data(epilogue);
  for (std::size_t i = 0; i < is_data.size(); ++i) {
    const Instruction& instruction = epilogue.instructions[i];
    if (instruction.kind == Instruction::Kind::result || !is_data[i]) continue;
    const bool is_costly = instruction.kind == Instruction::Kind::map && instruction.fn >= Fn::sqrt &&
                           instruction.fn <= Fn::gelu_tanh;
    instructions += !is_costly ? 0.75 : is_rough && instruction.fn == Fn::silu ? 3 : 10;
  }
  // One warp to a scheduler issues at about half the rate of two.
  return results / 128.0 * instructions * (warpgroups == 1 ? 1.8 : 1.2);
}

double split_k_clocks(int n, int splits, double blocks, const gpu::Chip& chip) {
  // On over half of the SMs, the blocks meet the next kernel's as those load their weights.
  const double crowding = 2 * blocks > chip.sms ? 500 : 0;
  return splits > 1 ? 300 + 2.5 * n * splits + crowding : 0;
}

double launch_and_run_microseconds(double clocks, int blocks, const gpu::StepRequest& request) {
  constexpr double clocks_per_microsecond = 1700;
  constexpr double launch_microseconds = 2.2;
  const double compute = clocks / clocks_per_microsecond;
  const double memory =
      1e6 * static_cast<double>(work_of(request.step, request.schedule.symbols->samples()).bytes) /
      request.chip.bytes_per_second;
  return launch_microseconds + (blocks == 1 ? 0.6 : 0) + std::max(compute, memory) +
         0.15 * std::min(compute, memory);
}

}  // namespace ingot::cuda
