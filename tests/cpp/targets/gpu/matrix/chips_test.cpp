// Each family compiles for real chips, which needs no device.
#include "targets/gpu/matrix/cases.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

class ForChip : public ::testing::TestWithParam<const char*> {};

TEST_P(ForChip, EveryFamilyCompiles) {
  Case c(0);
  Builder& b = c.b;
  const auto half = [&](const Shape& shape) { return c.input(DType::f16, shape); };
  const auto conv = [&](std::int64_t groups) {
    const op::Conv op{.window = {{3, 1, 1, 1, 8}, {3, 1, 1, 1, 8}}, .groups = groups, .result = DType::f16};
    return b.emit(
        op, {c.channels_last(DType::f16, {1, 32, 8, 8}), c.constant(DType::f16, {32, 32 / groups, 3, 3})});
  };
  const WeightEncoding encoding{.scale = DType::f16, .has_zeros = true};
  const auto four_bit = [&](std::int64_t rows) {
    return b.emit(op::MatMul{DType::f16, encoding},
                  {half({rows, 256}), c.constant(DType::u8, {32, 128}), half({32, 8}), half({32, 8})});
  };
  const auto experts = [&](std::int64_t rows) {
    return b.emit(op::GroupedMatMul{DType::f16},
                  {half({rows, 2, 64}), c.constant(DType::f16, {4, 64, 32}), c.input(DType::i64, {rows, 2})});
  };
  const Value heads = half({1, 2, 16, 32});
  const Value indices = c.input(DType::i64, {2});
  c.graph->set_outputs(
      {b.matmul(c.input(DType::i8, {32, 64}), c.constant(DType::u8, {64, 32}), DType::i32),
       b.matmul(c.input(DType::f32, {32, 64}), c.input(DType::f32, {64, 32})),
       b.matmul(c.input(DType::f8e4m3fn, {32, 64}), c.constant(DType::f8e4m3fn, {64, 32}), DType::f32),
       conv(1), conv(32), four_bit(1), four_bit(80), experts(1), experts(40),
       b.emit(op::PagedAttention{.sliding_window = 9, .softcap = 3, .has_table = true, .has_sinks = true},
              {half({2, 4, 32}), heads, heads, indices, indices, c.input(DType::i64, {1, 4}),
               c.input(DType::f32, {4})}),
       b.emit(op::Attention{.causal_offset = 0}, {heads, heads, heads, half({1, 2, 16, 16})})});
  c.graph->tidy();

  // A chosen candidate that does not compile is an error, where the tuner would drop it.
  int matrix_steps = 0;
  const gpu::SettingsOverride take_best([&](gpu::Settings& settings) {
    settings.choose = [&](const Step& step, std::span<const gpu::Candidate>) {
      matrix_steps += step.op ? 1 : 0;
      return 0;
    };
  });
  Options options = options_for(GetParam());
  options.precision = Precision::tf32;
  options.kernels = {KernelFamily::portable};
  Counters counters;
  EXPECT_NO_THROW(open_gpu_target(options, counters)->compile(c.graph));
  EXPECT_EQ(matrix_steps, c.graph->outputs().size());
}

TEST_P(ForChip, PagedAttentionKeepsItsPlanForAMillionKeys) {
  Case c(0);
  const Dim tokens = c.size(8192, 8192);
  const Shape table = {c.size(3, 2049), c.size(16, 1 << 16)};
  const auto input = [&](DType type, const Shape& shape) { return c.graph->add_input({type, shape}, "x"); };
  const Value pages = input(DType::bf16, {1 << 17, 32, 16, 128});
  const Value indices = input(DType::i64, {tokens});
  c.graph->set_outputs(
      {c.b.emit(op::PagedAttention{.has_table = true}, {input(DType::bf16, {tokens, 64, 128}), pages, pages,
                                                        indices, indices, input(DType::i64, table)})});
  c.graph->tidy();
  Counters counters;
  open_gpu_target(options_for(GetParam()), counters)->compile(c.graph);
  for (const Guard& guard : c.graph->symbols()->guards())
    EXPECT_TRUE(guard.holds(c.bindings)) << to_string(guard);
}

INSTANTIATE_TEST_SUITE_P(Nvidia, ForChip, ::testing::Values("cuda:sm_80", "cuda:sm_90"));

}  // namespace
}  // namespace ingot::testing
