// Emits a fused loop by walking back from each result. The views met on the way form a Frame, which is
// applied to the strides of each load, so no index arithmetic is left in the body. Values are memoised by
// frame. Where strides cannot express a reshape, its operand is copied by an earlier step.
#include "schedule/loop_builder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "ir/builder.h"
#include "ir/matmul.h"

namespace ingot {

namespace {

using Kind = Instruction::Kind;

/// The view with its shape grown by the padding, so that it reaches outside its memory.
View shifted(View view, const op::Pad& pad) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    view.offset = view.offset - pad.before[axis] * view.strides[axis];
    view.shape[axis] += pad.before[axis] + pad.after[axis];
  }
  return view;
}

}  // namespace

LoopBuilder::LoopBuilder(const Fusion& fusion, Storage& storage, Shape shape)
    : fusion_(fusion), storage_(storage), fused_{.shape = std::move(shape)} {}

int LoopBuilder::compute(Value value, bool recompute) {
  return (recompute ? computed(*value.node, nullptr) : at(value, nullptr)).value();
}

int LoopBuilder::compute_member(const Node& node) {
  name_after(node);
  if (takes_epilogue(node))
    return members_[node.id] = code_.append({.kind = Kind::result, .dtype = node.types[0].dtype});
  if (const std::optional<int> lane = lane_of(node))
    return members_[node.id] =
               code_.append({.kind = Kind::result, .dtype = node.types[0].dtype, .lane = *lane});

  const Frame* frame = node.as<op::Reduce>() ? nullptr : member_frame(node);
  std::vector<int> operands;
  for (const Value& input : node.inputs) {
    const auto member = members_.find(fusion_.source(input).node->id);
    std::optional<int> operand = member != members_.end() ? member->second : at(input, frame);
    // The member's own layout came from the loop's shape, so a copy laid out like it can go back there.
    if (!operand) operand = load(storage_.copy_of(input, fusion_.roles[node.id].layout), frame);
    operands.push_back(operand.value());
  }
  return members_[node.id] = code_.compute(node, operands);
}

std::optional<View> LoopBuilder::in_loop_shape(const Node& member, const View& view) {
  return framed(view, member_frame(member));
}

std::string LoopBuilder::name() const {
  constexpr std::size_t most_names = 4;
  if (names_.size() <= most_names) return join(names_);
  return text("{} and {} more", join(std::span(names_).first(most_names)), names_.size() - most_names);
}

void LoopBuilder::name_after(const Node& node) {
  if (!node.origin->empty() && std::ranges::find(names_, *node.origin) == names_.end())
    names_.push_back(*node.origin);
}

const LoopBuilder::Frame* LoopBuilder::frame_for(Op op, const Frame* next) {
  for (auto [entry, end] = frames_.equal_range(next); entry != end; ++entry) {
    if (entry->second.op == op) return &entry->second;
  }
  return &frames_.emplace(next, Frame{std::move(op), next})->second;
}

const LoopBuilder::Frame* LoopBuilder::member_frame(const Node& member) {
  const Role& role = fusion_.roles[member.id];
  const Frame* frame = role.per_row ? frame_for(op::Broadcast{fused_.shape}, nullptr) : nullptr;
  for (const Node* view : role.path) frame = frame_for(inverse_of(*view), frame);
  return frame;
}

std::optional<View> LoopBuilder::framed(View view, const Frame* frame) {
  for (; frame != nullptr; frame = frame->next) {
    const auto* pad = std::get_if<op::Pad>(&frame->op);
    std::optional<View> next = pad != nullptr ? shifted(view, *pad) : apply_view(view, frame->op);
    if (!next) {
      failed_ = frame;
      return std::nullopt;
    }
    view = std::move(*next);
  }
  view.shape = fused_.shape;
  return view;
}

