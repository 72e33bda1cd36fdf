#pragma once

#include "calibration_table.h"
#include "context_model.h"
#include "subgraph.h"

namespace ingot::ort {

/// The provider of one session.
class Provider : public OrtEp {
 public:
  /// `device` holds the tensors that ONNX Runtime passes, or is null for the host.
  Provider(Settings settings, ContextSettings context, std::shared_ptr<Device> device);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  std::unique_ptr<Subgraph> make_subgraph(const OrtGraph* graph, const OrtNode* fused);
  Program compile_graph(const OrtGraph* graph, const OrtNode* fused);
  Program compile_cached(Model model, const Options& options) const;

  Settings settings_;
  ContextSettings context_;
  std::shared_ptr<Device> device_;
  std::vector<ValueInfo> model_inputs_;
  std::optional<Ranges> ranges_;
  int compiled_ = 0;
};

}  // namespace ingot::ort
