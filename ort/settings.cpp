#include "settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "ingot/error.h"
#include "ingot/option_table.h"
#include "messages.h"

namespace ingot::ort {
namespace {

constexpr std::string_view provider_keys[] = {"cache_dir", "calibration_table", "device_io",
                                              "drop_initializers"};

/// Ingot's options, less those that would change the interface of a subgraph.
std::vector<std::string_view> own_keys() {
  std::vector<std::string_view> keys;
  for (const OptionInfo& option : option_table()) keys.emplace_back(option.name);
  std::erase(keys, "io_types");
  std::erase(keys, "outputs");
  std::erase(keys, "state");
  keys.insert(keys.end(), std::begin(provider_keys), std::end(provider_keys));
  std::ranges::sort(keys);
  return keys;
}

/// The MIGraphX provider's keys, less any prefix. In capitals, after ORT_MIGRAPHX_, each is a variable too.
constexpr std::string_view honoured_keys[] = {"bf16_enable",         "cache_dir",
                                              "cache_path",          "coalesce_io",
                                              "compile_batches",     "device_id",
                                              "disable_caching",     "disable_compiled_model_caching",
                                              "exhaustive_tune",     "force_recompile",
                                              "fp16_enable",         "fp8_enable",
                                              "hip_graph_enable",    "int8_calibration_table_name",
                                              "int8_enable",         "int8_use_native_calibration_table",
                                              "max_compiled_models", "max_dynamic_batch",
                                              "model_cache_dir",     "model_cache_path",
                                              "verify_hip_graph"};
constexpr std::string_view ignored_keys[] = {
    "arena_extend_strategy", "compute_mode",        "cpu_control_flow",   "dump_ep_context_model",
    "dump_model_ops",        "dump_subgraphs",      "external_alloc",     "external_empty_cache",
    "external_free",         "load_compiled_model", "load_compiled_path", "mem_limit",
    "mlss_use_specific_ops", "model_arch",          "precompile_at_load", "problem_cache",
    "save_compiled_model",   "save_compiled_path",  "static_pad_inputs",  "static_pad_outputs",
    "static_pad_seq",        "static_pad_seq_len"};

bool is_among(std::span<const std::string_view> keys, std::string_view key) {
  return std::ranges::find(keys, key) != keys.end();
}

std::string in_capitals(std::string_view key) {
  std::string word(key);
  for (char& letter : word) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return word;
}

class Keys {
 public:
  void set(std::string_view key, OptionText given) { values_[std::string(key)] = std::move(given); }

  /// The last of these that has a value, or null.
  template <class... Names>
  const OptionText* find(Names... keys) const {
    const OptionText* result = nullptr;
    for (const char* key : {keys...}) {
      const auto found = values_.find(key);
      if (found != values_.end() && !found->second.value.empty()) result = &found->second;
    }
    return result;
  }

  bool is_on(const char* key) const { return find(key) != nullptr && find(key)->flag(); }

