#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

struct Types {
  DType a;
  DType b;
  DType result;
  Precision precision = Precision::fp32;
};

constexpr Types all_types[] = {
    {DType::f16, DType::f16, DType::f16},
    {DType::f32, DType::f32, DType::f32},
    {DType::u8, DType::i8, DType::i32},
    {DType::f64, DType::f64, DType::f64},
    {DType::f32, DType::f32, DType::f32, Precision::tf32},
    {DType::i64, DType::i64, DType::i64},
    {DType::f8e4m3fn, DType::f8e4m3fn, DType::f32},
    {DType::i8, DType::i8, DType::i32},
    {DType::bf16, DType::bf16, DType::bf16},
    {DType::f16, DType::f16, DType::f32},
    {DType::i8, DType::u8, DType::i32},
    {DType::u8, DType::u8, DType::i32},
    {DType::f8e5m2, DType::f8e5m2, DType::f32},
    {DType::f8e4m3fnuz, DType::f8e4m3fnuz, DType::f32},
    {DType::i8, DType::i8, DType::i8},
    {DType::i16, DType::i16, DType::i16},
    {DType::i32, DType::i32, DType::i32},
    {DType::u64, DType::u64, DType::u64},
};

Types random_types(Case& c) {
  const Types types = all_types[c.one_in(3) ? 0 : c.between(0, std::ssize(all_types) - 1)];
  c.precision = types.precision;
  return types;
}

void random_matmul(Case& c) {
  const Types types = random_types(c);
  const std::int64_t unit = c.pick({1, 2, 16, 16});
  const auto size = [&](std::int64_t most) { return unit * c.between(1, most / unit); };
  const std::int64_t m = size(150);
  const std::int64_t n = size(150);
  const std::int64_t k = size(300);
  Shape a = c.pick<Shape>({{}, {}, {3}, {2, 3}});
  Shape b = c.one_in(2) ? a : Shape{};
  a.insert(a.end(), {m, k});
  b.insert(b.end(), {k, n});
  const Value left = c.awkward_matrix(types.a, a);
  const Value right = c.one_in(3) ? c.constant(types.b, b) : c.awkward_matrix(types.b, b);
  c.finish(c.random_epilogue(c.b.matmul(left, right, types.result), left.rank() - 1));
}

/// A linear layer with a bias and a residual.
Recipe linear(Types types, std::int64_t m, std::int64_t n, std::int64_t k) {
  return [=](Case& c) {
    c.precision = types.precision;
    const Value product = c.b.matmul(c.input(types.a, {m, k}), c.constant(types.b, {k, n}), types.result);
    c.finish(c.b.add(c.b.add(product, c.along(product, 1)), c.input(types.result, {m, n})));
  };
}

TEST(MatMul, RandomSizesStridesTypesAndEpilogues) { check_random_cases(6, 64, random_matmul); }

TEST(MatMul, EveryHalfTile) { check_candidates(" stage", linear(all_types[0], 270, 264, 712)); }

TEST(MatMul, EveryFloatTile) { check_candidates(" stage", linear(all_types[1], 140, 136, 200)); }

TEST(MatMul, Int8IsExactUnderSplitK) { check_candidates("split-K", linear(all_types[2], 20, 40, 2000)); }

TEST(MatMul, SplitKGivesTheSameBitsOnEveryRun) { check_split_repeats(linear(all_types[1], 20, 40, 2000)); }

TEST(MatMul, Tf32RoundsToNearest) {
  // Truncation would take nearly a whole unit in the last place from each operand, which is past the
  // tolerance.
  check_best([](Case& c) {
    c.precision = Precision::tf32;
    const std::vector<double> values(32 * 32, 1 + 0x1.fp-11);
    const Tensor matrix = Tensor::from_doubles(DType::f32, {32, 32}, values);
    c.finish(c.b.matmul(c.input(matrix, {32, 32}), c.b.constant(matrix)));
  });
}

TEST(MatMul, OneKernelServesOtherSizes) {
  check_random_cases(2, 12, [](Case& c) {
    const Dim batch = c.size(2, c.between(1, 3));
    const Dim length = c.size(c.pick({5, 70}), c.between(1, 130));
    const bool shared = c.one_in(2);
    const Value a = c.input(DType::f16, {batch, length, shared ? Dim(520) : length});
    const Value b = shared ? c.constant(DType::f16, {520, 40}) : c.input(DType::f16, {batch, length, length});
    c.finish(c.random_epilogue(c.b.matmul(a, b), 2));
  });
}

TEST(MatMul, WideIndices) {
  gpu::force_wide_indices = true;
  check_random_cases(1, 8, random_matmul);
  gpu::force_wide_indices = false;
}

TEST(Gemv, EveryTeam) { check_candidates("GEMV", linear(all_types[0], 3, 45, 2568)); }

TEST(Gemv, RandomSizesStridesAndTypes) {
  check_random_cases(2, 20, [](Case& c) {
    const Types types = random_types(c);
    const std::int64_t k = c.pick({1, 16}) * c.between(1, 90);
    const Value a = c.awkward_matrix(types.a, {2, c.between(1, 2), k});
    const Value b =
        c.one_in(2) ? c.constant(types.b, {k, c.between(1, 70)}) : c.laid_out(types.b, {2, k, 33}, {0, 2, 1});
    c.finish(c.random_epilogue(c.b.matmul(a, b, types.result), 2));
  });
}

}  // namespace
}  // namespace ingot::testing
