// A PEFT LoRA adds (alpha / rank) B A to some of the model's matrices. In a slot, the factor is folded into
// B, and both are filled with zeros up to the slot's rank.
#include <algorithm>
#include <cmath>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "base/check.h"
#include "llm/architecture/decoder.h"
#include "llm/checkpoint/checkpoint.h"
#include "model/json.h"

namespace ingot::llm {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t most_rank = 1 << 16;

StoredTensors open_adapter(const fs::path& folder) {
  std::error_code absent;
  const fs::path file = folder / "adapter_model.safetensors";
  if (!fs::exists(file, absent) && fs::exists(folder / "adapter_model.bin", absent))
    fail<FileError>("'{}' has its adapter only as a pickle, which can run code, so Ingot does not read it",
                    folder);
  return open_safetensors(file);
}

Json read_config(const fs::path& folder) {
  const Json config = Json::read(folder / "adapter_config.json");
  if (!config["peft_type"].is("LORA")) config["peft_type"].refuse("Ingot reads LORA adapters");
  // Any other `use_…` or `…_config` that is set selects one of PEFT's variants of LoRA.
  static const std::set<std::string> plain = {"use_rslora", "eva_config", "megatron_config",
                                              "runtime_config"};
  static const std::set<std::string> variants = {"alora_invocation_tokens", "layer_replication", "lora_bias",
                                                 "target_parameters"};
  for (const auto& [key, value] : config.members()) {
    const bool is_set = value && value.dump() != "false" && value.dump() != "{}" && value.dump() != "[]";
    if (is_set && !plain.contains(key) &&
        (variants.contains(key) || key.starts_with("use_") || key.ends_with("_config")))
      value.refuse("Ingot reads plain and rank-stabilized LoRA");
  }
  const Json start = config["init_lora_weights"];
  if (start && start.dump().starts_with('"') && !start.is("gaussian") && !start.is("eva") &&
      !start.is("orthogonal"))
    start.refuse("that changes the model's own weights; have PEFT convert the adapter to a plain LoRA");
  return config;
}

double factor_for(const Json& config, const std::string& module, std::int64_t rank) {
  Json alpha;
  for (const auto& [pattern, value] : config["alpha_pattern"].members()) {
    try {
      if (!std::regex_match(module, std::regex("(.*\\.)?(" + pattern + ")"))) continue;
    } catch (const std::regex_error&) {
      value.refuse("its key is not a regular expression that Ingot reads");
    }
    if (alpha && alpha.number() != value.number())
      value.refuse(text("another pattern also matches '{}'", module));
    alpha = value;
  }
  const auto divisor = static_cast<double>(rank);
  return (alpha | config["lora_alpha"]).number() /
         (config["use_rslora"].flag() ? std::sqrt(divisor) : divisor);
}

}  // namespace

int rank_of_adapter(const fs::path& folder) {
  read_config(folder);
  std::int64_t rank = 1;
  for (const auto& [name, tensor] : open_adapter(folder)) {
    if (name.ends_with(".lora_A.weight") && !tensor.shape.empty()) rank = std::max(rank, tensor.shape[0]);
  }
  if (rank > most_rank) fail<UnsupportedError>("the adapter in '{}' has a rank of {}", folder, rank);
  return static_cast<int>(rank);
}

Tensor read_adapter(const Decoder& decoder, const fs::path& folder) {
  if (decoder.adapter_rank == 0) fail<OptionError>("the model was loaded with no room for adapters");
  const Json config = read_config(folder);
  StoredTensors unread = open_adapter(folder);
  if (unread.empty()) fail<ModelError>("the adapter in '{}' has no weights", folder);
  const Checkpoint stored(unread, folder);
  const Tensor slot = Tensor::zeros(decoder.dtype, {decoder.adapter_elements});
  for (const AdapterPlace& place : decoder.adapter_places) {
    const std::string a = "base_model.model." + place.module + ".lora_A.weight";
    const std::string b = "base_model.model." + place.module + ".lora_B.weight";
    if (unread.erase(a) + unread.erase(b) == 0) continue;
    const std::int64_t rank =
        stored.at(a).shape.empty() ? 1 : std::max<std::int64_t>(stored.at(a).shape[0], 1);
    if (rank > decoder.adapter_rank) {
      fail<OptionError>("the adapter in '{}' has a rank of {}, but the model has room for {}", folder, rank,
                        decoder.adapter_rank);
    }
    copy(stored.floats(a, {rank, place.inputs}).read().cast(decoder.dtype),
         slot.strided({rank, place.inputs}, {place.inputs, 1}, place.a_offset));
    std::vector<double> values = stored.floats(b, {place.outputs, rank}).read().to_doubles();
    const double factor = factor_for(config, place.module, rank);
    for (double& value : values) value *= factor;
    copy(Tensor::from_doubles(decoder.dtype, {place.outputs, rank}, values),
         slot.strided({place.outputs, rank}, {decoder.adapter_rank, 1}, place.b_offset));
  }
  if (!unread.empty()) {
    fail<UnsupportedError>(
        "the adapter in '{}' has the tensor '{}', but Ingot adapts only this model's attention and dense "
        "MLPs",
        folder, unread.begin()->first);
  }
  return slot;
}

}  // namespace ingot::llm
