#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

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

/// Steps that do the same work under names that differ only in their numbers, as repeated layers do.
struct Row {
  StepProfile sum;
  /// In pieces, with a star for each number that differs.
  std::vector<std::string> name;
  int count = 0;
};

/// Cuts a name before and after each number.
std::vector<std::string> pieces_of(const std::string& name) {
  std::vector<std::string> pieces = {""};
  for (const char letter : name) {
    if ((letter >= '0' && letter <= '9') != (pieces.size() % 2 == 0)) pieces.emplace_back();
    pieces.back() += letter;
  }
  return pieces;
}

std::vector<Row> joined_rows(const std::vector<StepProfile>& steps) {
  std::vector<Row> rows;
  std::map<std::tuple<std::vector<std::string>, std::string, std::int64_t, std::int64_t>, std::size_t> places;
  for (const StepProfile& step : steps) {
    const std::vector<std::string> pieces = pieces_of(step.name);
    std::vector<std::string> words = pieces;
    for (std::size_t i = 1; i < words.size(); i += 2) words[i].clear();
    const auto [place, is_new] =
        places.try_emplace({words, step.kernel, step.flops, step.bytes}, rows.size());
    if (is_new) rows.push_back({.sum = {.kernel = step.kernel}, .name = pieces});
    Row& row = rows[place->second];
    for (std::size_t i = 1; i < pieces.size(); i += 2) {
      if (row.name[i] != pieces[i]) row.name[i] = "*";
    }
    row.sum.milliseconds += step.milliseconds;
    row.sum.floor_milliseconds += step.floor_milliseconds;
    row.sum.flops += step.flops;
    row.sum.bytes += step.bytes;
    ++row.count;
  }
  return rows;
}

Json show_steps(const std::vector<StepProfile>& steps) {
  const StepProfile total = sum_of(steps);
  const auto floor = [&](const StepProfile& step) {
    return total.floor_milliseconds > 0 ? fmt::format("{:.4f}", step.floor_milliseconds) : "-";
  };
  std::size_t width = std::string_view("kernel").size();
  for (const StepProfile& step : steps) width = std::max(width, step.kernel.size());
  print("\n{:>10} {:>10} {:>6} {:>8} {:>8} {:>5}  {:<{}}  {}", "ms", "floor", "share", "TFLOP/s", "GB/s",
        "steps", "kernel", width, "nodes");
  for (const auto& [step, name, count] : joined_rows(steps)) {
    print("{:10.4f} {:>10} {:5.1f}% {:8.3f} {:8.1f} {:5}  {:<{}}  {}", step.milliseconds, floor(step),
          100 * ratio(step.milliseconds, total.milliseconds),
          ratio(static_cast<double>(step.flops), step.milliseconds) / 1e9,
          ratio(static_cast<double>(step.bytes), step.milliseconds) / 1e6, count, step.kernel, width,
          joined(name, ""));
  }
  print("{:10.4f} {:>10} for {} steps, each timed alone\n", total.milliseconds, floor(total), steps.size());
  Json::List listed;
  for (const StepProfile& step : steps) {
    listed.emplace_back(Json::Fields{{"name", step.name},
                                     {"kernel", step.kernel},
                                     {"ms", step.milliseconds},
                                     {"floor_ms", step.floor_milliseconds},
                                     {"flops", step.flops},
                                     {"bytes", step.bytes},
                                     {"live_bytes", step.live_bytes},
                                     {"sources", step.sources}});
  }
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
