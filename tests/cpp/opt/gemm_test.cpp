// Paired columns, and activations that are quantized by row.
#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "fixture.h"
#include "support/encoded_weights.h"

namespace ingot::testing {
namespace {

struct Gated : Sample {
  Gated() { goals.paired_columns = true; }

  Value encoded(Value x, const WeightEncoding& encoding, std::int64_t n) {
    std::vector<Value> operands = {x};
    for (const Tensor& tensor : random_encoded_weights(encoding, {x.dim(-1).sample(), n}, ++seed))
      operands.push_back(b.constant(tensor));
    return b.emit(op::MatMul{x.dtype(), encoding}, operands);
  }

  std::uint64_t seed = 0;
};

TEST(PairedColumns, JoinAGateAndItsValue) {
  Gated s;
  const Value x = s.input({s.size(3), 16});
  const auto linear = [&] { return s.b.add(s.b.matmul(x, s.weights({16, 12})), s.weights({12})); };
  const Value gate = s.b.map(Fn::silu, linear());
  EXPECT_EQ(s.optimised({s.b.mul(gate, linear())}), "add add matmul mul silu slice slice");
}

TEST(PairedColumns, InterleaveTheHalvesOfOneProduct) {
  Gated s;
  const Value both = s.b.add(s.b.matmul(s.input({2, 3, 16}), s.weights({16, 24})), s.weights({24}));
  s.optimised({s.b.mul(s.b.slice(both, 2, 0, 12), s.b.map(Fn::gelu, s.b.slice(both, 2, 12, 12)))});
  EXPECT_EQ(s.find("slice").as<op::Slice>()->steps.back(), 2);
  EXPECT_EQ(s.find("slice").input(0), s.find("matmul"));
}

TEST(PairedColumns, JoinCodesUnlessColumnsShareAScale) {
  for (const std::int64_t group_n : {1, 4}) {
    Gated s;
    const WeightEncoding encoding = {.group_n = group_n, .has_zeros = true};
    const Value x = s.input({2, 64});
    const Value gate = s.b.map(Fn::silu, s.encoded(x, encoding, 8));
    s.optimised({s.b.mul(gate, s.encoded(x, encoding, 8))});
    EXPECT_EQ(s.count("matmul"), group_n == 1 ? 1 : 2);
  }
}

TEST(RowScales, ServeOnlyManyRowsThatAllowThem) {
  for (const auto& [rows, allowed] : {std::pair(200, true), {200, false}, {100, true}}) {
    Gated s;
    const bool quantizes = rows == 200 && allowed;
    s.goals.fp8_products = true;
    s.tolerance = quantizes ? 0.08 : 2e-3;
    const WeightEncoding encoding = {.code = DType::f8e4m3fn, .group_k = 64, .rounds_activations = allowed};
    const Value x = s.finite(s.input({rows, 64}, DType::f16));
    const Value gate = s.b.map(Fn::silu, s.encoded(x, encoding, 8));
    s.optimised({s.b.mul(gate, s.encoded(x, encoding, 8))});
    EXPECT_EQ(s.count("matmul"), 1);
    EXPECT_EQ(s.find("matmul").input(0).dtype(), quantizes ? DType::f8e4m3fn : DType::f16);
  }
}

}  // namespace
}  // namespace ingot::testing
