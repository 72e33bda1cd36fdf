// Turns the decisions of fusion.h into steps, and assigns buffers. Graph outputs and concats first offer
// their memory to their producers, which store straight into it if their kernels accept its strides; only the
// rest are copied. An operand in the wrong layout is repacked now if it is constant, and otherwise by a step.
#include <algorithm>
#include <functional>
#include <unordered_map>

#include "base/check.h"
#include "ir/builder.h"
#include "ir/matmul.h"
#include "schedule/blocked.h"
#include "schedule/concats.h"
#include "schedule/loop_builder.h"
#include "schedule/schedule.h"

namespace ingot {
namespace {

bool runs_along(const View& view, int axis) { return view.shape[axis] == 1 || view.strides[axis] == 1; }

/// Whether the node's kernels take rows that lie anywhere.
bool takes_rows(const Node& node) { return node.as<op::Recurrent>() || node.as<op::EmbeddingBag>(); }

/// With one axis for the batch, before the last two.
std::optional<View> as_matrices(const View& view) {
  const Dim batch = product(std::span(view.shape).first(view.rank() - 2));
  return reshaped(view, {batch, view.shape.end()[-2], view.shape.back()});
}

/// `views` has the last to apply first.
std::optional<View> with_views_applied(std::optional<View> view, const std::vector<const Node*>& views) {
  for (auto node = views.rbegin(); view && node != views.rend(); ++node)
    view = apply_view(*view, (*node)->op);
  return view;
}

/// Drops the constants that only repacked copies are read from, so that their memory can go.
void release_unread_constants(Schedule& schedule) {
  std::vector<bool> is_read(schedule.buffers.size());
  for (const Step& step : schedule.steps) {
    for (const View* view : reads_of(step)) is_read[view->buffer] = true;
  }
  for (std::size_t i = 0; i < is_read.size(); ++i) {
    if (!is_read[i] && schedule.buffers[i].kind == Buffer::Kind::constant) schedule.buffers[i] = Buffer();
  }
}

class Scheduler final : private Storage {
 public:
  Scheduler(const Graph& graph, bool pairs_columns)
      : graph_(graph), fusion_(plan_fusion(graph, pairs_columns)) {}

  Schedule run() {
    schedule_.symbols = graph_.symbols();
    for (const Value& input : graph_.inputs()) {
      stored_[input] = add_port(Buffer::Kind::input, input.as<op::Input>()->index, input.type());
    }
    std::vector<View> outputs;
    for (const Value& output : graph_.outputs()) {
      outputs.push_back(add_port(Buffer::Kind::output, static_cast<int>(outputs.size()), output.type()));
      offer(output, [view = outputs.back()] { return view; });
      // The two ports are one memory, and steps are ordered by the buffers that they name.
      if (output.as<op::Update>() && output.index == 0) stored_[updated_input(output)] = outputs.back();
    }
    for (const ContainedConcat& concat : contained_concats(fusion_)) {
      const Value inner = result_of(*concat.inner);
      offer(inner, [this, concat, inner] { return part_of(*concat.outer, inner, concat.start); });
    }
    for (const Group& group : fusion_.groups) offer_parts(*group.members[0]);

    // A root runs right after the last group that it depends on, and so before any group that reads it.
    std::vector<std::vector<Node*>> roots(fusion_.groups.size() + 1);
    for (const auto& node : graph_.nodes()) {
      const Role& role = fusion_.roles[node->id];
      if (role.kind == Role::Kind::root) roots[role.group + 1].push_back(node.get());
    }
    for (std::size_t i = 0; i < roots.size(); ++i) {
      if (i > 0) add_group(fusion_.groups[i - 1]);
      for (Node* root : roots[i]) add_root(root->result());
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) fill(graph_.outputs()[i], outputs[i]);
    release_unread_constants(schedule_);
    return std::move(schedule_);
  }

 private:
  using Accepts = std::function<bool(const View&)>;

  /// Memory where `value` has to end up. Storing its source there in the first place saves a copy.
  struct Offer {
    Value value;
    std::function<View()> view;
  };

  View add_port(Buffer::Kind kind, int port, const TensorType& type) {
    View view = schedule_.add_scratch(type, row_major_order(type.rank()));
    schedule_.buffers.back().kind = kind;
    schedule_.buffers.back().port = port;
    return view;
  }

