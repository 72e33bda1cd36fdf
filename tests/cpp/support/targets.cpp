#include "support/targets.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "api/targets.h"
#include "base/check.h"
#include "ref/evaluate.h"
#include "support/tensors.h"
#include "targets/cuda/cuda_target.h"
#include "targets/gpu/settings.h"
#include "targets/hip/hip_target.h"
#include "targets/sim/sim_target.h"

namespace ingot::testing {
namespace {

/// Where two tensors differ most plainly.
std::string list_differences(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> got = actual.to_doubles();
  const std::vector<double> wanted = expected.to_doubles();
  double largest = 0;
  for (const double value : wanted)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const double noise = is_float(actual.dtype()) ? largest * 0.02 : 0;
  std::int64_t count = 0;
  std::string lines;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || std::abs(got[i] - wanted[i]) <= noise ||
        (std::isnan(got[i]) && std::isnan(wanted[i])))
      continue;
    Extents position = actual.shape();
    auto rest = static_cast<std::int64_t>(i);
    for (int axis = actual.rank() - 1; axis >= 0; rest /= actual.shape()[axis--])
      position[axis] = rest % actual.shape()[axis];
    if (++count <= 6) lines += text("\n    at {}: {} for {}", position, got[i], wanted[i]);
  }
  return text("{} of {} elements are far off{}", count, got.size(), lines);
}

/// Empty if all agree.
std::string compare(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                    double tolerance) {
  std::string report;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (to_string(actual[i]) != to_string(expected.at(i)))
      return text("\n  output {} is {}, not {}", i, actual[i], expected[i]);
    const double error = relative_error(actual[i], expected[i]);
    const bool agrees = is_float(actual[i].dtype()) ? error <= tolerance
                                                    : actual[i].to_integers() == expected[i].to_integers();
    if (agrees) continue;
    report += text("\n  output {}, {}, has error {:.3g} (allowed {}); {}", i, actual[i], error, tolerance,
                   list_differences(actual[i], expected[i]));
  }
  return report;
}

/// Gives each step its candidate number `round`, of those that the filter accepts.
struct Rounds {
  int choose(const Step& step, std::span<const gpu::Candidate> candidates) {
    std::vector<int> accepted;
    for (int i = 0; i < std::ssize(candidates); ++i) {
      if (!settings.filter || settings.filter(candidates[i])) accepted.push_back(i);
    }
    // Steps are asked first. A region stays apart until each of their candidates has had its round.
    int first_round = 0;
    int chosen = 0;
    if (settings.every_candidate && !step.parts.empty()) {
      const auto apart =
          std::ranges::find(candidates, gpu::steps_apart, &gpu::Candidate::name) - candidates.begin();
      std::erase(accepted, apart);
      first_round = rounds_for_steps;
      if (round < first_round && apart < std::ssize(candidates)) chosen = static_cast<int>(apart);
    } else if (settings.every_candidate) {
      rounds_for_steps = std::max(rounds_for_steps, static_cast<int>(accepted.size()));
    }
    if (settings.every_candidate) count = std::max(count, first_round + static_cast<int>(accepted.size()));
    if (const int place = round - first_round; place >= 0 && place < std::ssize(accepted)) {
      chosen = accepted[place];
      tried.push_back(candidates[chosen].name);
    }
    choices += text("\n  {} as {}", describe(step), candidates[chosen].name);
    return chosen;
  }

  const CheckSettings& settings;
  int round = 0;
  int count = 1;
  int rounds_for_steps = 0;
  /// Of this round.
  std::vector<std::string> tried;
  std::string choices;
};

}  // namespace

std::vector<std::string> available_gpu_targets() {
  if (const char* list = std::getenv("INGOT_TEST_TARGETS")) {
    std::vector<std::string> names;
    std::istringstream stream(list);
    for (std::string name; std::getline(stream, name, ',');) names.push_back(name);
    return names;
  }
  if (const std::string best = resolved_target("auto"); best != "cpu") return {best};
  return {"sim", "sim:64"};
}

