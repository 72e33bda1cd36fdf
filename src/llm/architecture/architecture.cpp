// transformers' classes are the specification of config.json: their defaults, and which keys each one reads.
#include "llm/architecture/architecture.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>
#include <utility>

#include "base/format.h"

namespace ingot::llm {
namespace {

/// Far beyond any real model's, and small enough that products of two cannot overflow.
constexpr std::int64_t most_size = 1 << 24;
constexpr std::int64_t most_layers = 1 << 14;
constexpr std::int64_t most_positions = std::numeric_limits<std::int32_t>::max();

std::int64_t size_from(const Json& value) { return value.integer(1, most_size); }

Activation activation_of(const Json& name) {
  using enum Activation;
  static constexpr std::pair<std::string_view, Activation> known[] = {
      {"silu", silu},
      {"swish", silu},
      {"gelu", gelu},
      {"gelu_python", gelu},
      {"gelu_new", gelu_tanh},
      {"gelu_fast", gelu_tanh},
      {"gelu_accurate", gelu_tanh},
      {"gelu_pytorch_tanh", gelu_tanh},
      {"gelu_python_tanh", gelu_tanh},
      {"quick_gelu", quick_gelu},
      {"relu", relu},
      {"relu2", relu_squared},
      {"relu6", relu6},
      {"leaky_relu", leaky_relu},
      {"hardswish", hardswish},
      {"mish", mish},
      {"sigmoid", sigmoid},
      {"tanh", tanh},
      {"linear", identity},
  };
  std::vector<std::string_view> names;
  for (const auto& [spelling, activation] : known) {
    if (name.is(spelling)) return activation;
    names.push_back(spelling);
  }
  name.refuse(text("Ingot has {}", join(names)));
}

Json completed(const Json& stored, const Family& family) {
  const auto parsed = [&](const char* object) { return Json::parse(object, family.name); };
  Json config =
      stored.with_defaults(parsed(family.defaults))
          .with_defaults(parsed(R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4})"));
  if (const Json rope = parsed(family.defaults)["rope_parameters"]; rope && !config["rope_parameters"])
    config = config.with("rope_parameters", rope);
  for (const auto& [key, value] : parsed(family.fixed).members()) config = config.with(key, value);
  return config;
}

void read_sizes(Architecture& a, const Json& config) {
  const bool is_gpt2 = a.family.is_gpt2;
  const auto either = [&](const char* usual, const char* gpt2) {
    return is_gpt2 && !config[usual] ? config[gpt2] : config[usual];
  };
  a.vocabulary = size_from(config["vocab_size"]);
  a.hidden = size_from(either("hidden_size", "n_embd"));
  const Json heads = either("num_attention_heads", "n_head");
  a.heads = size_from(heads);
  a.kv_heads = size_from(config["num_key_value_heads"] | heads);
  if (a.heads % a.kv_heads != 0)
    config["num_key_value_heads"].expected(text("a divisor of the {} heads", a.heads));
  if (!config["head_dim"] && (a.hidden < a.heads || (is_gpt2 && a.hidden % a.heads != 0)))
    heads.expected(text("a divisor of the hidden size, {}", a.hidden));
  a.head_size = config["head_dim"] ? size_from(config["head_dim"]) : a.hidden / a.heads;
  const Json inner = config[is_gpt2 ? "n_inner" : "intermediate_size"];
  a.intermediate = is_gpt2 && !inner ? 4 * a.hidden : size_from(inner);
  a.longest_context = a.context = either("max_position_embeddings", "n_positions").integer(1, most_positions);
  a.layers.resize(either("num_hidden_layers", "n_layer").integer(1, most_layers));
}

/// A list with an entry for each layer, or nothing.
std::vector<Json> by_layer(const Architecture& a, const Json& list) {
  const std::vector<Json> items = list.items();
  if (list && items.size() < a.layers.size()) list.expected(text("a list for {} layers", a.layers.size()));
  return items;
}

void read_windows(Architecture& a, const Json& config) {
  const Windows rule = a.family.windows;
  if (rule == Windows::none) return;
  const Json window = config["sliding_window"];
  const bool is_enabled = config["use_sliding_window"].flag();
  const bool has_window = window && (is_enabled || !a.family.gates_window);
  const std::vector<Json> types =
      rule == Windows::all ? std::vector<Json>() : by_layer(a, config["layer_types"]);
  const auto is_windowed = [&](std::int64_t i) {
    if (!types.empty()) {
      if (!types[i].is("sliding_attention") && !types[i].is("full_attention"))
        types[i].refuse("Ingot has full_attention and sliding_attention");
      return types[i].is("sliding_attention");
    }
    switch (rule) {
      case Windows::from_max_window_layers:
        return has_window && i >= config["max_window_layers"].integer(0, most_size);
      case Windows::all_but_every_nth: return (i + 1) % size_from(config["sliding_window_pattern"]) != 0;
      case Windows::without_rope: return has_window && is_enabled && !a.layers[i].rope;
      default: return has_window;
    }
  };
  for (std::int64_t i = 0; i < std::ssize(a.layers); ++i) {
    if (!is_windowed(i)) continue;
    if (window && !has_window) config["use_sliding_window"].expected("true, since layer_types has windows");
    a.layers[i].window = window.integer(1, most_positions);
  }
}

void place_ropes(Architecture& a, const Json& config) {
  if (a.family.is_gpt2) return;
  for (LayerShape& layer : a.layers) layer.rope = 0;
  if (!a.family.has_nope_layers) return;
  const std::vector<Json> has_rope = by_layer(a, config["no_rope_layers"]);
  for (std::int64_t i = 0; i < std::ssize(a.layers); ++i) {
    if (has_rope.empty() ? (i + 1) % size_from(config["no_rope_layer_interval"]) == 0
                         : has_rope[i].integer(0, 1) == 0)
      a.layers[i].rope.reset();
  }
}

void read_ropes(Architecture& a, const Json& config) {
  if (a.family.is_gpt2) return;
  a.ropes = {read_rope(config, a.family, a.head_size, false)};
  a.longest_context = std::max(a.context, a.ropes[0].reach);
  if (!a.family.has_rope_by_layer_type) return;
  a.ropes.push_back(read_rope(config, a.family, a.head_size, true));
  if (a.ropes[1].short_context != 0)
    config["rope_parameters"].refuse("Ingot has LongRoPE for full attention only");
  for (LayerShape& layer : a.layers) layer.rope = layer.window > 0 ? 1 : 0;
}

void read_scales(Architecture& a, const Json& config) {
  const double channels = a.family.is_gemma ? config["query_pre_attn_scalar"].positive_number()
                                            : static_cast<double>(a.head_size);
  const bool is_gpt2 = a.family.is_gpt2;
  for (std::size_t i = 0; i < a.layers.size(); ++i) {
    a.layers[i].scale = is_gpt2 && !config["scale_attn_weights"].flag() ? 1 : 1 / std::sqrt(channels);
    if (is_gpt2 && config["scale_attn_by_inverse_layer_idx"].flag())
      a.layers[i].scale /= static_cast<double>(i + 1);
  }
  const auto softcap = [&](const Json& cap) { return a.family.is_gemma && cap ? cap.positive_number() : 0; };
  a.attention_softcap = softcap(config["attn_logit_softcapping"]);
  a.logit_softcap = softcap(config["final_logit_softcapping"]);
}

void read_experts(Architecture& a, const Json& config) {
  if (a.family.experts == Experts::none) return;
  a.experts = (config["num_experts"] | config["num_local_experts"]).integer(0, most_size);
  if (a.experts == 0) return;
  a.experts_per_token = config["num_experts_per_tok"].integer(1, a.experts);
  a.expert_intermediate = size_from(config["moe_intermediate_size"] | config["intermediate_size"]);
  a.normalizes_experts = config["norm_topk_prob"].flag();
  if (a.family.experts == Experts::clamped && config["swiglu_limit"].number_or(7) != 7)
    config["swiglu_limit"].refuse("transformers' gpt_oss clamps at 7 in float and at this limit in MXFP4");
  for (std::int64_t i = 0; i < std::ssize(a.layers); ++i)
    a.layers[i].has_experts = (i + 1) % size_from(config["decoder_sparse_step"]) == 0;
  for (const Json& item : config["mlp_only_layers"].items()) {
    if (const std::int64_t i = item.integer(0, most_size); i < std::ssize(a.layers))
      a.layers[i].has_experts = false;
  }
}

}  // namespace

Architecture read_architecture(const Json& stored) {
  const Family& family = family_of(stored["model_type"]);
  const Json config = completed(stored, family);
  for (const char* key : {"use_bidirectional_attention", "add_cross_attention", "is_encoder_decoder"}) {
    if (config[key].flag()) config[key].refuse("Ingot generates text with causal decoders only");
  }
  if (config["is_causal"] && !config["is_causal"].flag())
    config["is_causal"].refuse("Ingot generates text with causal decoders only");
  if (!config["per_layer_config"].members().empty())
    config["per_layer_config"].refuse("Ingot needs every layer to have the same sizes");

  Architecture a = {family};
  read_sizes(a, config);
  a.activation = activation_of(config[family.is_gpt2    ? "activation_function"
                                      : family.is_gemma ? "hidden_activation"
                                                        : "hidden_act"]);
  a.norm_epsilon = config[family.is_gpt2 ? "layer_norm_epsilon" : "rms_norm_eps"].number();
  a.has_attention_bias = config["attention_bias"].flag();
  a.has_mlp_bias = config["mlp_bias"].flag();
  a.ties_embeddings = config["tie_word_embeddings"].flag();
  a.end_tokens = config["eos_token_id"];
  place_ropes(a, config);
  read_windows(a, config);
  read_ropes(a, config);
  read_scales(a, config);
  read_experts(a, config);
  return a;
}

}  // namespace ingot::llm
