#pragma once

#include <string>

#include "support/targets.h"

namespace ingot::testing {

inline bool has_hopper() {
  if (available_gpu_targets()[0] != "cuda") return false;
  const std::string name = describe_target("cuda");
  return name.find("H100") != std::string::npos || name.find("H200") != std::string::npos;
}

}  // namespace ingot::testing
