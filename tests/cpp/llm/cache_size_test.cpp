#include "llm/generation/cache_size.h"

#include <gtest/gtest.h>

#include <cstdint>

#include "ingot/llm.h"
#include "llm/architecture/decoder.h"
#include "llm/generation/scheduler.h"

namespace ingot::llm {
namespace {

constexpr std::int64_t gibibyte = std::int64_t{1} << 30;
constexpr std::int64_t card = 79 * gibibyte;
constexpr std::int64_t weights = 15 * gibibyte;
constexpr std::int64_t page_size = 16;

Capacity capacity_for(std::int64_t bytes_per_token, const LLMOptions& options = {},
                      std::int64_t free_bytes = card) {
  Decoder decoder;
  decoder.weight_bytes = weights;
  decoder.bytes_per_page = page_size * bytes_per_token;
  decoder.undo_bytes_per_token = bytes_per_token;
  decoder.max_context = 4096;
  return choose_capacity(decoder, page_size, options, /*on_gpu=*/true, free_bytes);
}

TEST(CacheSize, PagesAndTheUndoLogLeaveRoomOnTheCard) {
  for (const std::int64_t bytes_per_token : {32 << 10, 128 << 10, 512 << 10, 2560 << 10}) {
    const Capacity capacity = capacity_for(bytes_per_token);
    const std::int64_t tokens = capacity.pages * page_size + capacity.tokens;
    EXPECT_LT(weights + tokens * bytes_per_token, card - 8 * gibibyte) << bytes_per_token;
  }
}

TEST(CacheSize, ANearlyFullCardTakesSmallerSteps) {
  constexpr std::int64_t bytes_per_token = 1 << 20;
  LLMOptions whole;
  whole.max_context = 4096;
  const Capacity capacity = capacity_for(bytes_per_token, whole, weights + 4 * gibibyte + (600 << 20));
  EXPECT_EQ(capacity.pages * page_size, 4096);
  EXPECT_EQ(capacity.tokens, 256);
  EXPECT_EQ(capacity.quiet_tokens, 256);
  EXPECT_EQ(capacity.rows, 128);
}

TEST(CacheSize, LargeStepsNeedRoomForTheirKeysAndValues) {
  EXPECT_EQ(capacity_for(128 << 10).tokens, 8192);
  EXPECT_EQ(capacity_for(512 << 10).tokens, 8192);
  EXPECT_EQ(capacity_for(864 << 10).tokens, 2048);
  EXPECT_EQ(capacity_for(2560 << 10).tokens, 2048);
  LLMOptions limited;
  limited.memory_limit = gibibyte;
  EXPECT_EQ(capacity_for(128 << 10, limited).tokens, 2048);
}

}  // namespace
}  // namespace ingot::llm
