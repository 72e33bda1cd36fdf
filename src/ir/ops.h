#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ingot/tensor.h"
#include "ir/dim.h"
#include "ir/functions.h"
#include "weights/weight.h"

namespace ingot {

class Graph;

struct TensorType {
  DType dtype = DType::f32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  Dim elements() const { return product(shape); }
  bool operator==(const TensorType&) const = default;
};

std::string to_string(const TensorType& type);

/// One spatial axis of a convolution or a pool. Output position o reads input positions
/// o * stride + k * dilation - pad, for k < size; those outside the input are left out.
struct WindowAxis {
  std::int64_t size = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  Dim pad;
  Dim output;
  bool operator==(const WindowAxis&) const = default;
};

/// Weights [k, n] that are held as narrow codes, in groups of `group_k` by `group_n` that share a scale. A
/// weight is (code - zero) * scale, which a kernel may round to the activations' type. It takes the operands
///
///     codes   uint8 [n, bytes]: a column's codes in order, the low half of a byte first. Integer codes may
///             be followed by padding;
///     scales  [ceil(n / group_n), ceil(k / group_k)];
///     zeros   like the scales, if `has_zeros`.
///
/// ir/matmul.h lists the types. The last group on either axis may be short.
struct WeightEncoding {
  DType code = DType::u4;
  DType scale = DType::f32;
  /// A whole number of bytes.
  std::int64_t group_k = 32;
  std::int64_t group_n = 1;
  bool has_zeros = false;
  /// Without zeros, the zero point of every group.
  int zero = 0;
  /// If set, the activations may be rounded: to int8 with a scale for each 32 along k, or for fp8 codes to
  /// fp8 with a scale for each row. An infinite one may then give NaN.
  bool rounds_activations = false;
  bool operator==(const WeightEncoding&) const = default;
};

/// One value of a ScoreFunction, at one batch, head, query and key. Floats are computed in float32.
struct ScoreValue {
  enum class Kind : std::uint8_t {
    score,     ///< The float32 scale * q k'.
    position,  ///< The place on axis `number`, as an int32 or an int64.
    term,      ///< The element of term `number`, which is [batch, heads, queries, keys].
    lookup,    ///< The element of term `number`, which has one axis, at operand 0. That must be in range.
    literal,   ///< `number`.
    map,       ///< `fn` of the operands. It cannot fault.
    cast,      ///< Operand 0, converted as op::Cast does.
  };

