// A convolution of a few channels, fused with the loop that prepares its image. Such pixels are too short for
// TMA, and storing the converted image would cost more than the convolution itself, so threads compute the
// pixels straight into shared memory, where wgmma reads them.

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/stem_layout.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/prologue.h"

namespace ingot::cuda {
namespace {

constexpr int warpgroup_threads = 128;
constexpr int most_columns = 128;
/// A thread holds these in registers, for its cell of the next patch.
constexpr std::int64_t most_loads = 32;

/// See kernels/hopper_stem.cuh.
struct StemTiling {
  int warpgroups = 0;
  /// On one SM.
  int blocks = 0;

  int registers() const { return 512 / (warpgroups * blocks) / 8 * 8; }
};

constexpr StemTiling tilings[] = {{4, 2}, {3, 2}, {5, 1}, {3, 1}};

/// The elements that the prologue loads for a cell, leaving out views that are the same for every pixel.
std::int64_t loads_per_cell(const Fused& prologue, const View& image, const StemLayout& layout) {
  const Dim& channels = image.shape[1];
  const auto is_image = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::load &&
           distinct_elements(instruction.view).sample() > channels.sample();
  };
  return std::ranges::count_if(prologue.instructions, is_image) * channels.sample() * layout.cell_pixels();
}

class StemKernel {
 public:
  /// `request` is for the convolution alone.
  StemKernel(const gpu::StepRequest& request, const Fused& prologue, const GemmProblem& problem,
             const StemLayout& layout, const StemTiling& tiling)
      : request_(request),
        prologue_(prologue),
        problem_(problem),
        layout_(layout),
        tiling_(tiling),
        image_(request.step.inputs[0]),
        columns_(static_cast<int>(round_up(problem.n, 32))),
        loads_(static_cast<int>(loads_per_cell(prologue, image_, layout))) {}

  bool fits() const {
    return spare_registers() >= -16 &&
           (shared_bytes() + block_overhead_bytes) * tiling_.blocks <= request_.chip.shared_bytes_per_sm;
  }

  std::string name() const { return text("hopper stem w{}b{}", tiling_.warpgroups, tiling_.blocks); }

  double microseconds() const {
    constexpr double latency_clocks = 1500;
    const double iterations =
        std::ceil(static_cast<double>(layout_.grid().count().sample()) / request_.chip.sms);
    // wgmma, loads and stores share the path to shared memory.
    const double moving = layout_.halves() / 2.0 * wgmma_clocks(columns_) + 8.0 * loads_ + columns_;
    const double computing = epilogue_clocks(request_.step.fused, 64 * columns_, 2) + 150;
    const double waiting = (latency_clocks + moving + computing) / (tiling_.warpgroups * tiling_.blocks);
    const double spilling = 4.0 * std::max(0, -spare_registers() - 8);
    const double clocks =
        iterations * (std::max(moving, computing) + waiting / 4 + spilling) + latency_clocks;
    return launch_and_run_microseconds(clocks, tiling_.blocks, request_);
  }

