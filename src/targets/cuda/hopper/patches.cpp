// Offers kernels/hopper_patches.cuh for convolutions of stride 1: in each way that their axes can be laid on
// its layers, lines and columns, and with each N tile whose weights leave shared memory for at least two
// pipeline stages.
#include "targets/cuda/hopper/patches.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "base/check.h"
#include "schedule/epilogue_extras.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/gemm_tiles.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/patch_grid.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/providers/conv/channel_mixing.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::cuda {
namespace {

/// Each tap is unrolled.
constexpr std::int64_t most_taps = 49;
constexpr std::int64_t most_chunks = 8;
constexpr std::int64_t most_stacked_taps = 3;
constexpr int most_stages = 6;
constexpr int longest_box_side = 256;

/// See kernels/hopper_patches.cuh.
struct PatchTiling {
  int n = 0;
  int warpgroups = 0;
  /// On one SM.
  int blocks = 1;
  int splits = 1;
};

constexpr PatchTiling tilings[] = {{128, 2, 1},   {128, 3, 1},   {64, 2, 1},    {64, 3, 1},    {64, 4, 1},
                                   {64, 2, 2},    {32, 2, 1},    {32, 3, 1},    {32, 4, 1},    {32, 3, 2},
                                   {32, 1, 2},    {32, 1, 2, 2}, {32, 1, 2, 3}, {32, 1, 2, 4}, {32, 1, 2, 8},
                                   {64, 1, 2, 2}, {64, 1, 2, 4}};

/// A convolution as the kernel's, whose inputs are [images, layers, lines, columns, channels].
struct Arrangement {
  /// Ends a candidate's name.
  std::string name;
  PatchGrid grid;
  View inputs;
  /// An axis of the inputs that has size 1, and so is free to run over the groups, or -1.
  int group_axis = -1;
};

/// The inputs' `axes` in that order, and then the channels. -1 is an axis of size 1.
View with_axes(const View& inputs, std::initializer_list<int> axes) {
  View view = {inputs.buffer, inputs.dtype, {}, {}, inputs.offset};
  for (const int axis : axes) {
    view.shape.push_back(axis < 0 ? 1 : inputs.shape[axis]);
    view.strides.push_back(axis < 0 ? 0 : inputs.strides[axis]);
  }
  view.shape.push_back(inputs.shape.back());
  view.strides.push_back(inputs.strides.back());
  return view;
}

std::vector<Arrangement> arrangements(const View& inputs, const std::vector<WindowAxis>& window) {
  const Dim& images = inputs.shape[0];
  const WindowAxis unit = {.output = 1};
  const WindowAxis batch = {.output = images};
  if (window.size() == 1) {
    return {{" in lines", {images, unit, window[0], unit, 64}, with_axes(inputs, {0, -1, -1, 1}), 1},
            {" across images", {1, batch, window[0], unit, 8, true}, with_axes(inputs, {-1, -1, 0, 1}), 1}};
  }
  if (window.size() == 3) return {{"", {images, window[1], window[2], window[0]}, inputs}};
  return {{"", {images, window[0], window[1]}, with_axes(inputs, {0, -1, 1, 2}), 1},
          {" in lines", {images, unit, window[1], window[0], 64}, with_axes(inputs, {0, 1, -1, 2}), 2},
          {" across images", {1, batch, window[1], window[0], 8, true}, with_axes(inputs, {-1, 1, 0, 2}), 0}};
}

/// With an axis of their own, TMA fills a group's last chunk with zeros and not with the next group's
/// channels.
bool add_groups(Arrangement& arrangement, const GemmProblem& problem) {
  if (arrangement.group_axis < 0 || problem.group_columns() % usual_run != 0) return false;
  arrangement.inputs.shape[arrangement.group_axis] = problem.groups;
  arrangement.inputs.strides[arrangement.group_axis] = problem.channels;
  return is_mappable(arrangement.inputs);
}

class PatchKernel {
 public:
  PatchKernel(const gpu::StepRequest& request, const GemmProblem& problem, const Arrangement& arrangement,
              const PatchTiling& tiling)
      : request_(request),
        problem_(problem),
        suffix_(arrangement.name),
        grid_(arrangement.grid),
        inputs_(arrangement.inputs),
        group_axis_(problem.groups > 1 ? arrangement.group_axis : -1),
        tiling_(tiling),
        n_tiles_(problem.groups * divide_up(problem.group_columns(), tiling.n)),
        slots_(static_cast<int>(grid_.deep.size)),
        // Asking for all the registers gets a whole producer warpgroup, which has a warp for each consumer.
        registers_(plan_registers(tiling.warpgroups, tiling.blocks, 256)) {}

