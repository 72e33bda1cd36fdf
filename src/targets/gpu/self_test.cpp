#include "targets/gpu/self_test.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/check.h"
#include "ir/builder.h"
#include "ref/evaluate.h"
#include "targets/gpu/gpu_target.h"

namespace ingot::gpu {
namespace {

/// One graph with an output for each check, so that all their kernels compile together.
class SelfTest {
 public:
  void add_instruction_checks(const Chip& chip) {
    std::vector<DType> types = {DType::f16, DType::bf16, DType::f32, DType::i8};
    if (chip.fp8_tensor_cores) {
      types.push_back(chip.fp8_is_fnuz ? DType::f8e4m3fnuz : DType::f8e4m3fn);
      types.push_back(chip.fp8_is_fnuz ? DType::f8e5m2fnuz : DType::f8e5m2);
    }
    for (const DType type : types) add_gemm(text("{} GEMM", type), type, type, 160, "64x64x");
    add_gemm("uint8 by int8 GEMM", DType::u8, DType::i8, 160, "64x64x");
    for (const DType type : {DType::f16, DType::i8})
      add_gemm(text("{} GEMM with narrow loads", type), type, type, 75, "64x64x");
    add_attention("float16 attention", "64x32");
    if (chip.tensor_cores == TensorCores::mfma) {
      // With one operand along K and the other across it, this has direct loads and transposing reads.
      add("GEMM in ping-pong", 0, "ping-pong",
          [&] { return b_.matmul(input(DType::f16, {37, 136}), input(DType::f16, {136, 152}), DType::f32); });
    }
    if (chip.direct_loads) add_attention("attention with direct loads", "64x32", 64);
    for (const DType type : {DType::f16, DType::bf16}) {
      for (const DType code : {DType::f4e2m1, DType::f8e4m3fn}) {
        if (chip.converts_codes)
          add_encoded(text("{} GEMM by {} codes", type, code), type, code, 20, "32x32x");
      }
    }
    add_encoded("a few rows by int4 codes", DType::f16, DType::i4, 3, "MMA GEMV");
    add("paged attention", 2e-3, "", [&] {
      const auto indices = [&](const Extents& shape, const std::vector<std::int64_t>& numbers) {
        return b_.constant(Tensor::from_integers(DType::i64, shape, numbers));
      };
      const Shape pages = {3, 1, 16, 64};
      return b_.emit(op::PagedAttention{.scale = 0.125, .has_table = true},
                     {input(DType::f16, {2, 4, 64}), input(DType::f16, pages), input(DType::f16, pages),
                      indices({2}, {0, 1}), indices({2}, {20, 5}), indices({2, 2}, {2, 0, 1, 1})});
    });
  }

  void add_other_checks() {
    add_gemm("GEMM in large tiles", DType::f16, DType::f16, 160, "128x128x");
    add_gemm("GEMM in the largest tiles", DType::f16, DType::f16, 160, "256x256x");
    add_attention("attention in large tiles", "128x64");
    add_gemm("GEMM with split-K", DType::f16, DType::f16, 2048, "split");
    add("GEMM of transposed operands", 0, "64x64x", [&] {
      return b_.matmul(b_.transpose(input(DType::f16, {96, 40}), {1, 0}), input(DType::f16, {96, 48}),
                       DType::f32);
    });
    add("matrix by vector", 0, "GEMV", [&] {
      return b_.matmul(input(DType::f16, {1, 512}), b_.constant(values(DType::f16, {512, 24})), DType::f32);
    });
    for (const std::int64_t groups : {1, 16}) {
      add(groups == 1 ? "convolution" : "depthwise convolution", 0, "", [&] {
        const op::Conv conv{.window = {{3, 1, 1, 1, 7}, {3, 1, 1, 1, 7}}, .groups = groups};
        const Value x = b_.move_axis(input(DType::f16, {1, 7, 7, 16}), -1, 1);
        return b_.move_axis(b_.emit(conv, {x, b_.constant(values(DType::f16, {16, 16 / groups, 3, 3}))}), 1,
                            -1);
      });
    }
    add("softmax", 1e-5, "", [&] { return b_.emit(op::Softmax{1}, {input(DType::f32, {3, 3000})}); });
    add("sort", 0, "", [&] { return b_.emit(op::Sort{.keep = 300}, {input(DType::f32, {2, 300})}); });
    for (const DType type : {DType::f32, DType::f64}) {
      add(text("{} functions", type), type == DType::f32 ? 1e-5 : 1e-13, "", [&] {
        const Value x = b_.add(b_.mul(input(type, {64}), 0.125), 0.5);
        Value sum = b_.map(Fn::pow, x, x);
        for (const Fn fn : {Fn::sqrt, Fn::rsqrt, Fn::exp, Fn::log, Fn::sin, Fn::atan, Fn::tanh, Fn::erf})
          sum = b_.add(sum, b_.map(fn, x));
        return sum;
      });
    }
    for (const DType type : {DType::f16, DType::bf16, DType::f8e4m3fn}) {
      add(text("rounding to {}", type), 0, "",
          [&] { return b_.cast(b_.mul(input(DType::f32, {64}), 1.3), type); });
    }
  }

  std::vector<Check> run(const std::shared_ptr<GpuDevice>& device) {
    graph_->set_outputs(outputs_);
    graph_->tidy();
    const std::vector<Tensor> expected = ref::evaluate(*graph_, inputs_);
    const std::vector<Tensor> actual = run_on(device, expected);
    std::vector<Check> checks;
    for (std::size_t i = 0; i < cases_.size(); ++i)
      checks.push_back({cases_[i].name, compare(actual[i], expected[i], cases_[i].tolerance)});
    return checks;
  }

