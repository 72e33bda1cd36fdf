#pragma once

#include <map>
#include <string>

#include "schedule/fusion.h"
#include "schedule/instruction_builder.h"

namespace ingot {

/// Where a loop finds the values that it does not compute. Each call may add steps ahead of the loop.
class Storage {
 public:
  /// Nothing for a value that is to be computed, or reached through its views.
  virtual std::optional<View> find(Value value) = 0;
  /// The value in memory, with any strides.
  virtual View view_of(Value value) = 0;
  /// A copy of the value in a new buffer, with the strides of the gapless `layout`.
  virtual View copy_of(Value value, const View& layout) = 0;

 protected:
  ~Storage() = default;
};

/// Writes the code of one step. Views are pushed down to the loads, so that every load has the loop's own
/// shape.
class LoopBuilder {
 public:
  LoopBuilder(const Fusion& fusion, Storage& storage, Shape shape);

  /// Computes a value of the loop's shape. With `recompute`, its node is computed here even though it is a
  /// root.
  int compute(Value value, bool recompute);
  /// Computes a group's members, which must come in order.
  int compute_member(const Node& node);
  /// A member's view as one of the loop's shape, if strides can express that.
  std::optional<View> in_loop_shape(const Node& member, const View& view);

  Fused& fused() { return fused_; }
  /// The names of the nodes computed so far.
  std::string name() const;

 private:
  /// Turns a view of some value into one of the loop's shape: apply `op`, then `next`. Null does nothing.
  /// Beside views there may be one Pad, which only shifts: loads through it are guarded.
  struct Frame {
    Op op;
    const Frame* next;
  };

  const Frame* frame_for(Op op, const Frame* next);
  const Frame* member_frame(const Node& member);
  std::optional<View> framed(View view, const Frame* frame);

  // These give nothing if a Reshape in the frame cannot be applied, and leave that one in `failed_`.
  std::optional<int> at(Value value, const Frame* frame);
  std::optional<int> through_view(Value value, const Frame* frame);
  std::optional<int> computed(const Node& node, const Frame* frame);
  std::optional<int> gathered(const Node& node, const Frame* frame);
  std::optional<int> padded(const Node& node, const Frame* frame);
  /// Whether a point lies within `data`, which the frame pads; -1 if all do. Unless `on_every_axis`, those
  /// that `data` repeats along do not count.
  std::optional<int> inside(const View& data, const Frame& frame, bool on_every_axis);
  std::optional<int> load(const View& view, const Frame* frame);
  std::optional<int> position(const View& view, const Frame* frame);

  void name_after(const Node& node);

  const Fusion& fusion_;
  Storage& storage_;
  Fused fused_;
  InstructionBuilder code_{fused_};
  /// By their `next`.
  std::multimap<const Frame*, Frame> frames_;
  std::map<std::tuple<int, int, const Frame*>, int> known_;
  std::map<int, int> members_;
  const Frame* failed_ = nullptr;
  std::vector<std::string> names_;
};

}  // namespace ingot
