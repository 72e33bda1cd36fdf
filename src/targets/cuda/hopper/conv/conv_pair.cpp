// Finds the convolutions that kernels/conv/conv_pair.cuh can run together, lays out its shared memory, and
// cuts the image into walks.
#include "targets/cuda/hopper/conv/conv_pair.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/conv/slab_results.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/conv/channel_mixing.h"

namespace ingot::cuda {
namespace {

constexpr int line_pixels = 64;
constexpr std::int64_t widest_pixel_bytes = 128;
constexpr std::int64_t most_columns = 64;
/// A window's reach along either axis. Each tap is unrolled.
constexpr std::int64_t longest_span = 5;

std::int64_t span_of(const WindowAxis& axis) { return (axis.size - 1) * axis.dilation + 1; }

/// One of the two convolutions. A pixel of its input is one row of a tile.
struct Layer {
  static std::optional<Layer> of(const Step& step, const Schedule& schedule) {
    const auto* conv = step.op ? std::get_if<op::Conv>(&*step.op) : nullptr;
    const auto is_plain = [](const WindowAxis& axis) {
      return axis.stride == 1 && span_of(axis) <= longest_span;
    };
    if (conv == nullptr || conv->window.size() != 2 || !std::ranges::all_of(conv->window, is_plain))
      return std::nullopt;
    std::optional<GemmProblem> gemm = as_plain_gemm(step, schedule);
    if (!gemm || gemm->taps == 1) return std::nullopt;
    // Taps that were merged into the channels are wanted apart.
    gemm->inputs = transposed(step.inputs[0], channels_last_order(4));
    gemm->window = conv->window;
    gemm->taps = conv->window[0].size * conv->window[1].size;
    gemm->channels = gemm->inputs.shape.back().sample();
    Layer layer = {&step.fused, *gemm};
    if (layer.pixel_bytes() > widest_pixel_bytes || gemm->n > most_columns) return std::nullopt;
    layer.gemm.row_bytes = static_cast<int>(std::bit_ceil<std::uint64_t>(layer.pixel_bytes()));
    return layer;
  }

  const WindowAxis& down() const { return gemm.window.value()[0]; }
  const WindowAxis& across() const { return gemm.window.value()[1]; }
  int element_bytes() const { return static_cast<int>(size_of(gemm.inputs.dtype)); }
  int pixel_bytes() const { return static_cast<int>(round_up(gemm.channels * element_bytes(), 32)); }
  int line_bytes() const { return static_cast<int>(round_up(width, 8)) * gemm.row_bytes; }
  int weight_bytes() const { return static_cast<int>(round_up(gemm.taps * tile_n * gemm.row_bytes, 1024)); }
  int entry_width() const { return gpu::power_of_two_factor(gemm.n, widest); }
  int entry_bytes() const { return column_entry_bytes(*epilogue, gemm.axes, entry_width()); }
  int column_bytes() const { return tile_n / entry_width() * entry_bytes(); }
  double multiplying_clocks() const {
    return static_cast<double>(gemm.taps * pixel_bytes()) / 32 * wgmma_clocks(tile_n);
  }
  double finishing_clocks() const { return epilogue_clocks(*epilogue, line_pixels * tile_n, 2); }

  const Fused* epilogue = nullptr;
  GemmProblem gemm;
  int tile_n = 0;
  int run = 0;
  /// The most columns that its epilogue takes at once.
  int widest = 0;
  /// The pixels in a line of its ring, and the number of lines.
  int width = line_pixels;
  int lines = 0;
};

/// The lines of outputs in a walk that leave the busiest SM the least to do, and how many it then takes.
std::pair<std::int64_t, std::int64_t> best_walks(std::int64_t strips, std::int64_t height, int sms) {
  // A walk's halo and its start cost about as much as this many lines of both layers.
  constexpr std::int64_t overhead = 2;
  std::pair<std::int64_t, std::int64_t> best = {height, divide_up(strips, sms)};
  const auto cost = [](const auto& walks) { return (walks.first + overhead) * walks.second; };
  for (std::int64_t parts = 2; parts <= std::min<std::int64_t>(height, sms); ++parts) {
    const std::int64_t lines = divide_up(height, parts);
    const std::pair walks(lines, divide_up(strips * divide_up(height, lines), sms));
    if (cost(walks) < cost(best)) best = walks;
  }
  return best;
}

class PairKernel {
 public:
  static std::optional<PairKernel> of(const Step& first_step, const Step& last_step,
                                      const Schedule& schedule) {
    std::optional<Layer> first = Layer::of(first_step, schedule);
    std::optional<Layer> last = first ? Layer::of(last_step, schedule) : std::nullopt;
    if (!last || first_step.fused.stores.size() != 1 ||
        first_step.fused.stores[0].view != last_step.inputs[0] ||
        !gpu::as_rows(last_step.inputs[0], gpu::pixel_axes(4)) ||
        gpu::loads_from(last_step.fused, first_step)) {
      return std::nullopt;
    }
    first->tile_n = last->gemm.tile_k();
    first->run = first->tile_n / 4;
    first->widest = std::min(first->run, usual_run);
    first->width += static_cast<int>(span_of(first->across())) - 1;
    last->run = last->widest = last->gemm.n <= 16 ? usual_run / 2 : stored_run(last_step.fused, last->gemm.n);
    last->tile_n = static_cast<int>(round_up(last->gemm.n, std::int64_t{4} * last->run));
    return PairKernel(*first, *last);
  }

