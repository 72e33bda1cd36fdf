#include "support/encoded_weights.h"

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "base/check.h"
#include "ir/matmul.h"
#include "support/tensors.h"

namespace ingot::testing {

std::vector<Tensor> random_encoded_weights(const WeightEncoding& encoding, const Extents& shape,
                                           std::uint64_t seed) {
  const std::int64_t k = shape.end()[-2];
  const std::int64_t n = shape.back();
  const auto sized = [&](std::int64_t rows, std::int64_t columns) {
    Extents sizes = shape;
    sizes.end()[-2] = rows;
    sizes.back() = columns;
    return sizes;
  };
  const bool is_fp8 = is_float(encoding.code) && bits_of(encoding.code) == 8;
  // Integer codes fill their last group, as MatMulNBits has them.
  const std::int64_t stored = is_integer(encoding.code) ? round_up(k, encoding.group_k) : k;
  const Extents bytes = sized(n, divide_up(stored, codes_per_byte(encoding)));
  const Tensor drawn =
      is_fp8 ? random_tensor(encoding.code, bytes, seed, 2) : Tensor::empty(DType::u8, bytes);
  const Tensor codes(DType::u8, bytes, drawn.strides(), drawn.data(), drawn.owner());
  std::mt19937_64 random(seed);
  for (std::int64_t i = 0; !is_fp8 && i < codes.elements(); ++i)
    codes.data_as<std::uint8_t>()[i] = random() % 256;

  const Extents groups = sized(divide_up(n, encoding.group_n), divide_up(k, encoding.group_k));
  const double reach = is_integer(encoding.code) ? 1 << (bits_of(encoding.code) - 1) : 4;
  const auto around = [&](double middle, double spread) {
    std::vector<double> values(product(to_shape(groups)).sample());
    for (double& value : values) value = middle + std::uniform_real_distribution(-spread, spread)(random);
    return Tensor::from_doubles(encoding.scale, groups, values);
  };
  std::vector<Tensor> operands = {codes, around(1 / reach, 0.75 / reach)};
  if (encoding.has_zeros) operands.push_back(around(is_signed(encoding.code) ? 0 : reach, reach / 2));
  return operands;
}

Tensor random_indices(const Extents& shape, std::int64_t limit, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<std::int64_t> indices(product(to_shape(shape)).sample());
  for (std::int64_t& index : indices) {
    const double unit = std::uniform_real_distribution()(random);
    index = static_cast<std::int64_t>(unit * unit * static_cast<double>(limit));
  }
  return Tensor::from_integers(DType::i64, shape, indices);
}

}  // namespace ingot::testing
