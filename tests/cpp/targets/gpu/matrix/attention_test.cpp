#include <cmath>
#include <cstdlib>
#include <limits>

#include "support/masked_attention.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

struct Sizes {
  Dim batch = 1;
  std::int64_t heads = 2;
  std::int64_t key_heads = 2;
  Dim queries;
  Dim keys;
  std::int64_t depth = 64;
  std::int64_t value_depth = 64;
  std::int64_t margin = 0;
};

/// The heads of a token lie together, as a projection leaves them. Logits have a deviation of 3.
void attend(Case& c, DType type, const Sizes& s, op::Attention attention = {}, Value mask = {}) {
  const auto heads = [&](std::int64_t count, const Dim& rows, std::int64_t depth, double spread) {
    return c.laid_out(type, {s.batch, count, rows, depth}, {0, 2, 1, 3}, s.margin, spread);
  };
  std::vector<Value> operands = {heads(s.heads, s.queries, s.depth, 3),
                                 heads(s.key_heads, s.keys, s.depth, 1),
                                 heads(s.key_heads, s.keys, s.value_depth, 1)};
  if (mask) operands.push_back(c.b.broadcast(mask, {s.batch, s.heads, s.queries, s.keys}));
  attention.scale /= std::sqrt(static_cast<double>(s.depth));
  c.finish(c.b.emit(attention, operands));
}

void random_attention(Case& c) {
  const DType type =
      c.pick({DType::f16, DType::f16, DType::f16, DType::bf16, DType::f32, DType::f32, DType::f64});
  if (type == DType::f32 && c.one_in(2)) c.precision = Precision::tf32;
  Sizes s{.batch = c.between(1, 2),
          .key_heads = c.between(1, 2),
          .queries = c.between(1, 140),
          .keys = c.between(1, 300)};
  s.heads = s.key_heads * c.pick({1, 1, 3});
  s.depth = c.pick({64, 64, 128, 32, 40, 80, 7, 20, 256, 300});
  s.value_depth = c.one_in(3) ? c.pick({16, 24, 5, 272}) : s.depth;
  s.margin = c.pick({0, 0, 8, 8, 2, 1});
  op::Attention attention{.scale = c.one_in(8) ? -1.0 : 1.0, .zero_masked_rows = c.one_in(2)};
  if (c.one_in(3)) attention.causal_offset = c.one_in(2) ? s.keys - s.queries : Dim(c.between(-3, 3));
  Value mask;
  if (c.one_in(2)) {
    Shape shape = {s.batch, s.heads, s.queries, s.keys};
    for (Dim& size : shape) size = c.one_in(3) ? 1 : size;
    mask = c.awkward_matrix(c.pick({type, DType::f32, DType::boolean}), shape);
  }
  attend(c, type, s, attention, mask);
}

/// Row 1 has `hidden` for every key, and row 2 for all but the last few, so that its first tiles are all
/// hidden.
Recipe with_hidden_rows(DType type, double hidden, bool zero_masked_rows) {
  return [=](Case& c) {
    constexpr std::int64_t keys = 200;
    std::vector<double> values(3 * keys, 0);
    std::fill(values.begin() + keys, values.end() - 5, hidden);
    const Value mask = c.input(Tensor::from_doubles(DType::f32, {3, keys}, values), {3, keys});
    attend(c, type, {.queries = 3, .keys = keys, .depth = 32, .value_depth = 32},
           {.zero_masked_rows = zero_masked_rows}, mask);
  };
}

TEST(Attention, RandomSizesMasksAndTypes) { check_random_cases(6, 56, random_attention); }

TEST(Attention, EveryHalfTile) {
  check_candidates("attention", [](Case& c) { attend(c, DType::f16, {.queries = 270, .keys = 300}); });
}

TEST(Attention, Fp8OperandsAreWidened) {
  check_candidates("64x32", [](Case& c) {
    attend(c, DType::f8e4m3fn, {.queries = 20, .keys = 70, .depth = 32, .value_depth = 16});
  });
}

TEST(Attention, FullyMaskedRowsGiveNanOrZero) {
  check_best(with_hidden_rows(DType::f16, -infinity, false));
  check_best(with_hidden_rows(DType::f16, -infinity, true));
}

TEST(Attention, TheLowestFloatMasksAsInTheUnfusedGraph) {
  check_best(with_hidden_rows(DType::f16, std::numeric_limits<float>::lowest(), true));
}

