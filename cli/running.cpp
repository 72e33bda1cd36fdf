#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "arrays.h"
#include "commands.h"
#include "npy.h"
#include "output.h"
#include "session.h"

namespace ingot::cli {
namespace {

Json show_result(const char* role, const std::string& name, const Tensor& tensor) {
  constexpr std::int64_t shown = 8;
  const Tensor first = tensor.reshaped({tensor.elements()}).strided({std::min(shown, tensor.elements())}, {});
  Json::Fields fields = describe(name, tensor);
  std::vector<std::string> words;
  if (is_float(tensor.dtype()) || tensor.dtype() == DType::u64) {
    for (const double value : first.to_doubles()) words.push_back(fmt::format("{:.6g}", value));
    fields.emplace_back("first", first.to_doubles());
  } else {
    for (const std::int64_t value : first.to_integers()) words.push_back(std::to_string(value));
    fields.emplace_back("first", first.to_integers());
  }
  std::string range;
  if (tensor.elements() > 0) {
    const std::vector<double> values = tensor.to_doubles();
    const auto [least, most] = std::ranges::minmax(values);
    const double mean =
        std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
    range = fmt::format("min {:.6g}, mean {:.6g}, max {:.6g}", least, mean, most);
    fields.insert(fields.end(), {{"min", least}, {"mean", mean}, {"max", most}});
  }
  print("{} {}: {} [{}{}", role, name, to_string(tensor), joined(words),
        tensor.elements() > shown ? ", ...] " + range : "]");
  return fields;
}

}  // namespace

Result compile_command(const Arguments& arguments) {
  Source source = read_source(arguments);
  calibrate(source, arguments, Purpose::results);
  if (!arguments.export_file.empty()) {
    write_onnx(source.model, arguments.export_file);
    print("exported as {}", arguments.export_file);
  }
  const Session session = compile_source(std::move(source), arguments);
  if (!arguments.program_file.empty()) {
    session.program.save(arguments.program_file);
    print("saved as {}", arguments.program_file);
  }
  return {describe(session, arguments)};
}

Result run_command(const Arguments& arguments) {
  Session session = open_session(arguments, Purpose::results);
  Inputs request = make_request(session, arguments);
  const State state = take_state(session.program, session.options, request);
  const Progress progress("running");
  const NamedTensors results = flatten(session.program.run(request, {.state = state}));
  const std::map<std::string, Tensor> left = state.values();
  const bool saves = !arguments.save_folder.empty();
  const auto file_for = [&](const std::string& name) {
    return std::filesystem::path(arguments.save_folder) / npy_name(name);
  };
  // A model may list one output twice.
  std::map<std::string, Tensor> distinct = left;
  distinct.insert(results.begin(), results.end());
  for (const auto& [name, tensor] : distinct) {
    if (saves) session.files.claim("--save", file_for(name));
  }
  const auto show = [&](const char* role, const NamedTensors& tensors) {
    Json::List listed;
    for (const auto& [name, tensor] : tensors) {
      listed.push_back(show_result(role, name, tensor));
      if (!saves) continue;
      write_npy(file_for(name), tensor);
      print("  saved as {}", file_for(name).string());
    }
    return listed;
  };
  Json::Fields fields = describe(session, arguments);
  fields.emplace_back("outputs", show("output", results));
  if (!left.empty()) fields.emplace_back("state", show("state", {left.begin(), left.end()}));
  return {fields};
}

}  // namespace ingot::cli
