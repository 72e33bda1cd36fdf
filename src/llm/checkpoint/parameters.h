#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "ingot/options.h"
#include "llm/checkpoint/checkpoint.h"
#include "llm/checkpoint/matrix.h"
#include "llm/checkpoint/quantized_formats.h"
#include "llm/checkpoint/rounding.h"

namespace ingot::llm {

/// Whether the precision turns weights into codes.
bool is_quantized(std::optional<Precision> precision);

/// A decoder's weights as it runs them, by their names in the checkpoint.
struct Parameters {
  struct Linear {
    MatrixSpec spec;
    Matrix matrix;
  };

  std::map<std::string, Linear> linears;
  /// The embeddings as a matrix, where they are also the head.
  std::optional<Matrix> tied_head;
  /// Embeddings, norms, biases and sinks.
  std::map<std::string, Tensor> tensors;
};

/// Reads each weight when it is first asked for, brings it to the precision, and hands it to a Spool. So the
/// heap holds one layer's matrix at a time.
class ParameterLoader {
 public:
  /// `quantization` is config.json's `quantization_config`.
  ParameterLoader(Checkpoint checkpoint, const Json& quantization, std::optional<Precision> precision,
                  std::int64_t heap_bytes);

  /// Gives out the weights that an earlier loader has read, and reads nothing.
  ParameterLoader(Checkpoint checkpoint, Parameters loaded)
      : checkpoint_(std::move(checkpoint)), format_({}), loaded_(std::move(loaded)) {}

  const Checkpoint& checkpoint() const { return checkpoint_; }

  /// A table of embeddings takes a 16-bit precision's type. Anything else keeps its own.
  const Tensor& tensor(const std::string& name, const Extents& shape, bool is_table = false);
  const Matrix& matrix(const MatrixSpec& spec);
  /// A head that multiplies by the embeddings.
  const Matrix& tied(const MatrixSpec& spec, const Tensor& embeddings);

  /// While this is set, `matrix` leaves floats as they are, for `round` to quantize later.
  void defer_rounding(bool defers) { defers_rounding_ = defers; }
  /// Does nothing to a matrix that is not to be quantized.
  void round(const MatrixSpec& spec, const Feedback* feedback);

  Parameters take() { return std::move(loaded_); }

 private:
  bool rounds(const MatrixSpec& spec) const;
  /// Streams a tensor to the spool, unless it is only to be worked on.
  Tensor read_floats(const std::string& name, const Extents& shape, bool narrows, bool is_final);
  Matrix read_matrix(const MatrixSpec& spec, bool is_final);
  void finish(const MatrixSpec& spec, Matrix& matrix, const Feedback* feedback);

  Checkpoint checkpoint_;
  QuantizedFormat format_;
  std::optional<Precision> precision_;
  Spool spool_;
  Parameters loaded_;
  bool defers_rounding_ = false;
};

}  // namespace ingot::llm
