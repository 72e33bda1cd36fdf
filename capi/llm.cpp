// Language models, on tokens.
#include "ingot/llm.h"

#include <utility>

#include "handles.h"
#include "ingot/option_table.h"

struct ingot_llm {
  ingot::LLM model;
};

struct ingot_generation {
  ingot::Generation generation;
  /// What the last read points to.
  ingot::Completion piece;
};

using namespace ingot;
using namespace ingot::capi;

namespace {

OptionText text_of(const ingot_option& option) {
  return {required(option.name, "an option's name"), required(option.value, "an option's value")};
}

LLMOptions read_options(std::span<const ingot_option> given) {
  Options general;
  LLMOptions options;
  for (const ingot_option& option : given) {
    const OptionText text = text_of(option);
    if (text.name == "max_context") {
      options.max_context = text.integer();
    } else if (text.name == "precision") {
      options.precision = parse_precision(text.value);
    } else if (text.name == "kv_cache") {
      options.kv_cache = parse_kv_cache(text.value);
    } else if (text.name == "target" || text.name == "device" || text.name == "threads" ||
               text.name == "memory_limit") {
      set_option(general, text);
    } else {
      throw OptionError(
          fmt::format("a language model has no option '{}', only target, device, threads, precision, "
                      "kv_cache, max_context and memory_limit",
                      text.name));
    }
  }
  options.target = general.target;
  options.device = general.device;
  options.threads = general.threads;
  options.memory_limit = general.memory_limit;
  return options;
}

void parse(const OptionText& text, bool& value) { value = text.flag(); }
void parse(const OptionText& text, std::int64_t& value) { value = text.integer(); }
void parse(const OptionText& text, std::string& value) { value = text.value; }

void parse(const OptionText& text, double& value) {
  value = text.value.starts_with('-') ? -OptionText{text.name, text.value.substr(1)}.real() : text.real();
}

void parse(const OptionText& text, std::optional<std::uint64_t>& seed) {
  Options general;
  set_option(general, text);
  seed = general.seed;
}

void parse(const OptionText& text, Tokens& tokens) {
  tokens.clear();
  for (const std::int64_t token : text.integers()) {
    if (!std::in_range<Token>(token))
      throw OptionError(fmt::format("{} has {}, which is no token", text.name, token));
    tokens.push_back(static_cast<Token>(token));
  }
}

void set_sampling(Sampling& s, const OptionText& text) {
  const auto sets = [&](std::string_view name, auto& value) {
    if (text.name == name) parse(text, value);
    return text.name == name;
  };
  if (!(sets("max_tokens", s.max_tokens) || sets("repetition_penalty", s.repetition_penalty) ||
        sets("presence_penalty", s.presence_penalty) || sets("frequency_penalty", s.frequency_penalty) ||
        sets("is_constrained", s.is_constrained) || sets("temperature", s.temperature) ||
        sets("top_k", s.top_k) || sets("top_p", s.top_p) || sets("min_p", s.min_p) || sets("seed", s.seed) ||
        sets("ignore_eos", s.ignore_eos) || sets("stop_tokens", s.stop_tokens) || sets("adapter", s.adapter)))
    throw OptionError(fmt::format("sampling has no setting '{}'", text.name));
}

static_assert(INGOT_FINISHED_BY_STOP == static_cast<int>(FinishReason::stop) &&
              INGOT_FINISHED_BY_LENGTH == static_cast<int>(FinishReason::length));

}  // namespace

ingot_error* ingot_llm_open(const char* folder, const ingot_option* options, size_t option_count,
                            ingot_llm** llm) {
  return attempt([&] {
    *required(llm, "llm") = nullptr;
    *llm = new ingot_llm{
        LLM(required(folder, "folder"), read_options(array_of(options, option_count, "options")))};
  });
}

int64_t ingot_llm_vocabulary(const ingot_llm* llm) { return llm != nullptr ? llm->model.vocabulary() : 0; }
int64_t ingot_llm_max_context(const ingot_llm* llm) { return llm != nullptr ? llm->model.max_context() : 0; }

ingot_error* ingot_llm_add_adapter(const ingot_llm* llm, const char* name, const char* folder) {
  return attempt(
      [&] { required(llm, "llm")->model.add_adapter(required(name, "name"), required(folder, "folder")); });
}

ingot_error* ingot_llm_save(const ingot_llm* llm, const char* folder) {
  return attempt([&] { required(llm, "llm")->model.save(required(folder, "folder")); });
}

ingot_error* ingot_llm_start(const ingot_llm* llm, const int32_t* prompt, size_t length,
                             const ingot_option* sampling, size_t sampling_count,
                             ingot_generation** generation) {
  return attempt([&] {
    *required(generation, "generation") = nullptr;
    Sampling settings;
    for (const ingot_option& option : array_of(sampling, sampling_count, "sampling"))
      set_sampling(settings, text_of(option));
    const std::span tokens = array_of(prompt, length, "prompt");
    *generation = new ingot_generation{
        required(llm, "llm")->model.start({Tokens(tokens.begin(), tokens.end())}, settings)};
  });
}

ingot_error* ingot_generation_read(ingot_generation* generation, ingot_piece* piece) {
  return attempt([&] {
    *required(piece, "piece") = {};
    std::vector<Completion> news = required(generation, "generation")->generation.read();
    Completion& kept = generation->piece;
    kept = news.empty() ? Completion{.finish_reason = kept.finish_reason} : std::move(news.front());
    *piece = {kept.tokens.data(), kept.logprobs.data(), kept.tokens.size(),
              static_cast<ingot_finish_reason>(kept.finish_reason)};
  });
}

ingot_error* ingot_generation_allow(ingot_generation* generation, const uint32_t* mask, size_t words) {
  return attempt(
      [&] { required(generation, "generation")->generation.allow(0, array_of(mask, words, "mask")); });
}

void ingot_llm_free(ingot_llm* llm) { delete llm; }
void ingot_generation_free(ingot_generation* generation) { delete generation; }
