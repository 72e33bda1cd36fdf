#include <cmath>

#include "ir/attention.h"
#include "opt/fixture.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

using enum DType;

constexpr double lowest_float = std::numeric_limits<float>::lowest();

class Attention : public ::testing::Test, public Sample {
 protected:
  void make_operands(const Dim& batch, const Dim& queries, const Dim& keys, DType dtype = f32) {
    q = input({batch, 4, queries, 8}, dtype);
    k = input({batch, 4, keys, 8}, dtype);
    v = input({batch, 4, keys, 6}, dtype);
  }
  Value scores() { return b.matmul(q, b.move_axis(k, -1, -2)); }
  Value attend(Value masked) { return b.matmul(softmax(masked), v); }
  /// A cleared row is zero even if a value is not finite.
  Value attend_or_zero(Value masked) {
    const Value p = softmax(masked);
    return b.matmul(b.select(b.map(Fn::is_nan, p), b.scalar(f32, 0), p), finite(v));
  }
  Value choose(Value keep, Value kept, double fill) {
    return b.select(keep, kept, b.scalar(kept.dtype(), fill));
  }
  Value additive(Value keep, double fill) { return choose(keep, b.scalar(f32, 0), fill); }

  /// For two sequences of five keys. The second is masked throughout.
  Value padding() {
    return input(Tensor::from_integers(boolean, {2, 1, 1, 5}, Extents{1, 1, 0, 1, 0, 0, 0, 0, 0, 0}));
  }
  Value triangle(const Dim& rows, const Dim& columns, const Dim& offset) {
    return b.less_equal(b.iota({rows, columns}, 1), b.add(b.iota({rows, columns}, 0), b.size(offset)));
  }

  /// Makes NaN and infinite the keys that `padding` hides from its first sequence.
  void spoil_hidden_keys() {
    const Tensor keys = random_tensor(f32, samples(k.shape()), 1);
    keys.data_as<float>()[2 * 8] = NAN;
    keys.data_as<float>()[4 * 8] = INFINITY;
    k = input(keys);
  }

  const op::Attention& fused() const { return *find("attention").as<op::Attention>(); }
  bool has_mask() const { return find("attention").node->inputs.size() == 4; }
  Value stored_mask() const { return find("attention").input(3).input(0); }

  Value q;
  Value k;
  Value v;
};

TEST_F(Attention, ScalesOnEverySideAreMerged) {
  const Dim batch = size(2);
  const Dim keys = size(5);
  make_operands(batch, size(3), keys);
  const Value turned =
      b.reshape(b.transpose(b.reshape(k, {batch * 4, keys, 8}), {0, 2, 1}), {batch, 4, 8, keys});
  EXPECT_EQ(optimised({attend(b.div(b.matmul(b.mul(q, 0.5), b.mul(turned, 3.0)), 2.0))}), "attention");
  EXPECT_EQ(fused().scale, 0.75);
}

TEST_F(Attention, AHugeAdditiveMaskStaysSmallAndAveragesAMaskedRow) {
  make_operands(2, size(3), 5);
  EXPECT_EQ(optimised({attend_or_zero(b.add(additive(padding(), lowest_float), scores()))}),
            "attention select");
  EXPECT_EQ(stored_mask().shape(), (Shape{2, 1, 1, 5}));
}

TEST_F(Attention, AnInfiniteMaskBecomesBooleanAndAMaskedRowZero) {
  make_operands(2, 3, 5);
  EXPECT_EQ(optimised({attend_or_zero(b.add(scores(), additive(padding(), -infinity)))}), "attention");
  EXPECT_EQ(stored_mask().dtype(), boolean);
  EXPECT_TRUE(fused().zero_nan_rows);
}

TEST_F(Attention, AMaskedRowStaysNaN) {
  make_operands(2, 3, 5);
  EXPECT_EQ(optimised({attend(choose(padding(), scores(), -infinity))}), "attention");
  EXPECT_FALSE(fused().zero_masked_rows || fused().zero_nan_rows);
}

TEST_F(Attention, ReplacedScoresAreForgottenInAMaskedRow) {
  make_operands(2, 3, 5);
  EXPECT_EQ(optimised({attend(b.select(b.map(Fn::bit_not, padding()), b.scalar(f32, -1e4), scores()))}),
            "attention select");
}

TEST_F(Attention, AMaskHidesANaNKeyOnlyIfItReplacesScores) {
  make_operands(2, 3, 5);
  spoil_hidden_keys();
  const Value keep = padding();
  const Value bias = input({4, 3, 5});
  std::vector<Value> outputs;
  const auto fresh = [&] { return b.matmul(input(q.shape()), b.move_axis(k, -1, -2)); };
  for (const double fill : {-infinity, lowest_float, -1e4}) {
    outputs.push_back(attend(choose(keep, fresh(), fill)));
    if (fill == -1e4) continue;
    outputs.push_back(attend(b.add(fresh(), additive(keep, fill))));
    outputs.push_back(attend(choose(keep, b.add(fresh(), bias), fill)));
    outputs.push_back(attend(b.add(choose(keep, fresh(), fill), bias)));
  }
  optimised(outputs);
  EXPECT_EQ(count("attention"), outputs.size());
}