 private:
  std::map<std::string, OptionText> values_;
};

Extents migraphx_buckets(const Keys& keys) {
  const OptionText* most = keys.find("max_dynamic_batch");
  const std::int64_t largest = most != nullptr ? most->integer(0, INT32_MAX) : 0;
  std::set<std::int64_t> sizes;
  if (largest > 0) sizes.insert(largest);
  if (const OptionText* batches = keys.find("compile_batches")) {
    for (const std::int64_t size : batches->integers()) sizes.insert(size);
  } else if (const OptionText* count = keys.find("max_compiled_models"); count != nullptr && largest > 0) {
    if (count->integer(0, INT32_MAX) >= 2) sizes.insert(1);
    if (count->integer(0, INT32_MAX) >= 3) sizes.insert((largest + 1) / 2);
  } else {
    for (std::int64_t size = 1; size < largest; size *= 2) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

void apply_migraphx(const Keys& keys, Settings& settings) {
  Options& options = settings.options;
  for (const auto& [one, other] :
       {std::pair("fp16_enable", "bf16_enable"), std::pair("int8_enable", "fp8_enable")}) {
    if (keys.is_on(one) && keys.is_on(other))
      throw OptionError(fmt::format("{} and {} are both on, but there can be only one", keys.find(one)->name,
                                    keys.find(other)->name));
  }
  for (const char* precision : {"fp16", "bf16", "int8", "fp8"}) {
    if (keys.is_on(fmt::format("{}_enable", precision).c_str()))
      options.precision = parse_precision(precision);
  }
  if (const OptionText* table = keys.find("int8_calibration_table_name")) {
    const OptionText* folder = keys.find("cache_path");
    settings.calibration_table = std::filesystem::path(folder != nullptr ? folder->value : "") / table->value;
  }
  if (const OptionText* device = keys.find("device_id"))
    options.device = static_cast<int>(device->integer(0, INT32_MAX));
  if (const OptionText* folder = keys.find("model_cache_dir", "model_cache_path", "cache_dir"))
    settings.cache_dir = folder->value;
  if (keys.is_on("exhaustive_tune")) options.tune = Tune::exhaustive;
  if (const OptionText* graph = keys.find("hip_graph_enable"))
    options.replay = graph->flag() ? Replay::all : Replay::off;
  if (const OptionText* coalesce = keys.find("coalesce_io")) options.coalesce_io = coalesce->flag();
  if (keys.is_on("verify_hip_graph")) options.verify_replay = 0;
  options.batch_buckets = migraphx_buckets(keys);
  settings.force_recompile = keys.is_on("force_recompile");
}

void apply_own(const Keys& keys, Settings& settings) {
  for (const OptionInfo& option : option_table()) {
    if (const OptionText* given = keys.find(option.name)) set_option(settings.options, *given);
  }
  settings.shapes = std::exchange(settings.options.input_shapes, {});
  if (const OptionText* given = keys.find("calibration_table")) settings.calibration_table = given->value;
  if (const OptionText* given = keys.find("cache_dir")) settings.cache_dir = given->value;
  settings.device_io = keys.is_on("device_io");
  settings.drop_initializers = keys.is_on("drop_initializers");
}

std::string_view without_prefix(std::string_view key) {
  for (const std::string_view prefix : {"migraphx_", "migx_", "trt_"}) {
    if (key.starts_with(prefix)) return key.substr(prefix.size());
  }
  return key;
}

}  // namespace

Settings read_settings(const Entries& entries) {
  Settings settings;
  Keys own;
  Keys migraphx;
  for (const auto& [key, value] : entries) {
    if (is_among(own_keys(), key)) {
      own.set(key, {key, value});
    } else if (is_among(honoured_keys, without_prefix(key))) {
      migraphx.set(without_prefix(key), {key, value});
    } else if (is_among(ignored_keys, without_prefix(key))) {
      settings.ignored.push_back(key);
    } else {
      throw OptionError(fmt::format(
          "there is no option '{}'. Ingot's are {}. The MIGraphX provider's, with or without 'migraphx_', "
          "are {}",
          key, listed(own_keys()), listed(honoured_keys)));
    }
  }
  const auto variable_for = [](std::string_view key) { return "ORT_MIGRAPHX_" + in_capitals(key); };
  for (const std::string_view key : honoured_keys) {
    const char* value = std::getenv(variable_for(key).c_str());
    if (value != nullptr && *value != 0) migraphx.set(key, {variable_for(key), value});
  }
  for (const std::string_view key : ignored_keys) {
    if (std::getenv(variable_for(key).c_str()) != nullptr) settings.ignored.push_back(variable_for(key));
  }
  apply_migraphx(migraphx, settings);
  apply_own(own, settings);
  if (migraphx.is_on("disable_caching") || migraphx.is_on("disable_compiled_model_caching"))
    settings.cache_dir.clear();
  return settings;
}

}  // namespace ingot::ort
