#include "doctor.h"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <sstream>
#include <vector>

#include "../output.h"
#include "ingot/device.h"
#include "ingot/doctor.h"
#include "ingot/error.h"
#include "ingot/program.h"
#include "speed.h"

namespace ingot::cli {
namespace {

/// A part that takes longer is taken to hang.
constexpr unsigned most_seconds = 600;
const Extents trial_shape = {4, 24};

ValueInfo declared(const char* name, DType type, const Extents& shape) {
  ValueInfo info = {name, type, std::vector<DeclaredDim>()};
  for (const std::int64_t size : shape) info.shape->push_back({size});
  return info;
}

/// y from x by a few kernels: once, or as the body of a loop of `turns` turns.
Model trial_model(bool in_loop) {
  const auto step_from = [](const char* x, const char* y) {
    return std::vector<ModelNode>{{"down", "", "Softmax", {x}, {"weights"}, {{"axis", std::int64_t{0}}}},
                                  {"add", "", "Add", {x, "weights"}, {"sum"}},
                                  {"across", "", "Softmax", {"sum"}, {y}}};
  };
  const auto matrix = [](const char* name) { return declared(name, DType::f32, trial_shape); };
  Model model = {
      {"trial", {matrix("x"), declared("turns", DType::i64, {})}, {matrix("y")}, step_from("x", "y")},
      {{"", 17}},
      "the trial of replay"};
  if (!in_loop) return model;
  const ValueInfo go_on = declared("go_on", DType::boolean, {});
  const auto body = std::make_shared<const ModelGraph>(
      ModelGraph{"body",
                 {declared("turn", DType::i64, {}), go_on, matrix("before")},
                 {go_on, matrix("after")},
                 step_from("before", "after")});
  model.graph.nodes = {{"loop", "", "Loop", {"turns", "", "x"}, {"y"}, {{"body", body}}}};
  return model;
}

/// Compares replay with eager runs, on inputs at a new address each time.
void try_replay(Options options, bool in_loop) {
  constexpr int requests = 4;
  constexpr std::int64_t turns = 20;
  options.tune = Tune::none;
  options.replay = Replay::off;
  const Program eager = compile(trial_model(in_loop), options);
  options.replay = in_loop ? Replay::all : Replay::straight;
  const Program replayed = compile(trial_model(in_loop), options);
  const std::shared_ptr<Device> device = open_device(options.target, options.device);
  std::vector<Tensor> kept;
  for (int request = 0; request < requests; ++request) {
    kept.push_back(allocate_tensor(*device, DType::f32, trial_shape));
    std::vector<double> values(kept.back().elements());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * (request + 2) % 7);
    copy(Tensor::from_doubles(DType::f32, trial_shape, values), kept.back());
    const Inputs inputs = {{"x", kept.back()},
                           {"turns", Tensor::from_integers(DType::i64, {}, std::array{turns})}};
    const auto result = [&](const Program& program) {
      return std::get<Tensor>(program.run(inputs).front().second).to_host().to_doubles();
    };
    if (result(replayed) != result(eager)) throw DeviceError("a replay's results differ from an eager run's");
  }
  if (replayed.stats().at("replays") == 0) throw DeviceError("nothing was replayed");
}

struct PartResult {
  /// Empty after a success, and otherwise how its process ended.
  std::string failure;
  std::string output;
};

PartResult run_part(const Options& options, const char* part) {
  const std::string device = std::to_string(options.device);
  const std::string tune = to_string(options.tune);
  // A file, where a pipe would stay open for as long as anything that the child starts.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(std::tmpfile(), std::fclose);
  const pid_t child = log ? fork() : -1;
  if (child == 0) {
    dup2(fileno(log.get()), STDOUT_FILENO);
    dup2(STDOUT_FILENO, STDERR_FILENO);
    execl("/proc/self/exe", "ingot", "doctor", "--target", options.target.c_str(), "--device", device.c_str(),
          "--tune", tune.c_str(), "--part", part, nullptr);
    std::perror("/proc/self/exe");
    _exit(EXIT_FAILURE);
  }
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
    return {fmt::format("could not be run ({})", std::strerror(errno))};
  PartResult result;
  std::rewind(log.get());
  for (int letter = 0; (letter = std::fgetc(log.get())) != EOF;) result.output += static_cast<char>(letter);
  if (WIFSIGNALED(status)) {
    result.failure = fmt::format("was killed ({})", strsignal(WTERMSIG(status)));
  } else if (status != 0) {
    result.failure = fmt::format("ended with status {}", WEXITSTATUS(status));
  }
  return result;
}

void print_indented(const std::string& lines, const char* indent) {
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) print("{}{}", indent, line);
}

/// Nothing if the target has no GPU to test, and otherwise whether it passed.
std::optional<bool> examine(const Options& options, bool speed, Json::List& parts) {
  const auto run_and_record = [&](const char* part) {
    const PartResult result = run_part(options, part);
    parts.emplace_back(Json::Fields{{"target", options.target},
                                    {"part", part},
                                    {"passed", result.failure.empty()},
                                    {"failure", result.failure},
                                    {"output", result.output}});
    return result;
  };
  const PartResult device = run_and_record("device");
  print("\n{}{}", options.target,
        device.failure.empty() ? "" : fmt::format(": not usable, its examination {}", device.failure));
  print_indented(device.output, "  ");
  if (!device.failure.empty()) return std::nullopt;
  bool passed = true;
  // Replay comes last, since it may leave the driver in a bad state.
  std::vector<const char*> wanted = {"kernels", "replay", "replay of a loop"};
  if (speed) wanted.insert(wanted.begin() + 1, "speed");
  for (const char* part : wanted) {
    const PartResult result = run_and_record(part);
    print("  {}: {}", part,
          result.failure.empty() ? "passed" : fmt::format("FAILED, its process {}", result.failure));
    print_indented(result.output, "    ");
    passed = passed && result.failure.empty();
  }
  return passed;
}

}  // namespace

Result doctor(const Options& options, bool speed, const char* version) {
  utsname system = {};
  uname(&system);
  print("Ingot {} on {} {} {}", version, system.sysname, system.release, system.machine);
  std::optional<bool> passed;
  Json::List parts;
  for (const std::string& target :
       options.target == "auto" ? std::vector<std::string>{"cuda", "hip"} : std::vector{options.target}) {
    if (const std::optional<bool> its =
            examine({.target = target, .device = options.device, .tune = options.tune}, speed, parts))
      passed = passed.value_or(true) && *its;
  }
  return {{{"version", version}, {"passed", passed.value_or(false)}, {"parts", parts}},
          passed.value_or(false)};
}

bool doctor_part(const Options& options, const std::string& part) {
  const rlimit no_core_dump = {};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  alarm(most_seconds);
  bool passed = true;
  if (part == "device") {
    for (const std::string& line : describe_gpu(options.target, options.device)) print("{}", line);
  } else if (part == "kernels") {
    for (const GpuCheck& check : check_gpu(options.target, options.device)) {
      print("{}: {}", check.name, check.failure.empty() ? "passed" : "FAILED, " + check.failure);
      passed = passed && check.failure.empty();
    }
  } else if (part == "speed") {
    print_speeds(options);
  } else {
    try_replay(options, part != "replay");
  }
  return passed;
}

}  // namespace ingot::cli
