// TensorRT's suppression plugins. Each sorts its candidates, runs Nms for each class, and sorts the survivors
// into outputs of a fixed size, so the host never waits for a count.
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

/// The plugins take a list of one number for the number, and some exporters write that.
std::int64_t setting(const Context& c, const char* name,
                     std::optional<std::int64_t> fallback = std::nullopt) {
  const bool is_list =
      c.has(name) && std::holds_alternative<std::vector<std::int64_t>>(c.node.attributes.at(name));
  return is_list && c.integers(name).size() == 1 ? c.integers(name)[0] : c.integer(name, fallback);
}

/// The first `count` along the last axis, or all if there are fewer -> (values, positions).
std::vector<Value> highest(Builder& b, Value x, const Dim& count) {
  return b.emit_all(op::Sort{.descending = true, .keep = decide_min(x.dim(-1), count)}, {x});
}

/// The rows of boxes [batch, n, 4] that `places` [batch, m] names.
Value boxes_at(Builder& b, Value boxes, Value places) {
  return b.gather(merge_axes(b, boxes, 0, 2), linear_index_along(b, places, 1, subshape(boxes.shape(), 0, 2)),
                  0);
}

/// The boxes, as [batch, boxes, 1 or classes, 4] in float32, for scores [batch, boxes, classes].
Value boxes_for(Builder& b, Value given, Value scores) {
  const Value boxes = given.rank() == 3 ? insert_axis(b, given, 2) : given;
  const bool is_shared = boxes.rank() == 4 && decide_equal(boxes.dim(2), 1);
  require_shape(boxes, {scores.dim(0), scores.dim(1), is_shared ? 1 : scores.dim(2), 4}, "the boxes");
  return b.cast(boxes, DType::f32);
}

/// The boxes that belong to the `box` and `label` [batch, m] of each candidate.
Value candidates_boxes(Builder& b, Value boxes, Value box, Value label) {
  const Value places = boxes.dim(2) == 1 ? box : linear_index(b, {box, label}, subshape(boxes.shape(), 1, 3));
  return boxes_at(b, merge_axes(b, boxes, 1, 3), places);
}

Value in_order(Builder& b, Value corners) {
  const Value first = chunk(b, corners, 2, 0, 2);
  const Value second = chunk(b, corners, 2, 1, 2);
  return b.concat({b.min(first, second), b.max(first, second)}, 2);
}

Value count_of(Builder& b, Value condition) {
  const int last = condition.rank() - 1;
  return drop_axes(b, b.reduce(Combine::sum, b.cast(condition, DType::i64), {last}), {last});
}

/// Candidates [batch, n], of which those that are out have a score of minus infinity.
struct Detections {
  Value scores;
  Value labels;
  /// [batch, n, 4]
  Value corners;

  Detections reordered(Builder& b, Value order) const {
    return {take_along(b, scores, order, 1), take_along(b, labels, order, 1), boxes_at(b, corners, order)};
  }

  Value is_in(Builder& b) const { return b.less(-infinity, scores); }
};

/// Sets the count, as [batch, 1], and the best `limit` boxes, scores and labels, which `no_label` follows.
void set_outputs(Context& c, const Detections& all, std::int64_t limit, bool takes_sigmoid, DType label_type,
                 double no_label) {
  Builder& b = c.b;
  const Detections best = all.reordered(b, highest(b, all.scores, limit)[1]);
  const Value is_in = best.is_in(b);
  const auto filled = [&](Value x, DType type, double fill) {
    const Value real = masked(b, placed(b, is_in, 0, x.rank()), b.cast(x, type), fill);
    return padded(b, real, 1, 0, Dim(limit) - x.dim(1), fill);
  };
  c.set_output(0, insert_axis(b, b.cast(count_of(b, is_in), DType::i32), 1));
  c.set_output(1, filled(best.corners, c.input(0).dtype(), 0));
  c.set_output(2,
               filled(takes_sigmoid ? b.map(Fn::sigmoid, best.scores) : best.scores, c.input(1).dtype(), 0));
  c.set_output(3, filled(best.labels, label_type, no_label));
}

/// The corners of EfficientNMS's boxes [batch, n, 4], which are offsets if there are anchors.
Value decoded(Builder& b, Value boxes, Value anchors, bool are_centers) {
  if (!are_centers) return anchors ? b.add(in_order(b, boxes), in_order(b, anchors)) : in_order(b, boxes);
  Value center = chunk(b, boxes, 2, 0, 2);
  Value size = chunk(b, boxes, 2, 1, 2);
  if (anchors) {
    center = b.add(b.mul(center, chunk(b, anchors, 2, 1, 2)), chunk(b, anchors, 2, 0, 2));
    size = b.mul(b.map(Fn::exp, size), chunk(b, anchors, 2, 1, 2));
  }
  const Value reach = b.mul(size, 0.5);
  return b.concat({b.sub(center, reach), b.add(center, reach)}, 2);
}

/// Which of the candidates survive. They are sorted by `group`, and then from the best down.
Value survivors(Builder& b, const Detections& all, Value group, const Dim& groups, std::int64_t limit,
                double overlap) {
  const Dim& count = group.dim(1);
  const Value own = insert_axis(b, group, 1);
  const Value each = positions(b, groups, 1, 3);
  const Value starts = count_of(b, b.less(own, each));
  const Value counts = count_of(b, both(b, b.equal(own, each), insert_axis(b, all.is_in(b), 1)));
  const Value order = b.min(b.add(insert_axis(b, starts, 2), positions(b, count)), b.size(count - 1));
  const Value kept =
      b.emit(op::Nms{}, {all.corners, order, counts, b.size(limit), b.scalar(DType::f32, overlap)});
  const Value rank = b.sub(positions(b, count), take_along(b, starts, group, 1));
  return take_along(b, merge_axes(b, kept, 1, 3), linear_index(b, {group, rank}, {groups, count}), 1);
}