  View allocate(const View& layout, DType dtype) {
    View view = layout;
    view.dtype = dtype;
    view.buffer = schedule_.add_scratch({dtype, layout.shape}, row_major_order(layout.rank())).buffer;
    return view;
  }

  void offer(Value value, std::function<View()> view) {
    Value source = value;
    while (fusion_.role(source).kind == Role::Kind::alias && is_reversible(*source.node))
      source = source.input(0);
    if (!is_empty(value)) offers_.try_emplace(source, Offer{value, std::move(view)});
  }

  void offer_parts(const Node& node) {
    if (!node.as<op::Concat>()) return;
    Dim start = 0;
    for (const Value& part : node.inputs) {
      offer(part, [this, &node, part, start] { return part_of(node, part, start); });
      start += part.dim(node.as<op::Concat>()->axis);
    }
  }

  View part_of(const Node& concat, Value part, const Dim& start) {
    View view = home_of(result_of(concat), [](const View&) { return true; });
    view.shape = part.shape();
    view.offset += start * view.strides[concat.as<op::Concat>()->axis];
    return view;
  }

  Value result_of(const Node& node, int index = 0) const { return graph_.nodes()[node.id]->result(index); }

  /// Where a computed value is to be stored: the memory offered to it if `accepts` that, and otherwise a new
  /// buffer.
  View home_of(Value value, const Accepts& accepts) {
    if (const auto known = homes_.find(value); known != homes_.end()) return known->second;
    std::optional<View> home;
    if (const auto offered = offers_.find(value); offered != offers_.end()) {
      home = offered->second.view();
      for (Value view = offered->second.value; home && view != value; view = view.input(0)) {
        home = apply_view(*home, inverse_of(*view.node));
      }
    }
    if (!home || !accepts(*home)) {
      home = allocate(value.index == 0 ? fusion_.role(value).layout : dense_view(-1, value.type()),
                      value.dtype());
    }
    return homes_[value] = *home;
  }

  std::optional<View> find(Value value) override {
    if (const auto known = stored_.find(value); known != stored_.end()) return known->second;
    if (const auto* constant = value.as<op::Constant>())
      return stored_[value] = schedule_.add_constant(constant->value);
    return std::nullopt;
  }

  /// The value's memory, if it is a view of something stored that strides can express.
  std::optional<View> find_through_views(Value value) {
    std::vector<const Node*> views;
    std::optional<View> view = find(value);
    for (; !view && is_view(value.node->op); view = find(value = value.input(0))) views.push_back(value.node);
    return with_views_applied(view, views);
  }

  View view_of(Value value) override {
    if (const std::optional<View> view = find_through_views(value)) return *view;
    std::vector<const Node*> views;
    for (; is_view(value.node->op) && !value.as<op::Reshape>(); value = value.input(0))
      views.push_back(value.node);
    const View copy = copy_of(value, dense_view(-1, value.type()));
    stored_[value] = copy;
    return with_views_applied(copy, views).value();
  }

  View copy_of(Value value, const View& layout) override {
    View wanted = layout;
    wanted.dtype = value.dtype();
    for (auto [entry, end] = copies_.equal_range(value); entry != end; ++entry) {
      wanted.buffer = entry->second.buffer;
      if (entry->second == wanted) return wanted;
    }
    const View copy = allocate(layout, value.dtype());
    add_loop(value, copy, /*recompute=*/false);
    return copies_.emplace(value, copy)->second;
  }

  /// Makes `destination` hold the value, unless it does already.
  void fill(Value value, const View& destination) {
    if (is_empty(value)) return;
    const std::optional<View> present = find_through_views(value);
    if (present && present->buffer == destination.buffer && present->offset == destination.offset) return;
    const auto [first, end] = filled_.equal_range(value);
    if (std::any_of(first, end, [&](const auto& entry) { return entry.second == destination; })) return;
    filled_.emplace(value, destination);
    add_loop(value, destination, /*recompute=*/false);
  }

