// The benchmark networks' own layers. ref computes a sample of each result, from a sample of the first
// operand.
#include <cmath>

#include "ref/evaluate.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

struct Sample {
  int axis = 0;
  std::int64_t step = 1;

  /// Ends with the last position, where the tiles have their tails.
  Value of(Case& c, Value x) const {
    const std::int64_t last = x.dim(axis).sample() - 1;
    return c.b.slice(x, axis, last % step, last / step + 1, step);
  }
};

void check_sampled(const Op& op, Sample sample,
                   const std::function<std::vector<Value>(Case&)>& make_operands) {
  check_best([&](Case& c) {
    Case small(0);
    std::vector<Value> operands = make_operands(small);
    operands[0] = sample.of(small, operands[0]);
    small.finish(small.b.emit(op, operands));
    c.expected = ref::evaluate(*small.graph, small.inputs);
    c.finish(sample.of(c, c.b.emit(op, make_operands(c))));
  });
}

void check_linear(DType type, std::int64_t m, std::int64_t n, std::int64_t k) {
  check_sampled(op::MatMul{type == DType::i8 ? DType::i32 : type}, {0, m / 12 + 1}, [=](Case& c) {
    return std::vector{c.input(type, {m, k}), c.b.transpose(c.constant(type, {n, k}), {1, 0})};
  });
}

void check_conv(const Extents& x, std::int64_t outputs, std::int64_t size, std::int64_t stride) {
  op::Conv conv{.result = DType::f16};
  for (const int axis : {2, 3}) conv.window.push_back({size, stride, 1, size / 2, ceil_div(x[axis], stride)});
  check_sampled(conv, {0, 40}, [&](Case& c) {
    return std::vector{c.channels_last(DType::f16, to_shape(x)),
                       c.constant(DType::f16, {outputs, x[1], size, size})};
  });
}

void check_attention(const Extents& shape) {
  check_sampled(op::Attention{.scale = 1 / std::sqrt(static_cast<double>(shape[3]))}, {2, shape[2] / 12 + 1},
                [&](Case& c) {
                  const auto heads = [&](double spread) {
                    return c.laid_out(DType::f16, to_shape(shape), {0, 2, 1, 3}, 0, spread);
                  };
                  return std::vector{heads(3), heads(1), heads(1)};
                });
}

class FullSize : public ::testing::Test {
  void SetUp() override {
    if (!has_real_gpu()) GTEST_SKIP() << "these sizes would take the simulator hours";
  }
};

TEST_F(FullSize, BlockGemms) {
  check_linear(DType::f16, 3600, 6144, 2048);
  check_linear(DType::f16, 3600, 2048, 8192);
}

TEST_F(FullSize, BertGemms) {
  check_linear(DType::f16, 128, 768, 3072);
  check_linear(DType::f16, 4096, 3072, 768);
}

TEST_F(FullSize, Int8Gemm) { check_linear(DType::i8, 4096, 4096, 4096); }

TEST_F(FullSize, ResNetConvolutions) {
  check_conv({64, 64, 56, 56}, 64, 3, 1);
  check_conv({64, 512, 28, 28}, 1024, 1, 2);
  check_conv({1, 512, 7, 7}, 512, 3, 1);
}

TEST_F(FullSize, DetectorConvolution) { check_conv({1, 32, 272, 480}, 32, 3, 2); }

TEST_F(FullSize, BlockAttention) { check_attention({1, 16, 3600, 128}); }

TEST_F(FullSize, BertAttention) { check_attention({32, 12, 128, 64}); }

}  // namespace
}  // namespace ingot::testing
