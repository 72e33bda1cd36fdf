// The scheduler over a stand-in for the model, whose pages hold a hash of each token's whole prefix. So a
// page that is shared wrongly, or reused too early, changes what is sampled.
#include "llm/generation/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

#include "base/hash.h"

namespace ingot::llm {
namespace {

constexpr std::int64_t page_size = 4;
constexpr Token end_token = 0;

Token token_after(std::uint64_t hash) { return static_cast<Token>(hash % 23); }

class Simulation {
 public:
  explicit Simulation(const Capacity& capacity)
      : scheduler(capacity), capacity_(capacity), slots_((capacity.pages + 1) * page_size) {}

  std::shared_ptr<Sequence> add(const Tokens& prompt, std::int64_t count, int adapter = 0) {
    const auto sequence = std::make_shared<Sequence>(
        Sequence{.sampling = std::make_shared<Sampling>(Sampling{.stop_tokens = {end_token}}),
                 .adapter = adapter,
                 .last_length = std::ssize(prompt) + count,
                 .tokens = prompt,
                 .prompt_length = std::ssize(prompt)});
    scheduler.add(sequence);
    return sequences.emplace_back(sequence);
  }

  /// Submits a step, and then reads the one before. False if there was neither.
  bool advance() {
    const auto oldest = std::ranges::find_if(sequences, [](const auto& each) { return !each->is_finished; });
    const bool oldest_can_run = oldest != sequences.end() && (*oldest)->can_run();
    Step step = scheduler.plan();
    EXPECT_TRUE(!oldest_can_run || std::ranges::count(step, *oldest, &Chunk::sequence) == 1);
    Tokens sampled;
    std::int64_t tokens = 0;
    for (const Chunk& chunk : step) {
      sampled.push_back(run(chunk));
      tokens += chunk.end - chunk.begin;
    }
    EXPECT_LE(tokens, capacity_.tokens);
    EXPECT_LE(std::ssize(step), capacity_.rows);
    for (std::size_t row = 0; row < before_.size(); ++row) {
      Sequence& sequence = *before_[row].sequence;
      if (before_[row].samples && !sequence.is_finished) scheduler.append(sequence, previous_[row]);
    }
    previous_ = sampled;
    return !std::exchange(before_, step).empty() || !step.empty();
  }

  void fail() {
    before_.clear();
    std::ranges::fill(slots_, 0);
    scheduler.start_again();
  }

  Scheduler scheduler;
  std::vector<std::shared_ptr<Sequence>> sequences;

 private:
  Token run(const Chunk& chunk) {
    const Sequence& sequence = *chunk.sequence;
    const auto slot = [&](std::int64_t position) -> std::uint64_t& {
      return slots_.at(sequence.pages.at(position / page_size) * page_size + position % page_size);
    };
    std::uint64_t hash = sequence.adapter + 1;
    for (std::int64_t position = 0; position < chunk.end; ++position) {
      const bool is_fed = chunk.fed_by && position == chunk.begin;
      hash = hash_combine(hash, is_fed ? previous_.at(*chunk.fed_by) : sequence.tokens.at(position));
      if (position >= chunk.begin) slot(position) = hash;
      EXPECT_EQ(slot(position), hash);
    }
    return token_after(hash);
  }

  Capacity capacity_;
  std::vector<std::uint64_t> slots_;
  Step before_;
  Tokens previous_;
};

void expect_right(const Sequence& sequence, bool is_whole) {
  std::uint64_t hash = sequence.adapter + 1;
  for (std::int64_t position = 0; position < std::ssize(sequence.tokens); ++position) {
    ASSERT_TRUE(position < sequence.prompt_length || sequence.tokens[position] == token_after(hash));
    hash = hash_combine(hash, sequence.tokens[position]);
  }
  EXPECT_TRUE(!is_whole || std::ssize(sequence.tokens) == sequence.last_length ||
              sequence.tokens.back() == end_token);
}

TEST(Scheduler, TheOldestAlwaysRunsAndEveryPageReturns) {
  for (const std::int64_t pages : {16, 40, 100}) {
    std::mt19937 random(pages);
    Simulation simulation({.pages = pages, .page_size = page_size, .rows = 16, .tokens = 24});
    std::set<const Sequence*> cancelled;
    while (simulation.sequences.size() < 1000) {
      // Of few different tokens, so that prefixes recur.
      Tokens prompt(1 + random() % 30);
      for (Token& token : prompt) token = random() % 8 == 0 ? 2 : 1;
      simulation.add(prompt, 1 + random() % 34, static_cast<int>(random() % 2));
      for (auto steps = random() % 6; steps > 0; --steps) simulation.advance();
      if (random() % 100 == 0) simulation.fail();
      if (random() % 5 != 0) continue;
      const auto& all = simulation.sequences;
      Sequence& victim = *all[all.size() - 1 - random() % std::min<std::size_t>(all.size(), 20)];
      cancelled.insert(&victim);
      simulation.scheduler.finish(victim);
    }
    while (simulation.advance()) continue;
    for (const auto& sequence : simulation.sequences) {
      EXPECT_TRUE(sequence->is_finished);
      expect_right(*sequence, !cancelled.contains(sequence.get()));
    }
    auto stats = simulation.scheduler.stats();
    EXPECT_EQ(stats["free_pages"], pages);
    EXPECT_GT(stats["preemptions"], 0);
    EXPECT_GT(stats["shared_tokens"], 0);
  }
}

TEST(Scheduler, ALongPromptHoldsUpNoRunningSequence) {
  Simulation simulation({.pages = 100, .page_size = page_size, .rows = 4, .tokens = 8});
  const auto running = simulation.add({1}, 50);
  simulation.advance();
  const auto reading = simulation.add(Tokens(70, 3), 1);
  const Step step = simulation.scheduler.plan();
  ASSERT_EQ(step.size(), 2);
  EXPECT_EQ(step[0].sequence, running);
  EXPECT_EQ(step[0].fed_by, 0);
  EXPECT_EQ(step[1].end, 7);
  EXPECT_FALSE(step[1].samples);
}

TEST(Scheduler, StepsGrowOnlyUnderLoad) {
  for (const auto& [sequences, expected] : {std::pair(2, 128), std::pair(3, 256), std::pair(30, 512)}) {
    Simulation simulation(
        {.pages = 1000, .page_size = page_size, .rows = 8, .tokens = 512, .quiet_tokens = 128});
    for (int i = 0; i < sequences; ++i) simulation.add(Tokens(200, i + 1), 1);
    std::int64_t tokens = 0;
    for (const Chunk& chunk : simulation.scheduler.plan()) tokens += chunk.end - chunk.begin;
    EXPECT_EQ(tokens, expected);
  }
}

TEST(PageAllocator, APublishedPageGoesLastAndTheLongestIdleFirst) {
  PageAllocator pages(3);
  const Page first = pages.allocate();
  const Page second = pages.allocate();
  const Page blank = pages.allocate();
  const PrefixId prefix = pages.publish(first, empty_prefix(0), Tokens{1});
  pages.publish(second, prefix, Tokens{2});
  for (const Page page : {second, first, blank}) pages.release(page);
  EXPECT_EQ(pages.allocate(), blank);
  EXPECT_EQ(pages.allocate(), second);
  EXPECT_FALSE(pages.share(prefix, Tokens{2}));
  EXPECT_FALSE(pages.share(empty_prefix(1), Tokens{1}));
  EXPECT_EQ(pages.share(empty_prefix(0), Tokens{1}), std::pair(first, prefix));
  EXPECT_EQ(pages.available(), 0);
}

}  // namespace
}  // namespace ingot::llm
