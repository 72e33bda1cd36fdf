// Generates the `Loop` of a fused elementwise or reduction kernel. Reductions are grouped into as few passes
// as their dependencies allow, since each pass may read the row again.
#include "targets/gpu/codegen/loop_source.h"

#include <algorithm>
#include <map>

#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/tile_code.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

int kept_rank(const Fused& loop) { return static_cast<int>(loop.shape.size()) - loop.reduced_rank; }

Dim count_of(const std::vector<Indexing::Digit>& digits) {
  Dim count = 1;
  for (const Indexing::Digit& digit : digits) count *= digit.count;
  return count;
}

/// For each instruction, how many passes must be over before it can be computed.
std::vector<int> passes_before(const Fused& loop) {
  std::vector<int> before;
  for (const Instruction& instruction : loop.instructions) {
    int count = 0;
    for (const int read : reads_of(instruction)) count = std::max(count, before[read]);
    before.push_back(count + (instruction.kind == Kind::reduce ? 1 : 0));
  }
  return before;
}

double instructions_for(const Instruction& instruction) {
  if (instruction.kind == Kind::literal) return 0;
  if (instruction.kind == Kind::random) return 40;
  if (instruction.kind != Kind::map) return 1;
  const Fn fn = instruction.fn;
  const bool is_long = (fn >= Fn::sqrt && fn <= Fn::gelu_tanh) || (fn >= Fn::div && fn <= Fn::pow);
  return !is_long ? 1 : bits_of(instruction.dtype) == 16 ? 8 : 20;
}

class LoopWriter {
 public:
  LoopWriter(KernelWriter& writer, const Fused& loop, const Tiling& tiling)
      : loop_(loop),
        tiling_(tiling),
        passes_(passes_of(loop)),
        indexing_(writer, Indexing::Sizes::literal,
                  fits_32_bits(loop) && fits_32_bits(tiling.rows() * tiling.chunks() * tiling.tile.points())),
        code_(loop, tiling.tile, kept_rank(loop), indexing_),
        chunk_coordinates_(indexing_.split("chunk", tiling.chunk_digits)) {}

  std::string source(const std::string& settings, const std::string& name) {
    std::string source =
        text("{}\nstruct {} {{\n  {}\n{}", code_.includes(), name, indexing_.alias(), settings);
    source += rows();
    source += loads();
    source += reductions();
    source += stores();
    return source + "};\n";
  }

 private:
  std::string chunk_function(std::string_view name, std::string_view parameters,
                             const std::string& body) const {
    return text(
        "  static INGOT_DEVICE void {}(const Arguments& args, const Row& row, Index chunk, {}) {{\n{}{}  "
        "}}\n",
        name, parameters, body.empty() ? "" : chunk_coordinates_, body);
  }

