#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/lru_cache.h"
#include "ingot/llm.h"
#include "llm/generation/staged_request.h"

namespace ingot::llm {

/// Ranks the likeliest tokens of a step's rows, for `Sampling::top_logprobs`. It is a Program of its own,
/// which only the steps that want it run.
class Alternatives {
 public:
  /// `options` name the target.
  Alternatives(const Lane& lane, Options options, std::int64_t vocabulary, std::int64_t most_rows);

  /// Queues the ranking of these logits, and its copy to the host. Two steps may be in flight, so `turn` is 0
  /// or 1. Logits of one shape must always be the same memory.
  Event submit(const Tensor& logits, int turn);
  /// Once that work has finished: the `count` likeliest of a row, with their log-probabilities.
  std::vector<std::pair<Token, float>> read(int turn, std::int64_t row, std::int64_t count) const;

 private:
  const Lane& lane_;
  const Options options_;
  const std::int64_t width_;
  /// [most_rows, width] each.
  const Tensor tokens_;
  const Tensor logprobs_;
  std::array<Tensor, 2> host_tokens_;
  std::array<Tensor, 2> host_logprobs_;
  std::optional<Program> program_;
  LruCache<std::int64_t, Request> requests_;
};

}  // namespace ingot::llm
