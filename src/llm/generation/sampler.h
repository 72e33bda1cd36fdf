#pragma once

#include <map>
#include <tuple>

#include "base/lru_cache.h"
#include "llm/generation/sampler_model.h"
#include "llm/generation/sequence.h"
#include "llm/generation/staged_request.h"

namespace ingot::llm {

/// Chooses a token for each row of a step, on the target. Each SamplerKind is a small Program of its own,
/// compiled when it is first needed, so that a new kind of request never compiles the decoder again.
class Sampler {
 public:
  /// `options` name the target.
  Sampler(const Lane& lane, Options options, std::int64_t vocabulary, std::int64_t most_rows);

  /// For the decoder to write.
  Tensor logits(std::int64_t rows) const { return logits_.strided({rows, vocabulary_}, {vocabulary_, 1}); }
  /// The results of the latest submit, [most_rows] each.
  const Tensor& tokens() const { return tokens_; }
  const Tensor& logprobs() const { return logprobs_; }
  /// Those two in one tensor of 32-bit words.
  const Tensor& results() const { return results_; }

  /// `rows` may be more than the step has.
  Event submit(const Step& step, std::int64_t rows);

 private:
  StagedRequest& request_for(const SamplerKind& kind, std::int64_t rows, std::int64_t seen);
  void stage_penalties(StagedRequest& request, const Step& step, std::int64_t rows) const;
  void stage_masks(StagedRequest& request, const Step& step) const;
  void stage_draws(StagedRequest& request, const Step& step, const SamplerKind& kind) const;

  const Lane& lane_;
  const Options options_;
  const std::int64_t vocabulary_;
  const Tensor logits_;
  const Tensor results_;
  const Tensor tokens_;
  const Tensor logprobs_;
  /// A copy of the tokens, since a request cannot be replayed over its own input.
  const Tensor previous_;
  std::map<SamplerKind, Program> programs_;
  LruCache<std::tuple<SamplerKind, std::int64_t, std::int64_t>, StagedRequest> requests_;
};

}  // namespace ingot::llm