std::optional<int> LoopBuilder::at(Value value, const Frame* frame) {
  const std::tuple key(value.node->id, value.index, frame);
  if (const auto known = known_.find(key); known != known_.end()) return known->second;

  std::optional<int> result;
  const auto* constant = fusion_.source(value).as<op::Constant>();
  if (constant != nullptr && constant->value.elements() == 1) {
    result = code_.append(
        {.kind = Kind::literal, .dtype = value.dtype(), .value = constant->value.read().reshaped({})});
  } else if (const std::optional<View> stored = storage_.find(value)) {
    result = load(*stored, frame);
  } else {
    result = is_view(value.node->op) ? through_view(value, frame) : computed(*value.node, frame);
  }
  if (result) known_[key] = *result;
  return result;
}

std::optional<int> LoopBuilder::through_view(Value value, const Frame* frame) {
  // A chain of views may be too long to recurse through.
  std::vector<Value> views;
  do {
    views.push_back(value);
    frame = frame_for(value.node->op, frame);
    value = value.input(0);
  } while (fusion_.role(views.back()).kind == Role::Kind::alias && is_view(value.node->op) &&
           !known_.contains({value.node->id, value.index, frame}) && !storage_.find(value));

  std::optional<int> result = at(value, frame);
  for (auto view = views.rbegin(); view != views.rend(); ++view, frame = frame->next) {
    if (!result && failed_ == frame)
      result = load(storage_.copy_of(*view, dense_view(-1, view->type())), frame->next);
    if (result) known_[{view->node->id, view->index, frame->next}] = *result;
  }
  return result;
}

