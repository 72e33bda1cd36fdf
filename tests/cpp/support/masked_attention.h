#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace ingot::testing {

/// The ways in which models change scores. Each mask hides all the keys of some queries.
enum class Masking : std::uint8_t {
  window,             ///< A band of booleans, and padding.
  holes,              ///< Booleans that hide blocks anywhere, and replace their scores.
  finite_padding,     ///< A choice between 0 and the lowest float.
  float_padding,      ///< Floats for each key, which only the request knows.
  float_matrix,       ///< The same for each query too.
  chosen_bias,        ///< select(keep, bias, fill), as in T5.
  bias_and_padding,   ///< Their sum, in float32.
  repeating_windows,  ///< As in Swin.
  small_grid,         ///< As in SAM's windows.
  wide_grid,
  odd_grid,
  capped_with_sinks,  ///< And a causal offset, as in Gemma and gpt-oss.
  added_triangle,
  alibi,           ///< A slope for each head times the distance, and padding.
  causal_table,    ///< A table of relative positions, under a triangle that replaces scores.
  score_function,  ///< Spelt out: a gate for each key, a scale that only the request knows, and a sigmoid.
};
std::vector<Masking> all_maskings();
std::ostream& operator<<(std::ostream& stream, Masking masking);

/// What becomes of one head's last key, which the mask hides from most queries.
enum class LastKey : std::uint8_t { ordinary, nan, outweighs_fill };

/// An Attention with one whole mask, after the optimiser has split that for a GPU.
struct MaskedAttention {
  explicit MaskedAttention(Masking masking, LastKey last_key = LastKey::ordinary, std::int64_t head_dim = 16,
                           DType type = DType::f16);

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  std::vector<Tensor> inputs;
  /// What `ref` made of the graph before it was optimised.
  std::vector<Tensor> expected;
};

}  // namespace ingot::testing
