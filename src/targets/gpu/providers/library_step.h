#pragma once

#include <optional>

#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// An epilogue that libraries have built in: output = relu(result + residual + bias), each part optional.
struct LibraryEpilogue {
  /// A dense vector of the output's type, in memory that a library may touch.
  std::optional<View> bias;
  /// Of the output's type and shape.
  std::optional<View> residual;
  bool relu = false;
  View output;
};

/// The step's epilogue in that form, if it has it with a bias that runs along `bias_axis`.
std::optional<LibraryEpilogue> as_library_epilogue(const StepRequest& request, int bias_axis);

/// Surrounds a library call with the kernels that bring its operands to it and take its results on.
class LibraryStep {
 public:
  /// Whether the library takes a view's strides.
  using Accepts = std::function<bool(const View&)>;

  explicit LibraryStep(const StepRequest& request) : request_(request) {}

  /// Whether the library can use the view where it is: the callers' buffers move, so it cannot use those.
  bool is_usable(const View& view, const Accepts& accepts) const;

  /// The view if it is usable, and otherwise a copy that is dense in `order`.
  View input(const View& view, const Accepts& accepts, const AxisOrder& order);
  /// The view if it is usable, and otherwise a place that is copied to it afterwards.
  View output(const View& view, const Accepts& accepts, const AxisOrder& order);
  /// A place for the operator's bare results, which the step's epilogue is then run on.
  View results(DType dtype, const AxisOrder& order);
  /// Scratch for the library. Its buffer is -1 if no bytes are needed.
  View workspace(std::int64_t bytes);

  /// `run` gets the address of each operand's first element, or null for one without a buffer.
  std::vector<Launch> finish(std::string name, const std::vector<View>& operands,
                             std::function<void(std::span<void* const> addresses, Stream stream)> run);

 private:
  void add_loop(const Fused& loop, std::vector<Launch>& launches);

  const StepRequest& request_;
  std::vector<Launch> before_;
  std::vector<Launch> after_;
};

/// The largest power of two, up to a buffer's 16 bytes, that divides the address of a static view's every
/// row.
int alignment_of(const View& view);

/// Whether no size, stride or offset of the step's views is symbolic.
bool has_static_views(const Step& step);

/// Whether 32 bits hold the count of elements of each of the step's views, and the offsets that it reaches.
/// Libraries take 64-bit sizes, but some of their kernels do not.
bool suits_a_library(const Step& step);

}  // namespace ingot::gpu
