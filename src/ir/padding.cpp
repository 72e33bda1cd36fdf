#include "ir/padding.h"

#include <cstddef>
#include <vector>

namespace ingot {

Value with_explicit_padding(Builder& b, Value x, std::vector<WindowAxis>& window, Value fill) {
  op::Pad pad{{0, 0}, {0, 0}};
  for (std::size_t i = 0; i < window.size(); ++i) {
    WindowAxis& axis = window[i];
    const Dim reach = (axis.output - 1) * axis.stride + (axis.size - 1) * axis.dilation + 1;
    pad.before.push_back(decide_max(axis.pad, 0));
    pad.after.push_back(decide_max(reach - axis.pad - x.dim(static_cast<int>(i) + 2), 0));
    axis.pad = axis.pad - pad.before.back();
  }
  return b.emit(pad, {x, fill});
}

}  // namespace ingot
