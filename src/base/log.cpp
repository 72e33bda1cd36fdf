#include "base/log.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "base/check.h"

namespace ingot {
namespace {

constexpr std::array<const char*, 4> level_names = {"debug", "info", "warning", "error"};

std::mutex sink_mutex;
std::function<void(LogLevel, const std::string&)> current_sink;

LogLevel lowest_level() {
  const char* name = std::getenv("INGOT_LOG");
  if (name == nullptr || *name == 0) return LogLevel::warning;
  for (std::size_t level = 0; level < level_names.size(); ++level) {
    if (strcasecmp(name, level_names[level]) == 0) return static_cast<LogLevel>(level);
  }
  fail<OptionError>("INGOT_LOG is '{}', but must be one of {}", name, join(level_names));
}

}  // namespace

void set_log_sink(std::function<void(LogLevel, const std::string&)> sink) {
  const std::lock_guard lock(sink_mutex);
  current_sink.swap(sink);
}

bool is_logged(LogLevel level) {
  static const LogLevel lowest = lowest_level();
  return level >= lowest;
}

void write_log(LogLevel level, const std::string& message) {
  std::unique_lock lock(sink_mutex);
  const auto sink = current_sink;
  lock.unlock();  // The sink may wait for a lock of its own, such as Python's.
  if (sink) {
    sink(level, message);
  } else {
    std::fprintf(stderr, "ingot %s: %s\n", level_names[static_cast<int>(level)], message.c_str());
  }
}

}  // namespace ingot
