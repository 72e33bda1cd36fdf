// Pooling of channels-last tensors. A thread takes one vector of channels of one output position, so loads
// are coalesced, and loads `unroll` taps before it combines them, so they are in flight together.
#pragma once

#include "kernels/loops/points.cuh"

namespace loops {

/// The running result for a vector of channels.
template <class T, class Combine, int width>
struct WindowTotal {
  Value<T> values[width];

  INGOT_DEVICE WindowTotal() {
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) values[i] = Combine::template identity<Value<T>>();
  }
  /// The vector that stands for a position outside the input.
  INGOT_DEVICE Vector<T, width> neutral() const { return encode_vector<T, width>(WindowTotal().values); }
  INGOT_DEVICE void add(const Vector<T, width>& vector) {
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) values[i] = Combine::of(values[i], decode(vector[i]));
  }
  INGOT_DEVICE void finish(Value<T>* results) const {
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) results[i] = values[i];
  }
};

/// Maxima of float16 are exact in their own type, and take a quarter of the instructions there.
template <int width>
struct PackedMaximum {
  Vector<f16, width> largest = neutral();

  static INGOT_DEVICE Vector<f16, width> neutral() {
    constexpr unsigned minus_infinities = 0xfc00fc00U;
    Vector<f16, width> vector;
    INGOT_UNROLL
    for (int i = 0; i < width / 2; ++i) vector.words[i] = minus_infinities;
    return vector;
  }
  INGOT_DEVICE void add(const Vector<f16, width>& vector) {
    INGOT_UNROLL
    for (int i = 0; i < width / 2; ++i)
      largest.words[i] = max_of_half_pairs(largest.words[i], vector.words[i]);
  }
  INGOT_DEVICE void finish(float* results) const { decode_vector(largest, results); }
};

/// The top byte of a maximum of 16-bit integers is the maximum of their top bytes. So two packed maxima serve
/// the four bytes of a word.
template <class T, int width>
struct ByteMaximum {
  using Short = Choose<is_same<T, i8>, i16, u16>;
  Vector<T, width> odd = neutral();
  Vector<T, width> even = neutral();

  static INGOT_DEVICE Vector<T, width> neutral() {
    Vector<T, width> vector;
    INGOT_UNROLL
    for (int i = 0; i < width / 4; ++i) vector.words[i] = is_same<T, i8> ? 0x80808080U : 0;
    return vector;
  }
  INGOT_DEVICE void add(const Vector<T, width>& vector) {
    INGOT_UNROLL
    for (int i = 0; i < width / 4; ++i) {
      odd.words[i] = max_of_short_pairs<Short>(odd.words[i], vector.words[i]);
      even.words[i] = max_of_short_pairs<Short>(even.words[i], vector.words[i] << 8);
    }
  }
  INGOT_DEVICE void finish(T* results) const {
    Vector<T, width> largest;
    INGOT_UNROLL
    for (int i = 0; i < width / 4; ++i)
      largest.words[i] = (odd.words[i] & 0xff00ff00U) | (even.words[i] >> 8 & 0x00ff00ffU);
    decode_vector(largest, results);
  }
};

/// The quickest of those for a vector of T.
template <class T, class Combine, int width, bool is_maximum = is_same<Combine, fn::Max>>
using TotalOf = Choose<is_maximum && is_same<T, f16> && width % 2 == 0, PackedMaximum<width>,
                       Choose<is_maximum && (is_same<T, i8> || is_same<T, u8>) && width % 4 == 0,
                              ByteMaximum<T, width>, WindowTotal<T, Combine, width>>>;

/// `Pool` is written by providers/loops/pool.cpp, and `Epilogue` as codegen/epilogue.h says.
template <class Pool, class Epilogue>
INGOT_DEVICE void run_pool(const Arguments& args) {
  using Index = typename Pool::Index;
  using T = typename Pool::Type;
  constexpr int width = Epilogue::width;
  pdl_launch_dependents();
  const Index number = static_cast<Index>(block_id()) * Pool::threads + thread_id();
  const typename Pool::Place place = Pool::place(args, number);
  pdl_wait();
  if (number >= Pool::count(args)) return;

  const auto row = Epilogue::row(args, 0, place.row);
  const auto columns = Epilogue::columns(args, place.column);
  const auto inputs = Epilogue::inputs(args, row, place.column);
  TotalOf<T, typename Pool::Combine, width> total;
  INGOT_NO_UNROLL
  for (Index first = 0; first < Pool::taps; first += Pool::unroll) {
    Vector<T, width> vectors[Pool::unroll];
    INGOT_UNROLL
    for (int i = 0; i < Pool::unroll; ++i) {
      vectors[i] = total.neutral();
      const T* address = nullptr;
      if (first + i < Pool::taps && Pool::find_tap(args, place, first + i, address)) {
        vectors[i] = load_vector<width>(address);
      }
    }
    INGOT_UNROLL
    for (int i = 0; i < Pool::unroll; ++i) total.add(vectors[i]);
  }
  Value<T> results[width];
  total.finish(results);
  Epilogue::store(args, row, place.column, columns, inputs, results);
}

}  // namespace loops
