// Finds the steps around a depthwise convolution that kernels/conv/separable.cuh can run with it, and writes
// that kernel.
#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/codegen/tile_code.h"
#include "targets/gpu/providers/conv/channel_mixing.h"
#include "targets/gpu/providers/conv/fragments.h"
#include "targets/gpu/providers/conv/regions.h"
#include "targets/gpu/providers/conv/separable_tiles.h"
#include "weights/transforms.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

/// Wider 1 by 1 convolutions are bound by arithmetic, which a GEMM's own kernel is better at.
constexpr std::int64_t widest_expanded_input = 192;
constexpr std::int64_t widest_projection = 96;
/// A block that projects takes all the channels, so only pixels are left to fill the chip with.
constexpr std::int64_t fewest_projected_pixels = 8192;

bool is_depthwise(const Step& step, const Schedule& schedule) {
  constexpr std::int64_t most_taps = 7;
  const auto* conv = step.op ? std::get_if<op::Conv>(&*step.op) : nullptr;
  if (conv == nullptr || conv->transposed || conv->window.size() != 2) return false;
  const View& x = step.inputs[0];
  const View& w = step.inputs[1];
  const auto is_plain = [&](const WindowAxis& axis) {
    return axis.size <= most_taps && axis.dilation == 1 && axis.stride <= 2 &&
           axis.stride == conv->window[0].stride;
  };
  return has_narrow_operands(x.dtype, conv->result) && x.shape[1] == conv->groups &&
         w.shape[0] == conv->groups && schedule.is_constant(w) && is_static(w.strides) &&
         w.offset.is_constant() && std::ranges::all_of(conv->window, is_plain) && as_rows(x, pixel_axes(4));
}

/// Whether the step stores nothing but the depthwise convolution's input, and its epilogue is the same for
/// every pixel.
bool is_expansion(const Step& step, const Step& depthwise, const Schedule& schedule) {
  const std::optional<ChannelMixing> mixing = ChannelMixing::of(step, schedule);
  if (!mixing || mixing->k > widest_expanded_input || step.fused.stores.size() != 1 ||
      loads_from(depthwise.fused, step)) {
    return false;
  }
  const auto is_uniform = [&](const Instruction& instruction) {
    if (instruction.kind != Kind::load) return instruction.kind != Kind::position;
    return reads_of(instruction).empty() && std::ranges::all_of(mixing->axes.rows, [&](int axis) {
             return instruction.view.shape[axis] == 1 || instruction.view.strides[axis] == 0;
           });
  };
  return std::ranges::all_of(step.fused.instructions, is_uniform) &&
         store_of(step.fused, mixing->axes, as_rows(depthwise.inputs[0], pixel_axes(4)).value());
}

/// The store of the depthwise convolution that the step projects.
std::optional<int> projected_store(const Step& step, const Step& depthwise, const Schedule& schedule) {
  const std::optional<ChannelMixing> mixing = ChannelMixing::of(step, schedule);
  if (!mixing || mixing->n > widest_projection || mixing->rows.shape[0].sample() < fewest_projected_pixels ||
      loads_from(step.fused, depthwise)) {
    return std::nullopt;
  }
  return store_of(depthwise.fused, pixel_axes(4), mixing->rows);
}

/// The instruction that a loop's only reduction sums, through any cast.
int summand_of(const Fused& loop) {
  const int operand = loop.instructions[instructions_of(loop, Kind::reduce)[0]].operands[0];
  return loop.instructions[operand].kind == Kind::cast ? loop.instructions[operand].operands[0] : operand;
}

/// The store of the depthwise convolution whose channels the step sums over each image, to store only
/// functions of those sums.
std::optional<int> summed_store(const Step& step, const Step& depthwise) {
  const Fused& loop = step.fused;
  const std::vector<int> reductions = instructions_of(loop, Kind::reduce);
  if (step.op || loop.reduced_rank != 1 || reductions.size() != 1 ||
      instructions_of(loop, Kind::load).size() != 1 || !std::ranges::all_of(loop.stores, &Store::per_row)) {
    return std::nullopt;
  }
  const Instruction& sum = loop.instructions[reductions[0]];
  const Instruction& load = loop.instructions[summand_of(loop)];
  const Shape& image = depthwise.fused.shape;
  Shape shape = {image[0], image[1], image[2] * image[3]};
  if (image[0] == 1) shape.erase(shape.begin());
  if (sum.combine != Combine::sum || sum.dtype != DType::f32 || load.kind != Kind::load ||
      !reads_of(load).empty() || size_of(load.dtype) != 2 || !is_float(load.dtype) || loop.shape != shape) {
    return std::nullopt;
  }
  const MatrixAxes axes =
      image[0] == 1 ? MatrixAxes{.rows = {1}, .column = 0} : MatrixAxes{.rows = {0, 2}, .column = 1};
  const std::optional<View> rows = as_rows(load.view, axes);
  return rows ? store_of(depthwise.fused, pixel_axes(4), *rows) : std::nullopt;
}