void efficient_nms(Context& c) {
  // The plugin looks at no more of an image's pairs of a box and a class than these, the best.
  constexpr std::int64_t most_candidates = 4096;
  Builder& b = c.b;
  const Value scores = b.cast(c.input(1, 3), DType::f32);
  const Dim& classes = scores.dim(2);
  const std::int64_t limit = setting(c, "max_output_boxes");
  INGOT_REQUIRE(limit > 0, "max_output_boxes must be positive, but is {}", limit);
  const bool are_logits = setting(c, "score_activation", 0) != 0;
  double least = c.real("score_threshold", 0.5);
  if (are_logits) least = least > 0 ? std::log(least / (1 - least)) : -infinity;
  const Value is_eligible =
      both(b, b.less_equal(least, scores),
           negated(b, b.equal(positions(b, classes), b.size(setting(c, "background_class", -1)))));
  const std::vector<Value> best =
      highest(b, merge_axes(b, masked(b, is_eligible, scores, -infinity), 1, 3), most_candidates);
  const Value box = b.div(best[1], b.size(classes));
  const Value label = b.map(Fn::rem, best[1], b.size(classes));
  const Value anchors =
      c.has_input(2)
          ? boxes_at(b, b.broadcast(b.cast(c.input(2, 3), DType::f32), {scores.dim(0), scores.dim(1), 4}),
                     box)
          : Value();
  const Value boxes = candidates_boxes(b, boxes_for(b, c.input(0), scores), box, label);
  Detections all{best[0], label, decoded(b, boxes, anchors, setting(c, "box_coding", 0) != 0)};

  const bool is_by_class = setting(c, "class_agnostic", 0) == 0;
  if (is_by_class) all = all.reordered(b, b.emit_all(op::Sort{.keep = label.dim(1)}, {label})[1]);
  // An overlap that equals the threshold suppresses too.
  const float overlap = std::nextafter(static_cast<float>(c.real("iou_threshold", 0.5)),
                                       -std::numeric_limits<float>::infinity());
  const Value group = is_by_class ? all.labels : b.full(DType::i64, label.shape(), 0);
  all.scores =
      masked(b, survivors(b, all, group, is_by_class ? classes : 1, limit, overlap), all.scores, -infinity);
  set_outputs(c, all, limit, are_logits, DType::i32, 0);
}

void batched_nms(Context& c) {
  Builder& b = c.b;
  require_rank_from(c.input(1), 3);
  const Value scores = b.cast(merge_axes(b, c.input(1), 2, c.input(1).rank()), DType::f32);
  const Dim& batch = scores.dim(0);
  const Dim& classes = scores.dim(2);
  const std::int64_t limit = setting(c, "keepTopK");
  INGOT_REQUIRE(limit > 0 && setting(c, "topK") > 0, "topK and keepTopK must be positive");
  const Value is_eligible =
      both(b, b.less(c.real("scoreThreshold"), scores),
           negated(b, b.equal(positions(b, classes), b.size(setting(c, "backgroundLabelId", -1)))));
  const std::vector<Value> best =
      highest(b, transposed(b, masked(b, is_eligible, scores, -infinity)), setting(c, "topK"));
  const Dim& count = best[0].dim(2);
  const Value label = merge_axes(b, b.iota(best[0].shape(), 1), 1, 3);
  Detections all{merge_axes(b, best[0], 1, 3), label,
                 candidates_boxes(b, boxes_for(b, c.input(0), scores), merge_axes(b, best[1], 1, 3), label)};

  const bool is_normalized = setting(c, "isNormalized", 1) != 0;
  Value extents = in_order(b, all.corners);
  // Caffe counts the pixels at both ends of a side.
  if (!is_normalized && setting(c, "caffeSemantics", 1) != 0)
    extents = b.add(extents, b.cast(b.sizes({0, 0, 1, 1}, {4}), DType::f32));
  const Shape lists = {batch * classes, 1, count};
  const Value kept = b.emit(op::Nms{}, {b.reshape(extents, {lists[0], count, 4}), b.iota(lists, 2),
                                        count_of(b, b.reshape(all.is_in(b), lists)), b.size(limit),
                                        b.scalar(DType::f32, c.real("iouThreshold"))});
  all.scores = masked(b, b.reshape(kept, all.scores.shape()), all.scores, -infinity);
  if (is_normalized && setting(c, "clipBoxes", 1) != 0) all.corners = clamped(b, all.corners, 0, 1);
  set_outputs(c, all, limit, false, c.input(1).dtype(), -1);
}

/// The older plugin gives its counts as a vector.
void static_batched_nms(Context& c) {
  batched_nms(c);
  if (c.wants(0)) c.set_output(0, flattened(c.b, std::get<Value>(c.outputs()[0].value())));
}

}  // namespace

void add_detections(OperatorTable& table) {
  table.add("trt.EfficientNMS_TRT", efficient_nms);
  table.add("trt.BatchedNMSDynamic_TRT", batched_nms);
  table.add("trt.BatchedNMS_TRT", static_batched_nms);
}

}  // namespace ingot::lowering
