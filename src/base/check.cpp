#include "base/check.h"

namespace ingot {

void internal_failure(const char* condition, const char* file, int line) {
  fail<InternalError>("a bug in Ingot: the check '{}' failed at {}:{}", condition,
                      std::filesystem::path(file).filename(), line);
}

void size_overflow(std::int64_t a, char operation, std::int64_t b) {
  fail<ModelError>("the size {} {} {} overflows 64 bits", a, operation, b);
}

}  // namespace ingot
