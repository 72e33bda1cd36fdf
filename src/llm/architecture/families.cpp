#include "llm/architecture/families.h"

#include <string_view>
#include <vector>

#include "base/format.h"

namespace ingot::llm {
namespace {

constexpr const char* no_biases = R"({"attention_bias": false, "mlp_bias": false})";
constexpr const char* no_mlp_bias = R"({"mlp_bias": false})";

constexpr Family families[] = {
    {.name = "llama",
     .defaults =
         R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 2})"},
    {.name = "mistral",
     .defaults =
         R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                     "sliding_window": 4096, "eos_token_id": 2})",
     .fixed = no_biases,
     .windows = Windows::unless_listed},
    {.name = "mixtral",
     .defaults =
         R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                     "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
                     "eos_token_id": 2})",
     .fixed =
         R"({"attention_bias": false, "mlp_bias": false, "norm_topk_prob": true, "decoder_sparse_step": 1,
                  "mlp_only_layers": null, "moe_intermediate_size": null})",
     .windows = Windows::all,
     .experts = Experts::gated},
    {.name = "qwen2",
     .defaults =
         R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
                     "sliding_window": 4096, "max_window_layers": 28})",
     .fixed = no_biases,
     .windows = Windows::from_max_window_layers,
     .gates_window = true,
     .has_qkv_bias = true},
    {.name = "qwen3",
     .defaults =
         R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
                     "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})",
     .fixed = no_mlp_bias,
     .windows = Windows::from_max_window_layers,
     .gates_window = true,
     .has_qk_norm = true},
    {.name = "qwen3_moe",
     .defaults =
         R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                     "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                     "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
                     "num_local_experts": 128, "num_experts_per_tok": 8})",
     .fixed = no_mlp_bias,
     .windows = Windows::all,
     .gates_window = true,
     .experts = Experts::gated,
     .has_qk_norm = true},
    {.name = "gemma2",
     .defaults =
         R"({"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                     "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                     "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
                     "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                     "final_logit_softcapping": 30, "attn_logit_softcapping": 50, "eos_token_id": 1})",
     .fixed = R"({"mlp_bias": false, "sliding_window_pattern": 2})",
     .windows = Windows::all_but_every_nth,
     .is_gemma = true},
    {.name = "gemma3_text",
     .defaults =
         R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                     "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                     "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                     "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                     "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
                     "eos_token_id": 1})",
     .fixed = R"({"mlp_bias": false, "attn_logit_softcapping": null})",
     .windows = Windows::all_but_every_nth,
     .has_qk_norm = true,
     .is_gemma = true,
     .has_rope_by_layer_type = true},
    {.name = "phi3",
     .defaults =
         R"({"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "max_position_embeddings": 4096,
                     "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 32000})",
     .fixed = no_biases,
     .windows = Windows::all,
     .names = {.qkv = "self_attn.qkv_proj", .gate_up = "mlp.gate_up_proj"},
     .is_phi = true},
    {.name = "gpt_oss",
     .defaults =
         R"({"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
                     "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
                     "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000,
                     "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                         "original_max_position_embeddings": 4096},
                     "sliding_window": 128, "attention_bias": true, "num_local_experts": 128,
                     "num_experts_per_tok": 4})",
     .fixed = R"({"sliding_window_pattern": 2, "norm_topk_prob": true, "decoder_sparse_step": 1,
                  "mlp_only_layers": null, "moe_intermediate_size": null, "hidden_act": "silu"})",
     .windows = Windows::all_but_every_nth,
     .experts = Experts::clamped,
     .has_sinks = true},
    {.name = "smollm3",
     .defaults =
         R"({"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
                     "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                     "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true,
                     "eos_token_id": 128001})",
     .windows = Windows::without_rope,
     .has_nope_layers = true},
    {.name = "gpt2",
     .defaults = R"({"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
                     "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
                     "tie_word_embeddings": true, "eos_token_id": 50256})",
     .fixed = R"({"attention_bias": true, "mlp_bias": true, "num_key_value_heads": null, "head_dim": null})",
     .names = {.root = "transformer.",
               .embedding = "wte",
               .layers = "h.",
               .final_norm = "ln_f",
               .attention_norm = "ln_1",
               .mlp_norm = "ln_2",
               .qkv = "attn.c_attn",
               .attention_output = "attn.c_proj",
               .up = "mlp.c_fc",
               .down = "mlp.c_proj"},
     .is_gpt2 = true},
};

}  // namespace

const Family& family_of(const Json& model_type) {
  std::vector<std::string_view> names;
  for (const Family& family : families) {
    if (model_type.is(family.name)) return family;
    names.emplace_back(family.name);
  }
  model_type.refuse(text("Ingot generates text with {}", join(names)));
}

}  // namespace ingot::llm
