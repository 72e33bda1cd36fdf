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

}  // namespace

std::vector<Launch> scatter_launches(const StepRequest& request) {
  const auto* scatter = std::get_if<op::Scatter>(&request.step.op.value());
  const std::optional<Combine> combine = scatter != nullptr ? scatter->combine : std::nullopt;
  const bool distinct =
      scatter != nullptr ? scatter->distinct : std::get<op::Update>(*request.step.op).distinct;
  Schedule& schedule = request.schedule;
  const View& indices = request.step.inputs[1];
  const View& updates = request.step.inputs[2];
  const View& output = request.step.outputs[0];
  const Dim count = indices.shape[0];
  const Dim columns = updates.shape[1];
  std::vector<Launch> launches;
  if (scatter != nullptr)
    launches = loop_launches(copy_loop(request.step.inputs[0], output), schedule, request.chip);

  KernelWriter writer(schedule);
  std::string members;
  View targets = indices;
  const bool sorted = !distinct && sorting_pays(count, columns);
  if (sorted) {
    targets = schedule.add_scratch({DType::i64, {count}}, {0});
    const View order = schedule.add_scratch({DType::i64, {count}}, {0});
    for (Launch& launch : sort_launches(request, indices, targets, order, /*descending=*/false)) {
      launches.push_back(std::move(launch));
    }
    members += accessor("order", writer.pointer(order));
  }
  members += accessor("targets", writer.pointer(targets));
  members += accessor("updates", writer.pointer(updates));
  members += accessor("output", writer.pointer(output));
  members += accessor("count", writer.argument(count));
  members += accessor("columns", writer.argument(columns));

  if (scatter == nullptr) {
    members += accessor("logged_rows", writer.pointer(request.step.outputs[1]));
    members += accessor("replaced", writer.pointer(request.step.outputs[2]));
  }

  // An Update's outputs start their buffers, so their rows are aligned if those of the updates are.
  int width = vector_width(updates, 1, 16 / static_cast<int>(size_of(output.dtype)));
  if (scatter != nullptr) width = vector_width(output, 1, width);
  const std::string body =
      text(R"({}#include "kernels/loops/scatter.cuh"

struct Scatter {{
  using Type = {};
  using Combine = {};
  static constexpr int threads = {}, width = {};
  static constexpr bool sorted = {}, distinct = {}, keeps_undo_log = {};
{}}};
{})",
           include_for(output.dtype), storage_type(output.dtype),
           combine ? combine_type(*combine) : "loops::Replace", threads, width, sorted, distinct,
           scatter == nullptr, members, entry_point(threads, "Scatterer<Scatter>::run"));
  launches.emplace_back(with_grid(writer.finish("scatter", body), threads,
                                  ceil_div(count * floor_div(columns, width), threads)));
  return launches;
}

}  // namespace ingot::gpu
