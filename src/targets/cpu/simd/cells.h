#pragma once

#include "targets/cpu/simd/math.h"

// The gates of recurrent layers, in ONNX's order.
namespace ingot::cpu {
namespace {

/// Stores `next(gate, unit)` for each vector of units. `gate(number)` is a gate's input plus its product.
INGOT_INLINE void for_each_unit(const CellCall& call, auto next) {
  for (std::int64_t unit = 0; unit < call.units; unit += lanes) {
    const auto gate = [&](int number) __attribute__((always_inline)) {
      return load(call.x + number * call.x_stride + unit) +
             load(call.sums + number * call.sums_stride + unit);
    };
    store(call.next + unit, next(gate, unit));
  }
}

void lstm_cell(const CellCall& call) {
  for_each_unit(call, [&](auto gate, std::int64_t unit) {
    const Floats cell = sigmoid(gate(2)) * load(call.other + unit) + sigmoid(gate(0)) * tanh(gate(3));
    store(call.other + unit, cell);
    return sigmoid(gate(1)) * tanh(cell);
  });
}

void gru_cell(const CellCall& call) {
  for_each_unit(call, [&](auto gate, std::int64_t unit) {
    const Floats memory = load(call.sums + 2 * call.sums_stride + unit) + load(call.other + unit);
    const Floats fresh = tanh(load(call.x + 2 * call.x_stride + unit) + sigmoid(gate(1)) * memory);
    const Floats update = sigmoid(gate(0));
    return (1.0F - update) * fresh + update * load(call.hidden + unit);
  });
}

void tanh_cell(const CellCall& call) {
  for_each_unit(call, [](auto gate, std::int64_t) { return tanh(gate(0)); });
}

void relu_cell(const CellCall& call) {
  for_each_unit(call, [](auto gate, std::int64_t) { return larger(gate(0), Floats{}); });
}

}  // namespace
}  // namespace ingot::cpu
