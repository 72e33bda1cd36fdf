#pragma once

#include "api.h"
#include "hinted_program.h"

namespace ingot::ort {

/// Runs one program for one of ONNX Runtime's fused nodes.
class Subgraph : public OrtNodeComputeInfo {
 public:
  /// `input_places` has the place among the node's inputs of each of the program's, and `output_names` the
  /// program's name for each of the node's outputs. `device` holds the node's tensors, or is null for the
  /// host.
  Subgraph(std::unique_ptr<const HintedProgram> compiled, std::vector<std::size_t> input_places,
           const std::vector<std::string>& output_names, std::shared_ptr<Device> device);

  const Program& program() const { return program_->hinted(); }

 private:
  struct Output {
    /// Its place among the program's outputs.
    std::size_t number = 0;
    /// Set if the program writes straight into ONNX Runtime's buffer.
    std::optional<Extents> direct_shape;
  };

  void run(OrtKernelContext* context) const;
  Tensor buffer_for(OrtKernelContext* context, std::size_t output, const Extents& shape) const;

  std::unique_ptr<const HintedProgram> program_;
  std::vector<std::size_t> input_places_;
  std::vector<Output> outputs_;
  std::shared_ptr<Device> device_;
};

}  // namespace ingot::ort
