#include "weights/transforms.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>

#include "base/check.h"
#include "base/elements.h"
#include "base/format.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "weights/recipe.h"
#include "weights/statistics.h"

namespace ingot {
namespace {

constexpr std::int32_t magnitude_bits = 0x7fffffff;
constexpr std::int32_t infinity_bits = 0x7f800000;
/// Elements that stay in the first-level cache between two loops over them.
constexpr std::int64_t block_size = 2048;

/// The order in which a weight's axes lie in memory, outermost first.
class MemoryOrder {
 public:
  explicit MemoryOrder(const Weight& weight) : axes_(weight.rank()), positions_(weight.rank()) {
    std::iota(axes_.begin(), axes_.end(), 0);
    if (!weight.is_dense()) {
      std::ranges::stable_sort(axes_, std::greater(),
                               [&](int axis) { return std::abs(weight.strides()[axis]); });
    }
    for (int i = 0; i < weight.rank(); ++i) positions_[axes_[i]] = i;
  }

  /// With its axes in this order, in which it is mostly dense.
  Weight stored(const Weight& weight) const { return weight.transposed(axes_); }
  Weight restored(const Weight& stored) const { return stored.transposed(positions_); }
  int position_of(int axis) const { return positions_[axis]; }

 private:
  std::vector<int> axes_;
  std::vector<int> positions_;
};

/// Threads that fault in the same huge page each wait for it to be cleared, so every page gets one of its
/// own.
Tensor faulted_in(DType dtype, const Extents& shape) {
  constexpr std::int64_t huge_page = 2 << 20;
  Tensor tensor = Tensor::empty(dtype, shape);
  parallel_for(divide_up(tensor.bytes(), huge_page), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t page = begin; page < end; ++page) tensor.data_as<char>()[page * huge_page] = 0;
  });
  return tensor;
}

/// The transform that calls `body(source, destination, first, count)` on blocks of elements, in the order of
/// their memory and on many threads.
template <class Body>
Weight mapped(std::string name, const Weight& weight, DType to, Body body) {
  const auto transform = [to, body](std::span<const Tensor> operands) {
    constexpr std::int64_t grain = 8 * block_size;
    const Tensor from = operands[0].dense();
    Tensor result = faulted_in(to, from.shape());
    parallel_for(from.elements(), grain, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t first = begin; first < end; first += block_size) {
        body(from.data_as<char>() + first * size_of(from.dtype()),
             result.data_as<char>() + first * size_of(to), first, std::min(block_size, end - first));
      }
    });
    return result;
  };
  const MemoryOrder order(weight);
  const Weight stored = order.stored(weight);
  return order.restored({std::move(name), {stored}, to, stored.shape(), transform});
}

bool repeats_along(const Tensor& packed, int axis) {
  const auto size = static_cast<std::int64_t>(size_of(packed.dtype()));
  const std::int64_t step = packed.strides()[axis] * size;
  const std::int64_t span = step * packed.shape()[axis];
  for (std::int64_t offset = 0; offset < packed.bytes(); offset += span) {
    const char* first = packed.data_as<char>() + offset;
    if (std::memcmp(first, first + step, span - step) != 0) return false;
  }
  return true;
}

}  // namespace

Weight with_bits_flipped(const Weight& weight, std::uint8_t mask, DType to) {
  return mapped(text("xor {}", mask), weight, to,
                [mask](const char* source, char* destination, auto, std::int64_t count) {
                  std::transform(source, source + count, destination,
                                 [mask](char byte) { return static_cast<char>(byte ^ mask); });
                });
}

Weight converted(const Weight& weight, DType to) {
  if (weight.dtype() == to) return weight;
  return mapped("cast", weight, to,
                [from = weight.dtype(), to](const char* source, char* destination, auto, std::int64_t count) {
                  convert_elements(from, source, to, destination, count);
                });
}

