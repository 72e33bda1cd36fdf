// A convolution of codes with a zero point pads them with that code, but the kernels can only pad with zeros.
// The difference is the zero point times the sum of the taps that overhang. That depends only on the channel
// and on how many taps overhang each end of each axis, so the epilogue can look it up in a small table, and
// no padded copy is made.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "base/format.h"
#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

/// One end of a spatial axis. The number of taps that overhang it is a digit of a window's row in the table.
struct Edge {
  int axis;
  bool is_far;
  /// In pixels, for the outermost window.
  Dim overhang;
  /// One more than the most taps that can overhang.
  std::int64_t base;
};

std::int64_t rows_for(const std::vector<Edge>& edges) {
  std::int64_t rows = 1;
  for (const Edge& edge : edges) rows *= edge.base;
  return rows;
}

bool overhangs(std::int64_t tap, std::int64_t row, const std::vector<Edge>& edges, const Extents& window) {
  for (auto edge = edges.rbegin(); edge != edges.rend(); row /= edge->base, ++edge) {
    std::int64_t place = tap;
    for (int axis = static_cast<int>(window.size()) - 1; axis > edge->axis; --axis) place /= window[axis];
    place %= window[edge->axis];
    if ((edge->is_far ? window[edge->axis] - 1 - place : place) < row % edge->base) return true;
  }
  return false;
}

/// int32 [rows, output channels]: what the padding adds to a result.
Weight border_table(const Weight& filters, const std::vector<Edge>& edges, std::int64_t fill) {
  const Extents shape = {rows_for(edges), filters.shape()[0]};
  const Extents window(filters.shape().begin() + 2, filters.shape().end());
  const auto transform = [shape, window, edges, fill](std::span<const Tensor> operands) {
    const std::int64_t taps = product(to_shape(window)).sample();
    const std::int64_t depth = operands[0].elements() / shape[1];
    const Tensor codes = operands[0].cast(DType::i32).dense();
    std::vector<std::int64_t> by_tap(taps * shape[1]);
    for (std::int64_t i = 0; i < codes.elements(); ++i)
      by_tap[i % taps * shape[1] + i / depth] += codes.data_as<std::int32_t>()[i];
    std::vector<std::int64_t> sums(shape[0] * shape[1]);
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        if (!overhangs(tap, row, edges, window)) continue;
        for (std::int64_t n = 0; n < shape[1]; ++n)
          sums[row * shape[1] + n] += fill * by_tap[tap * shape[1] + n];
      }
    }
    return Tensor::from_integers(DType::i32, shape, sums);
  };
  Extents digits;
  for (const Edge& edge : edges) digits.insert(digits.end(), {edge.axis, edge.is_far ? 1 : 0, edge.base});
  return {text("border sums {} {}", digits, fill), {filters}, DType::i32, shape, transform};
}

/// How many taps overhang the edge, at each of the pixels [batch, output...].
Value overhanging_taps(Builder& b, const Edge& edge, const WindowAxis& window, const Shape& pixels) {
  const Dim last = (window.output - 1) * window.stride;
  Shape line(pixels.size(), 1);
  line[edge.axis + 1] = window.output;
  const Value inwards = b.slice(b.iota({last + 1}, 0), 0, edge.is_far ? last : 0, window.output,
                                edge.is_far ? -window.stride : window.stride);
  const auto narrow = [&](Value x) { return b.cast(b.broadcast(x, pixels), DType::i32); };
  const Value reach = narrow(b.size(edge.overhang + (window.dilation - 1)));
  Value taps = b.max(b.sub(reach, narrow(b.reshape(inwards, line))), 0.0);
  if (window.dilation > 1) taps = b.div(taps, static_cast<double>(window.dilation));
  return edge.base > window.size ? b.min(taps, static_cast<double>(window.size)) : taps;
}

// conv(pad(x, z), w) == conv(pad(x, 0), w) + z * sum(the taps of w that overhang), for integers
Replacement correct_borders(Builder& b, Value value) {
  constexpr std::int64_t most_rows = 1024;
  const auto* conv = value.as<op::Conv>();
  if (conv == nullptr || conv->transposed || conv->result != DType::i32) return std::nullopt;
  const Value padded = value.input(0);
  const auto* pad = padded.as<op::Pad>();
  const Weight* filters = constant_of(value.input(1));
  const std::optional<double> fill = pad != nullptr ? scalar_of(padded.input(1)) : std::nullopt;
  if (filters == nullptr || !fill || *fill == 0) return std::nullopt;
  const Value x = padded.input(0);
  if (x.dim(0) != padded.dim(0) || x.dim(1) != padded.dim(1)) return std::nullopt;

  op::Conv plain = *conv;
  std::vector<Edge> edges;
  for (int i = 0; i < std::ssize(plain.window); ++i) {
    WindowAxis& axis = plain.window[i];
    const Dim reach = (axis.output - 1) * axis.stride + (axis.size - 1) * axis.dilation + 1 - axis.pad;
    if (!is_at_most(axis.pad, 0) || decide_less(padded.dim(i + 2), reach) ||
        !decide_less(padded.dim(i + 2), std::numeric_limits<std::int32_t>::max() / 2))
      return std::nullopt;
    axis.pad += pad->before[i + 2];
    for (const auto& [is_far, overhang] :
         {std::pair(false, axis.pad), std::pair(true, reach - pad->before[i + 2] - x.dim(i + 2))}) {
      const std::int64_t most = known_number(overhang).value_or(axis.size * axis.dilation);
      if (most > 0)
        edges.push_back({i, is_far, overhang, std::min((most - 1) / axis.dilation + 1, axis.size) + 1});
    }
    if (rows_for(edges) > most_rows) return std::nullopt;
  }
  const Value sums = b.emit(plain, {x, value.input(1)});
  Shape pixels = value.shape();
  pixels.erase(pixels.begin() + 1);
  std::optional<Value> row;
  for (const Edge& edge : edges) {
    const Value taps = overhanging_taps(b, edge, plain.window[edge.axis], pixels);
    row = row ? b.add(b.mul(*row, static_cast<double>(edge.base)), taps) : taps;
  }
  if (!row) return sums;
  const Value table = b.constant(border_table(*filters, edges, static_cast<std::int64_t>(*fill)));
  return b.add(sums, b.move_axis(b.gather(table, b.cast(*row, DType::i64), 0), -1, 1));
}

}  // namespace

Rules border_rules() { return {correct_borders}; }

}  // namespace ingot::opt
