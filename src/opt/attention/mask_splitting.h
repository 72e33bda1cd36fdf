#pragma once

#include "opt/rewrite.h"

namespace ingot::opt {

/// Takes an Attention's mask apart, so that it is never made at the size of the scores.
Rules mask_splitting_rules();

}  // namespace ingot::opt
