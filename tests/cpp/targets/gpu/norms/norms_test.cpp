// Norms and rotations that run inside the GEMMs and convolutions around them.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/format.h"
#include "ir/builder.h"
#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "schedule/epilogue_extras.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

/// What became of a graph's steps.
struct Census {
  int loops = 0;
  int row_norms = 0;
  int group_norms = 0;
  int head_loops = 0;
  std::string candidates;
};

class Case {
 public:
  explicit Case(DType type = DType::f16) : type(type) {}

  /// Kernels are chosen for `sample`, and run on `actual`.
  Dim symbol(std::int64_t sample, std::int64_t actual) {
    bindings_.push_back(actual);
    return graph_->symbols()->add_size(text("n{}", bindings_.size()), sample);
  }

  Value input(const Shape& shape) {
    inputs.push_back(random_tensor(type, evaluate(shape, bindings_), ++seed_));
    return graph_->add_input({type, shape}, text("x{}", seed_));
  }

  Value constant(const Extents& shape, double spread = 1) {
    return b.constant(random_tensor(type, shape, ++seed_, spread));
  }

  Value linear(Value x, std::int64_t columns) {
    const std::int64_t k = x.dim(-1).sample();
    return b.add(b.matmul(x, constant({k, columns}, 1 / std::sqrt(k))), constant({columns}));
  }

  Value norm(Value x, bool centered) { return b.emit(op::Normalize{{x.rank() - 1}, centered, 1e-6}, {x}); }
  Value layer_norm(Value x) {
    const Extents row = {x.dim(-1).sample()};
    return b.add(b.mul(norm(x, true), constant(row, 1.5)), constant(row));
  }

  /// Of x [images, spatial..., channels], and likewise its result.
  Value conv(Value x, std::int64_t filters, std::int64_t taps, std::int64_t groups = 1,
             std::int64_t dilation = 1) {
    op::Conv conv = {.groups = groups, .result = type};
    Extents shape = {filters, x.dim(-1).sample() / groups};
    std::int64_t k = shape[1];
    for (int axis = 1; axis + 1 < x.rank(); ++axis) {
      conv.window.push_back({taps, 1, dilation, taps / 2 * dilation, x.dim(axis)});
      shape.push_back(taps);
      k *= taps;
    }
    const Value sums = b.emit(conv, {b.move_axis(x, -1, 1), constant(shape, 1 / std::sqrt(k))});
    return b.add(b.move_axis(sums, 1, -1), constant({filters}));
  }

  /// With a gain, a shift for each image and channel, and SiLU.
  Value group_norm(Value x, std::int64_t groups) {
    const Dim& channels = x.shape().back();
    const Shape pixels = {x.dim(0), product(std::span(x.shape()).subspan(1, x.rank() - 2)), channels};
    const Value grouped = b.reshape(x, {pixels[0], pixels[1], groups, floor_div(channels, groups)});
    const Value normal = b.reshape(b.emit(op::Normalize{{1, 3}, true, 1e-5}, {grouped}), pixels);
    return b.map(Fn::silu,
                 b.add(b.mul(normal, constant({channels.sample()})), input({pixels[0], 1, channels})));
  }

  /// Settles the graph, and its results by `ref`. The optimiser is needed to spell rotations.
  void finish(const std::vector<Value>& outputs, bool optimizes = false) {
    graph_->set_outputs(outputs);
    graph_->tidy();
    expected_ = ref::evaluate(*graph_, inputs, bindings_);
    if (optimizes) optimize(*graph_, {}, {.paired_columns = true, .mirrored_loads = true});
  }

