#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ingot/options.h"

/// Generating tokens with a language model.
namespace ingot {

using Token = std::int32_t;
using Tokens = std::vector<Token>;

struct LLMOptions {
  /// These three are as in Options.
  std::string target = "auto";
  int device = 0;
  std::optional<int> threads;
  /// By default, the checkpoint's.
  std::optional<Precision> precision;
  /// For int4: samples, with which the weights are rounded by GPTQ.
  std::vector<Tokens> calibration;
  /// The most tokens in a prompt and its completion together. By default the model's, or else as many as the
  /// KV cache holds.
  std::optional<std::int64_t> max_context;
  /// The most bytes that the KV cache may take.
  std::optional<std::int64_t> memory_limit;
  /// Called by the constructor, as layers are done. The stages are "calibrating", "loading" and "compiling".
  std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)> progress;
  /// If set, it must be fp8: keys and values then take a byte each. By default they follow `precision`.
  std::optional<Precision> kv_cache;
};

/// Reads the name of a `kv_cache`, and throws an OptionError for any that is not one.
Precision parse_kv_cache(std::string_view name);

/// How tokens are chosen. The penalties come first, then the mask, the temperature and the three filters, in
/// the order that they have here.
struct Sampling {
  /// A completion also ends where the context does.
  std::int64_t max_tokens = 256;
  /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or after it.
  double repetition_penalty = 1;
  /// Taken from the logit of a token that has been generated: once, and for each time.
  double presence_penalty = 0;
  double frequency_penalty = 0;
  /// Whether each token waits for a mask from `Generation::allow`.
  bool is_constrained = false;
  /// 0 takes the likeliest token.
  double temperature = 0;
  /// 0 keeps all.
  std::int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  /// The random numbers depend on this and on nothing else. By default, each prompt draws its own.
  std::optional<std::uint64_t> seed;
  /// Whether to go on past the model's end tokens. Those of `stop_tokens` end a completion either way.
  bool ignore_eos = false;
  Tokens stop_tokens;
  /// A name that `LLM::add_adapter` has been given, or "" for the model itself.
  std::string adapter;
  /// How many of the likeliest tokens to report at each position, whichever is chosen.
  std::int64_t top_logprobs = 0;
  static constexpr std::int64_t most_top_logprobs = 20;
};

enum class FinishReason : std::uint8_t { none, stop, length, cancelled };

/// What follows one prompt, or a piece of that.
struct Completion {
  /// The prompt's position in its call.
  std::size_t prompt = 0;
  /// With the token that stopped it.
  Tokens tokens;
  /// The model's own log-probability of each token, before any setting of Sampling.
  std::vector<float> logprobs;
  FinishReason finish_reason = FinishReason::none;
  /// For each token, if `Sampling::top_logprobs` is set: the likeliest in its place, with theirs.
  std::vector<std::vector<std::pair<Token, float>>> top_logprobs;
};

/// Prompts that are being completed. Copies share them, and dropping the last copy cancels what is left. Safe
/// from many threads.
class Generation {
 public:
  struct Impl;
  explicit Generation(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Waits for news, and gives a piece for each prompt that has any. Empty once all have finished. An
  /// InterruptScope can stop the wait.
  std::vector<Completion> read() const;
  /// The same without waiting, so it is also empty if there is no news yet.
  std::vector<Completion> poll() const;
  /// Gives a constrained prompt the mask for its next token: bit t % 32 of word t / 32 allows token t. It
  /// needs one at the start, and one after each token that is read.
  void allow(std::size_t prompt, std::span<const std::uint32_t> mask) const;
  /// Frees the prompt's pages. Does nothing to one that has finished.
  void cancel(std::size_t prompt) const;

 private:
  std::shared_ptr<Impl> impl_;
};

/// A language model with its KV cache. Copies share them. The calls of all threads join one batch.
class LLM {
 public:
  struct Impl;
  /// Reads a folder that has config.json and safetensors, as transformers writes them.
  explicit LLM(const std::filesystem::path& folder, const LLMOptions& options = {});

  std::string target() const;
  std::int64_t vocabulary() const;
  std::int64_t max_context() const;
  const Tokens& end_tokens() const;

  /// Queues the prompts, and returns at once. If one of them or a setting is wrong, none is queued.
  Generation start(std::vector<Tokens> prompts, const Sampling& sampling = {}) const;
  /// The whole completions, in the prompts' order.
  std::vector<Completion> generate(std::vector<Tokens> prompts, const Sampling& sampling = {}) const;

  /// For an event loop: `signal` is called whenever some Generation has news to poll. It runs on the model's
  /// thread, under its lock, so it must only wake another. It replaces any earlier one.
  void on_news(std::function<void()> signal) const;
  /// Compiles ahead of traffic: the model for every size of step, and the sampler for greedy decoding and for
  /// these settings. Call it after adding adapters.
  void warmup(std::span<const Sampling> samplings = {}) const;

  /// Reads a PEFT LoRA folder. The first adapter compiles the model again with room for several, as does any
  /// that outgrows that room. Choosing one for a prompt compiles nothing.
  void add_adapter(const std::string& name, const std::filesystem::path& folder) const;

  /// Writes the weights as they are run, without adapters, in a folder that transformers loads.
  void save(const std::filesystem::path& folder) const;

  /// Counts of pages, sequences and steps, which take in every call and cancellation before this one.
  std::map<std::string, std::int64_t> stats() const;

 private:
  std::shared_ptr<Impl> impl_;
};

/// Stops the threads of all LLMs, for good. `exit` does so too, but only after it has destroyed some static
/// objects: call this first if an LLM may still be at work.
void stop_all_llms();

}  // namespace ingot
