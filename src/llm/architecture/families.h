#pragma once

#include <cstdint>

#include "model/json.h"

namespace ingot::llm {

/// Which layers attend through `sliding_window`.
enum class Windows : std::uint8_t {
  none,
  all,
  /// These four only apply where there are no `layer_types`.
  unless_listed,
  from_max_window_layers,
  all_but_every_nth,
  without_rope,
};

enum class Experts : std::uint8_t {
  none,
  /// Gated MLPs under a plain router.
  gated,
  /// gpt-oss: biases everywhere, gates and values in alternate columns, and a clamped SwiGLU.
  clamped,
};

/// What a checkpoint calls its modules. All but the first four follow a layer's prefix.
struct ModuleNames {
  /// Before every name but the head's. A checkpoint of the base model alone lacks it.
  const char* root = "model.";
  const char* embedding = "embed_tokens";
  const char* layers = "layers.";
  const char* final_norm = "norm";
  const char* attention_norm = "input_layernorm";
  const char* mlp_norm = "post_attention_layernorm";
  /// Null where there are three projections.
  const char* qkv = nullptr;
  const char* attention_output = "self_attn.o_proj";
  /// Null where there are two projections.
  const char* gate_up = nullptr;
  const char* up = "mlp.up_proj";
  const char* down = "mlp.down_proj";
};

/// How one `model_type` differs from Llama. The two JSON objects have config.json's keys.
struct Family {
  const char* name;
  /// For the keys that a config leaves out, as transformers' class has them.
  const char* defaults = "{}";
  /// What the family's code does whatever the config says.
  const char* fixed = "{}";
  Windows windows = Windows::none;
  /// The window only counts under `use_sliding_window`.
  bool gates_window = false;
  Experts experts = Experts::none;
  ModuleNames names = {};
  /// Queries, keys and values have a bias, and the attention's output has none.
  bool has_qkv_bias = false;
  bool has_qk_norm = false;
  bool has_sinks = false;
  /// Norms scale by 1 + weight and also follow each block, and embeddings are scaled by sqrt(hidden).
  bool is_gemma = false;
  /// Windowed and full layers each have their own RoPE.
  bool has_rope_by_layer_type = false;
  bool has_nope_layers = false;
  /// RoPE may cover part of a head, and "su" and "yarn" are old names for LongRoPE.
  bool is_phi = false;
  /// LayerNorm, learned positions, an MLP without a gate, and weights stored as [inputs, outputs].
  bool is_gpt2 = false;
};

/// Throws an UnsupportedError that names an unknown type, and lists the known ones.
const Family& family_of(const Json& model_type);

}  // namespace ingot::llm
