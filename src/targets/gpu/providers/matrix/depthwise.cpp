// Offers kernels/matrix/depthwise.cuh. The candidates differ in a thread's run of outputs: a longer run
// shares more loads, and leaves fewer threads to fill the SMs.
#include <algorithm>

#include "base/check.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

constexpr int threads = 128;
/// Beyond these, an implicit GEMM has a large enough N, and a line of weights no longer fits in registers.
constexpr std::int64_t largest_multiplier = 4;
constexpr std::int64_t most_unrolled_taps = 7;
constexpr std::int64_t most_unrolled_span = 32;

bool unrolls(const op::Conv& conv) {
  const WindowAxis& last = conv.window.back();
  return !conv.transposed && last.size <= most_unrolled_taps && last.stride <= last.size &&
         last.dilation <= most_unrolled_span / last.size;
}

/// The weights as [taps, channels]. Constants are stored again in that order, which allows vector loads.
View weights_by_tap(Schedule& schedule, const View& w) {
  const Dim taps = product(std::span(w.shape).subspan(2));
  const View view{w.buffer, w.dtype, {taps, w.shape[0]}, {1, taps}, w.offset};
  return schedule.is_constant(w) ? schedule.add_constant(schedule.weight(view)) : view;
}

Kernel depthwise_kernel(const StepRequest& request, int widest, int run) {
  const Step& step = request.step;
  const auto& conv = std::get<op::Conv>(*step.op);
  const WindowAxis& last = conv.window.back();
  const View& x = step.inputs[0];
  const View w = weights_by_tap(request.schedule, step.inputs[1]);
  const Dim multiplier = floor_div(w.shape[1], conv.groups);
  const Dim results = product(step.fused.shape);

  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer,
                          !window_fits_32_bits(conv, x) || !fits_32_bits(w) || !fits_32_bits(results));
  MatrixAxes axes{.rows = {0}, .column = 1};
  Dim lines = x.shape[0];
  for (int axis = 2; axis < x.rank(); ++axis) {
    axes.rows.push_back(axis);
    if (axis + 1 < x.rank()) lines *= step.fused.shape[axis];
  }
  const EpilogueCode epilogue = write_epilogue(writer, step.fused, axes, widest);
  const int width = epilogue.width;
  const Dim vectors = floor_div(w.shape[1], width);
  const Dim runs = ceil_div(last.output, run);
  const Dim count = lines * runs * vectors;
  const bool unrolled = unrolls(conv);
  const std::string config =
      struct_text("Config", {Setting(sizes.definition()),
                             {"X", x.dtype},
                             {"W", w.dtype},
                             {"rank", x.rank() - 2},
                             {"transposed", conv.transposed},
                             {"threads", threads},
                             {"width", width},
                             {"run", run},
                             {"x_width", multiplier == 1 && vector_width(x, 1, width) == width ? width : 1},
                             {"w_width", vector_width(w, 1, width) == width ? width : 1},
                             {"taps", unrolled ? static_cast<int>(last.size) : 1},
                             {"stride", unrolled ? static_cast<int>(last.stride) : 1},
                             {"dilation", unrolled ? static_cast<int>(last.dilation) : 1}});
  const std::string body = text(R"({}#include "kernels/matrix/depthwise.cuh"

{}
{}
INGOT_KERNEL({}, 3) {{
  using Index = Config::Index;
  const Depthwise<Config> conv{{
      .x = {}, .w = {},
      .w_channel_stride = {}, .w_tap_stride = {}, .taps = {}, .multiplier = {},
      .count = {}, .channel_vectors = {}, .runs = {},
      .window = {}}};
  depthwise<Config, Epilogue>(args, conv);
}}
)",
                                includes_for(x.dtype), epilogue.source, config, threads, writer.pointer(x),
                                writer.pointer(w), sizes.index(w.strides[1]), sizes.index(w.strides[0]),
                                sizes.index(w.shape[0]), sizes.divisor(multiplier), sizes.index(count),
                                sizes.divisor(vectors), sizes.divisor(runs), sizes.window(conv, x));
  Kernel kernel = writer.finish("depthwise", body);
  kernel.grid = [count](Bindings bindings) {
    return Grid{divide_up(count.evaluate(bindings), threads), 1, 1};
  };
  kernel.threads = threads;
  return kernel;
}

double depthwise_microseconds(const StepRequest& request, int width, int run) {
  const Step& step = request.step;
  const Chip& chip = request.chip;
  const WindowAxis& last = std::get<op::Conv>(*step.op).window.back();
  const Work work = work_of(step, request.schedule.symbols->samples());
  // Each multiplication comes with its share of loading and converting an input and a weight.
  const double overhang =
      static_cast<double>(round_up(last.output.sample(), run)) / static_cast<double>(last.output.sample());
  const double instructions =
      0.5 * static_cast<double>(work.flops) * (1.3 + (2.0 + 6.0 / width) / run) * overhang;
  const double thread_count = static_cast<double>(product(step.fused.shape).sample()) / (width * run);
  const double busy_share = std::min(1.0, thread_count / (chip.sms * 256.0));
  const double computing = instructions / (busy_share * chip.flops_per_second * 1e-6 / 35);
  return 2 * launch_microseconds + computing +
         static_cast<double>(work.bytes) / (chip.bytes_per_second * 1e-6);
}

}  // namespace

void add_depthwise_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const auto& conv = std::get<op::Conv>(*request.step.op);
  const View& w = request.step.inputs[1];
  if (conv.groups == 1 || w.shape[1] != 1 || w.shape[0].sample() / conv.groups > largest_multiplier) return;
  const int widest = power_of_two_factor(w.shape[0], std::min(8, full_width(w.dtype)));
  const auto offer = [&](int width, int run) {
    candidates.push_back({.name = text("portable depthwise, {} channels in runs of {}", width, run),
                          .microseconds = depthwise_microseconds(request, width, run),
                          .build = [request, width, run] {
                            return std::vector<Launch>{depthwise_kernel(request, width, run)};
                          }});
  };
  offer(widest, 1);
  if (!unrolls(conv)) return;
  offer(widest, 2);
  offer(widest, 4);
  // Long runs share the most inputs under a wide window. Take the length that overhangs a line less.
  const std::int64_t outputs = conv.window.back().output.sample();
  const int long_run = round_up(outputs, 7) < round_up(outputs, 8) ? 7 : 8;
  if (conv.window.back().stride <= 2) {
    offer(std::min(widest, 4), long_run);
    if (widest > 4) offer(widest, long_run);
  }
}

}  // namespace ingot::gpu
