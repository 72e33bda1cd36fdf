#include "fixtures.h"
#include "ref/evaluate.h"
#include "targets/gpu/providers/library_step.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

/// What follows a product.
enum class Tail : std::uint8_t { none, bias_relu, bias_residual_relu, gelu };

class Layer {
 public:
  explicit Layer(DType dtype) : dtype_(dtype) {}

  Value input(const Extents& shape, double spread = 1) {
    inputs.push_back(random_tensor(dtype_, shape, inputs.size() + 1, spread));
    return graph->add_input({dtype_, to_shape(shape)}, text("x{}", inputs.size()));
  }
  Value weights(const Extents& shape) {
    return b.constant(random_tensor(dtype_, shape, 100 + shape.size(), 0.2));
  }

  Value conv(Value x, std::int64_t channels, std::int64_t size, std::int64_t stride = 1,
             std::int64_t groups = 1) {
    op::Conv conv = {.groups = groups, .result = dtype_};
    Extents shape = {channels, x.dim(1).sample() / groups};
    for (int axis = 2; axis < x.rank(); ++axis) {
      conv.window.push_back(
          {.size = size, .stride = stride, .pad = size / 2, .output = ceil_div(x.dim(axis), stride)});
      shape.push_back(size);
    }
    return b.emit(conv, {x, weights(shape)});
  }

  Value with_tail(Value y, Tail tail, int bias_axis, Value residual) {
    if (tail == Tail::none) return y;
    Extents bias_shape(y.rank(), 1);
    bias_shape[bias_axis] = y.dim(bias_axis).sample();
    y = b.add(y, weights(bias_shape));
    if (tail == Tail::bias_residual_relu) y = b.add(y, residual);
    return tail == Tail::gelu ? b.map(Fn::gelu, y) : b.max(y, 0.0);
  }

  /// Three products, so that the middle one touches none of the caller's buffers.
  void products(Tail tail) {
    const Value x = b.matmul(input({3, 40, 72}), weights({72, 64}));
    finish(b.matmul(with_tail(b.matmul(x, weights({64, 64})), tail, 2, x), weights({64, 24})));
  }

  void convolutions(Tail tail) {
    const Value x = conv(input({2, 16, 14, 11}), 32, 3, 2);
    finish(conv(with_tail(conv(x, 32, 3), tail, 1, x), 8, 1));
  }

  void finish(Value output) {
    graph->set_outputs({output});
    graph->tidy();
  }

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Builder b{*graph};
  std::vector<Tensor> inputs;

 private:
  DType dtype_;
};

TEST(LibraryEpilogue, IsRecognisedOnlyWhereItIsExact) {
  const auto recognised = [](Tail tail) {
    Layer layer(DType::f16);
    layer.products(tail);
    Schedule schedule = make_schedule(*layer.graph);
    const auto found = gpu::as_library_epilogue({schedule, schedule.steps.at(1), gpu::Chip()},
                                                schedule.steps[1].inputs[0].rank() - 1);
    return found ? text("{} {} {}", found->bias.has_value(), found->residual.has_value(), found->relu) : "no";
  };
  EXPECT_EQ(recognised(Tail::none), "false false false");
  EXPECT_EQ(recognised(Tail::bias_relu), "true false true");
  EXPECT_EQ(recognised(Tail::bias_residual_relu), "true true true");
  EXPECT_EQ(recognised(Tail::gelu), "no");
}

class Vendor : public ::testing::Test {
 protected:
  void SetUp() override {
    if (first_gpu_target() != "cuda") GTEST_SKIP() << "NVIDIA's libraries need an NVIDIA GPU";
  }

  /// Runs the layer with each vendor candidate in turn, replayed and not. Returns the kernels that did run,
  /// since a candidate that a library refuses gives way to another.
  static std::string check_each(const Layer& layer, double tolerance) {
    const std::vector<Tensor> expected = ref::evaluate(*layer.graph, layer.inputs);
    std::size_t round = 0;
    std::size_t rounds = 1;
    const gpu::SettingsOverride override([&](gpu::Settings& settings) {
      settings.choose = [&](const Step&, std::span<const gpu::Candidate> candidates) {
        if (candidates[0].family != KernelFamily::vendor) return 0;
        rounds = std::max(rounds, std::min<std::size_t>(candidates.size(), 4));
        return static_cast<int>(round % candidates.size());
      };
    });
    const EmptyCache dump;
    std::string all_ran;
    for (; round < rounds; ++round) {
      Options options = options_for("cuda");
      options.kernels = {KernelFamily::vendor};
      options.replay = round % 3 == 2 ? Replay::off : Replay::all;
      options.dump = dump.folder / "dump";
      const Compiled compiled(layer.graph, options);
      const std::vector<Tensor> outputs = compiled.run(layer.inputs);
      const std::string ran = read_file(options.dump / "choices-0.txt");
      EXPECT_LE(relative_error(outputs[0], expected[0]), tolerance) << ran;
      EXPECT_TRUE(same_bits(outputs, compiled.run(layer.inputs))) << ran;
      EXPECT_EQ(compiled.counters.replays, options.replay == Replay::all ? 2 : 0) << ran;
      all_ran += ran;
    }
    return all_ran;
  }