std::optional<Weight> as_halves(const Weight& weight) {
  if (weight.dtype() == DType::f16 || weight.dtype() == DType::bf16) return weight;
  if (weight.dtype() != DType::f32) return std::nullopt;
  const Recipe& recipe = *weight.recipe();
  const std::string_view concat = "concat ";
  const bool joins = recipe.name.starts_with(concat);
  if (!joins && !recipe.name.starts_with("cast to ") && !recipe.name.starts_with("copy to "))
    return std::nullopt;
  std::vector<Weight> parts;
  for (const Weight& operand : recipe.operands) {
    const std::optional<Weight> part = as_halves(operand);
    if (!part || (!parts.empty() && part->dtype() != parts[0].dtype())) return std::nullopt;
    parts.push_back(*part);
  }
  const Weight whole = joins ? concatenated(parts, std::stoi(recipe.name.substr(concat.size()))) : parts[0];
  return whole.dense().strided(weight.shape(), weight.strides(), weight.offset());
}

Weight clamped_to(const Weight& weight, DType to) {
  const auto limit = std::bit_cast<std::int32_t>(static_cast<float>(largest_value(to)));
  return mapped("clamp", weight, to, [=](const char* source, char* destination, auto, std::int64_t count) {
    std::int32_t block[block_size];
    std::memcpy(block, source, count * sizeof(float));
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int32_t magnitude = block[i] & magnitude_bits;
      block[i] -= magnitude > limit && magnitude < infinity_bits ? magnitude - limit : 0;
    }
    convert_elements(DType::f32, block, to, destination, count);
  });
}

Weight concatenated(std::span<const Weight> parts, int axis) {
  const MemoryOrder order(parts[0]);
  const int along = order.position_of(axis);
  std::vector<Weight> stored;
  for (const Weight& part : parts) stored.push_back(order.stored(part));
  Extents shape = stored[0].shape();
  for (const Weight& part : parts.subspan(1)) shape[along] += part.shape()[axis];
  const auto transform = [shape, along](std::span<const Tensor> operands) {
    Tensor result = faulted_in(operands[0].dtype(), shape);
    std::int64_t start = 0;
    for (const Tensor& part : operands) {
      copy(part, result.strided(part.shape(), result.strides(), start * result.strides()[along]));
      start += part.shape()[along];
    }
    return result;
  };
  return order.restored({text("concat {}", along), std::move(stored), parts[0].dtype(), shape, transform});
}

Weight reinterpreted(const Weight& weight, DType to) {
  INGOT_CHECK(size_of(to) == size_of(weight.dtype()));
  return {std::string(Recipe::same_bits),
          {weight.dense()},
          to,
          weight.shape(),
          [to](std::span<const Tensor> operands) {
            const Tensor& bits = operands[0];
            return Tensor(to, bits.shape(), {}, bits.data(), bits.owner());
          }};
}

Weight interleaved_rows(const Weight& even, const Weight& odd) {
  Extents shape = even.shape();
  shape.end()[-2] *= 2;
  const auto transform = [shape](std::span<const Tensor> operands) {
    Tensor result = faulted_in(operands[0].dtype(), shape);
    Extents strides = result.strides();
    strides.end()[-2] = 2 * shape.back();
    for (const int lane : {0, 1})
      copy(operands[lane], result.strided(operands[lane].shape(), strides, lane * shape.back()));
    return result;
  };
  return {"interleave rows", {even, odd}, even.dtype(), shape, transform};
}

Weight with_interleaved_codes(const Weight& bytes) {
  const auto transform = [](std::span<const Tensor> operands) {
    const Tensor codes = operands[0].dense();
    Tensor result = Tensor::empty(DType::u8, codes.shape());
    const auto* from = codes.data_as<std::uint8_t>();
    auto* to = result.data_as<std::uint32_t>();
    parallel_for(codes.elements() / 16, 1 << 12, [=](std::int64_t begin, std::int64_t end) {
      for (std::int64_t run = begin; run < end; ++run) {
        for (int word = 0; word < 4; ++word) {
          std::uint32_t pairs = 0;
          for (int c = 0; c < 4; ++c) pairs |= (from[16 * run + 4 * c + word] * 0x1001U & 0xf000fU) << 4 * c;
          to[4 * run + word] = pairs;
        }
      }
    });
    return result;
  };
  return {"interleave codes", {bytes}, DType::u8, bytes.shape(), transform};
}

