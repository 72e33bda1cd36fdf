#include "llm/architecture/decoder.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/check.h"
#include "llm/architecture/calibration.h"
#include "llm/architecture/decoder_graph.h"
#include "llm/checkpoint/saving.h"

namespace ingot::llm {
namespace {

namespace fs = std::filesystem;

void check_settings(const DecoderSettings& settings) {
  if (settings.precision == Precision::tf32)
    fail<OptionError>("a language model's precision is fp32, fp16, bf16, fp8, int8 or int4, not tf32");
  if (settings.page_size < 16 || settings.page_size > 1 << 16 ||
      !std::has_single_bit(static_cast<std::uint64_t>(settings.page_size)))
    fail<OptionError>("the page size is {}, but must be a power of two from 16 to 65536", settings.page_size);
  if (settings.max_context < 0)
    fail<OptionError>("max_context is {}, but must be positive", settings.max_context);
  if (settings.adapter_slots < 0 || (settings.adapter_slots > 0 && settings.adapter_rank < 1)) {
    fail<OptionError>("there cannot be {} adapters of rank {}", settings.adapter_slots,
                      settings.adapter_rank);
  }
}

std::int64_t context_for(const Architecture& a, std::int64_t wanted) {
  if (wanted > a.longest_context)
    fail<OptionError>("max_context is {}, but the model's context is {} tokens", wanted, a.longest_context);
  return wanted > 0 ? wanted : a.context;
}

/// The type of a GPU's activations and pages.
DType type_for(const DecoderSettings& settings, DType stored) {
  if (settings.precision == Precision::fp32) return DType::f32;
  if (settings.precision == Precision::fp16) return DType::f16;
  if (settings.precision == Precision::bf16) return DType::bf16;
  if (stored == DType::f16 || stored == DType::bf16) return stored;
  // Nothing shows that a float32 model's activations fit float16.
  return settings.precision ? DType::bf16 : DType::f32;
}

std::vector<std::int64_t> read_end_tokens(const fs::path& folder, const Json& fallback) {
  const fs::path file = folder / "generation_config.json";
  std::error_code absent;
  const Json ends = fs::exists(file, absent) ? Json::read(file)["eos_token_id"] | fallback : fallback;
  std::vector<std::int64_t> tokens;
  for (const Json& token : ends && !ends.is_list() ? std::vector{ends} : ends.items())
    tokens.push_back(token.integer(-1, std::numeric_limits<std::int32_t>::max()));
  std::erase(tokens, -1);
  return tokens;
}

void write_model(Decoder& decoder, const Architecture& architecture, ParameterLoader& loader,
                 const DecoderSettings& settings) {
  // Kernels load a row of B in vectors.
  if (settings.adapter_slots > 0) decoder.adapter_rank = round_up(settings.adapter_rank, 8);
  DecoderGraph graph(architecture, loader, settings, decoder);
  std::string stream = graph.embedded();
  const std::int64_t layers = std::ssize(architecture.layers);
  for (int number = 0; number < layers; ++number) {
    if (settings.progress) settings.progress("loading", number, layers);
    stream = graph.layer(number, stream);
  }
  decoder.model = graph.build("logits", graph.logits(stream));
  if (settings.progress) settings.progress("loading", layers, layers);
}

}  // namespace

Decoder build_decoder(const fs::path& folder, const DecoderSettings& settings) {
  check_settings(settings);
  const Json config = Json::read(folder / "config.json");
  const Architecture architecture = read_architecture(config);
  Decoder decoder = {.vocabulary = architecture.vocabulary,
                     .max_context = context_for(architecture, settings.max_context),
                     .end_tokens = read_end_tokens(folder, architecture.end_tokens)};
  if (!architecture.ropes.empty() && architecture.ropes[0].short_context < decoder.max_context)
    decoder.short_context = architecture.ropes[0].short_context;
  const Json quantization = config["quantization_config"] | config["compression_config"];
  ParameterLoader loader({open_safetensors_folder(folder), folder, architecture.family.names.root},
                         quantization, settings.precision, settings.on_gpu ? Spool::small_model_bytes : 0);
  const std::string table = embedding_name(architecture, loader.checkpoint());
  const DType stored = loader.tensor(table, {architecture.vocabulary, architecture.hidden}, true).dtype();
  const DType narrow = type_for(settings, stored);
  decoder.dtype = decoder.attention_dtype = decoder.page_dtype = settings.on_gpu ? narrow : DType::f32;
  if (!settings.calibration.empty()) calibrate(architecture, loader, settings, decoder);
  decoder.rounds_activations = settings.on_gpu && settings.precision == Precision::fp8;
  // Beside codes, the CPU gives up float32 wherever a GPU would.
  if (!settings.on_gpu && !settings.is_exact && (quantization || is_quantized(settings.precision))) {
    decoder.attention_dtype = decoder.page_dtype = narrow;
    decoder.rounds_activations = narrow != DType::f32;
  }
  if (settings.has_fp8_pages) decoder.page_dtype = DType::f8e4m3fn;

  write_model(decoder, architecture, loader, settings);
  decoder.model.source = folder.string();
  decoder.source = std::make_shared<const DecoderSource>(
      DecoderSource{fs::absolute(folder), config, loader.checkpoint().closed(), loader.take(), stored,
                    read_companions(folder)});
  return decoder;
}

Decoder rebuild_decoder(const Decoder& decoder, const DecoderSettings& settings) {
  check_settings(settings);
  Decoder result = {.options = decoder.options,
                    .dtype = decoder.dtype,
                    .attention_dtype = decoder.attention_dtype,
                    .page_dtype = decoder.page_dtype,
                    .rounds_activations = decoder.rounds_activations,
                    .vocabulary = decoder.vocabulary,
                    .max_context = decoder.max_context,
                    .short_context = decoder.short_context,
                    .end_tokens = decoder.end_tokens,
                    .source = decoder.source};
  DecoderSettings quiet = settings;
  quiet.progress = nullptr;
  ParameterLoader loader(decoder.source->checkpoint, decoder.source->parameters);
  write_model(result, read_architecture(decoder.source->config), loader, quiet);
  result.model.source = decoder.source->folder.string();
  return result;
}

void save_decoder(const Decoder& decoder, const fs::path& folder) {
  save_checkpoint(*decoder.source, folder);
}

}  // namespace ingot::llm
