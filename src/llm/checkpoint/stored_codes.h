#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llm/checkpoint/checkpoint.h"
#include "llm/checkpoint/matrix.h"

/// The steps that the formats of quantized checkpoints have in common.
namespace ingot::llm {

/// The weights that share a scale.
struct Group {
  std::int64_t outputs = 1;
  std::int64_t inputs = 0;
};

/// One linear layer's tensors, on their way to a Matrix.
class StoredCodes {
 public:
  StoredCodes(const Checkpoint& checkpoint, const MatrixSpec& spec);

  const MatrixSpec& spec;
  const std::int64_t outputs;
  const std::int64_t inputs;
  Matrix matrix;

  /// Parts are named by what follows the module's name: ".qweight".
  bool has(const std::string& part) const { return checkpoint_.has(spec.module + part); }
  const StoredTensor& at(const std::string& part) const { return checkpoint_.at(spec.module + part); }
  /// `shape` leaves out any axis of experts.
  Tensor read(const std::string& part, std::initializer_list<DType> types, const Extents& shape) const;
  /// int32 words that hold `count` fields of `bits` in each of `rows` rows.
  Tensor read_words(const std::string& part, std::int64_t rows, std::int64_t count, int bits) const;
  /// Floats, or exponents in uint8, as a type that the kernels take.
  Tensor read_scales(const std::string& part, const Extents& shape) const;
  [[noreturn]] void expected(const std::string& part, const std::string& wanted) const;

  /// From unsigned fields of at most 8 bits, end to end in each output's row of words. An `index` gives each
  /// input's group, and then sets the size of groups.
  void set_codes(const Tensor& words, int bits, const Tensor& index = {});
  /// From uint8 [outputs, inputs], with a code in each.
  void set_levels(const Tensor& levels, int bits);
  /// From `part`, with a scale for the tensor, for each output, or for each of one kind of `groups`.
  void set_scales(const std::string& part, const std::vector<Group>& groups);
  /// From `part`, as [groups of inputs, outputs].
  void set_swapped_scales(const std::string& part, std::int64_t group_size);
  /// From numbers of any type that broadcast to the scales.
  void set_zeros(const Tensor& zeros);

 private:
  const Checkpoint& checkpoint_;
};

/// The `count` fields in each row of words that AWQ's order fills with fields 0, 2, 4, 6, 1, 3, 5 and 7.
Tensor deinterleaved_rows(const Tensor& words, std::int64_t count);

/// Adds to each byte of a uint8 tensor, in place, and keeps the low `bits`.
void add_to_fields(const Tensor& fields, int amount, int bits);

}  // namespace ingot::llm
