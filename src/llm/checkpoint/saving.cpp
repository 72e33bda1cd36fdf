#include "llm/checkpoint/saving.h"

#include <deque>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/check.h"
#include "llm/checkpoint/stored_codes.h"

namespace ingot::llm {
namespace {

namespace fs = std::filesystem;

/// A `weights` object of compressed-tensors' config, with its format.
struct Scheme {
  std::string format;
  std::string weights;
  auto operator<=>(const Scheme&) const = default;
};

/// The zero point that compressed-tensors calls symmetric.
int middle_of(DType code) { return is_signed(code) ? 0 : 1 << (bits_of(code) - 1); }

bool is_symmetric(const Matrix& matrix) {
  return !matrix.zeros.defined() && matrix.zero == middle_of(matrix.code);
}

std::optional<Scheme> scheme_of(const MatrixSpec& spec, const Matrix& matrix) {
  // The library only finds modules that are torch.nn.Linear.
  const bool is_linear =
      spec.role == MatrixSpec::Role::projection && spec.experts == 0 && !spec.is_transposed;
  const bool is_fp8 = matrix.code == DType::f8e4m3fn;
  if (!is_linear || !matrix.is_encoded() || matrix.order.defined() || (is_float(matrix.code) && !is_fp8))
    return std::nullopt;
  std::string strategy = R"("channel")";
  if (matrix.group_outputs > 1) {
    if (!is_fp8) return std::nullopt;
    strategy = text(R"("block", "block_structure": [{}, {}])", matrix.group_outputs, matrix.group_inputs);
  } else if (matrix.group_inputs < spec.inputs) {
    if (spec.inputs % matrix.group_inputs != 0) return std::nullopt;
    strategy = text(R"("group", "group_size": {})", matrix.group_inputs);
  }
  return Scheme{is_fp8 ? "float-quantized" : "pack-quantized",
                text(R"({{"num_bits": {}, "type": "{}", "symmetric": {}, "dynamic": false, "strategy": {}}})",
                     bits_of(matrix.code), is_fp8 ? "float" : "int", is_symmetric(matrix), strategy)};
}

/// Rows of codes as unsigned fields of int32.
Tensor words_of(const Tensor& codes, DType code) {
  if (is_signed(code)) add_to_fields(codes, 1 << (bits_of(code) - 1), bits_of(code));
  return reinterpreted(packed_rows(codes, bits_of(code), sizeof(std::int32_t)), DType::i32);
}

Tensor zero_words(const Matrix& matrix) {
  const double zero = matrix.zero;
  const Tensor zeros =
      matrix.zeros.defined()
          ? matrix.zeros
          : Tensor::from_doubles(DType::f32, {}, {&zero, 1}).strided(matrix.scales.shape(), {0, 0});
  return swapped(words_of(reinterpreted(swapped(zeros.cast(matrix.code)), DType::u8), matrix.code));
}

/// In a quantized checkpoint, transformers reads all experts that are stored one by one as codes of one
/// scheme: integers without zero points, or in a bfloat16 model fp8 without groups.
bool can_hold_experts(const DecoderSource& source) {
  std::set<std::optional<Scheme>> schemes;
  for (const auto& [name, linear] : source.parameters.linears) {
    if (!linear.spec.is_split()) continue;
    const Matrix& matrix = linear.matrix;
    if (is_float(matrix.code) ? matrix.scales.shape().back() > 1 || source.dtype != DType::bf16
                              : !is_symmetric(matrix))
      return false;
    schemes.insert(scheme_of(linear.spec.expert(0), matrix));
  }
  return schemes.size() <= 1 && !schemes.contains(std::nullopt);
}

class CheckpointWriter {
 public:
  explicit CheckpointWriter(const DecoderSource& source)
      : source_(source), keeps_codes_(can_hold_experts(source)) {
    for (const auto& [name, tensor] : source.parameters.tensors) add(name, tensor);
    for (const auto& [name, linear] : source.parameters.linears) {
      if (!linear.spec.is_split()) add_matrix(linear.spec, linear.matrix);
      for (std::int64_t i = 0; linear.spec.is_split() && i < linear.spec.experts; ++i)
        add_matrix(linear.spec.expert(i), expert_of(linear.matrix, i));
    }
  }

  ByteSource weights() const { return safetensors_of(tensors_); }

