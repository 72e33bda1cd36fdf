#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "api.h"
#include "devices.h"
#include "hinted_program.h"

namespace ingot::ort {

/// Where ONNX Runtime means to keep a session's tensors.
enum class Placement : std::uint8_t {
  device,
  host,
  /// On the host, where other providers' nodes read them too.
  shared_host,
};

/// Given a session's first request, returns the program that must serve it and all later ones, if that is not
/// the one at hand.
using Revision = std::function<std::optional<Program>(const OrtKernelContext*)>;

/// Runs one program for one of ONNX Runtime's fused nodes.
class Subgraph : public OrtNodeComputeInfo {
 public:
  /// `input_places` has the place among the node's inputs of each of the program's, and `output_names` the
  /// program's name for each of the node's outputs. `revise` may be null.
  Subgraph(std::unique_ptr<HintedProgram> compiled, Revision revise, std::vector<std::size_t> input_places,
           const std::vector<std::string>& output_names, Gpus& gpus, Placement placement);

  const Program& program() const { return program_->hinted(); }

 private:
  struct Output {
    /// Its place among the program's outputs.
    std::size_t number = 0;
    /// Set if the program writes straight into ONNX Runtime's buffer.
    std::optional<Extents> direct_shape;
  };

  void choose_direct_outputs();
  void revise_once(const OrtKernelContext* context);
  void run(OrtKernelContext* context) const;
  /// Whatever memory the provider has asked for, ONNX Runtime may pass another: what a node on the CPU made,
  /// or an output that the caller bound.
  Tensor wherever_it_lies(const OrtValue* value) const;
  Tensor buffer_for(OrtKernelContext* context, std::size_t output, const Extents& shape) const;

  std::unique_ptr<HintedProgram> program_;
  Revision revise_;
  std::mutex revising_;
  /// Once this is set, requests only read the subgraph.
  std::atomic<bool> is_final_;
  std::vector<std::size_t> input_places_;
  std::vector<Output> outputs_;
  Gpus& gpus_;
  Placement placement_;
};

}  // namespace ingot::ort
