#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/builder.h"
#include "ref/numbers.h"
#include "ref/primitives.h"

namespace ingot::ref {
namespace {

/// A tensor with some of its axes moved to the end, where they form rows.
struct Rows {
  Rows(const Tensor& x, const std::vector<int>& axes) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const bool in_row = std::ranges::find(axes, axis) != axes.end();
      (in_row ? length : count) *= x.shape()[axis];
      if (!in_row) order.push_back(axis);
    }
    order.insert(order.end(), axes.begin(), axes.end());
    moved = x.transposed(order).dense();
  }

  void for_each(const std::function<void(std::int64_t)>& body) const {
    constexpr std::int64_t elements_per_task = 1 << 14;
    parallel_for(count, divide_up(elements_per_task, length + 1), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) body(row);
    });
  }

  template <class T>
  std::vector<T> row(std::int64_t number) const {
    return read<T>(moved, number * length, length);
  }

  /// A tensor like the original, each of whose rows has been through `change`.
  Tensor mapped(const std::function<void(std::vector<double>&)>& change) const {
    const Tensor result = Tensor::empty(moved.dtype(), moved.shape());
    for_each([&](std::int64_t number) {
      std::vector<double> values = row<double>(number);
      change(values);
      write(result, number * length, values);
    });
    return result.transposed(inverse_permutation(order)).dense();
  }

  std::vector<int> order;
  Tensor moved;
  std::int64_t count = 1;
  std::int64_t length = 1;
};

template <class T>
T identity(Combine combine, DType dtype) {
  if (is_float(dtype) || std::isfinite(identity_of(combine))) return static_cast<T>(identity_of(combine));
  const bool upper = combine == Combine::min;
  if (bits_of(dtype) == 64) return upper ? std::numeric_limits<T>::max() : std::numeric_limits<T>::lowest();
  return static_cast<T>(upper ? largest_value(dtype) : lowest_value(dtype));
}

/// Of boxes given as two opposite corners. It computes in float32, as the threshold is given.
float intersection_over_union(const float* a, const float* b) {
  float intersection = 1;
  float area_a = 1;
  float area_b = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const auto [a_low, a_high] = std::minmax(a[axis], a[axis + 2]);
    const auto [b_low, b_high] = std::minmax(b[axis], b[axis + 2]);
    intersection *= std::max(std::min(a_high, b_high) - std::max(a_low, b_low), 0.0F);
    area_a *= a_high - a_low;
    area_b *= b_high - b_low;
  }
  return intersection > 0 ? intersection / (area_a + area_b - intersection) : 0;
}

}  // namespace

Tensor compute(const op::Reduce& op, const Evaluation& e) {
  const Rows rows(e.in[0], op.axes);
  Tensor result = e.blank();
  rows.for_each([&](std::int64_t row) {
    with_wide_type(e.dtype, [&]<class T>(T) {
      T total = identity<T>(op.combine, e.dtype);
      for (const T value : rows.row<T>(row)) total = combined(op.combine, total, value);
      write(result, row, std::vector{total});
    });
  });
  return result;
}

Tensor compute(const op::Scan& op, const Evaluation& e) {
  const Rows rows(e.in[0], {e.in[0].rank() - 1});
  Tensor result = e.blank();
  rows.for_each([&](std::int64_t row) {
    with_wide_type(e.dtype, [&]<class T>(T) {
      std::vector<T> values = rows.row<T>(row);
      for (std::size_t i = 1; i < values.size(); ++i)
        values[i] = combined(op.combine, values[i - 1], values[i]);
      write(result, row * rows.length, values);
    });
  });
  return result;
}

Tensor compute(const op::Scatter& op, const Evaluation& e) {
  const std::vector<std::int64_t> rows = e.in[1].to_integers();
  const std::int64_t width = e.shape[1];
  for (const std::int64_t row : rows) INGOT_CHECK(row >= (op.distinct ? -1 : 0) && row < e.shape[0]);
  Tensor result = e.blank();
  if (!op.combine) {
    copy(e.in[0], result);
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      if (rows[i] < 0) continue;
      read_elements(e.in[2], i * width, width, e.dtype,
                    result.data_as<char>() + rows[i] * width * size_of(e.dtype));
    }
    return result;
  }
  with_wide_type(e.dtype, [&]<class T>(T) {
    std::vector<T> data = read<T>(e.in[0], 0, result.elements());
    const std::vector<T> updates = read<T>(e.in[2], 0, e.in[2].elements());
    for (std::int64_t i = 0; i < std::ssize(updates); ++i) {
      T& element = data[rows[i / width] * width + i % width];
      element = combined(*op.combine, element, updates[i]);
    }
    write(result, 0, data);
  });
  return result;
}

std::vector<Tensor> compute(const op::Update&, const Evaluation& e) {
  std::vector<std::int64_t> rows = e.in[1].to_integers();
  const std::int64_t width = e.in[2].shape()[1];
  const auto row_bytes = static_cast<std::int64_t>(width * size_of(e.dtype));
  const Tensor result = e.blank();
  const Tensor replaced = Tensor::zeros(e.dtype, e.in[2].shape());
  copy(e.in[0], result);
  std::vector<bool> is_written(result.elements() / width);
  for (auto i = std::ssize(rows) - 1; i >= 0; --i) {
    INGOT_CHECK(rows[i] >= -1 && rows[i] < std::ssize(is_written));
    if (rows[i] < 0 || is_written[rows[i]]) {
      rows[i] = -1;
      continue;
    }
    is_written[rows[i]] = true;
    read_elements(e.in[0], rows[i] * width, width, e.dtype, replaced.data_as<char>() + i * row_bytes);
    read_elements(e.in[2], i * width, width, e.dtype, result.data_as<char>() + rows[i] * row_bytes);
  }
  return {result, Tensor::from_integers(DType::i64, {std::ssize(rows)}, rows), replaced};
}