  std::string config() const {
    const auto parsed = [](const std::string& json) { return Json::parse(json, "the saved config"); };
    const Json config = source_.config.with("compression_config", {})
                            .with("torch_dtype", {})
                            .with("dtype", parsed(Json::quoted(to_string(source_.dtype))));
    std::vector<std::string> groups;
    std::set<std::string> formats;
    for (const auto& [scheme, modules] : targets_) {
      groups.push_back(text(R"("group_{}": {{"format": "{}", "weights": {}, "targets": [{}]}})",
                            groups.size(), scheme.format, scheme.weights, join(modules)));
      formats.insert(scheme.format);
    }
    if (groups.empty()) return config.with("quantization_config", {}).dump() + "\n";
    const std::string quantization =
        text(R"({{"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": "{}",
                  "ignore": [], "config_groups": {{{}}}}})",
             formats.size() == 1 ? *formats.begin() : "mixed-precision", join(groups));
    return config.with("quantization_config", parsed(quantization)).dump() + "\n";
  }

 private:
  void add(const std::string& name, const Tensor& tensor) {
    tensors_.push_back({name, tensor.dtype(), tensor.shape(), [tensor] { return tensor; }});
  }

  void add_matrix(const MatrixSpec& spec, const Matrix& matrix) {
    if (const std::optional<Scheme> scheme = scheme_of(spec, matrix); scheme && keeps_codes_) {
      // transformers finds the experts' scheme by a pattern.
      const bool is_expert = spec.module.find(".experts.") != std::string::npos;
      targets_[*scheme].insert(Json::quoted(is_expert ? R"(re:.*\.experts\.\d+\..*)" : spec.module));
      add_codes(spec, matrix);
      return;
    }
    const DType type = matrix.is_encoded() ? source_.dtype : matrix.values.dtype();
    Extents shape = spec.shape({spec.outputs, spec.inputs});
    if (spec.is_transposed) std::swap(shape.back(), shape.end()[-2]);
    const auto floats = [=] {
      const auto one = [&](std::int64_t i) {
        return Matrix{spec.inputs, dequantized(expert_of(matrix, i), type)};
      };
      const Tensor all =
          spec.experts > 0 ? stacked(spec.experts, one, spec.module).values : dequantized(matrix, type);
      return spec.is_transposed ? swapped(all) : all;
    };
    tensors_.push_back({spec.weight_name(), type, shape, floats});
  }

  void add_codes(const MatrixSpec& spec, const Matrix& matrix) {
    const std::string weight = spec.weight_name();
    add(weight + "_scale",
        size_of(matrix.scales.dtype()) == 1 ? matrix.scales.cast(DType::f32) : matrix.scales);
    if (is_float(matrix.code)) {
      tensors_.push_back({weight, matrix.code, matrix.values.shape(),
                          [matrix] { return reinterpreted(matrix.values, matrix.code); }});
      return;
    }
    const int bits = bits_of(matrix.code);
    add(weight + "_shape", Tensor::from_integers(DType::i64, {2}, Extents{spec.outputs, spec.inputs}));
    tensors_.push_back(
        {weight + "_packed", DType::i32, {spec.outputs, divide_up(spec.inputs * bits, 32)}, [=] {
           return words_of(unpacked_rows(leased(matrix.values), bits, matrix.inputs), matrix.code);
         }});
    if (is_symmetric(matrix)) return;
    tensors_.push_back({weight + "_zero_point",
                        DType::i32,
                        {divide_up(spec.outputs * bits, 32), matrix.scales.shape()[1]},
                        [matrix] { return zero_words(matrix); }});
  }

  const DecoderSource& source_;
  const bool keeps_codes_;
  std::vector<PendingTensor> tensors_;
  /// The modules of each scheme, as JSON.
  std::map<Scheme, std::set<std::string>> targets_;
};

}  // namespace

std::map<std::string, std::string> read_companions(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* name : {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                           "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json",
                           "merges.txt", "chat_template.jinja", "chat_template.json"}) {
    std::error_code absent;
    if (fs::is_regular_file(folder / name, absent)) files[name] = read_file(folder / name);
  }
  return files;
}

void save_checkpoint(const DecoderSource& source, const fs::path& folder) {
  std::error_code absent;
  if (folder.empty()) fail<FileError>("the folder to save in has no name");
  if (fs::equivalent(folder, source.folder, absent))
    fail<FileError>("saving in '{}' would overwrite the checkpoint that the model came from", folder);
  const CheckpointWriter writer(source);
  std::deque<Draft> drafts;
  const auto draft = [&](const std::string& name, const auto& contents) {
    // Such a link, as in a Hugging Face cache, leads to a file that other checkpoints may share.
    if (fs::is_symlink(folder / name, absent))
      fail<FileError>("'{}' is a link, and saving would overwrite the file that it leads to", folder / name);
    drafts.emplace_back(folder / name, contents);
  };
  draft("model.safetensors", writer.weights());
  for (const auto& [name, contents] : source.companions) draft(name, std::string_view(contents));
  draft("config.json", std::string_view(writer.config()));
  for (Draft& written : drafts) written.publish();
}

}  // namespace ingot::llm