  bool fits() const {
    const int most_n_tiles = problem_.groups > 1 ? request_.chip.sms * tiling_.blocks : request_.chip.sms / 8;
    // A lone warpgroup takes a single patch, so it suits only as many as the chip holds at once.
    const bool suits_count = tiling_.warpgroups > 1
                                 ? n_tiles_ <= most_n_tiles
                                 : !grid_.has_layers() && problem_.chunks() % tiling_.splits == 0 &&
                                       lone_blocks().sample() <= 2 * request_.chip.sms;
    return stages() >= std::min<std::int64_t>(2, chunks() * tiling_.warpgroups) && suits_count &&
           spare_registers() >= 0 && (problem_.group_columns() * 2 > tiling_.n || tiling_.n == 32) &&
           (slots_ == 1 || tiling_.n <= 64) &&
           gpu::fits_32_bits(tiling_.warpgroups > 1 ? grid_.count() : lone_blocks());
  }

  bool does_extras() const {
    // A patch's sums go to its own image, but a norm may join a batch of frames, or part one image's layers.
    return sums_registers() == 0 || (!grid_.lines_are_images && tiling_.warpgroups > 1 &&
                                     grid_.images == request_.step.extras->group_moments->norm.loop.shape[0]);
  }
  /// Each leaves a GroupNorm's sums, whether or not it has any patches.
  std::int64_t warps_to_a_column() const { return 4 * tiling_.warpgroups * most_blocks(); }

  std::string name() const {
    return text("hopper patches by {} w{}b{}{}{}", tiling_.n, tiling_.warpgroups, tiling_.blocks, suffix_,
                tiling_.splits > 1 ? text(" split-K {}", tiling_.splits) : "");
  }

  double microseconds() const {
    const auto rounds = static_cast<double>(patches_to_an_sm());
    const int consumers = tiling_.warpgroups * tiling_.blocks;
    const std::int64_t stacks = problem_.taps / slots_;
    const auto wgmmas = static_cast<double>(stacks * pixel_bytes()) / 32;
    const double multiplying = wgmmas * wgmma_clocks(slots_ * tiling_.n);
    const double loading = static_cast<double>(chunks() * grid_.pixels()) * pixel_clocks;
    const double epilogue = epilogue_clocks(request_.step.fused, 64 * tiling_.n, 2) * (spills() ? 1.4 : 1);
    // Its weights arrive while the kernel before it runs.
    if (tiling_.warpgroups == 1) {
      const double reducing = split_k_clocks(tiling_.n, tiling_.splits,
                                             static_cast<double>(lone_blocks().sample()), request_.chip);
      return launch_and_run_microseconds(
          rounds * (multiplying + loading / static_cast<double>(chunks())) + epilogue + reducing + 400,
          tiling_.blocks, request_);
    }
    // Walks move their accumulators, and scatter their reads over the whole image.
    const double each = std::max({multiplying, loading, epilogue}) + (slots_ > 1 ? 250 : 0);
    const double idle = (multiplying + epilogue) / consumers / 2;
    // Each walk reads further layers at its ends, for fewer slots.
    const double ends = consumers * (slots_ - 1) * std::max(loading, multiplying / 4);
    // Most of the weights arrive while the last kernel ends, or while their first chunk is multiplied.
    const double clocks = 0.4 * static_cast<double>(weight_bytes()) / sm_intake + rounds * (each + idle) +
                          ends + epilogue + 400;
    return launch_and_run_microseconds(clocks, tiling_.blocks, request_);
  }

