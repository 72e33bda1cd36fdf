// MatMul with a WeightEncoding, and GroupedMatMul.
#include <cstdint>
#include <optional>
#include <vector>

#include "ir/matmul.h"
#include "support/encoded_weights.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

using enum DType;

WeightEncoding random_encoding(Case& c, DType type) {
  WeightEncoding encoding{.code = c.one_in(4) ? u4 : weight_codes[c.between(0, std::ssize(weight_codes) - 1)],
                          .scale = c.pick({type, type, f32, f8e8m0, f8e4m3fn}),
                          .group_k = c.pick({32, 32, 64, 128, 16, 6, 1024}),
                          .group_n = c.pick({1, 1, 1, 16, 5})};
  encoding.has_zeros = multiplies_codes(encoding.scale) && c.one_in(2);
  if (!encoding.has_zeros && !is_signed(encoding.code)) encoding.zero = 1 << (bits_of(encoding.code) - 1);
  return encoding;
}

/// `a`, and then the operands for weights of this shape.
std::vector<Value> with_weights(Case& c, Value a, const std::optional<WeightEncoding>& encoding,
                                const Extents& shape) {
  const bool are_inputs = c.one_in(5);
  if (!encoding) {
    return {a, are_inputs ? c.awkward_matrix(a.dtype(), to_shape(shape))
                          : c.constant(a.dtype(), to_shape(shape))};
  }
  std::vector<Value> operands = {a};
  for (const Tensor& tensor : random_encoded_weights(*encoding, shape, c.between(0, 999)))
    operands.push_back(are_inputs ? c.input(tensor, to_shape(tensor.shape())) : c.b.constant(tensor));
  return operands;
}

void finish_matmul(Case& c, Value a, const WeightEncoding& encoding, std::int64_t n) {
  const op::MatMul op{c.one_in(4) ? f32 : a.dtype(), encoding};
  const Value product = c.b.emit(op, with_weights(c, a, encoding, {a.dim(-1).sample(), n}));
  c.finish(c.random_epilogue(product, product.rank() - 1));
}

std::int64_t random_k(Case& c) { return c.one_in(3) ? c.between(1, 300) : 32 * c.between(1, 20); }

void random_encoded(Case& c, const Shape& rows) {
  const DType type = c.pick({f16, f16, f32, bf16});
  Shape shape = rows;
  shape.emplace_back(random_k(c));
  const Value a = c.one_in(5) ? c.awkward_matrix(type, shape) : c.input(type, shape);
  const WeightEncoding encoding = random_encoding(c, type);
  finish_matmul(c, a, encoding, c.between(1, 90));
}

Recipe encoded(DType type, const WeightEncoding& encoding, std::int64_t m, std::int64_t n, std::int64_t k) {
  return [=](Case& c) { finish_matmul(c, c.input(type, {m, k}), encoding, n); };
}

constexpr WeightEncoding int4{.code = u4, .scale = f16, .group_k = 32, .has_zeros = true};

TEST(EncodedMatMul, FewRows) {
  check_candidates("portable GEMV", encoded(f16, int4, 2, 45, 600));
  check_random_cases(3, 60, [](Case& c) { random_encoded(c, {c.between(1, 4)}); });
}

TEST(EncodedMatMul, ManyRows) {
  check_candidates("split-K", encoded(f16, int4, 20, 40, 2000));
  check_random_cases(3, 60, [](Case& c) { random_encoded(c, {c.between(1, 2), c.between(5, 100)}); });
}

TEST(EncodedMatMul, DequantizedFirst) {
  check_candidates("dequantized first",
                   encoded(f16, {.code = i8, .group_k = 64, .group_n = 16}, 70, 40, 136));
}

TEST(EncodedMatMul, EveryCodeOnTheTensorCores) {
  // One, two and four groups to a step, whose last step is partly past K.
  constexpr std::int64_t groups[] = {128, 64, 32, 16};
  int turn = 0;
  for (const DType type : {f16, bf16}) {
    for (const DType code : weight_codes) {
      const WeightEncoding encoding{
          .code = code, .scale = type, .group_k = groups[turn % 4], .has_zeros = turn % 3 == 0};
      check_tensor_core_candidates("MMA GEMV", encoded(type, encoding, 1 + turn * 5 % 19, 37, 1184));
      ++turn;
    }
  }
}

