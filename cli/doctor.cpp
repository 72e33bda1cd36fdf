#include "doctor.h"

#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <sstream>

#include "api/doctor.h"
#include "base/check.h"
#include "base/process.h"
#include "ingot/program.h"
#include "output.h"
#include "tensor/device.h"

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
    kept.push_back(device->allocate(DType::f32, trial_shape, Memory::device, 0));
    std::vector<double> values(kept.back().elements());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * (request + 2) % 7);
    copy(Tensor::from_doubles(DType::f32, trial_shape, values), kept.back());
    const Inputs inputs = {{"x", kept.back()},
                           {"turns", Tensor::from_integers(DType::i64, {}, std::array{turns})}};
    const auto result = [&](const Program& program) {
      return std::get<Tensor>(program.run(inputs).front().second).to_host().to_doubles();
    };
    if (result(replayed) != result(eager)) fail<DeviceError>("a replay's results differ from an eager run's");
  }
  if (replayed.stats().at("replays") == 0) fail<DeviceError>("nothing was replayed");
}

ProgramResult run_part(const Options& options, const char* part) {
  return run_program({"/proc/self/exe", "doctor", "--target", options.target, "--device",
                      to_string(options.device), "--part", part});
}

void print_indented(const std::string& lines, const char* indent) {
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) print("{}{}", indent, line);
}

/// Nothing if the target has no GPU to test, and otherwise whether it passed.
std::optional<bool> examine(const Options& options, Json::List& parts) {
  const auto run_and_record = [&](const char* part) {
    const ProgramResult result = run_part(options, part);
    parts.emplace_back(Json::Fields{{"target", options.target},
                                    {"part", part},
                                    {"passed", result.failure.empty()},
                                    {"failure", result.failure},
                                    {"output", result.output}});
    return result;
  };
  const ProgramResult device = run_and_record("device");
  print("\n{}{}", options.target,
        device.failure.empty() ? "" : text(": not usable, its examination {}", device.failure));
  print_indented(device.output, "  ");
  if (!device.failure.empty()) return std::nullopt;
  bool passed = true;
  for (const char* part : {"kernels", "replay", "replay of a loop"}) {
    const ProgramResult result = run_and_record(part);
    print("  {}: {}", part,
          result.failure.empty() ? "passed" : text("FAILED, its process {}", result.failure));
    print_indented(result.output, "    ");
    passed = passed && result.failure.empty();
  }
  return passed;
}

}  // namespace

Result doctor(const Options& options, const char* version) {
  utsname system = {};
  uname(&system);
  print("Ingot {} on {} {} {}", version, system.sysname, system.release, system.machine);
  std::optional<bool> passed;
  Json::List parts;
  for (const std::string& target :
       options.target == "auto" ? std::vector<std::string>{"cuda", "hip"} : std::vector{options.target}) {
    if (const std::optional<bool> its = examine({.target = target, .device = options.device}, parts))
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
    for (const std::string& line : describe_gpu(options)) print("{}", line);
  } else if (part == "kernels") {
    for (const gpu::Check& check : check_gpu(options)) {
      print("{}: {}", check.name, check.failure.empty() ? "passed" : "FAILED, " + check.failure);
      passed = passed && check.failure.empty();
    }
  } else {
    try_replay(options, part != "replay");
  }
  return passed;
}

}  // namespace ingot::cli
