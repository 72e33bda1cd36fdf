// With many rows a GEMM is bound by arithmetic, and a tile that dequantizes its own weights does so again for
// every tile along M. Dequantizing once costs a write and a read of the wide weights, and opens the step to
// a vendor's kernels for floats. The codes remain the only lasting copy.
#include "targets/gpu/providers/matrix/dequantized.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/check.h"
#include "targets/gpu/providers/matrix/gemm.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// Bounds the scratch. A vocabulary's matrix would take a gigabyte.
constexpr std::int64_t most_bytes = 256 << 20;

Kernel dequantizing_kernel(const StepRequest& request, const Gemm& gemm, const View& wide) {
  constexpr int threads = 256;
  constexpr int vectors = 4;
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, /*wide=*/false);
  const std::int64_t per_column = gemm.k.sample() / gemm.b.width;
  const std::int64_t count = gemm.n.sample() * per_column;
  const std::vector<std::string> arguments = {
      "EncodedWeights<Access, Index>" + source_text(gemm.b, request.step, sizes), writer.divisor(per_column),
      writer.narrow_argument(count), writer.pointer(wide)};
  Kernel kernel = writer.finish("dequantize_weights",
                                text(R"(#include "kernels/matrix/encoded_weights.cuh"

{}
INGOT_KERNEL({}, 1) {{
  {}
  dequantize_weights<{}, {}>({});
}}
)",
                                     access_text("Access", gemm.b, request.step), threads, sizes.definition(),
                                     threads, vectors, join(arguments, ",\n      ")));
  kernel.grid = [count](Bindings) { return Grid{divide_up(count, threads * vectors), 1, 1}; };
  kernel.threads = threads;
  return kernel;
}

}  // namespace

std::vector<Candidate> dequantized_candidates(const StepRequest& request, const KernelProvider& provider) {
  const auto* matmul = request.step.op ? std::get_if<op::MatMul>(&*request.step.op) : nullptr;
  if (matmul == nullptr || !matmul->encoding) return {};
  Gemm gemm = as_gemm(request);
  const DType type = gemm.a.dtype;
  const std::int64_t bytes = (gemm.n * gemm.k).sample() * static_cast<std::int64_t>(size_of(type));
  gemm.b.width = power_of_two_factor(gemm.k, std::min(gemm.b.width, full_width(type)));
  if (has_few_rows(gemm) || !is_static(Shape{gemm.n, gemm.k}) || bytes > most_bytes ||
      gemm.b.width < full_width(type))
    return {};

  const View wide = request.schedule.add_scratch({type, {gemm.k, gemm.n}}, {1, 0});
  const auto plain = std::make_shared<Step>(request.step);
  plain->op = op::MatMul{matmul->result};
  plain->has_interleaved_codes = false;
  plain->inputs = {request.step.inputs[0], wide};
  std::vector<Candidate> candidates =
      provider.candidates({request.schedule, *plain, request.chip, request.allow_tf32});
  const double moved =
      static_cast<double>(bytes) + weight_bytes(gemm) / static_cast<double>(gemm.batches.sample());
  for (Candidate& candidate : candidates) {
    candidate.name += ", dequantized first";
    candidate.microseconds += 2 * launch_microseconds + moved / (request.chip.bytes_per_second * 1e-6);
    // The candidate refers to `plain`, which this keeps alive.
    candidate.build = [request, gemm, plain, multiply = std::move(candidate.build)] {
      std::vector<Launch> launches = multiply();
      launches.insert(launches.begin(), dequantizing_kernel(request, gemm, plain->inputs[1]));
      return launches;
    };
  }
  return candidates;
}

}  // namespace ingot::gpu
