// The linear algebra of GPTQ. Input channels are rounded one at a time, those with the largest Hessian
// diagonal first (act-order), and each one's error is made up for by the channels still to come. The updates
// are read from the Cholesky factor of the damped Hessian itself, walked backwards, which needs no inverse.
// They are batched: a block of rows is rounded on the host, and one GEMM on the target carries all earlier
// errors into the next block.
#include "quant/int4/hessians.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "ingot/model_builder.h"
#include "quant/calibration.h"
#include "tensor/device.h"

namespace ingot::quant {
namespace {

constexpr int opset = 18;

Tensor allocate(const Job& job, const Extents& shape) {
  return job.device ? job.device->allocate(DType::f32, shape, Memory::device, 0)
                    : Tensor::empty(DType::f32, shape);
}

Tensor part_of(const Tensor& matrix, std::int64_t row, std::int64_t rows, std::int64_t column,
               std::int64_t columns) {
  return matrix.strided({rows, columns}, matrix.strides(), row * matrix.strides()[0] + column);
}

Tensor result(const Outputs& outputs, std::size_t number) { return std::get<Tensor>(outputs[number].second); }

/// A helper declares no shapes, so that it is compiled for the sizes that come.
Program compile_helper(const Job& job, Model model) {
  return job.compile(std::move(model), {.target = job.options.target,
                                        .device = job.options.device,
                                        .tune = Tune::none,
                                        .replay = Replay::off});
}

Model factoring_model() {
  ModelBuilder b(opset);
  const std::string hessian = b.input({"hessian", DType::f32});
  const std::string order = b.input({"order", DType::i64});
  const std::string damping = b.input({"damping", DType::f32});
  const std::string sorted = b.node("Gather", {b.node("Gather", {hessian, order}), order}, {{"axis", 1}});
  const std::string damped = b.node("Add", {sorted, b.node("Mul", {b.node("EyeLike", {sorted}), damping})});
  for (const std::string& value : b.node<2>("ingot.Cholesky", {damped})) b.output(value);
  return b.build();
}

Model carrying_model() {
  ModelBuilder b(opset);
  const Names operands = {b.input({"factor", DType::f32}), b.input({"errors", DType::f32})};
  b.output(b.node("Gemm", operands, {{"transA", 1}}));
  return b.build();
}

}  // namespace

HessianSums::HessianSums(const Model& model, const std::map<std::string, std::int64_t>& widths,
                         const Job& job) {
  ModelBuilder b(without_outputs(model), opset);
  for (const auto& [value, width] : widths) {
    const Sum& sum = sums_[value] = {b.input(b.fresh("hessian"), DType::f32, {width, width}),
                                     allocate(job, {width, width})};
    copy(Tensor::zeros(DType::f32, {}).strided({width, width}, {0, 0}), sum.total);
    const std::string wide = b.node("Cast", {value}, {{"to", DType::f32}});
    const std::string x = b.node("Reshape", {wide, b.integers({-1, width})});
    b.output(b.node("Gemm", {x, x, sum.input}, {{"transA", 1}}));
    b.output(b.node("ReduceSumSquare", {x}));
  }
  runner_.emplace(job.compile, b.build(), probing_options(model, job));
}

void HessianSums::add(const Inputs& sample, bool counts) {
  Inputs inputs = sample;
  for (const auto& [value, sum] : sums_) inputs[sum.input] = sum.total;
  const Outputs outputs = runner_->run(std::move(inputs));
  if (!counts) return;
  std::size_t number = 0;
  for (auto& [value, sum] : sums_) {
    sum.total = result(outputs, number++);
    if (!std::isfinite(result(outputs, number++).to_doubles()[0]))
      fail<InputError>("the value '{}' is not finite, or is too large to quantize", value);
  }
}

Tensor HessianSums::take(const std::string& value) { return std::move(sums_.extract(value).mapped().total); }

ErrorFeedback::ErrorFeedback(const Job& job)
    : job_(job),
      factoring_(compile_helper(job, factoring_model())),
      carrying_(compile_helper(job, carrying_model())) {}

std::optional<Curvature> ErrorFeedback::factor(const Tensor& hessian) const {
  const std::int64_t width = hessian.shape()[0];
  const std::vector<double> diagonal = hessian.strided({width}, {width + 1}).to_doubles();
  Curvature curvature = {{diagonal.begin(), diagonal.end()}, std::vector<std::int64_t>(width)};
  std::iota(curvature.order.begin(), curvature.order.end(), 0);
  std::ranges::stable_sort(curvature.order, {}, [&](std::int64_t i) { return diagonal[i]; });
  const Tensor order = Tensor::from_integers(DType::i64, {width}, curvature.order);

  // Few samples leave a Hessian singular, so a share of the mean is added to its diagonal: the customary
  // hundredth, or more if rounding still defeats a pivot.
  const double mean = std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / static_cast<double>(width);
  // A Hessian of zeros says nothing, so all channels count alike.
  if (mean == 0) std::ranges::fill(curvature.diagonal, 1.0F);
  for (const double share : {0.01, 0.1, 1.0}) {
    const double damping = mean > 0 ? share * mean : 1;
    const Outputs outputs =
        factoring_.run({{"hessian", hessian},
                        {"order", order},
                        {"damping", Tensor::from_doubles(DType::f32, {}, {&damping, 1})}});
    curvature.factor = result(outputs, 0);
    if (result(outputs, 1).to_integers()[0] == 0) return curvature;
  }
  return std::nullopt;
}

void ErrorFeedback::round(FourBitGrid& grid, const Curvature& curvature) const {
  constexpr std::int64_t block = 128;
  const std::int64_t depth = std::ssize(curvature.order);
  const std::int64_t outputs = grid.outputs();
  const Tensor errors = allocate(job_, {depth, outputs});
  for (std::int64_t end = depth; end > 0; end -= block) {
    const std::int64_t rows = std::min(block, end);
    const std::int64_t begin = end - rows;
    const Tensor carried =
        end == depth
            ? Tensor::zeros(DType::f32, {rows, outputs})
            : result(carrying_.run({{"factor", part_of(curvature.factor, end, depth - end, begin, rows)},
                                    {"errors", part_of(errors, end, depth - end, 0, outputs)}}),
                     0)
                  .to_host();
    grid.round_with_feedback(std::span(curvature.order).subspan(begin, rows),
                             part_of(curvature.factor, begin, rows, begin, rows).to_host().dense(), carried);
    copy(carried, part_of(errors, begin, rows, 0, outputs));
  }
}

}  // namespace ingot::quant
