#include "llm/generation/alternatives.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>

#include "ingot/model_builder.h"

namespace ingot::llm {
namespace {

constexpr std::size_t most_requests = 64;

Model ranking_model(DType type, std::int64_t vocabulary, std::int64_t width) {
  ModelBuilder b;
  const std::string logits =
      b.node("Cast", {b.input("logits", type, {"rows", vocabulary})}, {{"to", DType::f32}});
  const auto ranked = b.node<2>("TopK", {logits, b.integers({width})});
  b.output("tokens", b.node("Cast", {ranked[1]}, {{"to", DType::i32}}));
  b.output("logprobs", b.node("Sub", {ranked[0], b.node("ReduceLogSumExp", {logits, b.integers({-1})})}));
  return b.build();
}

}  // namespace

Alternatives::Alternatives(const Lane& lane, Options options, std::int64_t vocabulary, std::int64_t most_rows)
    : lane_(lane),
      options_(std::move(options)),
      width_(std::min(vocabulary, Sampling::most_top_logprobs)),
      tokens_(lane.allocate(DType::i32, {most_rows, width_})),
      logprobs_(lane.allocate(DType::f32, {most_rows, width_})),
      requests_(most_requests) {
  for (Tensor& staging : host_tokens_) staging = lane.allocate_staging(DType::i32, tokens_.shape());
  for (Tensor& staging : host_logprobs_) staging = lane.allocate_staging(DType::f32, logprobs_.shape());
}

Event Alternatives::submit(const Tensor& logits, int turn) {
  const std::int64_t rows = logits.shape()[0];
  const Tensor tokens = tokens_.strided({rows, width_}, {width_, 1});
  const Tensor logprobs = logprobs_.strided({rows, width_}, {width_, 1});
  if (!program_) program_ = compile(ranking_model(logits.dtype(), logits.shape()[1], width_), options_);
  const Request* request = requests_.find(rows);
  if (request == nullptr) {
    const std::map<std::string, Tensor> out = {{"tokens", tokens}, {"logprobs", logprobs}};
    request = &requests_.emplace(rows, program_->prepare({{"logits", logits}}, out));
  }
  Event event = request->submit(lane_.stream());
  lane_.copy(tokens, host_tokens_[turn]);
  lane_.copy(logprobs, host_logprobs_[turn]);
  return event;
}

std::vector<std::pair<Token, float>> Alternatives::read(int turn, std::int64_t row,
                                                        std::int64_t count) const {
  std::vector<std::pair<Token, float>> ranked;
  for (std::int64_t at = row * width_; at < row * width_ + std::min(count, width_); ++at)
    ranked.emplace_back(host_tokens_[turn].data_as<Token>()[at], host_logprobs_[turn].data_as<float>()[at]);
  return ranked;
}

}  // namespace ingot::llm
