#pragma once

#include <fmt/core.h>

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace ingot::cli {

/// Names from a model cannot steer the terminal: control characters show as question marks.
std::string without_controls(std::string line);

/// A line for people: on standard output, or on standard error once that is kept for JSON.
void write_line(const std::string& line);
void write_error_line(const std::string& line);
void keep_standard_output_for_json();

template <class... Args>
void print(fmt::format_string<Args...> pattern, Args&&... arguments) {
  write_line(fmt::format(pattern, std::forward<Args>(arguments)...));
}

/// Words or numbers, with `separator` between them.
std::string joined(const auto& items, std::string_view separator = ", ") {
  std::string line;
  for (const auto& item : items) line += fmt::format("{}{}", separator, item);
  return line.erase(0, separator.size());
}

/// "'a', 'b'", for anything that has a name.
std::string quoted_names(const auto& items) {
  std::vector<std::string> names;
  for (const auto& item : items) names.push_back("'" + item.name + "'");
  return names.empty() ? "none" : joined(names);
}

/// While it lives, a terminal shows the stage and the seconds so far, once those are enough to wait for.
class Progress {
 public:
  explicit Progress(std::string stage);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void set(std::string stage);

 private:
  void tick();

  std::string stage_;
  bool is_over_ = false;
  std::condition_variable ending_;
  std::thread ticker_;
};

}  // namespace ingot::cli
