// The linear algebra of GPTQ. Input channels are rounded one at a time, those with the largest Hessian
// diagonal first (act-order), and each one's error is made up for by the channels still to come. The updates
// are read from the Cholesky factor of the damped Hessian itself, walked backwards, which needs no inverse.
// They are batched: a block of rows is rounded on the host, and one GEMM on the target carries all earlier
// errors into the next block.
#include "quant/feedback/hessians.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/log.h"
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

/// im2col, as a convolution of each channel by filters that each pick one tap. -> [batch, spatial..., width]
std::string windows_of(ModelBuilder& b, const std::string& x, const HessianRows& rows) {
  const std::int64_t taps =
      std::accumulate(rows.kernel.begin(), rows.kernel.end(), std::int64_t{1}, std::multiplies());
  Extents shape = {rows.width, 1};
  shape.insert(shape.end(), rows.kernel.begin(), rows.kernel.end());
  const Tensor filters = Tensor::zeros(DType::f32, shape);
  for (std::int64_t i = 0; i < rows.width; ++i) filters.data_as<float>()[i * taps + i % taps] = 1;
  Extents strides = attribute_or(*rows.convolution, "strides", Extents(rows.kernel.size(), 1));
  for (std::int64_t& stride : strides) stride *= rows.spacing;
  ModelBuilder::Attributes attributes = {{"group", rows.width / taps}, {"strides", strides}};
  for (const char* name : {"pads", "auto_pad", "dilations"}) {
    if (const auto found = rows.convolution->attributes.find(name);
        found != rows.convolution->attributes.end())
      attributes.emplace_back(name, found->second);
  }
  Extents channels_last(shape.size());
  std::iota(channels_last.begin(), channels_last.end(), 0);
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  return b.node("Transpose", {b.node("Conv", {x, b.constant(filters)}, attributes)},
                {{"perm", channels_last}});
}

/// float32 [rows, width].
std::string matrix_of(ModelBuilder& b, const HessianRows& rows) {
  std::string x = b.node("Cast", {rows.value}, {{"to", DType::f32}});
  if (rows.convolution != nullptr) x = windows_of(b, x, rows);
  x = b.node("Reshape", {x, b.integers({-1, rows.width})});
  const auto apply = [&](const char* op_type, const std::vector<double>& by_channel) {
    if (by_channel.empty()) return;
    std::vector<double> values;
    for (const double value : by_channel) values.insert(values.end(), rows.width / by_channel.size(), value);
    x = b.node(op_type, {x, b.constant(Tensor::from_doubles(DType::f32, {rows.width}, values))});
  };
  apply("Sub", rows.centers);
  apply("Mul", rows.gains);
  return x;
}

}  // namespace

std::vector<std::vector<HessianRows>> in_passes(std::vector<HessianRows> all, const Job& job) {
  const std::int64_t most_bytes = job.options.memory_limit.value_or(std::int64_t{4} << 30);
  std::vector<std::vector<HessianRows>> passes(1);
  std::int64_t bytes = 0;
  for (HessianRows& rows : all) {
    const std::int64_t own_bytes = checked_mul(checked_mul(rows.width, rows.width), sizeof(float));
    if (bytes > 0 && bytes + own_bytes > most_bytes) {
      passes.emplace_back();
      bytes = 0;
    }
    passes.back().push_back(std::move(rows));
    bytes += own_bytes;
  }
  return passes;
}

HessianSums::HessianSums(const Model& model, const std::vector<HessianRows>& wanted, const Job& job) {
  ModelBuilder b(without_outputs(model), opset);
  for (const HessianRows& rows : wanted) {
    const std::int64_t width = rows.width;
    const Sum& sum = sums_.emplace_back(Sum{b.input(b.fresh("hessian"), DType::f32, {width, width}),
                                            allocate(job, {width, width}), rows.value});
    copy(Tensor::zeros(DType::f32, {}).strided({width, width}, {0, 0}), sum.total);
    const std::string x = matrix_of(b, rows);
    b.output(b.node("Gemm", {x, x, sum.input}, {{"transA", 1}}));
    b.output(b.node("ReduceSumSquare", {x}));
    b.output(b.node("Shape", {x}));
  }
  runner_.emplace(job.compile, b.build(), probing_options(model, job));
}

void HessianSums::add(const Inputs& sample, bool counts) {
  Inputs inputs = sample;
  for (const Sum& sum : sums_) inputs[sum.input] = sum.total;
  const Outputs outputs = runner_->run(std::move(inputs));
  if (!counts) return;
  std::size_t number = 0;
  for (Sum& sum : sums_) {
    sum.total = result(outputs, number++);
    if (!std::isfinite(result(outputs, number++).to_doubles()[0]))
      fail<InputError>("the value '{}' is not finite, or is too large to quantize", sum.value);
    sum.rows += result(outputs, number++).to_integers()[0];
  }
}

ErrorFeedback::ErrorFeedback(const Job& job)
    : job_(job),
      factoring_(compile_helper(job, factoring_model())),
      carrying_(compile_helper(job, carrying_model())) {}

void ErrorFeedback::compile_ahead(std::span<const HessianRows> expected) {
  if (!job_.device) return;
  std::set<std::int64_t> widths;
  for (const HessianRows& rows : expected) widths.insert(rows.width);
  compiling_ = std::jthread([this, widths](const std::stop_token& stop) {
    try {
      for (const std::int64_t width : widths) {
        if (stop.stop_requested()) return;
        factoring_.warmup({{"hessian", {width, width}}, {"order", {width}}, {"damping", {}}});
      }
    } catch (const std::exception& error) {
      // `factor` meets the same failure if it needs that width, and reports it.
      log_at(LogLevel::info, "a factorization was not compiled ahead: {}", error.what());
    }
  });
}

std::optional<Curvature> ErrorFeedback::factor(const Tensor& hessian, double least_damping) const {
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
    const double damping = mean > 0 ? std::max(share, least_damping) * mean : 1;
    const Outputs outputs =
        factoring_.run({{"hessian", hessian},
                        {"order", order},
                        {"damping", Tensor::from_doubles(DType::f32, {}, {&damping, 1})}});
    curvature.factor = result(outputs, 0);
    if (result(outputs, 1).to_integers()[0] == 0) return curvature;
  }
  return std::nullopt;
}

void ErrorFeedback::round(Grid& grid, const Curvature& curvature) const {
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
