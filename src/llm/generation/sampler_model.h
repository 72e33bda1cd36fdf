#pragma once

#include <compare>
#include <cstdint>

#include "ingot/model.h"

namespace ingot::llm {

/// The work that some batch needs of the sampler. A row gets the same token from every kind that covers it.
struct SamplerKind {
  bool penalises = false;
  bool masks = false;
  bool has_random = false;
  bool has_greedy = false;
  bool has_min_p = false;
  /// How many of the largest logits are ranked, for top-k and for a small top-p.
  std::int64_t head = 0;
  /// How many draws are tested against any other top-p.
  std::int64_t draws = 0;

  auto operator<=>(const SamplerKind&) const = default;
};

/// Takes `logits` float32 [rows, vocabulary], and gives `tokens` int32 [rows] and `logprobs` float32 [rows].
/// The other inputs are float32 [rows, 1], unless it says otherwise:
///
///   penalises   repetition, presence, frequency
///               seen int32 [n], counts float32 [n]: places in the flattened logits; how often each has been
///                   generated, plus a half
///               previous int32 [m], fed_by int32 [rows, 1]: previous[fed_by] has been generated too, unless
///                   fed_by is -1
///   masks       mask uint32 [rows, ceil(vocabulary / 32)]
///   has_random  inverse_temperature; keys uint32 [rows, 2]; with has_greedy, is_greedy (0 or 1)
///   has_min_p   log_min_p
///   head        top_k int32 [rows, 1], at most `head`, where 0 keeps all; ranked_top_p, where 2 does
///   draws       drawn_top_p, where 2 keeps all
Model sampler_model(std::int64_t vocabulary, const SamplerKind& kind);

}  // namespace ingot::llm