/// That loop as an epilogue [images, channels] of the sums.
Fused epilogue_of_sums(Fused loop) {
  loop.instructions[instructions_of(loop, Kind::reduce)[0]] = {.kind = Kind::result, .dtype = DType::f32};
  for (Instruction& instruction : loop.instructions) instruction.per_row = false;
  for (Store& store : loop.stores) store.per_row = false;
  loop.reduced_rank = 0;
  drop_unused(loop);
  loop.shape.pop_back();
  for (View* view : loop.views()) {
    view->shape = loop.shape;
    view->strides.pop_back();
  }
  return loop;
}

/// That loop over `partials` [images, channels, tiles] in place of the pixels.
Fused loop_over_partials(Fused loop, const View& partials) {
  const int load = summand_of(loop);
  loop.shape.back() = partials.shape.back();
  for (View* view : loop.views()) view->shape = loop.shape;
  loop.instructions[load] = {
      .kind = Kind::load, .dtype = DType::f32, .view = reshaped(partials, loop.shape).value()};
  loop.instructions[instructions_of(loop, Kind::reduce)[0]].operands = {load};
  canonicalize(loop);
  return loop;
}

/// A region's steps by their roles. Only `depthwise` is always there.
struct Block {
  const Step* expand = nullptr;
  const Step* depthwise = nullptr;
  const Step* project = nullptr;
  const Step* mean = nullptr;
  /// What the step after the depthwise convolution takes from it.
  Keeping keeping;
  SeparableSizes sizes;

  DType wide_type() const { return depthwise->inputs[0].dtype; }
  DType narrow_type() const {
    return keeping.store < 0 ? wide_type() : depthwise->fused.stores[keeping.store].view.dtype;
  }
};

/// The weights' type of a step that may be absent.
DType weight_type(const Step* step) { return step != nullptr ? step->inputs[1].dtype : DType::f16; }

std::optional<Block> block_of(const Step& region, const Schedule& schedule, const SlabMma& mma) {
  const std::vector<Step>& parts = region.parts;
  const auto depthwise =
      std::ranges::find_if(parts, [&](const Step& part) { return is_depthwise(part, schedule); });
  if (depthwise == parts.end()) return std::nullopt;
  const std::vector<WindowAxis>& window = std::get<op::Conv>(*depthwise->op).window;
  Block block{.depthwise = &*depthwise, .sizes = {depthwise->inputs[0].shape, window[0], window[1], mma}};
  SeparableSizes& sizes = block.sizes;
  sizes.x_bytes = static_cast<int>(size_of(parts[0].inputs[0].dtype));
  sizes.wide_bytes = static_cast<int>(size_of(block.wide_type()));
  sizes.depthwise_instructions = cost_of(depthwise->fused).instructions_per_point;
  sizes.bytes = static_cast<double>(work_of(region, schedule.symbols->samples()).bytes);
  if (depthwise != parts.begin()) {
    block.expand = parts.data();
    sizes.k = ChannelMixing::of(parts[0], schedule).value().k;
    sizes.expand_instructions = cost_of(parts[0].fused).instructions_per_point;
  }
  if (const Step& last = parts.back(); !last.op) {
    block.mean = &last;
    block.keeping.store = summed_store(last, *depthwise).value();
    sizes.has_sums = true;
  } else if (&last != block.depthwise) {
    block.project = &last;
    block.keeping.store = projected_store(last, *depthwise, schedule).value();
    sizes.n = ChannelMixing::of(last, schedule).value().n;
  } else {
    return block;
  }
  sizes.narrow_bytes = static_cast<int>(size_of(block.narrow_type()));
  block.keeping.is_stored = !is_private(region, depthwise->fused.stores[block.keeping.store].view.buffer);
  return block;
}

