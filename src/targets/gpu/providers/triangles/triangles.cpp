// Cholesky, its inverse and triangular solves: turns the jobs of schedule/blocked.h into launches. Nearly all
// the arithmetic is in the updates, which are GEMMs. In float32 a second candidate runs those on the tensor
// cores, with each operand split into a high and a low float16.
#include "targets/gpu/providers/triangles/triangles.h"

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

using blocked::Part;
using Job = blocked::Panel::Job;

// As in kernels/triangles/blocked_moves.cuh and kernels/triangles/blocked_panel.cuh.
constexpr int move_threads = 256;
constexpr int move_side = 64;
constexpr int panel_threads = 128;
constexpr int panel_rows = 64;
/// Packed rows are made of K tiles of this size.
constexpr std::int64_t stage_bytes = 128;

/// An update with a shorter K waits for memory, and gains nothing from the tensor cores.
constexpr std::int64_t least_k_for_tensor_cores = 128;
constexpr std::int64_t greatest_k = 4096;
constexpr std::int64_t widest_band = 8;

std::int64_t size_in_bytes(DType type) { return static_cast<std::int64_t>(size_of(type)); }

int panel_bytes(DType type, std::int64_t side, Job job) {
  const std::int64_t extra_lines = job == Job::invert ? side : 2;
  return static_cast<int>((panel_rows + side + extra_lines) * (side * size_in_bytes(type) + 16));
}

/// Packed operands take at most an eighth of the matrices' memory, unless that is small.
blocked::Sizes sizes_for(const StepRequest& request) {
  constexpr std::int64_t small_bytes = 32 << 20;
  const View& matrix = request.step.inputs[0];
  const std::int64_t order = matrix.shape[1].sample();
  const std::int64_t column_bytes = matrix.shape[0].sample() * order * size_in_bytes(matrix.dtype);
  const auto affordable = static_cast<std::uint64_t>(std::max(order / 8, small_bytes / column_bytes));
  const bool fits = panel_bytes(matrix.dtype, 64, Job::invert) <= request.chip.shared_bytes_per_block;
  return {fits ? 64 : 32, static_cast<std::int64_t>(std::clamp<std::uint64_t>(
                              std::bit_floor(affordable), least_k_for_tensor_cores, greatest_k))};
}

class LaunchWriter final : private blocked::Worker {
 public:
  LaunchWriter(const StepRequest& request, std::optional<SplitKernel> split)
      : request_(request),
        step_(request.step),
        split_(std::move(split)),
        type_(step_.inputs[0].dtype),
        batch_(step_.inputs[0].shape[0]),
        sizes_(sizes_for(request)) {}

  std::vector<Launch> write() {
    // The launches follow from the matrices' sizes, so only their number stays symbolic.
    for (const View& view : step_.inputs) {
      for (const Dim& size : {view.shape[1], view.shape[2], view.strides[1], view.strides[2]}) size.fix();
    }
    Schedule& schedule = request_.schedule;
    const std::int64_t order = step_.inputs[0].shape[1].sample();
    const std::int64_t rows = order + (step_.inputs.size() > 1 ? step_.inputs[1].shape[2].sample() : 0);
    const std::int64_t padded_k = std::min(sizes_.depth, round_up(order, stage_bytes / size_in_bytes(type_)));
    packed_ = schedule.add_scratch({type_, {batch_, rows, padded_k}}, row_major_order(3));
    measures_ = schedule.add_scratch({DType::f32, {batch_, rows, 2}}, row_major_order(3));
    readers_ = schedule.add_scratch({DType::i32, {batch_}}, row_major_order(1));
    schedule.buffers[readers_.buffer].kind = Buffer::Kind::counters;
    blocked::run(step_, schedule.symbols->samples(), sizes_, *this);
    return std::move(launches_);
  }

 private:
  void copy_right_side() override {
    for (Launch& launch :
         loop_launches(copy_loop(step_.inputs[1], step_.outputs[0]), request_.schedule, request_.chip))
      launches_.push_back(std::move(launch));
  }

