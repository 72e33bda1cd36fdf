// Static post-training quantization to int8 or fp8 (W8A8), with a scale for each activation tensor and for
// each output channel of the weights. After calibration, convolutions' channels are equalised, the GEMMs that
// read one value choose its smoothing and range together, the most harmful may be spared, and each layer's
// weights are rounded and its bias corrected. All of that is done once. Only the ranges that convolutions
// share depend on which layers are chosen, so the error budget can try many subsets without running the
// samples again.
#include <numeric>

#include "quant/channels/equalisation.h"
#include "quant/feedback/refinement.h"
#include "quant/feedback/sensitivity.h"
#include "quant/overflows.h"
#include "quant/qdq.h"
#include "quant/scheme.h"
#include "quant/smoothing.h"

namespace ingot::quant {
namespace {

using Kind = Layer::Kind;

/// Unless it is asked for, attention is in fp8 only where that saves time and changes its weights little.
constexpr std::int64_t fewest_fp8_keys = 1024;
constexpr double largest_score_error = 0.1;
/// An operand has the scale of the tensor that it is cut from. Past this ratio it nears fp8's subnormals.
constexpr double widest_spread = 4096;

/// The activations that a layer reads. For an attention, those that it rounds, and then its operands.
std::vector<Probe> probes_of(const Layer& layer) {
  const Names& inputs = layer.node->inputs;
  if (layer.attention) {
    std::vector<Probe> probes;
    for (const Edge& source : layer.attention->sources) probes.push_back({source.value()});
    for (const Edge& operand : layer.attention->operands)
      probes.push_back({.value = operand.value(), .detail = Probe::Detail::moments});
    return probes;
  }
  if (layer.kind == Kind::product) return {{inputs[0]}, {inputs[1]}};
  return {{inputs[0], layer.weights.channels(), layer.weights.values.rank() - 2}};
}

/// The expected squares of one element from each channel, summed with their importance.
double energy_of(const Statistics& statistics, const std::vector<double>& importance) {
  double sum = 0;
  for (std::int64_t c = 0; c < std::ssize(importance); ++c) sum += importance[c] * statistics.mean_square(c);
  return sum;
}

/// The importance that makes errors relative to the tensor's own size.
std::vector<double> even_importance(const Statistics& statistics) {
  const double energy = energy_of(statistics, std::vector<double>(statistics.channels.size(), 1));
  return std::vector<double>(statistics.channels.size(), energy > 0 ? 1 / energy : 0);
}

/// Whether even the least scale is too coarse for values of this size.
bool would_vanish(double magnitude) { return magnitude > 0 && magnitude < 128 * least_scale; }

double largest_magnitude(const Statistics& statistics) {
  double largest = 0;
  for (const Statistics::Channel& channel : statistics.channels)
    largest = std::max({largest, channel.high, -channel.low});
  return largest;
}

class EightBits final : public Scheme {
 public:
  EightBits(const Model& model, const Links& links, std::vector<Layer> layers, const Job& job)
      : model_(model),
        links_(links),
        job_(job),
        layers_(std::move(layers)),
        fitted_(layers_.size()),
        rewritten_(model, links, layers_) {
    const std::vector<ScalableSet> sets =
        evens_channels() ? scalable_sets(model.graph, rewritten_) : std::vector<ScalableSet>();
    FirstSamples samples;
    const auto observe = [&](const Inputs& sample, bool counts) {
      if (!job.settings.plain) samples.offer(sample, counts);
    };
    Calibration calibration =
        calibrate(model, with_overflow_probes(model.graph, links, choose_probes(sets)), job, observe);
    kept = std::move(calibration.kept);
    overflows_ = find_overflows(model.graph, links, calibration);
    statistics_ = std::move(calibration.statistics);
    for (const ScalableSet& set : sets) equalise(set, rewritten_, statistics_);
    for (const int i : candidates()) weigh(i);
    std::map<std::string, std::vector<int>> projections;
    for (const int i : candidates()) {
      if (layers_[i].kind == Kind::projection) projections[layers_[i].node->inputs[0]].push_back(i);
    }
    for (const auto& [value, readers] : projections) {
      job.report_progress("choosing ranges", std::ssize(smoothings_));
      fit_projections(readers, smoothings_[value]);
    }
    if (!is_fp8() && !job.settings.plain && !job.has_budget && !job.has_state())
      spare_most_harmful(projections, samples);
    for (const int i : candidates()) {
      job.report_progress("rounding weights", i);
      layers_[i].kind == Kind::product || layers_[i].attention ? fit_product(i) : round_weights(i);
    }
    std::vector<RoundedLayer> rounded;
    for (const int i : candidates()) {
      if (fitted_[i].plan.weights != nullptr && !job.settings.plain)
        rounded.push_back(
            {layers_[i], input_of(layers_[i]), smoothing_of(fitted_[i].plan), fitted_[i].weights});
    }
    refine(rounded, rewritten_.model(), samples, job);
  }

