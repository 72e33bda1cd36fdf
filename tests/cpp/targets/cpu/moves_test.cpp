// Loops copy and convert with the fastest routines alone, so these call each instruction set's directly.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "ingot/tensor.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::testing {
namespace {

using enum DType;
using Words = std::vector<std::uint32_t>;

/// As floats these are signalling NaNs, which arithmetic would change.
Words distinct_words(std::int64_t count) {
  Words words(count);
  std::iota(words.begin(), words.end(), 0x7f800001U);
  return words;
}

TEST(CpuMoves, TransposesEverySmallShape) {
  for (const cpu::Routines* routines : cpu::usable_routines()) {
    for (const int gap : {0, 3}) {
      for (int rows = 1; rows <= 35; ++rows) {
        for (int columns = 1; columns <= 35; ++columns) {
          const std::int64_t in_stride = rows + gap;
          const std::int64_t out_stride = columns + gap;
          Words in = distinct_words(columns * in_stride);
          Words actual(rows * out_stride);
          Words expected = actual;
          for (int i = 0; i < rows * columns; ++i)
            expected[i / columns * out_stride + i % columns] = in[i % columns * in_stride + i / columns];
          routines->transpose_words({{{in.data(), in_stride}}, {actual.data(), out_stride}, rows, columns});
          ASSERT_EQ(actual, expected) << routines->name << ": " << rows << " by " << columns;
        }
      }
    }
  }
}

TEST(CpuMoves, GathersNearAndFarIndices) {
  constexpr std::int64_t rows = 3;
  constexpr std::int64_t width = 90;
  Words in = distinct_words(rows * width);
  std::mt19937 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    // A walk with steps of at most one forwards, backwards or either way, and sometimes a leap.
    // Every fifth goes straight ahead between its leaps.
    std::uniform_int_distribution step(trial % 5 == 0   ? 1
                                       : trial % 3 == 0 ? 0
                                                        : -1,
                                       trial % 5 != 0 && trial % 3 == 1 ? 0 : 1);
    std::vector<std::int64_t> indices(1 + trial % 70);
    std::int64_t index = trial % width;
    for (std::int64_t& each : indices)
      each = index = (index + width + (random() % 40 == 0 ? 17 : step(random))) % width;
    const std::int64_t columns = std::ssize(indices);
    Words expected(rows * columns);
    for (std::int64_t i = 0; i < rows * columns; ++i)
      expected[i] = in[i / columns * width + indices[i % columns]];
    for (const cpu::Routines* routines : cpu::usable_routines()) {
      Words actual(expected.size());
      routines->gather_words(
          {{{in.data(), width}, {indices.data()}}, {actual.data(), columns}, rows, columns});
      ASSERT_EQ(actual, expected) << routines->name << ", trial " << trial;
    }
  }
}

void expect_conversions_agree(const Tensor& source, DType to) {
  const Tensor expected = source.cast(to);
  const std::vector<double> values = expected.to_doubles();
  const std::int64_t count = std::ssize(values);
  for (const cpu::Routines* routines : cpu::usable_routines()) {
    const cpu::Conversion convert = routines->conversion(source.dtype(), to);
    if (convert == nullptr) continue;
    const Tensor actual = Tensor::empty(to, source.shape());
    for (std::int64_t first = 0, run = 1; first < count; first += run, run = run % 50 + 1) {
      convert(static_cast<const char*>(source.data()) + first * size_of(source.dtype()),
              static_cast<char*>(actual.data()) + first * size_of(to), std::min(run, count - first));
    }
    const std::vector<double> results = actual.to_doubles();
    for (std::int64_t i = 0; i < count; ++i) {
      ASSERT_TRUE(std::isnan(values[i])
                      ? std::isnan(results[i])
                      : std::bit_cast<std::uint64_t>(results[i]) == std::bit_cast<std::uint64_t>(values[i]))
          << routines->name << " gives " << results[i] << " for " << values[i];
    }
  }
}

TEST(CpuMoves, ConvertsEverySixteenBitFloatAndEveryTie) {
  if (cpu::fastest_routines().conversion(f32, f16) == nullptr)
    GTEST_SKIP() << "this processor converts with the general code";
  constexpr std::int64_t codes = 1 << 16;
  for (const DType narrow : {f16, bf16}) {
    const Tensor all = Tensor::empty(narrow, {codes});
    std::iota(all.data_as<std::uint16_t>(), all.data_as<std::uint16_t>() + codes, 0);
    expect_conversions_agree(all, f32);

    // Each value, the point half way to the next, and the float32 numbers on either side of both.
    const std::vector<double> values = all.to_doubles();
    const Tensor near = Tensor::empty(f32, {codes - 1, 6});
    auto* out = near.data_as<std::uint32_t>();
    for (std::int64_t i = 0; i + 1 < codes; ++i) {
      const double step = std::isinf(values[i + 1]) ? values[i] - values[i - 1] : values[i + 1] - values[i];
      for (const double point : {values[i], values[i] + step / 2}) {
        for (const int nudge : {-1, 0, 1})
          *out++ = std::bit_cast<std::uint32_t>(static_cast<float>(point)) + nudge;
      }
    }
    expect_conversions_agree(near, narrow);
  }
}

}  // namespace
}  // namespace ingot::testing
