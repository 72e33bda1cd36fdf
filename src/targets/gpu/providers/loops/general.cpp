// Sends each step that is no GEMM, convolution or attention to its kernel family. Only row reductions have
// several candidates to tune; the rest are modelled by their memory traffic.
#include <algorithm>

#include "base/check.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

std::vector<Candidate> loop_candidates(const Fused& loop, Schedule& schedule, const Chip& chip) {
  return loop.reduced_rank > 0 ? row_candidates(loop, schedule, chip)
                               : pointwise_candidates(loop, schedule, chip);
}

std::vector<Launch> operator_launches(const StepRequest& request) {
  const Op& op = request.step.op.value();
  if (std::holds_alternative<op::Pool>(op)) return pool_launches(request);
  if (std::holds_alternative<op::Scan>(op)) return scan_launches(request);
  if (std::holds_alternative<op::Compact>(op)) return compact_launches(request);
  if (std::holds_alternative<op::Scatter>(op) || std::holds_alternative<op::Update>(op))
    return scatter_launches(request);
  if (std::holds_alternative<op::Nms>(op)) return nms_launches(request);
  const Step& step = request.step;
  return sort_launches(request, step.inputs[0], step.outputs[0], step.outputs[1],
                       std::get<op::Sort>(op).descending);
}

}  // namespace

Kernel with_grid(Kernel kernel, int threads, const Dim& blocks, std::int64_t parts) {
  kernel.threads = threads;
  kernel.grid = [blocks, parts](Bindings bindings) { return Grid{blocks.evaluate(bindings), parts, 1}; };
  return kernel;
}

std::int64_t planned_length(const Dim& length, std::int64_t least_if_symbolic) {
  return length.is_constant() ? length.sample() : std::max(length.sample(), least_if_symbolic);
}

void guard_growth(const Dim& cost, std::int64_t harmless) {
  constexpr std::int64_t most_growth = 64;
  decide_less(cost, std::max(harmless, checked_mul(cost.sample(), most_growth)));
}

std::string entry_point(int threads, std::string_view function) {
  return text("\nINGOT_KERNEL({}, 1) {{ loops::{}(args); }}\n", threads, function);
}

std::string accessor(std::string_view name, std::string_view value) {
  return text("  static INGOT_DEVICE auto {}(const Arguments& args) {{ return {}; }}\n", name, value);
}

std::vector<Candidate> general_candidates(const StepRequest& request) {
  const Step& step = request.step;
  if (!step.parts.empty()) return chain_candidates(request);
  if (!step.op) return loop_candidates(step.fused, request.schedule, request.chip);
  const Bindings samples = request.schedule.symbols ? request.schedule.symbols->samples() : Bindings();
  const double seconds = static_cast<double>(work_of(step, samples).bytes) / request.chip.bytes_per_second;
  return {{.name = name_of(*step.op),
           .microseconds = launch_microseconds + seconds * 1e6,
           .build = [request] { return operator_launches(request); }}};
}

std::vector<Launch> loop_launches(const Fused& loop, Schedule& schedule, const Chip& chip) {
  return loop_candidates(loop, schedule, chip).front().build();
}

}  // namespace ingot::gpu
