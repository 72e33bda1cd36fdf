#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// The request that a plan was lowered for.
struct SavedPlan {
  Signature signature;
  std::vector<std::int64_t> observed;
};

/// What a saved file holds. docs/saved-programs.md gives the format.
struct SavedProgram {
  Model model;
  Options options;
  std::vector<SavedPlan> plans;
  CacheEntries cache;
};

/// Whether the bytes begin as a saved program does.
bool is_saved_program(std::string_view bytes);

std::string encode(const SavedProgram& program);
/// Throws a ModelError that begins with `subject`, unless the bytes are a whole file of a known format.
SavedProgram decode(std::string_view bytes, const std::string& subject);

}  // namespace ingot::runtime
