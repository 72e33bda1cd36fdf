#pragma once

#include <optional>
#include <vector>

#include "arguments.h"
#include "ingot/quantize.h"
#include "ingot/saved_program.h"
#include "json.h"
#include "protection.h"

namespace ingot::cli {

/// An ONNX file with the flags' options, or a saved program's model with its own.
struct Source {
  Model model;
  Options options;
  UsedFiles files;
  /// The rest of a saved program, and null for an ONNX file.
  std::shared_ptr<const SavedProgram::Compiled> compiled;
  /// Empty unless `calibrate` has changed the model.
  std::vector<LayerReport> layers;
};

/// What a program is made for. One that is only timed may be calibrated on anything.
enum class Purpose : std::uint8_t { timing, results };

Source read_source(const Arguments& arguments);
/// Quantizes the model, if the flags ask for that.
void calibrate(Source& source, const Arguments& arguments, Purpose purpose);

struct Session {
  Program program;
  Options options;
  UsedFiles files;
  std::vector<LayerReport> layers;
  std::string device;
  double compile_seconds = 0;
  /// What the flags can give: the program's inputs and, as optional ones, its state.
  std::vector<ValueInfo> inputs;
};

Session compile_source(Source source, const Arguments& arguments);
/// Reads, calibrates and compiles.
Session open_session(const Arguments& arguments, Purpose purpose);
/// From the flags' files, and otherwise generated. It may hold first values for the state.
Inputs make_request(const Session& session, const Arguments& arguments);
/// A new State, from the first values that it takes out of the request. `options` are the program's.
State take_state(const Program& program, const Options& options, Inputs& request);

/// The fields that every command which compiles has.
Json::Fields describe(const Session& session, const Arguments& arguments);
Json::Fields describe(const std::string& name, const Tensor& tensor);

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
/// The items of a sequence are named as in "boxes[2]". An empty optional has none.
NamedTensors flatten(const Outputs& outputs);

}  // namespace ingot::cli
