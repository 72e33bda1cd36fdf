#include "targets/cuda/hopper/patch_grid.h"

#include "base/check.h"

namespace ingot::cuda {
namespace {

constexpr int patch_side = 8;

}  // namespace

std::int64_t PatchGrid::height() const { return patch_side + (down.size - 1) * down.dilation; }
std::int64_t PatchGrid::width() const { return patch_side + (across.size - 1) * across.dilation; }

Dim PatchGrid::count() const {
  return images * ceil_div(down.output, patch_side) * ceil_div(across.output, patch_side);
}

bool PatchGrid::has_sides_within(std::int64_t inputs) const {
  return down.stride == 1 && across.stride == 1 && height() <= inputs && width() <= inputs;
}

std::string PatchGrid::initializer(gpu::KernelWriter& writer) const {
  std::vector<std::string> members;
  for (const WindowAxis& axis : {across, down})
    members.push_back(writer.divisor(ceil_div(axis.output, patch_side)));
  for (const Dim& size : Shape{across.output, down.output, across.pad, down.pad, count()})
    members.push_back(writer.narrow_argument(size));
  members.push_back(writer.backwards());
  return "{" + join(members, ",\n      ") + "}";
}

std::string PatchGrid::window_config() const {
  return text(
      "static constexpr int taps_across = {}, taps_down = {}, dilation_across = {}, dilation_down = {};",
      across.size, down.size, across.dilation, down.dilation);
}

}  // namespace ingot::cuda
