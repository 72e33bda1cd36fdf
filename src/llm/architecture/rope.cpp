// Every RoPE scaling starts from the frequencies theta^(-2i / channels), and slows some or all of them.
#include "llm/architecture/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/format.h"

namespace ingot::llm {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr std::int64_t most_positions = std::numeric_limits<std::int32_t>::max();

struct Scaling {
  Json parameters;
  double theta = 0;
  std::int64_t channels = 0;
  /// The config's context, and the one that the model had before it was stretched.
  double context = 0;
  double original_context = 0;

  double factor() const {
    return parameters["factor"] ? parameters["factor"].positive_number() : context / original_context;
  }
  /// transformers takes a zero for these as no value.
  double nonzero_or(const char* key, double fallback) const {
    return parameters[key].number_or(0) != 0 ? parameters[key].positive_number() : fallback;
  }
};

std::int64_t positions(double count) {
  return static_cast<std::int64_t>(std::min(count, static_cast<double>(most_positions)));
}

/// Slows a frequency by `factor`, to a degree between 0 and 1.
void slow(double& frequency, double factor, double degree) {
  frequency *= std::lerp(1.0, 1 / factor, std::clamp(degree, 0.0, 1.0));
}

void scale_as_llama3(Rope& rope, const Scaling& s) {
  const double factor = s.parameters["factor"].positive_number();
  const double low = s.parameters["low_freq_factor"].positive_number();
  const double high = s.parameters["high_freq_factor"].positive_number();
  if (high < low) s.parameters["high_freq_factor"].expected("at least low_freq_factor");
  for (double& frequency : rope.frequencies) {
    const double turns = s.original_context * frequency / turn;
    slow(frequency, factor, turns <= low ? 1 : (high - turns) / (high - low));
  }
}

void scale_as_yarn(Rope& rope, const Scaling& s) {
  const auto channels = static_cast<double>(s.channels);
  // The pair that turns this often over the original context.
  const auto pair_at = [&](double turns) {
    return channels * std::log(s.original_context / (turns * turn)) / (2 * std::log(s.theta));
  };
  double first = pair_at(s.nonzero_or("beta_fast", 32));
  double last = pair_at(s.nonzero_or("beta_slow", 1));
  if (s.parameters["truncate"].is_absent() || s.parameters["truncate"].flag()) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, channels - 1);
  if (first == last) last += 0.001;
  for (std::size_t i = 0; i < rope.frequencies.size(); ++i)
    slow(rope.frequencies[i], s.factor(), (static_cast<double>(i) - first) / (last - first));

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(s.factor(), 1.0)); };
  const double upper = s.nonzero_or("mscale", 0);
  const double lower = s.nonzero_or("mscale_all_dim", 0);
  rope.gain = s.parameters["attention_factor"].number_or(upper > 0 && lower > 0 ? gain(upper) / gain(lower)
                                                                                : gain(1));
  rope.reach = positions(s.original_context * s.factor());
}

void scale_as_longrope(Rope& rope, const Scaling& s) {
  const auto divided = [&](const Json& list) {
    const std::vector<Json> factors = list.items();
    std::vector<double> frequencies = rope.frequencies;
    if (factors.size() != frequencies.size()) list.expected(text("a list of {} numbers", frequencies.size()));
    for (std::size_t i = 0; i < factors.size(); ++i) frequencies[i] /= factors[i].positive_number();
    return frequencies;
  };
  rope.long_frequencies = divided(s.parameters["long_factor"]);
  rope.frequencies = divided(s.parameters["short_factor"]);
  rope.short_context = positions(s.original_context);
  rope.gain = s.parameters["attention_factor"].number_or(
      s.factor() > 1 ? std::sqrt(1 + std::log(s.factor()) / std::log(s.original_context)) : 1);
}

Json parameters_of(const Json& config, const Family& family, bool is_windowed) {
  const Json scaling = config["rope_scaling"];
  const Json parameters = config["rope_parameters"];
  if (!family.has_rope_by_layer_type) {
    if (parameters["full_attention"] || parameters["sliding_attention"])
      parameters.refuse(text("{} has one RoPE for all its layers", family.name));
    return scaling.members().empty() ? parameters : scaling;
  }
  if (parameters["rope_type"] || parameters["rope_theta"])
    parameters.expected("an object with full_attention and sliding_attention");
  if (is_windowed) return parameters["sliding_attention"];
  return scaling ? scaling.with_defaults(parameters["full_attention"]) : parameters["full_attention"];
}

}  // namespace

Rope read_rope(const Json& config, const Family& family, std::int64_t head_size, bool is_windowed) {
  const Json parameters = parameters_of(config, family, is_windowed);
  const Json type = parameters["rope_type"] | parameters["type"];
  const bool is_plain = !type || type.is("default");
  const bool is_local = family.has_rope_by_layer_type && is_windowed;
  const Json theta = parameters["rope_theta"] | config[is_local ? "rope_local_base_freq" : "rope_theta"];
  const Json context = config["max_position_embeddings"];
  const char* original = "original_max_position_embeddings";
  const Json outer_original = family.has_rope_by_layer_type ? Json() : config[original];
  Scaling s = {parameters, theta.positive_number(), head_size, context.positive_number(),
               (outer_original | parameters[original] | context).positive_number()};

  const Json partial = parameters["partial_rotary_factor"] | config["partial_rotary_factor"];
  const double share = partial.number_or(1);
  if (share <= 0 || share > 1) partial.expected("above 0 and at most 1");
  const auto shared_channels = static_cast<std::int64_t>(static_cast<double>(head_size) * share);
  if (family.is_phi) {
    s.channels = shared_channels;
  } else if (share != 1 && !is_plain && !type.is("proportional")) {
    partial.refuse(text("{} rotates whole heads", family.name));
  }
  if (s.channels % 2 != 0 || s.channels == 0)
    (partial | config["head_dim"] | config["hidden_size"])
        .refuse(text("RoPE cannot pair {} channels", s.channels));

  Rope rope;
  for (std::int64_t i = 0; i < s.channels; i += 2)
    rope.frequencies.push_back(std::pow(s.theta, -static_cast<double>(i) / static_cast<double>(s.channels)));

  if (type.is("longrope") || (family.is_phi && (type.is("su") || type.is("yarn")))) {
    scale_as_longrope(rope, s);
  } else if (family.is_phi && !is_plain) {
    type.refuse("phi3 takes default or longrope");
  } else if (type.is("linear")) {
    for (double& frequency : rope.frequencies) frequency /= parameters["factor"].positive_number();
    rope.reach = positions(s.context * s.factor());
  } else if (type.is("proportional")) {
    for (double& frequency : rope.frequencies) frequency /= s.nonzero_or("factor", 1);
    std::fill(rope.frequencies.begin() + shared_channels / 2, rope.frequencies.end(), 0.0);
  } else if (type.is("llama3")) {
    scale_as_llama3(rope, s);
  } else if (type.is("yarn")) {
    scale_as_yarn(rope, s);
  } else if (!is_plain && !type.is("dynamic")) {
    // Dynamic scaling only begins past the context, which is as far as a sequence may go.
    type.refuse("Ingot has default, linear, dynamic, yarn, longrope, llama3 and proportional");
  }
  const auto is_finite = [](double x) { return std::isfinite(x); };
  if (!std::isfinite(rope.gain) || !std::ranges::all_of(rope.frequencies, is_finite))
    (parameters | theta).refuse("it gives angles that are not finite");
  return rope;
}

}  // namespace ingot::llm
