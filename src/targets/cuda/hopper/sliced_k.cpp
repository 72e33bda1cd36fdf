#include "targets/cuda/hopper/sliced_k.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/check.h"
#include "schedule/instruction_builder.h"

namespace ingot::cuda {
namespace {

using Kind = Instruction::Kind;

/// The step's epilogue as a loop, each of whose results is a sum over the slices of `sums` [slices * m, n].
Fused adding_loop(Fused epilogue, const GemmProblem& problem, const View& sums, int slices) {
  DType result = DType::f32;
  for (Instruction& instruction : epilogue.instructions) {
    if (instruction.kind == Kind::result) result = std::exchange(instruction.dtype, DType::f32);
  }
  AxisOrder order = problem.axes.rows;
  order.push_back(problem.axes.column);
  Fused loop =
      standalone_epilogue(epilogue, dense_view(sums.buffer, {DType::f32, result_shape(epilogue)}, order));
  InstructionBuilder code(loop);
  std::vector<int> numbers;
  for (Instruction& instruction : std::exchange(loop.instructions, {})) {
    renumber_reads(instruction, numbers);
    int number = code.append(instruction);
    const bool is_result = instruction.kind == Kind::load && instruction.view.buffer == sums.buffer;
    for (int slice = 1; is_result && slice < slices; ++slice) {
      instruction.view.offset += problem.m * problem.n;
      number = code.map(Fn::add, {number, code.append(instruction)});
    }
    // It is held as a float32 whatever its type.
    if (is_result) loop.instructions[number].dtype = result;
    numbers.push_back(number);
  }
  for (Store& store : loop.stores) store.value = numbers[store.value];
  return loop;
}

}  // namespace

void add_sliced_tilings(GemmTiling tiling, const GemmProblem& problem, const gpu::Chip& chip,
                        std::vector<GemmTiling>& tilings) {
  constexpr std::int64_t most_slices = 16;
  constexpr std::int64_t fewest_k_tiles = 8;
  if (tiling.tf32x3 || tiling.blocks > 1 || tiling.pingpong_groups > 1 || !is_float(problem.inputs.dtype))
    return;
  const std::int64_t m_tiles = divide_up(problem.m.sample(), tiling.m);
  const std::int64_t tiles = m_tiles * divide_up(problem.n, tiling.n);
  tiling.slices =
      static_cast<int>(std::min({chip.sms / tiles, problem.k_tiles() / fewest_k_tiles, most_slices}));
  tiling.multicast = m_tiles % 2 == 0;
  if (tiling.slices > 1) tilings.push_back(tiling);
}

std::vector<gpu::Launch> sliced_launches(
    const gpu::StepRequest& request, const GemmProblem& problem, const GemmTiling& tiling,
    const std::function<gpu::Kernel(const gpu::StepRequest&, const GemmProblem&)>& write) {
  // The sums take scratch in proportion to the rows, so many more of those get a plan of their own.
  decide_less(problem.m, 4 * round_up(problem.m.sample(), tiling.m));
  const View sums =
      request.schedule.add_scratch({DType::f32, {problem.m * tiling.slices, problem.n}}, row_major_order(2));
  const Step step = {
      .op = request.step.op,
      .inputs = request.step.inputs,
      .fused = {.shape = sums.shape, .instructions = {{.kind = Kind::result}}, .stores = {{0, sums}}}};
  GemmProblem plain = problem;
  plain.axes = {.rows = {0}, .column = 1};
  plain.column_bytes = 0;
  std::vector<gpu::Launch> launches = gpu::loop_launches(
      adding_loop(request.step.fused, problem, sums, tiling.slices), request.schedule, request.chip);
  launches.insert(launches.begin(), write({request.schedule, step, request.chip, request.allow_tf32}, plain));
  return launches;
}

}  // namespace ingot::cuda
