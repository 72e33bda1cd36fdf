#include <cstdlib>

#include "base/files.h"
#include "ingot/error.h"
#include "opt/fixture.h"
#include "opt/rewrite.h"
#include "ref/evaluate.h"

namespace ingot::testing {
namespace {

using enum DType;

class Simplify : public ::testing::Test, public Sample {
 protected:
  Value indices(const Extents& shape, const std::vector<double>& values) {
    return constant(i64, shape, values);
  }
  Value pad(Value x, const Shape& before, const Shape& after, double fill) {
    return b.emit(op::Pad{before, after}, {x, b.scalar(x.dtype(), fill)});
  }
};

TEST_F(Simplify, ViewsOfAConstantShareItsMemory) {
  const Value w = weights({6, 8, 10});
  const char* memory = w.as<op::Constant>()->value.read().data_as<char>();
  const Value view = b.reshape(b.slice(b.transpose(w, {2, 0, 1}), 0, 1, 4, 2), {2, 2, 48});
  EXPECT_EQ(optimised({b.add(input({2, 2, 48}), view)}), "add");
  EXPECT_EQ(find("constant").as<op::Constant>()->value.read().data(), memory + sizeof(float));
}

TEST_F(Simplify, ConstantsFoldBeforeTheirBroadcast) {
  const Value wide = b.broadcast(weights({5}), {size(3), 5});
  EXPECT_EQ(optimised({b.mul(b.map(Fn::exp, wide), 3.0)}), "");
  EXPECT_EQ(find("constant").shape(), (Shape{1, 5}));
}

TEST_F(Simplify, AFoldThatGrowsMuchIsLeft) {
  EXPECT_EQ(
      optimised({b.add(weights({600, 1}), weights({1, 600})), b.sub(weights({60, 1}), weights({1, 60}))}),
      "add");
}

TEST_F(Simplify, TransposedConstantsAreJoinedAndCast) {
  const Value joined =
      b.concat({b.transpose(weights({3, 7}), {1, 0}), weights({7, 2}), b.full(f32, {7, 1}, 2)}, 1);
  EXPECT_EQ(optimised({b.cast(joined, f16), b.emit_all(op::Sort{false, 3}, {joined})[1]}), "");
}

TEST_F(Simplify, AConstantFaultWaitsForTheRun) {
  graph.set_outputs({b.div(indices({2}, {1, 2}), indices({2}, {1, 0}))});
  optimize(graph, options, goals);
  EXPECT_THROW(ref::evaluate(graph, {}), InputError);
}

TEST_F(Simplify, LargeQuantizedWeightsFoldOnlyForAConvolution) {
  const auto dequantized = [&](const Extents& shape) {
    return b.emit(op::Dequantize{}, {weights(shape, i8, 9), b.full(f32, to_shape(shape), 0.01),
                                     b.full(i8, to_shape(shape), 0)});
  };
  const Value conv = b.emit(op::Conv{{{.output = 1}}}, {input({1, 640, 1}), dequantized({640, 640, 1})});
  EXPECT_EQ(optimised({conv, b.matmul(input({1, 640}), dequantized({640, 640}))}), "conv matmul");
  EXPECT_TRUE(find("conv").input(1).as<op::Constant>());
  EXPECT_TRUE(find("matmul").as<op::MatMul>()->encoding);
}

TEST_F(Simplify, ARepeatingConstantBecomesABroadcast) {
  EXPECT_EQ(optimised({b.add(input({2, 3}), constant(f32, {2, 3}, {1, 2, 3, 1, 2, 3}))}), "add");
  EXPECT_EQ(find("constant").shape(), (Shape{1, 3}));
}

TEST_F(Simplify, ViewsMerge) {
  const Dim n = size(5);
  const Value x = input({n, 4, 6});
  const Value back = b.transpose(b.transpose(x, {2, 0, 1}), {1, 2, 0});
  const Value sliced = b.slice(b.slice(x, 2, 5, 6, -1), 2, 1, 3, 2);
  const Value reshaped = b.transpose(b.reshape(b.reshape(x, {n * 4, 6}), {n, 1, 24}), {1, 0, 2});
  EXPECT_EQ(optimised({back, sliced, reshaped}), "reshape slice");
}

TEST_F(Simplify, TransposesMergeAcrossAReshape) {
  const Dim batch = size(2);
  const Dim keys = size(5);
  const Value heads = b.transpose(b.reshape(input({batch, keys, 12}), {batch, keys, 3, 4}), {0, 2, 1, 3});
  const Value turned = b.transpose(b.reshape(heads, {batch * 3, keys, 4}), {0, 2, 1});
  EXPECT_EQ(optimised({b.move_axis(b.reshape(turned, {batch, 3, 4, keys}), -1, -2)}), "reshape transpose");
}

TEST_F(Simplify, AShuffleIsNotMerged) {
  const Value shuffled = b.transpose(b.reshape(b.transpose(input({4, 6}), {1, 0}), {4, 6}), {1, 0});
  EXPECT_EQ(optimised({shuffled}), "reshape transpose transpose");
}

TEST_F(Simplify, RepeatsOnTwoAxesShareOneBroadcast) {
  const Dim n = size(3);
  const Value rows = b.reshape(b.broadcast(input({n, 1, 4}), {n, 2, 4}), {n * 2, 4, 1});
  EXPECT_EQ(optimised({b.reshape(b.broadcast(rows, {n * 2, 4, 3}), {n * 2, 12})}), "reshape reshape");
  EXPECT_EQ(count("broadcast"), 1);
}

TEST_F(Simplify, NeutralOperandsGo) {
  const Value x = input({size(3), 2});
  const Value flag = b.less(x, 0.0);
  const Value same = b.min(b.map(Fn::neg, b.map(Fn::neg, b.div(b.add(-0.0, b.mul(1.0, x)), 1.0))), infinity);
  const Value chosen = b.select(b.full(boolean, x.shape(), 0), b.map(Fn::exp, x), same);
  EXPECT_EQ(optimised({chosen, b.map(Fn::bit_and, flag, 1.0),
                       b.select(b.map(Fn::bit_not, flag), x, b.scalar(f32, 2))}),
            "less select");
}

TEST_F(Simplify, IdentitiesThatFailForSpecialValuesAreNotUsed) {
  const Value x = input(Tensor::from_doubles(f32, {3}, std::vector{-infinity, 4.0, infinity}));
  EXPECT_EQ(optimised({b.mul(x, 0.0), b.sub(x, x), b.sub(0.0, x), b.min(x, 3e38),
                       b.map(Fn::bit_and, input({4}, i32), 1.0)}),
            "bit_and min mul sub sub");
}

TEST_F(Simplify, PowersAndQuotientsBecomeProducts) {
  const Value x = b.map(Fn::exp, input({9}));
  EXPECT_EQ(optimised({b.map(Fn::pow, x, 2.0), b.div(x, 4.0), b.div(1.0, b.map(Fn::sqrt, x))}),
            "exp mul mul rsqrt");
}

TEST_F(Simplify, AQuotientByANumberWithNoExactReciprocalStays) {
  // In float32, 41 * (1 / 41) is just below 1.
  const Value x = input(Tensor::from_doubles(f32, {2}, std::vector{41.0, 82.0}));
  EXPECT_EQ(optimised({b.div(x, 41.0), b.div(input({5}, i32), 4.0)}), "div div");
}

TEST_F(Simplify, ZeroIsAddedToAllButASum) {
  const Value x = input({3, 8});
  const Value norm = b.emit(op::Normalize{{1}, true, 1e-5}, {x});
  EXPECT_EQ(optimised({b.add(x, 0.0), b.add(b.matmul(x, weights({8, 2})), 0.0), b.add(norm, 0.0)}),
            "add matmul normalize");
}

TEST_F(Simplify, OnlyExactCastsMerge) {
  const Value exact = b.cast(b.cast(input({9}, f16), f32), f16);
  const Value rounding = b.cast(b.cast(input({9}), f16), f32);
  const Value wrapping = b.cast(b.cast(input({9}, i32), u8), i64);
  const Value saturating = b.cast(b.cast(input({9}, i8), f32), u64);
  optimised({exact, rounding, wrapping, saturating, b.cast(b.cast(input({9}, u8), i32), f32)});
  EXPECT_EQ(count("cast"), 7);
}

TEST_F(Simplify, EvenlySpacedIndicesBecomeASlice) {
  const Value x = input({size(3), 8});
  EXPECT_EQ(
      optimised({b.gather(x, indices({}, {5}), 1), b.gather(x, indices({2, 2}, {7, 5, 3, 1}), 1),
                 b.gather(x, indices({3}, {0, 1, 3}), 1), b.gather(x, indices({2, 2}, {0, 2, 1, 3}), 1)}),
      "gather gather reshape reshape slice slice");
}

TEST_F(Simplify, GatheringEveryPositionIsNothing) {
  const Shape shape = {size(3), size(4)};
  const Value all = b.add(b.mul(b.iota(shape, 0), b.size(shape[1])), b.iota(shape, 1));
  const Value flat = b.reshape(input(shape), {shape[0] * shape[1]});
  const Value visible = b.less_equal(0.0, b.iota(shape, 0));
  EXPECT_EQ(
      optimised({b.select(visible, b.gather(flat, b.checked_index(all, flat.dim(0)), 0), b.scalar(f32, 0))}),
      "");
}

TEST_F(Simplify, OnlyChecksThatCannotFailGo) {
  const Value any = b.map(Fn::abs, input({6}, i64));
  const Value clamped = b.min(b.max(any, 0.0), 9.0);
  const Value positions = b.iota({size(4)}, 0);
  optimised({b.checked_index(clamped, 10), b.checked_index(input({6}, u8), 256),
             b.checked_index(b.checked_index(any, 20), 30), b.checked_index(clamped, 9),
             b.checked_index(b.min(any, 9.0), 10), b.checked_index(positions, 8)});
  EXPECT_EQ(count("check_index"), 4);
}

TEST_F(Simplify, ASliceReadsThePartThatItLiesIn) {
  const Dim past = size(4);
  const Value joined = b.concat({input({past, 2}), input({3, 2}), input({2, 2})}, 0);
  EXPECT_EQ(optimised({b.slice(joined, 0, past, 3), b.slice(joined, 0, past + 2, 2, -2)}), "slice");
}

TEST_F(Simplify, ASliceAcrossPartsDropsTheOthers) {
  EXPECT_EQ(optimised({b.slice(b.concat({input({3}), input({3}), input({3})}, 0), 0, 4, 4)}), "concat slice");
  EXPECT_EQ(find("concat").dim(0), 6);
}

TEST_F(Simplify, ChunksRejoinInAConcat) {
  const Value x = input({size(2), 8});
  const Value right = b.slice(x, 1, 4, 4);
  const Value joined = b.concat({b.concat({b.map(Fn::exp, right), b.slice(x, 1, 0, 4)}, 1), right, right}, 1);
  EXPECT_EQ(optimised({joined}), "concat exp slice");
  EXPECT_EQ(find("concat").node->inputs.size(), 3);
  EXPECT_TRUE(find("concat").input(1).as<op::Input>());
}

TEST_F(Simplify, ZeroPaddingMovesIntoAConvolution) {
  const Value x = input({1, 2, size(5), 6});
  const Shape none = {0, 0, 0, 0};
  optimised({conv(pad(pad(x, {0, 0, 2, 0}, none, 0), {0, 0, 0, 1}, {0, 0, 1, 3}, 0), 3, 3, 2, 1),
             conv(pad(x, {0, 0, 1, 1}, none, 1), 3, 3), conv(pad(x, {0, 1, 1, 1}, none, 0), 3, 3)});
  EXPECT_EQ(count("pad"), 2);
}

TEST_F(Simplify, PaddingMovesBeforeACastIfTheFillCan) {
  optimised({pad(b.cast(input({4}, u8), f32), {1}, {2}, 7), pad(b.cast(input({4}, u8), f32), {1}, {2}, 0.5)});
  EXPECT_TRUE(graph.outputs()[0].as<op::Cast>());
  EXPECT_TRUE(graph.outputs()[1].as<op::Pad>());
}

TEST_F(Simplify, LoopBodiesAreOptimised) {
  const auto body = std::make_shared<Graph>(graph.symbols());
  Builder inner(*body);
  body->add_input({i64, {}}, "turn");
  const Value state = body->add_input({f32, {4}}, "state");
  body->set_outputs(
      {inner.scalar(boolean, 1), inner.mul(inner.mul(state, 1.0), inner.map(Fn::sigmoid, state))});
  body->tidy();
  EXPECT_EQ(optimised({b.emit(op::Loop{body, 1, 0}, {b.size(3), b.scalar(boolean, 1), input({4})})}), "loop");
  EXPECT_TRUE(body->outputs()[1].is(Fn::silu));
  EXPECT_TRUE(body->outputs()[1].input(0).as<op::Input>());
}

TEST_F(Simplify, AVeryDeepGraphIsRewritten) {
  const int depth = std::getenv("INGOT_TEST_SLOW") != nullptr ? 20'000 : 1'000;
  Value x = input({2, 3});
  for (int i = 0; i < depth; ++i) {
    x = b.map(Fn::sin, b.map(Fn::neg, b.map(Fn::neg, b.transpose(b.transpose(x, {1, 0}), {1, 0}))));
  }
  optimised({x});
  EXPECT_EQ(graph.nodes().size(), depth + 1);
}

TEST_F(Simplify, RulesThatUndoEachOtherAreReported) {
  const opt::Rule swap = [](Builder& builder, Value value) {
    return value.is(Fn::add) ? opt::Replacement(builder.add(value.input(1), value.input(0))) : std::nullopt;
  };
  graph.set_outputs({b.add(input({2}), input({2}))});
  graph.tidy();
  EXPECT_THROW(opt::rewrite(graph, {swap}), InternalError);
}

TEST_F(Simplify, EachPassIsDumped) {
  options.dump = std::filesystem::path(::testing::TempDir()) / "ingot_optimiser_dump";
  const Value x = input({2});
  optimised({b.mul(x, b.map(Fn::sigmoid, x))});
  EXPECT_NE(read_file(options.dump / "pass2_simplify.txt").find("sigmoid"), std::string::npos);
  EXPECT_NE(read_file(options.dump / "pass3_recognise.txt").find("silu"), std::string::npos);
  std::filesystem::remove_all(options.dump);
}

}  // namespace
}  // namespace ingot::testing