  std::string rows() {
    std::string body = indexing_.split("number", tiling_.row_digits);
    std::map<int, Dim> covered;
    for (const Indexing::Digit& digit : tiling_.row_digits) {
      Dim& length = covered.try_emplace(digit.axis, tiling_.tile.extents[digit.axis]).first->second;
      length *= digit.count;
    }
    for (const auto& [axis, length] : covered) {
      if (length == loop_.shape[axis]) continue;
      body += text("    if (const Index last = {1}; {0} > last) {0} = last, inside = false;\n",
                   coordinate(axis), indexing_.index(loop_.shape[axis] - tiling_.tile.extents[axis]));
    }
    const std::string values = join(code_.row_values());
    const std::string row_count = indexing_.index(tiling_.rows());
    return text(R"(  struct Row {{
    bool inside;
{}  }};
  static INGOT_DEVICE Index row_count(const Arguments& args) {{ return {}; }}
  static INGOT_DEVICE Index chunk_count(const Arguments& args) {{ return {}; }}
  static INGOT_DEVICE Row row(const Arguments& args, Index number) {{
    bool inside = true;
{}    return {{inside, {}}};
  }}
)",
                code_.row_members(), row_count, indexing_.index(tiling_.chunks()), body, values);
  }

  std::string loads() {
    const std::vector<int> before = passes_before(loop_);
    std::vector<int> constants;
    std::vector<int> others;
    for (const int load : instructions_of(loop_, Kind::load)) {
      const Instruction& instruction = loop_.instructions[load];
      if (before[load] > 0) continue;
      const bool is_constant = indexing_.writer().schedule().is_constant(instruction.view);
      (is_constant && reads_of(instruction).empty() ? constants : others).push_back(load);
    }
    std::string source = "  struct Inputs {\n" + code_.hold(constants, "inputs");
    source += code_.hold(others, "inputs") + "  };\n";
    source += chunk_function("load_constants", "Inputs& inputs", code_.load(constants));
    return source + chunk_function("load", "Inputs& inputs", code_.load(others));
  }

  std::string reductions() {
    if (passes_.empty() && loop_.reduced_rank == 0) return "  struct Totals {};\n";
    const int rows = tiling_.tile.points() / tiling_.tile.step(kept_rank(loop_) - 1);
    std::string members;
    std::string visits;
    std::string accumulations;
    int slot = 0;
    for (int pass = 0; pass < std::ssize(passes_); ++pass) {
      for (const int reduction : passes_[pass]) {
        const Instruction& instruction = loop_.instructions[reduction];
        members += text("    loops::Total<{}, {}, {}> {};\n", value_type(instruction.dtype),
                        combine_type(instruction.combine), rows, variable(reduction));
        visits +=
            text("    if constexpr (pass == {}) visit(totals.{}, {});\n", pass, variable(reduction), slot++);
      }
      accumulations +=
          text("    if constexpr (pass == {}) {{\n{}    }}\n", pass, code_.accumulate(passes_[pass]));
    }
    return text(R"(  static constexpr int passes = {};
  struct Totals {{
{}  }};
  template <int pass, class Visit>
  static INGOT_DEVICE void each_total(Totals& totals, Visit visit) {{
{}  }}
  template <int pass>
{})",
                passes_.size(), members, visits,
                chunk_function("accumulate", "const Inputs& inputs, Totals& totals", accumulations));
  }

  std::string stores() {
    constexpr std::string_view parameters = "const Inputs& inputs, const Totals& totals";
    const std::string points = code_.store(/*per_row=*/false);
    const std::string rows = code_.store(/*per_row=*/true);
    return text("  static constexpr bool stores_points = {}, stores_rows = {};\n", !points.empty(),
                !rows.empty()) +
           chunk_function("store", parameters, points) + chunk_function("store_rows", parameters, rows);
  }

  const Fused& loop_;
  const Tiling& tiling_;
  std::vector<std::vector<int>> passes_;
  Indexing indexing_;
  TileCode code_;
  std::string chunk_coordinates_;
};

}  // namespace

Dim Tiling::rows() const { return count_of(row_digits); }
Dim Tiling::chunks() const { return count_of(chunk_digits); }

Tiling plain_tiling(const Fused& loop, Tile tile, int fastest) {
  Tiling tiling{.tile = std::move(tile)};
  for (int axis = 0; axis < std::ssize(loop.shape); ++axis) {
    const int extent = tiling.tile.extents[axis];
    if (loop.shape[axis] == extent) continue;
    (axis < kept_rank(loop) ? tiling.row_digits : tiling.chunk_digits)
        .push_back({axis, floor_div(loop.shape[axis], extent), extent});
  }
  std::ranges::stable_partition(tiling.row_digits, [&](const auto& digit) { return digit.axis != fastest; });
  return tiling;
}

std::vector<std::vector<int>> passes_of(const Fused& loop) {
  const std::vector<int> before = passes_before(loop);
  std::vector<std::vector<int>> passes;
  for (const int reduction : instructions_of(loop, Kind::reduce)) {
    passes.resize(std::max<std::size_t>(passes.size(), before[reduction]));
    passes[before[reduction] - 1].push_back(reduction);
  }
  return passes;
}

std::string loop_source(KernelWriter& writer, const Fused& loop, const Tiling& tiling,
                        const std::string& settings, const std::string& name) {
  return LoopWriter(writer, loop, tiling).source(settings, name);
}

LoopCost cost_of(const Fused& loop) {
  LoopCost cost;
  const auto add_traffic = [&](const View& view) {
    cost.bytes += static_cast<double>(distinct_elements(view).sample() * size_of(view.dtype));
  };
  for (const Instruction& instruction : loop.instructions) {
    if (instruction.kind == Kind::load) add_traffic(instruction.view);
    if (!instruction.per_row || instruction.kind == Kind::reduce) {
      cost.instructions_per_point += instructions_for(instruction);
    }
  }
  for (const Store& store : loop.stores) add_traffic(store.view);
  return cost;
}

int fastest_axis(const View& view) {
  const AxisFlags moving = moving_axes(view);
  int fastest = -1;
  for (const int axis : order_of(view)) {
    if (moving[axis]) fastest = axis;
  }
  return fastest;
}

}  // namespace ingot::gpu
