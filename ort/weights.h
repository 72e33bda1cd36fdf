#pragma once

#include <map>

#include "api.h"
#include "devices.h"

namespace ingot::ort {

/// The weights that a subgraph was compiled with. While it compiles, ONNX Runtime shows a provider the
/// model's own. Those that the session was given in their place show only as the fused node's inputs in a
/// request.
class Weights {
 public:
  /// `gpus` must outlive it.
  explicit Weights(Gpus& gpus) : gpus_(&gpus) {}

  /// Adds the model's value of a constant, which the fused node takes as input number `place`.
  void add(const OrtValueInfo* constant, std::size_t place);
  /// The names of those to which the request gives another value.
  std::vector<std::string> replaced_in(const OrtKernelContext* request) const;
  /// Copies of the request's values of them all.
  std::map<std::string, Tensor> read(const OrtKernelContext* request) const;

 private:
  struct Entry {
    std::string name;
    std::size_t place;
    std::string fingerprint;
  };

  std::string fingerprint_of(const OrtValue* value) const;

  Gpus* gpus_;
  std::vector<Entry> entries_;
};

}  // namespace ingot::ort