Weight zero_padded(const Weight& weight, const Extents& shape) {
  return {"pad", {weight}, weight.dtype(), shape, [shape](std::span<const Tensor> operands) {
            Tensor result = Tensor::zeros(operands[0].dtype(), shape);
            copy(operands[0], result.strided(operands[0].shape(), result.strides()));
            return result;
          }};
}

Weight packed_in_bytes(const Weight& weight) {
  const bool pairs = bits_of(weight.dtype()) == 4;
  const std::int64_t length = weight.shape().back();
  Extents shape = weight.shape();
  if (pairs) shape.back() = (length + 1) / 2;
  const auto pack = [=](std::span<const Tensor> operands) {
    const Tensor& codes = operands[0];
    const Tensor bytes(DType::u8, codes.shape(), codes.strides(), codes.data(), codes.owner());
    Tensor packed = Tensor::empty(DType::u8, shape);
    if (!pairs) {
      copy(bytes, packed);
      return packed;
    }
    const Tensor dense = bytes.dense();
    parallel_for(dense.elements() / length, 1 + (1 << 16) / length,
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t row = begin; row < end; ++row) {
                     const std::uint8_t* from = dense.data_as<std::uint8_t>() + row * length;
                     std::uint8_t* to = packed.data_as<std::uint8_t>() + row * shape.back();
                     for (std::int64_t i = 0; i < length / 2; ++i)
                       to[i] = (from[2 * i] & 15) | from[2 * i + 1] << 4;
                     if (length % 2 != 0) to[length / 2] = from[length - 1] & 15;
                   }
                 });
    return packed;
  };
  return {"packed in bytes", {weight}, DType::u8, shape, pack};
}

std::optional<Weight> scaled(const Weight& weight, int axis, std::vector<double> factors) {
  const DType dtype = weight.dtype();
  const MemoryOrder order(weight);
  const std::int64_t run = row_major_strides(order.stored(weight).shape())[order.position_of(axis)];
  const double limit = largest_value(dtype);
  const std::string name =
      text("scale {} {}", run,
           digest({reinterpret_cast<const char*>(factors.data()), factors.size() * sizeof(double)}));
  const auto overflows = std::make_shared<std::atomic<bool>>(false);
  const auto scale = [=, factors = std::move(factors)](const char* source, char* destination,
                                                       std::int64_t first, std::int64_t count) {
    float block[block_size];
    convert_elements(dtype, source, DType::f32, block, count);
    int misfits = 0;
    // Each stretch has one factor, or else adjacent ones, so that its loop is vectorised.
    const auto multiply = [&](std::int64_t begin, std::int64_t length, auto factor) {
      for (std::int64_t i = 0; i < length; ++i) {
        const auto product = static_cast<float>(block[begin + i] * factor(i));
        misfits += std::abs(product) <= static_cast<float>(limit) ? 0 : 1;
        block[begin + i] = product;
      }
      return length;
    };
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t position = (first + done) / run % std::ssize(factors);
      const double* factor = &factors[position];
      done += run == 1 ? multiply(done, std::min(count - done, std::ssize(factors) - position),
                                  [factor](std::int64_t i) { return factor[i]; })
                       : multiply(done, std::min(count - done, run - (first + done) % run),
                                  [one = *factor](std::int64_t) { return one; });
    }
    if (misfits > 0) *overflows = true;
    convert_elements(DType::f32, block, dtype, destination, count);
  };
  const Weight result = mapped(name, weight, dtype, scale);
  const auto note = [&](const Tensor& /*made*/) { return Statistic{*overflows ? 1.0 : 0.0}; };
  return remembered(result, "overflows", note)[0] != 0 ? std::nullopt : std::optional(result);
}

Weight without_repeats(const Weight& weight) {
  if (weight.elements() <= 1) return weight;
  const MemoryOrder order(weight);
  const Tensor packed = order.stored(weight).read().dense();
  Extents shape = weight.shape();
  for (int axis = 0; axis < weight.rank(); ++axis) {
    if (shape[axis] > 1 && repeats_along(packed, order.position_of(axis))) shape[axis] = 1;
  }
  return weight.strided(shape, weight.strides());
}

}  // namespace ingot
