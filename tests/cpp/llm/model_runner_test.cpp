// Prepared steps, with a random Llama whose logits depend on all that its cache holds.
#include "llm/generation/model_runner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/process.h"
#include "ingot/files.h"
#include "ingot/llm.h"
#include "llm/architecture/decoder.h"
#include "llm/generation/scheduler.h"
#include "llm/generation/sequence.h"
#include "model/safetensors/safetensors.h"
#include "runtime/program_impl.h"
#include "support/targets.h"
#include "support/tensors.h"

namespace ingot::llm {
namespace {

constexpr std::int64_t width = 16;

class PreparedSteps : public ::testing::TestWithParam<std::string> {
 protected:
  PreparedSteps() {
    write_file(folder.path / "config.json",
               R"({"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16,
                   "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true})");
    std::vector<PendingTensor> tensors;
    const auto add = [&](const std::string& name, const Extents& shape) {
      const Tensor values = testing::random_tensor(DType::f32, shape, tensors.size(), 0.5);
      tensors.push_back({"model." + name + ".weight", DType::f32, shape, [=] { return values; }});
    };
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"})
      add(std::string("layers.0.") + name + "_proj", {width, width});
    for (const char* name : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
      add(name, {width});
    add("embed_tokens", {width, width});
    write_streamed(folder.path / "model.safetensors", safetensors_of(tensors));
  }

  Decoder decoder() const {
    Decoder built = build_decoder(folder.path, {.on_gpu = GetParam() != "cpu"});
    built.options.target = GetParam();
    built.options.tune = Tune::none;
    return built;
  }

  struct Written {
    std::vector<std::pair<Token, float>> tokens;
    std::size_t most_prepared = 0;
  };

  /// Prompts arrive between steps of decoding, so sizes come back. As in the engine, a GPU runs a step ahead.
  Written generate(const Capacity& capacity) const {
    Decoder built = decoder();
    ModelRunner runner(built, capacity, open_device(GetParam()));
    Scheduler scheduler(capacity);
    Written written;
    const auto read = [&](const Step& step) {
      const ModelRunner::Results results = runner.read();
      for (std::size_t row = 0; row < step.size(); ++row) {
        scheduler.append(*step[row].sequence, results.tokens[row]);
        written.tokens.emplace_back(results.tokens[row], results.logprobs[row]);
      }
    };
    Step unread;
    for (int turn = 0; turn < 12; ++turn) {
      if (turn % 2 == 0) {
        Tokens prompt(turn % 4 == 0 ? 3 : 7);
        std::iota(prompt.begin(), prompt.end(), turn / 2);
        scheduler.add(std::make_shared<Sequence>(Sequence{.sampling = std::make_shared<Sampling>(),
                                                          .last_length = std::ssize(prompt) + 4,
                                                          .tokens = prompt,
                                                          .prompt_length = std::ssize(prompt)}));
      }
      Step step = scheduler.plan();
      runner.submit(step);
      written.most_prepared = std::max(written.most_prepared, runner.prepared_steps());
      if (!unread.empty()) read(unread);
      unread = std::move(step);
      if (!runner.is_remote()) read(std::exchange(unread, {}));
    }
    return written;
  }

  const TemporaryFolder folder;
  const Capacity roomy = {.pages = 4, .page_size = 16, .rows = 4, .tokens = 32};
};

TEST_P(PreparedSteps, GiveTheSameAfterTheyHaveBeenDropped) {
  Capacity tight = roomy;
  tight.prepared_bytes = 1;
  const Written kept = generate(roomy);
  const Written dropped = generate(tight);
  EXPECT_GT(kept.most_prepared, 3);
  EXPECT_EQ(dropped.most_prepared, 2);
  EXPECT_GT(kept.tokens.size(), 16);
  EXPECT_EQ(dropped.tokens, kept.tokens);
}

TEST_P(PreparedSteps, HaveUndoLogsOfTheSizeThatIsSetAside) {
  if (GetParam() == "cpu") GTEST_SKIP();
  Decoder built = decoder();
  const Program program = compile_decoder(built, roomy);
  const Lane lane(open_device(GetParam()));
  const Tensor log = lane.allocate(DType::u8, {roomy.tokens * built.undo_bytes_per_token});
  const State pages = program.new_state();
  Program::Impl::state_of(program, pages)->share_undo_log(log);
  std::vector<StagedRequest> steps;
  for (const std::int64_t tokens : {std::int64_t{4}, roomy.tokens}) {
    std::vector<StagedRequest::Field> fields = {{"logit_rows", DType::i32, {2}},
                                                {"previous", DType::i32, {roomy.rows}},
                                                {"block_table", DType::i32, {3, 16}}};
    for (const char* name : {"fed", "positions", "sequences"}) fields.push_back({name, DType::i32, {tokens}});
    StagedRequest& step = steps.emplace_back(StagedRequest(lane, program, fields, {}, {}, pages));
    for (const StagedRequest::Field& field : fields) step.stage(field.name, 0);
    const auto holders = log.owner().use_count();
    step.submit().wait();
    EXPECT_GT(log.owner().use_count(), holders) << tokens;
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, PreparedSteps,
                         ::testing::Values("cpu", testing::available_gpu_targets().front()));

}  // namespace
}  // namespace ingot::llm
