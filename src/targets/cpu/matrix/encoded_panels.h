#pragma once

#include <memory>

#include "targets/cpu/matrix/panels.h"

namespace ingot::cpu {

/// Whether a MatMul or a GroupedMatMul runs on activations that are rounded to int8.
bool rounds_activations(const Step& step, const Routines& routines);

/// Panels of the encoded weights of a MatMul or a GroupedMatMul. The codes stay as narrow as they are.
std::unique_ptr<Panels> make_encoded_panels(Workshop& shop, Step& step, const Arithmetic& arithmetic);

}  // namespace ingot::cpu
