#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "base/format.h"

namespace ingot::cli {

/// Names from a model cannot steer the terminal: control characters show as question marks.
std::string without_controls(std::string line);

/// A line for people: on standard output, or on standard error once that is kept for JSON.
void write_line(const std::string& line);
void write_error_line(const std::string& line);
void keep_standard_output_for_json();

template <class... Args>
void print(Pattern<Args...> pattern, const Args&... arguments) {
  write_line(text<Args...>(pattern, arguments...));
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
