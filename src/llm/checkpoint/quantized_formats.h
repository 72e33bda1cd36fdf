#pragma once

#include <optional>

#include "llm/checkpoint/checkpoint.h"
#include "llm/checkpoint/matrix.h"
#include "model/json.h"

namespace ingot::llm {

class StoredCodes;

/// How a checkpoint stores its quantized matrices. Their codes are rearranged, and never rounded again.
class QuantizedFormat {
 public:
  /// From `quantization_config`, if there is one. Throws an UnsupportedError that names what Ingot lacks.
  explicit QuantizedFormat(Json config);

  /// Nothing if this matrix is stored as floats.
  std::optional<Matrix> read(const Checkpoint& checkpoint, const MatrixSpec& spec) const;

 private:
  Json config_;
  bool (*read_)(StoredCodes& codes, const Json& config) = nullptr;
};

}  // namespace ingot::llm