  std::vector<int> candidates() const override { return unexempted(layers_); }

  Quantized apply(const std::set<int>& chosen) const override {
    QdqPlan plan = {.families = families_of({chosen.begin(), chosen.end()})};
    for (const int i : chosen) plan.layers[layers_[i].node] = fitted_[i].plan;
    encode_families(plan);
    Quantized result = {.keep_float = job_.options.keep_float};
    for (int i = 0; i < std::ssize(layers_); ++i) {
      const Layer& layer = layers_[i];
      LayerReport& report = result.report.emplace_back(
          LayerReport{label_of(*layer.node), layer.node->op_type, "float", layer.exemption});
      if (chosen.contains(i)) {
        QuantizedLayer& planned = plan.layers[layer.node];
        if (layer.kind == Kind::convolution)
          planned.inputs = {plan.encodings.at(plan.families.family_of.at(layer.node->inputs[0])).encoding};
        describe(report, planned, fitted_[i]);
        continue;
      }
      plan.spared.insert(layer.node);
      if (fitted_[i].keeps_precision) result.keep_float.push_back(literal_pattern(report.name));
      if (!layer.exemption.empty()) continue;
      report.reason = "max_error needs it";
      // With no layer left in 8 bits, this is what tells `compile` that the model needs no samples.
      if (chosen.empty()) result.keep_float.push_back(literal_pattern(report.name));
    }
    result.model = insert_qdq(model_.graph, rewritten_.model(), links_, plan, job_.exposed);
    keep_wide(overflows_, result);
    return result;
  }

 private:
  struct Fitted {
    QuantizedLayer plan;
    QuantizedWeights weights;
    /// For each channel of the input.
    std::vector<double> importance;
    /// Operands that cannot be scaled are not entrusted to float16 either.
    bool keeps_precision = false;
  };

  bool is_fp8() const { return job_.options.precision == Precision::fp8; }
  const Statistics& input_of(const Layer& layer, int number = 0) const {
    return statistics_.at(probes_of(layer)[number]);
  }

  /// A float's relative error is the same in a narrow channel as in a wide one.
  bool evens_channels() const { return !is_fp8() && !job_.settings.plain; }

  Encoding encode(const Distribution& distribution, DType real, bool allows_zero_point) const {
    const EncodingRules rules = {is_fp8(), real, allows_zero_point};
    return job_.settings.plain ? covering_encoding(distribution, rules) : best_encoding(distribution, rules);
  }

  /// The results of two convolutions that are added. Only one can do the adding, so the other's is stored.
  std::vector<std::pair<std::string, std::string>> added_pairs(const std::vector<int>& chosen) const {
    std::vector<std::pair<std::string, std::string>> pairs;
    std::map<const ModelNode*, std::string> first_terms;
    for (const int i : chosen) {
      const std::string& result = layers_[i].node->outputs[0];
      const ModelNode* sum = links_.only_reader(result);
      if (is_fp8() || layers_[i].kind != Kind::convolution || sum == nullptr || !is_any(*sum, {"Add"}))
        continue;
      if (const auto [first, is_new] = first_terms.emplace(sum, result); !is_new)
        pairs.emplace_back(first->second, result);
    }
    return pairs;
  }

  Names convolved(const std::vector<int>& chosen) const {
    Names values;
    for (const int i : chosen) {
      if (layers_[i].kind == Kind::convolution) values.push_back(layers_[i].node->inputs[0]);
    }
    return values;
  }

  Families families_of(const std::vector<int>& chosen) const {
    const auto span = [&](const std::string& value) {
      const auto& channels = statistics_.at(member_probes_.at(value)).channels;
      return std::ranges::max(channels, {}, &Statistics::Channel::high).high -
             std::ranges::min(channels, {}, &Statistics::Channel::low).low;
    };
    Names rounded = convolved(chosen);
    for (const auto& [first, second] : added_pairs(chosen)) {
      const std::string& smaller = span(first) <= span(second) ? first : second;
      if (!would_vanish(largest_magnitude(statistics_.at(member_probes_.at(smaller)))))
        rounded.push_back(smaller);
    }
    return {model_.graph, links_, rounded};
  }

  /// Whether something other than the family's own movement reads this member.
  bool is_consumed(const std::string& value, const Families& families) const {
    const auto& readers = links_.readers(value);
    return std::any_of(readers.begin(), readers.end(),
                       [&](const ModelNode* node) { return !families.movers.contains(node); });
  }

