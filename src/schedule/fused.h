#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "schedule/view.h"

namespace ingot {

/// One value of a fused loop, computed at every point of the loop's shape. Floats narrower than 32 bits are
/// held as float32: only `cast` and a store round them.
struct Instruction {
  enum class Kind : std::uint8_t {
    load,         ///< The element of `view`: see `index` and `guard`.
    position,     ///< The int64 offset + i * strides[0] + ... of `view`, which has no buffer.
    literal,      ///< The rank-0 `value`.
    result,       ///< In an epilogue, the element that the step's operator has computed.
    random,       ///< random_unit(seed, run, operand 0).
    map,          ///< `fn` of the operands.
    cast,         ///< Operand 0, converted as op::Cast does.
    bitcast,      ///< The bits that operand 0 has when stored in its own type.
    check_index,  ///< op::CheckIndex of operand 0, whose limit is operand 1.
    watch,        ///< op::Watch of operand 0, whose limit is the literal operand 1.
    reduce,  ///< `combine` over operand 0 along the reduced axes. Every point of a row sees the same value.
  };

  Kind kind = Kind::literal;
  DType dtype = DType::f32;
  /// Numbers of earlier instructions.
  std::vector<int> operands;
  /// True if the value does not vary along the reduced axes.
  bool per_row = false;

  View view;
  /// For a load, an earlier int64 instruction or -1: the element lies a further index * index_stride on.
  int index = -1;
  Dim index_stride;
  /// For a load, an earlier boolean instruction or -1: where it is false the value is zero, and the view's
  /// address may be invalid and must not be read.
  int guard = -1;

  /// For a result of a `paired` epilogue: 0 in the even column, and 1 in the odd one.
  int lane = 0;

  Tensor value;
  Fn fn = Fn::add;
  Combine combine = Combine::sum;
  bool saturate = false;
  bool nan_counts = false;
  std::uint64_t seed = 0;
  /// The node to name if a `watch` goes off, or if this faults, as `check_index`, and integer `div` and
  /// `rem`, can.
  Origin origin;
};

struct Store {
  /// An instruction of the view's type.
  int value = 0;
  View view;
  /// True if the view has one element for each row, and stride 0 on the reduced axes. Store it once.
  bool per_row = false;
};

/// Straight-line code run at every point of `shape`, which every view has too. No store overlaps a load.
struct Fused {
  Shape shape;
  /// How many trailing axes `reduce` instructions run over. A row is all the points that differ only on
  /// those. With none, a row is one point.
  int reduced_rank = 0;
  std::vector<Instruction> instructions;
  std::vector<Store> stores;
  /// Whether it is an epilogue each of whose points takes two adjacent columns of a GEMM's result.
  bool is_paired = false;

  /// The views of the loads, positions and stores, for rewriting them all alike.
  std::vector<View*> views();
};

/// The instructions that `instruction` reads: its operands, index and guard.
std::vector<int> reads_of(const Instruction& instruction);

/// Transposes the loop's shape and all its views.
void permute_axes(Fused& fused, const AxisOrder& order);

/// Keeps only the instructions that some store needs. With no reduced axes, a reduction becomes its operand.
void drop_unused(Fused& fused);

/// Puts the axes in the order that the loop's memory has them, fastest last (kept and reduced axes each among
/// themselves), and merges all that can be. The rank may become 0.
void canonicalize(Fused& fused);

/// A canonical loop that copies between views of one shape, casting if their types differ.
Fused copy_loop(const View& from, const View& to);

/// The shape of the result that an epilogue reads.
Shape result_shape(const Fused& epilogue);

/// An epilogue as a canonical loop of its own, which reads the operator's results, of any type, from
/// `results`.
Fused standalone_epilogue(Fused epilogue, const View& results);

/// Whether an epilogue does nothing but store the operator's results to one view.
bool only_stores_result(const Fused& epilogue);

std::string to_string(const Fused& fused);

}  // namespace ingot