/// The view that the kernel reads, as rows.
View input_of(const Block& block, const Schedule& schedule) {
  return block.expand != nullptr ? ChannelMixing::of(*block.expand, schedule).value().rows
                                 : as_rows(block.depthwise->inputs[0], pixel_axes(4)).value();
}

class SeparableWriter {
 public:
  SeparableWriter(const StepRequest& request, const Block& block, const SeparableTiling& tiling)
      : request_(request),
        schedule_(request.schedule),
        block_(block),
        tiling_(tiling),
        writer_(request.schedule) {}

  std::vector<Launch> write() {
    const SeparableSizes& sizes = block_.sizes;
    const Dim tiles = tiling_.tiles_across() * tiling_.tiles_down();
    const bool has_partials = block_.mean != nullptr && tiles != 1;
    const View partials =
        has_partials ? schedule_.add_scratch({DType::f32, {sizes.image[0], sizes.image[1], tiles}}, {0, 2, 1})
                     : View();
    const View x = input_of(block_, schedule_);
    std::vector<std::string> members = {writer_.pointer(x), add_expansion(), add_depthwise(),
                                        add_projection(),
                                        has_partials ? writer_.pointer(partials) : "nullptr"};
    for (const Dim& size :
         Shape{x.strides[0], sizes.image[3], sizes.image[2], sizes.across.output, sizes.down.output,
               sizes.across.pad, sizes.down.pad, sizes.k, sizes.image[1], sizes.n, tiling_.chunks_per_block})
      members.push_back(writer_.narrow_argument(size));
    for (const Dim& size : Shape{tiling_.slices(), tiling_.tiles_across(), tiling_.tiles_down()})
      members.push_back(writer_.divisor(size));
    members.push_back(writer_.backwards());

    const bool has_means = block_.mean != nullptr && !has_partials;
    if (has_means) {
      const Fused means = epilogue_of_sums(block_.mean->fused);
      const int column = static_cast<int>(means.shape.size()) - 1;
      source_ +=
          write_epilogue(writer_, means, {.rows = row_major_order(column), .column = column}, 1, "Mean")
              .source;
    }
    std::vector<Setting> settings = tiling_.settings();
    settings.insert(settings.end(), {{"X", x.dtype},
                                     {"Wide", block_.wide_type()},
                                     {"Narrow", block_.narrow_type()},
                                     {"ExpandWeight", weight_type(block_.expand)},
                                     {"ProjectWeight", weight_type(block_.project)}});
    settings.emplace_back(text("static constexpr auto sums = ChannelSums::{};", has_means      ? "of_image"
                                                                                : has_partials ? "of_tile"
                                                                                               : "none"));
    // An epilogue that is absent is never run, so any other can stand for it.
    Kernel kernel = writer_.finish(
        "separable", text(R"(#include "kernels/conv/separable.cuh"
{}{}
INGOT_KERNEL({}, {}) {{
  Separable<Config, {}, Depthwise, {}, {}>(args, {{{}}}).run();
}}
)",
                          source_, struct_text("Config", settings), tiling_.threads(),
                          tiling_.blocks(request_.chip), block_.expand != nullptr ? "Expand" : "Depthwise",
                          block_.project != nullptr ? "Project" : "Depthwise",
                          has_means ? "Mean" : "Depthwise", join(members, ",\n      ")));
    kernel.grid = [blocks = sizes.image[0] * tiles * tiling_.slices()](Bindings bindings) {
      return Grid{blocks.evaluate(bindings), 1, 1};
    };
    kernel.threads = tiling_.threads();
    kernel.shared_bytes = tiling_.shared_bytes();
    std::vector<Launch> launches = {std::move(kernel)};
    if (has_partials) {
      std::ranges::move(
          loop_launches(loop_over_partials(block_.mean->fused, partials), schedule_, request_.chip),
          std::back_inserter(launches));
    }
    return launches;
  }

 private:
  std::string add_fragments(const Weight& weights, int run) {
    return writer_.pointer(
        block_.sizes.mma.add_fragments(schedule_, weights, run, SlabMma::RowsIn::shared_memory));
  }

  // Each of these writes a step's epilogue, and returns the address of its weights, which are in chunks.

  std::string add_expansion() {
    if (block_.expand == nullptr) return "nullptr";
    const ChannelMixing mixing = ChannelMixing::of(*block_.expand, schedule_).value();
    source_ += write_epilogue(writer_, block_.expand->fused, mixing.axes, tiling_.expand_width(), "Expand",
                              {.store = 0})
                   .source;
    return add_fragments(in_blocks(schedule_.weight(mixing.weights), tiling_.chunk),
                         tiling_.chunk / block_.sizes.mma.row_lanes);
  }

  std::string add_depthwise() {
    source_ += write_epilogue(writer_, block_.depthwise->fused, pixel_axes(4), 2, "Depthwise", block_.keeping)
                   .source;
    const Weight filters = schedule_.weight(block_.depthwise->inputs[1]);
    const std::int64_t channels = filters.shape()[0];
    const Weight taps = converted(filters, DType::f32).reshaped({channels, filters.elements() / channels});
    return writer_.pointer(
        schedule_.add_constant(in_blocks(taps, tiling_.chunk).transposed(std::array{0, 2, 1})));
  }

  std::string add_projection() {
    if (block_.project == nullptr) return "nullptr";
    const ChannelMixing mixing = ChannelMixing::of(*block_.project, schedule_).value();
    source_ +=
        write_epilogue(writer_, block_.project->fused, mixing.axes, tiling_.project_run(), "Project").source;
    const Weight by_channel = schedule_.weight(mixing.weights).transposed(std::array{1, 0});
    return add_fragments(in_blocks(by_channel, tiling_.chunk).transposed(std::array{0, 2, 1}),
                         tiling_.project_run());
  }

  const StepRequest& request_;
  Schedule& schedule_;
  const Block& block_;
  const SeparableTiling& tiling_;
  KernelWriter writer_;
  std::string source_;
};

}  // namespace

