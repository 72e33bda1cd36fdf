// Scatter as a copy of the input and then kernels/loops/scatter.cuh, and Update as that kernel alone. Many
// indices that may repeat are first sorted stably, which makes the updates of one row neighbours.
#include <algorithm>

#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

constexpr int threads = 128;

/// Whether sorting the indices costs less than having every thread search them all.
bool sorting_pays(const Dim& count, const Dim& columns) {
  constexpr int most_unsorted = 256;
  constexpr int most_comparisons = 1 << 25;
  const std::int64_t few = std::min<std::int64_t>(count.sample(), most_unsorted);
  return columns.sample() > most_comparisons / (few * few) || decide_less(most_unsorted, count);
}

bool is_distinct(const Step& step) {
  const auto* scatter = std::get_if<op::Scatter>(&step.op.value());
  return scatter != nullptr ? scatter->distinct : std::get<op::Update>(*step.op).distinct;
}

/// Defines `Scatter`. If there is an `order`, the targets are sorted.
std::string scatter_source(KernelWriter& writer, const Step& step, const View& targets, const View* order) {
  const auto* scatter = std::get_if<op::Scatter>(&step.op.value());
  const View& updates = step.inputs[2];
  const View& output = step.outputs[0];
  std::string members = order != nullptr ? accessor("order", writer.pointer(*order)) : "";
  members += accessor("targets", writer.pointer(targets));
  members += accessor("updates", writer.pointer(updates));
  members += accessor("output", writer.pointer(output));
  members += accessor("count", writer.argument(targets.shape[0]));
  members += accessor("columns", writer.size(updates.shape[1]));
  if (scatter == nullptr) {
    members += accessor("rows", writer.argument(floor_div(product(output.shape), updates.shape[1])));
    members += accessor("logged_rows", writer.pointer(step.outputs[1]));
    members += accessor("replaced", writer.pointer(step.outputs[2]));
  }
  return text(R"({}#include "kernels/loops/scatter.cuh"

struct Scatter {{
  using Type = {};
  using Combine = {};
  static constexpr int threads = {}, width = {};
  static constexpr bool sorted = {}, distinct = {}, keeps_undo_log = {};
{}}};
)",
              include_for(output.dtype), storage_type(output.dtype),
              scatter != nullptr && scatter->combine ? combine_type(*scatter->combine) : "loops::Replace",
              threads, update_width(step), order != nullptr, is_distinct(step), scatter == nullptr, members);
}

}  // namespace

int update_width(const Step& step) {
  const View& output = step.outputs[0];
  // An Update's outputs start their buffers, so their rows are aligned if those of the updates are.
  const int width = vector_width(step.inputs[2], 1, 16 / static_cast<int>(size_of(output.dtype)));
  return std::holds_alternative<op::Scatter>(step.op.value()) ? vector_width(output, 1, width) : width;
}

std::string update_source(KernelWriter& writer, const Step& step) {
  return scatter_source(writer, step, step.inputs[1], nullptr);
}

std::vector<Launch> scatter_launches(const StepRequest& request) {
  const Step& step = request.step;
  Schedule& schedule = request.schedule;
  const View& indices = step.inputs[1];
  const Dim count = indices.shape[0];
  const Dim columns = step.inputs[2].shape[1];
  std::vector<Launch> launches;
  if (std::holds_alternative<op::Scatter>(step.op.value()))
    launches = loop_launches(copy_loop(step.inputs[0], step.outputs[0]), schedule, request.chip);

  KernelWriter writer(schedule);
  std::string body;
  if (!is_distinct(step) && sorting_pays(count, columns)) {
    const View targets = schedule.add_scratch({DType::i64, {count}}, {0});
    const View order = schedule.add_scratch({DType::i64, {count}}, {0});
    for (Launch& launch : sort_launches(request, indices, targets, order, /*descending=*/false)) {
      launches.push_back(std::move(launch));
    }
    body = scatter_source(writer, step, targets, &order);
  } else {
    body = scatter_source(writer, step, indices, nullptr);
  }
  launches.emplace_back(
      with_grid(writer.finish("scatter", body + entry_point(threads, "Scatterer<Scatter>::run")), threads,
                ceil_div(count * floor_div(columns, update_width(step)), threads)));
  return launches;
}

}  // namespace ingot::gpu
