// The public API: opens a checkpoint, and checks what callers hand to the engine.
#include "ingot/llm.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/check.h"
#include "base/log.h"
#include "base/option_table.h"
#include "llm/generation/adapters.h"
#include "llm/generation/cache_size.h"
#include "llm/generation/engine.h"
#include "llm/generation/warm_up.h"

namespace ingot {

struct LLM::Impl {
  Impl(llm::DecoderSettings chosen, llm::Decoder built, const llm::Capacity& sizes,
       std::shared_ptr<Device> device)
      : capacity(sizes),
        vocabulary(built.vocabulary),
        short_context(built.short_context),
        wanted_context(built.max_context),
        max_context(std::min(wanted_context, capacity.pages * capacity.page_size)),
        end_tokens(built.end_tokens.begin(), built.end_tokens.end()),
        settings(std::move(chosen)),
        decoder(std::move(built)),
        engine(decoder, capacity, std::move(device)) {}

  int slot_of(const std::string& adapter) {
    const std::lock_guard lock(reading);
    return adapters.slot_of(adapter);
  }

  const llm::Capacity capacity;
  const std::int64_t vocabulary;
  const std::int64_t short_context;
  const std::int64_t wanted_context;
  const std::int64_t max_context;
  const Tokens end_tokens;

  /// Held while an adapter is added, which changes the next three. The last is changed under `reading` too.
  std::mutex adding;
  std::mutex reading;
  llm::DecoderSettings settings;
  /// Without its model.
  llm::Decoder decoder;
  llm::Adapters adapters;

  llm::Engine engine;
};

struct Generation::Impl {
  ~Impl() { model->engine.cancel(sequences); }

  const std::shared_ptr<llm::Sequence>& sequence(std::size_t prompt) const {
    if (prompt >= sequences.size())
      fail<InputError>("there is no prompt {} among the {} of this call", prompt, sequences.size());
    return sequences[prompt];
  }