  gpu::Kernel write(const PackedWeights& packed) const {
    gpu::KernelWriter writer(request_.schedule);
    const std::string results = define_results(writer, request_.step, problem_, usual_run, spare_registers());
    const View weights = packed.in_runs_of(usual_run);
    const std::string config = text(R"(struct Config {{
  static constexpr int splits = {}, tile_n = {}, row_bytes = {}, element_bytes = {}, pixel_bytes = {};
  {}
  static constexpr int warpgroups = {}, stages = {}, stage_bytes = {}, group_axis = {};
  static constexpr int producer_registers = {}, consumer_registers = {};
}};
)",
                                    tiling_.splits, tiling_.n, problem_.row_bytes, size_of(weights.dtype),
                                    pixel_bytes(), grid_.window_config(), tiling_.warpgroups, stages(),
                                    stage_bytes(), group_axis_, registers_.producer, registers_.consumer);
    std::vector<std::string> members = {grid_.initializer(writer)};
    for (const Dim& size : Shape{inputs_.shape[1], grid_.deep.pad, problem_.group_columns(), n_tiles_})
      members.push_back(writer.narrow_argument(size));
    members.push_back(tiling_.blocks == 1 ? writer.later_weights(weights) : "{}");
    const std::string inputs =
        writer.descriptor(tiled_map(inputs_, {1, 1, static_cast<int>(grid_.height()),
                                              static_cast<int>(grid_.width()), problem_.tile_k()}));
    const std::string weight_map = writer.descriptor(tiled_map(weights, {tiling_.n, problem_.tile_k()}));
    gpu::Kernel kernel = writer.finish("hopper_patches",
                                       text(R"(#include "kernels/hopper_patches.cuh"
{}{}{}
INGOT_KERNEL({}, {}) {{
  HopperPatches<Config, Wgmma, Results>(args, {{{}}}).run({}, {});
}}
)",
                                            results, config, define_wgmmas(weights.dtype), registers_.threads,
                                            tiling_.blocks, join(members, ",\n      "), inputs, weight_map));
    kernel.grid = [patches = sums_registers() > 0 ? most_blocks() : grid_.count(),
                   each = n_tiles_ * tiling_.splits, most = most_blocks()](Bindings bindings) {
      return gpu::Grid{std::min(patches.evaluate(bindings), most) * each, 1, 1};
    };
    kernel.cluster = tiling_.splits;
    kernel.threads = registers_.threads;
    kernel.shared_bytes =
        static_cast<int>(weight_bytes() + column_cache_bytes() + partials_bytes() +
                         stages() * tiling_.warpgroups * (stage_bytes() + 16) + 8 * (most_chunks + 4));
    // Two blocks on one SM would take twice as long, and may land there while the last kernel holds the
    // others.
    if (tiling_.warpgroups == 1 && lone_blocks().sample() <= request_.chip.sms)
      kernel.shared_bytes = std::max(kernel.shared_bytes, request_.chip.shared_bytes_per_sm / 2);
    return kernel;
  }

 private:
  /// `Wgmma`, with an overload for each number of slots.
  std::string define_wgmmas(DType weights) const {
    std::string source;
    std::vector<std::string> names;
    for (int slots = 1; slots <= slots_; ++slots)
      source += define_wgmma(names.emplace_back(text("Wgmma{}", slots)),
                             {problem_.inputs.dtype, weights, slots * tiling_.n});
    return source +
           text("struct Wgmma : {} {{\n  using {}::run;\n}};\n", join(names), join(names, "::run, "));
  }

  /// For one N tile.
  std::int64_t most_blocks() const {
    return tiling_.warpgroups > 1 ? request_.chip.sms * tiling_.blocks / n_tiles_ : INT32_MAX;
  }
  /// Those that hold a GroupNorm's sums.
  int sums_registers() const {
    const std::shared_ptr<const EpilogueExtras>& extras = request_.step.extras;
    if (!extras || !extras->group_moments) return 0;
    return tiling_.n / 2 / static_cast<int>(std::gcd(extras->group_moments->norm.group_size(), usual_run));
  }
  int spare_registers() const {
    return registers_.available - slots_ * tiling_.n / 2 - working_registers - sums_registers();
  }
  /// Whether the epilogue loads for each row, and has hardly a register to do so.
  bool spills() const {
    const Fused& epilogue = request_.step.fused;
    return spare_registers() < 16 &&
           (!gpu::row_inputs(epilogue, problem_.axes).empty() || gpu::has_lookups(epilogue));
  }
  /// The blocks, if each took one patch.
  Dim lone_blocks() const { return grid_.count() * (n_tiles_ * tiling_.splits); }
  /// Many groups may leave SMs idle, since each has as many blocks as the others.
  std::int64_t patches_to_an_sm() const {
    if (problem_.groups == 1 || tiling_.warpgroups == 1)
      return divide_up(lone_blocks().sample(), request_.chip.sms);
    return divide_up(grid_.count().sample() * tiling_.blocks, most_blocks());
  }
  /// This and the sizes below are one block's.
  std::int64_t chunks() const { return problem_.chunks() / tiling_.splits; }
  std::int64_t pixel_bytes() const {
    if (tiling_.splits > 1) return chunks() * problem_.row_bytes;
    return round_up(problem_.channels * static_cast<std::int64_t>(size_of(inputs_.dtype)), 32);
  }
  std::int64_t weight_bytes() const { return problem_.taps * chunks() * tiling_.n * problem_.row_bytes; }
  int partials_bytes() const { return GemmTiling{.n = tiling_.n, .splits = tiling_.splits}.partials_bytes(); }
  int column_cache_bytes() const { return problem_.column_cache_bytes(tiling_.warpgroups, tiling_.n); }
  /// In whole periods of the swizzle.
  std::int64_t stage_bytes() const { return round_up(grid_.pixels(), 8) * problem_.row_bytes; }

  /// For each warpgroup.
  std::int64_t stages() const {
    const std::int64_t room = request_.chip.shared_bytes_per_sm / tiling_.blocks - block_overhead_bytes -
                              weight_bytes() - column_cache_bytes() - partials_bytes();
    return std::min<std::int64_t>(room / (tiling_.warpgroups * stage_bytes()),
                                  tiling_.warpgroups > 1 ? most_stages : chunks());
  }

  gpu::StepRequest request_;
  GemmProblem problem_;
  std::string suffix_;
  PatchGrid grid_;
  View inputs_;
  int group_axis_;
  PatchTiling tiling_;
  std::int64_t n_tiles_;
  int slots_;
  RegisterPlan registers_;
};

}  // namespace