  std::vector<Probe> choose_probes(const std::vector<ScalableSet>& sets) {
    std::map<std::string, Probe> by_channel;
    for (const ScalableSet& set : sets) {
      for (const std::string& value : set.values) by_channel[value] = {value, set.channels, set.spatial_axes};
    }
    const auto probe_for = [&](const std::string& value) {
      return by_channel.try_emplace(value, Probe{value}).first->second;
    };
    std::vector<Probe> probes;
    for (const int i : candidates()) {
      for (const Probe& probe : probes_of(layers_[i])) probes.push_back(probe);
      if (layers_[i].kind == Kind::convolution) member_probes_[probes.back().value] = probes.back();
    }
    for (const auto& [first, second] : added_pairs(candidates())) {
      for (const std::string& term : {first, second})
        probes.push_back(member_probes_[term] = probe_for(term));
    }
    const Families families(model_.graph, links_, convolved(candidates()));
    for (const auto& [value, family] : families.family_of) {
      // Sparing a layer can take a mover out of its family, and that mover then consumes what it reads.
      const bool may_be_consumed = job_.settings.max_error && links_.readers(value).size() > 1;
      if (may_be_consumed || is_consumed(value, families))
        probes.push_back(member_probes_.try_emplace(value, probe_for(value)).first->second);
    }
    return probes;
  }

  double score_error(const Layer& layer) const {
    return layer.attention->score_error(input_of(layer, 3), input_of(layer, 4));
  }

  std::string attention_exemption(const Layer& layer) const {
    const Extents& keys = input_of(layer, 4).shape;
    if (keys.size() < 2 || input_of(layer, 3).shape.size() < 2) return "its queries or keys are not matrices";
    for (int i = 0; i < 3; ++i) {
      const double largest = largest_magnitude(input_of(layer, i)) * layer.attention->gains[i];
      if (largest > widest_spread * std::sqrt(input_of(layer, 3 + i).mean_square(0)))
        return "an operand is too small beside the tensor that it is cut from";
    }
    if (job_.settings.attention) return "";
    if (layer.attention->key_count(keys) < fewest_fp8_keys) return "it has too few keys to gain";
    return score_error(layer) <= largest_score_error ? "" : "its scores are too large for fp8";
  }

  /// Why the layer's operands cannot be given scales, or nothing.
  std::string objection_to(const Layer& layer, const Fitted& fitted) const {
    if (!is_quantizable(fitted.plan.real)) return "its operands are not 16- or 32-bit floats";
    if (input_of(layer).elements == 0) return "its input is empty in every sample";
    for (const Probe& probe : probes_of(layer)) {
      if (would_vanish(largest_magnitude(statistics_.at(probe)))) return "its input is too small to quantize";
    }
    if (fitted.importance.empty()) return "";
    const double squares = std::accumulate(fitted.importance.begin(), fitted.importance.end(), 0.0);
    if (!std::isfinite(squares)) return "its weights are not finite";
    const double typical = std::sqrt(squares / static_cast<double>(layer.weights.values.elements()));
    return would_vanish(typical) ? "its weights are too small to quantize" : "";
  }

  /// Finds how much each input channel matters, and exempts a layer whose operands turn out not to suit.
  void weigh(int i) {
    Layer& layer = layers_[i];
    Fitted& fitted = fitted_[i];
    fitted.plan = {.layer = &layer, .real = input_of(layer).dtype};
    if (layer.kind != Kind::product && !layer.attention)
      fitted.importance = channel_importance(layer.weights);
    layer.exemption = objection_to(layer, fitted);
    fitted.keeps_precision = !layer.exemption.empty();
    if (layer.attention && layer.exemption.empty()) layer.exemption = attention_exemption(layer);
  }

  /// For all the projections of one value.
  void fit_projections(const std::vector<int>& readers, Smoothing& smoothing) {
    const Statistics& input = input_of(layers_[readers[0]]);
    std::vector<Weights> matrices;
    std::vector<double> importance(input.channels.size());
    bool smooths = !job_.settings.plain;
    for (const int i : readers) {
      matrices.push_back(layers_[i].weights);
      for (std::size_t c = 0; c < importance.size(); ++c) importance[c] += fitted_[i].importance[c];
      smooths = smooths && has_adjustable_bias(rewritten_.model().graph, layers_[i]);
    }
    if (smooths) smoothing = choose_smoothing(input, matrices, {is_fp8(), input.dtype});
    Distribution distribution;
    distribution.add(input, smoothing, importance);
    const Encoding encoding = encode(distribution, input.dtype, true);
    for (const int i : readers) {
      fitted_[i].plan.inputs = {encoding};
      fitted_[i].plan.smoothing = &smoothing;
    }
  }

  /// Its multiplications over all samples, if it has weights. A convolution's stride is not counted.
  double work_of(const Layer& layer) const {
    if (!layer.weights.values.defined()) return 0;
    return static_cast<double>(layer.weights.values.elements()) *
           static_cast<double>(input_of(layer).elements) / static_cast<double>(layer.weights.channels());
  }

