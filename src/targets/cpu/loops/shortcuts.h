#pragma once

#include <map>

#include "schedule/fused.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {

/// One routine in place of a chain of instructions, with the same results but for a fused multiply-add.
struct Shortcut {
  Map map = nullptr;
  ByteEncoding encoding;
  float epsilon = 0;
  bool takes_whole_rows = false;
};

struct Shortcuts {
  /// By the number of the chain's last instruction, which has become a `map` of the chain's operands.
  std::map<int, Shortcut> chains;
  /// The instructions whose tiles stay in bytes, rather than in the held type.
  std::vector<int> in_bytes;
};

/// Finds the chains that dequantize bytes, scale a GEMM's integer accumulators, or round to bytes. If
/// tiles have `whole_rows`, also those of a softmax or a normalisation.
Shortcuts take_shortcuts(Fused& fused, const Routines& routines, bool whole_rows);

}  // namespace ingot::cpu
