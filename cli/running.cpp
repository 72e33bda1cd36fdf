#include "commands.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/check.h"
#include "base/shared_library.h"
#include "ingot/program.h"
#include "inputs.h"
#include "npy.h"
#include "output.h"
#include "tensor/device.h"

namespace ingot::cli {
namespace {

using Clock = std::chrono::steady_clock;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

struct Session {
  Options options;
  Program program;
  Inputs inputs;
};

Session open_session(const Arguments& arguments) {
  const Clock::time_point start = Clock::now();
  Model model = read_onnx(arguments.model);
  const Options options = options_for(arguments, model);
  const std::string device = describe_target(options.target, options.device);
  const Program program = compile(std::move(model), options);
  print("compiled {} for {} ({}) in {}: {:.2f} s", arguments.model, program.target(), device,
        options.precision, milliseconds_since(start) / 1e3);
  return {options, program, make_inputs(program.inputs(), arguments, options)};
}

/// The items of a sequence are named as in "boxes[2]". An empty optional has none.
NamedTensors flatten(const Outputs& outputs) {
  NamedTensors tensors;
  for (const auto& [name, datum] : outputs) {
    if (const auto* tensor = std::get_if<Tensor>(&datum)) tensors.emplace_back(name, *tensor);
    if (const auto* items = std::get_if<std::vector<Tensor>>(&datum)) {
      for (std::size_t i = 0; i < items->size(); ++i)
        tensors.emplace_back(text("{}[{}]", name, i), (*items)[i]);
    }
  }
  return tensors;
}

std::string summary(const Tensor& tensor) {
  constexpr std::int64_t shown = 8;
  const Tensor first = tensor.reshaped({tensor.elements()}).strided({std::min(shown, tensor.elements())}, {});
  std::vector<std::string> words;
  if (is_float(tensor.dtype()) || tensor.dtype() == DType::u64) {
    for (const double value : first.to_doubles()) words.push_back(text("{:.6g}", value));
  } else {
    for (const std::int64_t value : first.to_integers()) words.push_back(to_string(value));
  }
  if (tensor.elements() <= shown) return text("[{}]", join(words));

  const std::vector<double> values = tensor.to_doubles();
  const auto [least, most] = std::ranges::minmax(values);
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  return text("[{}, ...] min {:.6g}, mean {:.6g}, max {:.6g}", join(words), least, mean, most);
}

/// Escapes as a URL does, so that every output has a file of its own inside the folder.
std::string file_name(const std::string& output) {
  std::string name;
  for (const char letter : output) {
    const bool is_plain = letter != '/' && letter != '%' && (letter < 0 || letter >= ' ');
    name += is_plain ? std::string(1, letter) : text("%{:02X}", int{letter});
  }
  return name + ".npy";
}

void move_to_device(Inputs& inputs, Device& device) {
  for (auto& [name, datum] : inputs) {
    if (auto* tensor = std::get_if<Tensor>(&datum)) {
      const Tensor moved = device.allocate(tensor->dtype(), tensor->shape(), Memory::device, 0);
      copy(*tensor, moved);
      *tensor = moved;
    }
  }
}

void print_steps(const std::vector<StepProfile>& steps) {
  double total = 0;
  double total_floor = 0;
  for (const StepProfile& step : steps) {
    total += step.milliseconds;
    total_floor += step.floor_milliseconds;
  }
  const auto floor = [&](double milliseconds) {
    return total_floor > 0 ? text("{:.4f}", milliseconds) : "-";
  };
  const auto ratio = [](double amount, double time) { return time > 0 ? amount / time : 0; };
  print("\n{:>10} {:>8} {:>6} {:>8} {:>8}  {:<32}  {}", "ms", "floor", "share", "TFLOP/s", "GB/s", "kernel",
        "nodes");
  for (const StepProfile& step : steps) {
    print("{:10.4f} {:>8} {:5.1f}% {:8.3f} {:8.1f}  {:<32}  {}", step.milliseconds,
          floor(step.floor_milliseconds), 100 * ratio(step.milliseconds, total),
          ratio(static_cast<double>(step.flops), step.milliseconds) / 1e9,
          ratio(static_cast<double>(step.bytes), step.milliseconds) / 1e6, step.kernel, step.name);
  }
  print("{:10.4f} {:>8} for {} steps, each timed alone\n", total, floor(total_floor), steps.size());
}

double default_tolerance(Precision precision) {
  return precision == Precision::fp32 ? 1e-4 : precision == Precision::bf16 ? 3e-2 : 3e-3;
}

/// |got - expected| / |expected| in the Euclidean norm; infinite if a NaN or an infinity is unmatched.
double relative_error(const Tensor& got, const Tensor& expected) {
  const std::vector<double> a = got.to_doubles();
  const std::vector<double> b = expected.to_doubles();
  long double difference = 0;  // The squares of large doubles need the range.
  long double size = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i]) && std::isfinite(b[i])) {
      difference += std::pow(static_cast<long double>(a[i]) - b[i], 2);
      size += std::pow(static_cast<long double>(b[i]), 2);
    } else if (a[i] != b[i] && !(std::isnan(a[i]) && std::isnan(b[i]))) {
      return std::numeric_limits<double>::infinity();
    }
  }
  return difference == 0 ? 0 : static_cast<double>(std::sqrt(difference / size));
}

