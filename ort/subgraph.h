#pragma once

#include "api.h"
#include "ingot/program.h"

namespace ingot::ort {

/// Runs one program for one of ONNX Runtime's fused nodes.
class Subgraph : public OrtNodeComputeInfo {
 public:
  /// `input_names` and `output_names` are the program's, in the order of the node's. `device` holds the
  /// node's tensors, or is null for the host.
  Subgraph(Program program, std::vector<std::string> input_names,
           const std::vector<std::string>& output_names, std::shared_ptr<Device> device);

  const Program& program() const { return program_; }

 private:
  struct Output {
    /// Its place among the program's outputs.
    std::size_t number = 0;
    /// Set if the program writes straight into ONNX Runtime's buffer.
    std::optional<Extents> direct_shape;
  };

  void run(OrtKernelContext* context) const;
  Tensor buffer_for(OrtKernelContext* context, std::size_t output, const Extents& shape) const;

  Program program_;
  std::vector<std::string> input_names_;
  std::vector<Output> outputs_;
  std::shared_ptr<Device> device_;
};

}  // namespace ingot::ort
