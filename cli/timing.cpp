#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "commands.h"
#include "ingot/device.h"
#include "ingot/files.h"
#include "output.h"
#include "report.h"
#include "session.h"

namespace ingot::cli {
namespace {

struct TimedRequest {
  Inputs inputs;
  State state;
};

/// On the device, unless the copies are to be timed too.
TimedRequest timed_request(const Session& session, const Arguments& arguments) {
  Inputs request = make_request(session, arguments);
  const State state = take_state(session.program, session.options, request);
  const auto device = open_device(session.options.target, session.options.device);
  if (!device || arguments.driver.offload_copy) return {request, state};
  for (auto& [name, datum] : request) {
    if (auto* tensor = std::get_if<Tensor>(&datum)) {
      const Tensor moved = allocate_tensor(*device, tensor->dtype(), tensor->shape());
      copy(*tensor, moved);
      *tensor = moved;
    }
  }
  return {request, state};
}

/// Every run starts from the first values, or a cache would grow or fill up.
Latency measure(const Program& program, const TimedRequest& request, int runs) {
  using Clock = std::chrono::steady_clock;
  // A plan is built on the first run and recorded when its shape recurs.
  const int warmups = 2 + runs / 10;
  Progress progress("warming up");
  std::vector<double> times;
  const RunOptions options = {.state = request.state};
  for (int i = -warmups; i < runs; ++i) {
    if (i >= 0) progress.set(fmt::format("run {} of {}", i + 1, runs));
    const Clock::time_point start = Clock::now();
    program.run(request.inputs, options);
    if (i >= 0) times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    request.state.reset();
  }
  std::ranges::sort(times);
  return {times[times.size() / 2], times.front(), times.back(), runs};
}

Json show_latency(const Latency& latency) {
  print("latency: median {:.4f} ms, fastest {:.4f}, slowest {:.4f}, of {} runs", latency.median,
        latency.fastest, latency.slowest, latency.runs);
  return Json::Fields{{"median_ms", latency.median},
                      {"fastest_ms", latency.fastest},
                      {"slowest_ms", latency.slowest},
                      {"runs", latency.runs}};
}

Json show_steps(const std::vector<StepProfile>& steps) {
  const StepProfile total = sum_of(steps);
  const auto floor = [&](const StepProfile& step) {
    return total.floor_milliseconds > 0 ? fmt::format("{:.4f}", step.floor_milliseconds) : "-";
  };
  print("\n{:>10} {:>8} {:>6} {:>8} {:>8}  {:<32}  {}", "ms", "floor", "share", "TFLOP/s", "GB/s", "kernel",
        "nodes");
  Json::List listed;
  for (const StepProfile& step : steps) {
    print("{:10.4f} {:>8} {:5.1f}% {:8.3f} {:8.1f}  {:<32}  {}", step.milliseconds, floor(step),
          100 * ratio(step.milliseconds, total.milliseconds),
          ratio(static_cast<double>(step.flops), step.milliseconds) / 1e9,
          ratio(static_cast<double>(step.bytes), step.milliseconds) / 1e6, step.kernel, step.name);
    listed.emplace_back(Json::Fields{{"name", step.name},
                                     {"kernel", step.kernel},
                                     {"ms", step.milliseconds},
                                     {"floor_ms", step.floor_milliseconds},
                                     {"flops", step.flops},
                                     {"bytes", step.bytes},
                                     {"live_bytes", step.live_bytes},
                                     {"sources", step.sources}});
  }
  print("{:10.4f} {:>8} for {} steps, each timed alone\n", total.milliseconds, floor(total), steps.size());
  return listed;
}

}  // namespace

Result time_command(const Arguments& arguments) {
  const Session session = open_session(arguments, Purpose::timing);
  const Latency latency = measure(session.program, timed_request(session, arguments), arguments.runs);
  Json::Fields fields = describe(session, arguments);
  fields.emplace_back("latency", show_latency(latency));
  return {fields};
}

Result perf_command(const Arguments& arguments) {
  const Session session = open_session(arguments, Purpose::timing);
  const TimedRequest request = timed_request(session, arguments);
  const Latency latency = measure(session.program, request, arguments.runs);
  const Progress progress("timing each step");
  const std::vector<StepProfile> steps = session.program.profile(request.inputs, request.state);
  Json::Fields fields = describe(session, arguments);
  fields.emplace_back("steps", show_steps(steps));
  fields.emplace_back("latency", show_latency(latency));
  fields.emplace_back("scratch_bytes", session.program.stats().at("scratch_bytes"));
  if (!arguments.report_file.empty()) {
    write_file(arguments.report_file, report_page(arguments.model, session, request.inputs, latency, steps));
    print("the report is in {}", arguments.report_file);
  }
  return {fields};
}

}  // namespace ingot::cli
