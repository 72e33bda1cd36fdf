// Generates one thread's work on one tile: vector loads, an unrolled loop over the points' scalar code, and
// vector stores. Loops and epilogues are both put together from these pieces.
#include "targets/gpu/codegen/tile_code.h"

#include <algorithm>

#include "base/check.h"
#include "schedule/instruction_builder.h"
#include "targets/gpu/codegen/arithmetic.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

std::string store_name(int store) { return text("out{}", store); }

std::string for_each_part(const std::string& points, const std::string& body) {
  return text(R"(    INGOT_UNROLL
    for (int part = 0; part < {0}::parts; ++part) {{
      [[maybe_unused]] const int e = {0}::first_point(part);
{1}    }}
)",
              points, body);
}

bool is_literal_zero(const Instruction& instruction) {
  return instruction.kind == Kind::literal && instruction.value.to_doubles()[0] == 0;
}

}  // namespace

std::vector<int> instructions_of(const Fused& fused, Instruction::Kind kind) {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(fused.instructions); ++number) {
    if (fused.instructions[number].kind == kind) numbers.push_back(number);
  }
  return numbers;
}

TileCode::TileCode(const Fused& fused, Tile tile, int outer_rank, Indexing& indexing)
    : fused_(fused),
      tile_(std::move(tile)),
      outer_rank_(outer_rank),
      indexing_(indexing),
      point_code_(fused, indexing, tile_.step(outer_rank - 1)),
      varying_(varying_axes(fused)) {
  const auto note_view = [&](const std::string& member, const View& view) {
    if (needs_row(view)) row_views_[member] = &view;
  };
  for (const int load : instructions_of(fused, Kind::load)) {
    note_view(variable(load), fused.instructions[load].view);
    point_code_.set_source(load, element_of(load, "late_" + variable(load)));
  }
  for (const int position : instructions_of(fused, Kind::position)) {
    const View& view = fused.instructions[position].view;
    note_view(variable(position), view);
    // A small offset joins the sum before it widens, so that the compiler can compare it in 32 bits.
    const bool is_small = view.offset.is_constant() && std::abs(view.offset.sample()) < 1 << 24;
    const std::string offset = is_small ? indexing_.index(view.offset) : indexing_.wide(view.offset);
    point_code_.set_source(position, text("{} + ({})", offset, offset_at_point(view, variable(position))));
  }
  for (int store = 0; store < std::ssize(fused.stores); ++store) {
    note_view(store_name(store), fused.stores[store].view);
  }
}

std::string TileCode::includes() const {
  std::string extra;
  for (const Instruction& instruction : fused_.instructions) {
    if (extra.empty()) extra = include_for(instruction.dtype);
  }
  return extra + "#include \"kernels/loops/points.cuh\"\n";
}

bool TileCode::needs_row(const View& view) const {
  for (int axis = 0; axis < outer_rank_; ++axis) {
    if (view.strides[axis] != 0 && view.shape[axis] != tile_.extents[axis]) return true;
  }
  return false;
}

std::string TileCode::row_members() const {
  std::string members;
  for (const auto& [name, view] : row_views_) members += text("    Index {};\n", name);
  for (const int load : picked_) members += text("    i64 pick{};\n", load);
  return members;
}

std::string TileCode::pick_by_row(const std::vector<int>& loads) {
  std::vector<int> indices;
  std::string code;
  for (const int load : loads) {
    const Instruction& instruction = fused_.instructions[load];
    if (instruction.index < 0) continue;
    picked_.push_back(load);
    indices.push_back(instruction.index);
    code += text("      row.pick{} = {} * {};\n", load, point_code_.value(instruction.index),
                 indexing_.wide(instruction.index_stride));
  }
  return code.empty() ? "" : "      constexpr int e = 0;\n" + point_code_.statements(indices) + code;
}

std::vector<std::string> TileCode::row_values() {
  std::vector<std::string> values;
  for (const auto& [name, view] : row_views_) {
    std::vector<std::string> terms;
    for (int axis = 0; axis < outer_rank_; ++axis) {
      if (view->strides[axis] == 0 || view->shape[axis] == tile_.extents[axis]) continue;
      terms.push_back(indexing_.times(coordinate(axis), view->strides[axis]));
    }
    values.push_back(sum_of(terms));
  }
  return values;
}

