#include "schedule/schedule.h"

#include <algorithm>
#include <iterator>

#include "base/check.h"
#include "ir/matmul.h"
#include "schedule/blocked.h"
#include "schedule/epilogue_extras.h"

namespace ingot {
namespace {

/// The view as strides on `value` itself, if each of its axes stays within one axis of `value`.
std::optional<Weight> view_in_place(const Weight& value, const View& view) {
  const Extents dense = row_major_strides(value.shape());
  Extents reach(value.rank());
  std::int64_t offset = 0;
  for (int axis = 0; axis < value.rank(); ++axis) {
    reach[axis] = view.offset.sample() / dense[axis] % value.shape()[axis];
    offset += reach[axis] * value.strides()[axis];
  }
  Extents strides(view.rank());
  for (int i = 0; i < view.rank(); ++i) {
    const std::int64_t stride = view.strides[i].sample();
    if (stride == 0 || view.shape[i] == 1) continue;
    int axis = 0;
    while (axis < value.rank() && (value.shape()[axis] == 1 || stride % dense[axis] != 0)) ++axis;
    if (stride < 0 || axis == value.rank()) return std::nullopt;
    reach[axis] += (view.shape[i].sample() - 1) * (stride / dense[axis]);
    if (reach[axis] >= value.shape()[axis]) return std::nullopt;
    strides[i] = stride / dense[axis] * value.strides()[axis];
  }
  return value.strided(samples(view.shape), strides, offset);
}

/// Multiply-adds for each element of the step's result.
Dim depth_of(const Step& step) {
  if (is_matmul(*step.op)) return step.inputs[0].shape.back();
  return std::holds_alternative<op::Conv>(*step.op) ? product(std::span(step.inputs[1].shape).subspan(1)) : 0;
}

bool is_private(const Step& step, const View& view) {
  return std::ranges::find(step.private_buffers, view.buffer) != step.private_buffers.end();
}

/// The views that `list` gives for the parts of a region, and that other steps can see.
std::vector<const View*> shared_views(const Step& region, std::vector<const View*> (&list)(const Step&)) {
  std::vector<const View*> views;
  for (const Step& part : region.parts) {
    for (const View* view : list(part)) {
      if (!is_private(region, *view)) views.push_back(view);
    }
  }
  return views;
}

/// For a step that is `whole`, or a part of it.
std::int64_t bytes_moved(const Step& step, const Step& whole, Bindings bindings) {
  std::int64_t bytes = 0;
  const auto count = [&](const View& view, bool repeats) {
    if (is_private(whole, view)) return;
    bytes +=
        (repeats ? product(view.shape) : distinct_elements(view)).evaluate(bindings) * size_of(view.dtype);
  };
  if (step.op && std::holds_alternative<op::Update>(*step.op)) {
    // The new rows and the old are each read and written.
    count(step.inputs[2], false);
    return 4 * bytes;
  }
  if (const auto* paged = step.op ? std::get_if<op::PagedAttention>(&*step.op) : nullptr) {
    // The lengths are data. A cache that is not paged is taken to be full, and pages to hold only the new
    // tokens.
    for (const View* view : {&step.inputs[0], &step.outputs[0]}) count(*view, false);
    for (const View* view : {&step.inputs[1], &step.inputs[2]}) {
      View used = *view;
      if (paged->has_table) used.shape = {step.inputs[0].shape[0], view->shape[1], 1, view->shape[3]};
      count(used, true);
    }
    return bytes;
  }
  if (step.op && std::holds_alternative<op::EmbeddingBag>(*step.op)) {
    count({.dtype = step.inputs[0].dtype, .shape = {product(step.inputs[1].shape), step.inputs[0].shape[1]}},
          true);
    for (const View& input : std::span(step.inputs).subspan(1)) count(input, false);
    count(step.outputs[0], false);
    return bytes;
  }
  for (const View& input : step.inputs) count(input, false);
  if (step.op && std::holds_alternative<op::GroupedMatMul>(*step.op)) {
    // No more matrices are read than there are rows.
    const std::int64_t matrices = step.inputs[1].shape[0].evaluate(bindings);
    const std::int64_t unread =
        matrices - std::min(matrices, product(step.inputs.back().shape).evaluate(bindings));
    for (const View& weights : std::span(step.inputs).subspan(1, weight_operands(*step.op)))
      bytes -= distinct_elements(weights).evaluate(bindings) * size_of(weights.dtype) / matrices * unread;
  }
  for (const Instruction& instruction : step.fused.instructions) {
    if (instruction.kind == Instruction::Kind::load) count(instruction.view, instruction.index >= 0);
  }
  for (const View* view : writes_of(step)) count(*view, false);
  return bytes;
}

}  // namespace

View Schedule::add_scratch(const TensorType& type, const AxisOrder& order) {
  buffers.push_back({.bytes = type.elements() * static_cast<std::int64_t>(size_of(type.dtype))});
  return dense_view(static_cast<int>(buffers.size()) - 1, type, order);
}

View Schedule::add_constant(Weight value) {
  const TensorType type{value.dtype(), to_shape(value.shape())};
  buffers.push_back({.kind = Buffer::Kind::constant, .bytes = value.bytes(), .value = std::move(value)});
  return dense_view(static_cast<int>(buffers.size()) - 1, type);
}

Tensor Schedule::constant(const View& view) const {
  has_read_weights = true;
  return weight(view).read();
}

Weight Schedule::weight(const View& view) const {
  INGOT_CHECK(is_constant(view) && is_static(view.shape) && is_static(view.strides) &&
              view.offset.is_constant());
  const Weight& value = buffers[view.buffer].value;
  if (!value.is_dense()) {
    if (std::optional<Weight> in_place = view_in_place(value, view)) return *in_place;
  }
  return value.dense().strided(samples(view.shape), samples(view.strides), view.offset.sample());
}

const Step& main_part(const Step& step) {
  const auto found = std::find_if(step.parts.rbegin(), step.parts.rend(),
                                  [](const Step& part) { return part.op.has_value(); });
  return found != step.parts.rend() ? *found : step.parts.empty() ? step : step.parts.back();
}

std::vector<const View*> reads_of(const Step& step) {
  std::vector<const View*> views = shared_views(step, reads_of);
  for (const View& input : step.inputs) views.push_back(&input);
  for (const Instruction& instruction : step.fused.instructions) {
    if (instruction.kind == Instruction::Kind::load) views.push_back(&instruction.view);
  }
  if (step.extras) std::ranges::copy(reads_of(*step.extras), std::back_inserter(views));
  return views;
}

std::vector<const View*> writes_of(const Step& step) {
  std::vector<const View*> views = shared_views(step, writes_of);
  for (const View& output : step.outputs) views.push_back(&output);
  for (const Store& store : step.fused.stores) views.push_back(&store.view);
  if (step.extras) std::ranges::copy(writes_of(*step.extras), std::back_inserter(views));
  return views;
}

Work work_of(const Step& step, Bindings bindings) {
  Work work = {.bytes = step.parts.empty() ? bytes_moved(step, step, bindings) : 0};
  for (const Step& part : step.parts) {
    work.flops += work_of(part, bindings).flops;
    work.bytes += bytes_moved(part, step, bindings);
  }
  if (!step.op) return work;

  if (const auto* attention = std::get_if<op::Attention>(&*step.op)) {
    const Shape& q = step.inputs[0].shape;
    const Shape& v = step.inputs[2].shape;
    const bool is_triangular = attention->causal_offset && q[2] == v[2];
    work.flops = (is_triangular ? 1 : 2) * (q[0] * q[1] * q[2] * v[2] * (q[3] + v[3])).evaluate(bindings);
  } else if (std::holds_alternative<op::Recurrent>(*step.op)) {
    work.flops = 2 * (product(step.inputs[0].shape) * step.inputs[1].shape[2]).evaluate(bindings);
  } else if (blocked::takes(*step.op)) {
    work.flops = static_cast<std::int64_t>(blocked::flops_of(step, bindings));
  } else {
    work.flops = 2 * (product(result_shape(step.fused)) * depth_of(step)).evaluate(bindings);
  }
  return work;
}

std::string describe(const Step& step) {
  if (!step.parts.empty()) return text("{} in a region of {}", describe(main_part(step)), step.parts.size());
  if (!step.op) {
    return text("{} {}{}", step.fused.reduced_rank > 0 ? "rows" : "loop", step.fused.stores[0].view.dtype,
                step.fused.shape);
  }
  const View& first = step.inputs[0];
  const WeightEncoding* encoding = weight_encoding(*step.op);
  const std::string codes = encoding != nullptr ? text("{} codes in ", encoding->code) : "";
  return text("{} {}{}{}", name_of(*step.op), first.dtype, first.shape,
              step.inputs.size() > 1 ? text(" by {}{}", codes, step.inputs[1].shape) : "");
}

std::string to_string(const Step& step) {
  std::string name = step.name;
  std::ranges::replace(name, '\n', ' ');
  std::string out = text("{}  # {}\n",
                         step.op              ? to_string(*step.op)
                         : step.parts.empty() ? "loop"
                                              : "region",
                         name);
  for (const Step& part : step.parts) out += "part: " + to_string(part);
  for (const View& input : step.inputs) out += text("  from {}\n", input);
  for (const View& output : step.outputs) out += text("  to {}\n", output);
  if (!step.fused.stores.empty()) out += to_string(step.fused);
  return step.extras ? out + to_string(*step.extras) : out;
}

std::string to_string(const Schedule& schedule) {
  constexpr const char* kinds[] = {"input", "output", "constant", "scratch", "counters"};
  std::string out;
  for (std::size_t i = 0; i < schedule.buffers.size(); ++i) {
    out += text("@{}: {}, {} bytes\n", i, kinds[static_cast<int>(schedule.buffers[i].kind)],
                schedule.buffers[i].bytes);
  }
  for (const Step& step : schedule.steps) out += to_string(step);
  return out;
}

}  // namespace ingot