  static double tolerance_of(DType dtype) {
    return dtype == DType::f32 ? 1e-5 : dtype == DType::f16 ? 2e-3 : 2e-2;
  }
};

TEST_F(Vendor, ProductsWithEachEpilogue) {
  for (const auto& [dtype, tail] : {std::pair(DType::f16, Tail::bias_relu),
                                    {DType::f32, Tail::bias_residual_relu},
                                    {DType::bf16, Tail::gelu}}) {
    Layer layer(dtype);
    layer.products(tail);
    EXPECT_CONTAINS(check_each(layer, tolerance_of(dtype)), "cublaslt 0");
  }
}

TEST_F(Vendor, BatchedProductsOfOddTransposedAndRepeatedOperands) {
  Layer layer(DType::f16);
  const Value x = layer.b.matmul(layer.input({5, 37, 19}), layer.input({1, 19, 37}));
  const Value flipped = layer.b.transpose(x, {0, 2, 1});
  layer.finish(layer.b.matmul(layer.b.matmul(flipped, layer.b.slice(x, 2, 1, 21)),
                              layer.b.slice(flipped, 1, 3, 21), DType::f32));
  EXPECT_CONTAINS(check_each(layer, 2e-3), "cublaslt 0");
}

TEST_F(Vendor, ConvolutionsWithEachEpilogue) {
  for (const auto& [dtype, tail] : {std::pair(DType::f16, Tail::bias_relu),
                                    {DType::f16, Tail::bias_residual_relu},
                                    {DType::f32, Tail::gelu}}) {
    Layer layer(dtype);
    layer.convolutions(tail);
    const std::string ran = check_each(layer, tolerance_of(dtype));
    EXPECT_CONTAINS(ran, "cudnn 0");
    if (tail != Tail::gelu) {
      EXPECT_CONTAINS(ran, "[32, 32, 3, 3] runs as cudnn fused 0");
    }
  }
}

TEST_F(Vendor, ConvolutionsInGroupsAndOfOtherRanks) {
  for (const Extents& shape : {Extents{2, 16, 33}, {1, 16, 5, 6, 7}}) {
    Layer layer(DType::f16);
    layer.finish(layer.conv(layer.conv(layer.input(shape), 32, 3, 2, 2), 8, 2));
    EXPECT_CONTAINS(check_each(layer, 2e-3), "cudnn");
  }
}

TEST_F(Vendor, ABuiltInReluKeepsNaN) {
  for (const auto build : {&Layer::products, &Layer::convolutions}) {
    Layer layer(DType::f16);
    (layer.*build)(Tail::bias_relu);
    layer.inputs[0].data_as<std::uint16_t>()[5] = 0x7e00;
    check_each(layer, 2e-3);
  }
}

TEST_F(Vendor, ANaNStaysInItsWindowsAndItsGroup) {
  for (const auto [channels, size, stride, groups] : {std::array{4, 7, 2, 1},
                                                      {4, 3, 2, 1},
                                                      {64, 3, 1, 16},
                                                      {64, 3, 1, 8},
                                                      {64, 3, 1, 32},
                                                      {64, 3, 1, 64}}) {
    Layer layer(DType::f16);
    layer.finish(layer.conv(layer.input({2, channels, 20, 20}), 64, size, stride, groups));
    for (int seed = 0; seed < 4; ++seed) layer.inputs[0] = with_non_finite_values(layer.inputs[0], seed);
    check_each(layer, 2e-3);
  }
}

TEST_F(Vendor, Attention) {
  Layer layer(DType::f16);
  // Heads lie side by side within a token, as a projection leaves them. The logits have a deviation of 3.
  const auto heads = [&](std::int64_t length, std::int64_t count, double spread) {
    return layer.b.transpose(layer.input({2, length, count, 64}, spread), {0, 2, 1, 3});
  };
  layer.finish(
      layer.b.emit(op::Attention{.scale = 0.125}, {heads(70, 4, 3), heads(150, 2, 1), heads(150, 2, 1)}));
  EXPECT_CONTAINS(check_each(layer, 2e-3), "cudnn attention");
}

}  // namespace
}  // namespace ingot::testing
