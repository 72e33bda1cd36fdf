#include "quant/hessians.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"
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

/// With no declared shapes, so that it is compiled for the sizes that come.
Program compile_helper(const Job& job, std::vector<ValueInfo> inputs,
                       const std::function<Names(Editor&)>& build) {
  Model model = {.graph = {.inputs = std::move(inputs)}, .opsets = {{"", opset}, {"ingot", 1}}};
  Editor editor(model.graph, opset);
  for (const std::string& output : build(editor)) model.graph.outputs.push_back({.name = output});
  return job.compile(std::move(model), {.target = job.options.target,
                                        .device = job.options.device,
                                        .tune = Tune::none,
                                        .replay = Replay::off});
}

Names build_factoring(Editor& editor) {
  const std::string rows = editor.add("rows", "Gather", {"hessian", "order"});
  const std::string sorted = editor.add("sorted", "Gather", {rows, "order"}, {{"axis", std::int64_t{1}}});
  const std::string damping =
      editor.add("damping", "Mul", {editor.add("ones", "EyeLike", {sorted}), "damping"});
  const Names results = {editor.fresh("factor"), editor.fresh("info")};
  editor.append({"cholesky", "ingot", "Cholesky", {editor.add("damped", "Add", {sorted, damping})}, results});
  return results;
}

Names build_carrying(Editor& editor) {
  return {editor.add("carried", "Gemm", {"factor", "errors"}, {{"transA", std::int64_t{1}}})};
}

}  // namespace

HessianSums::HessianSums(const Model& model, const std::map<std::string, std::int64_t>& widths,
                         const Job& job) {
  Model probed = model;
  ModelGraph& graph = probed.graph;
  graph.outputs.clear();
  Editor editor(graph, opset);
  for (const auto& [value, width] : widths) {
    const Sum& sum = sums_[value] = {editor.fresh("hessian"), allocate(job, {width, width})};
    copy(Tensor::zeros(DType::f32, {}).strided({width, width}, {0, 0}), sum.total);
    graph.inputs.push_back({sum.input, DType::f32, {{{width}, {width}}}});
    const std::string wide =
        editor.add("wide", "Cast", {value}, {{"to", static_cast<std::int64_t>(DType::f32)}});
    const std::string x = editor.add("rows", "Reshape", {wide, editor.integers({-1, width})});
    graph.outputs.push_back({editor.add("sum", "Gemm", {x, x, sum.input}, {{"transA", std::int64_t{1}}})});
    graph.outputs.push_back({editor.add("squares", "ReduceSumSquare", {x})});
  }
  program_ = job.compile(std::move(probed), probing_options(model, job));
}

void HessianSums::add(const Inputs& sample) {
  Inputs inputs = sample;
  for (const auto& [value, sum] : sums_) inputs[sum.input] = sum.total;
  const Outputs outputs = program_->run(inputs);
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
      factoring_(compile_helper(
          job, {{"hessian", DType::f32}, {"order", DType::i64}, {"damping", DType::f32}}, build_factoring)),
      carrying_(compile_helper(job, {{"factor", DType::f32}, {"errors", DType::f32}}, build_carrying)) {}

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
