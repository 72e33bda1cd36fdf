// Generates the fused epilogue of GEMMs, convolutions and pooling. Its loads are apart from its arithmetic,
// and those that vary only along N apart from the rest, so that each kernel can start them as early as its
// registers allow.
#include "targets/gpu/codegen/epilogue.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/tile_code.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

/// An epilogue whose axes are the fewest for its batch, then for its rows, then for its columns.
struct MatrixLoop {
  MatrixLoop(const Fused& epilogue, const MatrixAxes& axes) : fused(epilogue) {
    std::vector<int> order = axes.batch;
    order.insert(order.end(), axes.rows.begin(), axes.rows.end());
    order.push_back(axes.column);
    permute_axes(fused, order);
    const std::vector<int> ranks =
        merge_axes(fused.shape, fused.views(),
                   {static_cast<int>(axes.batch.size()), static_cast<int>(axes.rows.size()), 1});
    batch_rank = ranks[0];
    outer_rank = ranks[0] + ranks[1];
  }

  bool has_column_axis() const { return outer_rank < std::ssize(fused.shape); }

  std::vector<Indexing::Digit> digits(int begin, int end) const {
    std::vector<Indexing::Digit> digits;
    for (int axis = begin; axis < end; ++axis) digits.push_back({axis, fused.shape[axis]});
    return digits;
  }

  /// Whether the load's address follows from the row's place alone.
  bool is_picked_by_row(int load) const {
    const Instruction& instruction = fused.instructions[load];
    return instruction.guard < 0 && has_column_axis() && !following_data(fused)[instruction.index] &&
           !varying_axes(fused)[instruction.index].back();
  }

  /// The loads that can start before the results are there, and that differ between rows or do not.
  std::vector<int> plain_loads(bool differ) const {
    std::vector<int> loads = instructions_of(fused, Kind::load);
    std::erase_if(loads, [&](int load) {
      const Instruction& instruction = fused.instructions[load];
      const AxisFlags moving = moving_axes(instruction.view);
      const bool differs = std::count(moving.begin(), moving.begin() + outer_rank, true) > 0;
      return reads_of(instruction).empty() ? differs != differ : !differ || !is_picked_by_row(load);
    });
    return loads;
  }

  /// In bytes, and zero if there are no loads.
  std::size_t widest_element(const std::vector<int>& loads) const {
    std::size_t bytes = 0;
    for (const int load : loads)
      bytes = std::max<std::size_t>(bytes, size_of(fused.instructions[load].dtype));
    return bytes;
  }

  Fused fused;
  int batch_rank = 0;
  int outer_rank = 0;
};

std::string result_type(const Fused& epilogue) {
  const std::vector<int> results = instructions_of(epilogue, Kind::result);
  return value_type(results.empty() ? DType::f32 : epilogue.instructions[results[0]].dtype);
}

}  // namespace

int bytes_per_column(const Fused& epilogue, const MatrixAxes& axes) {
  int bytes = 0;
  for (const int load : MatrixLoop(epilogue, axes).plain_loads(false))
    bytes += static_cast<int>(size_of(epilogue.instructions[load].dtype));
  return epilogue.is_paired ? (bytes + 1) / 2 : bytes;
}

EpilogueCode write_epilogue(KernelWriter& writer, const Fused& epilogue, const MatrixAxes& axes, int widest,
                            std::string_view name, const Keeping& keeping) {
  const MatrixLoop loop(epilogue, axes);
  const int lanes = epilogue.is_paired ? 2 : 1;
  INGOT_CHECK(widest >= lanes);
  const int width = lanes * power_of_two_in(epilogue.shape[axes.column], widest / lanes);
  Tile tile{std::vector<int>(loop.fused.shape.size(), 1)};
  if (loop.has_column_axis()) tile.extents.back() = width / lanes;
  Indexing indexing(writer, Indexing::Sizes::argument, fits_32_bits(loop.fused));
  TileCode code(loop.fused, tile, loop.outer_rank, indexing);

  std::vector<int> column_loads = loop.plain_loads(false);
  std::vector<int> input_loads = loop.plain_loads(true);
  for (const auto& [load, member] :
       {std::pair(keeping.mean, "row.mean"), std::pair(keeping.scale, "row.scale")}) {
    if (std::erase(column_loads, load) + std::erase(input_loads, load) > 0) code.give(load, member);
  }
  const std::string picks = code.pick_by_row(input_loads);
  const std::string row_members =
      (keeping.numbers_rows ? "    Index number;\n    float mean, scale;\n" : "") + code.row_members();
  const std::string column = coordinate(loop.outer_rank);
  const std::string to_point = epilogue.is_paired ? text("    {} >>= 1;\n", column) : "";
  std::string source =
      text(R"({}
struct {} {{
  {}
  using Result = {};
  static constexpr int width = {};
  struct Row {{
{}  }};
)",
           code.includes(), name, indexing.alias(), result_type(epilogue), width, row_members);
  source += text("  struct Columns {{\n{}  }};\n", code.hold(column_loads, "columns"));
  source += text("  struct Inputs {{\n{}  }};\n", code.hold(input_loads, "inputs"));
  source += "  static INGOT_DEVICE Row row(const Arguments& args, Index batch, Index row) {\n";
  if (keeping.numbers_rows) source += "    const Index number = row;\n";
  source += indexing.split("batch", loop.digits(0, loop.batch_rank));
  source += indexing.split("row", loop.digits(loop.batch_rank, loop.outer_rank));
  const std::string starts = (keeping.numbers_rows ? "number, 0, 0, " : "") + join(code.row_values());
  source += picks.empty()
                ? text("    return {{{}}};\n  }}\n", starts)
                : text("    {{\n      Row row = {{{}}};\n{}      return row;\n    }}\n  }}\n", starts, picks);
  source += text(R"(  static INGOT_DEVICE Columns columns(const Arguments& args, Index {}) {{
    Columns columns;
{}    return columns;
  }}
)",
                 column, to_point + code.load(column_loads));
  source += text(R"(  static INGOT_DEVICE Inputs inputs(const Arguments& args, const Row& row, Index {}) {{
    Inputs inputs;
{}    return inputs;
  }}
)",
                 column, to_point + code.load(input_loads));
  source += text(R"(  static constexpr int widest_input_bytes = {};
  static INGOT_DEVICE void prefetch_inputs(const Arguments& args, const Row& row, Index {}) {{
{}  }}
)",
                 loop.widest_element(input_loads), column, to_point + code.prefetch(input_loads));
  std::string kept = keeping.value < 0 ? "" : ", float* values";
  if (keeping.store >= 0)
    kept += text(", Vector<{}, width>* parts", storage_type(epilogue.stores[keeping.store].view.dtype));
  source += text(R"(  static INGOT_DEVICE void store(const Arguments& args, const Row& row, Index {},
                                 const Columns& columns, const Inputs& inputs, const Result* results{}) {{
{}  }}
}};
)",
                 column, kept, to_point + code.store(/*per_row=*/false, keeping));
  return {std::move(source), width};
}

}  // namespace ingot::gpu
