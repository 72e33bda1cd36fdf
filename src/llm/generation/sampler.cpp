#include "llm/generation/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "ir/random.h"

namespace ingot::llm {
namespace {

constexpr std::size_t most_requests = 64;
/// A lower temperature is taken for 0.
constexpr double least_temperature = 1e-5;
/// The chance that none of a row's draws lies in its nucleus: float32's own error in a probability.
constexpr double chance_of_no_draw = 0x1p-24;
/// A smaller nucleus would take too many draws. It is ranked instead, as it has at most that share of the
/// tokens.
constexpr double least_top_p_by_draws = 0.125;
constexpr std::int64_t least_head = 64;
constexpr std::int64_t least_draws = 8;
constexpr std::int64_t least_seen = 256;
constexpr float keeps_all = 2;

std::int64_t power_of_two(std::int64_t count, std::int64_t least) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max(count, least)));
}

bool is_random(const Chunk& chunk) {
  return chunk.samples && chunk.sequence->sampling->temperature >= least_temperature;
}
bool is_greedy(const Chunk& chunk) { return chunk.samples && !is_random(chunk); }
bool is_penalised(const Chunk& chunk) { return chunk.samples && has_penalties(*chunk.sequence->sampling); }
bool is_masked(const Chunk& chunk) { return chunk.samples && chunk.sequence->sampling->is_constrained; }

std::int64_t top_k_of(const Sampling& sampling, std::int64_t vocabulary) {
  return sampling.top_k < vocabulary ? sampling.top_k : 0;
}

/// It depends on the row alone, as the two ways use its random numbers differently.
bool ranks_top_p(const Sampling& sampling, std::int64_t vocabulary) {
  return top_k_of(sampling, vocabulary) > 0 || sampling.top_p < least_top_p_by_draws;
}

SamplerKind kind_for(const Step& step, std::int64_t vocabulary) {
  SamplerKind kind = {std::ranges::any_of(step, is_penalised), std::ranges::any_of(step, is_masked),
                      std::ranges::any_of(step, is_random)};
  kind.has_greedy = !kind.has_random || std::ranges::any_of(step, is_greedy);
  for (const Chunk& chunk : step) {
    if (!is_random(chunk)) continue;
    const Sampling& sampling = *chunk.sequence->sampling;
    const double p = sampling.top_p;
    kind.has_min_p |= sampling.min_p > 0;
    if (const std::int64_t k = top_k_of(sampling, vocabulary); k > 0) {
      kind.head = std::max(kind.head, k);
    } else if (ranks_top_p(sampling, vocabulary)) {
      kind.head = std::max(kind.head, std::lround(p * static_cast<double>(vocabulary)) + 2);
    } else if (p < 1) {
      kind.draws = std::max(kind.draws, std::lround(std::ceil(std::log(chance_of_no_draw) / std::log1p(-p))));
    }
  }
  if (kind.head > 0) kind.head = std::min(power_of_two(kind.head, least_head), vocabulary);
  if (kind.draws > 0) kind.draws = power_of_two(kind.draws, least_draws);
  return kind;
}

/// 32 bits for the token of this number in a completion.
std::uint32_t noise_key(std::uint64_t seed, std::int64_t number, int which) {
  const auto bits = [&](int part) {
    return static_cast<std::uint32_t>(random_unit(seed, number, part) * 0x1p16F);
  };
  return bits(2 * which) << 16 | bits(2 * which + 1);
}

Tensor half_of(const Tensor& results, int which, DType dtype) {
  const std::int64_t rows = results.shape()[1];
  return {dtype,
          {rows},
          {},
          results.data_as<std::uint32_t>() + which * rows,
          results.owner(),
          results.memory(),
          results.device()};
}

}  // namespace

Sampler::Sampler(const Lane& lane, Options options, std::int64_t vocabulary, std::int64_t most_rows)
    : lane_(lane),
      options_(std::move(options)),
      vocabulary_(vocabulary),
      logits_(lane.allocate(DType::f32, {most_rows, vocabulary})),
      results_(lane.allocate(DType::u32, {2, most_rows})),
      tokens_(half_of(results_, 0, DType::i32)),
      logprobs_(half_of(results_, 1, DType::f32)),
      previous_(lane.allocate(DType::i32, {most_rows})),
      requests_(most_requests) {
  // The first step reads the tokens, though it makes no use of them.
  lane.copy(Tensor::zeros(DType::u32, results_.shape()), results_);
}

Event Sampler::submit(const Step& step, std::int64_t rows) {
  const SamplerKind kind = kind_for(step, vocabulary_);
  std::int64_t seen = 0;
  for (const Chunk& chunk : step) seen += is_penalised(chunk) ? std::ssize(chunk.sequence->counts) : 0;
  StagedRequest& request = request_for(kind, rows, kind.penalises ? power_of_two(seen, least_seen) : 0);
  if (kind.penalises) stage_penalties(request, step, rows);
  if (kind.masks) stage_masks(request, step);
  if (kind.has_random) stage_draws(request, step, kind);
  return request.submit();
}

