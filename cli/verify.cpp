#include <algorithm>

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
  print("give samples that are more like the request, or use --max-error or --keep-float");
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
  if (agrees || arguments.skips_bisecting) return {fields, agrees};

  const Outputs rounded = source.layers.empty() ? expected : on_ref(source.model);
  const std::vector<std::string> wrong = wrong_outputs(got, rounded, tolerance);
  const bool is_rounding = wrong.empty() || !agree(rounded, expected, tolerance);
  fields.emplace_back(
      "culprit", is_rounding ? blame_rounding(source.layers)
                             : show_culprit(bisect(source.model, source.options, request, tolerance, wrong)));
  return {fields, false};
}

}  // namespace ingot::cli
