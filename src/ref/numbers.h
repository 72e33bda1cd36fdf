#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "base/elements.h"
#include "ingot/tensor.h"
#include "ir/functions.h"

/// Every element is computed on as one of three wide types: double, int64 or uint64.
namespace ingot::ref {

template <class T>
constexpr DType wide_dtype = std::is_same_v<T, double> ? DType::f64
                             : std::is_signed_v<T>     ? DType::i64
                                                       : DType::u64;

/// Calls `body` with a zero of the wide type that holds every value of `dtype`.
template <class Body>
void with_wide_type(DType dtype, const Body& body) {
  if (is_float(dtype)) return body(0.0);
  if (is_signed(dtype)) return body(std::int64_t{0});
  body(std::uint64_t{0});
}

/// Converts `count` elements of a tensor with any strides, from row-major position `begin` on, to `dtype`.
void read_elements(const Tensor& tensor, std::int64_t begin, std::int64_t count, DType dtype, void* values);

template <class T>
std::vector<T> read(const Tensor& tensor, std::int64_t begin, std::int64_t count) {
  std::vector<T> values(count);
  read_elements(tensor, begin, count, wide_dtype<T>, values.data());
  return values;
}

/// Rounds `values` into a dense tensor, from position `begin` on.
template <class T>
void write(const Tensor& tensor, std::int64_t begin, const std::vector<T>& values, bool saturate = false) {
  convert_elements(wide_dtype<T>, values.data(), tensor.dtype(),
                   tensor.data_as<char>() + begin * size_of(tensor.dtype()), std::ssize(values), saturate);
}

template <class T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

template <class T>
T combined(Combine combine, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  switch (combine) {
    case Combine::sum: return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    case Combine::product: return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
    case Combine::min: return is_nan(b) || b < a ? b : a;
    default: return is_nan(b) || b > a ? b : a;
  }
}

}  // namespace ingot::ref
