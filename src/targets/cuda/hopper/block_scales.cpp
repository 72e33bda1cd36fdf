// Offers kernels/hopper_block_scales.cuh: a launch that rounds the activations to fp8, and then the GEMM of
// their codes by the weights' own.
#include "targets/cuda/hopper/block_scales.h"

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/gemm.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::cuda {
namespace {

constexpr std::int64_t scale_block = 128;
/// With no more, reading the weights is what takes the time.
constexpr std::int64_t most_plain_rows = 128;

/// Each warpgroup holds one slab's sums beside its accumulators, and scales them while another multiplies.
constexpr GemmTiling shapes[] = {
    {256, 128, 2, 1, 1}, {192, 128, 3, 1, 1}, {128, 128, 2, 1, 1}, {64, 128, 1, 1, 2}};

gpu::Kernel rounding_kernel(const Schedule& schedule, const View& rows, const View& codes,
                            const View& scales) {
  constexpr int threads = 256;
  gpu::KernelWriter writer(schedule);
  const std::vector<std::string> members = {writer.pointer(rows),
                                            writer.argument(rows.strides[0]),
                                            writer.narrow_argument(rows.shape[0]),
                                            writer.divisor(scales.shape[0]),
                                            writer.pointer(codes),
                                            writer.pointer(scales)};
  gpu::Kernel kernel =
      writer.finish("hopper_round_blocks", text(R"(#include "kernels/hopper_block_scales.cuh"
INGOT_KERNEL({0}, 1) {{
  BlockRounding<{1}>{{{2}}}.run<{0}>();
}}
)",
                                                threads, gpu::storage_type(rows.dtype), join(members)));
  kernel.grid = [count = product(scales.shape)](Bindings bindings) {
    return gpu::Grid{divide_up(count.evaluate(bindings), threads / 8), 1, 1};
  };
  kernel.threads = threads;
  return kernel;
}

bool has_block_scales(const WeightEncoding& encoding) {
  return encoding.code == DType::f8e4m3fn && encoding.rounds_activations && !encoding.has_zeros &&
         encoding.zero == 0 && encoding.group_k == scale_block && encoding.group_n % scale_block == 0;
}

}  // namespace

std::vector<gpu::Candidate> block_scaled_candidates(const gpu::StepRequest& request) {
  const Step& step = request.step;
  const auto* matmul = std::get_if<op::MatMul>(&step.op.value());
  if (matmul == nullptr || !matmul->encoding || !has_block_scales(*matmul->encoding)) return {};
  const View& a = step.inputs[0];
  const Dim m = product(std::span(a.shape).first(a.rank() - 1));
  const Dim& k = a.shape.back();
  const std::optional<View> rows = reshaped(a, {m, k});
  if (size_of(a.dtype) != 2 || !k.is_constant() || k.sample() % scale_block != 0 || !rows ||
      !decide_less(most_plain_rows, m) || !is_mappable(*rows) ||
      !gpu::fits_32_bits(m * (k.sample() / scale_block)))
    return {};

  const auto plain = std::make_shared<Step>(step);
  View weights = transposed(step.inputs[1], std::array{1, 0});
  weights.dtype = DType::f8e4m3fn;
  plain->op = op::MatMul{matmul->result};
  plain->inputs = {request.schedule.add_scratch({DType::f8e4m3fn, a.shape}, row_major_order(a.rank())),
                   weights};
  const gpu::StepRequest of_codes = {request.schedule, *plain, request.chip, request.allow_tf32};
  std::optional<GemmProblem> problem = gemm_problem(of_codes);
  if (!problem || !reads_weights_in_place(*problem)) return {};
  const View scales =
      request.schedule.add_scratch({DType::f32, {k.sample() / scale_block, m}}, row_major_order(2));
  problem->block_scales = {scales, step.inputs[2], matmul->encoding->group_n};

  std::vector<GemmTiling> tilings;
  for (GemmTiling tiling : shapes) {
    tilings.push_back(tiling);
    tiling.multicast = true;
    if (tiling.blocks == 1 && m.sample() > 4 * tiling.m) tilings.push_back(tiling);
  }
  std::vector<gpu::Candidate> candidates =
      gemm_candidates(of_codes, *problem, PackedWeights(request.schedule, *problem), tilings);
  const double rounding = 2 + 3e6 * static_cast<double>((m * k).sample()) / request.chip.bytes_per_second;
  for (gpu::Candidate& candidate : candidates) {
    candidate.name += ", scaled by blocks";
    candidate.microseconds = 1.1 * candidate.microseconds + rounding;
    // The candidate refers to `plain`, which this keeps alive.
    candidate.build = [request, plain, rows = *rows, scales, multiply = std::move(candidate.build)] {
      std::vector<gpu::Launch> launches = multiply();
      launches.insert(launches.begin(), rounding_kernel(request.schedule, rows, plain->inputs[0], scales));
      return launches;
    };
  }
  return candidates;
}

}  // namespace ingot::cuda