  /// Compiles for a target, with the first candidate that has `wanted` in its name, or else the first.
  Census census(const std::string& target, const std::string& wanted = "") const {
    Census found;
    const gpu::SettingsOverride choose([&](gpu::Settings& settings) {
      settings.choose = [&](const Step& step, std::span<const gpu::Candidate> candidates) {
        found.loops += !step.op && step.parts.empty() ? 1 : 0;
        if (step.extras) {
          found.row_norms += step.extras->row_moments ? 1 : 0;
          found.group_norms += step.extras->group_moments ? 1 : 0;
          found.head_loops += static_cast<int>(step.extras->head_loops.size());
        }
        const auto is_wanted = [&](const gpu::Candidate& one) {
          return one.name.find(wanted) != std::string::npos;
        };
        const auto chosen =
            (std::ranges::find_if(candidates, is_wanted) - candidates.begin()) % std::ssize(candidates);
        found.candidates += candidates[chosen].name + "\n";
        return static_cast<int>(chosen);
      };
    });
    Counters counters;
    open_gpu_target(options_for(target), counters)->compile(graph_);
    return found;
  }
  Census census() const { return census(available_gpu_targets().front()); }

  /// On a GPU, with a spread of the candidates, or all that have `only` in their names. The simulator takes
  /// the cost model's.
  ::testing::AssertionResult agrees(double tolerance, const std::string& only = "") const {
    for (const std::string& target : available_gpu_targets()) {
      const bool is_real = !target.starts_with("sim");
      const auto is_drawn = [&](const gpu::Candidate& candidate) {
        if (!only.empty()) return candidate.name.find(only) != std::string::npos;
        const int every = candidate.family == KernelFamily::portable ? 32 : 6;
        return !is_real || std::hash<std::string>()(candidate.name) % every == seed_ % every;
      };
      auto result = check_against(expected_, graph_, options_for(target), inputs, bindings_, tolerance,
                                  {.every_candidate = is_real, .filter = is_drawn});
      if (!result) return result;
    }
    return ::testing::AssertionSuccess();
  }

  DType type;
  std::vector<Tensor> inputs;

 private:
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  std::vector<std::int64_t> bindings_;
  std::vector<Tensor> expected_;
  std::uint64_t seed_ = 0;

 public:
  Builder b{*graph_};
};

void fill_row(const Tensor& halves, std::int64_t row, double value) {
  const std::int64_t length = halves.shape().back();
  const Tensor one = Tensor::from_doubles(halves.dtype(), {}, {&value, 1});
  std::fill_n(halves.data_as<std::uint16_t>() + row * length, length, *one.data_as<std::uint16_t>());
}

void post_norm_block(Case& c) {
  const Value x = c.input({c.symbol(512, 150), 320});
  const Value first = c.layer_norm(c.b.add(c.linear(x, 320), x));
  const Value hidden = c.b.map(Fn::gelu, c.linear(first, 296));
  c.finish({c.linear(c.layer_norm(c.b.add(c.linear(hidden, 320), first)), 264)});
}

TEST(RowNorms, PostNormBlockHasNoPasses) {
  Case c;
  post_norm_block(c);
  EXPECT_EQ(c.census().loops, 0);
  EXPECT_TRUE(c.agrees(2e-3));
}

TEST(RowNorms, RmsNormBeforeAGateKeepsItsResidual) {
  Case c(DType::bf16);
  const Value x = c.linear(c.input({2, 67, 520}), 320);
  const Value y = c.b.mul(c.norm(x, false), c.constant({320}));
  c.finish({c.b.add(c.b.mul(c.b.map(Fn::silu, c.linear(y, 320)), c.linear(y, 320)), x)}, /*optimizes=*/true);
  EXPECT_EQ(c.census().row_norms, 1);
  EXPECT_TRUE(c.agrees(1.2e-2));
}

TEST(RowNorms, LargeMeansEqualValuesAndNanStayInTheirRows) {
  Case c;
  const Value x = c.input({70, 320});
  const Value offset = c.input({70, 320});
  // Rows of equal values, of zeros, of NaN and near the end of the range.
  for (const int row : {3, 4}) fill_row(c.inputs[0], row, 0);
  fill_row(c.inputs[1], 3, 0.3);
  fill_row(c.inputs[1], 4, 0);
  fill_row(c.inputs[1], 5, std::numeric_limits<double>::quiet_NaN());
  const Value sums = c.b.matmul(x, c.constant({320, 320}, 0.05));
  const Value huge = c.b.mul(c.b.add(c.linear(x, 320), 0.5), 8000.0);
  // The mean is 20 times the spread. `ref` rounds the sum too, and these two errors make up the tolerance.
  const Value shifted = c.b.add(c.b.matmul(x, c.constant({320, 320}, 0.05)), c.b.add(offset, 28.0));
  std::vector<Value> outputs;
  for (const Value value : {c.b.add(sums, offset), huge, shifted})
    outputs.push_back(c.linear(c.layer_norm(value), 264));
  c.finish(outputs);
  EXPECT_EQ(c.census().row_norms, 3);
  EXPECT_TRUE(c.agrees(9e-3));
}

