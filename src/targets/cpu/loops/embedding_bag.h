#pragma once

#include <memory>

#include "targets/cpu/kernel.h"

namespace ingot::cpu {

std::unique_ptr<Kernel> make_embedding_bag(const Workshop& shop, const Step& step);

}  // namespace ingot::cpu