TEST_F(Attention, IsNaNClearsARowWithANaNScore) {
  make_operands(2, 3, 5);
  spoil_hidden_keys();
  EXPECT_EQ(optimised({attend_or_zero(scores())}), "attention");
}

TEST_F(Attention, ScoresCanOutweighASmallFill) {
  make_operands(1, 5, 5);
  const auto huge = [&] { return b.matmul(input(q.shape(), f32, 3e4), b.move_axis(k, -1, -2)); };
  const Value keep = triangle(5, 5, 0);
  optimised({attend(choose(keep, huge(), -1e4)), attend(b.add(huge(), additive(keep, -1e4)))});
  EXPECT_EQ(count("attention"), 2);
}

TEST_F(Attention, AMaskThatACastMakesInfiniteIsLeftAlone) {
  make_operands(2, 3, 5);
  optimised({attend(b.cast(b.cast(choose(padding(), scores(), -1e9), f16), f32))});
  EXPECT_EQ(count("attention"), 0);
}

TEST_F(Attention, SeveralMasksAndALateScaleCombine) {
  make_operands(2, 5, 5);
  // The added mask is huge too, so it hides whatever the scores are.
  for (const Value operand : {q, k}) finite(operand);
  const Value biased = b.mul(b.sub(scores(), input({4, 5, 5})), 0.5);
  optimised(
      {attend(b.add(choose(triangle(5, 5, 0), biased, lowest_float), additive(padding(), lowest_float)))});
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, CompetingSmallFillsAreLeftAlone) {
  make_operands(2, 5, 5);
  optimised({attend(b.add(choose(triangle(5, 5, 0), scores(), -1e4), additive(padding(), -1e4)))});
  EXPECT_EQ(count("attention"), 0);
}

TEST_F(Attention, AConstantTriangleIsCausal) {
  for (const double fill : {-infinity, lowest_float}) {
    for (const int offset : {-2, 0, 1}) {
      Sample s;
      // Keys and values past the diagonal are not read.
      const auto bounded = [&](const Shape& shape) { return s.b.map(Fn::tanh, s.finite(s.input(shape))); };
      const Value keep = s.b.less_equal(s.b.iota({4, 5}, 1), s.b.add(s.b.iota({4, 5}, 0), offset));
      const Value mask = s.b.select(keep, s.b.scalar(f32, 0), s.b.scalar(f32, fill));
      s.optimised({s.b.matmul(s.softmax(s.b.add(s.b.matmul(bounded({4, 3}), bounded({3, 5})), mask)),
                              bounded({5, 2}))});
      // Under a finite fill, a query that sees no key averages them all.
      const bool is_causal = offset >= 0 || fill == -infinity;
      EXPECT_EQ(s.find("attention").as<op::Attention>()->causal_offset,
                is_causal ? std::optional<Dim>(offset) : std::nullopt);
      EXPECT_EQ(s.find("attention").node->inputs.size(), is_causal ? 3 : 4);
    }
  }
}

TEST_F(Attention, AFiniteTriangleStaysIfScoresCanSinkBelowIt) {
  make_operands(1, 3, 3);
  q = input(Tensor::from_doubles(f32, {1, 4, 3, 8}, std::vector<double>(96, 1)));
  // The first query sees only this key, so its weight goes to the hidden ones.
  const Tensor keys = random_tensor(f32, {1, 4, 3, 8}, 1);
  keys.data_as<float>()[0] = -INFINITY;
  k = input(keys);
  optimised({attend(choose(triangle(3, 3, 0), scores(), lowest_float))});
  EXPECT_FALSE(fused().causal_offset);
}

TEST_F(Attention, AFiniteTriangleIsCausalOnlyIfItsFillIsOutOfTheScoresReach) {
  make_operands(1, 3, 3);
  const auto bounded = [&](Value x) { return b.mul(b.map(Fn::tanh, finite(x)), 100.0); };
  q = bounded(q);
  k = bounded(k);
  finite(v);
  const auto filled = [&](double fill) { return attend(b.add(scores(), additive(triangle(3, 3, 0), fill))); };
  const Value near = filled(-1e4);
  // An attention is fused only if it alone reads its scores.
  q = bounded(input(q.shape()));
  optimised({near, filled(-1e9)});
  EXPECT_FALSE(graph.outputs()[0].as<op::Attention>()->causal_offset);
  EXPECT_EQ(graph.outputs()[1].as<op::Attention>()->causal_offset, 0);
}

