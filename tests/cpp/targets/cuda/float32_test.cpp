// 3xTF32 against plain float32 sums, on a GPU or else on the simulator.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ir/builder.h"
#include "support/masked_attention.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

std::string target() {
  const std::string best = available_gpu_targets().front();
  return best.starts_with("sim") ? "sim:3xtf32" : best;
}

/// Checks the cost model's choice in each family of Ingot's own kernels.
void expect_within(double tolerance, const Tensor& expected, const std::shared_ptr<Graph>& graph,
                   const std::vector<Tensor>& inputs) {
  for (const KernelFamily family : {KernelFamily::portable, KernelFamily::native}) {
    Options options = options_for(target());
    options.kernels = {family};
    const auto is_tiled = [](const gpu::Candidate& candidate) {
      return candidate.name.find("GEMV") == std::string::npos;
    };
    EXPECT_TRUE(check_against({expected}, graph, options, inputs, {}, tolerance, {.filter = is_tiled}));
    if (target().starts_with("sim")) break;
  }
}

class Product {
 public:
  static constexpr std::int64_t m = 70;
  static constexpr std::int64_t n = 40;

  explicit Product(std::int64_t k)
      : k_(k), x_(random_tensor(DType::f32, {m, k}, 1)), w_(random_tensor(DType::f32, {k, n}, 2)) {}

  float& x(std::int64_t row, std::int64_t k) const { return x_.data_as<float>()[row * k_ + k]; }
  float& w(std::int64_t k, std::int64_t column) const { return w_.data_as<float>()[k * n + column]; }

  /// `change(value, k)` replaces each element.
  using Change = std::function<float(float, int)>;
  void change(const Change& of_x, const Change& of_w) const {
    for (int k = 0; k < k_; ++k) {
      for (int row = 0; row < m; ++row) x(row, k) = of_x(x(row, k), k);
      for (int column = 0; column < n; ++column) w(k, column) = of_w(w(k, column), k);
    }
  }

  /// Expects at most twice the error of plain sums, and their infinities and NaN.
  void check() const {
    const Tensor exact = Tensor::empty(DType::f32, {m, n});
    const Tensor plain = Tensor::empty(DType::f32, {m, n});
    for (std::int64_t i = 0; i < m * n; ++i) {
      double wide = 0;
      float narrow = 0;
      for (int k = 0; k < k_; ++k) {
        wide += static_cast<double>(x(i / n, k)) * w(k, i % n);
        narrow = std::fma(x(i / n, k), w(k, i % n), narrow);
      }
      exact.data_as<float>()[i] = std::isfinite(narrow) ? static_cast<float>(wide) : narrow;
      plain.data_as<float>()[i] = narrow;
    }
    const auto graph = std::make_shared<Graph>();
    Builder b(*graph);
    graph->set_outputs({b.matmul(graph->add_input({DType::f32, {m, k_}}, "x"), b.constant(w_), DType::f32)});
    graph->tidy();
    expect_within(2 * relative_error(plain, exact), exact, graph, {x_});
  }

 private:
  std::int64_t k_;
  Tensor x_;
  Tensor w_;
};

Product::Change times_two_to(int exponent) {
  return [exponent](float value, int /*k*/) { return std::ldexp(value, exponent); };
}

TEST(Float32, IsAsAccurateAsPlainSums) {
  const auto positive = [](float value, int /*k*/) { return std::abs(value); };
  for (const std::int64_t k : {32, 64, 1024}) {
    const Product product(k);
    product.check();
    // Truncation's errors would all have one sign.
    product.change(positive, positive);
    product.check();
  }
}

TEST(Float32, CoversTheWholeRange) {
  for (const auto& [of_x, of_w] :
       {std::pair{-140, 40}, {40, -140}, {-70, -70}, {125, -120}, {-120, 125}, {46, 46}, {61, 61}}) {
    const Product product(64);
    product.change(times_two_to(of_x), times_two_to(of_w));
    product.check();
  }
}

TEST(Float32, TakesChannelsOfAnyScales) {
  for (const int reach : {45, 120}) {
    const auto exponent = [reach](int k) { return k * 37 % (2 * reach) - reach; };
    const Product product(64);
    product.change([&](float value, int k) { return std::ldexp(value, exponent(k)); },
                   [&](float value, int k) { return std::ldexp(value, -exponent(k)); });
    product.check();
  }
}

TEST(Float32, KeepsInfinitiesAndNaN) {
  const Product product(64);
  product.x(1, 5) = infinity;
  product.w(5, 3) = 0;
  product.w(5, 4) = 1;
  product.w(5, 6) = std::numeric_limits<float>::denorm_min();
  product.x(20, 9) = std::numeric_limits<float>::quiet_NaN();
  product.x(66, 2) = infinity;
  product.x(66, 40) = -infinity;
  product.w(50, 33) = -infinity;
  product.x(30, 50) = 0;
  product.w(7, 20) = std::numeric_limits<float>::quiet_NaN();
  product.check();
}

