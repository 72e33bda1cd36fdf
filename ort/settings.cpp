#include "settings.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/check.h"

namespace ingot::ort {
namespace {

constexpr std::string_view own_keys[] = {
    "batch_buckets", "cache_dir",  "calibration_table", "coalesce_io",  "device",       "device_io",
    "dump",          "keep_float", "kernels",           "memory_limit", "precision",    "replay",
    "shapes",        "target",     "threads",           "tune",         "verify_replay"};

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

std::string in_case(std::string word, int (*change)(int)) {
  for (char& letter : word) letter = static_cast<char>(change(static_cast<unsigned char>(letter)));
  return word;
}

std::vector<std::string> split(std::string_view list, char separator) {
  std::vector<std::string> words;
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find(separator, start), list.size());
    const std::string_view word = list.substr(start, end - start);
    if (const std::size_t first = word.find_first_not_of(' '); first != word.npos)
      words.emplace_back(word.substr(first, word.find_last_not_of(' ') + 1 - first));
    start = end + 1;
  }
  return words;
}

/// A value, with the name under which the user gave it.
struct Given {
  std::string name;
  std::string value;

  std::optional<bool> as_flag() const {
    const std::string word = in_case(value, std::tolower);
    if (word == "1" || word == "true") return true;
    return word == "0" || word == "false" ? std::optional(false) : std::nullopt;
  }

  bool flag() const {
    if (!as_flag()) fail<OptionError>("{} is '{}', but must be 0, 1, false or true", name, value);
    return *as_flag();
  }

  template <class Number>
  Number number() const {
    Number result = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), result);
    if (error != std::errc() || end != value.data() + value.size() || result < 0)
      fail<OptionError>("{} has '{}' where it needs a number, and not a negative one", name, value);
    return result;
  }

  Extents sizes(char separator) const {
    Extents result;
    for (const std::string& word : split(value, separator))
      result.push_back(Given{name, word}.number<std::int64_t>());
    return result;
  }
};

class Keys {
 public:
  void set(std::string_view key, Given given) { values_[std::string(key)] = std::move(given); }

  /// The last of these that has a value, or null.
  template <class... Names>
  const Given* find(Names... keys) const {
    const Given* result = nullptr;
    for (const char* key : {keys...}) {
      const auto found = values_.find(key);
      if (found != values_.end() && !found->second.value.empty()) result = &found->second;
    }
    return result;
  }

  bool is_on(const char* key) const { return find(key) != nullptr && find(key)->flag(); }

 private:
  std::map<std::string, Given> values_;
};

Extents migraphx_buckets(const Keys& keys) {
  const Given* most = keys.find("max_dynamic_batch");
  const std::int64_t largest = most != nullptr ? most->number<std::int32_t>() : 0;
  std::set<std::int64_t> sizes;
  if (largest > 0) sizes.insert(largest);
  if (const Given* listed = keys.find("compile_batches")) {
    for (const std::int64_t size : listed->sizes(',')) sizes.insert(size);
  } else if (const Given* count = keys.find("max_compiled_models"); count != nullptr && largest > 0) {
    if (count->number<int>() >= 2) sizes.insert(1);
    if (count->number<int>() >= 3) sizes.insert(divide_up(largest, 2));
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
      fail<OptionError>("{} and {} are both on, but there can be only one", keys.find(one)->name,
                        keys.find(other)->name);
  }
  for (const char* precision : {"fp16", "bf16", "int8", "fp8"}) {
    if (keys.is_on(text("{}_enable", precision).c_str())) options.precision = parse_precision(precision);
  }
  if (const Given* table = keys.find("int8_calibration_table_name")) {
    const Given* folder = keys.find("cache_path");
    settings.calibration_table = std::filesystem::path(folder != nullptr ? folder->value : "") / table->value;
  }
  if (const Given* device = keys.find("device_id")) options.device = device->number<int>();
  if (const Given* folder = keys.find("model_cache_dir", "model_cache_path", "cache_dir"))
    settings.cache_dir = folder->value;
  if (keys.is_on("exhaustive_tune")) options.tune = Tune::exhaustive;
  if (const Given* graph = keys.find("hip_graph_enable"))
    options.replay = graph->flag() ? Replay::all : Replay::off;
  if (const Given* coalesce = keys.find("coalesce_io")) options.coalesce_io = coalesce->flag();
  if (keys.is_on("verify_hip_graph")) options.verify_replay = 0;
  options.batch_buckets = migraphx_buckets(keys);
  settings.force_recompile = keys.is_on("force_recompile");
}

void apply_own(const Keys& keys, Settings& settings) {
  Options& options = settings.options;
  if (const Given* given = keys.find("target")) options.target = given->value;
  if (const Given* given = keys.find("device")) options.device = given->number<int>();
  if (const Given* given = keys.find("threads")) options.threads = given->number<int>();
  if (const Given* given = keys.find("precision")) options.precision = parse_precision(given->value);
  if (const Given* given = keys.find("keep_float")) options.keep_float = split(given->value, ',');
  if (const Given* given = keys.find("batch_buckets")) options.batch_buckets = given->sizes(',');
  if (const Given* given = keys.find("tune")) options.tune = parse_tune(given->value);
  if (const Given* given = keys.find("replay")) options.replay = parse_replay(given->value);
  if (const Given* given = keys.find("coalesce_io")) options.coalesce_io = given->flag();
  if (const Given* given = keys.find("memory_limit")) options.memory_limit = given->number<std::int64_t>();
  if (const Given* given = keys.find("dump")) options.dump = given->value;
  if (const Given* given = keys.find("calibration_table")) settings.calibration_table = given->value;
  if (const Given* given = keys.find("cache_dir")) settings.cache_dir = given->value;
  settings.device_io = keys.is_on("device_io");
  if (const Given* given = keys.find("kernels")) {
    for (const std::string& family : split(given->value, ','))
      options.kernels.push_back(parse_kernel_family(family));
  }
  if (const Given* given = keys.find("verify_replay")) {
    options.verify_replay = given->as_flag() ? 0 : given->number<double>();
    if (given->as_flag() == false) options.verify_replay.reset();
  }
  if (const Given* given = keys.find("shapes")) {
    for (const std::string& shape : split(given->value, ',')) {
      const std::size_t equals = shape.rfind('=');
      if (equals == shape.npos)
        fail<OptionError>("shapes has '{}', but must be like x=1x3x224x224,batch=8", shape);
      settings.shapes[shape.substr(0, equals)] = Given{"shapes", shape.substr(equals + 1)}.sizes('x');
    }
  }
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
    if (is_among(own_keys, key)) {
      own.set(key, {key, value});
    } else if (is_among(honoured_keys, without_prefix(key))) {
      migraphx.set(without_prefix(key), {key, value});
    } else if (is_among(ignored_keys, without_prefix(key))) {
      settings.ignored.push_back(key);
    } else {
      fail<OptionError>(
          "there is no option '{}'. Ingot's are {}. The MIGraphX provider's, with or without 'migraphx_', "
          "are {}",
          key, join(own_keys), join(honoured_keys));
    }
  }
  const auto variable_for = [](std::string_view key) {
    return "ORT_MIGRAPHX_" + in_case(std::string(key), std::toupper);
  };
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