  Kind kind = Kind::score;
  DType dtype = DType::f32;
  /// Numbers of earlier values.
  std::vector<int> operands;
  double number = 0;
  Fn fn = Fn::add;
  bool operator==(const ScoreValue&) const = default;
};

/// Pointwise work that an attention kernel does on each score, as FlexAttention's score_mod is.
struct ScoreFunction {
  std::vector<ScoreValue> values;
  /// How many of the attention's operands it reads.
  int terms = 0;
  /// Unless negative, the float32 values that stand for the score, and for a bias operand.
  int score = -1;
  int bias = -1;
  bool operator==(const ScoreFunction&) const = default;
};

/// The primitives. Axes are never negative, nothing broadcasts or converts implicitly, and indices are int64.
/// Sums of 16-bit floats accumulate in float32 or wider. A "fault" makes the run throw an InputError that
/// names the node, and never touches other memory.
namespace op {

/// The graph's input number `index`.
struct Input {
  int index = 0;
  TensorType type;
  bool operator==(const Input&) const = default;
};

struct Constant {
  Weight value;
  /// Small tensors compare by their bits, and large ones by their address.
  bool operator==(const Constant& other) const;
};

/// An int64 tensor of a small static shape, whose elements are Dims.
struct Sizes {
  std::vector<Dim> values;
  Shape shape;
  bool operator==(const Sizes&) const = default;
};

/// The int64 vector 0, 1, ..., length - 1.
struct Iota {
  Dim length;
  bool operator==(const Iota&) const = default;
};

/// float32, uniform in [0, 1): element i is `random_unit(seed, run, i)` of ir/random.h, where `run` counts
/// the earlier runs of the compiled graph.
struct Random {
  Shape shape;
  std::uint64_t seed = 0;
  bool operator==(const Random&) const = default;
};

struct Elementwise {
  Fn fn = Fn::add;
  bool operator==(const Elementwise&) const = default;
};

/// Converts as `convert_elements` of base/elements.h does.
struct Cast {
  DType to = DType::f32;
  bool saturate = false;
  bool operator==(const Cast&) const = default;
};

/// Reads each element's bits as another type of the same size.
struct Bitcast {
  DType to = DType::f32;
  bool operator==(const Bitcast&) const = default;
};

/// (x, scale, zero) of one shape -> x / scale + zero in zero's type; x and scale share a float type. For an
/// integer type the quotient is first rounded to even, and the sum always saturates.
struct Quantize {
  bool saturate = true;
  bool operator==(const Quantize&) const = default;
};

/// (q, scale, zero) of one shape -> (q - zero) * scale in scale's type; q and zero share a type.
struct Dequantize {
  bool operator==(const Dequantize&) const = default;
};

/// Maps indices in [-limit, limit) to [0, limit). Any other gives 0 and is a fault.
struct CheckIndex {
  Dim limit;
  bool operator==(const CheckIndex&) const = default;
};

/// Gives its operand, a float of 16 or 32 bits. An element whose magnitude is past `limit` raises the node's
/// alarm, as does NaN if `nan_counts`. Unlike a fault, that stops nothing: see compiler/alarms.h.
struct Watch {
  float limit = 0;
  bool nan_counts = false;
  bool operator==(const Watch&) const = default;
};

struct Reshape {
  Shape shape;
  bool operator==(const Reshape&) const = default;
};

/// Output axis i is input axis `permutation[i]`.
struct Transpose {
  std::vector<int> permutation;
  bool operator==(const Transpose&) const = default;
};

/// Repeats axes of size 1. The rank stays.
struct Broadcast {
  Shape shape;
  bool operator==(const Broadcast&) const = default;
};

/// On every axis, output position i is input position start + i * step. Steps may be negative.
struct Slice {
  std::vector<Dim> starts;
  std::vector<std::int64_t> steps;
  Shape shape;
  bool operator==(const Slice&) const = default;
};

struct Concat {
  int axis = 0;
  bool operator==(const Concat&) const = default;
};

/// (x, fill): surrounds x with the rank-0 `fill`. No amount is negative.
struct Pad {
  std::vector<Dim> before;
  std::vector<Dim> after;
  bool operator==(const Pad&) const = default;
};

/// (data, indices): replaces `axis` with the axes of `indices`, which the graph itself must keep in range,
/// by CheckIndex or by clamping.
struct Gather {
  int axis = 0;
  bool operator==(const Gather&) const = default;
};

/// (data [n, width], indices [m] in range, updates [m, width]): data with each update applied to its row, in
/// order. Without `combine`, an update replaces the row.
struct Scatter {
  std::optional<Combine> combine;
  /// Promises that no index repeats, but for -1, whose update is skipped. Not with `combine`.
  bool distinct = false;
  bool operator==(const Scatter&) const = default;
};

/// A Scatter that replaces rows in place. (old, indices [m] in range, updates [m, width]) -> (old with the
/// updates, in old's own memory; int64 [m] and [m, width]: the undo log). `old` may have any shape, and is
/// taken as rows of `width`. It is an input or an Update's result, and all else that reads it must lead only
/// to this node. Each row that changes has one entry in the log, with its number and what it held; the other
/// entries have the number -1.
struct Update {
  bool distinct = false;
  bool operator==(const Update&) const = default;
};

/// The ascending `axes` stay, with size 1.
struct Reduce {
  Combine combine = Combine::sum;
  std::vector<int> axes;
  bool operator==(const Reduce&) const = default;
};

/// An inclusive running reduction along the last axis.
struct Scan {
  Combine combine = Combine::sum;
  bool operator==(const Scan&) const = default;
};

/// A stable sort along the last axis, in which NaN is the largest value -> the first `keep` (values,
/// indices).
struct Sort {
  bool descending = false;
  Dim keep;
  bool operator==(const Sort&) const = default;
};

/// (boolean [n]) -> (int64 [n]: the positions that are true, then zeros; int64 []: how many).
struct Compact {
  bool operator==(const Compact&) const = default;
};

/// Greedy non-maximum suppression for each batch and class.
/// (boxes float32 [batch, n, 4] as two opposite corners; order int64 [batch, classes, n]: box numbers, best
/// first; counts int64 [batch, classes]: how many of those are eligible; limit int64 []; threshold float32
/// [])
/// -> boolean [batch, classes, n]: whether each entry of `order` is kept. An entry goes if its intersection
/// over union with a kept one exceeds the threshold, or if `limit` are kept already.
struct Nms {
  bool operator==(const Nms&) const = default;
};

/// Reduces windows of x [batch, channels, spatial...].
struct Pool {
  Combine combine = Combine::max;
  std::vector<WindowAxis> window;
  bool operator==(const Pool&) const = default;
};

/// (a [batch..., m, k], b [batch..., k, n] or [k, n]) -> [batch..., m, n] of type `result`. The operands
/// share a type, or are int8 and uint8. `result` is that type, or float32 for floats, or int32 for 8-bit
/// integers. With an `encoding`, its operands stand in the place of b [k, n].
struct MatMul {
  DType result = DType::f32;
  std::optional<WeightEncoding> encoding = std::nullopt;
  bool operator==(const MatMul&) const = default;
};

/// (a [m, slots, k], b [matrices, k, n], indices [m, slots]) -> [m, slots, n]: each row of a times the matrix
/// that its index names, with MatMul's types. With an `encoding`, its operands stand in the place of b, each
/// with a first axis of matrices. As for Gather, the graph itself must keep the indices in range.
struct GroupedMatMul {
  DType result = DType::f32;
  std::optional<WeightEncoding> encoding = std::nullopt;
  bool operator==(const GroupedMatMul&) const = default;
};

/// (x [batch, in, spatial...], w [out, in / groups, window...]) -> [batch, out, output...], with MatMul's
/// types. When `transposed`, w has that same order of axes, and the window relates the two sides the other
/// way: input position i adds to output positions i * stride + k * dilation - pad.
struct Conv {
  std::vector<WindowAxis> window;
  std::int64_t groups = 1;
  bool transposed = false;
  DType result = DType::f32;
  bool operator==(const Conv&) const = default;
};

struct Softmax {
  int axis = 0;
  bool log = false;
  bool operator==(const Softmax&) const = default;
};

/// d / sqrt(mean(d * d) + epsilon) over the ascending `axes`, where d is x less its mean if `centered`, and
/// else x.
struct Normalize {
  std::vector<int> axes;
  bool centered = true;
  double epsilon = 0;
  bool operator==(const Normalize&) const = default;
};

/// (q [batch, heads, queries, d], k [batch, kv_heads, keys, d], v [batch, kv_heads, keys, dv], optionally
/// mask [batch, heads, queries, keys], and the operands that its `has_` flags name, in their order)
/// -> softmax(scale * q k' + biases + mask) v, as [batch, heads, queries, dv]. ir/attention.h has the
/// operands' types. Head h reads key head h / (heads / kv_heads). float8e4m3fn gives float32. A GPU may round
/// the weights of v to the operands' type.
struct Attention {
  double scale = 1;
  /// If set, query i sees only keys up to i + causal_offset.
  std::optional<Dim> causal_offset;
  /// A row whose scores are all minus infinity gives zeros if this is set, and otherwise NaN.
  bool zero_masked_rows = false;
  /// If set, every row whose softmax is NaN gives zeros: also one that has a NaN or an infinite score.
  bool zero_nan_rows = false;
  /// If set, an element of the mask that is at most this replaces its score, instead of being added to it.
  std::optional<double> replacing_limit;
  /// If set, the causal rule adds minus infinity to a score instead of replacing it, so that a NaN stays.
  bool adds_causal_mask = false;
  /// Unless 0, scale * q k' = s becomes softcap * tanh(s / softcap) before anything is added.
  double softcap = 0;
  /// The element that false stands for in a mask of booleans or of bits.
  double fill = -std::numeric_limits<double>::infinity();
  /// If set, false in such a mask also leaves out the biases.
  bool fill_replaces_bias = false;
  bool has_bias = false;
  bool has_grid_bias = false;
  bool has_sinks = false;
  bool has_block_map = false;
  bool has_gap = false;
  /// Comes before the mask, and in the place of a softcap. Only for a target that asks for `split_masks`.
  ScoreFunction function;
  bool operator==(const Attention&) const = default;
};

/// Causal attention for a flat batch of tokens, over a KV cache that already holds their keys and values.
/// (q [tokens, heads, d], k [pages, kv_heads, page_size, d], v [pages, kv_heads, page_size, dv], sequences
/// [tokens], positions [tokens], if `has_table` table [sequences, columns], if `has_sinks` sinks float32
/// [heads]) -> [tokens, heads, dv]. A token sees its sequence's keys up to its position, and reads no other
/// slot. Key i is in slot i % page_size of page table[sequence, i / page_size], where page_size is a static
/// power of two; without a table, a sequence is one page. All indices must be in range. k and v have q's
/// type, or are both float8e4m3fn.
struct PagedAttention {
  double scale = 1;
  /// Unless 0, a token sees only so many keys, its own among them.
  std::int64_t sliding_window = 0;
  /// Unless 0, a score s becomes softcap * tanh(s / softcap).
  double softcap = 0;
  bool has_table = false;
  /// A sink is a further score, which takes its share of the softmax and has no value.
  bool has_sinks = false;
  bool operator==(const PagedAttention&) const = default;
};

/// One recurrent layer, in one direction or both, whose inputs have been projected.
/// (x [steps, batch, directions, gates * hidden], weights [directions, gates * hidden, hidden], the first
/// hidden state [directions, batch, hidden], for an LSTM the first cell state, for a GRU the bias
/// [directions, hidden] of its candidate's product, if `has_lengths` lengths int64 [batch])
/// -> (every hidden state [steps, batch, directions, hidden], the last one, and an LSTM's last cell state).
/// The operands share a float type, and `result` is that type or float32. A step at or past its sequence's
/// length keeps the state and gives zeros. Lowering gives this only to a target that has asked for it, and a
/// Loop to any other.
struct Recurrent {
  /// Gates and activations are ONNX's defaults. A GRU has `linear_before_reset`.
  enum class Cell : std::uint8_t { lstm, gru, tanh, relu };