void add_patch_candidates(const gpu::StepRequest& request, const GemmProblem& problem,
                          const PackedWeights& weights, std::vector<gpu::Candidate>& candidates) {
  if (!problem.window || problem.taps == 1 || problem.chunks() > most_chunks) return;
  for (Arrangement& arrangement : arrangements(problem.inputs, *problem.window)) {
    if (problem.groups > 1 && !add_groups(arrangement, problem)) continue;
    const PatchGrid& grid = arrangement.grid;
    const bool stacks =
        grid.deep.size <= most_stacked_taps && (grid.deep.dilation == 1 || grid.deep.size == 1);
    if (!stacks || grid.down.size * grid.across.size > most_taps || !grid.has_sides_within(longest_box_side))
      continue;
    for (const PatchTiling& tiling : tilings) {
      const PatchKernel kernel(request, problem, arrangement, tiling);
      if (!kernel.fits()) continue;
      const auto build = [request, problem, arrangement, tiling, weights,
                          slots = kernel.warps_to_a_column()] {
        return gpu::launches_with_extras(request, slots, [&](const auto& own) {
          return PatchKernel(own, problem, arrangement, tiling).write(weights);
        });
      };
      candidates.push_back(
          {kernel.name(), KernelFamily::native, kernel.microseconds(), build, kernel.does_extras()});
    }
  }
}

void add_grouped_patch_candidates(const gpu::StepRequest& request, std::vector<gpu::Candidate>& candidates) {
  if (const std::optional<GemmProblem> problem = grouped_problem(request))
    add_patch_candidates(request, *problem, PackedWeights(request.schedule, *problem), candidates);
}

}  // namespace ingot::cuda
