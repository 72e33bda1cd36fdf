// The blocked algorithms for op::Cholesky, op::CholeskyInverse and op::TriangularSolve, as a series of small
// jobs that each target does in its own way. They work in the result's memory.
#pragma once

#include <cstdint>
#include <optional>

#include "schedule/schedule.h"

namespace ingot::blocked {

/// Whether `op` is one of the three.
bool takes(const Op& op);

/// A part of one matrix of a step. Offsets and strides count elements from that matrix's first.
struct Part {
  /// The step's first input, its second, or its first output.
  enum class Of : std::uint8_t { matrix, right_side, result };

  Of of = Of::result;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::int64_t offset = 0;

  /// Each range ends before its second number.
  Part row_range(std::int64_t begin, std::int64_t end) const;
  Part column_range(std::int64_t begin, std::int64_t end) const;
  Part transposed() const;
  /// With its last column first.
  Part mirrored() const;
};

/// result -= left right', where the result's columns are adjacent in memory. The operands may overlap the
/// result, and count as they were before it is written.
struct Update {
  Part result;
  Part left;
  Part right;
  /// If set, `right` is the first rows of `left`, and nothing above the result's diagonal is touched.
  bool is_symmetric = false;
  /// From this row on, `left` is a triangle: the last element of the next row counts as zero, and so on.
  std::optional<std::int64_t> triangle_row;
  /// If set, the product is added, and the rows from `triangle_row` on start from zero.
  bool adds = false;
};

/// Substitution against a lower triangle of at most `Sizes::panel` columns: rows = rows inverse(triangle').
struct Panel {
  enum class Job : std::uint8_t {
    solve,
    /// As `solve`, with ones for the diagonal.
    solve_unit,
    /// First replaces the triangle with its Cholesky factor. A pivot that fails stays as it is.
    factor,
    /// Also writes inverse(triangle') on and above the triangle's diagonal.
    invert,
  };

  Job job = Job::solve;
  Part triangle;
  /// There may be none.
  Part rows;
  /// The triangle's position in the whole. The panel at 0 starts the record of failed pivots.
  std::int64_t position = 0;
};

/// Where a lower triangle goes in a square. Any other element becomes zero.
enum class Spread : std::uint8_t { lower, upper, both };

class Worker {
 public:
  virtual ~Worker() = default;

  /// Copies all of the step's second input to its result. They may be the same memory.
  virtual void copy_right_side() = 0;
  /// Reads only the lower triangle of `from`, which may be `to` or its transpose.
  virtual void spread(const Part& from, const Part& to, Spread how) = 0;
  virtual void substitute(const Panel& panel) = 0;
  virtual void update(const Update& update) = 0;
};

struct Sizes {
  /// The most columns of a Panel.
  std::int64_t panel = 0;
  /// The most columns of an Update's operands; a multiple of `panel`.
  std::int64_t depth = 0;
};

/// Gives the worker the jobs for any one matrix of the step, in order. The result may be the memory of the
/// step's last input.
void run(const Step& step, Bindings bindings, const Sizes& sizes, Worker& worker);

/// The floating-point operations for all of the step's matrices.
double flops_of(const Step& step, Bindings bindings);

}  // namespace ingot::blocked