bool check_output(const std::string& name, const Tensor& got, const Tensor& expected, double tolerance) {
  bool agrees = false;
  std::string finding;
  if (got.dtype() != expected.dtype() || got.shape() != expected.shape()) {
    finding = text("ref gives {}", expected);
  } else if (is_float(got.dtype())) {
    const double error = relative_error(got, expected);
    agrees = error <= tolerance;
    finding = text("error {:.2e}", error);
  } else {
    const std::vector<std::int64_t> a = got.to_integers();
    const std::vector<std::int64_t> b = expected.to_integers();
    const std::int64_t unequal = std::inner_product(a.begin(), a.end(), b.begin(), std::int64_t{0},
                                                    std::plus<>(), std::not_equal_to<>());
    agrees = unequal == 0;
    finding = text("{} elements differ", unequal);
  }
  print("output {}: {}, {}: {}", name, got, finding, agrees ? "ok" : "MISMATCH");
  return agrees;
}

}  // namespace

void run(const Arguments& arguments) {
  const Session session = open_session(arguments);
  for (const auto& [name, tensor] : flatten(session.program.run(session.inputs))) {
    print("output {}: {} {}", name, tensor, summary(tensor));
    if (arguments.save_folder.empty()) continue;
    const auto file = std::filesystem::path(arguments.save_folder) / file_name(name);
    write_npy(file, tensor);
    print("  saved as {}", file);
  }
}

void perf(const Arguments& arguments) {
  Session session = open_session(arguments);
  if (const auto device = open_device(session.program.target(), session.options.device))
    move_to_device(session.inputs, *device);

  // A plan is built on the first run and recorded when its shape recurs.
  const int warmups = 2 + arguments.runs / 10;
  std::vector<double> times;
  for (int i = -warmups; i < arguments.runs; ++i) {
    const Clock::time_point start = Clock::now();
    session.program.run(session.inputs);
    if (i >= 0) times.push_back(milliseconds_since(start));
  }
  std::ranges::sort(times);
  print_steps(session.program.profile(session.inputs));
  print("latency: median {:.4f} ms, fastest {:.4f}, slowest {:.4f}, of {} runs", times[times.size() / 2],
        times.front(), times.back(), times.size());
}

bool verify(const Arguments& arguments) {
  const Session session = open_session(arguments);
  const NamedTensors got = flatten(session.program.run(session.inputs));
  const Options reference{.target = "ref",
                          .threads = session.options.threads,
                          .io_types = session.options.io_types,
                          .outputs = session.options.outputs};
  const NamedTensors expected = flatten(compile(arguments.model, reference).run(session.inputs));

  const double tolerance = arguments.tolerance.value_or(default_tolerance(session.options.precision));
  bool agrees = got.size() == expected.size();
  if (!agrees) print("the outputs hold {} tensors, but those of ref hold {}", got.size(), expected.size());
  for (std::size_t i = 0; i < std::min(got.size(), expected.size()); ++i)
    agrees &= check_output(got[i].first, got[i].second, expected[i].second, tolerance);
  print("{} {} ref, at a tolerance of {:g}", session.program.target(),
        agrees ? "agrees with" : "differs from", tolerance);
  return agrees;
}

void add_installed_library_folders() {
  namespace fs = std::filesystem;
  std::error_code absent;
  const fs::path libraries = fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib";
  for (const auto& python : fs::directory_iterator(libraries, absent)) {
    if (!python.path().filename().string().starts_with("python3")) continue;
    for (const auto& package : fs::directory_iterator(python.path() / "site-packages/nvidia", absent))
      add_library_folder(package.path() / "lib");
  }
  add_library_folder(libraries);
}

}  // namespace ingot::cli
