// What generated loops and epilogues are written with: a thread's tile of a view as vector loads and stores,
// and the splitting of an index into coordinates.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

/// One view's elements at the `n` points that a thread covers. They move in vectors of `width`, each of which
/// holds points that are numbered `step` apart.
template <class T, int n, int width, int step>
struct Points {
  using Part = Vector<T, width>;
  static constexpr int parts = n / width;

  Part vectors[parts];

  static INGOT_DEVICE constexpr int first_point(int part) { return part / step * step * width + part % step; }

  INGOT_DEVICE T operator[](int point) const {
    return vectors[point / (step * width) * step + point % step][point / step % width];
  }

  INGOT_DEVICE void load(int part, const T* address, bool guard = true) {
    vectors[part] = Part{};
    if (guard) vectors[part] = load_vector<width>(address);
  }

  // Each of these makes one vector from an array over all the points.

  static INGOT_DEVICE Part copied(int part, const T* elements) {
    Part vector{};
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) vector.set(i, elements[first_point(part) + i * step]);
    return vector;
  }

  static INGOT_DEVICE Part encoded(int part, const Value<T>* values) {
    Value<T> adjacent[width];
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) adjacent[i] = values[first_point(part) + i * step];
    return encode_vector<T, width>(adjacent);
  }

  /// For float16 in whole pairs: the maxima with zero.
  static INGOT_DEVICE Part rectified(int part, const Value<T>* values) {
    Part vector;
    INGOT_UNROLL
    for (int i = 0; i < width; i += 2) {
      const int point = first_point(part) + i * step;
      vector.words[i / 2] = pack_rectified_halves(values[point], values[point + step]);
    }
    return vector;
  }

  /// For 8-bit codes in whole pairs: the nearest, moved by `zero` and saturated.
  template <int zero>
  static INGOT_DEVICE Part quantized(int part, const float* values) {
    Part vector;
    INGOT_UNROLL
    for (int word = 0; word < Part::word_count; ++word) {
      float four[4] = {};
      INGOT_UNROLL
      for (int i = 0; i < Part::per_word; ++i) {
        const float value = values[first_point(part) + (4 * word + i) * step];
        four[i] = zero == 0 ? value : (value + fn::rounder) + (zero - fn::rounder);
      }
      vector.words[word] = static_cast<typename Part::Word>(fn::pack_codes<T>(four));
    }
    return vector;
  }
};

/// Divides a non-negative `number` by `count`, and returns the remainder.
template <class Index>
INGOT_DEVICE Index take_digit(Index& number, Index count) {
  using Natural = Unsigned<sizeof(Index)>;
  const auto whole = static_cast<Natural>(number);
  number = static_cast<Index>(whole / static_cast<Natural>(count));
  return static_cast<Index>(whole % static_cast<Natural>(count));
}

INGOT_DEVICE int take_digit(int& number, const Divisor& count) {
  const int whole = number;
  number = count.divide(whole);
  return whole - number * count.value;
}

}  // namespace loops
