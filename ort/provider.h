#pragma once

#include "calibration_table.h"
#include "context_model.h"
#include "subgraph.h"

namespace ingot::ort {

/// Reads the calibration table, if there is one and the precision takes it.
std::optional<Ranges> ranges_for(const Settings& settings);

/// The provider of one session.
class Provider : public OrtEp {
 public:
  /// `gpus` must outlive it.
  Provider(Settings settings, ContextSettings context, Overrides overrides, Gpus& gpus);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  std::unique_ptr<Subgraph> make_subgraph(const OrtGraph* graph, const OrtNode* fused);
  Program compile_graph(const OrtGraph* graph, const OrtNode* fused);
  std::vector<Subgraph::Override> overrides_on_gpu(const OrtGraph* graph, const OrtNode* fused) const;
  Program compile_model(Model model, Options options) const;
  Program compile_cached(Model model, const Options& options) const;

  Settings settings_;
  ContextSettings context_;
  Overrides overrides_;
  Gpus& gpus_;
  std::vector<ValueInfo> model_inputs_;
  std::optional<Ranges> ranges_;
  bool leaves_nodes_ = false;
  int compiled_ = 0;
};

}  // namespace ingot::ort
