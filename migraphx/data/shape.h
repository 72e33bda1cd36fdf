#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ingot/tensor.h"

namespace ingot::mgx {

/// The element type that has this value in Python's `shape.type_t`. C's values are two higher.
DType type_numbered(std::int64_t number);
int number_of(DType type);
/// From "half_type", or from C++'s or NumPy's name for the type.
DType type_named(std::string_view name);
std::string name_of(DType type);
bool is_fp8(DType type);

constexpr std::int64_t unbounded = std::numeric_limits<std::int64_t>::max();

/// The inclusive range of one axis: MIGraphX's dynamic_dimension.
struct Range {
  Range(std::int64_t least, std::int64_t most, std::set<std::int64_t> likely = {});
  explicit Range(std::int64_t size) : Range(size, size) {}

  bool is_fixed() const { return min == max; }
  bool operator==(const Range&) const = default;

  std::int64_t min;
  std::int64_t max;
  std::set<std::int64_t> optimals;
};

/// An element type, with lengths and strides or with a range for each axis. There is no rank 0: a scalar has
/// one axis, of length 1 and stride 0.
class Shape {
 public:
  /// No lengths make a scalar, and no strides mean row-major.
  explicit Shape(DType type = DType::f32, Extents lens = {}, Extents strides = {});
  /// It has lengths too, for sizing buffers: each range's maximum, or its least size if it has none.
  static Shape ranged(DType type, std::vector<Range> ranges);

  DType type() const { return type_; }
  const Extents& lens() const { return lens_; }
  const Extents& strides() const { return strides_; }
  /// Empty unless dynamic.
  const std::vector<Range>& ranges() const { return ranges_; }
  int rank() const { return static_cast<int>(lens_.size()); }
  Shape with_type(DType type) const;

  std::int64_t elements() const;
  /// How many elements there is room for from the first to the last.
  std::int64_t span() const;
  std::int64_t bytes() const;
  /// Where the element that has this number in row-major order lies.
  std::int64_t offset_of(std::int64_t number) const;

  bool is_dynamic() const { return !ranges_.empty(); }
  /// Whether it stands for ONNX's rank 0.
  bool is_rankless() const { return lens_ == Extents{1} && strides_[0] == 0; }
  bool is_packed() const;
  bool is_transposed() const;
  bool is_standard() const { return is_packed() && !is_transposed() && span() == elements(); }

  bool operator==(const Shape&) const = default;

 private:
  DType type_;
  Extents lens_;
  Extents strides_;
  std::vector<Range> ranges_;
};

/// In the order of their creation.
using Parameters = std::vector<std::pair<std::string, Shape>>;
/// Null if there is none.
const Shape* find_shape(const Parameters& parameters, std::string_view name);

std::string to_text(const Range& range);
/// "float_type, {2, 3}, {3, 1}"
std::string to_text(const Shape& shape);

}  // namespace ingot::mgx