std::string TileCode::offset_at_point(const View& view, const std::string& member) {
  std::vector<std::string> terms;
  if (needs_row(view)) terms.push_back("row." + member);
  for (int axis = 0; axis < view.rank(); ++axis) {
    const Dim& stride = view.strides[axis];
    const int extent = tile_.extents[axis];
    if (stride == 0) continue;
    if (axis >= outer_rank_ && view.shape[axis] != extent) {
      terms.push_back(indexing_.times(coordinate(axis), stride));
    }
    if (extent > 1) terms.push_back(indexing_.times(text("e / {} % {}", tile_.step(axis), extent), stride));
  }
  return sum_of(terms);
}

std::string TileCode::points_type(DType type, const Access& access) const {
  return text("loops::Points<{}, {}, {}, {}>", storage_type(type), tile_.points(), access.width, access.step);
}

bool TileCode::swaps_pairs(int load) const {
  const Instruction& instruction = fused_.instructions[load];
  const View& view = instruction.view;
  return view.rank() > 0 && view.shape.back() == 2 && tile_.extents.back() == 2 &&
         view.strides.back() == -1 && reads_of(instruction).empty();
}

View TileCode::loaded_view(int load) const {
  View view = fused_.instructions[load].view;
  if (swaps_pairs(load)) {
    view.strides.back() = 1;
    view.offset += -1;
  }
  return view;
}

std::string TileCode::element_of(int load, const std::string& points) const {
  return points + (swaps_pairs(load) ? "[e ^ 1]" : "[e]");
}

std::string TileCode::load_type(int load) const {
  const Instruction& instruction = fused_.instructions[load];
  AxisFlags barred(fused_.shape.size());
  for (const int read : reads_of(instruction)) {
    for (int axis = 0; axis < std::ssize(barred); ++axis) barred[axis] = barred[axis] || varying_[read][axis];
  }
  const Dim shift = instruction.index >= 0 ? instruction.index_stride : 0;
  return points_type(instruction.dtype, widest_access(loaded_view(load), tile_, barred, shift));
}

std::string TileCode::hold(const std::vector<int>& loads, const std::string& holder) {
  std::string members;
  for (const int load : loads) {
    holders_[load] = text("{}.{}", holder, variable(load));
    point_code_.set_source(load, element_of(load, holders_[load]));
    members += text("    {} {};\n", load_type(load), variable(load));
  }
  return members;
}

void TileCode::give(int load, std::string expression) {
  holders_[load] = expression;
  point_code_.set_source(load, std::move(expression));
}

std::string TileCode::one_load(int load) {
  const Instruction& instruction = fused_.instructions[load];
  const std::string name = holders_.contains(load) ? holders_[load] : "late_" + variable(load);
  const View view = loaded_view(load);
  std::string operands = indexing_.writer().pointer(view);
  operands += text(" + ({})", offset_at_point(view, variable(load)));
  if (std::ranges::count(picked_, load) > 0)
    return for_each_part(text("decltype({})", name),
                         text("      {}.load(part, {} + row.pick{});\n", name, operands, load));
  if (instruction.index >= 0) {
    operands +=
        text(" + {} * {}", point_code_.value(instruction.index), indexing_.wide(instruction.index_stride));
  }
  if (instruction.guard >= 0) operands += ", " + point_code_.value(instruction.guard);
  const std::string body =
      point_code_.statements(reads_of(instruction)) + text("      {}.load(part, {});\n", name, operands);
  return point_code_.with_alarms(reads_of(instruction), for_each_part(text("decltype({})", name), body));
}

std::string TileCode::load(const std::vector<int>& loads) {
  std::string code;
  for (const int load : loads) code += one_load(load);
  return code;
}

std::string TileCode::prefetch(const std::vector<int>& loads) {
  std::string code = "    [[maybe_unused]] constexpr int e = 0;\n";
  for (const int load : loads) {
    if (!reads_of(fused_.instructions[load]).empty()) continue;
    const View& view = fused_.instructions[load].view;
    const std::string pointer = indexing_.writer().pointer(view);
    code += text("    prefetch({} + ({}));\n", pointer, offset_at_point(view, variable(load)));
  }
  return code;
}