  void spare_most_harmful(const std::map<std::string, std::vector<int>>& projections,
                          const FirstSamples& samples) {
    double work = 0;
    for (const int i : candidates()) work += work_of(layers_[i]);
    std::vector<RoundedInput> inputs;
    for (const auto& [value, readers] : projections) {
      const int first = readers[0];
      inputs.push_back({{}, input_of(layers_[first]), smoothings_.at(value), fitted_[first].plan.inputs[0]});
      for (const int i : readers) {
        inputs.back().readers.push_back(layers_[i].node - model_.graph.nodes.data());
        inputs.back().share_of_work += work_of(layers_[i]) / work;
      }
    }
    for (const std::size_t number : most_harmful(rewritten_.model(), inputs, samples, job_)) {
      for (const int i : std::next(projections.begin(), static_cast<std::ptrdiff_t>(number))->second)
        layers_[i].exemption = "it is one of the few whose rounding causes most of the error";
    }
  }

  void fit_product(int i) {
    for (const Probe& probe : probes_of(layers_[i])) {
      if (probe.detail != Probe::Detail::full) continue;
      const Statistics& operand = statistics_.at(probe);
      Distribution distribution;
      distribution.add(operand, {}, even_importance(operand));
      fitted_[i].plan.inputs.push_back(encode(distribution, operand.dtype, false));
    }
  }

  void round_weights(int i) {
    Fitted& fitted = fitted_[i];
    fitted.weights = quantize_weights(layers_[i].weights, input_of(layers_[i]), smoothing_of(fitted.plan),
                                      {is_fp8(), !job_.settings.plain});
    if (job_.settings.plain) fitted.weights.corrections.clear();
    fitted.plan.weights = &fitted.weights;
  }

  static Smoothing smoothing_of(const QuantizedLayer& layer) {
    return layer.smoothing != nullptr ? *layer.smoothing : Smoothing();
  }

  void encode_families(QdqPlan& plan) const {
    std::map<std::string, Names> consumed;
    for (const auto& [value, family] : plan.families.family_of) {
      if (is_consumed(value, plan.families) && member_probes_.contains(value))
        consumed[family].push_back(value);
    }
    for (const auto& [family, values] : consumed) {
      Distribution distribution;
      DType real = DType::f32;
      // A zero point slows a padded convolution by a tenth, which pays only if other readers gain too.
      bool has_free_reader = false;
      for (const std::string& value : values) {
        const Statistics& statistics = statistics_.at(member_probes_.at(value));
        distribution.add(statistics, {}, even_importance(statistics));
        real = statistics.dtype;
        for (const ModelNode* reader : links_.readers(value)) {
          const bool is_padded = plan.layers.contains(reader) && plan.layers[reader].layer->is_padded;
          has_free_reader |=
              !is_padded && !plan.families.movers.contains(reader) && !plan.spared.contains(reader);
        }
      }
      plan.encodings[family] = {encode(distribution, real, has_free_reader), real};
    }
  }

  /// The error's estimate takes the channels, and the errors of the operands, to be independent.
  void describe(LayerReport& report, const QuantizedLayer& planned, const Fitted& fitted) const {
    report.precision = to_string(job_.options.precision);
    report.weight_scales = fitted.weights.scales;
    double squared = 0;
    for (int number = 0; number < std::ssize(planned.inputs); ++number) {
      const Encoding& encoding = planned.inputs[number];
      report.input_scales.push_back(encoding.scale);
      report.input_zero_points.push_back(encoding.zero);
      const Statistics& input = input_of(*planned.layer, number);
      const std::vector<double> importance =
          planned.weights != nullptr ? fitted.importance : even_importance(input);
      Distribution distribution;
      distribution.add(input, smoothing_of(planned), importance);
      if (const double energy = energy_of(input, importance); energy > 0)
        squared += (distribution.error(encoding) + fitted.weights.error) / energy;
    }
    report.error = std::hypot(std::sqrt(squared), planned.layer->attention ? score_error(*planned.layer) : 0);
  }

  const Model& model_;
  const Links& links_;
  const Job& job_;
  Overflows overflows_;
  std::vector<Layer> layers_;
  /// In step with `layers_`.
  std::vector<Fitted> fitted_;
  Rewritten rewritten_;
  std::map<Probe, Statistics> statistics_;
  std::map<std::string, Probe> member_probes_;
  std::map<std::string, Smoothing> smoothings_;
};

}  // namespace

std::unique_ptr<Scheme> eight_bit_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                         const Job& job) {
  return std::make_unique<EightBits>(model, links, std::move(layers), job);
}

}  // namespace ingot::quant