TEST(EncodedMatMul, EveryFamilyTakesPairedColumns) {
  const auto gated = [](std::int64_t m) {
    return [m](Case& c) {
      const Value both =
          c.b.emit(op::MatMul{f16, int4}, with_weights(c, c.input(f16, {m, 320}), int4, {320, 44}));
      const Value gate = c.b.slice(both, 1, 0, 22, 2);
      c.finish(c.b.mul(c.b.map(Fn::silu, c.b.add(gate, c.along(gate, 1))), c.b.slice(both, 1, 1, 22, 2)));
    };
  };
  check_candidates("portable GEMV", gated(3));
  check_tensor_core_candidates("MMA GEMV", gated(9));
  check_candidates("dequantized first", gated(70));
}

TEST(EncodedMatMul, OneKernelServesOtherRows) {
  check_random_cases(2, 24, [](Case& c) {
    const Value a = c.input(f16, {c.size(c.pick({2, 12}), c.between(1, 64)), 256});
    finish_matmul(c, a, random_encoding(c, f16), 40);
  });
}

void random_grouped(Case& c, const Dim& m, std::int64_t matrices) {
  const bool is_encoded = c.one_in(2);
  const DType type = is_encoded ? c.pick({f16, f16, bf16, f32}) : c.pick({f16, f16, f32, f64, i32});
  const std::optional encoding = is_encoded ? std::optional(random_encoding(c, type)) : std::nullopt;
  const std::int64_t slots = c.between(1, 3);
  const std::int64_t k = random_k(c);
  const Value a = c.b.broadcast(c.input(type, {m, c.one_in(2) ? 1 : slots, k}), {m, slots, k});
  std::vector<Value> operands = with_weights(c, a, encoding, {matrices, k, c.between(1, 90)});
  const Shape rows = {m, slots};
  operands.push_back(c.input(random_indices(evaluate(rows, c.bindings), matrices, k), rows));
  c.finish(c.random_epilogue(c.b.emit(op::GroupedMatMul{type, encoding}, operands), 2));
}

Recipe experts(const std::optional<WeightEncoding>& encoding, std::int64_t m, std::int64_t matrices) {
  return [=](Case& c) {
    const Value indices = c.input(random_indices({m, 2}, matrices, 1), {m, 2});
    std::vector<Value> operands = with_weights(c, c.input(f16, {m, 2, 640}), encoding, {matrices, 640, 40});
    operands.push_back(indices);
    const Value bias = c.b.gather(c.constant(f16, {matrices, 40}), indices, 0);
    c.finish(c.b.add(c.b.emit(op::GroupedMatMul{f16, encoding}, operands), bias));
  };
}

TEST(GroupedMatMul, FewRows) {
  check_candidates("portable GEMV", experts(std::nullopt, 3, 5));
  check_tensor_core_candidates("MMA GEMV", experts(int4, 3, 5));
  check_random_cases(2, 40, [](Case& c) { random_grouped(c, c.between(1, 3), c.between(1, 9)); });
}

TEST(GroupedMatMul, ManyRows) {
  check_candidates("rows sorted", experts(int4, 50, 5));
  check_candidates("split-K", experts(std::nullopt, 10, 2));
  check_random_cases(3, 40, [](Case& c) { random_grouped(c, c.between(30, 100), c.between(1, 9)); });
}

TEST(GroupedMatMul, MoreMatricesThanTheSortHasThreads) {
  check_candidates("rows sorted", [](Case& c) {
    const Value indices = c.input(random_indices({40, 1}, 600, 1), {40, 1});
    c.finish(
        c.b.emit(op::GroupedMatMul{f32}, {c.input(f32, {40, 1, 8}), c.constant(f32, {600, 8, 8}), indices}));
  });
}

TEST(GroupedMatMul, OneKernelServesOtherRows) {
  check_random_cases(2, 16, [](Case& c) { random_grouped(c, c.size(40, c.between(20, 150)), 4); });
}

TEST(EncodedMatMul, WideIndices) {
  gpu::force_wide_indices = true;
  check_random_cases(1, 8, [](Case& c) { random_encoded(c, {c.pick({1, 20})}); });
  check_random_cases(1, 8, [](Case& c) { random_grouped(c, c.pick({1, 40}), 3); });
  gpu::force_wide_indices = false;
}

}  // namespace
}  // namespace ingot::testing
