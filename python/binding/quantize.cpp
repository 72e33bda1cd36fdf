#include "ingot/quantize.h"

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "ingot/files.h"

namespace ingot::python {
namespace {

std::optional<Inputs> next_sample(nb::handle iterator) {
  const Locked locked;
  release_dropped_owners();
  const nb::object sample = nb::steal(PyIter_Next(iterator.ptr()));
  if (sample.is_valid()) return read_inputs(sample);
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return std::nullopt;
}

nb::tuple quantize_model(const Model& model, const nb::dict& keywords) {
  const Options options = read_options(keywords);
  Quantized result;
  {
    const Unlocked unlocked;
    result = quantize(model, options);
  }
  const nb::object record = nb::module_::import_("ingot._records").attr("LayerReport");
  nb::list report;
  for (const LayerReport& layer : result.report) {
    report.append(record(to_str(layer.name), to_str(layer.op_type), layer.precision, to_str(layer.reason),
                         layer.error, layer.input_scales, layer.input_zero_points, layer.weight_scales));
  }
  nb::list patterns;
  for (const std::string& pattern : result.keep_float) patterns.append(to_str(pattern));
  return nb::make_tuple(std::move(result.model), report, patterns, result.error);
}

/// The model's bytes, and those of its external data or None.
nb::tuple encode_model(const Model& model, const std::string& data_name) {
  EncodedOnnx encoded;
  {
    const Unlocked unlocked;
    encoded = encode_onnx(model, data_name);
  }
  const auto as_bytes = [](const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); };
  return nb::make_tuple(as_bytes(encoded.model),
                        encoded.data ? nb::object(as_bytes(*encoded.data)) : nb::none());
}

}  // namespace

std::shared_ptr<const Quantization> read_quantization(const nb::dict& keywords) {
  const auto given = [&](const char* name) { return nb::handle(PyDict_GetItemString(keywords.ptr(), name)); };
  const auto is_set = [&](const char* name) { return given(name).is_valid() && !given(name).is_none(); };
  auto settings = std::make_shared<Quantization>();
  if (is_set("calibration"))
    settings->next_sample = [iterator = given("calibration")] { return next_sample(iterator); };
  if (is_set("max_error") && !nb::try_cast(given("max_error"), settings->max_error))
    throw OptionError(
        fmt::format("max_error is {}, but must be a number", nb::repr(given("max_error")).c_str()));
  if (is_set("metric")) {
    settings->metric = [metric = given("metric")](const Outputs& reference, const Outputs& actual) {
      const Locked locked;
      return nb::cast<double>(metric(to_dict(reference), to_dict(actual)));
    };
  }
  settings->attention = is_set("attention") && nb::bool_(given("attention"));
  settings->plain = is_set("plain") && nb::bool_(given("plain"));
  if (is_set("group_size") && !nb::try_cast(given("group_size"), settings->group_size))
    throw OptionError(
        fmt::format("group_size is {}, but must be an integer", nb::repr(given("group_size")).c_str()));
  if (is_set("progress")) {
    settings->progress = [progress = given("progress")](std::string_view stage, std::int64_t done) {
      const Locked locked;
      progress(to_str(stage), done);
    };
  }
  return settings;
}

void bind_quantize(nb::module_& module) {
  module.def("quantize", quantize_model);
  module.def("encode_onnx", encode_model);
  module.def("write_onnx", write_onnx, nb::call_guard<Unlocked>());
}

}  // namespace ingot::python
