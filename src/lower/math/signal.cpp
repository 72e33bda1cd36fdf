// A DFT is a GEMM with a matrix of twiddle factors, so it needs no kernel of its own. A long one is split
// into two near its square root, with twiddles between them: the four-step FFT. STFT gathers its frames
// first.
#include <cmath>
#include <limits>
#include <numbers>

#include "lower/idioms.h"
#include "lower/layers/window.h"

namespace ingot::lowering {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

struct Complex {
  Value real;
  Value imaginary;
};

/// exp(sign 2 pi i row column / period), as [rows, columns].
Complex roots_of_unity(Builder& b, const Dim& rows, const Dim& columns, const Dim& period, double sign,
                       DType type) {
  const Value steps =
      b.map(Fn::rem, b.mul(positions(b, rows, 0, 2), positions(b, columns, 1, 2)), b.size(period));
  const Value angle =
      b.div(b.mul(b.cast(steps, DType::f64), sign * full_turn), number(b, DType::f64, period));
  // A real signal's middle bin must be exactly real, or its phase would flip between pi and -pi.
  const Value sine = masked(b, negated(b, b.equal(b.mul(steps, 2), b.size(period))), b.map(Fn::sin, angle));
  return {b.cast(b.map(Fn::cos, angle), type), b.cast(sine, type)};
}

/// The first `bins` of the transform of x [..., length, 1 or 2], as one matrix product.
Value direct_transform(Builder& b, Value x, const Dim& bins, double sign) {
  const int axis = x.rank() - 2;
  const Complex roots = roots_of_unity(b, x.dim(axis), bins, x.dim(axis), sign, x.dtype());
  std::vector<Value> rows = {stacked(b, {roots.real, roots.imaginary}, 2)};
  if (x.dim(-1) == 2) rows.push_back(stacked(b, {b.map(Fn::neg, roots.imaginary), roots.real}, 2));
  const Value flat = merge_axes(b, x, axis, axis + 2);
  const Value matrix = b.reshape(stacked(b, std::move(rows), 1), {flat.dim(axis), bins * 2});
  return replace_axes(b, b.matmul(flat, matrix), axis, axis + 1, {bins, 2});
}

/// The same. A long transform is split by Cooley and Tukey's method, as its matrix would be too large.
Value transform(Builder& b, Value x, const Dim& bins, double sign) {
  constexpr std::int64_t longest_direct = 1024;
  const int axis = x.rank() - 2;
  if (!decide_less(longest_direct, x.dim(axis))) return direct_transform(b, x, bins, sign);
  const std::int64_t length = x.dim(axis).fix();
  auto inner = static_cast<std::int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % inner != 0) --inner;
  if (inner == 1) return direct_transform(b, x, bins, sign);
  const std::int64_t outer = length / inner;

  const auto swapped = [&](Value grid) { return b.move_axis(grid, axis, axis + 1); };
  const Value partial =
      transform(b, swapped(replace_axes(b, x, axis, axis + 1, {outer, inner})), outer, sign);
  const Complex z = {pick(b, partial, axis + 2, 0), pick(b, partial, axis + 2, 1)};
  const Complex w = roots_of_unity(b, inner, outer, length, sign, x.dtype());
  const Value twisted = stacked(b,
                                {b.sub(b.mul(z.real, w.real), b.mul(z.imaginary, w.imaginary)),
                                 b.add(b.mul(z.real, w.imaginary), b.mul(z.imaginary, w.real))},
                                axis + 2);
  return b.slice(merge_axes(b, swapped(transform(b, swapped(twisted), inner, sign)), axis, axis + 2), axis, 0,
                 bins);
}

Value signal_input(Context& c) {
  const Value x = c.input(0);
  require_rank_from(x, 2);
  INGOT_REQUIRE(is_float(x.dtype()) && (x.dim(-1).fix() == 1 || x.dim(-1) == 2),
                "a signal holds floats, with 1 or 2 components on its last axis, unlike {}", x.type());
  return widened(c.b, x);
}

Value dft(Context& c) {
  Builder& b = c.b;
  Value x = signal_input(c);
  const int last = x.rank() - 2;
  const int axis = c.has_input(2) ? normalized_axis(c.size_of(c.input(2)).fix(), x.rank())
                                  : c.axis("axis", c.opset < 20 ? 1 : -2, x.rank());
  INGOT_REQUIRE(axis <= last, "the last axis holds components, and cannot be transformed");
  const bool inverse = c.flag("inverse");
  const bool to_real = inverse && c.flag("onesided");
  const Dim length = c.has_input(1) ? c.size_of(c.input(1)) : to_real ? 2 * (x.dim(axis) - 1) : x.dim(axis);
  INGOT_REQUIRE(decide_less(0, length), "the length must be positive, not {}", length.sample());
  const Dim half = floor_div(length, 2) + 1;

  x = b.move_axis(x, axis, last);
  if (to_real) {
    // Each bin but the first and the middle one also stands for its conjugate.
    const Value bin = positions(b, half, 0, 2);
    const Value is_alone = either(b, b.equal(bin, 0), b.equal(b.mul(bin, 2), b.size(length)));
    x = b.mul(padded(b, x, last, 0, half - x.dim(last)), b.sub(2, b.cast(is_alone, x.dtype())));
  }
  x = padded(b, x, last, 0, length - x.dim(last));
  Value y = transform(b, x, c.flag("onesided") && !inverse ? half : length, inverse ? 1 : -1);
  if (to_real) y = b.slice(y, last + 1, 0, 1);
  if (inverse) y = b.div(y, number(b, y.dtype(), length));
  return b.cast(b.move_axis(y, last, axis), c.input(0).dtype());
}

