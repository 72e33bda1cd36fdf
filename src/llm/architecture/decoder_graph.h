#pragma once

#include <map>
#include <string>
#include <vector>

#include "ingot/model_builder.h"
#include "llm/architecture/architecture.h"
#include "llm/architecture/decoder.h"
#include "llm/checkpoint/parameters.h"

namespace ingot::llm {

/// The tensor that holds the embeddings. Of two that are tied, a writer may keep either.
std::string embedding_name(const Architecture& architecture, const Checkpoint& checkpoint);

/// Writes a decoder, or one of its layers, as a Model. The residual stream is float32 [tokens, hidden].
class DecoderGraph {
 public:
  /// A product that has been written, and the value that it reads.
  struct Product {
    MatrixSpec spec;
    /// Empty if each expert reads its own.
    std::string input;
  };

  /// Declares `positions`, `sequences` and `block_table`. `decoder` gives the type and the context, and gains
  /// the state, the sizes and the places of adapters.
  DecoderGraph(const Architecture& architecture, ParameterLoader& loader, const DecoderSettings& settings,
               Decoder& decoder);

  ModelBuilder& builder() { return b_; }
  const std::vector<Product>& products() const { return products_; }

  /// Declares `tokens`.
  std::string embedded();
  /// Declares the layer's pages.
  std::string layer(int number, const std::string& stream);
  /// Declares `logit_rows`.
  std::string logits(const std::string& stream);
  /// With this output first, and the new pages after it.
  Model build(const std::string& name, const std::string& value);

 private:
  std::string cast(const std::string& x, DType type);
  std::string reshaped(const std::string& x, const Extents& shape);
  std::string columns(const std::string& x, std::int64_t first, std::int64_t end, std::int64_t step = 1);
  std::string scaled(const std::string& x, double factor, DType type = DType::f32);
  std::string parameter(const std::string& name, const Extents& shape, DType type);
  std::string looked_up(const std::string& name, std::int64_t rows, const std::string& indices);

  std::string normalized(const std::string& module, const std::string& x, std::int64_t width);
  std::string activated(const std::string& x);
  /// `experts` names one for each row of x, if the matrix has any.
  std::string multiplied(const std::string& module, const Matrix& matrix, std::string x, DType result,
                         const std::string& experts = "");
  std::string adapted(const MatrixSpec& spec, const std::string& x, DType result);
  std::string linear(const MatrixSpec& spec, const std::string& x, bool has_bias, DType result);
  MatrixSpec projection(const std::string& module, std::int64_t outputs, std::int64_t inputs) const;

  std::string rotated(const std::string& x, std::int64_t heads, int rope);
  std::string attention(int number, const std::string& x);
  std::string mlp(const std::string& x);
  std::string mixture_of_experts(const std::string& x);

  const Architecture& a_;
  const Family& family_;
  ParameterLoader& loader_;
  const DecoderSettings& settings_;
  Decoder& decoder_;
  const DType type_;
  ModelBuilder b_;
  /// Of the current layer's modules.
  std::string prefix_;
  /// The cosines and sines of each RoPE.
  std::map<int, std::array<std::string, 2>> angles_;
  std::vector<std::pair<std::string, std::string>> new_pages_;
  std::vector<Product> products_;
};

}  // namespace ingot::llm