  gpu::Kernel write(const PackedWeights& packed) const {
    gpu::KernelWriter writer(request_.schedule);
    const View weights = packed.in_runs_of(usual_run);
    std::string source =
        "#include \"kernels/hopper_stem.cuh\"\n" + gpu::write_prologue(writer, prologue_, image_);
    source += define_results(writer, request_.step, problem_, usual_run, /*spare_registers=*/0);
    source += text(R"(struct Config {{
  static constexpr int tile_n = {}, chunks = {}, warpgroups = {};
  {}
}};
)",
                   columns_, problem_.chunks(), tiling_.warpgroups, layout_.config());
    source += define_wgmma("Wgmma", {image_.dtype, weights.dtype, columns_});
    std::vector<std::string> members = {layout_.grid().initializer(writer)};
    for (const Dim& size : Shape{image_.shape[3], image_.shape[2], problem_.n})
      members.push_back(writer.narrow_argument(size));
    const int threads = tiling_.warpgroups * warpgroup_threads;
    source += text(R"(
INGOT_KERNEL({}, {}) {{
  HopperStem<Config, Wgmma, Prologue, Results>(args, {{{}}}).run({});
}}
)",
                   threads, tiling_.blocks, join(members, ",\n      "),
                   writer.descriptor(tiled_map(weights, {columns_, problem_.tile_k()})));

    gpu::Kernel kernel = writer.finish("hopper_stem", source);
    kernel.grid = [needed = ceil_div(layout_.grid().count(), tiling_.warpgroups),
                   most = std::int64_t{request_.chip.sms} * tiling_.blocks](Bindings bindings) {
      return gpu::Grid{std::min(needed.evaluate(bindings), most), 1, 1};
    };
    kernel.threads = threads;
    kernel.shared_bytes = static_cast<int>(shared_bytes());
    return kernel;
  }

 private:
  int spare_registers() const { return tiling_.registers() - columns_ / 2 - loads_ - working_registers; }

  std::int64_t shared_bytes() const {
    // compute-sanitizer takes an operand to be this many adjacent bytes from its start, whatever its strides.
    constexpr std::int64_t operand_bytes = 64 * 32;
    return problem_.chunks() * columns_ * problem_.row_bytes +
           std::int64_t{layout_.patch_bytes()} * tiling_.warpgroups +
           std::max<std::int64_t>(problem_.column_cache_bytes(tiling_.warpgroups, columns_) + 8,
                                  operand_bytes);
  }

  gpu::StepRequest request_;
  const Fused& prologue_;
  GemmProblem problem_;
  StemLayout layout_;
  StemTiling tiling_;
  const View& image_;
  int columns_;
  int loads_;
};

/// The step as a GEMM of rows that hold each window's halves. No such rows are ever stored.
std::optional<GemmProblem> as_gemm(const gpu::StepRequest& request, const StemLayout& layout) {
  Step step = request.step;
  const View filters =
      request.schedule.add_constant(layout.arranged(request.schedule.weight(step.inputs[1])));
  step.inputs[1] = reshaped(filters, {filters.shape[0], filters.shape[1], 1, 1}).value();
  TensorType rows = {step.inputs[0].dtype, step.fused.shape};
  rows.shape[1] = filters.shape[1];
  step.inputs[0] = dense_view(step.inputs[0].buffer, rows, channels_last_order(4));
  for (WindowAxis& axis : std::get<op::Conv>(*step.op).window) axis = {.output = axis.output};
  std::optional<GemmProblem> problem = gemm_problem({request.schedule, step, request.chip});
  if (problem) problem->row_bytes = 128;
  return problem;
}

bool is_supported(const gpu::StepRequest& request, const Fused& prologue, const StemLayout& layout) {
  const Step& step = request.step;
  const auto& conv = std::get<op::Conv>(*step.op);
  const View& image = step.inputs[0];
  const View& filters = step.inputs[1];
  const bool is_known = request.schedule.is_constant(filters) && is_static(filters.shape) &&
                        is_static(filters.strides) && filters.offset.is_constant();
  // Only TMA rounds to tf32.
  return !conv.transposed && conv.groups == 1 && size_of(image.dtype) <= 2 && is_known &&
         filters.shape[0].sample() <= most_columns && loads_per_cell(prologue, image, layout) <= most_loads &&
         gpu::fits_32_bits(image.shape[0] * image.shape[2] * image.shape[3]);
}

}  // namespace

std::vector<gpu::Candidate> hopper_stem_candidates(const gpu::StepRequest& region) {
  const Fused& prologue = region.step.parts.at(0).fused;
  const gpu::StepRequest request = {region.schedule, region.step.parts.at(1), region.chip, region.allow_tf32};
  const std::optional<StemLayout> layout =
      StemLayout::of(request.step.inputs[0], std::get<op::Conv>(*request.step.op).window);
  if (!layout || !is_supported(request, prologue, *layout)) return {};
  const std::optional<GemmProblem> problem = as_gemm(request, *layout);
  if (!problem) return {};

  const PackedWeights weights(request.schedule, *problem);
  std::vector<gpu::Candidate> candidates;
  for (const StemTiling& tiling : tilings) {
    const StemKernel kernel(request, prologue, *problem, *layout, tiling);
    if (!kernel.fits()) continue;
    candidates.push_back({kernel.name(), KernelFamily::native, kernel.microseconds(),
                          [kernel, weights] { return std::vector<gpu::Launch>{kernel.write(weights)}; }});
  }
  return candidates;
}

}  // namespace ingot::cuda