Value stft(Context& c) {
  Builder& b = c.b;
  Value x = c.input(0).rank() == 2 ? insert_axis(b, widened(b, c.input(0)), 2) : signal_input(c);
  INGOT_REQUIRE(x.rank() == 3, "the signal must have rank 3, unlike {}", x.type());
  const std::int64_t step = c.size_of(c.input(1)).fix();
  const std::int64_t length = (c.has_input(3)   ? c.size_of(c.input(3))
                               : c.has_input(2) ? c.input(2, 1).dim(0)
                                                : x.dim(1))
                                  .fix();
  INGOT_REQUIRE(step > 0 && length > 0 && !decide_less(x.dim(1), length),
                "{} has no frames of length {} at steps of {}", x.type(), length, step);
  x = b.gather(
      x, tap_positions(b, {.size = length, .stride = step, .output = floor_div(x.dim(1) - length, step) + 1}),
      1);
  if (c.has_input(2)) {
    require_shape(c.input(2), {length}, "the window");
    x = b.mul(x, insert_axis(b, widened(b, c.input(2)), 1));
  }
  Value y = transform(b, x, c.flag("onesided", true) ? length / 2 + 1 : length, -1);
  if (x.dim(-1) == 1 && length % 2 == 0) {
    // A smooth signal's middle bin is rounding noise, which now and then cancels exactly. Its imaginary part
    // is always 0, so the phase that vocoders take, atan(imaginary / real), would be NaN. This changes only a
    // zero.
    const Shape parts = {y.dim(-2), 2};
    const Value is_middle_real =
        b.equal(b.reshape(positions(b, product(parts)), parts), static_cast<double>(length));
    y = b.add(y, masked(b, is_middle_real, b.scalar(y.dtype(), std::numeric_limits<float>::min())));
  }
  return b.cast(y, c.input(0).dtype());
}

/// The sum of coefficients[k] cos(2 pi k n / period).
Value cosine_window(Context& c, const std::vector<double>& coefficients) {
  Builder& b = c.b;
  const Dim size = c.size_of(c.input(0));
  const Value period = b.max(number(b, DType::f64, c.flag("periodic", true) ? size : size - 1), 1);
  const Value angle = b.div(b.mul(b.cast(positions(b, size), DType::f64), full_turn), period);
  Value sum = b.scalar(DType::f64, coefficients[0]);
  for (int k = 1; k < std::ssize(coefficients); ++k)
    sum = b.add(sum, b.mul(b.map(Fn::cos, scaled(b, angle, k)), coefficients[k]));
  return b.cast(sum, c.dtype("output_datatype", DType::f32));
}

Value hamming_window(Context& c) {
  if (c.opset < 29) return cosine_window(c, {25.0 / 46, -21.0 / 46});
  return cosine_window(c, {c.real("alpha", 0.54), -c.real("beta", 0.46)});
}

/// Triangles over the bins of a spectrum, whose corners are evenly spaced in mels.
Value mel_weight_matrix(Context& c) {
  Builder& b = c.b;
  const auto real = [&](int number) { return b.cast(c.scalar_input(number), DType::f64); };
  // Mels are a multiple of this logarithm, and the multiple cancels.
  const auto pitch = [&](Value hertz) { return b.map(Fn::log1p, b.div(hertz, 700)); };
  const Dim bands = c.size_of(c.input(0));
  const Dim bins = floor_div(c.size_of(c.input(1)), 2) + 1;
  const Value step = b.div(b.sub(pitch(real(4)), pitch(real(3))), number(b, DType::f64, bands + 2));
  const Value hertz = b.mul(
      b.map(Fn::expm1, b.add(b.mul(b.cast(positions(b, bands + 2), DType::f64), step), pitch(real(3)))), 700);
  const Value corners = b.map(Fn::floor, b.div(b.mul(b.add(real(1), 1), hertz), real(2)));

  const Value bin = b.cast(positions(b, bins, 0, 2), DType::f64);
  const Value center = b.slice(corners, 0, 1, bands);
  const Value foot =
      b.select(b.less(bin, center), b.slice(corners, 0, 0, bands), b.slice(corners, 0, 2, bands));
  const Value slope =
      b.sub(1, b.div(b.map(Fn::abs, b.sub(bin, center)), b.max(b.map(Fn::abs, b.sub(foot, center)), 1)));
  return b.cast(b.max(slope, 0), c.dtype("output_datatype", DType::f32));
}

}  // namespace

void add_signal(OperatorTable& table) {
  table.add("DFT", dft);
  table.add("STFT", stft);
  table.add("HannWindow", +[](Context& c) { return cosine_window(c, {0.5, -0.5}); });
  table.add("BlackmanWindow", +[](Context& c) { return cosine_window(c, {0.42, -0.5, 0.08}); });
  table.add("HammingWindow", hamming_window);
  table.add("MelWeightMatrix", mel_weight_matrix);
}

}  // namespace ingot::lowering
