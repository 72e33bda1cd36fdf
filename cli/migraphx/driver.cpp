#include "driver.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>

#include "../output.h"
#include "data/text.h"
#include "ingot/log.h"
#include "steps.h"

namespace ingot::driver {
namespace {

using cli::print;
using mgx::fail;
using Clock = std::chrono::steady_clock;

constexpr const char* version = "MIGraphX Version: 2.16.0.ingot";
constexpr const char* overview = R"(Usage: migraphx-driver COMMAND [FLAG...]

  read     Reads a model, and writes it out
  params   Shows its parameters
  compile  Compiles it, and writes the program
  run      Runs it once
  roctx    The same, for a profiler to watch
  time     Times it
  perf     Times it, and each of its kernels
  verify   Compares a target's outputs with ref's
  op       Shows an operator's attributes, or lists the operators
  onnx     Lists the ONNX operators
  tf       Refused: Ingot does not read TensorFlow graphs

Each has --help. This is Ingot's command: see docs/guide/migraphx.md.
)";

/// Ingot's own messages below a warning still need INGOT_LOG.
void route_log(const Flags& flags) {
  const Words levels = {"none", "error", "warn", "info", "debug", "trace"};
  const OptionText level = flags.value("--log-level").value_or(OptionText{"", "info"});
  auto most = std::ranges::find(levels, level.value) - levels.begin();
  if (most == std::ssize(levels) && !mgx::is_among(level.value, "0 1 2 3 4 5"))
    fail<OptionError>("--log-level is '{}', but must be from 0 to 5, or one of {}", level.value,
                      mgx::joined(levels));
  if (most == std::ssize(levels)) most = level.integer();
  struct Files {
    std::mutex mutex;
    std::vector<std::ofstream> streams;
  };
  const auto files = std::make_shared<Files>();
  for (const std::string& name : flags.list("--log-file")) {
    if (!files->streams.emplace_back(name, std::ios::app))
      fail<FileError>("cannot write the log to '{}'", name);
  }
  set_log_sink([=](LogLevel severity, const std::string& message) {
    const int number = 4 - static_cast<int>(severity);
    if (number > most) return;
    const std::string line = fmt::format("[{}] {}", levels[number], message);
    const std::lock_guard lock(files->mutex);
    cli::write_error_line(line);
    for (std::ofstream& stream : files->streams) stream << line << std::endl;
  });
}

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

mgx::Program compiled_program(const Flags& flags) {
  mgx::Program program = read_program(flags, true);
  if (program.executable) {
    write_log(LogLevel::info, "The program is already compiled");
    if (const std::string flag = flags.last_of({"--fp16", "--bf16", "--int8", "--fp8", "--int4-weights"});
        !flag.empty())
      write_log(LogLevel::warning, flag + " changes nothing in a program that is already compiled");
    return program;
  }
  const bool calibrates = flags.has("--int8") || flags.has("--fp8");
  if (calibrates && flags.by_name("--load-arg").size() < program.main.parameters().size())
    write_log(LogLevel::warning,
              "Calibrating on generated inputs suits timing, not real data: see --load-arg");
  const Clock::time_point start = Clock::now();
  compile_program(program, flags, calibrates ? make_inputs(program, flags) : mgx::Arguments());
  write_log(LogLevel::info, fmt::format("Compilation time: {:.0f}ms", milliseconds_since(start)));
  return program;
}

/// Sorted, in milliseconds. A plan is built on the first run, and captured when its shape recurs.
std::vector<double> run_times(const mgx::Program& program, const mgx::Arguments& arguments,
                              std::int64_t runs) {
  std::vector<double> times;
  for (std::int64_t i = -2; i < runs; ++i) {
    const Clock::time_point start = Clock::now();
    program.compiled().run(arguments);
    if (i >= 0) times.push_back(milliseconds_since(start));
  }
  std::ranges::sort(times);
  return times;
}

double mean_of(std::span<const double> times) {
  return std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
}

/// In the words of MIGraphX's report, which scripts search.
void report_performance(const mgx::Program& program, const mgx::Arguments& arguments, const Flags& flags) {
  const std::vector<double> times = run_times(program, arguments, flags.integer("--iterations", 100, 1));
  const std::vector<StepProfile> steps =
      program.compiled().program.profile(program.compiled().inputs_of(arguments));
  double all_steps = 0;
  for (const StepProfile& step : steps) all_steps += step.milliseconds;
  const auto share = [&](double time) { return all_steps > 0 ? 100 * time / all_steps : 0; };
  std::map<std::string, std::pair<double, int>> groups;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const StepProfile& step = steps[i];
    print("@{} = {} [{}]: {:g}ms, {:.0f}%", i, step.kernel, step.name, step.milliseconds,
          share(step.milliseconds));
    auto& [time, count] =
        groups[flags.has("--detailed") ? fmt::format("{} [{}]", step.kernel, step.name) : step.kernel];
    time += step.milliseconds;
    ++count;
  }
  std::vector<std::pair<std::string, std::pair<double, int>>> sorted(groups.begin(), groups.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& group) { return group.second.first; });
  cli::write_line("\nSummary:");
  for (const auto& [name, sum] : sorted)
    print("{}: {:g}ms / {} = {:g}ms, {:.0f}%", name, sum.first, sum.second, sum.first / sum.second,
          share(sum.first));

  const std::size_t quarter = times.size() / 4;
  const double typical = mean_of(std::span(times).subspan(quarter, times.size() - 2 * quarter));
  const auto percentile = [&](std::size_t percent) { return times[times.size() * percent / 100]; };
  const std::int64_t batch = flags.integer("--batch", 1, 1);
  cli::write_line(fmt::format("\nBatch size: {}", batch));
  print("Rate: {:g} inferences/sec", 1000 * static_cast<double>(batch) / typical);
  print("Total time: {:g}ms (Min: {:g}ms, Max: {:g}ms, Mean: {:g}ms, Median: {:g}ms)", typical, times.front(),
        times.back(), mean_of(times), percentile(50));
  print("Percentiles (90%, 95%, 99%): ({:g}ms, {:g}ms, {:g}ms)", percentile(90), percentile(95),
        percentile(99));
  print("Total instructions time: {:g}ms", all_steps);
}