/// One head has a NaN key, and the other an infinite one. The mask hides each from about half of the queries.
Recipe with_non_finite_keys(DType mask_type, const op::Attention& attention) {
  return [=](Case& c) {
    const Shape scores = {1, 2, 20, 70};
    Value mask = c.input(DType::boolean, scores);
    if (mask_type != DType::boolean)
      mask = c.b.select(mask, c.input(mask_type, scores), c.b.scalar(mask_type, -1e4));
    const std::size_t keys = c.inputs.size() + 1;
    attend(c, DType::f16, {.queries = 20, .keys = 70, .depth = 32, .value_depth = 32}, attention, mask);
    std::vector<double> values = c.inputs[keys].to_doubles();
    values[3 * 64] = NAN;
    values[66 * 64 + 32] = infinity;
    c.inputs[keys] = Tensor::from_doubles(DType::f16, c.inputs[keys].shape(), values);
  };
}

TEST(Attention, NonFiniteKeysAreReplacedAndCleared) {
  check_best(with_non_finite_keys(DType::boolean, {.replacing_limit = -infinity}));
  check_best(with_non_finite_keys(DType::f32, {.zero_nan_rows = true, .replacing_limit = -5e3}));
  check_best(with_non_finite_keys(DType::boolean, {}));
}

Recipe masked(Masking masking, LastKey last_key, DType type = DType::f16) {
  // Cases run side by side, and compiling records guards in a graph's symbols. So each has its own.
  return [=](Case& c) {
    const MaskedAttention made(masking, last_key, 16, type);
    c.graph = made.graph;
    c.inputs = made.inputs;
    c.expected = made.expected;
  };
}

class SplitMasks : public ::testing::TestWithParam<Masking> {};

TEST_P(SplitMasks, GiveWhatTheWholeMaskDoes) {
  // Between them, these four take every path.
  const bool is_quick = GetParam() == Masking::chosen_bias || GetParam() == Masking::small_grid ||
                        GetParam() == Masking::repeating_windows || GetParam() == Masking::score_function;
  if (!is_quick && !has_real_gpu() && std::getenv("INGOT_TEST_SLOW") == nullptr) GTEST_SKIP() << "slow";
  check_random_cases(1, 8, masked(GetParam(), LastKey::ordinary));
}

INSTANTIATE_TEST_SUITE_P(Each, SplitMasks, ::testing::ValuesIn(all_maskings()),
                         ::testing::PrintToStringParamName());

TEST(Attention, AHiddenKeyThatCountsIsNotSkipped) {
  check_random_cases(1, 4, masked(Masking::added_triangle, LastKey::nan));
  check_random_cases(0, 4, masked(Masking::window, LastKey::nan, DType::f32));
  check_random_cases(0, 4, masked(Masking::float_padding, LastKey::outweighs_fill));
}

TEST(Attention, ScoresThatKeepRisingDoNotOverflow) {
  // Each tile's largest score is a little, or far, above the one before.
  check_best([](Case& c) {
    constexpr std::int64_t keys = 250;
    std::vector<double> ramps;
    for (const double slope : {0.03, 0.1, 2.0}) {
      for (std::int64_t key = 0; key < keys; ++key) ramps.push_back(slope * static_cast<double>(key));
    }
    const Value mask = c.input(Tensor::from_doubles(DType::f32, {3, keys}, ramps), {3, keys});
    attend(c, DType::f16, {.queries = 3, .keys = keys, .depth = 32, .value_depth = 32}, {}, mask);
  });
}

TEST(Attention, DecodingSplitsAGrowingKvCache) {
  for (const std::int64_t length : {3, 1500}) {
    check_candidates("split-KV", [=](Case& c) {
      const Dim keys = c.size(8, length);
      attend(c, DType::f16, {.heads = 4, .key_heads = 1, .queries = 1, .keys = keys},
             {.causal_offset = keys - 1});
    });
  }
}

TEST(Attention, SplitsThatSeeNoKeyAreHarmless) {
  check_candidates("split-KV", [](Case& c) {
    attend(c, DType::f32,
           {.heads = 1, .key_heads = 1, .queries = 5, .keys = 600, .depth = 16, .value_depth = 16},
           {.causal_offset = -2, .zero_masked_rows = true});
  });
}

TEST(Attention, SplitKvGivesTheSameBitsOnEveryRun) {
  check_split_repeats([](Case& c) {
    attend(c, DType::f32,
           {.heads = 1, .key_heads = 1, .queries = 5, .keys = 600, .depth = 16, .value_depth = 16});
  });
}

TEST(Attention, OneKernelServesOtherSizes) {
  check_random_cases(1, 6, [](Case& c) {
    const Dim batch = c.size(2, c.between(1, 3));
    const Dim length = c.size(20, c.between(1, 200));
    attend(c, DType::f16, {.batch = batch, .queries = length, .keys = length}, {},
           c.input(DType::f16, {batch, 1, 1, length}));
  });
}

TEST(Attention, WideIndices) {
  gpu::force_wide_indices = true;
  check_random_cases(1, 6, random_attention);
  gpu::force_wide_indices = false;
}

}  // namespace
}  // namespace ingot::testing
