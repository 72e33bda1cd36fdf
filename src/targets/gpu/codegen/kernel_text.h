#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "base/format.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {

/// A member of a kernel's configuration: a type, or a constant.
struct Setting {
  Setting(std::string_view name, int value) : line(text("static constexpr int {} = {};", name, value)) {}
  Setting(std::string_view name, bool value) : line(text("static constexpr bool {} = {};", name, value)) {}
  Setting(std::string_view name, DType type) : line(text("using {} = {};", name, storage_type(type))) {}
  explicit Setting(std::string whole_line) : line(std::move(whole_line)) {}

  std::string line;
};

std::string struct_text(std::string_view name, const std::vector<Setting>& settings);

/// The #include line that arithmetic on `type` needs, if any.
std::string includes_for(DType type);

/// Writes a kernel's sizes as arguments of its `Index` type, which has 64 bits if `wide`.
class IndexWriter {
 public:
  IndexWriter(KernelWriter& writer, bool wide) : writer_(writer), wide_(wide) {}

  KernelWriter& writer() const { return writer_; }
  /// Defines `Index`, for the generated text and, as a Setting, for a configuration.
  std::string definition() const { return wide_ ? "using Index = long long;" : "using Index = int;"; }
  std::string index(const Dim& value) const { return text("Index({})", writer_.argument(value)); }
  std::string index(LateSize value) const { return text("Index({})", writer_.argument(std::move(value))); }
  /// A `DivisorOf<Index>` of kernels/matrix/conv_window.cuh.
  std::string divisor(const Dim& value) const;
  /// The `ConvWindow` of a convolution over `x`.
  std::string window(const op::Conv& conv, const View& x) const;

 private:
  KernelWriter& writer_;
  bool wide_;
};

/// Whether 32 bits hold every coordinate and offset that the window reaches, in the padding too.
bool window_fits_32_bits(const op::Conv& conv, const View& x);

/// The workspace of split-K or split-KV, as pointer expressions. With no `tiles` to split, both point into
/// `unused_buffer`, any that the step has, and the kernel never follows them.
struct SplitBuffers {
  std::string partials;
  std::string counters;
};
SplitBuffers add_split_buffers(Schedule& schedule, KernelWriter& writer, DType accumulator,
                               std::int64_t accumulators, std::int64_t tiles, int unused_buffer);

/// The largest power of two, up to `limit`, that divides every value of `size`.
int power_of_two_factor(const Dim& size, int limit);

/// How many elements fill the widest load.
inline int full_width(DType type) { return static_cast<int>(16 / size_of(type)); }

}  // namespace ingot::gpu