TEST_F(Attention, OtherWorkOnScoresIsAFunctionWhereTheTargetTakesOne) {
  goals.split_masks = true;
  make_operands(2, 3, 5);
  const Value scaled = b.mul(b.div(scores(), 4.0), input({1}));
  const Value bent = b.sub(scaled, b.max(b.mul(scaled, scaled), input({3, 5})));
  optimised({attend(choose(padding(), b.mul(bent, 2.0), -1e9))});
  EXPECT_EQ(count("matmul"), 0);
  EXPECT_EQ(fused().scale, 0.25);
  EXPECT_EQ(fused().function.terms, 2);
}

TEST_F(Attention, WorkOnScoresThatSomethingElseReadsStaysApart) {
  goals.split_masks = true;
  make_operands(2, 3, 5);
  const Value bent = b.map(Fn::sigmoid, scores());
  optimised({attend(b.mul(bent, input({5}))), bent});
  EXPECT_EQ(count("attention"), 0);
}

TEST_F(Attention, OnlyItsOwnScoresClearARow) {
  make_operands(2, 3, 5);
  const auto cleared_by = [&](Value tested, Value logits) {
    const Value has_any = b.reduce(Combine::max, b.map(Fn::bit_not, b.equal(tested, -infinity)), {3});
    return b.matmul(b.select(b.map(Fn::bit_not, has_any), b.scalar(f32, 0), softmax(logits)), finite(v));
  };
  const Value masked = choose(padding(), scores(), -infinity);
  k = input(k.shape());
  optimised({cleared_by(masked, masked), cleared_by(input({2, 4, 3, 5}), scores())});
  EXPECT_EQ(count("attention"), 1);
  EXPECT_TRUE(fused().zero_masked_rows);
}

TEST_F(Attention, OtherTrianglesAreNotCausal) {
  make_operands(1, 3, 3);
  const Value upper = constant(boolean, {3, 3}, {1, 1, 1, 0, 1, 1, 0, 0, 1});
  const Value banded = constant(boolean, {3, 3}, {1, 0, 0, 1, 1, 0, 0, 1, 1});
  const auto masked_by = [&](Value keep) {
    return b.emit(op::Attention{}, {q, k, v, b.broadcast(keep, {1, 4, 3, 3})});
  };
  optimised({masked_by(upper), masked_by(banded)});
  for (const Value& output : graph.outputs()) EXPECT_FALSE(output.as<op::Attention>()->causal_offset);
}

TEST_F(Attention, ComparedPositionsAreCausalBesidePadding) {
  const Dim queries = size(3);
  make_operands(2, queries, 5);
  const Value keep = b.map(Fn::bit_and, padding(), triangle(queries, 5, 5 - queries));
  EXPECT_EQ(optimised({attend_or_zero(choose(keep, scores(), -infinity))}), "attention");
  EXPECT_EQ(fused().causal_offset, 5 - queries);
  EXPECT_EQ(stored_mask().shape(), (Shape{2, 1, 1, 5}));
}

TEST_F(Attention, ASliceOfACausalBufferIsCausal) {
  const Dim past = size(2);
  const Dim queries = size(3);
  make_operands(1, queries, past + queries);
  for (const Value operand : {q, v}) finite(operand);
  const Value keep = b.slice(b.slice(triangle(16, 16, 0), 0, past, queries), 1, 0, past + queries);
  q = b.map(Fn::tanh, q);
  k = b.map(Fn::tanh, k);
  optimised({attend(choose(keep, scores(), lowest_float))});
  EXPECT_EQ(fused().causal_offset, past);
  EXPECT_FALSE(has_mask());
}

TEST_F(Attention, HeadsFlattenedIntoTheBatchAreRestored) {
  const Dim batch = size(2);
  make_operands(batch, 3, 5);
  const auto flat = [&](Value x) { return b.reshape(x, {batch * 4, x.dim(2), x.dim(3)}); };
  const Value raw = b.reshape(b.matmul(flat(q), b.move_axis(flat(k), -1, -2)), {batch, 4, 3, 5});
  const Value mixed = b.matmul(softmax(flat(b.add(raw, input({batch, 1, 3, 5})))), flat(v));
  EXPECT_EQ(optimised({b.reshape(mixed, {batch, 4, 3, 6})}), "attention");
}