  /// Gives the rings as many lines as there is room for. Returns false if that is too few.
  bool fit(const gpu::Chip& chip, int members) {
    members_ = members;
    const int room = chip.shared_bytes_per_sm - block_overhead_bytes;
    first_.lines = static_cast<int>(span_of(first_.down())) + 1;
    last_.lines = static_cast<int>(span_of(last_.down())) + 1;
    if (shared_bytes() > room) return false;
    constexpr int further_lines = 8;
    for (int i = 0; i < further_lines; ++i) {
      for (Layer* layer : {&first_, &last_}) {
        const bool is_of_use = layer == &first_ || i < 2 * members;
        if (is_of_use && shared_bytes() + layer->line_bytes() + 16 <= room) ++layer->lines;
      }
    }
    return true;
  }

  std::string name() const { return text("hopper pair w{}", 2 * members_); }

  double microseconds(const gpu::StepRequest& request) const {
    const auto [lines, walks] =
        best_walks((images() * strips()).sample(), last_.down().output.sample(), request.chip.sms);
    const auto clocks_of = [&](const Layer& layer, std::int64_t count) {
      const double alone = layer.multiplying_clocks() + 1.2 * layer.finishing_clocks() + 300;
      return static_cast<double>(count * walks) *
             std::max({layer.multiplying_clocks(), layer.finishing_clocks(), alone / (2 * members_)});
    };
    // The epilogues take their share of shared memory's bandwidth, and each layer starts and ends alone.
    const double clocks =
        1.15 * (clocks_of(first_, lines + span_of(last_.down()) - 1) + clocks_of(last_, lines)) +
        first_.weight_bytes() / sm_intake + 2 * (first_.finishing_clocks() + last_.finishing_clocks()) + 400;
    return launch_and_run_microseconds(clocks, 1, request);
  }

