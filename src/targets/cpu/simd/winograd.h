#pragma once

#include "targets/cpu/simd/vector.h"

// Along one axis, the factor for a finite point p weighs the pixels by the coefficients of the product of (x
// - q) over the other finite points q, and the last factor by those of the product over all. Result i is the
// sum of p^i times each point's product, and the last result takes the last product too.
namespace ingot::cpu {
namespace {

struct SmallTile {
  static constexpr int side = 2;
  static constexpr float a = 1;
  static constexpr float b = 0;

  INGOT_INLINE static void spread(auto in, auto out) {
    const Floats x1 = in(1);
    const Floats x2 = in(2);
    out(0, x2 - in(0));
    out(1, x2 + x1);
    out(2, x2 - x1);
    out(3, in(3) - x1);
  }

  INGOT_INLINE static void collect(auto in, auto out) {
    const Floats m1 = in(1);
    const Floats m2 = in(2);
    out(0, in(0) + m1 + m2);
    out(1, m1 - m2 + in(3));
  }
};

struct LargeTile {
  static constexpr int side = 4;
  // Points on both sides of 1 keep the powers' sizes close, and so lose less to rounding than 1 and 2 do.
  static constexpr float a = 0.625F;
  static constexpr float b = 1.5F;

  INGOT_INLINE static void spread(auto in, auto out) {
    const Floats x1 = in(1);
    const Floats x2 = in(2);
    const Floats x3 = in(3);
    const Floats x4 = in(4);
    out(0, x4 - x2 * (a * a + b * b) + in(0) * (a * a * b * b));
    const Floats even_a = x4 - x2 * (b * b);
    const Floats odd_a = x3 - x1 * (b * b);
    out(1, even_a + odd_a * a);
    out(2, even_a - odd_a * a);
    const Floats even_b = x4 - x2 * (a * a);
    const Floats odd_b = x3 - x1 * (a * a);
    out(3, even_b + odd_b * b);
    out(4, even_b - odd_b * b);
    out(5, in(5) - x3 * (a * a + b * b) + x1 * (a * a * b * b));
  }

  INGOT_INLINE static void collect(auto in, auto out) {
    const Floats even_a = in(1) + in(2);
    const Floats odd_a = in(1) - in(2);
    const Floats even_b = in(3) + in(4);
    const Floats odd_b = in(3) - in(4);
    const Floats first = in(0) + even_a + even_b;
    const Floats last = in(5) + odd_a * (a * a * a) + odd_b * (b * b * b);
    out(0, first);
    out(1, odd_a * a + odd_b * b);
    out(2, even_a * (a * a) + even_b * (b * b));
    out(3, last);
  }
};

template <class Tile>
bool from_pixels(const float* const* pixels, const float* gains, std::int64_t channels, float* factors,
                 std::int64_t stride) {
  constexpr int span = Tile::side + 2;
  // Sums of squares: of the tile, and of its four middle pixels, at least one of which is in every window.
  constexpr int middle = Tile::side / 2;
  Floats whole{};
  Floats middles[2][2]{};
  for_each_vector(channels, [&](std::int64_t channel) {
    const Floats gain = load(gains + channel) * load(gains + channel);
    Floats half[span][span];
    for (int x = 0; x < span; ++x) {
      Floats column[span];
      Floats squares{};
      for (int y = 0; y < span; ++y) {
        column[y] = load(pixels[y * span + x] + channel);
        squares += column[y] * column[y];
      }
      whole += squares * gain;
      if (x == middle || x == middle + 1) {
        for (int y = 0; y < 2; ++y) middles[x - middle][y] += column[middle + y] * column[middle + y] * gain;
      }
      Tile::spread([&](int y) { return column[y]; }, [&](int y, Floats v) { half[y][x] = v; });
    }
    for (int y = 0; y < span; ++y) {
      float* out = factors + y * span * stride + channel;
      Tile::spread([&](int x) { return half[y][x]; }, [&](int x, Floats v) { store(out + x * stride, v); });
    }
  });
  const auto sum = [](Floats v) { return fold_lanes(v, [](auto a, auto b) { return a + b; }); };
  const float least = smaller(smaller(sum(middles[0][0]), sum(middles[0][1])),
                              smaller(sum(middles[1][0]), sum(middles[1][1])));
  return sum(whole) < least * (winograd_range * winograd_range);
}

template <class Tile>
void measure(const float* const* pixels, const float* gains, std::int64_t channels, float* sizes) {
  constexpr int span = Tile::side + 2;
  const auto most = [](auto a, auto b) { return b > a ? b : a; };
  for (int i = 0; i < span * span; ++i) {
    Floats size{};
    for_each_vector(channels, [&](std::int64_t channel) {
      size = most(size, magnitude(load(pixels[i] + channel) * load(gains + channel)));
    });
    sizes[i] = fold_lanes(size, most);
  }
}

template <class Tile>
bool to_pixels(const float* products, std::int64_t stride, std::int64_t channels, float* pixels,
               std::int64_t line_stride, std::int64_t pixel_stride) {
  constexpr int span = Tile::side + 2;
  // A sum is finite only if all its terms are.
  Floats total{};
  for_each_vector(channels, [&](std::int64_t channel) {
    Floats half[span][Tile::side];
    for (int y = 0; y < span; ++y) {
      const float* in = products + y * span * stride + channel;
      Tile::collect([&](int x) { return load(in + x * stride); }, [&](int x, Floats v) { half[y][x] = v; });
    }
    for (int x = 0; x < Tile::side; ++x) {
      float* out = pixels + x * pixel_stride + channel;
      Floats column{};
      Tile::collect([&](int y) { return half[y][x]; },
                    [&](int y, Floats v) {
                      store(out + y * line_stride, v);
                      column = y == 0 ? v : column + v;
                    });
      total += column;
    }
  });
  return !any(total * 0 != 0);
}

template <class Tile>
constexpr WinogradTransforms transforms() {
  return {Tile::side, {Tile::a, Tile::b}, from_pixels<Tile>, measure<Tile>, to_pixels<Tile>};
}

}  // namespace
}  // namespace ingot::cpu
