#include "schedule/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <ranges>
#include <set>

#include "ir/builder.h"
#include "schedule/packing.h"
#include "schedule/prologues.h"
#include "support/tensors.h"

namespace ingot {
namespace {

/// These tests check what the planner fuses and copies. The targets' tests check the values that schedules
/// compute.
class Planning : public ::testing::Test {
 protected:
  Value input(Shape shape) { return graph.add_input({DType::f32, std::move(shape)}, "x"); }
  Value weights(const Extents& shape) {
    return b.constant(testing::random_tensor(DType::f32, shape, ++seed));
  }

  Value conv(Value x, std::int64_t channels) {
    const op::Conv conv{{{3, 1, 1, 1, x.dim(2)}, {3, 1, 1, 1, x.dim(3)}}};
    const Value sums = b.emit(conv, {x, weights({channels, x.dim(1).sample(), 3, 3})});
    return b.map(Fn::silu, b.add(sums, weights({channels, 1, 1})));
  }

  /// The operator of each step, or "loop" or "rows".
  std::vector<std::string> plan(std::vector<Value> outputs) {
    graph.set_outputs(std::move(outputs));
    graph.tidy();
    schedule = make_schedule(graph);
    std::vector<std::string> kinds;
    for (const Step& step : schedule.steps)
      kinds.push_back(describe(step).substr(0, describe(step).find(' ')));
    return kinds;
  }