TEST(Float32, OverflowsWithTheRightSign) {
  const Product product(64);
  product.change([](float value, int /*k*/) { return std::abs(value) * 1e30F; },
                 [](float value, int /*k*/) { return std::abs(value) * -1e30F; });
  product.check();
}

TEST(Float32, AttentionTakesTinyAndHugeOperands) {
  const Shape shape = {1, 2, 70, 32};
  const auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  const std::vector<Value> operands = {graph->add_input({DType::f32, shape}, "q"),
                                       graph->add_input({DType::f32, shape}, "k"),
                                       graph->add_input({DType::f32, shape}, "v")};
  graph->set_outputs({b.emit(op::Attention{0.125}, operands)});
  graph->tidy();
  for (const double spread : {1.0, 1e-30, 1e30}) {
    const std::vector<Tensor> inputs = {random_tensor(DType::f32, samples(shape), 1, spread),
                                        random_tensor(DType::f32, samples(shape), 2, 1 / spread),
                                        random_tensor(DType::f32, samples(shape), 3, spread)};
    EXPECT_TRUE(check_against_ref(graph, options_for(target()), inputs, {}, 5e-7,
                                  {.every_candidate = target() == "cuda"}));
  }
}

bool is_native(const gpu::Candidate& candidate) { return candidate.family == KernelFamily::native; }

TEST(HopperFloat32, AttentionOfOddSizes) {
  if (!has_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  struct Sizes {
    std::int64_t batch, queries, keys, head, value;
    bool is_causal;
  };
  // The last has more tiles than the chip has SMs.
  for (const Sizes& s :
       {Sizes{2, 131, 201, 128, 128, true}, {1, 7, 333, 200, 22, false}, {35, 70, 67, 40, 64, false}}) {
    const auto graph = std::make_shared<Graph>();
    Builder b(*graph);
    std::vector<Tensor> inputs;
    const auto heads = [&](std::int64_t length, std::int64_t count, std::int64_t size) {
      inputs.push_back(random_tensor(DType::f32, {s.batch, length, count, size}, inputs.size()));
      return b.transpose(graph->add_input({DType::f32, {s.batch, length, count, size}}, "x"), {0, 2, 1, 3});
    };
    const std::vector<Value> operands = {heads(s.queries, 4, s.head), heads(s.keys, 2, s.head),
                                         heads(s.keys, 2, s.value)};
    op::Attention attention{1 / std::sqrt(s.head)};
    if (s.is_causal) attention.causal_offset = s.keys - s.queries;
    graph->set_outputs({b.emit(attention, operands)});
    graph->tidy();
    std::vector<std::string> tried;
    EXPECT_TRUE(check_against_ref(graph, options_for("cuda"), inputs, {}, 5e-7,
                                  {.every_candidate = true, .filter = is_native, .tried = &tried}));
    EXPECT_FALSE(tried.empty());
  }
}

class HopperFloat32Masks : public ::testing::TestWithParam<Masking> {};

TEST_P(HopperFloat32Masks, AgreeWithRef) {
  if (!has_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  // In float32, a row whose every score has -1e4 added keeps only three decimals of them.
  const bool swamps = GetParam() == Masking::float_padding || GetParam() == Masking::chosen_bias;
  for (const LastKey last : {LastKey::ordinary, LastKey::nan}) {
    const MaskedAttention made(GetParam(), last, 32, DType::f32);
    EXPECT_TRUE(check_against(made.expected, made.graph, options_for("cuda"), made.inputs, {},
                              swamps ? 5e-4 : 1e-6, {.filter = is_native}));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, HopperFloat32Masks, ::testing::ValuesIn(all_maskings()),
                         ::testing::PrintToStringParamName());

TEST(HopperWithoutADevice, Float32AttentionCompiles) {
  // A chosen candidate that does not compile is an error, where it would otherwise be dropped.
  const gpu::SettingsOverride choose_or_fail([](gpu::Settings& settings) {
    settings.choose = [](const Step& step, std::span<const gpu::Candidate> candidates) {
      EXPECT_TRUE(!step.op || is_native(candidates[0]));
      return 0;
    };
  });
  Options options = options_for("cuda:sm_90");
  options.kernels = {KernelFamily::native};
  Counters counters;
  const MaskedAttention made(Masking::chosen_bias, LastKey::ordinary, 32, DType::f32);
  EXPECT_NO_THROW(open_gpu_target(options, counters)->compile(made.graph));
}

}  // namespace
}  // namespace ingot::testing
