#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/saved_program.h"
#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// The request that a plan was lowered for.
struct SavedPlan {
  Signature signature;
  std::vector<std::int64_t> observed;
};

/// How a file begins. docs/saved-programs.md gives the format.
constexpr std::string_view saved_magic = "INGOTPRG";

/// Throws a ModelError that begins with `subject`, unless the bytes are a whole file of a known format.
SavedProgram decode(std::string_view bytes, const std::string& subject);

}  // namespace ingot::runtime

struct ingot::SavedProgram::Compiled {
  std::vector<runtime::SavedPlan> plans;
  CacheEntries cache;
};
