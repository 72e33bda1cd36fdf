#include "targets/gpu/device/strided_copier.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"

namespace ingot::gpu {
namespace {

constexpr std::uintptr_t buffer_alignment = 16;

struct Axis {
  std::int64_t size;
  /// Of the source and of the destination.
  std::array<std::int64_t, 2> strides;
};

/// In bytes, with the bytes of an element as the last axis, in the destination's order, and as few as can be.
std::vector<Axis> byte_axes(const Tensor& from, const Tensor& to) {
  const auto element = static_cast<std::int64_t>(size_of(from.dtype()));
  std::vector<Axis> axes;
  for (int i = 0; i < from.rank(); ++i) {
    if (from.shape()[i] > 1)
      axes.push_back({from.shape()[i], {from.strides()[i] * element, to.strides()[i] * element}});
  }
  std::stable_sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return std::abs(a.strides[1]) > std::abs(b.strides[1]);
  });
  axes.push_back({element, {1, 1}});
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    const std::array<std::int64_t, 2> whole = {axis.size * axis.strides[0], axis.size * axis.strides[1]};
    if (!merged.empty() && merged.back().strides == whole) {
      merged.back() = {merged.back().size * axis.size, axis.strides};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

}  // namespace

/// A copy in the widest words that its addresses and strides allow.
struct StridedCopier::Problem {
  Problem(const Tensor& from, const Tensor& to) : axes(byte_axes(from, to)) {
    const std::array<std::uintptr_t, 2> first = {reinterpret_cast<std::uintptr_t>(from.data()),
                                                 reinterpret_cast<std::uintptr_t>(to.data())};
    std::uint64_t low_bits = sizeof(std::uint64_t) | first[0] | first[1] | axes.back().size;
    for (const Axis& axis : std::span(axes).first(axes.size() - 1))
      low_bits |= axis.strides[0] | axis.strides[1];
    const auto word_bytes = static_cast<std::int64_t>(low_bits & -low_bits);
    word = word_bytes == 8   ? DType::u64
           : word_bytes == 4 ? DType::u32
           : word_bytes == 2 ? DType::u16
                             : DType::u8;
    axes.back() = {axes.back().size / word_bytes, {word_bytes, word_bytes}};
    if (axes.back().size == 1 && axes.size() > 1) axes.pop_back();

    form = to_string(word);
    for (const Axis& axis : axes) placement.bindings.push_back(axis.size);
    for (int side = 0; side < 2; ++side) {
      placement.addresses.push_back(first[side] - first[side] % buffer_alignment);
      placement.bindings.push_back(static_cast<std::int64_t>(first[side] % buffer_alignment) / word_bytes);
      for (Axis& axis : axes) {
        axis.strides[side] /= word_bytes;
        placement.bindings.push_back(axis.strides[side]);
        form += axis.strides[side] == 1 ? '1' : 's';
      }
    }
  }

  /// The source and the destination, over new symbols in the order of `placement.bindings`.
  std::array<View, 2> views(Symbols& symbols) const {
    const auto next_value = [&](const char* name) {
      return symbols.add_value(name, placement.bindings[symbols.count()]);
    };
    Shape shape;
    for (const Axis& axis : axes) shape.push_back(symbols.add_size("size", axis.size));
    std::array<View, 2> both;
    for (int side = 0; side < 2; ++side) {
      both[side] = {.buffer = side, .dtype = word, .shape = shape, .offset = next_value("offset")};
      for (const Axis& axis : axes) {
        const Dim stride = next_value("stride");
        both[side].strides.push_back(axis.strides[side] == 1 ? Dim(1) : stride);
      }
    }
    return both;
  }

  std::vector<Axis> axes;
  DType word;
  /// All that a plan takes as constant: the word, the rank and which strides are 1.
  std::string form;
  Placement placement;
};

StridedCopier::StridedCopier(Driver& driver)
    : driver_(driver), kernels_(driver.toolchain(), &driver, compiled_, {}) {}

const StridedCopier::Plan& StridedCopier::plan_for(const Problem& problem) {
  const std::lock_guard lock(mutex_);
  std::list<Plan>& plans = plans_[problem.form];
  const auto holds = [&](const Guard& guard) { return guard.holds(problem.placement.bindings); };
  for (const Plan& plan : plans) {
    const std::vector<Guard>& guards = plan.schedule.symbols->guards();
    if (std::all_of(guards.begin(), guards.end(), holds)) return plan;
  }
  std::list<Plan> fresh(1);
  Schedule& schedule = fresh.front().schedule;
  schedule.symbols = std::make_shared<Symbols>();
  schedule.buffers = {{.kind = Buffer::Kind::input}, {.kind = Buffer::Kind::output}};
  const auto [from, to] = problem.views(*schedule.symbols);
  fresh.front().launches = make_ready(loop_launches(copy_loop(from, to), schedule, driver_.chip()), kernels_);
  INGOT_CHECK(schedule.buffers.size() == 2);
  plans.splice(plans.end(), fresh);
  return plans.back();
}

void StridedCopier::copy(const Tensor& from, const Tensor& to, Stream stream) {
  const Problem problem(from, to);
  for (const ReadyLaunch& launch : plan_for(problem).launches) {
    BoundLaunch(launch, problem.placement).launch(driver_, stream, false);
  }
}

}  // namespace ingot::gpu
