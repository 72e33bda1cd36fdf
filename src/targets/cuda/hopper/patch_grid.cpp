#include "targets/cuda/hopper/patch_grid.h"

#include "base/check.h"

namespace ingot::cuda {
namespace {

Dim patches_across(const PatchGrid& grid) { return ceil_div(grid.across.output, grid.outputs_across); }
Dim patches_down(const PatchGrid& grid) {
  return ceil_div(grid.down.output, PatchGrid::patch_outputs / grid.outputs_across);
}

}  // namespace

std::int64_t PatchGrid::height() const {
  return patch_outputs / outputs_across + (down.size - 1) * down.dilation;
}
std::int64_t PatchGrid::width() const { return outputs_across + (across.size - 1) * across.dilation; }

Dim PatchGrid::count() const { return images * patches_down(*this) * patches_across(*this) * deep.output; }

bool PatchGrid::has_sides_within(std::int64_t inputs) const {
  return deep.stride == 1 && down.stride == 1 && across.stride == 1 && height() <= inputs &&
         width() <= inputs;
}

std::string PatchGrid::initializer(gpu::KernelWriter& writer) const {
  std::vector<std::string> members;
  for (const Dim& size : {patches_across(*this), patches_down(*this), deep.output})
    members.push_back(writer.divisor(size));
  const Dim line_rows = across.output * (lines_are_images ? deep.output : 1);
  const Dim layer_rows = across.output * (lines_are_images ? 1 : down.output);
  const Dim image_rows = across.output * down.output * deep.output;
  for (const Dim& size :
       Shape{across.output, down.output, across.pad, down.pad, line_rows, layer_rows, image_rows, count()})
    members.push_back(writer.narrow_argument(size));
  members.push_back(writer.backwards());
  return "{" + join(members, ",\n      ") + "}";
}

std::string PatchGrid::window_config() const {
  return text(R"(static constexpr int patch_width = {}, taps_across = {}, taps_down = {}, taps_deep = {};
  static constexpr int dilation_across = {}, dilation_down = {};
  static constexpr bool has_layers = {};)",
              outputs_across, across.size, down.size, deep.size, across.dilation, down.dilation,
              has_layers());
}

}  // namespace ingot::cuda
