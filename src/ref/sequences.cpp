// The primitives over sequences and bags, step by step and row by row, in double.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/check.h"
#include "ref/numbers.h"
#include "ref/primitives.h"

namespace ingot::ref {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// One unit's next hidden state, from its gates' inputs and recurrent products. `other` is an LSTM's cell
/// state, which this updates, or a GRU's bias.
double next_hidden(op::Recurrent::Cell cell, const std::vector<double>& x, const std::vector<double>& sums,
                   double hidden, double& other) {
  const auto gate = [&](int number) { return x[number] + sums[number]; };
  switch (cell) {
    case op::Recurrent::Cell::lstm:
      other = sigmoid(gate(2)) * other + sigmoid(gate(0)) * std::tanh(gate(3));
      return sigmoid(gate(1)) * std::tanh(other);
    case op::Recurrent::Cell::gru:
      return std::lerp(std::tanh(x[2] + sigmoid(gate(1)) * (sums[2] + other)), hidden, sigmoid(gate(0)));
    case op::Recurrent::Cell::tanh: return std::tanh(gate(0));
    default: return combined(Combine::max, gate(0), 0.0);
  }
}

}  // namespace

std::vector<Tensor> compute(const op::Recurrent& op, const Evaluation& e) {
  const std::int64_t steps = e.shape[0];
  const std::int64_t batch = e.shape[1];
  const std::int64_t directions = e.shape[2];
  const std::int64_t units = e.shape[3];
  const int gates = op.gates();
  const std::vector<double> x = e.in[0].to_doubles();
  const std::vector<double> weights = e.in[1].to_doubles();
  std::vector<double> hidden = e.in[2].to_doubles();
  std::vector<double> other = gates > 1 ? e.in[3].to_doubles() : hidden;
  const std::vector<std::int64_t> lengths =
      op.has_lengths ? e.in.back().to_integers() : Extents(batch, steps);
  std::vector<double> y(x.size() / gates);
  std::vector<double> inputs(gates);
  std::vector<double> sums(gates);
  for (std::int64_t sequence = 0; sequence < directions * batch; ++sequence) {
    const std::int64_t direction = sequence / batch;
    const std::int64_t row = sequence % batch;
    const std::int64_t length = std::min(lengths[row], steps);
    double* const state = &hidden[sequence * units];
    double* const others = &other[(op.cell == op::Recurrent::Cell::gru ? direction : sequence) * units];
    for (std::int64_t step = 0; step < length; ++step) {
      const std::int64_t time = op.is_reversed || direction == 1 ? length - 1 - step : step;
      const std::int64_t place = (time * batch + row) * directions + direction;
      for (std::int64_t unit = 0; unit < units; ++unit) {
        for (int gate = 0; gate < gates; ++gate) {
          inputs[gate] = x[(place * gates + gate) * units + unit];
          sums[gate] = std::inner_product(state, state + units,
                                          &weights[((direction * gates + gate) * units + unit) * units], 0.0);
        }
        y[place * units + unit] = next_hidden(op.cell, inputs, sums, state[unit], others[unit]);
      }
      std::copy_n(&y[place * units], units, state);
    }
  }
  std::vector<Tensor> results = {Tensor::from_doubles(e.dtype, e.shape, y),
                                 Tensor::from_doubles(e.dtype, e.in[2].shape(), hidden)};
  if (op.cell == op::Recurrent::Cell::lstm)
    results.push_back(Tensor::from_doubles(e.dtype, e.in[2].shape(), other));
  return results;
}

Tensor compute(const op::EmbeddingBag& op, const Evaluation& e) {
  using Bag = op::EmbeddingBag;
  const std::int64_t rows = e.in[0].shape()[0];
  const std::int64_t width = e.shape[1];
  const std::vector<std::int64_t> indices = e.in[1].to_integers();
  const std::vector<double> weights =
      op.has_weights ? e.in.back().to_doubles() : std::vector<double>(indices.size(), 1);
  std::vector<std::int64_t> bounds;
  if (op.offsets != Bag::Offsets::none) bounds = e.in[2].to_integers();
  while (op.offsets == Bag::Offsets::none && std::ssize(bounds) < e.shape[0])
    bounds.push_back(std::ssize(bounds) * e.in[1].shape()[1]);
  if (op.offsets != Bag::Offsets::bounds) bounds.push_back(std::ssize(indices));
  if (!std::ranges::is_sorted(bounds) || bounds.front() < 0 || bounds.back() > std::ssize(indices))
    fail<InputError>("node '{}': the offsets do not divide the {} indices into bags", *e.node.origin,
                     indices.size());

  Tensor result = e.blank();
  for (std::int64_t bag = 0; bag < e.shape[0]; ++bag) {
    std::vector<double> totals(width);
    double count = 0;
    for (std::int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
      const std::int64_t index = op.wraps && indices[i] < 0 ? indices[i] + rows : indices[i];
      if (index < 0 || index >= rows)
        fail<InputError>("node '{}': the index {} is out of range for a table of {} rows", *e.node.origin,
                         indices[i], rows);
      if (index == op.padding) continue;
      const std::vector<double> row = read<double>(e.in[0], index * width, width);
      const Combine combine = op.mode == Bag::Mode::max && count > 0 ? Combine::max : Combine::sum;
      for (std::int64_t k = 0; k < width; ++k) totals[k] = combined(combine, totals[k], row[k] * weights[i]);
      ++count;
    }
    for (double& total : totals) total /= op.mode == Bag::Mode::mean ? std::max(count, 1.0) : 1;
    write(result, bag * width, totals);
  }
  return result;
}

}  // namespace ingot::ref
