// GPTQ, a layer at a time. Only the samples' residual streams pass from one layer to the next, so memory does
// not grow with depth. A layer runs twice: in floats, to sum the Hessians of what its products read, and then
// quantized, so that later layers are rounded for the inputs that they will really get.
#include "llm/architecture/calibration.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/log.h"
#include "ingot/program.h"
#include "llm/architecture/decoder_graph.h"
#include "quant/feedback/hessians.h"
#include "quant/int4/four_bit_grid.h"

namespace ingot::llm {
namespace {

using Tokens = std::vector<std::int64_t>;

/// Enough rows for a Hessian's update to cost more than its traffic.
constexpr std::int64_t batch_tokens = 4096;
constexpr std::int64_t longest_sample = 2048;

/// Whole sequences, each with pages of its own.
struct Batch {
  Inputs places;
  std::int64_t pages = 0;
  /// The tokens, and after the embedding their stream.
  Tensor stream;
};

Tensor vector_of(const Tokens& numbers) {
  return Tensor::from_integers(DType::i32, {std::ssize(numbers)}, numbers);
}

Batch batch_of(const std::vector<Tokens>& samples, std::int64_t page_size, std::int64_t short_context) {
  const std::int64_t most_pages =
      divide_up(std::ssize(std::ranges::max(samples, {}, &Tokens::size)), page_size);
  Batch batch;
  Tokens tokens;
  Tokens positions;
  Tokens sequences;
  Tokens long_rope;
  Tokens table(samples.size() * most_pages);
  for (std::int64_t row = 0; row < std::ssize(samples); ++row) {
    for (std::int64_t i = 0; i < std::ssize(samples[row]); ++i) {
      tokens.push_back(samples[row][i]);
      positions.push_back(i);
      sequences.push_back(row);
      long_rope.push_back(std::ssize(samples[row]) > short_context ? 1 : 0);
      if (i % page_size == 0) table[row * most_pages + i / page_size] = batch.pages++;
    }
  }
  batch.places = {{"positions", vector_of(positions)},
                  {"sequences", vector_of(sequences)},
                  {"block_table", vector_of(table).reshaped({std::ssize(samples), most_pages})}};
  if (short_context > 0) batch.places["long_rope"] = vector_of(long_rope);
  batch.stream = vector_of(tokens);
  return batch;
}

/// Long samples are cut into several.
std::vector<Batch> batches_of(const DecoderSettings& settings, const Decoder& outline) {
  const std::int64_t longest = std::min(longest_sample, outline.max_context);
  std::vector<Batch> batches;
  std::vector<Tokens> waiting;
  std::int64_t room = batch_tokens;
  for (const Tokens& sample : settings.calibration) {
    for (const std::int64_t token : sample) {
      if (token < 0 || token >= outline.vocabulary)
        fail<InputError>("calibration has the token {}, but the vocabulary has {}", token,
                         outline.vocabulary);
    }
    for (std::int64_t first = 0; first < std::ssize(sample); first += longest) {
      const std::int64_t length = std::min(longest, std::ssize(sample) - first);
      if (round_up(length, settings.page_size) > room && !waiting.empty()) {
        batches.push_back(batch_of(std::exchange(waiting, {}), settings.page_size, outline.short_context));
        room = batch_tokens;
      }
      waiting.emplace_back(sample.begin() + first, sample.begin() + first + length);
      room -= round_up(length, settings.page_size);
    }
  }
  if (waiting.empty()) fail<InputError>("calibration has no tokens");
  batches.push_back(batch_of(waiting, settings.page_size, outline.short_context));
  return batches;
}

class Calibrator {
 public:
  Calibrator(const Architecture& architecture, ParameterLoader& loader, const DecoderSettings& settings,
             const Decoder& outline)
      : a_(architecture),
        loader_(loader),
        settings_(settings),
        outline_(outline),
        batches_(batches_of(settings, outline)),
        job_{
            .options = {.target = settings.calibration_options.target,
                        .device = settings.calibration_options.device,
                        .threads = settings.calibration_options.threads,
                        .tune = Tune::none,
                        .replay = Replay::off},
            .settings = quantization_,
            .compile = [](Model model, const Options& options) { return compile(std::move(model), options); },
            .device = open_device(settings.calibration_options.target, settings.calibration_options.device)},
        feedback_(job_) {}

