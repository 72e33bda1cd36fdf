#pragma once

#include <memory>

#include "targets/cpu/matrix/panels.h"

namespace ingot::cpu {

/// Panels of the encoded weights of a MatMul or a GroupedMatMul. The codes stay as narrow as they are.
std::unique_ptr<Panels> make_encoded_panels(Workshop& shop, Step& step);

}  // namespace ingot::cpu
