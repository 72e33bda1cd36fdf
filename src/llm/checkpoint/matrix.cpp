#include "llm/checkpoint/matrix.h"

#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "base/bit_packing.h"
#include "base/check.h"
#include "base/parallel.h"

namespace ingot::llm {
namespace {

/// Fills a uint8 tensor that has `width` in place of the source's last axis, a row at a time.
Tensor mapped_rows(const Tensor& source, std::int64_t width,
                   const std::function<void(const void*, void*)>& map) {
  Extents shape = source.shape();
  const std::int64_t rows = source.elements() / std::exchange(shape.back(), width);
  const std::int64_t step = source.bytes() / rows;
  const Tensor result = Tensor::zeros(DType::u8, shape);
  parallel_for(rows, 64, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      map(source.data_as<char>() + row * step, result.data_as<char>() + row * width);
  });
  return result;
}

auto kind_of(const Matrix& m) {
  const auto type = [](const Tensor& tensor) { return tensor.defined() ? to_string(tensor) : ""; };
  return std::tuple(m.code, m.zero, m.group_inputs, m.group_outputs, type(m.values), type(m.scales),
                    type(m.zeros), type(m.order));
}

}  // namespace

MatrixSpec MatrixSpec::expert(std::int64_t number) const {
  MatrixSpec one = *this;
  one.module.replace(module.find('*'), 1, to_string(number));
  one.experts = 0;
  return one;
}

Extents MatrixSpec::shape(Extents sizes) const {
  if (experts > 0) sizes.insert(sizes.begin(), experts);
  return sizes;
}

Tensor rows_of(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  Extents shape = tensor.shape();
  shape[0] = count;
  return tensor.strided(shape, tensor.strides(), first * tensor.strides()[0]);
}

Tensor reinterpreted(const Tensor& tensor, DType type) {
  Extents shape = tensor.shape();
  if (!shape.empty()) shape.back() = shape.back() * size_of(tensor.dtype()) / size_of(type);
  return {type, shape, {}, tensor.data(), tensor.owner()};
}

Tensor swapped(const Tensor& tensor) {
  std::vector<int> axes(tensor.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes.back(), axes.end()[-2]);
  const Tensor dense = tensor.transposed(axes).dense();
  return dense.strided(dense.shape(), row_major_strides(dense.shape()));
}

Tensor unpacked_rows(const Tensor& words, int bits, std::int64_t count) {
  return mapped_rows(words, count, [&](const void* from, void* to) { unpack_bits(from, count, bits, to); });
}

Tensor packed_rows(const Tensor& fields, int bits, std::int64_t word_bytes) {
  const std::int64_t count = fields.shape().back();
  return mapped_rows(fields, round_up(divide_up(count * bits, 8), word_bytes),
                     [&](const void* from, void* to) { pack_bits(from, count, bits, to); });
}

Matrix expert_of(const Matrix& matrix, std::int64_t expert) {
  Matrix one = matrix;
  for (const auto part : matrix_parts) {
    const Tensor& all = matrix.*part;
    if (all.defined())
      one.*part = rows_of(all, expert, 1).reshaped({all.shape().begin() + 1, all.shape().end()});
  }
  return one;
}

Tensor dequantized(const Matrix& matrix, DType type) {
  if (!matrix.is_encoded()) return matrix.values.cast(type);
  const std::int64_t inputs = matrix.inputs;
  const Tensor codes =
      reinterpreted(unpacked_rows(matrix.values, bits_of(matrix.code), inputs), matrix.code).cast(DType::f32);
  const Tensor scales = matrix.scales.cast(DType::f32);
  const Tensor zeros = matrix.zeros.defined() ? matrix.zeros.cast(DType::f32) : Tensor();
  const std::vector<std::int64_t> order = matrix.order.defined() ? matrix.order.to_integers() : Extents();
  const Tensor weights = Tensor::empty(DType::f32, codes.shape());
  parallel_for(matrix.outputs(), 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::int64_t i = 0; i < inputs; ++i) {
        const std::int64_t group = row / matrix.group_outputs * scales.shape()[1] + i / matrix.group_inputs;
        const float zero = zeros.defined() ? zeros.data_as<float>()[group] : static_cast<float>(matrix.zero);
        weights.data_as<float>()[row * inputs + (order.empty() ? i : order[i])] =
            (codes.data_as<float>()[row * inputs + i] - zero) * scales.data_as<float>()[group];
      }
    }
  });
  return weights.cast(type);
}

Matrix stacked(std::int64_t experts, const std::function<Matrix(std::int64_t)>& read,
               const std::string& name) {
  // The last comes first, so that a wrong count is found before room is made for it.
  const Matrix last = read(experts - 1);
  Matrix all = last;
  for (const auto part : matrix_parts) {
    if (!(last.*part).defined()) continue;
    Extents shape = (last.*part).shape();
    shape.insert(shape.begin(), experts);
    all.*part = Tensor::empty((last.*part).dtype(), shape);
  }
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const Matrix one = expert + 1 == experts ? last : read(expert);
    if (kind_of(one) != kind_of(last))
      fail<UnsupportedError>("experts {} and {} of '{}' are stored in different ways", expert, experts - 1,
                             name);
    for (const auto part : matrix_parts) {
      if ((one.*part).defined()) copy(one.*part, rows_of(all.*part, expert, 1).reshaped((one.*part).shape()));
    }
  }
  return all;
}

}  // namespace ingot::llm