TEST(RowNorms, ANormThatOthersReadStays) {
  Case c;
  const Value y = c.layer_norm(c.linear(c.input({128, 520}), 320));
  c.finish({c.linear(y, 264), c.b.reduce(Combine::max, y, {0})});
  EXPECT_EQ(c.census().row_norms, 0);
}

/// RoPE of x [tokens, heads, size], whose lanes are its halves or its even and odd places.
Value rotated(Builder& b, Value x, Value cos, Value sin, bool is_interleaved) {
  const Dim half = floor_div(x.dim(2), 2);
  Value turned;
  if (is_interleaved) {
    const Value pairs = b.reshape(x, {x.dim(0), x.dim(1), half, 2});
    turned =
        b.reshape(b.concat({b.map(Fn::neg, b.slice(pairs, 3, 1, 1)), b.slice(pairs, 3, 0, 1)}, 3), x.shape());
  } else {
    turned = b.concat({b.map(Fn::neg, b.slice(x, 2, half, half)), b.slice(x, 2, 0, half)}, 2);
  }
  return b.add(b.mul(x, cos), b.mul(turned, sin));
}

/// Queries, keys and values, with 3, 1 and 1 heads.
std::vector<Value> projected(Case& c, Value x, std::int64_t size, bool has_norm) {
  const Value all = c.b.reshape(c.linear(x, 5 * size), {x.dim(0), 5, size});
  std::vector<Value> parts = {c.b.slice(all, 1, 0, 3), c.b.slice(all, 1, 3, 1), c.b.slice(all, 1, 4, 1)};
  for (int i = 0; i < 2 && has_norm; ++i) parts[i] = c.b.mul(c.norm(parts[i], i == 1), c.constant({size}));
  return parts;
}

void decoder_heads(Case& c) {
  const Dim tokens = c.symbol(1024, 139);
  const std::vector<Value> qkv = projected(c, c.layer_norm(c.linear(c.input({tokens, 520}), 320)), 64, false);
  const Value cos = c.input({tokens, 1, 64});
  const Value sin = c.input({tokens, 1, 64});
  // The values are read where the GEMM has left them.
  const Value mixed = c.b.matmul(c.b.reshape(qkv[2], {tokens, 64}), c.constant({64, 8}, 0.1));
  c.finish({rotated(c.b, qkv[0], cos, sin, false), rotated(c.b, qkv[1], cos, sin, false), mixed},
           /*optimizes=*/true);
}

TEST(HeadLoops, RotateHalvesAfterANorm) {
  Case c;
  decoder_heads(c);
  EXPECT_EQ(c.census().head_loops, 2);
  EXPECT_TRUE(c.agrees(2e-3));
}

void joined_heads(Case& c) {
  const std::vector<Value> words = projected(c, c.input({c.symbol(4096, 45), 264}), 128, true);
  const std::vector<Value> pixels = projected(c, c.input({c.symbol(4096, 130), 264}), 128, true);
  std::vector<Value> joined;
  for (int i = 0; i < 3; ++i) joined.push_back(c.b.concat({words[i], pixels[i]}, 0));
  const Value cos = c.input({joined[0].dim(0), 1, 128});
  const Value sin = c.input({joined[0].dim(0), 1, 128});
  c.finish({rotated(c.b, joined[0], cos, sin, true), rotated(c.b, joined[1], cos, sin, true), joined[2]},
           /*optimizes=*/true);
}

TEST(HeadLoops, NormaliseRotatePairsAndJoinSequences) {
  Case c;
  joined_heads(c);
  EXPECT_EQ(c.census().loops, 0);
  EXPECT_TRUE(c.agrees(2e-3));
}

