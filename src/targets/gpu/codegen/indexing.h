#pragma once

#include <span>
#include <string>
#include <vector>

#include "schedule/fused.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {

/// Writes a kernel's arithmetic on indices, whose type it calls `Index`.
class Indexing {
 public:
  /// Whether static sizes are compiled in, or are arguments so that one kernel serves many layers.
  enum class Sizes : std::uint8_t { literal, argument };

  /// One place of a mixed-radix number. Its value, times `step`, adds to the coordinate on `axis`.
  struct Digit {
    int axis = 0;
    Dim count;
    Dim step = 1;
  };

  Indexing(KernelWriter& writer, Sizes sizes, bool narrow)
      : writer_(writer), sizes_(sizes), narrow_(narrow) {}

  KernelWriter& writer() const { return writer_; }
  Sizes sizes() const { return sizes_; }
  /// The declaration of `Index`.
  std::string alias() const { return narrow_ ? "using Index = int;" : "using Index = long long;"; }
  /// A `long long`, and an `Index`.
  std::string wide(const Dim& value);
  std::string index(const Dim& value);
  /// `factor * stride`.
  std::string times(const std::string& factor, const Dim& stride);

  /// Statements that split the variable `number`, destroying it, and declare `coordinate(axis)` for each axis
  /// that has a digit. The digits come slowest first, and the number is below the product of their counts.
  std::string split(const std::string& number, std::span<const Digit> digits);

 private:
  /// Equal sizes share an argument, which lets the compiler share the arithmetic on them.
  struct Written {
    Dim value;
    std::string text;
  };

  KernelWriter& writer_;
  std::vector<Written> written_;
  Sizes sizes_;
  bool narrow_;
};

/// The name of the variable that holds a coordinate.
std::string coordinate(int axis);

/// The terms' sum, or "0".
std::string sum_of(const std::vector<std::string>& terms);

/// Whether every view of the loop can be indexed with 32 bits. The answer is guarded.
bool fits_32_bits(const Fused& fused);

/// The largest power of two, up to `limit`, that always divides `value`.
int power_of_two_in(const Dim& value, int limit);

}  // namespace ingot::gpu
