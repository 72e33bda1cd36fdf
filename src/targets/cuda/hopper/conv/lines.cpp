#include "targets/cuda/hopper/conv/lines.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"

namespace ingot::cuda {
namespace {

constexpr int plane_channels = 16;
/// A group's filters then need only be a multiple of 16.
constexpr int run = 4;
constexpr int stages = 6;
constexpr int threads = 2 * 128 + 32;

class LineKernel {
 public:
  LineKernel(const gpu::StepRequest& request, const op::Conv& conv, int slabs)
      : request_(request),
        axis_(conv.window[0]),
        groups_(conv.groups),
        slabs_(slabs),
        filters_(request.step.inputs[1].shape[0].sample() / groups_),
        channels_(request.step.inputs[1].shape[1].sample()),
        inputs_(transposed(request.step.inputs[0], channels_last_order(3))) {
    inputs_.shape.insert(inputs_.shape.begin() + 1, 1);
    inputs_.strides.insert(inputs_.strides.begin() + 1, 0);
  }

  bool fits() const {
    constexpr int most_filters = 128;
    return channels_ % plane_channels == 0 && filters_ % (4 * run) == 0 && filters_ <= most_filters &&
           shared_bytes() <= request_.chip.shared_bytes_per_block && is_mappable(inputs_) &&
           gpu::fits_32_bits(inputs_.shape[0] * axis_.output) && gpu::fits_32_bits(blocks());
  }

  std::string name() const { return text("hopper lines of {}", outputs()); }

  double microseconds() const {
    const int n = static_cast<int>(filters_);
    const auto steps = static_cast<double>(axis_.size * planes());
    const double multiplying = steps * std::max(2 * slabs_ * wgmma_clocks(n), n * 32 / sm_intake);
    const double loading = static_cast<double>(planes() * boxes() * 64) * pixel_clocks;
    const double rounds = std::ceil(static_cast<double>(blocks().sample()) / request_.chip.sms);
    const double epilogue = epilogue_clocks(request_.step.fused, outputs() * n, 2);
    return launch_and_run_microseconds(rounds * (loading + multiplying + epilogue + 1500), 1, request_);
  }

  gpu::Kernel write() const {
    // The filters of all the groups are one matrix, whose rows are padded for no tap.
    const std::int64_t n = groups_ * filters_;
    const std::int64_t k = axis_.size * channels_;
    const View filters =
        reshaped(transposed(request_.step.inputs[1], channels_last_order(3)), {n, k}).value();
    const GemmProblem problem = {
        .inputs = inputs_, .weights = filters, .axes = {.rows = {0, 2}, .column = 1}, .n = n, .channels = k};
    const View weights = PackedWeights(request_.schedule, problem).in_runs_of(run);

    gpu::KernelWriter writer(request_.schedule);
    constexpr int registers = 168;
    const int spare_registers = std::max<int>(registers - slabs_ * filters_ / 2 - working_registers, 0);
    const std::string results = define_results(writer, request_.step, problem, run, spare_registers);
    const std::vector<std::string> members = {writer.narrow_argument(axis_.output),
                                              writer.narrow_argument(axis_.pad), writer.divisor(groups_),
                                              writer.divisor(lines()), writer.later_weights(weights)};
    const std::string input_map = writer.descriptor(tiled_map(inputs_, {1, 1, 64, plane_channels}));
    const std::string weight_map = writer.descriptor(tiled_map(weights, {static_cast<int>(filters_), 64}));
    const std::string wgmma =
        define_wgmma("Wgmma", {inputs_.dtype, weights.dtype, static_cast<int>(filters_)});
    gpu::Kernel kernel = writer.finish(
        "hopper_lines", text(R"(#include "kernels/hopper_lines.cuh"
{}struct Config {{
  static constexpr int tile_n = {}, planes = {}, taps = {}, dilation = {}, slabs = {}, boxes = {}, stages = {};
}};
{}
INGOT_KERNEL({}, 1) {{ HopperLines<Config, Wgmma, Results>(args, {{{}}}).run({}, {}); }}
)",
                             results, filters_, planes(), axis_.size, axis_.dilation, slabs_, boxes(), stages,
                             wgmma, threads, join(members), input_map, weight_map));
    kernel.grid = [count = blocks()](Bindings bindings) { return gpu::Grid{count.evaluate(bindings), 1, 1}; };
    kernel.threads = threads;
    kernel.shared_bytes = static_cast<int>(shared_bytes());
    // Otherwise two blocks may share an SM while the last kernel is leaving the others.
    if (blocks().sample() <= request_.chip.sms)
      kernel.shared_bytes = std::max(kernel.shared_bytes, request_.chip.shared_bytes_per_sm / 2);
    return kernel;
  }

 private:
  int outputs() const { return 2 * slabs_ * 64; }
  Dim lines() const { return ceil_div(axis_.output, outputs()); }
  Dim blocks() const { return inputs_.shape[0] * lines() * groups_; }
  std::int64_t planes() const { return channels_ / plane_channels; }
  std::int64_t boxes() const { return divide_up(outputs() + (axis_.size - 1) * axis_.dilation, 64); }
  std::int64_t shared_bytes() const {
    return stages * (filters_ * 128 + 16) + planes() * boxes() * 64 * 32 + 8;
  }

  gpu::StepRequest request_;
  WindowAxis axis_;
  std::int64_t groups_;
  int slabs_;
  std::int64_t filters_;
  std::int64_t channels_;
  /// [images, 1, pixels, channels].
  View inputs_;
};

}  // namespace

void add_line_candidates(const gpu::StepRequest& request, std::vector<gpu::Candidate>& candidates) {
  const auto& conv = std::get<op::Conv>(request.step.op.value());
  const View& weights = request.step.inputs[1];
  if (conv.transposed || conv.groups == 1 || conv.window.size() != 1 || conv.window[0].stride != 1 ||
      !is_float(weights.dtype) || bits_of(weights.dtype) != 16 || !request.schedule.is_constant(weights) ||
      !is_static(weights.shape) || !weights.offset.is_constant())
    return;
  for (const int slabs : {1, 2}) {
    const LineKernel kernel(request, conv, slabs);
    if (!kernel.fits()) continue;
    candidates.push_back({kernel.name(), KernelFamily::native, kernel.microseconds(),
                          [kernel] { return std::vector<gpu::Launch>{kernel.write()}; }});
  }
}

}  // namespace ingot::cuda