  gpu::Kernel write(const gpu::StepRequest& request) const {
    Schedule& schedule = request.schedule;
    gpu::KernelWriter writer(schedule);
    std::string source;
    std::vector<std::string> members;
    std::vector<std::string> maps = {
        writer.descriptor(tiled_map(first_.gemm.inputs, {1, 1, first_.width, first_.gemm.tile_k()}))};
    bool has_constant_columns = true;
    // The last layer reads a little past its ring, and so into the first one's.
    const std::array ring_offsets = {last_ring_offset() + ring_bytes(last_), last_ring_offset()};
    int weights_offset = 0;
    int columns_offset = ring_offsets[0] + ring_bytes(first_);
    for (const bool is_last : {false, true}) {
      const Layer& layer = is_last ? last_ : first_;
      const GemmProblem& gemm = layer.gemm;
      const std::string name = is_last ? "Last" : "First";
      source += gpu::write_epilogue(writer, *layer.epilogue, gemm.axes, layer.widest, name + "Epilogue",
                                    {.store = is_last ? -1 : 0})
                    .source;
      source += define_wgmma(name + "Wgmma", {gemm.inputs.dtype, gemm.weights.dtype, layer.tile_n});
      source += gpu::struct_text(
          name + "Layer",
          {{"taps_across", static_cast<int>(layer.across().size)},
           {"taps_down", static_cast<int>(layer.down().size)},
           {"dilation_across", static_cast<int>(layer.across().dilation)},
           {"dilation_down", static_cast<int>(layer.down().dilation)},
           {"row_bytes", gemm.row_bytes},
           {"pixel_bytes", layer.pixel_bytes()},
           {"element_bytes", layer.element_bytes()},
           {"tile_n", layer.tile_n},
           {"run", layer.run},
           {"entry_bytes", layer.entry_bytes()},
           {"lines", layer.lines},
           {"line_bytes", layer.line_bytes()},
           {"ring_offset", ring_offsets[is_last ? 1 : 0]},
           {"weights_offset", std::exchange(weights_offset, layer.weight_bytes())},
           {"columns_offset", std::exchange(columns_offset, columns_offset + layer.column_bytes())}});
      for (const Dim& size :
           Shape{layer.across().output, layer.down().output, layer.across().pad, layer.down().pad, gemm.n})
        members.push_back(writer.narrow_argument(size));
      maps.push_back(writer.descriptor(
          tiled_map(PackedWeights(schedule, gemm).in_runs_of(layer.run), {layer.tile_n, gemm.tile_k()})));
      has_constant_columns &= gpu::has_constant_columns(*layer.epilogue, gemm.axes, schedule);
    }
    source += gpu::struct_text("Config", {gpu::Setting("using First = FirstLayer;"),
                                          gpu::Setting("using Last = LastLayer;"),
                                          {"Middle", last_.gemm.inputs.dtype},
                                          {"members", members_},
                                          {"has_constant_columns", has_constant_columns},
                                          {"barriers_offset", columns_offset}});

    const Dim all_strips = images() * strips();
    const Dim height = last_.down().output;
    const gpu::LateSize walk_lines = [=, sms = request.chip.sms](Bindings bindings) {
      return best_walks(all_strips.evaluate(bindings), height.evaluate(bindings), sms).first;
    };
    members.push_back(writer.narrow_argument(images()));
    members.push_back(writer.narrow_argument(strips()));
    members.push_back(text("int({})", writer.argument(walk_lines)));
    members.push_back(writer.backwards());
    const int threads = 2 * members_ * 128 + 32;
    gpu::Kernel kernel =
        writer.finish("hopper_pair", text(R"(#include "kernels/conv/conv_pair.cuh"
{}
INGOT_KERNEL({}, 1) {{
  ConvPair<Config, FirstWgmma, FirstEpilogue, LastWgmma, LastEpilogue>(args, {{{}}}).run({});
}}
)",
                                          source, threads, join(members, ",\n      "), join(maps)));
    kernel.grid = [=, sms = request.chip.sms](Bindings bindings) {
      const std::int64_t walks =
          all_strips.evaluate(bindings) * divide_up(height.evaluate(bindings), walk_lines(bindings));
      return gpu::Grid{std::min<std::int64_t>(walks, sms), 1, 1};
    };
    kernel.threads = threads;
    kernel.shared_bytes = shared_bytes();
    return kernel;
  }

  /// Six warpgroups leave a thread 80 registers.
  int most_members() const { return std::max(first_.tile_n, last_.tile_n) <= 32 ? 3 : 2; }

 private:
  PairKernel(Layer first, Layer last) : first_(std::move(first)), last_(std::move(last)) {}

  const Dim& images() const { return first_.gemm.inputs.shape[0]; }
  Dim strips() const { return ceil_div(last_.across().output, line_pixels + 1 - span_of(last_.across())); }
  static int ring_bytes(const Layer& layer) { return layer.lines * layer.line_bytes(); }
  int last_ring_offset() const { return first_.weight_bytes() + last_.weight_bytes(); }
  int shared_bytes() const {
    int bytes = 0;
    for (const Layer* layer : {&first_, &last_})
      bytes +=
          layer->weight_bytes() + ring_bytes(*layer) + layer->column_bytes() + 8 * (2 * layer->lines + 1);
    return bytes;
  }

  Layer first_;
  Layer last_;
  int members_ = 0;
};

}  // namespace

std::vector<Region> conv_pair_regions(const Dataflow& flow) {
  const Schedule& schedule = flow.schedule();
  std::vector<Region> regions;
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    if (!step.op || !std::holds_alternative<op::Conv>(*step.op)) continue;
    const int input = step.inputs[0].buffer;
    const std::vector<int>& writers = flow.writers(input);
    if (schedule.buffers[input].kind == Buffer::Kind::scratch && writers.size() == 1 &&
        flow.readers(input).size() == 1 && PairKernel::of(schedule.steps[writers[0]], step, schedule)) {
      regions.push_back({{writers[0], i}});
    }
  }
  return regions;
}

std::vector<gpu::Candidate> conv_pair_candidates(const gpu::StepRequest& request) {
  const std::vector<Step>& parts = request.step.parts;
  std::optional<PairKernel> kernel =
      parts.size() == 2 ? PairKernel::of(parts[0], parts[1], request.schedule) : std::nullopt;
  std::vector<gpu::Candidate> candidates;
  for (int members = 2; kernel && members <= kernel->most_members(); ++members) {
    if (!kernel->fit(request.chip, members)) continue;
    candidates.push_back(
        {kernel->name(), KernelFamily::native, kernel->microseconds(request),
         [request, kernel = *kernel] { return std::vector<gpu::Launch>{kernel.write(request)}; }});
  }
  return candidates;
}

}  // namespace ingot::cuda