std::vector<Region> separable_regions(const Dataflow& flow) {
  const Schedule& schedule = flow.schedule();
  std::vector<Region> regions;
  int last_taken = -1;
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    if (!is_depthwise(step, schedule)) continue;
    Region region;
    const int input = step.inputs[0].buffer;
    const std::vector<int>& writers = flow.writers(input);
    if (schedule.buffers[input].kind == Buffer::Kind::scratch && writers.size() == 1 &&
        writers[0] != last_taken && flow.readers(input).size() == 1 &&
        is_expansion(schedule.steps[writers[0]], step, schedule)) {
      region.steps.push_back(writers[0]);
    }
    region.steps.push_back(i);
    // Only the first reader can join, since the others would run too early.
    const std::vector<int>& readers = flow.readers(step.fused.stores[0].view.buffer);
    if (const auto reader = std::ranges::upper_bound(readers, i); reader != readers.end()) {
      const Step& next = schedule.steps[*reader];
      if (projected_store(next, step, schedule) || summed_store(next, step)) region.steps.push_back(*reader);
    }
    last_taken = region.steps.back();
    if (region.steps.size() > 1) regions.push_back(std::move(region));
  }
  return regions;
}

std::vector<Candidate> separable_candidates(const StepRequest& request) {
  const std::optional<SlabMma> mma = SlabMma::of(request.chip);
  std::optional<Block> found = mma ? block_of(request.step, request.schedule, *mma) : std::nullopt;
  if (!found || !mma->takes_weights(weight_type(found->expand)) ||
      !mma->takes_weights(weight_type(found->project)) || !fits_32_bits(input_of(*found, request.schedule)) ||
      !window_fits_32_bits(std::get<op::Conv>(*found->depthwise->op), found->depthwise->inputs[0]) ||
      !fits_32_bits(product(found->depthwise->fused.shape))) {
    return {};
  }
  const auto block = std::make_shared<const Block>(*std::move(found));
  std::vector<Candidate> candidates;
  for (const SeparableTiling& tiling : separable_tilings(block->sizes, request.chip)) {
    candidates.push_back(
        {.name = tiling.name(),
         .microseconds = tiling.microseconds(request.chip),
         .build = [request, block, tiling] { return SeparableWriter(request, *block, tiling).write(); }});
  }
  return candidates;
}

}  // namespace ingot::gpu
