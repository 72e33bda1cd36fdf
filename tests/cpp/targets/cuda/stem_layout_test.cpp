#include "targets/cuda/hopper/stem_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

namespace ingot::testing {
namespace {

/// Follows the kernel's addresses for a patch's first output, and gives the number, from 1, of the filter's
/// element that each element of K should meet, or 0 where the patch holds a zero.
std::vector<double> taps_read(const cuda::StemLayout& layout, DType type, std::int64_t channels,
                              const WindowAxis& down, const WindowAxis& across) {
  const auto per_word = static_cast<std::int64_t>(4 / size_of(type));
  const std::vector<int> sources = layout.sources();
  std::vector<double> taps;
  for (const std::int64_t start : layout.starts()) {
    const std::int64_t plane = start / 16 / cuda::StemLayout::most_cells;
    const std::int64_t cell = start / 16 % cuda::StemLayout::most_cells;
    for (std::int64_t i = 0; i < 4 * per_word; ++i) {
      const int source = sources.at(4 * plane + i / per_word);
      const std::int64_t element = source * per_word + i % per_word;
      const std::int64_t pixel = element / channels;
      const std::int64_t y =
          (cell / layout.grid().width() * down.stride + pixel / across.stride) / down.dilation;
      const std::int64_t x =
          (cell % layout.grid().width() * across.stride + pixel % across.stride) / across.dilation;
      EXPECT_TRUE(source < 0 || (y < down.size && x < across.size))
          << y << ", " << x << " is outside the window";
      taps.push_back(
          source < 0 ? 0 : static_cast<double>((element % channels * down.size + y) * across.size + x + 1));
    }
  }
  return taps;
}

TEST(StemLayout, EachWeightMeetsItsOwnPixelAndNothingElseIsRead) {
  struct Stem {
    DType type;
    std::int64_t channels;
    WindowAxis down;
    WindowAxis across;
  };
  const Stem stems[] = {{DType::f16, 4, {7, 2}, {7, 2}}, {DType::f16, 4, {3, 2}, {3, 2}},
                        {DType::f16, 2, {5, 2}, {4, 2}}, {DType::f16, 4, {3, 1}, {1, 2}},
                        {DType::u8, 4, {7, 2}, {7, 2}},  {DType::f16, 8, {3, 1}, {3, 1}},
                        {DType::u8, 16, {3, 1}, {4, 1}}, {DType::f16, 16, {2, 1, 2}, {3, 1}}};
  for (const auto& [type, channels, down, across] : stems) {
    const auto layout = cuda::StemLayout::of({0, type, {1, channels, 30, 30}}, {down, across}).value();
    std::vector<double> numbers(channels * down.size * across.size);
    std::iota(numbers.begin(), numbers.end(), 1);
    std::vector<double> weights =
        layout.arranged(Tensor::from_doubles(type, {1, channels, down.size, across.size}, numbers))
            .to_doubles();
    EXPECT_EQ(weights, taps_read(layout, type, channels, down, across));
    EXPECT_EQ(layout.halves() % 2, 0);
    EXPECT_TRUE(std::ranges::is_sorted(layout.starts()));

    std::erase(weights, 0);
    std::ranges::sort(weights);
    EXPECT_EQ(weights, numbers);
  }
}

}  // namespace
}  // namespace ingot::testing
