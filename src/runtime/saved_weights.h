#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/draft.h"
#include "base/files.h"
#include "ingot/tensor.h"
#include "weights/spool.h"

/// The records that end a saved program, one for each large tensor. docs/reference/saved-programs.md gives
/// the format.
namespace ingot::runtime {

/// Writes each in the narrowest type that holds it exactly, and equal ones once.
void write_weights(std::span<const Tensor> tensors, const ByteSink& write);

/// Throws a ModelError for anything that `write_weights` does not write.
class WeightReader {
 public:
  /// `file`, if not null, is the mapped file that ends with `records`. The tensors go to `spool`, if that is
  /// not null.
  WeightReader(std::string_view records, const InputFile* file, Spool* spool)
      : rest_(records), file_(file), spool_(spool) {}

  /// The next tensor, which shares no memory with the records.
  Tensor read(DType dtype, const Extents& shape);
  bool is_done() const { return rest_.empty(); }

 private:
  /// Passes over so many bytes.
  std::string_view take(std::int64_t size);
  /// Both are for bytes that have been taken.
  std::string fetch(std::string_view part) const;
  std::int64_t offset_of(std::string_view part) const;
  /// Gives the digests of their blocks too.
  Tensor read_elements(DType stored, DType dtype, const Extents& shape, std::vector<std::string>& digests);

  std::string_view rest_;
  const InputFile* file_;
  Spool* spool_;
  std::vector<Tensor> earlier_;
};

}  // namespace ingot::runtime