Tensor compute(const op::Pool& op, const Evaluation& e) {
  const Extents& shape = e.in[0].shape();
  std::vector<int> spatial(op.window.size());
  std::iota(spatial.begin(), spatial.end(), 2);
  const Rows planes(e.in[0], spatial);
  const auto runs = window_runs(op.window, {shape.begin() + 2, shape.end()},
                                {e.shape.begin() + 2, e.shape.end()}, e.bindings);
  const std::int64_t stride = op.window.empty() ? 1 : op.window.back().stride;
  Tensor result = e.blank();
  planes.for_each([&](std::int64_t plane) {
    with_wide_type(e.dtype, [&]<class T>(T) {
      const std::vector<T> x = planes.row<T>(plane);
      std::vector<T> y(result.elements() / planes.count, identity<T>(op.combine, e.dtype));
      for (const auto& element_runs : runs) {
        for (const WindowRun& run : element_runs) {
          for (std::int64_t i = 0; i < run.count; ++i) {
            y[run.position + i] = combined(op.combine, y[run.position + i], x[run.in_window + i * stride]);
          }
        }
      }
      write(result, plane * std::ssize(y), y);
    });
  });
  return result;
}

void softmax_in_place(std::span<double> scores, bool log) {
  double largest = identity_of(Combine::max);
  for (const double score : scores) largest = combined(Combine::max, largest, score);
  // The largest scores weigh 1 each, and would swamp the others in one sum.
  double lower = 0;
  double top = 0;
  for (double& score : scores) {
    score -= largest;
    const double weight = std::exp(score);
    (score < 0 ? lower : top) += weight;
    if (!log) score = weight;
  }
  const double total = lower + top;
  const double log_total = std::log1p(lower + (top - 1));
  for (double& score : scores) score = log ? score - log_total : score / total;
}

Tensor compute(const op::Softmax& op, const Evaluation& e) {
  return Rows(e.in[0], {op.axis}).mapped([&](std::vector<double>& row) { softmax_in_place(row, op.log); });
}

Tensor compute(const op::Normalize& op, const Evaluation& e) {
  return Rows(e.in[0], op.axes).mapped([&](std::vector<double>& row) {
    const auto length = static_cast<double>(row.size());
    const double mean = op.centered ? std::accumulate(row.begin(), row.end(), 0.0) / length : 0;
    double squares = 0;
    for (double& x : row) {
      x -= mean;
      squares += x * x;
    }
    const double deviation = std::sqrt(squares / length + op.epsilon);
    for (double& x : row) x /= deviation;
  });
}

std::vector<Tensor> compute(const op::Sort& op, const Evaluation& e) {
  const Rows rows(e.in[0], {e.in[0].rank() - 1});
  const std::int64_t keep = e.shape.back();
  const std::size_t size = size_of(e.dtype);
  const Tensor values = e.blank();
  const Tensor indices = Tensor::empty(DType::i64, e.shape);
  rows.for_each([&](std::int64_t row) {
    std::function<bool(std::int64_t, std::int64_t)> is_smaller;
    with_wide_type(e.dtype, [&]<class T>(T) {
      is_smaller = [x = rows.row<T>(row)](std::int64_t i, std::int64_t j) {
        return x[i] < x[j] || (is_nan(x[j]) && !is_nan(x[i]));
      };
    });
    std::vector<std::int64_t> order(rows.length);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::int64_t i, std::int64_t j) {
      return op.descending ? is_smaller(j, i) : is_smaller(i, j);
    });
    for (std::int64_t i = 0; i < keep; ++i) {
      indices.data_as<std::int64_t>()[row * keep + i] = order[i];
      std::memcpy(values.data_as<char>() + (row * keep + i) * size,
                  rows.moved.data_as<char>() + (row * rows.length + order[i]) * size, size);
    }
  });
  return {values, indices};
}

std::vector<Tensor> compute(const op::Compact&, const Evaluation& e) {
  const std::vector<std::int64_t> mask = e.in[0].to_integers();
  const Tensor positions = Tensor::zeros(DType::i64, e.shape);
  std::int64_t count = 0;
  for (std::int64_t i = 0; i < std::ssize(mask); ++i) {
    if (mask[i] != 0) positions.data_as<std::int64_t>()[count++] = i;
  }
  return {positions, Tensor::from_integers(DType::i64, {}, {&count, 1})};
}

Tensor compute(const op::Nms&, const Evaluation& e) {
  const std::int64_t classes = e.shape[1];
  const std::int64_t n = e.shape[2];
  std::vector<float> boxes(e.in[0].elements());
  read_elements(e.in[0], 0, e.in[0].elements(), DType::f32, boxes.data());
  const Rows orders(e.in[1], {2});
  const std::vector<std::int64_t> counts = e.in[2].to_integers();
  const std::int64_t limit = e.in[3].to_integers()[0];
  const double threshold = e.in[4].to_doubles()[0];
  Tensor result = Tensor::zeros(DType::boolean, e.shape);
  orders.for_each([&](std::int64_t row) {
    const std::vector<std::int64_t> order = orders.row<std::int64_t>(row);
    std::vector<const float*> kept;
    for (std::int64_t i = 0; i < std::min(counts[row], n) && std::ssize(kept) < limit; ++i) {
      const float* box = &boxes.at((row / classes * n + order[i]) * 4);
      const auto hides = [&](const float* other) { return intersection_over_union(box, other) > threshold; };
      if (std::ranges::any_of(kept, hides)) continue;
      kept.push_back(box);
      result.data_as<std::uint8_t>()[row * n + i] = 1;
    }
  });
  return result;
}

}  // namespace ingot::ref
