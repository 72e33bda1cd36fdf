// One pre-norm transformer, which an Architecture configures. Products read 16-bit or float32 activations,
// but what is added to the residual stream, the norms, the router and the logits are float32: the stream is
// what outgrows float16 in real models, and its rounding errors are the ones that add up over the layers.
#include "llm/architecture/decoder_graph.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "base/elements.h"

namespace ingot::llm {
namespace {

constexpr DType wide = DType::f32;

}  // namespace

std::string embedding_name(const Architecture& architecture, const Checkpoint& checkpoint) {
  const std::string name =
      text("{}{}.weight", architecture.family.names.root, architecture.family.names.embedding);
  const bool is_head =
      architecture.ties_embeddings && !checkpoint.has(name) && checkpoint.has("lm_head.weight");
  return is_head ? "lm_head.weight" : name;
}

DecoderGraph::DecoderGraph(const Architecture& architecture, ParameterLoader& loader,
                           const DecoderSettings& settings, Decoder& decoder)
    : a_(architecture),
      family_(architecture.family),
      loader_(loader),
      settings_(settings),
      decoder_(decoder),
      type_(decoder.dtype) {
  b_.input("positions", DType::i32, {"tokens"});
  b_.input("sequences", DType::i32, {"tokens"});
  b_.input("block_table", DType::i32, {"sequences", "most_pages"});
  if (decoder.short_context > 0) b_.input("long_rope", DType::i32, {"tokens"});
  if (decoder.adapter_rank > 0) {
    b_.input("adapters", DType::i32, {"tokens"});
    b_.input({"adapter_weights", type_});
  }
}

std::string DecoderGraph::cast(const std::string& x, DType type) {
  return b_.node("Cast", {x}, {{"to", type}});
}

std::string DecoderGraph::reshaped(const std::string& x, const Extents& shape) {
  return b_.node("Reshape", {x, b_.integers(shape)});
}

std::string DecoderGraph::columns(const std::string& x, std::int64_t first, std::int64_t end,
                                  std::int64_t step) {
  return b_.node("Slice",
                 {x, b_.integers({first}), b_.integers({end}), b_.integers({-1}), b_.integers({step})});
}

std::string DecoderGraph::scaled(const std::string& x, double factor, DType type) {
  return factor == 1 ? x : b_.node("Mul", {x, b_.scalar(factor, type)});
}

std::string DecoderGraph::parameter(const std::string& name, const Extents& shape, DType type) {
  const Tensor& tensor = loader_.tensor(name, shape);
  decoder_.weight_bytes += tensor.elements() * static_cast<std::int64_t>(size_of(type));
  return cast(b_.weight(name, tensor), type);
}

std::string DecoderGraph::looked_up(const std::string& name, std::int64_t rows, const std::string& indices) {
  const Tensor& table = loader_.tensor(name, {rows, a_.hidden}, true);
  decoder_.weight_bytes += table.bytes();
  return cast(b_.node("Gather", {b_.weight(name, table), indices}), wide);
}

std::string DecoderGraph::normalized(const std::string& module, const std::string& x, std::int64_t width) {
  std::string scale = parameter(module + ".weight", {width}, wide);
  if (family_.is_gemma) scale = b_.node("Add", {scale, b_.scalar(1, wide)});
  const ModelBuilder::Attributes epsilon = {{"epsilon", a_.norm_epsilon}};
  if (!family_.is_gpt2) return b_.node("RMSNormalization", {x, scale}, epsilon);
  return b_.node("LayerNormalization", {x, scale, parameter(module + ".bias", {width}, wide)}, epsilon);
}

std::string DecoderGraph::activated(const std::string& x) {
  switch (a_.activation) {
    case Activation::silu: return b_.node("Mul", {x, b_.node("Sigmoid", {x})});
    case Activation::gelu: return b_.node("Gelu", {x});
    case Activation::gelu_tanh: return b_.node("Gelu", {x}, {{"approximate", std::string("tanh")}});
    case Activation::quick_gelu: return b_.node("com.microsoft.QuickGelu", {x}, {{"alpha", 1.702}});
    case Activation::relu: return b_.node("Relu", {x});
    case Activation::relu_squared: return b_.node("Mul", {b_.node("Relu", {x}), b_.node("Relu", {x})});
    case Activation::relu6: return b_.node("Clip", {x, b_.scalar(0, type_), b_.scalar(6, type_)});
    case Activation::leaky_relu: return b_.node("LeakyRelu", {x});
    case Activation::hardswish: return b_.node("HardSwish", {x});
    case Activation::mish: return b_.node("Mish", {x});
    case Activation::sigmoid: return b_.node("Sigmoid", {x});
    case Activation::tanh: return b_.node("Tanh", {x});
    case Activation::identity: return x;
  }
  INGOT_UNREACHABLE();
}

std::string DecoderGraph::multiplied(const std::string& module, const Matrix& matrix, std::string x,
                                     DType result, const std::string& experts) {
  const auto weight = [&](const Tensor& tensor, const char* suffix) -> std::string {
    if (!tensor.defined()) return "";
    const DType held = matrix.is_encoded() || !settings_.on_gpu ? tensor.dtype() : type_;
    decoder_.weight_bytes += tensor.elements() * static_cast<std::int64_t>(size_of(held));
    return b_.constant(tensor, module + suffix);
  };
  if (const std::string order = weight(matrix.order, ".order"); !order.empty()) {
    x = experts.empty() ? b_.node("Gather", {x, order}, {{"axis", -1}})
                        : b_.node("GatherElements", {x, b_.node("Gather", {order, experts})}, {{"axis", -1}});
  }
  ModelBuilder::Attributes attributes = {{"output_type", result}};
  if (matrix.is_encoded()) {
    attributes.insert(attributes.end(), {{"code", matrix.code},
                                         {"group_k", matrix.group_inputs},
                                         {"group_n", matrix.group_outputs},
                                         {"zero", std::int64_t{matrix.zero}},
                                         {"rounds_activations", decoder_.rounds_activations ? 1 : 0}});
  }
  return b_.node("ingot.Linear",
                 {x, weight(matrix.values, ".weight"), weight(matrix.scales, ".scales"),
                  weight(matrix.zeros, ".zeros"), experts},
                 std::move(attributes), module.starts_with(prefix_) ? module.substr(prefix_.size()) : module);
}

std::string DecoderGraph::adapted(const MatrixSpec& spec, const std::string& x, DType result) {
  // Keeps every matrix aligned for the widest loads.
  constexpr std::int64_t alignment = 64;
  const std::string slots = reshaped("adapters", {0, 1});
  const auto through = [&](const std::string& rows, std::int64_t outputs, std::int64_t inputs, DType type) {
    const std::int64_t first = decoder_.adapter_elements;
    decoder_.adapter_elements += round_up(outputs * inputs, alignment);
    const std::string matrices =
        reshaped(columns("adapter_weights", first, first + outputs * inputs), {0, outputs, inputs});
    return b_.node("ingot.Linear", {rows, matrices, "", "", slots}, {{"output_type", type}});
  };
  AdapterPlace place = {spec.module, spec.inputs, spec.outputs, decoder_.adapter_elements};
  const std::string narrow =
      through(reshaped(x, {0, 1, spec.inputs}), decoder_.adapter_rank, spec.inputs, type_);
  place.b_offset = decoder_.adapter_elements;
  decoder_.adapter_places.push_back(std::move(place));
  return reshaped(through(narrow, spec.outputs, decoder_.adapter_rank, result), {0, spec.outputs});
}

std::string DecoderGraph::linear(const MatrixSpec& spec, const std::string& x, bool has_bias, DType result) {
  products_.push_back({spec, x});
  std::string y = multiplied(spec.module, loader_.matrix(spec), x, result);
  if (has_bias) y = b_.node("Add", {y, parameter(spec.module + ".bias", {spec.outputs}, result)});
  if (decoder_.adapter_rank == 0 || spec.role != MatrixSpec::Role::projection) return y;
  return b_.node("Add", {y, adapted(spec, x, result)});
}

MatrixSpec DecoderGraph::projection(const std::string& module, std::int64_t outputs,
                                    std::int64_t inputs) const {
  return {.module = prefix_ + module, .outputs = outputs, .inputs = inputs, .is_transposed = family_.is_gpt2};
}

std::string DecoderGraph::rotated(const std::string& x, std::int64_t heads, int rope) {
  const Rope& own = a_.ropes[rope];
  const std::int64_t pairs = std::ssize(own.frequencies);
  if (!angles_.contains(rope)) {
    const auto constant = [&](const std::vector<double>& values) {
      return b_.constant(Tensor::from_doubles(wide, {pairs}, values), "frequencies");
    };
    std::string frequencies = constant(own.frequencies);
    if (own.short_context > 0 && decoder_.short_context > 0) {
      const std::string is_long = reshaped(cast("long_rope", DType::boolean), {0, 1, 1});
      frequencies = b_.node("Where", {is_long, constant(own.long_frequencies), frequencies});
    }
    const std::string angles = b_.node("Mul", {reshaped(cast("positions", wide), {0, 1, 1}), frequencies});
    angles_[rope] = {scaled(b_.node("Cos", {angles}), own.gain), scaled(b_.node("Sin", {angles}), own.gain)};
  }
  // Each token is a batch of its own.
  const std::string y = b_.node(
      "RotaryEmbedding", {reshaped(x, {0, heads, 1, a_.head_size}), angles_[rope][0], angles_[rope][1]},
      {{"rotary_embedding_dim", 2 * pairs}});
  return reshaped(y, {0, heads, a_.head_size});
}

std::string DecoderGraph::attention(int number, const std::string& x) {
  const LayerShape& shape = a_.layers[number];
  const std::int64_t size = a_.head_size;
  const bool has_bias = a_.has_attention_bias || family_.has_qkv_bias;
  std::string joined;
  if (family_.names.qkv != nullptr)
    joined = linear(projection(family_.names.qkv, (a_.heads + 2 * a_.kv_heads) * size, a_.hidden), x,
                    has_bias, type_);

  ModelBuilder::Names inputs;
  std::int64_t first = 0;
  for (const char part : {'q', 'k', 'v'}) {
    const std::int64_t heads = part == 'q' ? a_.heads : a_.kv_heads;
    std::string y =
        joined.empty()
            ? linear(projection(text("self_attn.{}_proj", part), heads * size, a_.hidden), x, has_bias, type_)
            : columns(joined, first, first + heads * size);
    first += heads * size;
    y = reshaped(y, {0, heads, size});
    if (part != 'v' && family_.has_qk_norm)
      y = normalized(text("{}self_attn.{}_norm", prefix_, part), cast(y, wide), size);
    if (part != 'v' && shape.rope) y = rotated(y, heads, *shape.rope);
    inputs.push_back(cast(y, part == 'q' ? decoder_.attention_dtype : decoder_.page_dtype));
  }
  for (const char* kind : {"keys", "values"}) {
    inputs.push_back(b_.input(text("{}.{}", kind, number), decoder_.page_dtype,
                              {"pages", a_.kv_heads, settings_.page_size, size}));
    const std::int64_t row_bytes = size * static_cast<std::int64_t>(size_of(decoder_.page_dtype));
    decoder_.bytes_per_page += a_.kv_heads * settings_.page_size * row_bytes;
    decoder_.undo_bytes_per_token += a_.kv_heads * (row_bytes + std::int64_t{sizeof(std::int64_t)});
  }
  inputs.insert(inputs.end(), {"block_table", "sequences", "positions"});
  if (family_.has_sinks) inputs.push_back(parameter(prefix_ + "self_attn.sinks", {a_.heads}, wide));

  // A window that the context cannot fill hides nothing.
  const std::int64_t window = shape.window < decoder_.max_context ? shape.window : 0;
  const auto [y, keys, values] = b_.node<3>(
      "ingot.PagedAttention", inputs,
      {{"scale", shape.scale}, {"window", window}, {"softcap", a_.attention_softcap}}, "attention");
  new_pages_.insert(new_pages_.end(), {{inputs[3], keys}, {inputs[4], values}});
  return linear(projection(family_.names.attention_output, a_.hidden, a_.heads * size),
                cast(reshaped(y, {0, a_.heads * size}), type_), a_.has_attention_bias, wide);
}

std::string DecoderGraph::mlp(const std::string& x) {
  const std::int64_t width = a_.intermediate;
  const auto up = [&](const char* module, std::int64_t outputs) {
    return linear(projection(module, outputs, a_.hidden), x, a_.has_mlp_bias, type_);
  };
  std::string inner;
  if (family_.is_gpt2) {
    inner = activated(up(family_.names.up, width));
  } else if (family_.names.gate_up != nullptr) {
    const std::string both = up(family_.names.gate_up, 2 * width);
    inner = b_.node("Mul", {activated(columns(both, 0, width)), columns(both, width, 2 * width)});
  } else {
    inner = b_.node("Mul", {activated(up("mlp.gate_proj", width)), up(family_.names.up, width)});
  }
  return linear(projection(family_.names.down, a_.hidden, width), inner, a_.has_mlp_bias, wide);
}

std::string DecoderGraph::mixture_of_experts(const std::string& x) {
  const bool is_clamped = family_.experts == Experts::clamped;
  const Checkpoint& stored = loader_.checkpoint();
  const std::string block = stored.has_prefix(prefix_ + "block_sparse_moe.") ? "block_sparse_moe." : "mlp.";
  MatrixSpec router = projection(block + (is_clamped ? "router" : "gate"), a_.experts, a_.hidden);
  router.role = MatrixSpec::Role::router;
  const std::string scores = linear(router, x, is_clamped, wide);
  const auto [best, chosen] = b_.node<2>("TopK", {scores, b_.integers({a_.experts_per_token})});
  const std::string shares =
      a_.normalizes_experts
          ? b_.node("Softmax", {best})
          : b_.node("GatherElements", {b_.node("Softmax", {scores}), chosen}, {{"axis", 1}});

  const std::int64_t width = a_.expert_intermediate;
  const std::string copies =
      b_.node("Expand", {reshaped(x, {0, 1, a_.hidden}), b_.integers({1, a_.experts_per_token, 1})});
  const auto through = [&, chosen = chosen](const char* module, std::int64_t outputs,
                                            const std::string& rows) {
    const bool is_up = rows == copies;
    const MatrixSpec spec = {prefix_ + block + "experts." + module, outputs, is_up ? a_.hidden : width,
                             a_.experts, is_clamped};
    products_.push_back({spec, is_up ? x : ""});
    const DType result = is_up ? type_ : wide;
    const std::string y = multiplied(spec.module, loader_.matrix(spec), rows, result, chosen);
    if (!is_clamped) return y;
    const std::string biases = parameter(spec.module + "_bias", {a_.experts, outputs}, result);
    return b_.node("Add", {y, b_.node("Gather", {biases, chosen})});
  };

  const bool is_fused = is_clamped || stored.has_prefix(prefix_ + block + "experts.gate_up_proj");
  const bool is_numbered = stored.has_prefix(prefix_ + block + "experts.0.w1.");
  std::string inner;
  if (is_clamped) {
    const std::string both = through("gate_up_proj", 2 * width, copies);
    const std::string limit = b_.scalar(7, type_);
    const std::string gate = b_.node("Min", {columns(both, 0, 2 * width, 2), limit});
    const std::string value = b_.node("Clip", {columns(both, 1, 2 * width, 2), b_.scalar(-7, type_), limit});
    inner = b_.node("Mul", {b_.node("com.microsoft.QuickGelu", {gate}, {{"alpha", 1.702}}),
                            b_.node("Add", {value, b_.scalar(1, type_)})});
  } else if (is_fused) {
    const std::string both = through("gate_up_proj", 2 * width, copies);
    inner = b_.node("Mul", {activated(columns(both, 0, width)), columns(both, width, 2 * width)});
  } else {
    inner = b_.node("Mul", {activated(through(is_numbered ? "*.w1" : "*.gate_proj", width, copies)),
                            through(is_numbered ? "*.w3" : "*.up_proj", width, copies)});
  }
  const std::string down = through(is_fused      ? "down_proj"
                                   : is_numbered ? "*.w2"
                                                 : "*.down_proj",
                                   a_.hidden, inner);
  const std::string weighted = b_.node("Mul", {down, reshaped(shares, {0, a_.experts_per_token, 1})});
  return b_.node("ReduceSum", {weighted, b_.integers({1})}, {{"keepdims", 0}});
}

std::string DecoderGraph::embedded() {
  const std::string x = looked_up(embedding_name(a_, loader_.checkpoint()), a_.vocabulary,
                                  b_.input("tokens", DType::i32, {"tokens"}));
  if (family_.is_gpt2)
    return b_.node("Add", {x, looked_up("transformer.wpe.weight", a_.context, "positions")});
  // Gemma was trained with its factor rounded.
  return family_.is_gemma ? scaled(x, rounded_to(type_, std::sqrt(static_cast<double>(a_.hidden)))) : x;
}

std::string DecoderGraph::layer(int number, const std::string& stream) {
  prefix_ = text("{}{}{}.", family_.names.root, family_.names.layers, number);
  b_.set_prefix(prefix_);
  const auto norm = [&](const char* module, const std::string& x) {
    return normalized(prefix_ + module, x, a_.hidden);
  };
  const bool is_gemma = family_.is_gemma;
  std::string y = attention(number, cast(norm(family_.names.attention_norm, stream), type_));
  const std::string middle = b_.node("Add", {stream, is_gemma ? norm("post_attention_layernorm", y) : y});
  const std::string x =
      cast(norm(is_gemma ? "pre_feedforward_layernorm" : family_.names.mlp_norm, middle), type_);
  y = a_.layers[number].has_experts ? mixture_of_experts(x) : mlp(x);
  return b_.node("Add", {middle, is_gemma ? norm("post_feedforward_layernorm", y) : y});
}

std::string DecoderGraph::logits(const std::string& stream) {
  b_.set_prefix(prefix_ = "");
  const std::string rows = b_.node("Gather", {stream, b_.input("logit_rows", DType::i32, {"rows"})});
  const std::string x =
      cast(normalized(text("{}{}", family_.names.root, family_.names.final_norm), rows, a_.hidden), type_);
  const MatrixSpec spec = {
      .module = "lm_head", .outputs = a_.vocabulary, .inputs = a_.hidden, .role = MatrixSpec::Role::head};
  // As in transformers, a head that is stored beside the embeddings is used even if the config ties them.
  const std::string table = embedding_name(a_, loader_.checkpoint());
  const bool is_tied =
      table == "lm_head.weight" || (a_.ties_embeddings && !loader_.checkpoint().has_prefix("lm_head."));
  const Matrix head = is_tied ? loader_.tied(spec, loader_.tensor(table, {a_.vocabulary, a_.hidden}, true))
                              : loader_.matrix(spec);
  const std::string y = multiplied(spec.module, head, x, wide);
  const double cap = a_.logit_softcap;
  return cap > 0 ? scaled(b_.node("Tanh", {scaled(y, 1 / cap)}), cap) : y;
}

Model DecoderGraph::build(const std::string& name, const std::string& value) {
  b_.set_prefix("");
  b_.output(name, value);
  for (const auto& [input, output] : new_pages_)
    b_.output(decoder_.options.state[input] = "new_" + input, output);
  for (ValueInfo& input : b_.graph().inputs) {
    if (input.name == "adapter_weights")
      input.shape = {{{1 + settings_.adapter_slots}, {decoder_.adapter_elements}}};
  }
  return b_.build();
}

}  // namespace ingot::llm
