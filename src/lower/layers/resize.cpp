// Resize is separable, so each axis in turn is a weighted sum of gathers. Indices and weights are vectors
// along that axis, which constant folding computes if the sizes are static. On a GPU, linear blends gather
// along all their axes first, so that they make one loop with nothing stored between the axes.
// Nearest-neighbour upsampling by a whole factor is only a broadcast.
#include "lower/layers/resize.h"

#include <bit>
#include <cmath>

#include "lower/idioms.h"

namespace ingot::lowering {

Value cubic_weight(Builder& b, Value distance, double a) {
  const Value d = distance;
  const Value near = b.add(b.mul(b.mul(b.sub(b.mul(d, a + 2), a + 3), d), d), 1);
  const Value far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), a);
  return b.select(b.less_equal(d, 1), near, masked(b, b.less(d, 2), far));
}

namespace {

/// Coordinates are computed along one axis only, so double precision costs little. It also keeps them from
/// being narrowed with the data.
constexpr DType coordinate_type = DType::f64;

struct AxisChange {
  int axis = 0;
  Dim input;
  Dim output;
  /// Absent when the scale is exactly output / input.
  std::optional<double> scale;
  /// The part of the input to read, as fractions of it.
  double crop_start = 0;
  double crop_end = 1;
};

/// What each output position of an axis blends. Both values are [taps, outputs].
struct Taps {
  int axis = 0;
  Value indices;
  Value weights;

