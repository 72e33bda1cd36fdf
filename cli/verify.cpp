#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "bisect.h"
#include "commands.h"
#include "ingot/quantize.h"
#include "output.h"
#include "session.h"

namespace ingot::cli {
namespace {

double default_tolerance(Precision precision) {
  switch (precision) {
    case Precision::fp32: return 1e-4;
    case Precision::bf16: return 3e-2;
    case Precision::int8:
    case Precision::fp8: return 5e-2;
    case Precision::int4: return 0.2;
    default: return 3e-3;
  }
}

Tolerance tolerance_for(const Arguments& arguments, Precision precision) {
  const DriverFlags& driver = arguments.driver;
  Tolerance tolerance = {arguments.tolerance, driver.rms_tol};
  const double usual = precision == Precision::fp32 ? 1e-3 : 4e-2;
  if (driver.atol || driver.rtol)
    tolerance.elementwise = {driver.atol.value_or(usual), driver.rtol.value_or(usual)};
  if (!tolerance.relative && !tolerance.rms && !tolerance.elementwise)
    tolerance.relative = default_tolerance(precision);
  return tolerance;
}

Json show_comparisons(const NamedTensors& got, const NamedTensors& expected, const Tolerance& tolerance) {
  if (got.size() != expected.size())
    print("the outputs hold {} tensors, but those of ref hold {}", got.size(), expected.size());
  Json::List listed;
  for (std::size_t i = 0; i < std::min(got.size(), expected.size()); ++i) {
    const auto& [name, tensor] = got[i];
    const Comparison result = compare(tensor, expected[i].second, tolerance);
    print("output {}: {}, {}: {}", name, to_string(tensor), result.finding,
          result.agrees ? "ok" : "MISMATCH");
    Json::Fields fields = describe(name, tensor);
    fields.insert(fields.end(), {{"agrees", result.agrees},
                                 {"error", result.error ? Json(*result.error) : Json()},
                                 {"finding", result.finding}});
    listed.emplace_back(fields);
  }
  return listed;
}

std::vector<std::string> wrong_outputs(const Outputs& got, const Outputs& expected,
                                       const Tolerance& tolerance) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!agree({got[i]}, {expected[i]}, tolerance)) names.push_back(got[i].first);
  }
  return names;
}

Json blame_rounding(const std::vector<LayerReport>& layers) {
  const LayerReport& worst = *std::ranges::max_element(layers, {}, &LayerReport::error);
  print("the cause is the quantized model, in which '{}' ({}) adds the most on the samples, {:.2e}",
        worst.name, worst.op_type, worst.error);
  return Json::Fields{{"cause", "quantization"}, {"node", worst.name}, {"op_type", worst.op_type}};
}

Json show_culprit(const Culprit& culprit) {
  if (culprit.node.empty()) {
    print("the mismatch shows in no output that is computed alone");
  } else {
    print("the mismatch starts at node '{}' ({})", culprit.node, culprit.op_type);
  }
  if (culprit.rewrite.empty()) {
    print("it stays without the optimiser's rewrites, so it comes from a kernel or from rounding");
  } else {
    print("it appears with this rewrite: {}", culprit.rewrite);
  }
  return Json::Fields{{"cause", culprit.rewrite.empty() ? "kernel" : "rewrite"},
                      {"node", culprit.node},
                      {"op_type", culprit.op_type},
                      {"rewrite", culprit.rewrite}};
}

/// As a shell takes it.
std::string keep_float_flag(const std::string& pattern) {
  std::string quoted;
  for (const char letter : pattern)
    quoted += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return fmt::format("--keep-float '{}'", quoted);
}

/// Tries changes to the options, from the cheapest at run time, and names the first after which the results
/// agree.
std::string find_remedy(const Source& source, const Model& original, const std::string& node,
                        const std::function<bool(const Model&, const Options&)>& agrees) {
  const Progress progress("trying remedies");
  const Options& usual = source.options;
  const char* verb = source.compiled ? "compile the model again with" : "use";
  const auto works = [&](const Model& model, const auto& change) {
    Options options = usual;
    options.dump.clear();
    change(options);
    return agrees(model, options);
  };
  if (usual.precision != Precision::fp32 && !node.empty()) {
    std::vector<std::string> patterns = {literal_pattern(node)};
    if (const std::size_t end = node.rfind('/'); end != std::string::npos && end > 0)
      patterns.push_back(literal_pattern(node.substr(0, end + 1)) + "*");
    for (const std::string& pattern : patterns) {
      if (works(source.model, [&](Options& options) { options.keep_float.push_back(pattern); }))
        return fmt::format("{} {}", verb, keep_float_flag(pattern));
    }
  }
  if (works(source.model, [](Options& options) { options.kernels = {KernelFamily::portable}; }))
    return fmt::format("{} --kernels portable", verb);
  for (const Precision precision : {Precision::fp16, Precision::fp32}) {
    if (default_tolerance(precision) < default_tolerance(usual.precision) &&
        works(original, [&](Options& options) { options.precision = precision; }))
      return fmt::format("{} --precision {}", verb, to_string(precision));
  }
  return "no option avoids it. If the model magnifies rounding errors there, raise --tolerance; otherwise "
         "report it, "
         "with what --dump writes";
}

}  // namespace

Result verify_command(const Arguments& arguments) {
  Source source = read_source(arguments);
  // Every program that is compared must draw the same random numbers.
  source.options.seed = source.options.seed.value_or(0);
  const Model original = source.model;
  calibrate(source, arguments, Purpose::results);
  const Session session = compile_source(source, arguments);
  const Inputs request = make_request(session, arguments);
  const auto on_ref = [&](const Model& model) {
    const Progress progress("running on ref");
    return results_of(compile(model, reference_options(session.options)), session.options, request);
  };
  const Outputs got = results_of(session.program, session.options, request);
  const Outputs expected = on_ref(original);

  const Tolerance tolerance = tolerance_for(arguments, session.options.precision);
  const bool agrees = agree(got, expected, tolerance);
  Json::Fields fields = describe(session, arguments);
  fields.emplace_back("outputs", show_comparisons(flatten(got), flatten(expected), tolerance));
  fields.emplace_back("agrees", agrees);
  print("{} {} ref, at a tolerance of {}", session.program.target(), agrees ? "agrees with" : "differs from",
        to_string(tolerance));
  if (has_quantized_operators(original.graph))
    print("the model arrived quantized, so this says nothing of how far it is from its float original");
  if (agrees) return {fields, true};
  const auto ending_with = [&](const std::string& remedy) {
    print("remedy: {}", remedy);
    fields.emplace_back("remedy", remedy);
    return Result{fields, false};
  };
  if (arguments.skips_bisecting) return ending_with("leave out --no-bisect to look for one");
  const Outputs rounded = source.layers.empty() ? expected : on_ref(source.model);
  const std::vector<std::string> wrong = wrong_outputs(got, rounded, tolerance);
  const bool is_rounding = wrong.empty() || !agree(rounded, expected, tolerance);
  if (is_rounding) {
    fields.emplace_back("culprit", blame_rounding(source.layers));
    return ending_with(
        fmt::format("calibrate on samples that are more like the request, or use --max-error {}",
                    tolerance.relative.value_or(default_tolerance(session.options.precision))));
  }
  const Culprit culprit = bisect(source.model, source.options, request, tolerance, wrong);
  fields.emplace_back("culprit", show_culprit(culprit));
  return ending_with(
      find_remedy(source, original, culprit.node, [&](const Model& model, const Options& options) {
        return agree(results_of(compile(model, options), options, request), expected, tolerance);
      }));
}

}  // namespace ingot::cli
