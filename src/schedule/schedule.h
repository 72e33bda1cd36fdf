#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "schedule/fused.h"
#include "schedule/view.h"

namespace ingot {

struct EpilogueExtras;

struct Buffer {
  enum class Kind : std::uint8_t {
    input,     ///< The caller's, never written.
    output,    ///< The caller's. Later steps may read it back.
    constant,  ///< The elements of `value`, in row-major order.
    scratch,   ///< Packed: it holds anything until a step writes it.
    counters,  ///< One step's own. It is zero before the first run, and the step leaves it so.
  };

  Kind kind = Kind::scratch;
  Dim bytes;
  /// For an input or an output, its number in the graph.
  int port = 0;
  /// For a constant. It may itself be strided, so that repacking costs nothing until it is placed.
  Weight value;
};

/// One fused piece of work. No step has an empty operand or result, and only an Update writes memory that it
/// reads.
///
/// - With `parts`: a region, which has no operator or views of its own. See region.h.
/// - No `op`: `fused` is a canonical loop.
/// - MatMul: any strides, but a constant b has k fastest, and encoded weights are dense. `fused` is an
///   epilogue.
/// - GroupedMatMul: the same, but a has k fastest, and the indices are dense.
/// - Conv and Pool: channels have stride 1, and w is dense in that order. `fused` is an epilogue.
/// - Attention: q, k and v have stride 1 on their last axis, and so has the one of `outputs`.
///   In 8 bits it has an epilogue instead.
/// - Any other: dense `inputs` and `outputs`.
///
/// An epilogue has no reduced axes, and views with any strides. Unless it is paired, it has the shape of the
/// operator's result.
struct Step {
  /// The names of the model's nodes that it computes, the main one first.
  std::string name;
  std::optional<Op> op;
  std::vector<View> inputs;
  std::vector<View> outputs;
  Fused fused;
  /// Whether the target has repacked a product's 4-bit codes, as `with_interleaved_codes` does.
  bool has_interleaved_codes = false;
  /// A region's steps, in order, and the scratch that only they touch. Its kernels need not store that.
  std::vector<Step> parts;
  std::vector<int> private_buffers;
  /// Further buffers that the target's way of running this step uses.
  std::vector<int> temporaries;
  /// What a GEMM or a convolution does for the norms around it, if anything. See epilogue_extras.h.
  std::shared_ptr<const EpilogueExtras> extras;
};

/// A graph as steps over buffers, in an order that they can run in.
struct Schedule {
  std::shared_ptr<Symbols> symbols;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// Whether `constant` has been called, so that more than the constant buffers may depend on the weights.
  mutable bool has_read_weights = false;

  /// Adds a buffer, and returns a dense view of it.
  View add_scratch(const TensorType& type, const AxisOrder& order);
  View add_constant(Weight value);
  /// What a static view of a constant buffer shows.
  Weight weight(const View& view) const;
  /// Its elements. A layout that is made from these, and not by a transform, is made again for every plan.
  Tensor constant(const View& view) const;
  bool is_constant(const View& view) const { return buffers[view.buffer].kind == Buffer::Kind::constant; }
};

/// Fuses a tidy graph without control flow into steps, and lays out its values. With `pairs_columns`, a
/// GEMM whose even and odd columns are read apart gets a paired epilogue.
Schedule make_schedule(const Graph& graph, bool pairs_columns = false);

/// The last part of a region that has an operator, or else its last. Any other step is its own.
const Step& main_part(const Step& step);

/// The views that a step reads and writes, its temporaries and private buffers aside.
std::vector<const View*> reads_of(const Step& step);
std::vector<const View*> writes_of(const Step& step);

/// The least arithmetic and memory traffic that a step needs.
struct Work {
  std::int64_t flops = 0;
  std::int64_t bytes = 0;
};
Work work_of(const Step& step, Bindings bindings);

/// A short description for profiles and logs: "conv float16[1, 64, 56, 56] by float16[64, 64, 3, 3]".
std::string describe(const Step& step);
std::string to_string(const Step& step);
std::string to_string(const Schedule& schedule);

}  // namespace ingot
