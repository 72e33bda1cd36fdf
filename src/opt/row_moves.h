#pragma once

#include "opt/rewrite.h"

namespace ingot::opt {

/// Makes one Gather of the rolls and window partitions of rows.
Rules row_move_rules();

}  // namespace ingot::opt