Options options_for(const std::string& target) {
  Options options;
  options.target = target;
  options.tune = Tune::none;
  return options;
}

std::unique_ptr<Target> open_gpu_target(const Options& options, Counters& counters) {
  if (options.target.starts_with("hip")) return make_hip_target(options, counters);
  return options.target.starts_with("sim") ? make_sim_target(options, counters)
                                           : make_cuda_target(options, counters);
}

std::vector<Tensor> run_on_gpu(Target& target, Executable& executable, const Graph& graph,
                               const std::vector<Tensor>& inputs, Bindings bindings) {
  if (bindings.empty()) bindings = graph.symbols()->samples();
  Device& device = *target.device();
  const auto upload = [&](const Tensor& tensor) {
    Tensor there = device.allocate(tensor.dtype(), tensor.shape(), Memory::device, 0);
    device.copy(tensor, there, 0);
    return there;
  };
  std::vector<Tensor> device_inputs;
  for (const Tensor& input : inputs) device_inputs.push_back(upload(input));
  std::vector<Tensor> outputs;
  for (const Value& output : graph.outputs()) {
    const Tensor poisoned = Tensor::empty(output.dtype(), evaluate(output.shape(), bindings));
    std::memset(poisoned.data(), 0xff, poisoned.bytes());
    outputs.push_back(upload(poisoned));
  }
  executable.run({device_inputs, outputs, bindings});
  for (Tensor& output : outputs) output = output.to_host();
  return outputs;
}

::testing::AssertionResult check_against_ref(const std::shared_ptr<const Graph>& graph,
                                             const Options& options, const std::vector<Tensor>& inputs,
                                             Bindings bindings, double tolerance,
                                             const CheckSettings& settings) {
  if (bindings.empty()) bindings = graph->symbols()->samples();
  return check_against(ref::evaluate(*graph, inputs, bindings), graph, options, inputs, bindings, tolerance,
                       settings);
}

::testing::AssertionResult check_against(const std::vector<Tensor>& expected,
                                         const std::shared_ptr<const Graph>& graph, const Options& options,
                                         const std::vector<Tensor>& inputs, Bindings bindings,
                                         double tolerance, const CheckSettings& settings) {
  Rounds rounds = {settings};
  const gpu::SettingsOverride override([&](gpu::Settings& changed) {
    changed.isolate_buffers = settings.isolate_buffers;
    if (options.tune != Tune::none && changed.time_candidates && !settings.every_candidate &&
        !settings.filter)
      return;
    changed.choose = [&](const Step& step, std::span<const gpu::Candidate> candidates) {
      return rounds.choose(step, candidates);
    };
  });
  Counters counters;
  const std::unique_ptr<Target> target = open_gpu_target(options, counters);
  std::string failures;
  for (; rounds.round < rounds.count; ++rounds.round) {
    rounds.tried.clear();
    rounds.choices.clear();
    std::string report;
    try {
      const std::unique_ptr<Executable> executable = target->compile(graph);
      for (const Guard& guard : graph->symbols()->guards()) {
        if (!bindings.empty() && !guard.holds(bindings))
          fail<InputError>("the bindings fail the guard {}", guard);
      }
      report = compare(run_on_gpu(*target, *executable, *graph, inputs, bindings), expected, tolerance);
    } catch (const Error& error) {
      report = text("\n  {}", error.what());
    }
    if (!report.empty()) failures += text("\non {}:{}{}", options.target, rounds.choices, report);
    if (settings.tried != nullptr)
      settings.tried->insert(settings.tried->end(), rounds.tried.begin(), rounds.tried.end());
  }
  return failures.empty() ? ::testing::AssertionSuccess() : ::testing::AssertionFailure() << failures;
}

}  // namespace ingot::testing
