#include "targets/gpu/codegen/prologue.h"

#include <algorithm>

#include "base/check.h"
#include "schedule/prologues.h"
#include "targets/gpu/codegen/tile_code.h"

namespace ingot::gpu {

std::string write_prologue(KernelWriter& writer, const Fused& loop, const View& image) {
  const int outer_rank = pixel_rank(loop, image);
  Tile tile;
  std::vector<Indexing::Digit> digits;
  for (int axis = 0; axis < std::ssize(loop.shape); ++axis) {
    tile.extents.push_back(axis < outer_rank ? 1 : static_cast<int>(loop.shape[axis].sample()));
    if (axis < outer_rank) digits.push_back({axis, loop.shape[axis]});
  }
  Indexing indexing(writer, Indexing::Sizes::literal, fits_32_bits(loop));
  TileCode code(loop, tile, outer_rank, indexing);
  const std::vector<int> loads = instructions_of(loop, Instruction::Kind::load);
  const DType type = image.dtype;
  const auto part_elements = std::min<std::int64_t>(16 / size_of(type), image.shape[1].sample());

  std::string source =
      text(R"({}
struct Prologue {{
  {}
  using Part = Vector<{}, {}>;
  struct Row {{
{}  }};
)",
           code.includes(), indexing.alias(), storage_type(type), part_elements, code.row_members());
  source += text("  struct Pixel {{\n    Row row;\n{}  }};\n", code.hold(loads, "pixel"));
  source += "  static INGOT_DEVICE Pixel load(const Arguments& args, Index number) {\n";
  source += indexing.split("number", digits);
  source += text("    Pixel pixel;\n    const Row& row = pixel.row = {{{}}};\n", join(code.row_values()));
  source += code.load(loads) + "    return pixel;\n  }\n";
  return source +
         text(R"(  static INGOT_DEVICE void compute(const Arguments& args, const Pixel& pixel, Part* parts) {{
    const Row& row = pixel.row;
{}  }}
}};
)",
              code.store(/*per_row=*/false, {.store = 0}));
}

}  // namespace ingot::gpu