TEST_F(Attention, RepeatedKeyHeadsAreGrouped) {
  const Dim batch = size(2);
  const Dim keys = size(5);
  const auto repeated = [&](const Shape& stored) {
    return b.reshape(b.broadcast(b.reshape(input({batch, 2, keys, 8}), stored), {batch, 2, 2, keys, 8}),
                     {batch, 4, keys, 8});
  };
  q = input({batch, 4, 3, 8});
  k = b.mul(repeated({batch, 2, 1, keys, 8}), 0.5);
  v = repeated({batch, 2, 1, keys, 8});
  const Value grouped = attend(scores());
  // Heads that alternate are not groups.
  k = repeated({batch, 1, 2, keys, 8});
  v = repeated({batch, 1, 2, keys, 8});
  optimised({grouped, attend(scores())});
  EXPECT_EQ(graph.outputs()[0].input(1).dim(1), 2);
  EXPECT_EQ(graph.outputs()[1].input(1).dim(1), 4);
}

TEST_F(Attention, AWideSoftmaxInAHalfModel) {
  tolerance = 2e-3;
  make_operands(2, 3, 5, f16);
  const Value masked = choose(padding(), b.mul(scores(), 0.25), -65504);
  EXPECT_EQ(optimised({b.matmul(b.cast(softmax(b.cast(masked, f32)), f16), v)}), "attention select");
}

TEST_F(Attention, ANaNKeyUnderAnAddedTriangleSpoilsEveryQuery) {
  make_operands(1, 5, 5);
  spoil_hidden_keys();
  finite(v);
  const auto fresh = [&] { return b.matmul(input(q.shape()), b.move_axis(k, -1, -2)); };
  const Value keep = triangle(5, 5, 0);
  optimised({attend(b.add(fresh(), additive(keep, -infinity))), attend(choose(keep, fresh(), -infinity))});
  EXPECT_EQ(attention_text(*graph.outputs()[0].as<op::Attention>()), "scale 1 causal 0 added");
  EXPECT_EQ(attention_text(*graph.outputs()[1].as<op::Attention>()), "scale 1 causal 0");
}

TEST_F(Attention, ASoftcapAndSinks) {
  make_operands(2, 3, 5);
  const Value capped = b.mul(b.map(Fn::tanh, b.div(b.mul(scores(), 0.5), 4.0)), 4.0);
  const Value sinks = b.broadcast(input({1, 4, 1, 1}), {2, 4, 3, 1});
  const Value logits = b.concat({b.add(capped, additive(padding(), -infinity)), sinks}, 3);
  const Value weights = softmax(b.sub(logits, b.reduce(Combine::max, logits, {3})));
  EXPECT_EQ(optimised({b.matmul(b.slice(weights, 3, 0, 5), v)}), "attention reshape");
  EXPECT_EQ(attention_text(fused()), "scale 0.5 softcap 4 sinks");
}

TEST_F(Attention, OneHeadAndABatchOfOne) {
  std::vector<Value> outputs;
  for (const Shape& leading : {Shape{}, Shape{1}, Shape{1, 1}, Shape{1, 4}}) {
    const auto operand = [&](Shape shape, int rows, int columns) {
      shape.insert(shape.end(), {rows, columns});
      return input(shape);
    };
    const Shape shared(leading.size(), 1);
    const Value weights = softmax(b.matmul(operand(leading, 3, 8), operand(shared, 8, 5)));
    outputs.push_back(b.matmul(weights, operand(shared, 5, 6)));
  }
  optimised(outputs);
  EXPECT_EQ(count("attention"), outputs.size());
}

TEST_F(Attention, AGridBiasIsAddedInAnotherShape) {
  make_operands(2, 3, 6);
  goals.split_masks = true;
  const Value grid = b.add(b.reshape(scores(), {8, 3, 2, 3}), input({8, 3, 2, 1}));
  EXPECT_EQ(optimised({attend(b.reshape(b.add(grid, input({8, 3, 1, 3})), {2, 4, 3, 6}))}),
            "attention reshape reshape");
  EXPECT_TRUE(fused().has_grid_bias);
}

TEST_F(Attention, AGridBiasMayRepeatAcrossImages) {
  make_operands(4, 3, 6);
  goals.split_masks = true;
  const Value grid = b.reshape(b.add(input({2, 4, 3, 2, 1}), input({2, 4, 3, 1, 3})), {1, 2, 4, 3, 6});
  optimised({attend(b.add(scores(), b.reshape(b.broadcast(grid, {2, 2, 4, 3, 6}), {4, 4, 3, 6})))});
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, NearMissesAreLeftAlone) {
  make_operands(2, 5, 5);
  const auto fresh_scores = [&] { return b.matmul(input(q.shape()), b.move_axis(k, -1, -2)); };
  const Value shared = softmax(fresh_scores());
  optimised({shared, b.matmul(shared, v), b.matmul(b.emit(op::Softmax{2}, {fresh_scores()}), v),
             attend(b.map(Fn::erf, fresh_scores())), attend(choose(padding(), fresh_scores(), -1))});
  EXPECT_EQ(count("attention"), 0);
}

}  // namespace
}  // namespace ingot::testing
