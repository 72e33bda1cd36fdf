// GPTQ for int8 and fp8. The Hessians are of the inputs as the layers will see them, smoothed, and less their
// means, whose error the bias takes up. That is known only after calibration, hence the second pass.
#include "quant/feedback/refinement.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "quant/calibration.h"
#include "quant/feedback/hessians.h"

namespace ingot::quant {
namespace {

constexpr std::size_t most_samples = 64;
constexpr std::int64_t most_sample_bytes = std::int64_t{256} << 20;
/// Neighbouring pixels say much the same, so a large image gives only about so many windows.
constexpr double windows_from_sample = 4096;
/// With fewer rows than this share of its width, a Hessian would fit little but the samples' noise.
constexpr double least_rows_to_width = 0.25;

HessianRows rows_of(const RoundedLayer& rounded) {
  const Layer& layer = rounded.layer;
  HessianRows rows = {layer.node->inputs[0], layer.weights.depth()};
  for (std::int64_t c = 0; c < layer.weights.channels(); ++c) {
    rows.centers.push_back(rounded.input.mean(c));
    rows.gains.push_back(1 / rounded.smoothing.factor(c));
  }
  if (layer.kind != Layer::Kind::convolution) return rows;
  const Extents& shape = layer.weights.values.shape();
  rows.convolution = layer.node;
  rows.kernel.assign(shape.begin() + 2, shape.end());
  const double pixels = static_cast<double>(rounded.input.largest_elements) / static_cast<double>(shape[1]);
  const double spacing = std::pow(pixels / windows_from_sample, 1 / static_cast<double>(rows.kernel.size()));
  // An odd spacing meets both kinds of pixel of an image that has been doubled.
  rows.spacing = static_cast<std::int64_t>(spacing) | 1;
  return rows;
}

bool is_worthwhile(const RoundedLayer& rounded) {
  const Weights& weights = rounded.layer.weights;
  return weights.groups == 1 &&
         static_cast<double>(rounded.input.elements) >=
             least_rows_to_width * static_cast<double>(weights.depth() * weights.channels());
}

}  // namespace

void FirstSamples::offer(const Inputs& sample, bool counts) {
  if (samples_.size() == most_samples || bytes_ > most_sample_bytes) return;
  for (const auto& [name, datum] : samples_.emplace_back(copy_to_host(sample), counts).first) {
    if (const auto* tensor = std::get_if<Tensor>(&datum))
      bytes_ += tensor->elements() * static_cast<std::int64_t>(size_of(tensor->dtype()));
  }
}

void refine(const std::vector<RoundedLayer>& layers, const Model& model, const FirstSamples& samples,
            const Job& job) {
  // The projections of one value share its smoothing, and so its Hessian.
  std::map<std::pair<std::string, const ModelNode*>, std::vector<const RoundedLayer*>> readers;
  std::vector<HessianRows> wanted;
  for (const RoundedLayer& rounded : layers) {
    if (!is_worthwhile(rounded)) continue;
    HessianRows rows = rows_of(rounded);
    auto& alike = readers[{rows.value, rows.convolution}];
    if (alike.empty()) wanted.push_back(std::move(rows));
    alike.push_back(&rounded);
  }
  if (wanted.empty()) return;
  ErrorFeedback feedback(job);
  feedback.compile_ahead(wanted);
  std::int64_t done = 0;
  for (const std::vector<HessianRows>& pass : in_passes(std::move(wanted), job)) {
    HessianSums sums(model, pass, job);
    for (const auto& [sample, counts] : samples.all()) {
      job.report_progress("compensating errors", done++);
      sums.add(sample, counts);
    }
    for (std::size_t i = 0; i < pass.size(); ++i) {
      job.report_progress("compensating errors", done++);
      const auto rows = static_cast<double>(sums.rows(i));
      // The fewer the rows, the less their correlations are trusted.
      const double damping = least_rows_to_width * static_cast<double>(pass[i].width) / std::max(rows, 1.0);
      const std::optional<Curvature> curvature =
          damping <= 1 ? feedback.factor(sums.take(i), damping) : std::nullopt;
      if (!curvature) continue;
      for (const RoundedLayer* rounded : readers.at({pass[i].value, pass[i].convolution})) {
        ByteGrid grid(rounded->layer.weights, rounded->smoothing, rounded->weights);
        feedback.round(grid, *curvature);
        rounded->weights = grid.result(rounded->input, rows);
      }
    }
  }
}

}  // namespace ingot::quant