StagedRequest& Sampler::request_for(const SamplerKind& kind, std::int64_t rows, std::int64_t seen) {
  if (StagedRequest* known = requests_.find({kind, rows, seen})) return *known;
  if (!programs_.contains(kind)) programs_.emplace(kind, compile(sampler_model(vocabulary_, kind), options_));
  const Program& program = programs_.at(kind);
  Inputs resident = {{"logits", logits(rows)}};
  if (kind.penalises) resident["previous"] = previous_;
  std::vector<StagedRequest::Field> fields;
  for (const ValueInfo& input : program.inputs()) {
    if (resident.contains(input.name)) continue;
    Extents shape;
    for (const DeclaredDim& dim : *input.shape)
      shape.push_back(dim.size.value_or(dim.name == "rows" ? rows : seen));
    fields.push_back({input.name, *input.dtype, shape});
  }
  const std::map<std::string, Tensor> out = {{"tokens", tokens_.strided({rows}, {1})},
                                             {"logprobs", logprobs_.strided({rows}, {1})}};
  return requests_.emplace({kind, rows, seen}, lane_, program, fields, resident, out);
}

void Sampler::stage_penalties(StagedRequest& request, const Step& step, std::int64_t rows) const {
  lane_.copy(tokens_, previous_);
  const auto repetition = request.stage("repetition", 1.0F);
  const auto presence = request.stage("presence", 0.0F);
  const auto frequency = request.stage("frequency", 0.0F);
  const auto fed_by = request.stage("fed_by", -1);
  const auto seen = request.stage("seen", 0);
  const auto counts = request.stage("counts", 0.0F);
  std::size_t next = 0;
  for (std::int64_t row = 0; row < std::ssize(step); ++row) {
    if (!is_penalised(step[row])) continue;
    const Sequence& sequence = *step[row].sequence;
    repetition[row] = static_cast<float>(sequence.sampling->repetition_penalty);
    presence[row] = static_cast<float>(sequence.sampling->presence_penalty);
    frequency[row] = static_cast<float>(sequence.sampling->frequency_penalty);
    fed_by[row] = step[row].fed_by.value_or(-1);
    for (const auto& [token, count] : sequence.counts) {
      seen[next] = static_cast<std::int32_t>(row * vocabulary_ + token);
      counts[next++] = static_cast<float>(count) + 0.5F;
    }
  }
  // A scatter is as slow as its most repeated index.
  for (; next < seen.size(); ++next) seen[next] = static_cast<std::int32_t>(next % (rows * vocabulary_));
}

void Sampler::stage_masks(StagedRequest& request, const Step& step) const {
  const auto masks = request.stage("mask", ~std::uint32_t{0});
  for (std::size_t row = 0; row < step.size(); ++row) {
    if (is_masked(step[row]))
      std::ranges::copy(step[row].sequence->mask, &masks[row * divide_up(vocabulary_, 32)]);
  }
}

void Sampler::stage_draws(StagedRequest& request, const Step& step, const SamplerKind& kind) const {
  const auto inverse_temperature = request.stage("inverse_temperature", 1.0F);
  const auto log_min_p = kind.has_min_p ? request.stage("log_min_p", 0.0F) : std::span<float>();
  const auto greedy = kind.has_greedy ? request.stage("is_greedy", 1.0F) : std::span<float>();
  const auto keys = request.stage("keys", std::uint32_t{0});
  const auto top_k = kind.head > 0 ? request.stage("top_k", 0) : std::span<int>();
  const auto ranked_top_p = kind.head > 0 ? request.stage("ranked_top_p", keeps_all) : std::span<float>();
  const auto drawn_top_p = kind.draws > 0 ? request.stage("drawn_top_p", keeps_all) : std::span<float>();
  for (std::size_t row = 0; row < step.size(); ++row) {
    if (!is_random(step[row])) continue;
    const Sequence& sequence = *step[row].sequence;
    const Sampling& sampling = *sequence.sampling;
    inverse_temperature[row] = static_cast<float>(1 / sampling.temperature);
    if (kind.has_min_p) log_min_p[row] = static_cast<float>(std::log(sampling.min_p));
    if (kind.has_greedy) greedy[row] = 0;
    for (const int which : {0, 1})
      keys[2 * row + which] = noise_key(sequence.seed, step[row].end - sequence.prompt_length, which);
    if (!top_k.empty()) top_k[row] = static_cast<int>(top_k_of(sampling, vocabulary_));
    if (sampling.top_p < 1)
      (ranks_top_p(sampling, vocabulary_) ? ranked_top_p : drawn_top_p)[row] =
          static_cast<float>(sampling.top_p);
  }
}

}  // namespace ingot::llm