  std::shared_ptr<LLM::Impl> model;
  std::shared_ptr<llm::Mailbox> mailbox;
  /// Empty until the engine has them.
  std::vector<std::shared_ptr<llm::Sequence>> sequences;
};

namespace {

void require_setting(const char* name, auto value, bool holds, const char* rule) {
  if (!holds) fail<OptionError>("{} is {}, but must be {}", name, value, rule);
}

void check_sampling(const Sampling& s) {
  // The sampler works in float32.
  const auto is_within = [](double value, double least, double most = 1e30) {
    return value >= least && value <= most;
  };
  require_setting("max_tokens", s.max_tokens, s.max_tokens >= 1, "1 or more");
  require_setting("temperature", s.temperature, is_within(s.temperature, 0), "finite, and 0 or more");
  require_setting("top_k", s.top_k, s.top_k >= 0, "0 or more");
  require_setting("top_logprobs", s.top_logprobs, is_within(s.top_logprobs, 0, Sampling::most_top_logprobs),
                  "from 0 to 20");
  require_setting("top_p", s.top_p, is_within(s.top_p, 1e-30, 1), "above 0, and at most 1");
  require_setting("min_p", s.min_p, is_within(s.min_p, 0, 1), "from 0 to 1");
  require_setting("repetition_penalty", s.repetition_penalty, is_within(s.repetition_penalty, 1e-6, 1e6),
                  "from 1e-6 to 1e6");
  for (const auto& [name, value] : {std::pair("presence_penalty", s.presence_penalty),
                                    std::pair("frequency_penalty", s.frequency_penalty)})
    require_setting(name, value, is_within(value, -1e6, 1e6), "from -1e6 to 1e6");
}

void check_prompt(const Tokens& prompt, std::size_t number, const LLM::Impl& model) {
  if (prompt.empty()) fail<InputError>("prompt {} has no tokens", number);
  if (std::ssize(prompt) >= model.max_context) {
    fail<InputError>(
        "prompt {} has {} tokens, but the context is {}, and a completion needs room in it{}", number,
        prompt.size(), model.max_context,
        model.max_context < model.wanted_context
            ? text(". The model's own is {}, which the KV cache is too small for: see max_context "
                   "and memory_limit",
                   model.wanted_context)
            : "");
  }
  for (const Token token : prompt) {
    if (token < 0 || token >= model.vocabulary) {
      fail<InputError>("prompt {} has the token {}, but the vocabulary's are 0 to {}", number, token,
                       model.vocabulary - 1);
    }
  }
}

}  // namespace

Precision parse_kv_cache(std::string_view name) {
  require_setting("kv_cache", text("'{}'", name), name == "fp8", "fp8, or left out");
  return Precision::fp8;
}

LLM::LLM(const std::filesystem::path& folder, const LLMOptions& options) {
  if (options.max_context)
    require_setting("max_context", *options.max_context, *options.max_context >= 2, "2 or more");
  if (options.memory_limit)
    require_setting("memory_limit", *options.memory_limit, *options.memory_limit >= 1, "1 or more");
  if (options.kv_cache) parse_kv_cache(to_string(*options.kv_cache));
  const Options place = {.target = options.target, .device = options.device, .threads = options.threads};
  checked(place);
  std::shared_ptr<Device> device = open_device(options.target, options.device);
  const llm::DecoderSettings settings = {.precision = options.precision,
                                         .has_fp8_pages = options.kv_cache.has_value(),
                                         .max_context = options.max_context.value_or(0),
                                         .on_gpu = device != nullptr,
                                         .is_exact = options.target == "ref"};
  llm::DecoderSettings first = settings;
  for (const Tokens& sample : options.calibration)
    first.calibration.emplace_back(sample.begin(), sample.end());
  first.calibration_options = place;
  first.progress = options.progress;
  const std::int64_t free_bytes = llm::free_memory(device.get());
  llm::Decoder decoder = llm::build_decoder(folder, first);
  decoder.options.target = place.target;
  decoder.options.device = place.device;
  decoder.options.threads = place.threads;
  const llm::Capacity capacity =
      llm::choose_capacity(decoder, settings.page_size, options, settings.on_gpu, free_bytes);
  log_at(LogLevel::info, "the KV cache holds {} tokens in {} bytes", capacity.pages * capacity.page_size,
         (capacity.pages + 1) * decoder.bytes_per_page);
  if (options.progress) options.progress("compiling", 0, 1);
  impl_ = std::make_shared<Impl>(settings, std::move(decoder), capacity, std::move(device));
}

void LLM::add_adapter(const std::string& name, const std::filesystem::path& folder) const {
  Impl& model = *impl_;
  const std::lock_guard adding(model.adding);
  if (name.empty()) fail<OptionError>("an adapter needs a name");
  if (model.adapters.slots.contains(name)) fail<OptionError>("there is an adapter '{}' already", name);
  // Nothing changes until all has succeeded.
  llm::Adapters adapters = model.adapters;
  const int slot = adapters.slots[name] = static_cast<int>(adapters.rows.size()) + 1;
  const llm::DecoderSettings settings =
      llm::with_room_for(model.settings, slot, llm::rank_of_adapter(folder));
  const bool grows = settings.adapter_slots > model.settings.adapter_slots ||
                     settings.adapter_rank > model.settings.adapter_rank;
  llm::Decoder decoder = grows ? llm::rebuild_decoder(model.decoder, settings) : model.decoder;
  if (grows) adapters.move_rows(model.decoder, decoder);
  adapters.rows.push_back(llm::read_adapter(decoder, folder));
  model.engine.update(
      {grows ? std::optional(llm::compile_decoder(decoder, model.capacity)) : std::nullopt, adapters.rows});
  model.settings = settings;
  model.decoder = std::move(decoder);
  const std::lock_guard reading(model.reading);
  model.adapters = std::move(adapters);
}

void LLM::save(const std::filesystem::path& folder) const {
  const std::lock_guard adding(impl_->adding);
  llm::save_decoder(impl_->decoder, folder);
}

std::string LLM::target() const { return impl_->engine.target(); }
std::int64_t LLM::vocabulary() const { return impl_->vocabulary; }
std::int64_t LLM::max_context() const { return impl_->max_context; }
const Tokens& LLM::end_tokens() const { return impl_->end_tokens; }
std::map<std::string, std::int64_t> LLM::stats() const { return impl_->engine.stats(); }

Generation LLM::start(std::vector<Tokens> prompts, const Sampling& sampling) const {
  check_sampling(sampling);
  const int adapter = impl_->slot_of(sampling.adapter);
  const auto settings = std::make_shared<Sampling>(sampling);
  if (!sampling.ignore_eos) std::ranges::copy(impl_->end_tokens, std::back_inserter(settings->stop_tokens));
  const auto call = std::make_shared<Generation::Impl>();
  call->model = impl_;
  call->mailbox = std::make_shared<llm::Mailbox>(prompts.size());
  std::random_device entropy;
  std::mt19937_64 seeds(std::uniform_int_distribution<std::uint64_t>()(entropy));
  std::vector<std::shared_ptr<llm::Sequence>> sequences;
  for (std::size_t number = 0; number < prompts.size(); ++number) {
    check_prompt(prompts[number], number, *impl_);
    const std::int64_t length = std::ssize(prompts[number]);
    llm::Sequence& sequence = *sequences.emplace_back(std::make_shared<llm::Sequence>(
        llm::Sequence{.sampling = settings,
                      .seed = sampling.seed.value_or(seeds()),
                      .adapter = adapter,
                      .last_length = length + std::min(sampling.max_tokens, impl_->max_context - length),
                      .short_context = impl_->short_context,
                      .mailbox = call->mailbox,
                      .number = number,
                      .tokens = std::move(prompts[number]),
                      .prompt_length = length}));
    if (!llm::has_penalties(sampling)) continue;
    for (const Token token : sequence.tokens) sequence.counts[token] = 0;
  }
  impl_->engine.add(sequences);
  call->sequences = std::move(sequences);
  return Generation(call);
}

std::vector<Completion> LLM::generate(std::vector<Tokens> prompts, const Sampling& sampling) const {
  if (sampling.is_constrained)
    fail<OptionError>("a constrained completion needs its masks from a Generation: call start instead");
  std::vector<Completion> results(prompts.size());
  const Generation generation = start(std::move(prompts), sampling);
  for (auto pieces = generation.read(); !pieces.empty(); pieces = generation.read()) {
    for (const Completion& piece : pieces) {
      Completion& whole = results[piece.prompt];
      whole.prompt = piece.prompt;
      whole.finish_reason = piece.finish_reason;
      std::ranges::copy(piece.tokens, std::back_inserter(whole.tokens));
      std::ranges::copy(piece.logprobs, std::back_inserter(whole.logprobs));
      std::ranges::copy(piece.top_logprobs, std::back_inserter(whole.top_logprobs));
    }
  }
  return results;
}

void LLM::on_news(std::function<void()> signal) const { impl_->engine.on_news(std::move(signal)); }

void LLM::warmup(std::span<const Sampling> samplings) const {
  llm::warm_up(*this, impl_->capacity, impl_->settings.on_gpu, samplings);
}

std::vector<Completion> Generation::read() const { return impl_->model->engine.read(*impl_->mailbox); }
std::vector<Completion> Generation::poll() const {
  return impl_->model->engine.read(*impl_->mailbox, /*waits=*/false);
}

void Generation::cancel(std::size_t prompt) const {
  impl_->model->engine.cancel({&impl_->sequence(prompt), 1});
}

void Generation::allow(std::size_t prompt, std::span<const std::uint32_t> mask) const {
  const std::shared_ptr<llm::Sequence>& sequence = impl_->sequence(prompt);
  const std::int64_t vocabulary = impl_->model->vocabulary;
  if (!sequence->sampling->is_constrained)
    fail<InputError>("prompt {} is not constrained, so takes no mask", prompt);
  if (std::ssize(mask) != divide_up(vocabulary, 32)) {
    fail<InputError>("the mask has {} words, but a vocabulary of {} needs {}", mask.size(), vocabulary,
                     divide_up(vocabulary, 32));
  }
  std::vector<std::uint32_t> words(mask.begin(), mask.end());
  if (vocabulary % 32 != 0) words.back() &= (1U << vocabulary % 32) - 1;
  if (std::ranges::count(words, 0U) == std::ssize(words))
    fail<InputError>("the mask for prompt {} allows no token", prompt);
  impl_->model->engine.allow(sequence, std::move(words));
}

}  // namespace ingot
