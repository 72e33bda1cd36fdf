#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/patch_grid.h"
#include "targets/cuda/hopper/product.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/tensor_map.h"
#include "targets/gpu/loops/prologue.h"

namespace ingot::cuda {
namespace {

constexpr int warpgroup_threads = 128;
constexpr int part_bytes = 16;
constexpr int most_columns = 128;
/// A thread holds these in registers, for its pixel of the next patch.
constexpr std::int64_t most_loads = 32;

/// See kernels/hopper_stem.cuh.
struct StemTiling {
  int warpgroups = 0;
  /// On one processor.
  int blocks = 0;

  int registers() const { return 512 / (warpgroups * blocks) / 8 * 8; }
};

constexpr StemTiling tilings[] = {{4, 2}, {3, 2}, {5, 1}, {3, 1}};

/// The elements that the prologue loads for a pixel, leaving out views that are the same for every pixel.
std::int64_t loads_per_pixel(const Step& step) {
  const Dim& channels = step.inputs[0].shape[1];
  const auto is_image = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::load &&
           distinct_elements(instruction.view).sample() > channels.sample();
  };
  return std::ranges::count_if(step.prologue->instructions, is_image) * channels.sample();
}

class StemKernel {
 public:
  /// `problem` has one tap, whose channels are all of a column's weights.
  StemKernel(const gpu::StepRequest& request, const MatrixProblem& problem, const PatchGrid& grid,
             const StemTiling& tiling)
      : request_(request),
        problem_(problem),
        grid_(grid),
        tiling_(tiling),
        image_(request.step.inputs[0]),
        columns_(static_cast<int>(round_up(problem.columns, 32))),
        planes_(image_.shape[1].sample() * size_of(image_.dtype) / part_bytes) {}

  bool fits() const {
    return spare_registers() >= -16 && (shared_bytes() + block_overhead_bytes) * tiling_.blocks <=
                                           request_.chip.shared_bytes_per_processor;
  }

  std::string name() const { return text("hopper stem w{}b{}", tiling_.warpgroups, tiling_.blocks); }

  double microseconds() const {
    constexpr double latency_clocks = 1500;
    const double turns = std::ceil(static_cast<double>(grid_.count().sample()) / request_.chip.processors);
    // Products, loads and stores share the path to shared memory.
    const double moving = static_cast<double>(divide_up(halves(), 2)) * product_clocks(columns_) +
                          8.0 * static_cast<double>(loads_per_pixel(request_.step)) + columns_;
    const double computing = epilogue_clocks(request_.step.fused, 64 * columns_, 2) + 150;
    const double waiting = (latency_clocks + moving + computing) / (tiling_.warpgroups * tiling_.blocks);
    const double spilling = 4.0 * std::max(0, -spare_registers() - 8);
    const double clocks = turns * (std::max(moving, computing) + waiting / 4 + spilling) + latency_clocks;
    return launch_and_run_microseconds(clocks, tiling_.blocks, request_);
  }

  gpu::Kernel write(const PackedWeights& packed) const {
    gpu::KernelWriter writer(request_.schedule);
    const View weights = packed.in_runs_of(usual_run);
    std::string source =
        "#include \"kernels/hopper_stem.cuh\"\n" + gpu::write_prologue(writer, request_.step);
    source += define_results(writer, request_.step, problem_, usual_run, /*spare_registers=*/0);
    source += text(R"(struct Config {{
  static constexpr int columns = {}, chunks = {}, planes = {}, warpgroups = {};
  {}
}};
)",
                   columns_, problem_.chunks(), planes_, tiling_.warpgroups, grid_.window_config());
    source += define_product("Product", {image_.dtype, weights.dtype, columns_});
    std::vector<std::string> members = {grid_.initializer(writer)};
    for (const Dim& size : Shape{image_.shape[3], image_.shape[2], problem_.columns})
      members.push_back(writer.narrow_argument(size));
    const int threads = tiling_.warpgroups * warpgroup_threads;
    source += text(R"(
INGOT_KERNEL({}, {}) {{
  HopperStem<Config, Product, Prologue, Results>(args, {{{}}}).run({});
}}
)",
                   threads, tiling_.blocks, join(members, ",\n      "),
                   writer.descriptor(tiled_map(weights, {columns_, problem_.depth()})));

    gpu::Kernel kernel = writer.finish("hopper_stem", source);
    kernel.grid = [needed = ceil_div(grid_.count(), tiling_.warpgroups),
                   most = std::int64_t{request_.chip.processors} * tiling_.blocks](Bindings bindings) {
      return gpu::Grid{std::min(needed.evaluate(bindings), most), 1, 1};
    };
    kernel.threads = threads;
    kernel.shared_bytes = static_cast<int>(shared_bytes());
    return kernel;
  }

 private:
  std::int64_t halves() const { return grid_.down.size * grid_.across.size * planes_; }

  int spare_registers() const {
    return tiling_.registers() - columns_ / 2 - static_cast<int>(loads_per_pixel(request_.step)) -
           working_registers;
  }

  std::int64_t shared_bytes() const {
    const std::int64_t patch_bytes = (planes_ + halves() % 2) * warpgroup_threads * part_bytes;
    return problem_.chunks() * columns_ * problem_.row_bytes + patch_bytes * 2 * tiling_.warpgroups +
           problem_.shelf_bytes(tiling_.warpgroups, columns_) + 8;
  }

  gpu::StepRequest request_;
  MatrixProblem problem_;
  PatchGrid grid_;
  StemTiling tiling_;
  const View& image_;
  int columns_;
  std::int64_t planes_;
};

/// Whether a thread can take a whole pixel, and the pixels can be numbered in 32 bits.
bool has_short_pixels(const Step& step) {
  const View& image = step.inputs[0];
  const std::int64_t bytes = image.shape[1].sample() * size_of(image.dtype);
  // Only the copy engine rounds to tf32.
  return image.rank() == 4 && image.dtype != DType::f32 && (bytes == part_bytes || bytes == 2 * part_bytes) &&
         loads_per_pixel(step) <= most_loads &&
         gpu::fits_32_bits(image.shape[0] * image.shape[2] * image.shape[3]);
}

}  // namespace

std::vector<gpu::Candidate> hopper_stem_candidates(const gpu::StepRequest& request) {
  if (!has_short_pixels(request.step)) return {};
  std::optional<MatrixProblem> problem = matrix_problem(request);
  if (!problem || problem->columns > most_columns) return {};
  const std::vector<WindowAxis>& window = std::get<op::Conv>(*request.step.op).window;
  const PatchGrid grid = {request.step.inputs[0].shape[0], window[0], window[1]};
  if (!grid.has_sides_within(warpgroup_threads) || grid.pixels() > warpgroup_threads) return {};
  problem->channels *= std::exchange(problem->taps, 1);
  problem->row_bytes = 128;

  const PackedWeights weights(request.schedule, *problem);
  std::vector<gpu::Candidate> candidates;
  for (const StemTiling& tiling : tilings) {
    const StemKernel kernel(request, *problem, grid, tiling);
    if (!kernel.fits()) continue;
    candidates.push_back({kernel.name(), KernelFamily::native, kernel.microseconds(),
                          [kernel, weights] { return std::vector<gpu::Launch>{kernel.write(weights)}; }});
  }
  return candidates;
}

}  // namespace ingot::cuda
