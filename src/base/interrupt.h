#pragma once

#include "ingot/interrupt.h"

namespace ingot {

/// Marks a place where work may be abandoned, by an exception of any type. It calls the innermost scope's
/// check if a period has passed since the last such call, or since the scope's first poll.
void poll_interrupt();

}  // namespace ingot