  std::int64_t count() const { return indices.dim(0).sample(); }
};

/// Whether float32's product of `size` and `scale`, which stands for p / q, falls short of a whole size * p /
/// q. It does from some point on between each two powers of two, so that stretch is guarded.
bool falls_short(const Dim& size, float scale, std::int64_t p, std::int64_t q) {
  if (static_cast<double>(scale) * static_cast<double>(q) >= static_cast<double>(p) * (1 - 0x1p-25) ||
      !decide_equal(floor_mod(size, q), 0))
    return false;
  const Dim whole = floor_div(size, q);
  const auto is_short = [&](std::int64_t count) {
    return static_cast<float>(count * q) * scale < static_cast<float>(count * p);
  };
  const auto octave = [&](std::int64_t count) {
    return std::bit_width(static_cast<std::uint64_t>(count * p - 1));
  };
  const auto is_alike = [&](std::int64_t count) {
    return octave(count) == octave(whole.sample()) && is_short(count) == is_short(whole.sample());
  };
  std::int64_t first = whole.sample();
  std::int64_t last = first;
  while (first > 1 && is_alike(first - 1)) --first;
  while (is_alike(last + 1)) ++last;
  decide_less(whole, first);
  decide_less(last, whole);
  return is_short(whole.sample());
}

/// The size that ONNX Runtime computes in float32, kept symbolic if the scale is a rounded fraction.
std::optional<Dim> scaled_by_fraction(const Dim& size, float scale) {
  constexpr std::int64_t largest_denominator = 4096;
  // Below this, rounding moves size * p / q by less than 1 / q, which takes it past no whole number.
  constexpr std::int64_t exact_below = 1 << 22;
  for (std::int64_t q = 1; q <= largest_denominator && !size.is_constant(); ++q) {
    const std::int64_t p = std::llround(static_cast<double>(scale) * static_cast<double>(q));
    if (p >= exact_below || static_cast<float>(static_cast<double>(p) / static_cast<double>(q)) != scale)
      continue;
    if (!decide_less(size * p, exact_below)) break;
    return floor_div(size * p, q) - (falls_short(size, scale, p, q) ? 1 : 0);
  }
  return std::nullopt;
}

Dim scaled_size(const Dim& size, double scale) {
  INGOT_REQUIRE(scale > 0 && scale * static_cast<double>(size.sample() + 1) < 0x1p50,
                "cannot scale a size by {}", scale);
  // A short binary fraction is exact, so the size can stay symbolic.
  constexpr std::int64_t denominator = 256;
  const double numerator = scale * denominator;
  if (numerator == std::floor(numerator))
    return floor_div(size * static_cast<std::int64_t>(numerator), denominator);
  if (const std::optional<Dim> exact = scaled_by_fraction(size, static_cast<float>(scale))) return *exact;
  return static_cast<std::int64_t>(static_cast<float>(size.fix()) * static_cast<float>(scale));
}

void apply_sizes(Context& c, const Shape& sizes, std::vector<AxisChange>& changes) {
  INGOT_REQUIRE(sizes.size() == changes.size(), "{} axes cannot take the sizes {}", changes.size(), sizes);
  const std::string policy = c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  for (std::size_t i = 0; i < sizes.size(); ++i) changes[i].output = sizes[i];
  if (policy == "stretch") return;
  double scale = policy == "not_larger" ? infinity : 0;
  for (const AxisChange& change : changes) {
    INGOT_REQUIRE(change.input != 0, "an empty axis has no aspect ratio to keep");
    const double ratio = static_cast<double>(change.output.fix()) / static_cast<double>(change.input.fix());
    scale = policy == "not_larger" ? std::min(scale, ratio) : std::max(scale, ratio);
  }
  for (AxisChange& change : changes) {
    change.scale = scale;
    change.output = std::llround(scale * static_cast<double>(change.input.fix()));
  }
}

void apply_scales(const std::vector<double>& scales, std::vector<AxisChange>& changes) {
  INGOT_REQUIRE(scales.size() == changes.size(), "{} axes cannot take the scales {}", changes.size(), scales);
  for (std::size_t i = 0; i < scales.size(); ++i) {
    changes[i].output = scaled_size(changes[i].input, scales[i]);
    if (scales[i] != std::floor(scales[i])) changes[i].scale = scales[i];
  }
}

class Resizer {
 public:
  explicit Resizer(Context& c)
      : c_(c),
        b_(c.b),
        is_early_(c.opset < 11 || c.node.op_type == "Upsample"),
        mode_(c.choice("mode", {"nearest", "linear", "cubic", "bilinear"})),
        mapping_(is_early_
                     ? "asymmetric"
                     : c.choice("coordinate_transformation_mode",
                                {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                 "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
        rounding_(is_early_ ? "floor"
                            : c.choice("nearest_mode",
                                       {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})) {}

  Value resize() {
    Value x = c_.input(0);
    const DType type = x.dtype();
    const bool blends = mode_ != "nearest";
    const DType wide = is_float(type) ? wide_type(type) : DType::f32;
    std::vector<Taps> taps;
    Value is_inside;
    for (const AxisChange& change : changes()) {
      const bool keeps_positions =
          change.crop_start == 0 && change.crop_end == 1 && mapping_ != "tf_half_pixel_for_nn";
      if (keeps_positions && change.output == change.input && change.scale.value_or(1) == 1) continue;
      if (const std::optional<std::int64_t> times = whole_repeats(change)) {
        x = repeat_each(b_, x, change.axis, *times);
        continue;
      }
      const Value source = source_coordinates(change);
      if (blends) {
        taps.push_back(taps_at(change, source, wide));
      } else {
        x = b_.gather(x, index_at(change, nearest(change, source)), change.axis);
      }
      if (mapping_ != "tf_crop_and_resize") continue;
      const Value within =
          placed(b_, both(b_, b_.less_equal(0, source), b_.less_equal(source, real(change.input - 1))),
                 change.axis, x.rank());
      is_inside = is_inside ? both(b_, is_inside, within) : within;
    }
    if (blends) x = b_.cast(blended(x, taps), wide);
    if (is_inside) x = masked(b_, is_inside, x, c_.real("extrapolation_value", 0));
    if (!blends || is_float(type)) return b_.cast(x, type);
    return b_.emit(op::Quantize{}, {x, b_.full(x.dtype(), x.shape(), 1), b_.full(type, x.shape(), 0)});
  }

 private:
  std::vector<AxisChange> changes() {
    const Value x = c_.input(0);
    std::vector<AxisChange> changes;
    for (const int axis : c_.has("axes") ? normalized_axes(to_shape(c_.integers("axes")), x.rank())
                                         : axis_range(0, x.rank())) {
      changes.push_back({axis, x.dim(axis)});
    }
    if (c_.has("height_scale")) {
      apply_scales({1, 1, c_.real("height_scale"), c_.real("width_scale")}, changes);
    } else if (c_.has("scales")) {
      apply_scales(c_.reals("scales"), changes);
    } else if (c_.has_input(3) && !is_empty(c_.input(3))) {
      apply_sizes(c_, c_.sizes_of(c_.input(3)), changes);
    } else {
      apply_scales(c_.reals_of(c_.input(is_early_ ? 1 : 2)), changes);
    }
    if (mapping_ == "tf_crop_and_resize") {
      const std::vector<double> region = c_.reals_of(c_.input(1));
      INGOT_REQUIRE(region.size() == 2 * changes.size(), "{} axes cannot take the region {}", changes.size(),
                    region);
      for (std::size_t i = 0; i < changes.size(); ++i) {
        changes[i].crop_start = region[i];
        changes[i].crop_end = region[i + changes.size()];
      }
    }
    return changes;
  }

  /// The factor, if each input position simply repeats.
  std::optional<std::int64_t> whole_repeats(const AxisChange& change) const {
    const bool is_centered = mapping_.starts_with("half_pixel") || mapping_ == "pytorch_half_pixel";
    const bool repeats =
        is_centered ? rounding_.starts_with("round") : mapping_ == "asymmetric" && rounding_ == "floor";
    if (mode_ != "nearest" || !repeats || change.scale) return std::nullopt;
    const std::optional<Dim> times = exact_div(change.output, change.input);
    return times && times->is_constant() ? std::optional(times->sample()) : std::nullopt;
  }

  Value real(const Dim& size) const { return number(b_, coordinate_type, size); }

  /// Where in the input each output position lies.
  Value source_coordinates(const AxisChange& change) const {
    Builder& b = b_;
    const Value position = b.cast(positions(b, change.output), coordinate_type);
    const auto unscaled = [&](Value length) {
      return change.scale ? b.div(length, *change.scale)
                          : b.div(b.mul(length, real(change.input)), real(change.output));
    };
    if (mapping_ == "asymmetric") return unscaled(position);
    if (mapping_ == "align_corners" || mapping_ == "tf_crop_and_resize") {
      const Value last = real(change.input - 1);
      const Value span = b.mul(last, change.crop_end - change.crop_start);
      const Value offset = decide_equal(change.output, 1)
                               ? b.add(position, b.mul(span, mapping_ == "align_corners" ? 0 : 0.5))
                               : b.div(b.mul(position, span), real(change.output - 1));
      return b.add(offset, b.mul(last, change.crop_start));
    }
    if (mapping_ == "pytorch_half_pixel" && decide_equal(change.output, 1)) return position;
    const Value center = unscaled(b.add(position, 0.5));
    if (mapping_ == "tf_half_pixel_for_nn") return center;
    if (mapping_ != "half_pixel_symmetric") return b.sub(center, 0.5);
    return b.add(b.sub(center, 0.5), b.mul(b.sub(real(change.input), unscaled(real(change.output))), 0.5));
  }

  Value nearest(const AxisChange& change, Value source) const {
    Builder& b = b_;
    if (change.scale) {
      // A scale such as 0.6 came rounded to float32. A coordinate within that error of a boundary lies on it.
      const Value boundary = b.mul(b.map(Fn::round, b.mul(source, 2)), 0.5);
      const Value error = b.mul(b.add(b.map(Fn::abs, source), 0.5), 0x1p-24);
      source = b.select(b.less_equal(b.map(Fn::abs, b.sub(source, boundary)), error), boundary, source);
    }
    if (rounding_ == "round_prefer_floor") return b.map(Fn::ceil, b.sub(source, 0.5));
    if (rounding_ == "round_prefer_ceil") return b.map(Fn::floor, b.add(source, 0.5));
    // Opset 10 does not say how to round; ONNX Runtime rounds up when shrinking.
    return b.map(rounding_ == "ceil" || (is_early_ && change.scale.value_or(1) < 1) ? Fn::ceil : Fn::floor,
                 source);
  }

  Value index_at(const AxisChange& change, Value coordinate) const {
    return clamped(b_, b_.cast(coordinate, DType::i64), 0, b_.size(change.input - 1));
  }

  /// How much an antialiasing filter is widened.
  double stretch_of(const AxisChange& change) const {
    if (!c_.flag("antialias") || change.output == 0) return 1;
    return std::max(1.0, change.scale ? 1 / *change.scale
                                      : static_cast<double>(change.input.fix()) /
                                            static_cast<double>(change.output.fix()));
  }

  Taps taps_at(const AxisChange& change, Value source, DType type) const {
    Builder& b = b_;
    const double stretch = stretch_of(change);
    const auto reach = static_cast<std::int64_t>(std::ceil((mode_ == "cubic" ? 2 : 1) * stretch));
    const Value offsets = b.cast(b.sub(positions(b, 2 * reach, 0, 2), b.size(reach - 1)), coordinate_type);
    const Value taps = b.add(b.map(Fn::floor, source), offsets);
    const Value distance = scaled(b, b.map(Fn::abs, b.sub(taps, source)), 1 / stretch);
    Value weights = mode_ == "cubic" ? cubic_weight(b, distance, c_.real("cubic_coeff_a", -0.75))
                                     : b.max(b.sub(1, distance), 0);
    if (c_.flag("exclude_outside")) weights = masked(b, is_within(b, taps, 0, change.input), weights);
    if (c_.flag("exclude_outside") || stretch != 1)
      weights = b.div(weights, b.reduce(Combine::sum, weights, {0}));
    return {change.axis, index_at(change, taps), b.cast(weights, type)};
  }

  Value blended(Value x, std::span<const Taps> axes) const {
    constexpr std::int64_t most_unrolled_taps = 4;
    constexpr std::int64_t most_gathers = 8;
    const std::size_t most_axes = c_.scope.session().request.prefers_gathers ? axes.size() : 1;
    while (!axes.empty()) {
      std::size_t together = 0;
      for (std::int64_t gathers = 1; together < std::min(axes.size(), most_axes) &&
                                     axes[together].count() <= most_unrolled_taps &&
                                     (gathers *= axes[together].count()) <= most_gathers;)
        ++together;
      x = together > 0 ? sum_of_gathers(x, axes.first(together)) : reduced_over_taps(x, axes[0]);
      axes = axes.subspan(std::max<std::size_t>(together, 1));
    }
    return x;
  }

  Value reduced_over_taps(Value x, const Taps& taps) const {
    Builder& b = b_;
    const Value terms = b.mul(b.cast(b.gather(x, taps.indices, taps.axis), taps.weights.dtype()),
                              placed(b, taps.weights, taps.axis, x.rank() + 1));
    return drop_axes(b, b.reduce(Combine::sum, terms, {taps.axis}), {taps.axis});
  }

  /// `later` holds a tap of each axis after these, the last axis first.
  Value sum_of_gathers(Value x, std::span<const Taps> axes,
                       std::vector<std::pair<const Taps*, int>> later = {}) const {
    Builder& b = b_;
    if (axes.empty()) {
      for (auto tap = later.rbegin(); tap != later.rend(); ++tap)
        x = b.gather(x, pick(b, tap->first->indices, 0, tap->second), tap->first->axis);
      return b.cast(x, later[0].first->weights.dtype());
    }
    const Taps& taps = axes.back();
    later.emplace_back(&taps, 0);
    Value sum;
    for (int& tap = later.back().second; tap < taps.count(); ++tap) {
      const Value term = b.mul(sum_of_gathers(x, axes.first(axes.size() - 1), later),
                               placed(b, pick(b, taps.weights, 0, tap), taps.axis, x.rank()));
      sum = sum ? b.add(sum, term) : term;
    }
    return sum;
  }

  Context& c_;
  Builder& b_;
  /// Upsample, and Resize before it had the attributes below.
  bool is_early_;
  std::string mode_;
  std::string mapping_;
  std::string rounding_;
};

Value resize(Context& c) { return Resizer(c).resize(); }

}  // namespace

void add_resize(OperatorTable& table) {
  table.add("Resize", resize);
  table.add("Upsample", resize);
}

}  // namespace ingot::lowering
