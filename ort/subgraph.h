#pragma once

#include <atomic>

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

/// Of bytes on the host or a GPU.
std::string digest_of(const Tensor& bytes);

/// Runs one program for one of ONNX Runtime's fused nodes.
class Subgraph : public OrtNodeComputeInfo {
 public:
  /// A weight that the session replaces, and that ONNX Runtime keeps on a GPU. If the session's value is not
  /// on that GPU, ONNX Runtime passes the model's instead, which only its contents show.
  struct Override {
    std::string name;
    /// Among the node's inputs.
    std::size_t place = 0;
    std::string models_digest;
  };

  /// `input_places` has the place among the node's inputs of each of the program's, and `output_names` the
  /// program's name for each of the node's outputs.
  Subgraph(std::unique_ptr<HintedProgram> compiled, std::vector<Override> overrides,
           std::vector<std::size_t> input_places, const std::vector<std::string>& output_names, Gpus& gpus,
           Placement placement);

  const Program& program() const { return program_->hinted(); }

 private:
  struct Output {
    /// Its place among the program's outputs.
    std::size_t number = 0;
    /// Set if the program writes straight into ONNX Runtime's buffer.
    std::optional<Extents> direct_shape;
  };

  void choose_direct_outputs();
  void require_overrides(const OrtKernelContext* context);
  void run(OrtKernelContext* context) const;
  /// Whatever memory the provider has asked for, ONNX Runtime may pass another: what a node on the CPU made,
  /// or an output that the caller bound.
  Tensor wherever_it_lies(const OrtValue* value) const;
  Tensor buffer_for(OrtKernelContext* context, std::size_t output, const Extents& shape) const;

  std::unique_ptr<HintedProgram> program_;
  std::vector<Override> overrides_;
  std::atomic<bool> has_seen_overrides_ = false;
  std::vector<std::size_t> input_places_;
  std::vector<Output> outputs_;
  Gpus& gpus_;
  Placement placement_;
};

}  // namespace ingot::ort
