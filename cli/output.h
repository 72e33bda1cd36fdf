#pragma once

#include <cstdio>
#include <string>

#include "base/format.h"

namespace ingot::cli {

/// Writes a line. Names from a model cannot steer the terminal: control characters show as question marks.
inline void write_line(std::FILE* stream, std::string line) {
  for (char& letter : line) {
    if ((letter >= 0 && letter < ' ' && letter != '\n') || letter == '\x7f') letter = '?';
  }
  std::fprintf(stream, "%s\n", line.c_str());
  std::fflush(stream);
}

template <class... Args>
void print(Pattern<Args...> pattern, const Args&... arguments) {
  write_line(stdout, text<Args...>(pattern, arguments...));
}

}  // namespace ingot::cli