  using Kinds = std::vector<std::string>;
  Graph graph;
  Builder b{graph};
  Schedule schedule;
  int seed = 0;
};

TEST_F(Planning, SplitResidualAndConcatMoveNoBytes) {
  const Value entered = conv(input({graph.symbols()->add_size("batch", 3), 8, 6, 6}), 16);
  const Value half = b.slice(entered, 1, 8, 8);
  const Value joined = b.concat({entered, b.add(half, conv(half, 8))}, 1);
  EXPECT_EQ(plan({conv(joined, 8)}), (Kinds{"loop", "conv", "conv", "conv", "loop"}));
  EXPECT_EQ(schedule.steps[2].inputs[0].buffer, schedule.steps[3].inputs[0].buffer);
  EXPECT_EQ(schedule.steps[2].inputs[0].strides[3], Dim(24));
}

TEST_F(Planning, ConcatsThatGrowShareOneBuffer) {
  std::vector<Value> parts = {input({2, 8, 6, 6})};
  for (int i = 0; i < 4; ++i) {
    const Value all = i == 0 ? parts[0] : b.concat(parts, 1);
    parts.insert(i == 2 ? parts.begin() : parts.end(), conv(all, 8));
  }
  EXPECT_EQ(plan({conv(b.concat(parts, 1), 8)}),
            (Kinds{"loop", "conv", "loop", "conv", "conv", "conv", "conv", "loop"}));
  for (const int step : {4, 5, 6})
    EXPECT_EQ(schedule.steps[step].inputs[0].buffer, schedule.steps[3].inputs[0].buffer);
  EXPECT_EQ(schedule.steps[3].inputs[0].offset, Dim(8));
}

TEST_F(Planning, GathersAlongTwoAxesOfAnImageAreOneLoadInItsLayout) {
  const Value lines =
      b.constant(Tensor::from_integers(DType::i64, {4}, std::vector<std::int64_t>{5, 0, 0, 3}));
  const Value picked = b.gather(b.gather(conv(input({2, 8, 6, 6}), 8), lines, 2), lines, 3);
  EXPECT_EQ(plan({conv(b.map(Fn::abs, picked), 8)}), (Kinds{"loop", "conv", "loop", "conv", "loop"}));
  EXPECT_EQ(schedule.steps[2].fused.shape.back(), Dim(8));
}

TEST_F(Planning, ATransformerBlockIsItsMatrixStepsAndANorm) {
  const Value x = input({2, graph.symbols()->add_size("length", 5), 32});
  const Value normed = b.mul(b.emit(op::Normalize{{2}, true, 1e-5}, {x}), weights({32}));
  const Value qkv = b.add(b.matmul(normed, weights({32, 96})), weights({96}));
  const auto heads = [&](int part) {
    return b.transpose(b.reshape(b.slice(qkv, 2, part * 32, 32), {2, x.dim(1), 4, 8}), {0, 2, 1, 3});
  };
  const Value mixed = b.emit(op::Attention{}, {heads(0), heads(1), heads(2)});
  const Value rows = b.reshape(b.transpose(mixed, {0, 2, 1, 3}), {x.dim(1) * 2, 32});
  const Value projected = b.reshape(b.matmul(rows, weights({32, 32})), x.shape());
  EXPECT_EQ(plan({b.add(x, projected)}), (Kinds{"rows", "matmul", "attention", "matmul"}));
  EXPECT_EQ(schedule.steps[1].inputs[1].strides[0], Dim(1));
  EXPECT_EQ(schedule.buffers[schedule.steps[3].fused.stores[0].view.buffer].kind, Buffer::Kind::output);
}

TEST_F(Planning, SpaceToDepthOfAPaddedImageIsOneLoop) {
  const Value padded =
      b.emit(op::Pad{{0, 0, 1, 1}, {0, 1, 1, 1}}, {input({2, 3, 6, 6}), b.scalar(DType::f32, 0)});
  const Value phases = b.transpose(b.reshape(b.mul(padded, 2.0), {2, 4, 4, 2, 4, 2}), {0, 3, 5, 1, 2, 4});
  const Value pooled = b.reduce(Combine::sum, conv(b.reshape(phases, {2, 16, 4, 4}), 8), {2, 3});
  EXPECT_EQ(plan({pooled}), (Kinds{"loop", "conv", "rows"}));
}

TEST_F(Planning, ArithmeticRunsInTheLoopThatPadsItUnlessItCouldFault) {
  const op::Pad pad = {{0, 1}, {1, 2}};
  const Value normalised = b.div(b.sub(input({3, 6}), weights({3, 1})), weights({3, 1}));
  const Value quotient = b.div(b.cast(input({3, 6}), DType::i32), b.cast(input({3, 6}), DType::i32));
  EXPECT_EQ(plan({b.emit(pad, {normalised, b.scalar(DType::f32, 0)}),
                  b.emit(pad, {quotient, b.scalar(DType::i32, 0)})}),
            (Kinds{"loop", "loop", "loop"}));
  EXPECT_EQ(reads_of(schedule.steps[1]).size(), 3U);
  EXPECT_EQ(schedule.buffers[writes_of(schedule.steps[1])[0]->buffer].kind, Buffer::Kind::output);
}

TEST_F(Planning, OnlyALoopThatFeedsOneConvolutionIsItsPrologue) {
  const Value shared = b.map(Fn::abs, input({2, 8, 6, 6}));
  plan({conv(input({2, 8, 6, 6}), 8), conv(shared, 8), conv(shared, 8)});
  const Dataflow flow(schedule);
  const std::vector<Region> regions = prologue_regions(flow);
  ASSERT_EQ(regions.size(), 1U);
  const Step joined = flow.join(regions[0]).value();
  const Step& conv = main_part(joined);
  EXPECT_EQ(pixel_rank(joined.parts[0].fused, conv.inputs[0]), 2);
  std::set<Buffer::Kind> read;
  for (const View* view : reads_of(joined)) read.insert(schedule.buffers[view->buffer].kind);
  EXPECT_EQ(read, (std::set{Buffer::Kind::input, Buffer::Kind::constant}));
  EXPECT_EQ(writes_of(joined).size(), 1U);
  EXPECT_EQ(work_of(joined, {}).flops, work_of(conv, {}).flops);
  EXPECT_EQ(work_of(joined, {}).bytes, work_of(conv, {}).bytes) << "the image is read once, in either layout";
}

TEST_F(Planning, ARegionKeepsWhatOthersReadAndCannotPutItOff) {
  const Value first = b.matmul(input({5, 8}), weights({8, 8}));
  const Value second = b.matmul(first, weights({8, 8}));
  const Value third = b.matmul(second, weights({8, 8}));
  ASSERT_EQ(plan({b.add(b.matmul(third, weights({8, 8})), first)}), Kinds(4, "matmul"));
  const Dataflow flow(schedule);
  EXPECT_FALSE(flow.join({{0, 2}}));
  EXPECT_EQ(writes_of(flow.join({{0, 1, 2}}).value()).size(), 2U) << "the first result and the third";
  EXPECT_EQ(writes_of(flow.join({{0, 1, 2, 3}}).value()).size(), 1U);
}

TEST_F(Planning, AResidualIsWidenedWhereItIsAdded) {
  const Value narrow = b.cast(b.matmul(input({5, 8}), weights({8, 8})), DType::f16);
  const Value wide = b.cast(narrow, DType::f32);
  const Value branch = b.matmul(narrow, b.cast(weights({8, 8}), DType::f16), DType::f32);
  plan({b.add(wide, branch)});
  const auto first =
      std::ranges::find_if(schedule.steps, [](const Step& step) { return step.op.has_value(); });
  ASSERT_EQ(first->fused.stores.size(), 1U);
  EXPECT_EQ(first->fused.stores[0].view.dtype, DType::f16);
  EXPECT_TRUE(schedule.steps.back().op.has_value());
}

TEST_F(Planning, ReductionsOverTheSameAxesShareALoop) {
  const Value x = b.map(Fn::tanh, input({4, 16, 9}));
  const Value expected = b.reduce(Combine::sum, b.mul(b.emit(op::Softmax{1}, {x}), weights({16, 1})), {1});
  EXPECT_EQ(plan({b.map(Fn::sqrt, b.reshape(expected, {4, 9}))}), Kinds{"rows"});
  EXPECT_EQ(schedule.steps[0].fused.shape, (Shape{4, 9, 16}));
}

TEST_F(Planning, ReductionsOfOneValueReadItOnce) {
  const Value x = b.matmul(input({6, 8}), weights({8, 40}));
  EXPECT_EQ(plan({b.reduce(Combine::min, x, {0}), b.reduce(Combine::max, x, {0}),
                  b.reduce(Combine::sum, b.mul(x, x), {0}), b.reduce(Combine::sum, x, {1})}),
            (Kinds{"matmul", "rows", "rows"}));
  EXPECT_EQ(writes_of(schedule.steps[0]).size(), 1U);
  EXPECT_EQ(reads_of(schedule.steps[1]).size(), 1U);
}

TEST_F(Planning, AValueReadAtShiftedPointsIsComputedOnce) {
  const Value x = b.map(Fn::exp, input({10}));
  EXPECT_EQ(plan({b.add(b.slice(x, 0, 0, 9), b.slice(x, 0, 1, 9))}), (Kinds{"loop", "loop"}));
}

TEST_F(Planning, ALongChainSplitsIntoBoundedLoops) {
  Value x = input({10});
  for (int i = 0; i < 2000; ++i) x = b.map(Fn::sin, x);
  EXPECT_LT(plan({x}).size(), 50U);
  for (const Step& step : schedule.steps) EXPECT_LT(step.fused.instructions.size(), 60U);
}

TEST_F(Planning, AVeryLongChainOfViewsIsOneLoad) {
  Value x = input({4, 4});
  // Each pair is a quarter turn.
  for (int i = 0; i < 12'001; ++i) x = b.slice(b.transpose(x, {1, 0}), 0, 3, 4, -1);
  ASSERT_EQ(plan({x}).size(), 1U);
  const View& load = *reads_of(schedule.steps[0]).at(0);
  EXPECT_EQ(load.offset, 3);
  EXPECT_EQ(load.strides, Shape({-1, 4}));
}

TEST(Packing, PutsEachBufferInTheLowestGap) {
  std::mt19937 random(11);
  const int steps = 77;
  for (const int longest_life : {3, 20, steps}) {
    struct Life {
      int first, last;
      std::int64_t bytes;
    };
    // Sorted both by size and by length of life, so that either greedy order is this one.
    std::vector<Life> lives;
    Schedule schedule{.steps = std::vector<Step>(steps)};
    for (int i = 200; i > 0; --i) {
      const int length = (longest_life - 1) * i / 200;
      const int first = static_cast<int>(random() % (steps - length));
      lives.push_back({first, first + length, std::int64_t{256} * (1 + i / 30)});
      const int buffer = schedule.add_scratch({DType::u8, {lives.back().bytes}}, {0}).buffer;
      for (const int step : {first, first + length}) schedule.steps[step].temporaries.push_back(buffer);
    }
    const Packing packing = pack_scratch(schedule, {});
    std::vector<std::int64_t> live(steps);
    for (std::size_t i = 0; i < lives.size(); ++i) {
      std::int64_t offset = 0;
      const auto collides = [&](std::size_t j) {
        return lives[j].first <= lives[i].last && lives[i].first <= lives[j].last &&
               packing.offsets[j] < offset + lives[i].bytes && offset < packing.offsets[j] + lives[j].bytes;
      };
      while (std::ranges::any_of(std::views::iota(std::size_t{0}, i), collides)) offset += 256;
      ASSERT_EQ(packing.offsets[i], offset) << "buffer " << i;
      for (int step = lives[i].first; step <= lives[i].last; ++step) live[step] += lives[i].bytes;
    }
    EXPECT_EQ(packing.live_by_step, live);
    EXPECT_EQ(packing.live_bytes, std::ranges::max(live));
  }
}

TEST_F(Planning, PackedBuffersOverlapOnlyAlongDependencies) {
  std::mt19937 random(7);
  std::vector<Value> values = {input({4, 64})};
  for (int i = 0; i < 60; ++i) {
    const Value x = values[values.size() - 1 - random() % std::min<std::size_t>(values.size(), 4)];
    values.push_back(
        b.matmul(x, weights({x.dim(1).sample(), 16 * static_cast<std::int64_t>(1 + random() % 8)})));
  }
  std::vector<Value> sums;
  for (const Value& value : values) sums.push_back(b.reduce(Combine::sum, value, {1}));
  plan(sums);
  const Packing packing = pack_scratch(schedule, {});
  EXPECT_LE(packing.live_bytes, packing.bytes);
  EXPECT_LE(packing.bytes, packing.live_bytes * 5 / 4);

  const auto waits = step_dependencies(schedule, packing, {});
  std::vector<std::set<int>> ancestors(waits.size());
  for (std::size_t later = 0; later < waits.size(); ++later) {
    for (const int wait : waits[later]) {
      ancestors[later].insert(wait);
      ancestors[later].insert(ancestors[wait].begin(), ancestors[wait].end());
    }
    const int written = writes_of(schedule.steps[later])[0]->buffer;
    for (std::size_t earlier = 0; earlier < later && packing.offsets[written] >= 0; ++earlier) {
      const int read = reads_of(schedule.steps[earlier])[0]->buffer;
      const auto end_of = [&](int buffer) {
        return packing.offsets[buffer] + schedule.buffers[buffer].bytes.sample();
      };
      if (packing.offsets[read] >= 0 && packing.offsets[read] < end_of(written) &&
          packing.offsets[written] < end_of(read)) {
        EXPECT_TRUE(ancestors[later].contains(earlier))
            << "step " << later << " overwrites what " << earlier << " reads";
      }
    }
  }
}

}  // namespace
}  // namespace ingot
