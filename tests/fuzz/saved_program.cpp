#include "runtime/saved_program.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/hash.h"
#include "ingot/error.h"

namespace {

/// Whatever is read must be written in a form that reads back the same.
void try_reading(std::string_view file) {
  using namespace ingot::runtime;
  std::string written;
  try {
    written = serialize(decode(file, "fuzzed"));
  } catch (const ingot::ModelError&) {
    return;
  }
  if (serialize(decode(written, "rewritten")) != written) std::abort();
}

}  // namespace

/// The bytes are tried as they are, and with a size and a checksum that let them past the header: once as
/// contents alone, and once with weights after the size that they give.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr std::size_t size_at = 16;
  constexpr std::size_t header_size = 56;
  const std::string file(data, data + size);
  try_reading(file);
  if (size < header_size) return 0;
  const std::string rest = file.substr(header_size);
  std::uint64_t given = 0;
  std::memcpy(&given, data + size_at, sizeof given);
  for (const std::uint64_t length : std::set{rest.size(), std::min(given, rest.size())}) {
    try_reading(file.substr(0, size_at) + std::string(reinterpret_cast<const char*>(&length), sizeof length) +
                ingot::digest(rest.substr(0, length)) + rest);
  }
  return 0;
}
