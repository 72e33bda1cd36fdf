#pragma once

#include <memory>
#include <string>
#include <vector>

#include "schedule/schedule.h"
#include "targets/cpu/blocks.h"
#include "targets/cpu/simd/routines.h"

namespace ingot {
class Alarms;
}

namespace ingot::cpu {

/// What one run of a schedule gives its kernels.
struct Frame {
  /// By buffer number.
  std::vector<void*> buffers;
  Bindings bindings;
  /// How many runs came before.
  std::uint64_t run = 0;
  Alarms* alarms = nullptr;

  std::int64_t operator()(const Dim& dim) const { return dim.evaluate(bindings); }
  /// The address of a view's first element.
  template <class T = void>
  T* data(const View& view) const {
    return reinterpret_cast<T*>(advance(buffers[view.buffer], view.dtype, (*this)(view.offset)));
  }
};

/// A way to run one step. Many threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Frame& frame) const = 0;
  virtual std::string name() const = 0;
};

/// A dense, aligned copy of the weight, which every Program shares. It is made only if the host has none.
Tensor resident(const Weight& weight);
/// The same for a dense tensor that has just been made: it becomes that copy, if there is none.
Tensor resident(const Tensor& made);

/// An unwritten tensor for a packed weight. Small ones share huge pages, from which they stream a third
/// faster.
Tensor room_for_weight(DType dtype, const Extents& shape);

/// What kernels are made with.
struct Workshop {
  Schedule& schedule;
  const Routines& routines;
  /// A buffer number for each view that a kernel has copied, and will not read when it runs.
  std::vector<int> taken;

  /// Whether `take` can give the view's elements.
  bool is_known(const View& view) const;
  /// A step's input, for a kernel that keeps it in a layout of its own.
  Weight take(const View& view);
  /// A dense view of memory that is the step's own while it runs.
  View add_temporary(Step& step, const TensorType& type);
};

std::unique_ptr<Kernel> make_loop(const Workshop& shop, const Fused& fused);
/// For a MatMul or a GroupedMatMul.
std::unique_ptr<Kernel> make_matmul(Workshop& shop, Step& step);
/// With `join_groups`, narrow groups run several at a time, with zeros for the weights between them.
std::unique_ptr<Kernel> make_conv(Workshop& shop, Step& step, bool join_groups);
/// A direct convolution for rare runs. It reads the weights where they are, and so keeps no packed copy.
std::unique_ptr<Kernel> make_spare_conv(Workshop& shop, const Step& step);
/// Null unless the step is a convolution that Winograd's method makes faster.
std::unique_ptr<Kernel> make_winograd(Workshop& shop, Step& step);
/// Null unless the step is a MatMul or a Conv for which oneDNN has a real kernel, with exact sums of
/// integers. Unless `always` is set, that kernel must also use instructions that Ingot's own do not.
std::unique_ptr<Kernel> make_onednn(Workshop& shop, Step& step, bool always);
/// Whether a Conv's groups are narrow enough, and its operands plain enough, for `make_channelwise`.
bool mixes_within_vectors(const Workshop& shop, const Step& step);
/// For a Pool, a Conv in which each channel is a group, or one that `mixes_within_vectors`.
std::unique_ptr<Kernel> make_channelwise(Workshop& shop, Step& step);
std::unique_ptr<Kernel> make_attention(Workshop& shop, Step& step);
std::unique_ptr<Kernel> make_paged_attention(Workshop& shop, Step& step);
/// For a step that `blocked::takes`.
std::unique_ptr<Kernel> make_triangles(Workshop& shop, Step& step);
/// For Scatter, Scan, Sort, Compact and Nms.
std::unique_ptr<Kernel> make_ordered(Workshop& shop, Step& step);

}  // namespace ingot::cpu
