#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "targets/gpu/codegen/embedded_headers.h"

namespace ingot::gpu {

/// Runs `command -I FOLDER SOURCE -o OUTPUT` in a child process, and returns the output. Throws an
/// InternalError that holds the compiler's messages.
std::string compile_by_command(std::vector<std::string> command, const std::string& source,
                               std::span<const EmbeddedHeader> headers);

/// The built rtc_child.cpp, and a path that runs it from memory.
extern const std::string_view rtc_child;
const std::string& rtc_child_path();

}  // namespace ingot::gpu
