#pragma once

#include "targets/cpu/kernel.h"

namespace ingot::cpu {

/// How GEMMs of these element types are computed.
struct Arithmetic {
  Arithmetic(DType a, DType b, const Routines& routines);
  Arithmetic(DType elements, const Routines& routines) : Arithmetic(elements, elements, routines) {}
  /// For rows of RoundedBlocks by codes, which their panels multiply.
  static Arithmetic for_rounded_rows(const Routines& routines);

  /// What both operands are converted to, and the type of the accumulators. Bytes keep their bits.
  DType operand;
  DType accumulator;
  Multiply multiply;
  /// K is padded to a multiple of this, with zeros.
  int k_multiple = 1;
  int lanes;
  int panel_width;
  int panel_rows;
};

/// A GEMM's B, [batch..., K, N], read in panels of `panel_width` columns.
class Panels {
 public:
  virtual ~Panels() = default;

  /// Comes before a run's first `read`.
  virtual void prepare(const Frame& /*frame*/) const {}
  /// Rows `first` to `first + length` of the panel that starts at `column`, each of `panel_width` operands
  /// with zeros past the last column. They may be built in `room`.
  virtual const void* read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
                           std::int64_t length, void* room) const = 0;
  /// Where those rows are held, for prefetching. It may be null.
  virtual const void* address(const Frame& /*frame*/, std::int64_t /*batch*/, std::int64_t /*column*/,
                              std::int64_t /*first*/) const {
    return nullptr;
  }

  /// Whether a batch of so many rows goes to `multiply`, instead of `read` and the microkernel.
  virtual bool multiplies(std::int64_t /*rows*/) const { return false; }
  virtual void multiply(const Frame& /*frame*/, std::int64_t /*batch*/, std::int64_t /*column*/,
                        const SliceCall& /*call*/) const {}
};

/// Panels of a view of a step's input. A constant is packed once, and the original is not needed again.
/// Floats that have 16 bits, or had before they were widened, keep that size.
std::unique_ptr<Panels> make_panels(Workshop& shop, const View& view, const Arithmetic& arithmetic);

/// The same, but packed as they are read even if the view is a constant.
std::unique_ptr<Panels> make_unpacked_panels(const View& view, const Arithmetic& arithmetic);

/// Panels of weights [batch..., K, N].
std::unique_ptr<Panels> make_panels(const Weight& weights, const Arithmetic& arithmetic);

/// Writes K rows of up to `panel_width` columns as a panel.
void pack_panel(const Arithmetic& arithmetic, const Matrix& source, std::int64_t k, std::int64_t n,
                void* panel);

/// Matrix number `batch` of a view [batch..., rows, columns].
Matrix matrix_at(const Frame& frame, const View& view, std::int64_t batch);

}  // namespace ingot::cpu