 private:
  struct Case {
    std::string name;
    /// For each element, as a part of the largest.
    double tolerance;
    /// A part of the name of the candidate to run, where the chip has such a one.
    std::string candidate;
  };

  /// Small integers, which every type holds and whose products add up exactly in any order.
  Tensor values(DType type, const Extents& shape) {
    const int count = is_integer(type) ? 256 : 7;
    const int lowest = type == DType::u8 ? 0 : -(count / 2);
    std::vector<double> numbers(Tensor::empty(type, shape).elements());
    for (double& number : numbers) number = lowest + static_cast<int>(random_() % count);
    return Tensor::from_doubles(type, shape, numbers);
  }

  Value input(DType type, const Shape& shape) {
    inputs_.push_back(values(type, samples(shape)));
    return graph_->add_input({type, shape}, text("x{}", inputs_.size()));
  }

  void add(const std::string& name, double tolerance, const char* candidate,
           const std::function<Value()>& build) {
    b_.set_origin(std::make_shared<const std::string>(name));
    outputs_.push_back(build());
    cases_.push_back({name, tolerance, candidate});
  }

  void add_gemm(const std::string& name, DType a, DType b, std::int64_t depth, const char* candidate) {
    add(name, 0, candidate, [&] {
      return b_.matmul(input(a, {37, depth}), b_.constant(values(b, {depth, 40})),
                       is_integer(a) ? DType::i32 : DType::f32);
    });
  }

  /// The scales are small powers of two, as MXFP4's are.
  void add_encoded(const std::string& name, DType type, DType code, std::int64_t rows,
                   const char* candidate) {
    constexpr std::int64_t columns = 24;
    constexpr std::int64_t groups = 5;
    const Tensor codes =
        bits_of(code) == 4 ? values(DType::u8, {columns, groups * 16}) : values(code, {columns, groups * 32});
    const Tensor bytes = Tensor::empty(DType::u8, codes.shape());
    std::memcpy(bytes.data(), codes.data(), codes.bytes());
    std::vector<double> scales(columns * groups);
    for (double& scale : scales) scale = 0.25 * (1 << random_() % 5);
    add(name, 0, candidate, [&] {
      const op::MatMul matmul{DType::f32, WeightEncoding{.code = code, .scale = DType::f8e8m0}};
      return b_.emit(matmul, {input(type, {rows, groups * 32}), b_.constant(bytes),
                              b_.constant(Tensor::from_doubles(DType::f8e8m0, {columns, groups}, scales))});
    });
  }

  void add_attention(const std::string& name, const char* candidate, std::int64_t dim = 32) {
    add(name, 2e-3, candidate, [&] {
      const Shape heads = {1, 1, 40, dim};
      return b_.emit(op::Attention{.scale = 0.125},
                     {input(DType::f16, heads), input(DType::f16, heads), input(DType::f16, heads)});
    });
  }

  int choose(const Step& step, std::span<const Candidate> candidates) const {
    const auto its_case = std::ranges::find(cases_, step.name, &Case::name);
    for (int i = 0; its_case != cases_.end() && i < std::ssize(candidates); ++i) {
      if (candidates[i].name.find(its_case->candidate) != std::string::npos) return i;
    }
    return 0;
  }

  std::vector<Tensor> run_on(const std::shared_ptr<GpuDevice>& device,
                             const std::vector<Tensor>& like) const {
    const SettingsOverride override([&](Settings& settings) {
      settings.choose = [&](const Step& step, std::span<const Candidate> candidates) {
        return choose(step, candidates);
      };
    });
    const Options options = {.kernels = {KernelFamily::portable}, .replay = Replay::off};
    Counters counters;
    GpuTarget target(device, options, counters);
    const std::unique_ptr<Executable> executable = target.compile(graph_);
    std::vector<Tensor> inputs;
    for (const Tensor& input : inputs_) {
      inputs.push_back(device->allocate(input.dtype(), input.shape(), Memory::device, 0));
      device->copy(input, inputs.back(), 0);
    }
    std::vector<Tensor> outputs;
    for (const Tensor& output : like) {
      outputs.push_back(device->allocate(output.dtype(), output.shape(), Memory::device, 0));
      device->driver().fill(outputs.back().data(), 0xff, output.bytes(), 0);
    }
    executable->run({inputs, outputs});
    for (Tensor& output : outputs) output = output.to_host();
    return outputs;
  }

  static std::string compare(const Tensor& actual, const Tensor& expected, double tolerance) {
    const std::vector<double> got = actual.to_doubles();
    const std::vector<double> wanted = expected.to_doubles();
    const auto [low, high] = std::ranges::minmax(wanted);
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (!(std::abs(got[i] - wanted[i]) <= tolerance * std::max(-low, high)))
        return text("element {} is {}, not {}", i, got[i], wanted[i]);
    }
    return "";
  }

  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  Builder b_{*graph_};
  std::minstd_rand random_;
  std::vector<Tensor> inputs_;
  std::vector<Value> outputs_;
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Check> run_self_test(const std::shared_ptr<GpuDevice>& device, Coverage coverage) {
  SelfTest test;
  test.add_instruction_checks(device->driver().chip());
  if (coverage == Coverage::everything) test.add_other_checks();
  try {
    return test.run(device);
  } catch (const InternalError& error) {
    return {{building_check, error.what()}};
  }
}

}  // namespace ingot::gpu