void run_program(const std::string& command, const Flags& flags) {
  const mgx::Program program = compiled_program(flags);
  write_program(program, flags);
  if (command == "compile") return;
  const mgx::Arguments arguments = placed(program, make_inputs(program, flags));
  if (command == "perf") return report_performance(program, arguments, flags);
  if (command == "time")
    return print("Total time: {:g}ms",
                 mean_of(run_times(program, arguments, flags.integer("--iterations", 100, 1))));
  for (const Tensor& result : program.compiled().run(arguments))
    write_log(LogLevel::info, "Output: " + to_text(mgx::shape_of(result)));
}

void show_operators(const Flags& flags) {
  const mgx::OperatorTable& table = mgx::operator_table();
  if (flags.has("--list") || flags.subject().empty())
    return cli::write_line(mgx::joined(table, "\n", [](const auto& entry) { return entry.first; }));
  mgx::require_known({flags.subject()});
  print("{}: {}", flags.subject(), table.at(flags.subject()).attributes);
}

int run_command(const Words& words) {
  const std::string command = words.empty() ? "--help" : words[0];
  if (mgx::is_among(command, "-h --help -v --version")) {
    cli::write_line(mgx::is_among(command, "-h --help") ? overview : version);
    return 0;
  }
  if (!mgx::is_among(command, "read params compile run roctx time perf verify op onnx tf"))
    fail<OptionError>("'{}' is no command, and the first word must be one: see migraphx-driver --help",
                      command);
  const Flags flags(command, {words.begin() + 1, words.end()});
  protect_files(flags, {});
  route_log(flags);
  if (flags.has("--help")) {
    cli::write_line(help_for(command));
  } else if (command == "verify") {
    return verify(flags) ? 0 : 1;
  } else if (command == "read") {
    write_program(read_program(flags, false), flags);
  } else if (command == "params") {
    for (const auto& [name, shape] : read_program(flags, false).parameters())
      print("{}: {}", name, to_text(shape));
  } else if (command == "op") {
    show_operators(flags);
  } else if (command == "onnx") {
    cli::write_line(mgx::joined(mgx::onnx_operators(), "\n"));
  } else if (command == "tf") {
    mgx::refuse_tensorflow();
  } else {
    run_program(command, flags);
  }
  return 0;
}

}  // namespace

int run(const Words& words) try {
  const int status = run_command(words);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    fail<FileError>("cannot write to standard output");
  return status;
} catch (const Error& error) {
  cli::write_error_line(std::string("migraphx-driver: ") + error.what());
  return 2;
}

}  // namespace ingot::driver
