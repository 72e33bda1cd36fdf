#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ingot/llm.h"
#include "llm/generation/page_allocator.h"

namespace ingot::llm {

struct Mailbox;

inline bool has_penalties(const Sampling& sampling) {
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

/// A prompt and what has followed it. Once it is queued, only the engine's thread changes it.
struct Sequence {
  /// Its `stop_tokens` include the model's, where those count.
  std::shared_ptr<const Sampling> sampling;
  std::uint64_t seed = 0;
  /// Its LoRA's slot, or 0.
  int adapter = 0;
  /// The length at which it ends.
  std::int64_t last_length = 0;
  /// The Decoder's.
  std::int64_t short_context = 0;
  /// Where its news goes, and under which number.
  std::shared_ptr<Mailbox> mailbox;
  std::size_t number = 0;

  Tokens tokens;
  std::int64_t prompt_length = 0;
  /// How many more tokens are being sampled on the device: at most one, when a step is planned.
  int in_flight = 0;
  /// The newest of those is in this row of its step.
  int row_in_flight = 0;
  bool is_finished = false;
  /// With penalties: how often each of `tokens` has been generated, which is 0 for some of the prompt's.
  std::unordered_map<Token, int> counts;
  /// For the next token, if the sequence is constrained and its caller has given one.
  std::vector<std::uint32_t> mask;

  std::vector<Page> pages;
  /// The tokens whose keys and values are in the pages, or will be before any later step runs.
  std::int64_t computed = 0;
  /// The leading pages that are published, and their tokens.
  std::int64_t published = 0;
  PrefixId prefix = 0;
  /// Whether the pages are computed with LongRoPE's long factors.
  bool has_long_rope = false;

  std::int64_t length() const { return std::ssize(tokens) + in_flight; }
  bool needs_long_rope() const { return short_context > 0 && length() > short_context; }
  /// Then all its pages must be computed again.
  bool has_outgrown_rope() const { return !pages.empty() && needs_long_rope() != has_long_rope; }
  /// Whether the next token is wanted, and all that it needs is known.
  bool can_run() const {
    if (has_outgrown_rope() && in_flight > 0) return false;
    return length() < last_length && (!sampling->is_constrained || (in_flight == 0 && !mask.empty()));
  }
};

/// One sequence's share of a step.
struct Chunk {
  std::shared_ptr<Sequence> sequence;
  /// The positions of its tokens.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// Set if the host does not know the last of them yet: the row of the step before that is sampling it.
  std::optional<int> fed_by;
  /// False for a piece of a prompt that more will follow.
  bool samples = false;
};

/// One run of the model. Each chunk has a row of logits.
using Step = std::vector<Chunk>;

}  // namespace ingot::llm
