// The C and C++ APIs for generation, on a model whose logits rise with the token whatever it reads.
#include <gtest/gtest.h>

#include <cmath>

#include "base/process.h"
#include "ingot/error.h"
#include "ingot/files.h"
#include "ingot/ingot_c.h"
#include "ingot/llm.h"
#include "model/safetensors/safetensors.h"

namespace ingot {
namespace {

constexpr std::int64_t width = 16;

class LlmApi : public testing::Test {
 protected:
  LlmApi() {
    write_file(folder.path / "config.json",
               R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16,
                   "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 12})");
    std::vector<PendingTensor> tensors;
    const auto add = [&](const std::string& name, const Extents& shape, double first, double step = 0) {
      std::vector<double> values;
      for (std::int64_t row = 0; row < width; ++row)
        values.insert(values.end(), shape.size() == 1 ? 1 : width, first + step * static_cast<double>(row));
      tensors.push_back({name + ".weight", DType::f32, shape,
                         [=] { return Tensor::from_doubles(DType::f32, shape, values); }});
    };
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"})
      add(std::string("model.layers.0.") + name + "_proj", {width, width}, 0);
    for (const char* name : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
      add(std::string("model.") + name, {width}, 1);
    add("model.embed_tokens", {width, width}, 1);
    add("lm_head", {width, width}, 0, 1.0 / width);
    write_streamed(folder.path / "model.safetensors", safetensors_of(tensors));

    const ingot_option options[] = {{"target", "cpu"}, {"max_context", "40"}, {"precision", "fp32"}};
    EXPECT_EQ(text_of(ingot_llm_open(folder.path.c_str(), options, std::size(options), &llm)), "");
  }
  ~LlmApi() override {
    ingot_llm_free(llm);
    ingot_generation_free(generation);
  }

  static std::string text_of(ingot_error* error) {
    return ingot_error_text(
        std::unique_ptr<ingot_error, void (*)(ingot_error*)>(error, ingot_error_free).get());
  }

  std::string start(const Tokens& prompt, const std::vector<ingot_option>& sampling) {
    ingot_generation_free(generation);
    return text_of(
        ingot_llm_start(llm, prompt.data(), prompt.size(), sampling.data(), sampling.size(), &generation));
  }

  Tokens read_to_the_end(ingot_finish_reason reason) {
    Tokens tokens;
    ingot_piece piece = {};
    while (piece.finish_reason == INGOT_UNFINISHED &&
           text_of(ingot_generation_read(generation, &piece)).empty())
      tokens.insert(tokens.end(), piece.tokens, piece.tokens + piece.count);
    EXPECT_EQ(piece.finish_reason, reason);
    return tokens;
  }

  const TemporaryFolder folder;
  ingot_llm* llm = nullptr;
  ingot_generation* generation = nullptr;
};

TEST_F(LlmApi, SettingsGoByName) {
  EXPECT_EQ(ingot_llm_vocabulary(llm), width);
  EXPECT_EQ(ingot_llm_max_context(llm), 40);
  ASSERT_EQ(start({1, 2}, {{"max_tokens", "3"}, {"presence_penalty", "-0.5"}}), "");
  EXPECT_EQ(read_to_the_end(INGOT_FINISHED_BY_LENGTH), (Tokens{15, 15, 15}));
  EXPECT_EQ(read_to_the_end(INGOT_FINISHED_BY_LENGTH), Tokens{});
  ASSERT_EQ(start({1}, {{"presence_penalty", "99"}}), "");
  EXPECT_EQ(read_to_the_end(INGOT_FINISHED_BY_STOP), (Tokens{15, 14, 13, 12}));
  ASSERT_EQ(start({1}, {{"presence_penalty", "99"}, {"ignore_eos", "true"}, {"stop_tokens", "3,11"}}), "");
  EXPECT_EQ(read_to_the_end(INGOT_FINISHED_BY_STOP), (Tokens{15, 14, 13, 12, 11}));
}

TEST_F(LlmApi, CAndCppDrawTheSameTokens) {
  const std::vector<Completion> results =
      LLM(folder.path, {.target = "cpu"})
          .generate({{1}, {2, 3}},
                    {.max_tokens = 20, .temperature = 5, .top_p = 0.9, .seed = 7, .ignore_eos = true});
  ASSERT_EQ(start({1}, {{"max_tokens", "20"},
                        {"temperature", "5"},
                        {"top_p", "0.9"},
                        {"seed", "7"},
                        {"ignore_eos", "true"}}),
            "");
  ingot_llm_free(std::exchange(llm, nullptr));
  EXPECT_EQ(read_to_the_end(INGOT_FINISHED_BY_LENGTH), results[0].tokens);
  EXPECT_EQ(results[1].tokens, results[0].tokens);
  EXPECT_EQ(results[1].prompt, 1);
  EXPECT_NEAR(results[0].logprobs[0], results[0].tokens[0] - 15 + std::log1p(-std::exp(-1)), 1e-4);
}

TEST_F(LlmApi, AMaskLimitsTheNextToken) {
  ASSERT_EQ(start({1}, {{"is_constrained", "true"}}), "");
  const std::uint32_t mask = 0b101000;
  ingot_piece piece;
  ASSERT_EQ(text_of(ingot_generation_allow(generation, &mask, 1)), "");
  ASSERT_EQ(text_of(ingot_generation_read(generation, &piece)), "");
  EXPECT_EQ(Tokens(piece.tokens, piece.tokens + piece.count), Tokens{5});
}

TEST_F(LlmApi, MistakesAreNamed) {
  EXPECT_EQ(start({1}, {{"heat", "1"}}), "sampling has no setting 'heat'");
  EXPECT_EQ(start({1}, {{"top_p", "2"}}), "top_p is 2, but must be above 0, and at most 1");
  EXPECT_EQ(start({}, {}), "prompt 0 has no tokens");
  ingot_piece piece;
  EXPECT_EQ(text_of(ingot_generation_read(generation, &piece)), "generation is NULL");
  const ingot_option option = {"tune", "none"};
  ingot_llm* other = nullptr;
  EXPECT_TRUE(
      text_of(ingot_llm_open("", &option, 1, &other)).starts_with("a language model has no option 'tune'"));
}

}  // namespace
}  // namespace ingot
