// Rotations as one loop, and products of only the rows that are read.
#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "fixture.h"

namespace ingot::testing {
namespace {

struct Rotating : Sample {
  Rotating() {
    goals.mirrored_loads = true;
    tolerance = 1e-5;
  }

  Value half(Value x, int which) {
    const Dim length = floor_div(x.dim(-1), 2);
    return b.slice(x, x.rank() - 1, length * which, length);
  }
  Value lane(Value x, int which) { return b.slice(x, x.rank() - 1, which, floor_div(x.dim(-1), 2), 2); }
  Value interleaved(Value even, Value odd) {
    Shape column = even.shape();
    column.emplace_back(1);
    Shape whole = even.shape();
    whole.back() *= 2;
    return b.reshape(b.concat({b.reshape(even, column), b.reshape(odd, column)}, even.rank()), whole);
  }
  Value rotated(Value x, Value partners) {
    const Shape table = {x.dim(-2), x.dim(-1)};
    return b.add(b.mul(x, input(table)), b.mul(partners, input(table)));
  }
  Value by_halves(Value x) {
    return rotated(x, b.concat({b.map(Fn::neg, half(x, 1)), half(x, 0)}, x.rank() - 1));
  }
  Value by_pairs(Value x) { return rotated(x, interleaved(b.map(Fn::neg, lane(x, 1)), lane(x, 0))); }
  Value normal(Value x, bool centered) {
    return b.mul(b.emit(op::Normalize{{x.rank() - 1}, centered, 1e-5}, {x}), weights({x.dim(-1).sample()}));
  }
};

TEST(Rotations, NeedNoConcat) {
  Rotating s;
  const Dim length = s.size(5);
  const Value x = s.input({2, 3, length, 12});
  s.optimised({s.by_halves(x), s.by_pairs(x), s.by_halves(s.b.slice(x, 3, 2, 8))});
  EXPECT_EQ(s.count("concat"), 0);
}

TEST(Rotations, MayMultiplyBeforeTheyJoin) {
  for (const bool in_pairs : {false, true}) {
    Rotating s;
    const Value x = s.input({3, 5, 8});
    const Value first = in_pairs ? s.lane(x, 0) : s.half(x, 0);
    const Value second = in_pairs ? s.lane(x, 1) : s.half(x, 1);
    const Value cosine = s.input({5, 4});
    const Value sine = s.input({5, 4});
    const Value real = s.b.sub(s.b.mul(first, cosine), s.b.mul(second, sine));
    const Value imaginary = s.b.add(s.b.mul(second, cosine), s.b.mul(first, sine));
    s.optimised({in_pairs ? s.interleaved(real, imaginary) : s.b.concat({real, imaginary}, 2)});
    EXPECT_EQ(s.count("concat"), 0);
  }
}

TEST(Rotations, TakeInANormOfEachHead) {
  for (const bool centered : {false, true}) {
    Rotating s;
    const auto heads = [&] { return s.b.move_axis(s.normal(s.input({2, 5, 3, 8}), centered), 2, 1); };
    s.optimised({s.by_halves(heads()), s.by_pairs(heads())});
    EXPECT_EQ(s.count("concat") + s.count("normalize"), 0);
  }
}

TEST(Rotations, GoStraightIntoAJoinedSequence) {
  Rotating s;
  const Value text = s.normal(s.input({3, s.size(2), 8}), false);
  const Value image = s.normal(s.input({3, 5, 8}), false);
  s.optimised({s.by_pairs(s.b.concat({text, image}, 1))});
  EXPECT_EQ(s.count("normalize"), 0);
  EXPECT_EQ(s.count("concat"), 1);
  EXPECT_EQ(s.find("concat"), s.graph.outputs()[0]);
}

TEST(Rotations, AreNotSeenWhereLanesChangeTheirOrder) {
  Rotating s;
  const Value x = s.input({3, 8});
  s.optimised({s.b.concat({s.lane(x, 1), s.lane(x, 0)}, 1), s.interleaved(s.half(x, 1), s.half(x, 0)),
               s.b.concat({s.b.slice(x, 1, 4, 3), s.b.slice(x, 1, 0, 3)}, 1)});
  EXPECT_EQ(s.count("concat"), 3);
}

TEST(Rotations, LeaveALongIterationOnPairsAlone) {
  Rotating s;
  const Value start = s.input({3, 8}, DType::f32, 0.1);
  Value real = s.lane(start, 0);
  Value imaginary = s.lane(start, 1);
  for (int i = 0; i < 40; ++i) {
    const Value next = s.b.add(s.b.sub(s.b.mul(real, real), s.b.mul(imaginary, imaginary)), s.lane(start, 0));
    imaginary = s.b.add(s.b.mul(real, imaginary), s.lane(start, 1));
    real = next;
  }
  s.optimised({s.interleaved(real, imaginary)});
  EXPECT_EQ(s.count("concat"), 1);
}

Value last_layer(Sample& s, Value x) {
  const Value mixed = s.b.add(x, s.b.matmul(s.input(x.shape()), s.weights({8, 8})));
  const Value hidden = s.b.matmul(s.b.emit(op::Normalize{{2}, true, 1e-5}, {mixed}), s.weights({8, 16}));
  return s.b.add(mixed, s.b.matmul(s.b.map(Fn::gelu, hidden), s.weights({16, 8})));
}

std::vector<std::int64_t> rows_of_products(const Graph& graph) {
  std::vector<std::int64_t> rows;
  for (const auto& node : graph.nodes()) {
    if (node->as<op::MatMul>()) rows.push_back(node->types[0].shape[1].sample());
  }
  return rows;
}

TEST(UnreadRows, AreNotMultiplied) {
  Sample s;
  const Dim length = s.size(7);
  s.optimised({s.b.slice(last_layer(s, s.input({2, length, 8})), 1, length - 1, 1)});
  EXPECT_EQ(rows_of_products(s.graph), (std::vector<std::int64_t>{1, 1, 1}));
}

TEST(UnreadRows, AreNotAttendedFrom) {
  Sample s;
  const Dim length = s.size(7);
  const Value x = s.input({1, length, 8});
  const Value heads = s.b.transpose(s.b.reshape(x, {1, length, 2, 4}), {0, 2, 1, 3});
  const Value values = s.finite(s.input(heads.shape()));
  const Value mask = s.b.broadcast(s.input({length, length}), {1, 2, length, length});
  const Value attended = s.b.emit(op::Attention{.causal_offset = -1}, {heads, heads, values, mask});
  const Value merged = s.b.reshape(s.b.transpose(attended, {0, 2, 1, 3}), x.shape());
  const Value joined = s.b.concat({merged, s.b.matmul(x, s.weights({8, 16}))}, 2);
  s.optimised({s.b.slice(s.b.matmul(joined, s.weights({24, 8})), 1, 2, length - 2)});
  EXPECT_EQ(rows_of_products(s.graph), (std::vector<std::int64_t>{5, 5}));
  EXPECT_EQ(s.find("attention").dim(2), length - 2);
}

TEST(UnreadRows, StayWhereAnotherReaderOrANormNeedsThem) {
  Sample s;
  const Value twice = last_layer(s, s.input({2, 7, 8}));
  const Value across = s.b.emit(op::Normalize{{1, 2}, true, 1e-5}, {last_layer(s, s.input({2, 7, 8}))});
  s.optimised({s.b.slice(twice, 1, 0, 1), s.b.slice(twice, 1, 1, 1), s.b.slice(across, 1, 0, 1)});
  EXPECT_EQ(rows_of_products(s.graph), std::vector<std::int64_t>(6, 7));
}

}  // namespace
}  // namespace ingot::testing
