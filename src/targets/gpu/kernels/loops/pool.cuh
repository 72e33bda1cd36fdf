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

/// `Pool` is written by providers/loops/pool.cpp, and `Epilogue` as codegen/epilogue.h says.
template <class Pool, class Epilogue>
INGOT_DEVICE void run_pool(const Arguments& args) {
  using Index = typename Pool::Index;
  using T = typename Pool::Type;
  constexpr int width = Epilogue::width;
  constexpr bool packed = is_same<T, f16> && is_same<typename Pool::Combine, fn::Max> && width > 1;
  pdl_launch_dependents();
  const Index number = static_cast<Index>(block_id()) * Pool::threads + thread_id();
  const typename Pool::Place place = Pool::place(args, number);
  pdl_wait();
  if (number >= Pool::count(args)) return;

  const auto row = Epilogue::row(args, 0, place.row);
  const auto columns = Epilogue::columns(args, place.column);
  const auto inputs = Epilogue::inputs(args, row, place.column);
  Choose<packed, PackedMaximum<width>, WindowTotal<T, typename Pool::Combine, width>> total;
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
