#pragma once

#include <memory>

#include "targets/cpu/kernel.h"

namespace ingot::cpu {

/// For a Recurrent of float32 or 16-bit floats.
std::unique_ptr<Kernel> make_recurrent(Workshop& shop, const Step& step);

}  // namespace ingot::cpu
