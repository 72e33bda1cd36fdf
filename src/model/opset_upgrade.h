#pragma once

#include "ingot/model.h"

namespace ingot {

/// Gives each domain the one version that a file can have, the newest that any node uses, and restates the
/// nodes whose form has changed since their own. Throws an UnsupportedError for one that cannot be restated.
Model with_uniform_opsets(Model model);

}  // namespace ingot