  Cell cell = Cell::lstm;
  /// Whether the first direction takes the last step first. A second direction always does.
  bool is_reversed = false;
  bool has_lengths = false;
  DType result = DType::f32;

  int gates() const { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }
  bool operator==(const Recurrent&) const = default;
};

/// Pools rows of a table of floats. (table [rows, width], indices [bags, length]) -> [bags, width], or with
/// offsets (table, indices [n], offsets) -> [bags, width]. If `has_weights`, a last operand of the indices'
/// shape and the table's type scales each row. Indices and offsets are int32 or int64. An index outside the
/// table is a fault, and so is a bag that is no range of the indices. An empty bag gives zeros.
struct EmbeddingBag {
  enum class Mode : std::uint8_t { sum, mean, max };
  enum class Offsets : std::uint8_t {
    none,
    starts,  ///< [bags]: a bag ends where the next starts, and the last with the indices.
    bounds,  ///< [bags + 1]
  };

  Mode mode = Mode::sum;
  Offsets offsets = Offsets::none;
  bool has_weights = false;
  /// Whether a negative index counts from the end.
  bool wraps = false;
  /// Unless negative, a row that is left out of every bag and its count.
  std::int64_t padding = -1;
  bool operator==(const EmbeddingBag&) const = default;
};

/// The next three take float32 or float64 matrices [batch..., n, n], and read only the triangle that `upper`
/// names.
///
/// (a) -> (the triangular factor, with zeros in the other triangle; int64 [batch...]: 0, or else the number,
/// from 1, of the first pivot that is not positive and finite, in which case the factor is unspecified).
struct Cholesky {
  bool upper = false;
  bool operator==(const Cholesky&) const = default;
};

/// (factor) -> the whole inverse of the matrix that it is the Cholesky factor of.
struct CholeskyInverse {
  bool upper = false;
  bool operator==(const CholeskyInverse&) const = default;
};

/// (a, b [batch..., n, columns]) -> x such that a x = b.
struct TriangularSolve {
  bool upper = false;
  /// Takes the diagonal to be ones, without reading it.
  bool unit_diagonal = false;
  bool operator==(const TriangularSolve&) const = default;
};

/// (trips int64 [], go boolean [], state..., captured...) runs `body` while `go` holds, at most `trips`
/// times. body: (iteration int64 [], state..., captured...) -> (go, state..., scanned...); state keeps its
/// types.
/// -> (state..., scanned..., iterations taken int64 []). Each scanned result is [capacity, ...], with zeros
/// in the rows past the iterations taken; a loop that scans must be given `trips` of at most `capacity`.
struct Loop {
  std::shared_ptr<Graph> body;
  int state_count = 0;
  Dim capacity;
  bool operator==(const Loop&) const = default;
};

/// (condition boolean [], captured...): runs one of two graphs of the captured values, with equal result
/// types.
struct Branch {
  std::shared_ptr<Graph> if_true;
  std::shared_ptr<Graph> if_false;
  bool operator==(const Branch&) const = default;
};

/// (int64 of a static shape) -> nothing. Binds the symbols from `first_symbol` on to the elements. Whatever
/// depends on those symbols runs in a later stage.
struct ReadSizes {
  int first_symbol = 0;
  bool operator==(const ReadSizes&) const = default;
};

/// Work that the runtime steers from the host, such as a loop whose state changes shape.
class HostTask;

/// Runs `task` on the inputs, in a stage of its own. It binds `symbol_count` symbols from `first_symbol` on,
/// which describe its results.
struct HostCall {
  std::shared_ptr<const HostTask> task;
  std::vector<TensorType> results;
  int first_symbol = 0;
  int symbol_count = 0;
  bool operator==(const HostCall&) const = default;
};

}  // namespace op

using Op =
    std::variant<op::Input, op::Constant, op::Sizes, op::Iota, op::Random, op::Elementwise, op::Cast,
                 op::Bitcast, op::Quantize, op::Dequantize, op::CheckIndex, op::Watch, op::Reshape,
                 op::Transpose, op::Broadcast, op::Slice, op::Concat, op::Pad, op::Gather, op::Scatter,
                 op::Update, op::Reduce, op::Scan, op::Sort, op::Compact, op::Nms, op::Pool, op::MatMul,
                 op::GroupedMatMul, op::Conv, op::Softmax, op::Normalize, op::Attention, op::PagedAttention,
                 op::Recurrent, op::EmbeddingBag, op::Cholesky, op::CholeskyInverse, op::TriangularSolve,
                 op::Loop, op::Branch, op::ReadSizes, op::HostCall>;

/// The result types of `op` on operands of these types. Sizes that must agree are guarded to.
/// Throws a ModelError that gives the rule and the values.
std::vector<TensorType> infer(const Op& op, std::span<const TensorType* const> inputs);

/// True for Reshape, Transpose, Broadcast and Slice, which move no data.
bool is_view(const Op& op);
/// The graphs that a Loop or a Branch holds.
std::vector<Graph*> subgraphs(const Op& op);

/// "add", "conv".
std::string name_of(const Op& op);

namespace op {
/// The name with the attributes.
std::string to_string(const Op& op);
}  // namespace op
using op::to_string;

}  // namespace ingot