std::string TileCode::late_loads(const std::vector<int>& targets) {
  const std::vector<bool> needed = needed_by(fused_, targets, /*through_loads=*/true);
  std::string code;
  for (const int load : instructions_of(fused_, Kind::load)) {
    if (!needed[load] || holders_.contains(load)) continue;
    code += text("    {} late_{};\n", load_type(load), variable(load)) + one_load(load);
  }
  return code;
}

std::string TileCode::for_each_point(const std::string& body) const {
  return text("    INGOT_UNROLL\n    for (int e = 0; e < {}; ++e) {{\n{}    }}\n", tile_.points(), body);
}

std::string TileCode::accumulate(const std::vector<int>& reductions) {
  std::vector<int> operands;
  std::string additions;
  for (const int reduction : reductions) {
    operands.push_back(fused_.instructions[reduction].operands[0]);
    additions += text("      totals.{}.add(e / {}, {});\n", variable(reduction), tile_.step(outer_rank_ - 1),
                      point_code_.value(operands.back()));
  }
  const std::string loads = late_loads(operands);
  return loads +
         point_code_.with_alarms(operands, for_each_point(point_code_.statements(operands) + additions));
}

TileCode::Outgoing TileCode::outgoing(const Store& store, const Access& access) const {
  const auto& instructions = fused_.instructions;
  int number = store.value;
  if (access.width % 2 == 0) {
    if (const auto byte = as_rounded_byte(fused_, number))
      return {byte->value, text("quantized<{}>", byte->zero)};
    if (const Instruction& last = instructions[number];
        last.kind == Kind::cast && last.saturate && last.dtype == DType::f8e4m3fn &&
        value_type(instructions[last.operands[0]].dtype) == "float") {
      return {last.operands[0], "quantized<0>"};
    }
  }
  // A store to 16 bits rounds in pairs, which makes a cast just before it needless.
  if (const Instruction& last = instructions[number];
      last.kind == Kind::cast && !last.saturate && is_float(last.dtype) && bits_of(last.dtype) == 16 &&
      value_type(instructions[last.operands[0]].dtype) == "float") {
    number = last.operands[0];
  } else if (point_code_.is_stored_form(number)) {
    return {number, "copied"};
  }
  const Instruction& last = instructions[number];
  if (store.view.dtype == DType::f16 && access.width > 1 && last.kind == Kind::map && last.fn == Fn::max) {
    for (const int side : {0, 1}) {
      if (is_literal_zero(instructions[last.operands[side]])) return {last.operands[1 - side], "rectified"};
    }
  }
  return {number, "encoded"};
}

std::string TileCode::store(bool per_row, const Keeping& keeping) {
  std::vector<int> targets;
  std::string arrays;
  std::string assignments;
  std::string writes;
  for (int number = 0; number < std::ssize(fused_.stores); ++number) {
    const Store& store = fused_.stores[number];
    if ((store.per_row && fused_.reduced_rank > 0) != per_row) continue;
    const DType type = store.view.dtype;
    const std::string name = store_name(number);
    const Access access = widest_access(store.view, tile_, {}, 0);
    const auto [source, function] = outgoing(store, access);
    const bool copied = function == "copied";
    targets.push_back(source);
    arrays +=
        text("    {} {}[{}];\n", copied ? storage_type(type) : value_type(fused_.instructions[source].dtype),
             name, tile_.points());
    assignments +=
        text("      {}[e] = {};\n", name, copied ? point_code_.element(source) : point_code_.value(source));
    const std::string points = points_type(type, access);
    const std::string vector = text("{}::{}(part, {})", points, function, name);
    if (number == keeping.store) {
      writes += for_each_part(points, text("      parts[part] = {};\n", vector));
      if (!keeping.is_stored) continue;
    }
    const std::string pointer = indexing_.writer().pointer(store.view);
    writes += for_each_part(points, text("      store_vector({} + ({}), {});\n", pointer,
                                         offset_at_point(store.view, name), vector));
  }
  if (keeping.value >= 0) {
    targets.push_back(keeping.value);
    assignments += text("      values[e] = {};\n", point_code_.value(keeping.value));
  }
  if (targets.empty()) return "";
  const std::string loads = late_loads(targets);
  const std::string points = for_each_point(point_code_.statements(targets) + assignments);
  return loads + arrays + point_code_.with_alarms(targets, points) + writes;
}

}  // namespace ingot::gpu
