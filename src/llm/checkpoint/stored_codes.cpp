#include "llm/checkpoint/stored_codes.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>

#include "base/check.h"
#include "base/parallel.h"

namespace ingot::llm {
namespace {

/// A dense copy in which axes of size 1 are repeated.
Tensor broadcast(const Tensor& tensor, const Extents& shape) {
  Extents strides = tensor.strides();
  for (int axis = 0; axis < tensor.rank(); ++axis) strides[axis] *= tensor.shape()[axis] == 1 ? 0 : 1;
  const Tensor result = Tensor::empty(tensor.dtype(), shape);
  copy(tensor.strided(shape, strides), result);
  return result;
}

Tensor in_order(const Tensor& levels, std::span<const std::int64_t> order) {
  const Tensor sorted = Tensor::empty(DType::u8, levels.shape());
  const std::int64_t width = std::ssize(order);
  parallel_for(levels.elements() / width, 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const char* from = levels.data_as<char>() + row * width;
      std::ranges::transform(order, sorted.data_as<char>() + row * width,
                             [&](std::int64_t i) { return from[i]; });
    }
  });
  return sorted;
}

}  // namespace

StoredCodes::StoredCodes(const Checkpoint& checkpoint, const MatrixSpec& spec)
    : spec(spec), outputs(spec.outputs), inputs(spec.inputs), matrix{spec.inputs}, checkpoint_(checkpoint) {}

Tensor StoredCodes::read(const std::string& part, std::initializer_list<DType> types,
                         const Extents& shape) const {
  return checkpoint_.at(spec.module + part, types, spec.shape(shape)).read();
}

Tensor StoredCodes::read_words(const std::string& part, std::int64_t rows, std::int64_t count,
                               int bits) const {
  return read(part, {DType::i32}, {rows, divide_up(count * bits, 32)});
}

Tensor StoredCodes::read_scales(const std::string& part, const Extents& shape) const {
  using enum DType;
  const Tensor scales =
      checkpoint_.at(spec.module + part, {f32, f16, bf16, f8e4m3fn, f8e8m0, u8}, shape).read();
  return scales.dtype() == u8 ? reinterpreted(scales, f8e8m0) : scales;
}

void StoredCodes::expected(const std::string& part, const std::string& wanted) const {
  checkpoint_.expected(spec.module + part, wanted);
}

void StoredCodes::set_codes(const Tensor& words, int bits, const Tensor& index) {
  std::vector<std::int64_t> order;
  if (index.defined()) {
    const std::vector<std::int64_t> groups = index.to_integers();
    order.resize(inputs);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int64_t i) { return groups[i]; });
    matrix.group_inputs = std::max<std::int64_t>(std::ranges::count(groups, 0), 1);
    for (std::int64_t i = 0; i < inputs; ++i) {
      if (groups[order[i]] != i / matrix.group_inputs)
        fail<ModelError>("the g_idx of '{}' does not divide its inputs into groups of one size", spec.module);
    }
    if (std::ranges::is_sorted(order)) order.clear();
  }
  if (!order.empty()) {
    matrix.order = Tensor::from_integers(DType::i32, {inputs}, order);
    set_levels(in_order(unpacked_rows(words, bits, inputs), order), bits);
  } else if (bits == 4 || bits == 8) {
    matrix.code = bits == 4 ? DType::u4 : DType::u8;
    matrix.values = reinterpreted(words, DType::u8);
  } else {
    set_levels(unpacked_rows(words, bits, inputs), bits);
  }
}

void StoredCodes::set_levels(const Tensor& levels, int bits) {
  matrix.code = bits <= 4 ? DType::u4 : DType::u8;
  matrix.values = bits <= 4 ? packed_rows(levels, 4) : levels;
}

void StoredCodes::set_scales(const std::string& part, const std::vector<Group>& groups) {
  const Extents& stored = at(part).shape;
  const auto grid = [&](const Group& group) {
    return spec.shape({divide_up(outputs, group.outputs), divide_up(inputs, group.inputs)});
  };
  const Extents by_output = grid({1, inputs});
  const Tensor scales = read_scales(part, stored);
  matrix.group_inputs = inputs;
  if (scales.elements() == std::max<std::int64_t>(spec.experts, 1)) {
    matrix.scales = broadcast(scales.reshaped(spec.shape({1, 1})), by_output);
    return;
  }
  if (stored == by_output || stored == spec.shape({outputs})) {
    matrix.scales = scales.reshaped(by_output);
    return;
  }
  std::optional<Group> found;
  for (const Group& group : groups) {
    if (grid(group) != stored) continue;
    if (found && (found->outputs != group.outputs || found->inputs != group.inputs))
      fail<UnsupportedError>("the scales of '{}' suit more than one of the config's group sizes",
                             spec.module);
    found = group;
  }
  if (!found) expected(part, text("the shape {}", groups.empty() ? by_output : grid(groups[0])));
  matrix.scales = scales;
  matrix.group_outputs = found->outputs;
  matrix.group_inputs = found->inputs;
}

void StoredCodes::set_swapped_scales(const std::string& part, std::int64_t group_size) {
  matrix.group_inputs = group_size;
  matrix.scales = swapped(read_scales(part, spec.shape({divide_up(inputs, group_size), outputs})));
}

void StoredCodes::set_zeros(const Tensor& zeros) {
  if (size_of(matrix.scales.dtype()) == 1) matrix.scales = matrix.scales.cast(DType::f32);
  matrix.zeros = broadcast(zeros.cast(matrix.scales.dtype()), matrix.scales.shape());
}

Tensor deinterleaved_rows(const Tensor& words, std::int64_t count) {
  const std::int64_t width = 8 * words.shape().back();
  const Tensor fields = unpacked_rows(words, 4, width);
  std::vector<std::int64_t> order(width);
  for (std::int64_t i = 0; i < width; ++i) order[i] = i / 8 * 8 + i % 2 * 4 + i % 8 / 2;
  Extents shape = fields.shape();
  shape.back() = count;
  return in_order(fields, order).strided(shape, fields.strides()).dense();
}

void add_to_fields(const Tensor& fields, int amount, int bits) {
  const int mask = (1 << bits) - 1;
  for (std::uint8_t& field : std::span(fields.data_as<std::uint8_t>(), fields.elements()))
    field = static_cast<std::uint8_t>((field + amount) & mask);
}

}  // namespace ingot::llm
