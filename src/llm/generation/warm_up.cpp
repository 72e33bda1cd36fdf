#include "llm/generation/warm_up.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "base/check.h"

namespace ingot::llm {
namespace {

/// The host has the same plans at every size but 1, and large steps are slow there.
constexpr std::int64_t most_tokens_on_host = 4;

class WarmUp {
 public:
  explicit WarmUp(const LLM& model)
      : model_(model), everything_(divide_up(model.vocabulary(), 32), ~std::uint32_t{0}) {}

  /// Two tokens for each of `count` prompts that have `tokens` in all: a step of prefill, and one of decode.
  void run(std::int64_t count, std::int64_t tokens, Sampling sampling) {
    sampling.max_tokens = 2;
    sampling.ignore_eos = true;
    const Generation generation = model_.start(prompts(count, tokens), sampling);
    for (std::int64_t i = 0; sampling.is_constrained && i < count; ++i) generation.allow(i, everything_);
    for (auto news = generation.read(); !news.empty(); news = generation.read()) {
      for (const Completion& piece : news) {
        if (sampling.is_constrained) generation.allow(piece.prompt, everything_);
      }
    }
  }

  /// A batch that mixes greedy rows with others has a sampler of its own.
  void run_beside_greedy(const Sampling& sampling) {
    const Generation greedy =
        model_.start(prompts(1, 1), {.max_tokens = model_.max_context(), .ignore_eos = true});
    run(1, 1, sampling);
  }

  /// Sequences that wait for masks which never come. While they last, steps have up to `tokens`.
  Generation load_for(std::int64_t tokens) {
    return model_.start(prompts(tokens / tokens_per_sequence, 1), {.is_constrained = true});
  }

 private:
  /// Random, so that none is found in the cache.
  std::vector<Tokens> prompts(std::int64_t count, std::int64_t tokens) {
    const std::int64_t longest = std::max<std::int64_t>(model_.max_context() - 2, 1);
    std::vector<Tokens> made(count, Tokens(std::clamp<std::int64_t>(tokens / count, 1, longest)));
    for (Tokens& prompt : made) {
      for (Token& token : prompt) token = static_cast<Token>(random_() % model_.vocabulary());
    }
    return made;
  }

  const LLM& model_;
  const std::vector<std::uint32_t> everything_;
  std::minstd_rand random_;
};

}  // namespace

void warm_up(const LLM& model, const Capacity& capacity, bool on_gpu, std::span<const Sampling> samplings) {
  const std::int64_t most_tokens = on_gpu ? capacity.tokens : most_tokens_on_host;
  const std::int64_t most_rows = std::min(capacity.rows, most_tokens);
  WarmUp warm(model);
  // The largest come first, so that scratch has its final size before the others are captured. A plan
  // depends on the tokens of a step and on its rows.
  for (std::int64_t tokens = most_tokens; tokens >= 1; tokens /= 2) {
    const std::optional<Generation> load =
        tokens > capacity.quiet_tokens ? std::optional(warm.load_for(tokens)) : std::nullopt;
    if (tokens > 1 && tokens <= most_rows) warm.run(tokens, tokens, {});
    for (std::int64_t rows = std::min(tokens / 2, most_rows); rows > 1; rows /= 4) warm.run(rows, tokens, {});
    warm.run(1, tokens, {});
  }
  for (const Sampling& sampling : samplings) {
    for (const std::int64_t rows : {most_rows, std::int64_t{1}}) warm.run(rows, rows, sampling);
    warm.run_beside_greedy(sampling);
  }
}

}  // namespace ingot::llm
