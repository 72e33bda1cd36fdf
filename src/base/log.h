#pragma once

#include "base/format.h"
#include "ingot/log.h"

namespace ingot {

template <class... Args>
void log_at(LogLevel level, Pattern<Args...> pattern, const Args&... arguments) {
  if (is_logged(level)) write_log(level, text<Args...>(pattern, arguments...));
}

}  // namespace ingot