std::optional<int> LoopBuilder::computed(const Node& node, const Frame* frame) {
  name_after(node);
  if (node.as<op::Gather>()) return gathered(node, frame);
  if (node.as<op::Pad>()) return padded(node, frame);
  if (node.inputs.empty()) {
    const std::optional<int> place = position(dense_view(-1, node.types[0]), frame);
    if (!place || node.as<op::Iota>()) return place;
    if (const auto* random = node.as<op::Random>()) {
      return code_.append(
          {.kind = Kind::random, .dtype = DType::f32, .operands = {*place}, .seed = random->seed});
    }
    const std::vector<Dim>& values = std::get<op::Sizes>(node.op).values;
    int chosen = code_.size(values[0]);
    for (std::int64_t i = 1; i < std::ssize(values); ++i) {
      chosen = code_.map(Fn::select,
                         {code_.map(Fn::equal, {*place, code_.size(i)}), code_.size(values[i]), chosen});
    }
    return chosen;
  }

  std::vector<int> operands;
  for (const Value& input : node.inputs) {
    const std::optional<int> operand = at(input, frame);
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  return code_.compute(node, operands);
}

std::optional<int> LoopBuilder::gathered(const Node& node, const Frame* frame) {
  // Gathers that were inlined into this one pick along other axes, by vectors.
  std::vector<const Node*> gathers = {&node};
  for (Value inner = node.inputs[0];
       inner.as<op::Gather>() && fusion_.role(inner).kind == Role::Kind::inlined; inner = inner.input(0))
    gathers.push_back(inner.node);

  const Shape& shape = node.types[0].shape;
  std::vector<int> picks;
  for (const Node* gather : gathers) {
    const Value indices = gather->inputs[1];
    Shape aligned(shape.size(), 1);
    std::ranges::copy(indices.shape(), aligned.begin() + gather->as<op::Gather>()->axis);
    const std::optional<int> pick =
        at(indices, frame_for(op::Reshape{aligned}, frame_for(op::Broadcast{shape}, frame)));
    if (!pick) return std::nullopt;
    picks.push_back(*pick);
  }

  View data = storage_.view_of(gathers.back()->inputs[0]);
  std::vector<Dim> strides;
  for (const Node* gather : gathers) {
    const auto place = data.strides.begin() + gather->as<op::Gather>()->axis;
    strides.push_back(*place);
    data.strides.insert(data.strides.erase(place), gather->inputs[1].rank(), 0);
  }
  data.shape = shape;
  int index = picks[0];
  Dim index_stride = strides[0];
  if (gathers.size() > 1) {
    // The common factor stays outside the index, where it shows how vectors are aligned.
    std::int64_t unit = 0;
    for (const Dim& stride : strides) unit = std::gcd(unit, stride.known_divisor());
    index_stride = std::max<std::int64_t>(unit, 1);
    for (std::size_t i = 0; i < picks.size(); ++i) {
      const int term = code_.map(Fn::mul, {picks[i], code_.size(floor_div(strides[i], index_stride))});
      index = i == 0 ? term : code_.map(Fn::add, {index, term});
    }
  }
  const std::optional<int> element = load(data, frame);
  if (element) {
    fused_.instructions[*element].index = index;
    fused_.instructions[*element].index_stride = index_stride;
  }
  return element;
}

std::optional<int> LoopBuilder::padded(const Node& node, const Frame* frame) {
  const Value data = node.inputs[0];
  const Frame* pad = frame_for(node.op, frame);
  const std::optional<int> is_inside = inside(dense_view(-1, data.type()), *pad, /*on_every_axis=*/true);
  if (!is_inside) return std::nullopt;
  const bool is_inlined = fusion_.role(fusion_.source(data)).kind == Role::Kind::inlined;
  const std::optional<int> element =
      is_inlined ? at(data, pad) : load(shifted(storage_.view_of(data), std::get<op::Pad>(node.op)), frame);
  if (!element || *is_inside < 0) return element;
  if (!is_inlined) {
    fused_.instructions[*element].guard = *is_inside;
    if (const std::optional<double> fill = uniform_value(node.inputs[1]); fill == 0.0 && !std::signbit(*fill))
      return element;
  }
  const Shape& shape = node.types[0].shape;
  const Frame* spread =
      frame_for(op::Reshape{Shape(shape.size(), 1)}, frame_for(op::Broadcast{shape}, frame));
  const std::optional<int> fill = at(node.inputs[1], spread);
  if (!fill) return std::nullopt;
  return code_.map(Fn::select, {*is_inside, *element, *fill});
}

std::optional<int> LoopBuilder::inside(const View& data, const Frame& frame, bool on_every_axis) {
  const auto& pad = std::get<op::Pad>(frame.op);
  const Shape shape = shifted(data, pad).shape;
  int all = -1;
  const auto require = [&](int condition) {
    all = all < 0 ? condition : code_.map(Fn::bit_and, {all, condition});
  };
  for (int axis = 0; axis < data.rank(); ++axis) {
    if ((pad.before[axis] == 0 && pad.after[axis] == 0) || (!on_every_axis && data.strides[axis] == 0))
      continue;
    View line{-1, DType::i64, shape, std::vector<Dim>(shape.size()), -pad.before[axis]};
    line.strides[axis] = 1;
    const std::optional<int> place = position(line, frame.next);
    if (!place) return std::nullopt;
    if (pad.before[axis] != 0) require(code_.map(Fn::less_equal, {code_.size(0), *place}));
    if (pad.after[axis] != 0) require(code_.map(Fn::less, {*place, code_.size(data.shape[axis])}));
  }
  return all;
}

std::optional<int> LoopBuilder::load(const View& view, const Frame* frame) {
  std::optional<View> in_loop = framed(view, frame);
  if (!in_loop) return std::nullopt;
  std::optional<int> guard = -1;
  View data = view;
  for (; frame != nullptr && !std::holds_alternative<op::Pad>(frame->op); frame = frame->next)
    data = apply_view(data, frame->op).value();
  if (frame != nullptr) guard = inside(data, *frame, /*on_every_axis=*/false);
  if (!guard) return std::nullopt;
  return code_.append(
      {.kind = Kind::load, .dtype = view.dtype, .view = std::move(*in_loop), .guard = *guard});
}

std::optional<int> LoopBuilder::position(const View& view, const Frame* frame) {
  std::optional<View> in_loop = framed(view, frame);
  if (!in_loop) return std::nullopt;
  in_loop->dtype = DType::i64;
  return code_.append({.kind = Kind::position, .dtype = DType::i64, .view = std::move(*in_loop)});
}

}  // namespace ingot
