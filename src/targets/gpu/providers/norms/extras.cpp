#include "targets/gpu/providers/norms/extras.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "schedule/epilogue_extras.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/loops/families.h"
#include "targets/gpu/providers/loops/moments.h"

namespace ingot::gpu {
namespace {

/// The columns of one call of an epilogue.
constexpr int width = 8;

std::string float_argument(KernelWriter& writer, double value) {
  return text("bit_cast<float>({})",
              writer.narrow_argument(std::bit_cast<std::int32_t>(static_cast<float>(value))));
}

std::string norm_text(KernelWriter& writer, const RowNorm& norm, DType stored) {
  std::string members = text(
      "  using Stored = {};\n  static constexpr int runs = {};\n"
      "  static constexpr bool is_centered = {}, is_stored = {};\n",
      storage_type(stored), norm.parts.shape[1], norm.is_centered, norm.statistics.has_value());
  members += accessor("parts", writer.pointer(norm.parts));
  members += accessor("epsilon", float_argument(writer, norm.epsilon));
  members += accessor("gain", norm.gain ? "*" + writer.pointer(*norm.gain) : "1.0F");
  if (norm.statistics) members += accessor("statistics", writer.pointer(*norm.statistics));
  return text("  struct RowNorm {{\n{}  }};\n", members);
}

std::string row_moments_text(KernelWriter& writer, const RowMoments& moments) {
  std::string members = accessor("parts", writer.pointer(moments.parts));
  members += accessor("runs", writer.narrow_argument(moments.parts.shape[1]));
  return text("  struct RowMoments {{\n{}  }};\n", members);
}

std::string group_moments_text(KernelWriter& writer, const GroupMoments& moments, DType stored) {
  const View& sums = moments.sums;
  std::string members = text("  using Stored = {};\n  static constexpr int run = {};\n", storage_type(stored),
                             std::gcd(moments.norm.group_size(), width));
  members += accessor("sums", writer.pointer(sums));
  members += accessor("to_squares", writer.argument(sums.strides[0]));
  members += accessor("images", writer.narrow_argument(sums.shape[1]));
  members += accessor("slots", writer.narrow_argument(sums.shape[2]));
  members += accessor("runs", writer.narrow_argument(sums.shape[3]));
  members += accessor("pixels", writer.divisor(moments.norm.pixels()));
  return text("  struct GroupMoments {{\n{}  }};\n", members);
}

std::string head_loop_text(KernelWriter& writer, const HeadLoop& heads, int size, const std::string& name) {
  const Fused& loop = heads.loop;
  Tile tile{std::vector<int>(loop.shape.size(), 1)};
  tile.extents.back() = power_of_two_in(loop.shape.back(), width);
  if (tile.extents.back() < width) tile.extents.end()[-2] = width / tile.extents.back();
  std::string given;
  for (const int load : heads.own) given += text("    inputs.{}.vectors[0] = own;\n", variable(load));
  for (const int load : heads.opposite)
    given += text("    inputs.{}.vectors[0] = opposite;\n", variable(load));
  const std::string settings =
      text(R"(  static constexpr int first_head = {}, heads = {}, given = {};
  template <class Inputs, class Part>
  static INGOT_DEVICE void give(Inputs& inputs, const Part& own, [[maybe_unused]] const Part& opposite) {{
{}  }}
)",
           heads.first_column / size, heads.heads, heads.own.size() + heads.opposite.size(), given);
  return loop_source(writer, loop, plain_tiling(loop, tile), settings, name);
}

}  // namespace

