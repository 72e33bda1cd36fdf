// Decides whether Hopper's GEMM can run a step, and describes it. TMA must be able to read the inputs where
// they are: as a matrix if its rows are evenly spaced, and otherwise in im2col mode.
#include "targets/cuda/hopper/gemm_problem.h"

#include "base/check.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"

namespace ingot::cuda {
namespace {

/// The widest rows that pad the channels by at most a third, or else the narrowest.
int row_bytes_for(std::int64_t channel_bytes) {
  for (const int bytes : {128, 64}) {
    if (round_up(channel_bytes, bytes) * 3 <= channel_bytes * 4) return bytes;
  }
  return 32;
}

bool view_as_rows(GemmProblem& problem, const View& inputs) {
  const std::optional<View> rows = reshaped(inputs, {problem.m, inputs.shape.back()});
  if (rows) problem.inputs = *rows;
  return rows.has_value();
}

/// Where a row of taps is one run of memory, and each is too short to copy well, makes that run the channels.
void merge_taps_into_channels(View& inputs, WindowAxis& across) {
  const int last = inputs.rank() - 2;
  const Dim channels = inputs.shape.back();
  const Dim starts = inputs.shape[last] - (across.size - 1);
  if (channels.sample() * size_of(inputs.dtype) >= 128 || across.pad != 0 || across.dilation != 1 ||
      inputs.strides[last] != channels || !decide_less((across.output - 1) * across.stride, starts)) {
    return;
  }
  inputs.shape[last] = starts;
  inputs.shape.back() = channels * across.size;
  across.size = 1;
}

/// Makes one pixel of the short ones that a stride covers, since TMA's time goes by their number. Zero
/// weights fill the window to whole such pixels, so this is only for integers, which have no NaN to spread.
void join_strided_pixels(GemmProblem& problem, View& inputs, WindowAxis& across) {
  const int last = inputs.rank() - 2;
  const Dim channels = inputs.shape.back();
  const std::int64_t stride = across.stride;
  if (!is_integer(inputs.dtype) || stride == 1 || channels.sample() * stride > 64 || across.size <= stride ||
      across.dilation != 1 || !across.pad.is_constant() || across.pad.sample() < 0 ||
      inputs.strides[last] != channels || inputs.shape[last].known_divisor() % stride != 0) {
    return;
  }
  const std::int64_t pad = divide_up(across.pad.sample(), stride);
  const std::int64_t before = pad * stride - across.pad.sample();
  const std::int64_t size = divide_up(before + across.size, stride);
  problem.zero_taps = {before, size * stride - before - across.size};
  inputs.shape[last] = floor_div(inputs.shape[last], stride);
  inputs.shape.back() = inputs.strides[last] = channels * stride;
  across = {.size = size, .pad = pad, .output = across.output};
}

bool describe_conv(GemmProblem& problem, const op::Conv& conv, const Step& step) {
  if (conv.transposed || conv.window.size() > 3) return false;
  const AxisOrder channels_last = channels_last_order(step.inputs[0].rank());
  View inputs = transposed(step.inputs[0], channels_last);
  problem.weights = transposed(step.inputs[1], channels_last);
  problem.axes = {.rows = {channels_last.begin(), channels_last.end() - 1}, .column = 1};
  std::vector<WindowAxis> window = conv.window;
  problem.m = inputs.shape[0];
  bool is_pointwise = true;
  for (std::size_t i = 0; i < window.size(); ++i) {
    problem.m *= window[i].output;
    is_pointwise = is_pointwise && window[i] == WindowAxis{.output = inputs.shape[i + 1]};
  }
  problem.groups = conv.groups;
  if (conv.groups > 1) {
    inputs.shape.back() = problem.weights.shape.back();
  } else {
    if (is_pointwise && view_as_rows(problem, inputs)) return true;
    merge_taps_into_channels(inputs, window.back());
    join_strided_pixels(problem, inputs, window.back());
  }
  problem.inputs = inputs;
  problem.window = window;
  for (const WindowAxis& axis : window) problem.taps *= axis.size;
  return is_mappable(window, inputs);
}

bool describe_matmul(GemmProblem& problem, const Step& step) {
  const View& a = step.inputs[0];
  if (step.inputs[1].rank() != 2) return false;
  problem.weights = transposed(step.inputs[1], std::array{1, 0});
  problem.axes = {.rows = row_major_order(a.rank() - 1), .column = a.rank() - 1};
  problem.m = product(std::span(a.shape).first(a.rank() - 1));
  if (view_as_rows(problem, a)) return true;

  // Rows with gaps between their runs, as in a part of each sequence, are a pointwise convolution's pixels.
  constexpr int most_axes = 5;
  if (a.rank() > most_axes) return false;
  problem.inputs = a;
  std::vector<WindowAxis>& window = problem.window.emplace();
  for (int axis = 1; axis + 1 < a.rank(); ++axis) window.push_back({.output = a.shape[axis]});
  return is_mappable(window, a);
}

std::optional<GemmProblem> describe(const Step& step, const Schedule& schedule) {
  const View& weights = step.inputs[1];
  const DType type = step.inputs[0].dtype;
  const auto* conv = std::get_if<op::Conv>(&*step.op);
  const DType result = conv != nullptr ? conv->result : std::get<op::MatMul>(*step.op).result;
  if (!is_wgmma_type(type) || (is_integer(type) && result != DType::i32)) {
    return std::nullopt;
  }
  if (!schedule.is_constant(weights) || !is_static(weights.shape) || !is_static(weights.strides) ||
      !weights.offset.is_constant()) {
    return std::nullopt;
  }

  GemmProblem problem;
  if (!(conv != nullptr ? describe_conv(problem, *conv, step) : describe_matmul(problem, step)))
    return std::nullopt;
  problem.n = problem.weights.shape[0].sample();
  problem.channels = problem.inputs.shape.back().sample();
  problem.row_bytes = row_bytes_for(problem.channels * static_cast<std::int64_t>(size_of(type)));
  constexpr int most_column_bytes = 12;
  const int column_bytes = gpu::bytes_per_column(step.fused, problem.axes);
  problem.column_bytes = column_bytes <= most_column_bytes ? column_bytes : 0;
  // Tiles are counted in 32 bits, and the number of K tiles is multiplied by a block's rank.
  constexpr std::int64_t most_k_tiles = 1 << 22;
  const bool fits = is_mappable(problem.inputs) && gpu::fits_32_bits(problem.m) &&
                    gpu::fits_32_bits(problem.n) &&
                    gpu::fits_32_bits(ceil_div(problem.m, 64) * divide_up(problem.n, 32)) &&
                    problem.k_tiles() < most_k_tiles;
  return fits ? std::optional(problem) : std::nullopt;
}

bool has_groups(const Step& step) {
  const auto* conv = std::get_if<op::Conv>(&step.op.value());
  return conv != nullptr && conv->groups > 1;
}

bool needs_true_float32(const gpu::StepRequest& request) {
  return request.step.inputs[0].dtype == DType::f32 && !request.allow_tf32;
}

}  // namespace

std::optional<GemmProblem> gemm_problem(const gpu::StepRequest& request) {
  return needs_true_float32(request) ? std::nullopt : gemm_problem(request.step, request.schedule);
}

std::optional<GemmProblem> gemm_problem(const Step& step, const Schedule& schedule) {
  return has_groups(step) ? std::nullopt : describe(step, schedule);
}

std::optional<GemmProblem> grouped_problem(const gpu::StepRequest& request) {
  if (!has_groups(request.step) || needs_true_float32(request)) return std::nullopt;
  return describe(request.step, request.schedule);
}

std::string windows_text(gpu::KernelWriter& writer, const GemmProblem& problem) {
  if (!problem.window) return "Windows<1>{}";
  std::vector<std::string> axes;
  for (const WindowAxis& axis : *problem.window) {
    std::vector<std::string> members = {writer.divisor(axis.output)};
    for (const Dim& size : Shape{axis.stride, axis.pad, axis.dilation, axis.size})
      members.push_back(writer.narrow_argument(size));
    axes.insert(axes.begin(), "{" + join(members) + "}");
  }
  return text("Windows<{}>{{{{{}}}, {}}}", axes.size(), join(axes, ",\n      "),
              writer.narrow_argument(problem.chunks()));
}

gpu::Descriptor input_map(const GemmProblem& problem, int rows) {
  return problem.window ? im2col_map(problem.inputs, *problem.window, rows, problem.tile_k())
                        : tiled_map(problem.inputs, {rows, problem.tile_k()});
}

}  // namespace ingot::cuda