  void add_root(Value value) {
    const bool is_reshape = is_view(value.node->op);
    const View home = home_of(
        value, [&](const View& view) { return !is_reshape || reshaped(view, value.input(0).shape()); });
    add_loop(value, home, /*recompute=*/!is_reshape);
    stored_[value] = home;
  }

  void add_loop(Value value, View destination, bool recompute) {
    const std::string fallback_name = *value.node->origin;
    // Undoing reshapes on the store, where that works, spares the loads from merging axes, which often does
    // not.
    while (is_reversible(*value.node) && !find(value)) {
      const std::optional<View> earlier = apply_view(destination, inverse_of(*value.node));
      if (!earlier) break;
      destination = *earlier;
      value = value.input(0);
    }
    LoopBuilder loop(fusion_, *this, value.shape());
    const int result = loop.compute(value, recompute);
    loop.fused().stores = {{.value = result, .view = destination}};
    canonicalize(loop.fused());
    schedule_.steps.push_back(
        {.name = loop.name().empty() ? fallback_name : loop.name(), .fused = std::move(loop.fused())});
  }

  void add_group(const Group& group) {
    const Node& anchor = *group.members[0];
    if (const auto* concat = anchor.as<op::Concat>()) {
      Dim start = 0;
      for (const Value& part : anchor.inputs) {
        fill(part, part_of(anchor, part, start));
        start += part.dim(concat->axis);
      }
      stored_[result_of(anchor)] = homes_.at(result_of(anchor));
    } else if (group.reduced_axes || takes_epilogue(anchor)) {
      add_fused_group(group);
    } else {
      add_plain_step(anchor);
    }
  }

  void add_plain_step(const Node& node) {
    Step step{.name = *node.origin, .op = node.op, .inputs = operands_of(node)};
    if (node.as<op::Update>()) homes_[result_of(node)] = step.inputs[0];
    for (int i = 0; i < std::ssize(node.types); ++i) {
      step.outputs.push_back(home_of(result_of(node, i), [&](const View& view) {
        return node.as<op::Attention>() || takes_rows(node) ? runs_along(view, view.rank() - 1)
                                                            : is_dense(view);
      }));
      stored_[result_of(node, i)] = step.outputs.back();
    }
    if (blocked::takes(node.op)) step.outputs[0] = as_matrices(step.outputs[0]).value();
    schedule_.steps.push_back(std::move(step));
  }

  void add_fused_group(const Group& group) {
    const Node& anchor = *group.members[0];
    Step step;
    if (!group.reduced_axes) step = {.op = anchor.op, .inputs = operands_of(anchor)};
    const int column = anchor.as<op::Conv>() || anchor.as<op::Pool>() ? 1 : group.space.rank() - 1;

    LoopBuilder loop(fusion_, *this, group.space.shape);
    std::vector<int> values;
    for (const Node* member : group.members) values.push_back(loop.compute_member(*member));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Node& member = *group.members[i];
      const Role& role = fusion_.roles[member.id];
      if (!role.escapes) continue;
      // A matrix kernel's scattered stores would cost more than the copy that they save.
      const View home = home_of(result_of(member), [&](const View& view) {
        const std::optional<View> in_loop = loop.in_loop_shape(member, view);
        return in_loop && (group.reduced_axes || runs_along(*in_loop, column));
      });
      loop.fused().stores.push_back({values[i], loop.in_loop_shape(member, home).value(), role.per_row});
      stored_[result_of(member)] = home;
    }

    step.name = loop.name();
    step.fused = std::move(loop.fused());
    step.fused.is_paired = group.is_paired;
    if (const auto& reduced = group.reduced_axes) {
      AxisOrder order = row_major_order(group.space.rank());
      std::ranges::stable_partition(
          order, [&](int axis) { return std::ranges::find(*reduced, axis) == reduced->end(); });
      permute_axes(step.fused, order);
      step.fused.reduced_rank = static_cast<int>(reduced->size());
      canonicalize(step.fused);
    } else {
      drop_unused(step.fused);
    }
    schedule_.steps.push_back(std::move(step));
  }