  void spread(const Part& from, const Part& to, blocked::Spread how) override {
    KernelWriter writer(request_.schedule);
    const std::vector<std::string> arguments = {part(writer, from), part(writer, to),
                                                flag(writer, how != blocked::Spread::upper),
                                                flag(writer, how != blocked::Spread::lower)};
    const std::int64_t tiles = divide_up(to.rows, move_side);
    add(writer, "spread_triangle", "blocked_moves",
        text("spread_triangle<{}>({})", element(), join(arguments)),
        {move_threads, tile_bytes(), batch_ * tiles, tiles});
  }

  void substitute(const blocked::Panel& panel) override {
    constexpr const char* jobs[] = {"solve", "solve_unit", "factor", "invert"};
    const char* job = jobs[static_cast<int>(panel.job)];
    KernelWriter writer(request_.schedule);
    const std::vector<std::string> members = {
        part(writer, panel.triangle), part(writer, panel.rows), writer.argument(panel.position),
        writer.pointer(readers_), panel.job == Job::factor ? writer.pointer(step_.outputs[1]) : "nullptr"};
    const std::int64_t blocks = std::max<std::int64_t>(divide_up(panel.rows.rows, panel_rows), 1);
    add(writer, text("panel_{}", job), "blocked_panel",
        text("PanelSubstitution<{}, {}, PanelJob::{}>::run({{{}}})", element(), sizes_.panel, job,
             join(members)),
        {panel_threads, panel_bytes(type_, sizes_.panel, panel.job), batch_ * blocks});
    spread_out(std::get<Kernel>(launches_.back()));
  }

  void update(const blocked::Update& update) override {
    const bool is_split = split_ && update.left.columns >= least_k_for_tensor_cores;
    const Part& result = update.result;
    const std::int64_t k_tiles = divide_up(update.left.columns * size_in_bytes(type_), stage_bytes);
    const DType operand = is_split ? DType::f16 : type_;
    const Dim rows = batch_ * (result.rows + (update.is_symmetric ? 0 : result.columns));
    const View packed =
        dense_view(packed_.buffer, {operand, {rows, k_tiles * stage_bytes / size_in_bytes(operand)}});
    pack(update, packed, k_tiles * stage_bytes / size_in_bytes(type_));

    const std::int64_t band = std::min(divide_up(result.columns, is_split ? 128 : 64), widest_band);
    const auto problem = [&](KernelWriter& writer) {
      const std::vector<std::string> members = {part(writer, result),
                                                writer.argument(update.triangle_row.value_or(result.rows)),
                                                text("int({})", writer.argument(update.left.columns)),
                                                text("int({})", writer.argument(band)),
                                                flag(writer, update.is_symmetric),
                                                flag(writer, update.adds),
                                                writer.pointer(packed),
                                                is_split ? writer.pointer(measures_) : "nullptr"};
      return text("{{{}}}", join(members));
    };
    const auto grid = [batch = batch_, result, band](Bindings bindings, int side) {
      return Grid{batch.evaluate(bindings) * divide_up(result.rows, side) * band,
                  divide_up(divide_up(result.columns, side), band), 1};
    };
    const PackedUpdate packed_update = {packed, vector_width(step_.outputs[0], 2, 2), problem, grid};
    launches_.emplace_back(is_split ? split_->write(packed_update)
                                    : write_update(request_, type_, packed_update));
    spread_out(std::get<Kernel>(launches_.back()));
  }

  void pack(const blocked::Update& update, const View& packed, std::int64_t padded_k) {
    const Part right = update.is_symmetric ? update.right.row_range(0, 0) : update.right;
    KernelWriter writer(request_.schedule);
    const std::vector<std::string> members = {part(writer, update.left), part(writer, right),
                                              writer.argument(update.triangle_row.value_or(update.left.rows)),
                                              writer.argument(padded_k), writer.argument(batch_)};
    const std::string arguments = text("{{{}}}, {}", join(members), writer.pointer(packed));
    if (packed.dtype == type_) {
      const std::int64_t tiles = divide_up(update.left.rows, move_side) + divide_up(right.rows, move_side);
      add(writer, "pack", "blocked_moves", text("pack_plainly<{}>({})", element(), arguments),
          {move_threads, tile_bytes(), batch_ * tiles, divide_up(padded_k, move_side)});
    } else {
      add(writer, "pack_split", "blocked_moves",
          text("pack_split({}, {})", arguments, writer.pointer(measures_)),
          {move_threads, 0, ceil_div(packed.shape[0], move_threads / request_.chip.wave_size)});
    }
  }

