// A function for each `quant_method`. Which layers are quantized shows in their tensors, so the patterns by
// which a config selects layers only matter where the tensors leave something open. Schemes that also
// quantize activations or the KV cache run with those in floats, so their scales are passed over.
#include "llm/checkpoint/quantized_formats.h"

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"
#include "llm/checkpoint/stored_codes.h"

namespace ingot::llm {
namespace {

using enum DType;

constexpr std::int64_t most_group = 1 << 24;

/// An absent value is none of the choices' business.
void require_among(const Json& value, std::initializer_list<std::string_view> choices) {
  if (value && std::ranges::none_of(choices, [&](std::string_view choice) { return value.is(choice); }))
    value.refuse(text("Ingot reads {}", join(choices)));
}

std::int64_t group_size(const Json& size, const StoredCodes& codes) {
  return size.integer(-1, most_group) > 0 ? size.integer(1, most_group) : codes.inputs;
}

std::vector<Group> block_of(const Json& list) {
  if (!list) return {};
  const std::vector<Json> sizes = list.items();
  if (sizes.size() != 2) list.expected("two sizes");
  return {{sizes[0].integer(1, most_group), sizes[1].integer(1, most_group)}};
}

/// The part that is the weight itself, where it has its usual name.
std::string weight_part(const StoredCodes& codes) { return codes.spec.experts > 0 ? "" : ".weight"; }

bool has_narrow_weight(const StoredCodes& codes) {
  const std::string weight = weight_part(codes);
  return codes.has(weight) && (size_of(codes.at(weight).dtype) == 1 || !is_float(codes.at(weight).dtype));
}

/// A code in each byte of the weight.
void read_bytes(StoredCodes& codes, std::initializer_list<DType> types) {
  const Tensor bytes = codes.read(weight_part(codes), types, {codes.outputs, codes.inputs});
  codes.matrix.code = bytes.dtype();
  codes.matrix.values = reinterpreted(bytes, u8);
}

void read_fp4(StoredCodes& codes, const std::string& part) {
  codes.matrix.code = f4e2m1;
  codes.matrix.values = codes.read(part, {u8}, {codes.outputs, divide_up(codes.inputs, 2)});
}

/// Zero points that are shaped like their scales.
void read_plain_zeros(StoredCodes& codes, const std::string& part, const std::string& scales) {
  if (!codes.has(part)) return;
  const Tensor zeros = codes.at(part).read();
  if (zeros.elements() != 1 && zeros.shape() != codes.at(scales).shape)
    codes.expected(part, "its scales' shape");
  if (is_float(codes.matrix.code)) {
    if (std::ranges::count(zeros.to_doubles(), 0.0) != zeros.elements()) codes.expected(part, "zeros");
    return;
  }
  const bool is_shared = zeros.elements() != codes.matrix.scales.elements();
  const Extents shared =
      zeros.elements() == 1 ? Extents(codes.matrix.scales.rank(), 1) : codes.spec.shape({1, 1});
  codes.set_zeros(zeros.reshaped(is_shared ? shared : codes.matrix.scales.shape()));
}

// GPTQ packs codes along the inputs, and zero points along the outputs.

void check_gptq(const Json& config) {
  require_among(config["checkpoint_format"] | config["format"], {"gptq", "gptq_v2"});
  if (config["is_marlin_format"].flag()) config["is_marlin_format"].refuse("Ingot reads gptq, gptq_v2");
}

bool read_gptq(StoredCodes& codes, const Json& config) {
  if (!codes.has(".qweight")) return false;
  // GPTQModel's `dynamic` gives layers widths of their own.
  const Extents& stored = codes.at(".qweight").shape;
  const std::int64_t bits = config["dynamic"] && stored.size() == 2 && stored[0] <= codes.inputs
                                ? stored[0] * 32 / codes.inputs
                                : config["bits"].integer(1, 32);
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8)
    fail<UnsupportedError>("'{}' has GPTQ codes of {} bits, but Ingot reads 2, 3, 4 and 8", codes.spec.module,
                           bits);
  const int width = static_cast<int>(bits);
  const Tensor words = codes.read(".qweight", {i32}, {divide_up(codes.inputs * bits, 32), codes.outputs});
  const bool has_index = codes.has(".g_idx");
  codes.set_codes(swapped(words), width,
                  has_index ? codes.read(".g_idx", {i32, i64}, {codes.inputs}) : Tensor());
  codes.set_swapped_scales(".scales",
                           has_index ? codes.matrix.group_inputs : group_size(config["group_size"], codes));
  const std::int64_t groups = codes.matrix.scales.shape().back();
  const Tensor zeros =
      unpacked_rows(codes.read_words(".qzeros", groups, codes.outputs, width), width, codes.outputs);
  // The first version stores each zero point less one.
  if (!(config["checkpoint_format"] | config["format"]).is("gptq_v2")) add_to_fields(zeros, 1, width);
  codes.set_zeros(swapped(zeros));
  return true;
}

// AWQ packs both along the outputs.

void check_awq(const Json& config) {
  require_among(config["version"] | config["format"], {"gemm", "GEMM"});
  if (config["backend"].is("llm-awq")) config["backend"].refuse("Ingot reads AutoAWQ's layout");
  const Json bits = config["bits"] | config["w_bit"];
  if (bits.number_or(4) != 4) bits.refuse("Ingot reads AWQ in 4 bits");
}

bool read_awq(StoredCodes& codes, const Json& config) {
  if (!codes.has(".qweight")) return false;
  const auto levels = [&](const char* part, std::int64_t rows) {
    return swapped(deinterleaved_rows(codes.read_words(part, rows, codes.outputs, 4), codes.outputs));
  };
  codes.set_levels(levels(".qweight", codes.inputs), 4);
  codes.set_swapped_scales(".scales", group_size(config["group_size"] | config["q_group_size"], codes));
  codes.set_zeros(levels(".qzeros", codes.matrix.scales.shape().back()));
  return true;
}

// compressed-tensors keeps the weight's own axes, and packs signed codes with half their range added.

void check_compressed_tensors(const Json& config) {
  const auto require_format = [](const Json& format) {
    require_among(format,
                  {"dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                   "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"});
  };
  require_format(config["format"]);
  require_among(config["quantization_status"], {"compressed", "frozen"});
  require_among(config["sparsity_config"]["format"], {"dense"});
  if (!config["transform_config"].members().empty())
    config["transform_config"].refuse("Ingot does not transform activations");
  for (const auto& [name, group] : config["config_groups"].members()) require_format(group["format"]);
}

int packed_bits(const StoredCodes& codes, const Json& config) {
  const Extents& stored = codes.at(".weight_packed").shape;
  Json declared;
  for (const auto& [name, group] : config["config_groups"].members()) {
    if (!group["weights"]["type"].is("int")) continue;
    declared = group["weights"]["num_bits"];
    if (!stored.empty() && stored.back() == divide_up(codes.inputs * declared.integer(1, 8), 32)) break;
  }
  if (!declared) config["config_groups"].expected("groups that describe the packed integers");
  if (declared.number() != 2 && declared.number() != 4 && declared.number() != 8)
    declared.refuse("Ingot reads packed integers of 2, 4 and 8 bits");
  return static_cast<int>(declared.number());
}

void read_packed_integers(StoredCodes& codes, const Json& config, const std::vector<Group>& groups) {
  const int bits = packed_bits(codes, config);
  const bool has_index = codes.has(".weight_g_idx");
  codes.set_codes(codes.read_words(".weight_packed", codes.outputs, codes.inputs, bits), bits,
                  has_index ? codes.read(".weight_g_idx", {i32, i64}, {codes.inputs}) : Tensor());
  const std::int64_t indexed_size = codes.matrix.group_inputs;
  codes.set_scales(".weight_scale", has_index ? std::vector<Group>{{1, indexed_size}} : groups);
  codes.matrix.zero = 1 << (bits - 1);
  if (!codes.has(".weight_zero_point")) return;
  if (codes.at(".weight_zero_point").dtype == i8) {
    read_plain_zeros(codes, ".weight_zero_point", ".weight_scale");
    const Tensor zeros = reinterpreted(codes.matrix.zeros.cast(i8), u8);
    add_to_fields(zeros, codes.matrix.zero, bits);
    codes.set_zeros(zeros);
    return;
  }
  if (codes.matrix.group_outputs != 1) codes.expected(".weight_zero_point", "int8");
  const Tensor words = codes.read(".weight_zero_point", {i32},
                                  {divide_up(codes.outputs * bits, 32), codes.matrix.scales.shape().back()});
  codes.set_zeros(swapped(unpacked_rows(swapped(words), bits, codes.outputs)));
}

bool read_compressed_tensors(StoredCodes& codes, const Json& config) {
  const bool is_packed = codes.has(".weight_packed");
  if (!is_packed && !has_narrow_weight(codes)) {
    if (codes.has(".weight_scale")) codes.expected(".weight", "codes, since it has scales");
    return false;
  }
  std::vector<Group> groups;
  for (const auto& [name, group] : config["config_groups"].members()) {
    const Json weights = group["weights"];
    if (weights["group_size"]) groups.push_back({1, group_size(weights["group_size"], codes)});
    for (const Group& block : block_of(weights["block_structure"])) groups.push_back(block);
  }
  if (is_packed && codes.at(".weight_packed").dtype != u8) {
    read_packed_integers(codes, config, groups);
    return true;
  }
  is_packed ? read_fp4(codes, ".weight_packed") : read_bytes(codes, {i8, f8e4m3fn});
  codes.set_scales(".weight_scale", groups);
  read_plain_zeros(codes, ".weight_zero_point", ".weight_scale");
  if (codes.has(".weight_global_scale")) {
    const double divisor = codes.read(".weight_global_scale", {f32}, {1}).to_doubles()[0];
    std::vector<double> scales = codes.matrix.scales.to_doubles();
    for (double& scale : scales) scale /= divisor;
    codes.matrix.scales = Tensor::from_doubles(f32, codes.matrix.scales.shape(), scales);
  }
  return true;
}

// Quark transposes integers that are in groups, and keeps int4 in two's complement.

void check_quark(const Json& config) {
  require_among(config["export"]["weight_format"], {"real_quantized"});
  require_among(config["export"]["pack_method"], {"reorder", "order"});
}

Json quark_scheme(const StoredCodes& codes, const Json& config) {
  Json chosen;
  for (const auto& [pattern, layer] : config["layer_quant_config"].members()) {
    if (fnmatch(pattern.c_str(), codes.spec.module.c_str(), 0) != 0) continue;
    if (chosen && chosen["weight"].dump() != layer["weight"].dump())
      fail<UnsupportedError>("'{}' matches patterns of layer_quant_config that differ", codes.spec.module);
    chosen = layer;
  }
  const Json layer = chosen | config["layer_type_quant_config"]["Linear"] | config["global_quant_config"];
  if (layer["bias"]) layer["bias"].refuse("Ingot reads biases as floats");
  if (layer["weight"].is_list()) layer["weight"].refuse("Ingot reads weights that are quantized in one step");
  return layer["weight"];
}

void read_quark_nibbles(StoredCodes& codes, const Json& scheme, bool is_reordered) {
  const auto levels = [&](const Tensor& words, std::int64_t count) {
    const Tensor fields = is_reordered ? deinterleaved_rows(words, count) : unpacked_rows(words, 4, count);
    if (scheme["dtype"].is("int4")) add_to_fields(fields, 8, 4);
    return fields;
  };
  const auto by_output = [&](const char* part, std::int64_t rows) {
    return swapped(levels(codes.read_words(part, rows, codes.outputs, 4), codes.outputs));
  };
  if (scheme["zero_point_type"].is("float32"))
    scheme["zero_point_type"].refuse("Ingot reads whole zero points");
  if (scheme["qscheme"].is("per_group")) {
    codes.set_levels(by_output(".weight", codes.inputs), 4);
    codes.set_swapped_scales(".weight_scale", group_size(scheme["group_size"], codes));
    codes.set_zeros(by_output(".weight_zero_point", codes.matrix.scales.shape().back()));
    return;
  }
  if (!scheme["qscheme"].is("per_channel"))
    scheme["qscheme"].refuse("Ingot reads 4 bits per_group and per_channel");
  codes.set_levels(levels(codes.read_words(".weight", codes.outputs, codes.inputs, 4), codes.inputs), 4);
  codes.set_scales(".weight_scale", {});
  const Tensor zeros = codes.read(".weight_zero_point", {i32}, {divide_up(codes.outputs, 8)});
  codes.set_zeros(levels(zeros, codes.outputs).reshaped({codes.outputs, 1}));
}

bool read_quark(StoredCodes& codes, const Json& config) {
  if (!has_narrow_weight(codes) || codes.spec.experts > 0) return false;
  const Json scheme = quark_scheme(codes, config);
  const Json type = scheme["dtype"];
  require_among(type, {"int4", "uint4", "int8", "uint8", "fp8_e4m3", "fp8_e5m2", "fp4"});
  require_among(scheme["qscheme"], {"per_tensor", "per_channel", "per_group", "per_block"});
  require_among(scheme["scale_format"], {"e8m0", "e4m3", "float32"});
  const bool is_grouped = scheme["qscheme"].is("per_group");
  if (is_grouped || scheme["qscheme"].is("per_channel")) {
    if ((scheme["ch_axis"].integer(-2, 1) % 2 != 0) != is_grouped)
      scheme["ch_axis"].refuse("Ingot reads groups of inputs, and channels of outputs");
  }
  if (type.string().ends_with("int4")) {
    read_quark_nibbles(codes, scheme, !config["export"]["pack_method"].is("order"));
  } else if (type.string().ends_with("int8") && is_grouped) {
    const Tensor bytes = codes.read(".weight", {i8, u8}, {codes.inputs, codes.outputs});
    codes.matrix.code = bytes.dtype();
    codes.matrix.values = reinterpreted(swapped(bytes), u8);
    codes.set_swapped_scales(".weight_scale", group_size(scheme["group_size"], codes));
    codes.set_zeros(swapped(codes.read(".weight_zero_point", {i8, u8}, codes.at(".weight_scale").shape)));
  } else {
    type.is("fp4") ? read_fp4(codes, ".weight") : read_bytes(codes, {i8, u8, f8e4m3fn, f8e5m2});
    codes.set_scales(".weight_scale", is_grouped
                                          ? std::vector<Group>{{1, group_size(scheme["group_size"], codes)}}
                                          : block_of(scheme["block_size"]));
    read_plain_zeros(codes, ".weight_zero_point", ".weight_scale");
  }
  return true;
}

bool read_fp8(StoredCodes& codes, const Json& config) {
  if (!has_narrow_weight(codes)) return false;
  read_bytes(codes, {f8e4m3fn});
  // Both multiply, despite the name.
  const std::string scales = weight_part(codes) + "_scale";
  codes.set_scales(codes.has(scales) ? scales : scales + "_inv", block_of(config["weight_block_size"]));
  return true;
}

bool read_mxfp4(StoredCodes& codes, const Json& /*config*/) {
  constexpr std::int64_t block = 32;
  if (!codes.has("_blocks")) return false;
  if (codes.inputs % block != 0)
    codes.expected("_blocks", text("{} inputs, which are not whole blocks", codes.inputs));
  codes.matrix.code = f4e2m1;
  codes.matrix.values = codes.read("_blocks", {u8}, {codes.outputs, codes.inputs / block, block / 2})
                            .reshaped(codes.spec.shape({codes.outputs, codes.inputs / 2}));
  codes.set_scales("_scales", {{1, block}});
  return true;
}

/// A tensor that no reader above looks at could only mean another scheme, which would give wrong results.
void require_known_parts(const Checkpoint& checkpoint, const std::string& module) {
  static constexpr std::string_view known[] = {"bias",
                                               "g_idx",
                                               "qweight",
                                               "qzeros",
                                               "scales",
                                               "weight",
                                               "weight_g_idx",
                                               "weight_global_scale",
                                               "weight_packed",
                                               "weight_scale",
                                               "weight_scale_inv",
                                               "weight_shape",
                                               "weight_zero_point",
                                               "activation_scale",
                                               "input_global_scale",
                                               "input_scale",
                                               "input_zero_point",
                                               "k_scale",
                                               "output_scale",
                                               "output_zero_point",
                                               "v_scale"};
  for (const std::string& part : checkpoint.names_after(module + ".")) {
    if (std::ranges::count(known, part) == 0)
      fail<UnsupportedError>("Ingot does not know what the tensor '{}.{}' does to its layer", module, part);
  }
}

}  // namespace

QuantizedFormat::QuantizedFormat(Json config) : config_(std::move(config)) {
  static constexpr struct {
    std::string_view name;
    void (*check)(const Json&);
    bool (*read)(StoredCodes&, const Json&);
  } methods[] = {
      {"gptq", check_gptq, read_gptq},
      {"awq", check_awq, read_awq},
      {"compressed-tensors", check_compressed_tensors, read_compressed_tensors},
      {"quark", check_quark, read_quark},
      {"fp8", nullptr, read_fp8},
      {"mxfp4", nullptr, read_mxfp4},
  };
  if (!config_) return;
  std::vector<std::string_view> names;
  for (const auto& method : methods) {
    names.push_back(method.name);
    if (!config_["quant_method"].is(method.name)) continue;
    if (method.check != nullptr) method.check(config_);
    read_ = method.read;
    return;
  }
  config_["quant_method"].refuse(text("Ingot reads {}", join(names)));
}

std::optional<Matrix> QuantizedFormat::read(const Checkpoint& checkpoint, const MatrixSpec& spec) const {
  if (read_ == nullptr) return std::nullopt;
  require_known_parts(checkpoint, spec.module);
  StoredCodes codes(checkpoint, spec);
  if (!read_(codes, config_)) return std::nullopt;
  const Matrix& matrix = codes.matrix;
  if (matrix.group_inputs < spec.inputs && matrix.group_inputs % 8 != 0) {
    fail<UnsupportedError>("'{}' has groups of {} inputs, but Ingot needs a multiple of 8", spec.module,
                           matrix.group_inputs);
  }
  return matrix;
}

}  // namespace ingot::llm
