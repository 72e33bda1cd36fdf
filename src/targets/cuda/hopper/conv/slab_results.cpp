#include "targets/cuda/hopper/conv/slab_results.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <variant>

#include "base/check.h"
#include "targets/cuda/hopper/results.h"

namespace ingot::cuda {

std::optional<GemmProblem> as_plain_gemm(const Step& step, const Schedule& schedule) {
  const auto* matmul = step.op ? std::get_if<op::MatMul>(&*step.op) : nullptr;
  const bool is_product =
      matmul != nullptr ? !matmul->encoding : step.op && std::holds_alternative<op::Conv>(*step.op);
  if (!is_product || step.fused.is_paired || step.extras || size_of(step.inputs[0].dtype) > 2)
    return std::nullopt;
  const std::optional<GemmProblem> gemm = gemm_problem(step, schedule);
  // A large matrix keeps its one layout.
  return gemm && !reads_weights_in_place(*gemm) ? gemm : std::nullopt;
}

int stored_run(const Fused& epilogue, std::int64_t n) {
  constexpr int long_run = 2 * usual_run;
  const auto stores_bytes = [](const Store& store) { return size_of(store.view.dtype) == 1; };
  return n % (std::int64_t{4} * long_run) == 0 && std::ranges::all_of(epilogue.stores, stores_bytes)
             ? long_run
             : usual_run;
}

int column_entry_bytes(const Fused& epilogue, const gpu::MatrixAxes& axes, int width) {
  // Twice the values' size leaves room for any padding between them.
  return static_cast<int>(round_up(std::max(2 * width * gpu::bytes_per_column(epilogue, axes), 1), 16));
}

}  // namespace ingot::cuda