std::vector<Candidate> candidates_with_extras(const StepRequest& request, const KernelProvider& provider) {
  std::vector<Candidate> candidates = provider.candidates(request);
  std::erase_if(candidates, [](const Candidate& candidate) { return !candidate.does_extras; });
  const std::shared_ptr<const EpilogueExtras> extras = request.step.extras;
  if (!extras->group_moments) return candidates;

  // Any kernel will do if the statistics are then taken from its results.
  const auto plain = std::make_shared<Step>(request.step);
  plain->extras = nullptr;
  const Candidate afterwards = statistics_candidate(
      extras->group_moments->norm, extras->group_moments->statistics, request.schedule, request.chip);
  for (Candidate& candidate :
       provider.candidates({request.schedule, *plain, request.chip, request.allow_tf32})) {
    candidate.does_extras = true;
    candidate.name += ", then moments";
    candidate.microseconds += afterwards.microseconds;
    // The candidate refers to `plain`, which this keeps alive.
    candidate.build = [plain, afterwards, first = std::move(candidate.build)] {
      std::vector<Launch> launches = first();
      std::ranges::move(afterwards.build(), std::back_inserter(launches));
      return launches;
    };
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

bool has_room_for_extras(const Step& step, int tile_n) {
  return tile_n % std::max(moment_columns, step.extras ? step.extras->head_size : 0) == 0;
}

EpilogueCode write_epilogue_and_extras(KernelWriter& writer, const Step& step, const MatrixAxes& axes,
                                       int widest) {
  if (!step.extras) return write_epilogue(writer, step.fused, axes, widest);
  const EpilogueExtras& extras = *step.extras;
  std::string loops = "#include \"kernels/norms/extras.cuh\"\n";
  std::string members;
  Keeping keeping = {.numbers_rows = true};
  if (extras.norm) {
    keeping.mean = extras.norm->mean;
    keeping.scale = extras.norm->scale;
    members += norm_text(writer, *extras.norm, step.inputs[0].dtype);
  }
  if (extras.row_moments) {
    keeping.value = extras.row_moments->value;
    members += row_moments_text(writer, *extras.row_moments);
  }
  if (extras.group_moments) {
    keeping.store = extras.group_moments->store;
    keeping.is_stored = true;
    members += group_moments_text(writer, *extras.group_moments, step.fused.stores[keeping.store].view.dtype);
  }
  if (!extras.head_loops.empty()) {
    keeping.store = 0;
    const View& results = step.fused.stores[0].view;
    std::vector<std::string> names = {storage_type(results.dtype), to_string(extras.head_size)};
    for (const HeadLoop& heads : extras.head_loops)
      loops += head_loop_text(writer, heads, extras.head_size,
                              names.emplace_back(text("HeadLoop{}", names.size() - 2)));
    members += text("  struct Heads : HeadLoops<{}> {{\n{}", join(names),
                    accessor("results", writer.pointer(results)));
    members += accessor("columns", writer.argument(results.shape.back())) + "  };\n";
  }
  EpilogueCode code = write_epilogue(writer, step.fused, axes, widest, "PointEpilogue", keeping);
  INGOT_CHECK(!extras.takes_results() || code.width == width);
  code.source += text("{}struct Epilogue : PointEpilogue {{\n{}}};\n", loops, members);
  return code;
}

Dim blocks_in_an_image(const Step& step, int rows) {
  if (!step.extras || !step.extras->group_moments) return 0;
  const GroupNorm& norm = step.extras->group_moments->norm;
  const bool starts_blocks = norm.loop.shape[0] == 1 || norm.pixels().known_divisor() % rows == 0;
  return ceil_div(norm.pixels() + (starts_blocks ? 0 : rows - 1), rows);
}

std::vector<Launch> launches_with_extras(const StepRequest& request, const Dim& slots,
                                         const std::function<Kernel(const StepRequest&)>& write) {
  if (!request.step.extras || !request.step.extras->group_moments) return {write(request)};
  const auto extras = std::make_shared<EpilogueExtras>(*request.step.extras);
  GroupMoments& moments = extras->group_moments.value();
  const Shape& shape = moments.norm.loop.shape;
  const std::int64_t size = moments.norm.group_size();
  moments.sums = request.schedule.add_scratch(
      {DType::f32, {2, shape[0], slots, shape[1] * (size / std::gcd(size, width))}}, row_major_order(4));
  Step step = request.step;
  step.extras = extras;
  std::vector<Launch> launches = {write({request.schedule, step, request.chip, request.allow_tf32})};
  std::ranges::move(loop_launches(statistics_from_sums(moments), request.schedule, request.chip),
                    std::back_inserter(launches));
  return launches;
}

}  // namespace ingot::gpu