  void run() {
    Decoder scratch = outline_;
    DecoderGraph graph(a_, loader_, settings_, scratch);
    advance(graph.build("result", graph.embedded()));
    const std::int64_t layers = std::ssize(a_.layers);
    for (int number = 0; number < layers; ++number) {
      if (settings_.progress) settings_.progress("calibrating", number, layers);
      round_layer(number);
      if (number + 1 < layers) advance(layer(number).first);
    }
    if (settings_.progress) settings_.progress("calibrating", layers, layers);
  }

 private:
  std::pair<Model, std::vector<DecoderGraph::Product>> layer(int number) {
    Decoder scratch = outline_;
    DecoderGraph graph(a_, loader_, settings_, scratch);
    const std::string stream = graph.builder().input("stream", DType::f32, {"tokens", a_.hidden});
    Model model = graph.build("result", graph.layer(number, stream));
    model.graph.outputs.resize(1);
    return {std::move(model), graph.products()};
  }

  Inputs inputs_for(const Model& model, const Batch& batch) const {
    Inputs inputs = batch.places;
    for (const ValueInfo& input : model.graph.inputs) {
      if (inputs.contains(input.name)) continue;
      inputs[input.name] =
          input.shape->size() < 4
              ? batch.stream
              : Tensor::zeros(outline_.dtype, {batch.pages, a_.kv_heads, settings_.page_size, a_.head_size});
    }
    return inputs;
  }

  void advance(const Model& model) {
    const Program program = compile(model, job_.options);
    for (Batch& batch : batches_)
      batch.stream = std::get<Tensor>(program.run(inputs_for(model, batch))[0].second).to_host();
  }

  void round_layer(int number) {
    loader_.defer_rounding(true);
    const auto [model, products] = layer(number);
    loader_.defer_rounding(false);
    std::map<std::string, std::int64_t> widths;
    for (const auto& [spec, input] : products) {
      if (loader_.matrix(spec).is_encoded() && spec.role == MatrixSpec::Role::projection)
        fail<OptionError>("calibration needs weights in floats, but '{}' is already quantized", spec.module);
      if (input.empty()) {
        loader_.round(spec, nullptr);
      } else {
        widths[input] = spec.inputs;
      }
    }
    std::vector<quant::HessianRows> wanted;
    wanted.reserve(widths.size());
    for (const auto& [value, width] : widths) wanted.push_back({value, width});
    quant::HessianSums sums(model, wanted, job_);
    for (const Batch& batch : batches_) sums.add(inputs_for(model, batch));
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const std::optional<quant::Curvature> curvature = feedback_.factor(sums.take(i));
      if (!curvature)
        fail<InputError>("the squares of '{}' add up to more than float32 holds", wanted[i].value);
      const Feedback feedback = {curvature->diagonal,
                                 [&](quant::FourBitGrid& grid) { feedback_.round(grid, *curvature); }};
      for (const auto& [spec, input] : products) {
        if (input == wanted[i].value) loader_.round(spec, &feedback);
      }
    }
  }

  const Architecture& a_;
  ParameterLoader& loader_;
  const DecoderSettings& settings_;
  const Decoder& outline_;
  std::vector<Batch> batches_;
  const Quantization quantization_ = {};
  const quant::Job job_;
  const quant::ErrorFeedback feedback_;
};

}  // namespace

void calibrate(const Architecture& architecture, ParameterLoader& loader, const DecoderSettings& settings,
               const Decoder& outline) {
  if (settings.precision == Precision::int8 || settings.precision == Precision::fp8) {
    log_at(LogLevel::warning, "calibration is not used: weights in {} need none", *settings.precision);
    return;
  }
  if (settings.precision != Precision::int4) fail<OptionError>("calibration is for the precision int4");
  Calibrator(architecture, loader, settings, outline).run();
}

}  // namespace ingot::llm
