#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llm/architecture/families.h"
#include "llm/architecture/rope.h"

namespace ingot::llm {

enum class Activation : std::uint8_t {
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  relu,
  relu_squared,
  relu6,
  leaky_relu,
  hardswish,
  mish,
  sigmoid,
  tanh,
  identity,
};

struct LayerShape {
  /// The keys that a token sees, its own included. 0 is all.
  std::int64_t window = 0;
  /// What the attention's scores are multiplied by.
  double scale = 1;
  /// Which of the Architecture's.
  std::optional<int> rope;
  bool has_experts = false;
};

/// All that config.json says about a decoder's arithmetic, in one spelling.
struct Architecture {
  const Family& family;
  std::int64_t vocabulary = 0;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  /// What the config declares, and the most that a user may ask for.
  std::int64_t context = 0;
  std::int64_t longest_context = 0;

  Activation activation = Activation::silu;
  double norm_epsilon = 0;
  /// 0 is none.
  double attention_softcap = 0;
  double logit_softcap = 0;
  bool has_attention_bias = false;
  bool has_mlp_bias = false;
  bool ties_embeddings = false;

  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t expert_intermediate = 0;
  /// Whether the weights of a token's experts add up to 1.
  bool normalizes_experts = false;

  std::vector<Rope> ropes;
  std::vector<LayerShape> layers;
  /// The config's `eos_token_id`, or the family's.
  Json end_tokens;
};

/// Throws a ModelError that names the key whose value is wrong, or is unknown to Ingot.
Architecture read_architecture(const Json& config);

}  // namespace ingot::llm
