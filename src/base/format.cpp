// The one file that holds fmt's implementation, so that Ingot needs no libfmt at run time.
#define FMT_HEADER_ONLY
#include "base/format.h"

#include <fmt/format.h>

// The front ends call fmt::format, which needs this function alone.
[[gnu::used]] static std::string (*const keep_vformat)(fmt::string_view, fmt::format_args) = fmt::vformat;

std::string ingot::detail::vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}