  /// The operands in the layouts that Step promises.
  std::vector<View> operands_of(const Node& node) {
    const std::vector<Value>& inputs = node.inputs;
    std::vector<View> views;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const int rank = inputs[i].rank();
      if (is_matmul(node.op) && i == 0) {
        views.push_back(node.as<op::MatMul>() ? view_of(inputs[i])
                                              : laid_out(inputs[i], row_major_order(rank), /*dense=*/false));
      } else if (is_matmul(node.op) && i == 1 && weight_encoding(node.op) == nullptr) {
        AxisOrder k_fastest = row_major_order(rank);
        std::swap(k_fastest.end()[-1], k_fastest.end()[-2]);
        const View b = view_of(inputs[i]);
        views.push_back(schedule_.is_constant(b) ? repacked(b, k_fastest).value_or(b) : b);
      } else if (node.as<op::Conv>() || node.as<op::Pool>()) {
        views.push_back(laid_out(inputs[i], channels_last_order(rank), /*dense=*/i == 1));
      } else if (blocked::takes(node.op)) {
        std::optional<View> view = as_matrices(view_of(inputs[i]));
        if (!view) view = as_matrices(copy_of(inputs[i], dense_view(-1, inputs[i].type())));
        views.push_back(view.value());
      } else if (takes_rows(node)) {
        const bool is_rows = i == 0 || (i == 1 && node.as<op::Recurrent>());
        views.push_back(is_rows ? laid_out(inputs[i], row_major_order(rank), /*dense=*/false)
                                : view_of(inputs[i]));
      } else if (node.as<op::Attention>()) {
        views.push_back(i >= 3 ? score_term(inputs[i])
                               : laid_out(inputs[i], row_major_order(rank), /*dense=*/false));
      } else {
        views.push_back(laid_out(inputs[i], row_major_order(rank), /*dense=*/true));
      }
    }
    return views;
  }

  /// One of attention's further operands. One that is a matrix for each head is read along its rows.
  View score_term(Value value) {
    const Value source = value.as<op::Broadcast>() ? value.input(0) : value;
    if (source.rank() != 4 || source.dim(3) == 1 || (source.dim(2) == 1 && source.dtype() != DType::u32))
      return view_of(value);
    const View rows = laid_out(source, row_major_order(4), /*dense=*/source.dtype() == DType::u32);
    return apply_view(rows, op::Broadcast{value.shape()}).value();
  }

  /// The value with stride 1 on the last axis of `order`, and if `dense`, with no gaps in that order.
  View laid_out(Value value, const AxisOrder& order, bool dense) {
    const auto suits = [&](const View& view) {
      return dense ? is_dense(view, order) : runs_along(view, order.back());
    };
    std::optional<View> view = find_through_views(value);
    if (view && !suits(*view) && schedule_.is_constant(*view)) view = repacked(*view, order);
    if (!view || !suits(*view)) return copy_of(value, dense_view(-1, value.type(), order));
    if (!order.empty()) view->strides[order.back()] = 1;
    return *view;
  }

  /// A view of a constant as one of a new constant in this order. Nothing if the part that it shows is not
  /// static.
  std::optional<View> repacked(const View& view, const AxisOrder& order) {
    View distinct = view;
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (view.strides[axis] == 0) distinct.shape[axis] = 1;
    }
    if (!is_static(distinct.shape) || !is_static(view.strides) || !view.offset.is_constant())
      return std::nullopt;
    const auto [entry, is_new] = repacked_.try_emplace(text("{} {}", distinct, order));
    if (is_new) entry->second = schedule_.add_constant(schedule_.weight(distinct).transposed(order));
    View result = transposed(entry->second, inverse_permutation(order));
    return distinct.shape == view.shape ? result : apply_view(result, op::Broadcast{view.shape});
  }

  const Graph& graph_;
  const Fusion fusion_;
  Schedule schedule_;
  std::unordered_map<Value, Offer> offers_;
  std::unordered_map<Value, View> homes_;
  /// The values whose steps have been added.
  std::unordered_map<Value, View> stored_;
  std::unordered_multimap<Value, View> copies_;
  /// What `fill` has copied. Concats that share memory ask for a part more than once.
  std::unordered_multimap<Value, View> filled_;
  std::unordered_map<std::string, View> repacked_;
};

}  // namespace

Schedule make_schedule(const Graph& graph, bool pairs_columns) {
  return Scheduler(graph, pairs_columns).run();
}

}  // namespace ingot
