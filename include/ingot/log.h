#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace ingot {

enum class LogLevel : std::uint8_t { debug, info, warning, error };

/// Sends the log to `sink`, from any thread; an empty one restores standard error. The environment variable
/// INGOT_LOG names the lowest level that is logged, which is `warning` by default.
void set_log_sink(std::function<void(LogLevel, const std::string&)> sink);

/// For a front end's own messages. `write_log` does not ask whether the level is logged.
bool is_logged(LogLevel level);
void write_log(LogLevel level, const std::string& message);

}  // namespace ingot