TEST(HeadLoops, JoinSequencesThatAreNotRotated) {
  Case c;
  const Value words = c.linear(c.input({2, c.symbol(2048, 21), 264}), 288);
  const Value pixels = c.linear(c.input({2, c.symbol(2048, 70), 264}), 288);
  std::vector<Value> joined;
  for (int i = 0; i < 3; ++i)
    joined.push_back(c.b.concat({c.b.slice(words, 2, 96 * i, 96), c.b.slice(pixels, 2, 96 * i, 96)}, 1));
  c.finish(joined, /*optimizes=*/true);
  EXPECT_EQ(c.census().head_loops, 6);
  EXPECT_TRUE(c.agrees(2e-3));
}

TEST(HeadLoops, APaddedOperandDiffersBetweenHeads) {
  Case c;
  const Value y = c.linear(c.input({256, 264}), 128);
  const Value of_rows = c.b.broadcast(c.input({256, 1}), {256, 40});
  const Value padded = c.b.emit(op::Pad{{0, 0}, {0, 24}}, {of_rows, c.b.scalar(c.type, 0)});
  c.finish({c.b.add(c.b.slice(y, 1, 0, 64), padded), c.b.map(Fn::neg, c.b.slice(y, 1, 64, 64))});
  EXPECT_TRUE(c.agrees(2e-3));
}

TEST(HeadLoops, ColumnsThatOthersReadAreStored) {
  Case c;
  const Dim tokens = c.symbol(2048, 40);
  const std::vector<Value> qkv = projected(c, c.input({tokens, 264}), 64, false);
  const Value cos = c.input({tokens, 1, 64});
  const Value mixed = c.b.matmul(c.b.reshape(qkv[1], {tokens, 64}), c.constant({64, 8}, 0.1));
  c.finish({rotated(c.b, qkv[0], cos, cos, false), rotated(c.b, qkv[1], cos, cos, false), mixed},
           /*optimizes=*/true);
  EXPECT_EQ(c.census().head_loops, 1);
  EXPECT_TRUE(c.agrees(2e-3));
}

void normed_image(Case& c) {
  const Value x = c.input({1, c.symbol(256, 13), c.symbol(256, 21), 32});
  c.finish({c.group_norm(c.conv(x, 120, 3), 12), c.group_norm(c.b.add(c.conv(x, 64, 3), 20.0), 4)});
}

TEST(GroupNorms, AConvolutionLeavesTheirStatistics) {
  Case c;
  normed_image(c);
  EXPECT_EQ(c.census().group_norms, 2);
  // `ref` rounds the sums once more, at a mean of 14 times their spread.
  EXPECT_TRUE(c.agrees(4e-3));
}

TEST(GroupNorms, TilesThatStraddleImagesKeepThemApart) {
  for (const std::int64_t length : {23, 301}) {
    Case c;
    const Value x = c.input({5, c.symbol(30000, length), 32});
    c.inputs[0].data_as<std::uint16_t>()[2 * length * 32] = 0xffff;
    c.finish({c.group_norm(c.conv(x, 136, 3), 136)});
    // Only Hopper's tiles may straddle.
    const Census census = c.census("cuda:sm_90", "hopper 128x");
    EXPECT_EQ(census.group_norms, 1);
    EXPECT_EQ(census.candidates.find("then moments"), std::string::npos) << census.candidates;
    EXPECT_TRUE(c.agrees(2e-3));
  }
}

void patched_images(Case& c) {
  const Value x = c.input({3, c.symbol(256, 70), c.symbol(256, 75), 32});
  c.finish({c.group_norm(c.conv(x, 72, 3), 18)});
}

void frames_of_one_clip(Case& c) {
  const Value frames = c.conv(c.input({3, c.symbol(512, 20), c.symbol(512, 25), 32}), 72, 3);
  c.finish({c.group_norm(c.b.reshape(frames, {1, 3 * frames.dim(1), frames.dim(2), 72}), 18)});
}

void layers_apart(Case& c) {
  const Value volume = c.conv(c.input({1, 3, c.symbol(512, 20), c.symbol(512, 25), 32}), 32, 3);
  c.finish({c.group_norm(c.b.reshape(volume, {3, volume.dim(2), volume.dim(3), 32}), 8)});
}

