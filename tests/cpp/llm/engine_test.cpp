// What the engine does when a step fails, with a decoder that counts upwards and faults on its last token.
#include "llm/generation/engine.h"

#include <gtest/gtest.h>

#include "ingot/error.h"
#include "ingot/model_builder.h"
#include "support/targets.h"

namespace ingot::llm {
namespace {

constexpr std::int64_t vocabulary = 8;

Decoder counting_decoder(const std::string& target) {
  ModelBuilder b;
  for (const char* name : {"tokens", "positions", "sequences"}) b.input(name, DType::i32, {"tokens"});
  b.input("block_table", DType::i32, {"sequences", "most_pages"});
  const Tensor next = Tensor::zeros(DType::f32, {vocabulary - 1, vocabulary});
  for (int token = 0; token + 1 < vocabulary; ++token)
    next.data_as<float>()[token * vocabulary + token + 1] = 1;
  const std::string last = b.node("Gather", {"tokens", b.input("logit_rows", DType::i32, {"rows"})});
  b.output("logits", b.node("Gather", {b.constant(next), last}, {}, "count"));
  b.output("new_keys", b.input("keys", DType::f32, {"pages", 16}));
  return {.model = b.build(),
          .options = {.target = target, .state = {{"keys", "new_keys"}}, .tune = Tune::none},
          .vocabulary = vocabulary};
}

class FailingSteps : public ::testing::TestWithParam<std::string> {
 protected:
  std::shared_ptr<Sequence> sequence(Token first, std::int64_t count) const {
    return std::make_shared<Sequence>(Sequence{.sampling = std::make_shared<Sampling>(),
                                               .last_length = 1 + count,
                                               .mailbox = std::make_shared<Mailbox>(1),
                                               .tokens = {first},
                                               .prompt_length = 1});
  }

  Tokens tokens_of(const Sequence& sequence) {
    Tokens tokens;
    for (auto news = engine.read(*sequence.mailbox); !news.empty(); news = engine.read(*sequence.mailbox))
      tokens.insert(tokens.end(), news[0].tokens.begin(), news[0].tokens.end());
    return tokens;
  }

  Decoder decoder = counting_decoder(GetParam());
  /// With one row, the sequences take turns.
  Engine engine{decoder, {.pages = 2, .page_size = 16, .rows = 1, .tokens = 4}, open_device(GetParam())};
};

TEST_P(FailingSteps, EndTheirOwnSequencesAndNoOthers) {
  const std::vector all = {sequence(0, 3), sequence(5, 9), sequence(2, 4), sequence(7, 9), sequence(1, 2)};
  engine.add(all);
  EXPECT_EQ(tokens_of(*all[0]), (Tokens{1, 2, 3}));
  EXPECT_THROW(tokens_of(*all[1]), InputError);
  EXPECT_EQ(tokens_of(*all[2]), (Tokens{3, 4, 5, 6}));
  EXPECT_THROW(tokens_of(*all[3]), InputError);
  EXPECT_EQ(tokens_of(*all[4]), (Tokens{2, 3}));
  EXPECT_EQ(engine.stats().at("free_pages"), 2);
}

INSTANTIATE_TEST_SUITE_P(Targets, FailingSteps,
                         ::testing::Values("cpu", testing::available_gpu_targets().front()));

}  // namespace
}  // namespace ingot::llm
