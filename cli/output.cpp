#include "output.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <utility>

namespace ingot::cli {
namespace {

std::mutex terminal;
bool shows_progress = false;
bool prints_json = false;

void erase_progress() {
  if (std::exchange(shows_progress, false)) std::fputs("\r\x1b[K", stderr);
}

void write_to(std::FILE* stream, const std::string& line) {
  const std::lock_guard lock(terminal);
  erase_progress();
  std::fprintf(stream, "%s\n", without_controls(line).c_str());
  std::fflush(stream);
}

}  // namespace

std::string without_controls(std::string line) {
  for (char& letter : line) {
    if ((letter >= 0 && letter < ' ' && letter != '\n') || letter == '\x7f') letter = '?';
  }
  return line;
}

void write_line(const std::string& line) { write_to(prints_json ? stderr : stdout, line); }
void write_error_line(const std::string& line) { write_to(stderr, line); }
void keep_standard_output_for_json() { prints_json = true; }

Progress::Progress(std::string stage) : stage_(std::move(stage)) {
  if (isatty(STDERR_FILENO) != 0) ticker_ = std::thread(&Progress::tick, this);
}

Progress::~Progress() {
  std::unique_lock lock(terminal);
  is_over_ = true;
  erase_progress();
  lock.unlock();
  ending_.notify_one();
  if (ticker_.joinable()) ticker_.join();
}

void Progress::set(std::string stage) {
  const std::lock_guard lock(terminal);
  stage_ = std::move(stage);
}

void Progress::tick() {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  std::unique_lock lock(terminal);
  while (!ending_.wait_for(lock, 500ms, [this] { return is_over_; })) {
    const std::string line =
        fmt::format("ingot: {} ({} s)", stage_, (std::chrono::steady_clock::now() - start) / 1s);
    std::fprintf(stderr, "\r%s\x1b[K", without_controls(line).c_str());
    shows_progress = true;
  }
}

}  // namespace ingot::cli
