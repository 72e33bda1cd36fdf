#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/argument.h"
#include "data/signature.h"
#include "data/target.h"
#include "ingot/program.h"

namespace ingot::mgx {

/// What MIGraphX's API needs to know of a program, beyond what Ingot does.
struct Description {
  Parameters parameters;
  /// The name of the target that it is compiled for. Empty before that.
  std::string target;
  /// By output, the parameter that may give its buffer. Nothing with `offload_copy`.
  std::optional<std::map<std::string, std::string>> buffer_names;
};

/// A compiled program under MIGraphX's calling conventions. Many threads may use it at once.
class Executable {
 public:
  Executable(ingot::Program compiled, Model source, Options settings, Target place, Description about);

  const ingot::Program program;
  /// What it was compiled from, and how.
  const Model model;
  const Options options;
  const Target target;
  const Description description;

  /// The parameters that give outputs their buffers.
  const Parameters& buffers() const { return buffers_; }
  std::vector<Output> outputs() const;

  /// The model's inputs among the arguments.
  Inputs inputs_of(const Arguments& arguments) const;
  /// With a stream it does not wait, unless a result goes to the host or has a dynamic shape.
  std::vector<Tensor> run(const Arguments& arguments,
                          std::optional<std::uintptr_t> stream = std::nullopt) const;
  /// Any values of the model, on the host, from a second program that is kept for the next such call.
  std::vector<Tensor> values(const Names& wanted, const Arguments& arguments) const;

 private:
  Tensor argument(const Arguments& arguments, const std::string& name, const std::string& value) const;
  Tensor delivered(const Tensor& result, std::optional<std::uintptr_t> stream) const;

  std::set<std::string> rankless_;
  bool has_fixed_outputs_ = true;
  Parameters buffers_;
  /// The output of each of `buffers_`.
  Names buffered_;

  /// Held only to read or set these.
  mutable std::mutex mutex_;
  mutable std::optional<std::vector<Output>> outputs_;
  mutable std::optional<std::pair<Names, ingot::Program>> tracer_;
};

}  // namespace ingot::mgx
