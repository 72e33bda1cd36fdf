#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "ingot/tensor.h"

namespace ingot::llm {

/// A linear layer that a config calls for.
struct MatrixSpec {
  enum class Role : std::uint8_t { projection, router, head };

  /// Its name in the checkpoint. For experts that are stored one by one, `*` stands for their numbers; for
  /// those in one tensor, it is that tensor's name.
  std::string module;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  /// 0 for a single matrix.
  std::int64_t experts = 0;
  /// Floats are stored as [inputs, outputs].
  bool is_transposed = false;
  Role role = Role::projection;

  bool is_split() const { return module.find('*') != std::string::npos; }
  /// One of those that are stored one by one.
  MatrixSpec expert(std::int64_t number) const;
  std::string weight_name() const { return experts > 0 ? module : module + ".weight"; }
  /// These sizes, after the axis of experts if there is one.
  Extents shape(Extents sizes) const;
};

/// The weights of a linear layer, as dense host tensors in the layout that `ingot.Linear` takes. A matrix for
/// each of several experts adds a first axis to every tensor.
struct Matrix {
  std::int64_t inputs = 0;
  /// Floats [outputs, inputs], or codes as uint8 [outputs, bytes], the low half of a byte first.
  Tensor values;

  /// Only for codes: [groups of outputs, groups of inputs]. A weight is (code - zero) * scale.
  Tensor scales;
  /// Like the scales. Without them, every group has `zero`.
  Tensor zeros;
  int zero = 0;
  DType code = DType::u8;
  std::int64_t group_inputs = 0;
  std::int64_t group_outputs = 1;
  /// Only where groups are not runs of inputs: int32 [inputs], the input that each column of codes reads.
  Tensor order;

  bool is_encoded() const { return scales.defined(); }
  std::int64_t outputs() const { return values.shape().end()[-2]; }
};

/// All of a Matrix's tensors, of which any but the first may be undefined.
inline constexpr Tensor Matrix::* matrix_parts[] = {&Matrix::values, &Matrix::scales, &Matrix::zeros,
                                                    &Matrix::order};

/// A view of `count` positions of the first axis.
Tensor rows_of(const Tensor& tensor, std::int64_t first, std::int64_t count);
/// A dense tensor's memory as another type. The last axis takes up any difference in size.
Tensor reinterpreted(const Tensor& tensor, DType type);
/// A dense copy with the last two axes swapped.
Tensor swapped(const Tensor& tensor);

/// The first `count` fields of `bits` in each row of a dense tensor, as uint8. Low bits come first.
Tensor unpacked_rows(const Tensor& words, int bits, std::int64_t count);
/// Rows of uint8 as fields of 4 or 8 bits, each filled with zeros to a multiple of `word_bytes`.
Tensor packed_rows(const Tensor& fields, int bits, std::int64_t word_bytes = 1);

Matrix expert_of(const Matrix& matrix, std::int64_t expert);

/// The weights of a single matrix, as floats of this type.
Tensor dequantized(const Matrix& matrix, DType type);

/// The matrices that `read` gives for each expert, as one. It holds one of them at a time. `name` is for the
/// error if they are not all encoded alike.
Matrix stacked(std::int64_t experts, const std::function<Matrix(std::int64_t)>& read,
               const std::string& name);

}  // namespace ingot::llm