void small_norms(Case& c) {
  c.finish({c.group_norm(c.input({2, 1001, 320}), 32), c.group_norm(c.input({3, 50, 72}), 72),
            c.group_norm(c.b.add(c.input({1, 9000, 64}), c.input({1, 9000, 64})), 2)});
}

void few_rows(Case& c) {
  const Value x = c.input({c.symbol(256, 200), 1536});
  const Value image = c.input({2, 7, 9, 256});
  c.finish(
      {c.b.mul(c.linear(x, 384), c.b.map(Fn::silu, c.linear(x, 384))), c.b.add(c.conv(image, 256, 3), image)},
      /*optimizes=*/true);
}

void long_windows(Case& c) {
  const Value x = c.input({2, c.symbol(500, 301), 96});
  c.finish({c.b.add(c.b.map(Fn::gelu, c.conv(x, 96, 32, 2)), x), c.conv(x, 96, 7, 6, 3)});
}

TEST(OnHopper, ItsOwnKernelsAgree) {
  const std::string target = available_gpu_targets().front();
  for (const auto& [build, name] :
       {std::pair(&small_norms, "slabs"), std::pair(&few_rows, "slices"), std::pair(&few_rows, "96 w2b1"),
        std::pair(&long_windows, "lines of"), std::pair(&patched_images, "by 64 w3"),
        std::pair(&patched_images, "by 32 w4"), std::pair(&frames_of_one_clip, "by 32 w"),
        std::pair(&layers_apart, "by 32 w")}) {
    if (target != "cuda") GTEST_SKIP() << "it needs a GPU";
    Case c;
    build(c);
    EXPECT_NE(c.census(target, name).candidates.find(name), std::string::npos) << name;
    EXPECT_TRUE(c.agrees(2e-3, name));
  }
}

TEST(WithoutADevice, PatchesLeaveTheStatisticsOfSeveralImages) {
  Case c;
  patched_images(c);
  const Census census = c.census("cuda:sm_90", "by 32 w4");
  EXPECT_EQ(census.group_norms, 1);
  EXPECT_NE(census.candidates.find("by 32 w4"), std::string::npos);
  EXPECT_EQ(census.candidates.find("then moments"), std::string::npos);
}

TEST(WithoutADevice, PatchesLeaveNoStatisticsForOtherImagesThanTheirOwn) {
  for (const auto build : {&frames_of_one_clip, &layers_apart}) {
    Case c;
    build(c);
    const Census census = c.census("cuda:sm_90", "patches by 32");
    EXPECT_NE(census.candidates.find("patches by 32"), std::string::npos);
    EXPECT_NE(census.candidates.find("moments"), std::string::npos) << census.candidates;
  }
}

TEST(RowNorms, OneHugeGainKeepsThePass) {
  for (const double largest : {8.0, 1000.0}) {
    Case c;
    std::vector<double> gains(256, 1);
    gains[7] = largest;
    const Value gain = c.b.constant(Tensor::from_doubles(c.type, {256}, gains));
    const Value x = c.b.mul(c.linear(c.input({c.symbol(128, 70), 256}), 256), 0.01);
    c.finish({c.linear(c.b.mul(c.norm(x, true), gain), 256)});
    EXPECT_EQ(c.census().row_norms, largest < 64 ? 1 : 0);
  }
}

TEST(WithoutADevice, HoppersKernelsCompile) {
  for (const auto& [build, name] :
       {std::pair(&few_rows, "96 w2b1"), std::pair(&patched_images, "by 64 w3"),
        std::pair(&post_norm_block, "hopper 128x96"), std::pair(&joined_heads, "hopper 128x128"),
        std::pair(&normed_image, "hopper 128x128"), std::pair(&small_norms, "slabs"),
        std::pair(&few_rows, "slices"), std::pair(&long_windows, "lines of")}) {
    Case c;
    build(c);
    EXPECT_NE(c.census("cuda:sm_90", name).candidates.find(name), std::string::npos) << name;
  }
}

}  // namespace
}  // namespace ingot::testing
