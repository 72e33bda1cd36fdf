#include "speed.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "../output.h"
#include "ingot/dtype.h"
#include "ingot/model.h"
#include "ingot/model_builder.h"
#include "ingot/options.h"
#include "ingot/program.h"
#include "ingot/tensor.h"

namespace ingot::cli {
namespace {

/// A chip draws less power on zeros, and so runs faster than it would on real data.
Tensor noise(DType type, const Extents& shape) {
  constexpr std::int64_t period = 10007;
  std::minstd_rand random;
  std::uniform_real_distribution<double> uniform(-1, 1);
  std::vector<double> numbers(period);
  for (double& number : numbers) number = uniform(random) * (type == DType::i8 ? 127 : 1);
  const Tensor part = Tensor::from_doubles(type, {period}, numbers);
  Tensor whole = Tensor::empty(type, shape);
  for (std::int64_t done = 0; done < whole.bytes(); done += part.bytes())
    std::memcpy(whole.data_as<char>() + done, part.data(), std::min(part.bytes(), whole.bytes() - done));
  return whole;
}

/// A model of one operator, with inputs for it.
class Workload {
 public:
  explicit Workload(std::string its_name) : name(std::move(its_name)) {}

  std::string input(DType type, const Extents& shape) {
    inputs_.emplace_back(
        builder.input(fmt::format("x{}", inputs_.size()), type, {shape.begin(), shape.end()}),
        noise(type, shape));
    return inputs_.back().first;
  }

  void finish(const std::string& result) {
    builder.output(result);
    model_ = builder.build();
  }

  /// The step that does the work.
  StepProfile time(const Options& options) const {
    const Inputs inputs(inputs_.begin(), inputs_.end());
    StepProfile step =
        std::ranges::max(compile(model_, options).profile(inputs), {}, &StepProfile::floor_milliseconds);
    // The kernel's name follows a description of the step.
    step.kernel.erase(0, step.kernel.find(": ") + 2);
    return step;
  }

  std::string name;
  ModelBuilder builder;

 private:
  std::vector<std::pair<std::string, Tensor>> inputs_;
  Model model_;
};

Workload gemm(const char* kind, DType type, std::int64_t m, std::int64_t n, std::int64_t k) {
  Workload work(fmt::format("{} {}x{}x{}", kind, m, n, k));
  work.finish(work.builder.node(type == DType::i8 ? "MatMulInteger" : "MatMul",
                                {work.input(type, {m, k}), work.builder.constant(noise(type, {k, n}))}));
  return work;
}

Workload convolution(std::int64_t images, std::int64_t channels) {
  Workload work(fmt::format("fp16 3x3 conv {}x28x28x{}", images, channels));
  ModelBuilder& b = work.builder;
  const std::string planes =
      b.node("Transpose", {work.input(DType::f16, {images, 28, 28, channels})}, {{"perm", {0, 3, 1, 2}}});
  const std::string filters = b.constant(noise(DType::f16, {channels, channels, 3, 3}));
  const std::string filtered = b.node("Conv", {planes, filters}, {{"pads", {1, 1, 1, 1}}});
  work.finish(b.node("Transpose", {filtered}, {{"perm", {0, 2, 3, 1}}}));
  return work;
}

Workload attention(std::int64_t heads, std::int64_t length) {
  Workload work(fmt::format("fp16 attention {}x{}x128", heads, length));
  const auto operand = [&] { return work.input(DType::f16, {1, heads, length, 128}); };
  work.finish(work.builder.node("Attention", {operand(), operand(), operand()}));
  return work;
}

Workload softmax(std::int64_t rows, std::int64_t columns) {
  Workload work(fmt::format("fp32 softmax {}x{}", rows, columns));
  work.finish(work.builder.node("Softmax", {work.input(DType::f32, {rows, columns})}));
  return work;
}

/// The side of a GEMM that fills this GPU, and does not hold up a small one for minutes.
std::int64_t suitable_side(Options options) {
  constexpr std::int64_t largest = 4096;
  constexpr double enough_milliseconds = 2;
  options.tune = Tune::none;
  std::int64_t side = 64;
  while (side < largest &&
         gemm("", DType::f16, side, side, side).time(options).milliseconds < enough_milliseconds) {
    side *= 4;
  }
  return side;
}

/// Only matrix steps have a choice of families.
void print_row(const Workload& work, Options options, bool is_matrix = true) {
  const StepProfile own = work.time(options);
  options.kernels = {KernelFamily::vendor};
  // Without a library for it, a step falls back on one of the portable kernels.
  const StepProfile library = is_matrix ? work.time(options) : own;
  const bool has_library = is_matrix && !library.kernel.starts_with("portable");
  print("{:<32} {:>10.1f} {:>8.1f} {:>7.0f} {:>5.0f}% {:>10}  {}", work.name, 1e3 * own.milliseconds,
        1e-9 * static_cast<double>(own.flops) / own.milliseconds,
        1e-6 * static_cast<double>(own.bytes) / own.milliseconds,
        100 * own.floor_milliseconds / own.milliseconds,
        has_library ? fmt::format("{:.1f}", 1e3 * library.milliseconds) : "none", own.kernel);
}

}  // namespace

void print_speeds(Options options) {
  options.kernels = {KernelFamily::portable, KernelFamily::native};
  const std::int64_t side = suitable_side(options);
  print("{:<32} {:>10} {:>8} {:>7} {:>6} {:>10}  {}", "work", "us", "TFLOP/s", "GB/s", "peak", "vendor us",
        "kernel");
  print_row(gemm("fp16 GEMM", DType::f16, side, side, side), options);
  print_row(gemm("bf16 GEMM", DType::bf16, side, side, side), options);
  print_row(gemm("int8 GEMM", DType::i8, side, side, side), options);
  print_row(gemm("fp32 GEMM", DType::f32, side / 2, side / 2, side / 2), options);
  print_row(gemm("fp16 GEMV", DType::f16, 1, 4 * side, 2 * side), options);
  print_row(convolution((side + 127) / 128, side / 16), options);
  print_row(attention((side + 127) / 128, side), options);
  print_row(softmax(2 * side, side), options, /*is_matrix=*/false);
}

}  // namespace ingot::cli
