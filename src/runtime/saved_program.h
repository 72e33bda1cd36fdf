#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/saved_program.h"
#include "runtime/plan_cache.h"
#include "runtime/saved_weights.h"

namespace ingot::runtime {

/// The request that a plan was lowered for.
struct SavedPlan {
  Signature signature;
  std::vector<std::int64_t> observed;
};

/// How a file begins. docs/reference/saved-programs.md gives the format.
constexpr std::string_view saved_magic = "INGOTPRG";

/// In the newest format.
void encode(const SavedProgram& saved, const ByteSink& write);

/// Throws a ModelError that begins with `subject`, unless the bytes are a whole file of a known format.
/// `file`, if not null, is where they are mapped from. Large tensors go to `spool`, if that is not null.
SavedProgram decode(std::string_view bytes, const std::string& subject, const InputFile* file = nullptr,
                    Spool* spool = nullptr);

}  // namespace ingot::runtime

struct ingot::SavedProgram::Compiled {
  std::vector<runtime::SavedPlan> plans;
  CacheEntries cache;
};