  /// Under PDL a kernel starts early, and would crowd its blocks on the few SMs that are free by then. Asking
  /// for more shared memory keeps each SM to its share.
  void spread_out(Kernel& kernel) const {
    const Chip& chip = request_.chip;
    if (!chip.pdl || !batch_.is_constant()) return;
    const Grid grid = kernel.grid(request_.schedule.symbols->samples());
    const std::int64_t share = divide_up(grid[0] * grid[1], chip.sms);
    kernel.shared_bytes =
        std::max(kernel.shared_bytes, static_cast<int>(chip.shared_bytes_per_sm / (share + 1)));
  }

  struct Extent {
    int threads = 0;
    int shared_bytes = 0;
    Dim blocks;
    std::int64_t layers = 1;
  };

  void add(KernelWriter& writer, std::string name, std::string_view header, const std::string& call,
           const Extent& extent) {
    Kernel kernel = writer.finish(
        std::move(name), text("#include \"kernels/triangles/{}.cuh\"\n\nINGOT_KERNEL({}, 1) {{ {}; }}\n",
                              header, extent.threads, call));
    kernel.grid = [extent](Bindings bindings) {
      return Grid{extent.blocks.evaluate(bindings), extent.layers, 1};
    };
    kernel.threads = extent.threads;
    kernel.shared_bytes = extent.shared_bytes;
    launches_.emplace_back(std::move(kernel));
  }

  /// A `MatrixPart`.
  std::string part(KernelWriter& writer, const Part& part) const {
    View view = part.of == Part::Of::result ? step_.outputs[0] : step_.inputs[0];
    view.offset += part.offset;
    std::vector<std::string> members = {writer.pointer(view)};
    for (const Dim& size :
         Shape{part.rows, part.columns, part.row_stride, part.column_stride, view.strides[0]})
      members.push_back(writer.argument(size));
    return text("{{{}}}", join(members));
  }

  static std::string flag(KernelWriter& writer, bool value) {
    return text("{} != 0", writer.argument(value ? 1 : 0));
  }
  std::string element() const { return storage_type(type_); }
  int tile_bytes() const { return move_side * (move_side + 1) * static_cast<int>(size_of(type_)); }

  const StepRequest request_;
  const Step& step_;
  const std::optional<SplitKernel> split_;
  const DType type_;
  const Dim batch_;
  const blocked::Sizes sizes_;
  View packed_;
  View measures_;
  View readers_;
  std::vector<Launch> launches_;
};

double microseconds_at(const StepRequest& request, double flops_per_second) {
  return blocked::flops_of(request.step, request.schedule.symbols->samples()) / flops_per_second * 1e6;
}

}  // namespace

std::vector<Candidate> split_candidates(const StepRequest& request, const SplitKernel& kernel) {
  // One scale for each row of an operand suits a Cholesky factor however its matrix is scaled, but not the
  // columns of any triangle.
  const View& matrix = request.step.inputs[0];
  if (matrix.dtype != DType::f32 || std::holds_alternative<op::TriangularSolve>(*request.step.op) ||
      matrix.shape[1].sample() < least_k_for_tensor_cores) {
    return {};
  }
  // Its large tiles leave most of the chip idle on a small matrix.
  constexpr double idle_microseconds = 15;
  constexpr int mmas = 3;
  const double rate = request.chip.flops_per_second * kernel.efficiency / mmas;
  return {{kernel.name, kernel.family, idle_microseconds + microseconds_at(request, rate),
           [request, kernel] { return LaunchWriter(request, kernel).write(); }}};
}

std::vector<Candidate> triangle_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  if (mma_for(request, DType::f16).kind != TensorCores::none) {
    const auto write = [request](const PackedUpdate& update) {
      return write_update(request, DType::f32, update);
    };
    candidates = split_candidates(request, {"blocked, split", KernelFamily::portable, 0.35, write});
  }
  constexpr double plain_efficiency = 1.0 / 30;
  candidates.push_back({"blocked", KernelFamily::portable,
                        microseconds_at(request, request.chip.flops_per_second * plain_efficiency),
                        [request] { return LaunchWriter(request, std::nullopt).write(); }});
  return candidates;
}

}  // namespace ingot::gpu
