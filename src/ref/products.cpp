#include <algorithm>
#include <cmath>
#include <map>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/attention.h"
#include "ir/matmul.h"
#include "ref/numbers.h"
#include "ref/primitives.h"
#include "ref/score_function.h"

namespace ingot::ref {
namespace {

template <class T>
std::vector<T> read_all(const Tensor& tensor) {
  return read<T>(tensor.dense(), 0, tensor.elements());
}

void for_each_index(std::int64_t count, std::int64_t work_each,
                    const std::function<void(std::int64_t)>& body) {
  constexpr std::int64_t work_per_task = 1 << 17;
  parallel_for(count, divide_up(work_per_task, work_each + 1), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i);
  });
}

template <class T>
void add_multiple(T* sums, T factor, const T* values, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
}

template <class T>
T dot(const T* a, const T* b, std::int64_t count) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// Integers of either sign multiply and add as uint64, which wraps.
template <class T>
Tensor matmul(const Evaluation& e) {
  constexpr std::int64_t rows_at_once = 8;
  Tensor result = e.blank();
  const std::vector<T> a = read_all<T>(e.in[0]);
  const std::vector<T> b = read_all<T>(e.in[1]);
  const std::int64_t k = e.in[0].shape().back();
  const std::int64_t n = e.shape.back();
  const std::int64_t all_rows = result.elements() / n;
  const std::int64_t m = e.in[1].rank() == 2 ? all_rows : e.shape[e.shape.size() - 2];
  const std::int64_t blocks = divide_up(m, rows_at_once);
  for_each_index(all_rows / m * blocks, rows_at_once * k * n, [&](std::int64_t task) {
    const std::int64_t batch = task / blocks;
    const std::int64_t rows = std::min(rows_at_once, m - task % blocks * rows_at_once);
    const std::int64_t first = batch * m + task % blocks * rows_at_once;
    std::vector<T> sums(rows * n);
    for (std::int64_t j = 0; j < k; ++j) {
      for (std::int64_t row = 0; row < rows; ++row) {
        add_multiple(&sums[row * n], a[(first + row) * k + j], &b[(batch * k + j) * n], n);
      }
    }
    write(result, first * n, sums);
  });
  return result;
}

/// The weights of one column of a GroupedMatMul's matrix, or of an encoded MatMul's only one.
template <class T>
std::vector<T> column_of_weights(const Evaluation& e, std::int64_t matrix, std::int64_t column) {
  const std::int64_t k = e.in[0].shape().back();
  const auto line = [&](int operand, int axis, std::int64_t position) {
    const Tensor& whole = e.in[operand];
    const int first = whole.rank() - 2;
    const int along = first + 1 - axis;
    return whole.strided({whole.shape()[along]}, {whole.strides()[along]},
                         matrix * whole.strides()[0] + position * whole.strides()[first + axis]);
  };
  const WeightEncoding* encoding = weight_encoding(e.node.op);
  if (encoding == nullptr) return read_all<T>(line(1, 1, column));

  const std::vector<std::uint64_t> bytes = read_all<std::uint64_t>(line(1, 0, column));
  const int bits = bits_of(encoding->code);
  const Tensor codes = Tensor::empty(encoding->code, {k});
  for (std::int64_t j = 0; j < k; ++j)
    codes.data_as<std::uint8_t>()[j] = (bytes[j * bits / 8] >> (j * bits % 8)) & ((1U << bits) - 1);
  const std::vector<T> scales = read_all<T>(line(2, 0, column / encoding->group_n));
  const std::vector<T> zeros = encoding->has_zeros ? read_all<T>(line(3, 0, column / encoding->group_n))
                                                   : std::vector<T>(scales.size(), encoding->zero);
  std::vector<T> weights = read_all<T>(codes);
  for (std::int64_t j = 0; j < k; ++j)
    weights[j] = (weights[j] - zeros[j / encoding->group_k]) * scales[j / encoding->group_k];
  return weights;
}

/// Multiplies each row by the matrix that `indices` gives it, a column at a time.
template <class T>
Tensor matmul_by_columns(const Evaluation& e, const std::vector<std::int64_t>& indices) {
  const std::vector<T> a = read_all<T>(e.in[0]);
  const std::int64_t k = e.in[0].shape().back();
  const std::int64_t n = e.shape.back();
  std::map<std::int64_t, std::vector<std::int64_t>> rows_by_matrix;
  for (std::int64_t row = 0; row < std::ssize(indices); ++row) rows_by_matrix[indices[row]].push_back(row);
  std::vector<T> y(std::ssize(indices) * n);
  for_each_index(n, std::ssize(indices) * k, [&](std::int64_t column) {
    for (const auto& [matrix, rows] : rows_by_matrix) {
      INGOT_CHECK(matrix >= 0 && matrix < e.in[1].shape()[0]);
      const std::vector<T> weights = column_of_weights<T>(e, matrix, column);
      for (const std::int64_t row : rows) y[row * n + column] = dot(a.data() + row * k, weights.data(), k);
    }
  });
  Tensor result = e.blank();
  write(result, 0, y);
  return result;
}

template <class T>
Tensor convolve(const op::Conv& op, const Evaluation& e) {
  Tensor result = e.blank();
  const Extents& x_shape = e.in[0].shape();
  const Extents x_plane(x_shape.begin() + 2, x_shape.end());
  const Extents y_plane(e.shape.begin() + 2, e.shape.end());
  const auto runs = op.transposed ? window_runs(op.window, y_plane, x_plane, e.bindings)
                                  : window_runs(op.window, x_plane, y_plane, e.bindings);
  const std::vector<T> x = read_all<T>(e.in[0]);
  const std::vector<T> w = read_all<T>(e.in[1]);
  const std::int64_t outputs = e.shape[1];
  const std::int64_t inputs = e.in[1].shape()[1];
  const std::int64_t x_size = row_major_strides(x_shape)[1];
  const std::int64_t y_size = result.strides()[1];
  const std::int64_t stride = op.window.back().stride;
  for_each_index(e.shape[0] * outputs, y_size * inputs * std::ssize(runs), [&](std::int64_t plane) {
    const std::int64_t output = plane % outputs;
    const std::int64_t first_input = plane / outputs * x_shape[1] + output / (outputs / op.groups) * inputs;
    const T* weight = w.data() + output * inputs * std::ssize(runs);
    std::vector<T> y(y_size);
    for (std::int64_t input = first_input; input < first_input + inputs; ++input) {
      const T* from = x.data() + input * x_size;
      for (const auto& element_runs : runs) {
        const T factor = *weight++;
        for (const auto [in_window, position, count] : element_runs) {
          if (op.transposed) {
            for (std::int64_t i = 0; i < count; ++i) y[in_window + i * stride] += factor * from[position + i];
          } else if (stride == 1) {
            add_multiple(&y[position], factor, from + in_window, count);
          } else {
            for (std::int64_t i = 0; i < count; ++i) y[position + i] += factor * from[in_window + i * stride];
          }
        }
      }
    }
    write(result, plane * y_size, y);
  });
  return result;
}

/// For one row of an attention's scores.
void apply_biases_and_mask(const op::Attention& op, const AttentionExtras<Tensor>& extras, std::int64_t row,
                           std::vector<double>& scores) {
  const auto row_of = [&](const std::optional<Tensor>& term) {
    if (!term) return std::vector<double>(scores.size());
    const std::int64_t length = term->shape().back();
    return read<double>(*term, row * length % term->elements(), length);
  };
  const std::vector<double> mask = row_of(extras.mask);
  const std::vector<double> biases = row_of(extras.bias);
  const std::vector<double> row_biases = row_of(extras.row_bias);
  const std::vector<double> column_biases = row_of(extras.column_bias);
  const DType type = extras.mask ? extras.mask->dtype() : DType::f32;
  for (std::size_t j = 0; j < scores.size(); ++j) {
    double bias = biases[j] + row_biases[j / column_biases.size()] + column_biases[j % column_biases.size()];
    double element = mask[type == DType::u32 ? j / keys_per_word : j];
    if (type == DType::u32) element = static_cast<std::uint32_t>(element) >> j % keys_per_word & 1;
    if (!is_float(type)) {
      if (element == 0 && op.fill_replaces_bias) bias = 0;
      element = element != 0 ? 0 : op.fill;
    }
    const bool replaces = extras.mask && op.replacing_limit && element <= *op.replacing_limit;
    scores[j] = replaces ? element : scores[j] + bias + element;
  }
}

}  // namespace

std::vector<std::vector<WindowRun>> window_runs(const std::vector<WindowAxis>& window, const Extents& covered,
                                                const Extents& positions, Bindings bindings) {
  std::vector<std::vector<WindowRun>> runs = {{{0, 0, 1}}};
  for (std::size_t axis = 0; axis < window.size(); ++axis) {
    const WindowAxis& along = window[axis];
    const bool is_last = axis + 1 == window.size();
    const std::int64_t pad = along.pad.evaluate(bindings);
    std::vector<std::vector<WindowRun>> longer;
    for (const auto& outer_runs : runs) {
      for (std::int64_t k = 0; k < along.size; ++k) {
        std::vector<WindowRun>& list = longer.emplace_back();
        for (const WindowRun& outer : outer_runs) {
          for (std::int64_t place = 0; place < positions[axis]; ++place) {
            const std::int64_t at = place * along.stride + k * along.dilation - pad;
            if (at < 0 || at >= covered[axis]) continue;
            const WindowRun next = {outer.in_window * covered[axis] + at,
                                    outer.position * positions[axis] + place, 1};
            if (is_last && !list.empty() && list.back().position + list.back().count == next.position &&
                list.back().in_window + list.back().count * along.stride == next.in_window) {
              ++list.back().count;
            } else {
              list.push_back(next);
            }
          }
        }
      }
    }
    runs = std::move(longer);
  }
  return runs;
}

Tensor compute(const op::MatMul& op, const Evaluation& e) {
  if (op.encoding)
    return matmul_by_columns<double>(e,
                                     std::vector<std::int64_t>(e.in[0].elements() / e.in[0].shape().back()));
  return is_float(e.dtype) ? matmul<double>(e) : matmul<std::uint64_t>(e);
}

Tensor compute(const op::Conv& op, const Evaluation& e) {
  return is_float(e.dtype) ? convolve<double>(op, e) : convolve<std::uint64_t>(op, e);
}

Tensor compute(const op::GroupedMatMul&, const Evaluation& e) {
  const std::vector<std::int64_t> indices = e.in.back().to_integers();
  return is_float(e.dtype) ? matmul_by_columns<double>(e, indices)
                           : matmul_by_columns<std::uint64_t>(e, indices);
}

Tensor compute(const op::Attention& op, const Evaluation& e) {
  const double minus_infinity = identity_of(Combine::max);
  const std::vector<double> q = read_all<double>(e.in[0]);
  const std::vector<double> k = read_all<double>(e.in[1]);
  const std::vector<double> v = read_all<double>(e.in[2]);
  const std::int64_t queries = e.shape[2];
  const std::int64_t keys = e.in[1].shape()[2];
  const std::int64_t head_dim = e.in[0].shape()[3];
  const std::int64_t width = e.shape[3];
  const std::int64_t heads_per_key_head = e.shape[1] / e.in[1].shape()[1];
  const std::int64_t reach = op.causal_offset ? op.causal_offset->evaluate(e.bindings) : keys;
  auto extras = extras_of(op, std::vector<Tensor>(e.in.begin(), e.in.end()));
  Tensor result = e.blank();
  const auto first_key_of = [&](std::int64_t row) { return row / queries / heads_per_key_head * keys; };
  const auto scores_of = [&](std::int64_t row) {
    std::vector<double> scores(keys);
    for (std::int64_t j = 0; j < keys; ++j) {
      const double* key = k.data() + (first_key_of(row) + j) * head_dim;
      scores[j] = op.scale * dot(q.data() + row * head_dim, key, head_dim);
      if (op.softcap != 0) scores[j] = op.softcap * std::tanh(scores[j] / op.softcap);
    }
    return scores;
  };
  Tensor changed;
  if (!op.function.values.empty()) {
    Tensor all = Tensor::empty(DType::f32, {e.shape[0], e.shape[1], queries, keys});
    for_each_index(result.elements() / width, keys * head_dim,
                   [&](std::int64_t row) { write(all, row * keys, scores_of(row)); });
    const std::vector<Tensor> values = evaluate_score_function(op.function, all, extras.terms);
    changed = values[0].dense();
    if (op.function.bias >= 0) extras.bias = values[1].dense();
  }
  for_each_index(result.elements() / width, keys * head_dim, [&](std::int64_t row) {
    const std::int64_t first_key = first_key_of(row);
    std::vector<double> scores = changed.defined() ? read<double>(changed, row * keys, keys) : scores_of(row);
    apply_biases_and_mask(op, extras, row, scores);
    for (std::int64_t j = std::max<std::int64_t>(row % queries + reach + 1, 0); j < keys; ++j)
      scores[j] = op.adds_causal_mask ? scores[j] + minus_infinity : minus_infinity;
    if (extras.sinks) scores.push_back(read<double>(*extras.sinks, row / queries % e.shape[1], 1)[0]);
    std::vector<double> y(width);
    const bool is_masked = std::ranges::count(scores, minus_infinity) == std::ssize(scores);
    softmax_in_place(scores, /*log=*/false);
    if (!(op.zero_masked_rows && is_masked) && !(op.zero_nan_rows && std::isnan(scores[0]))) {
      for (std::int64_t j = 0; j < keys; ++j) {
        add_multiple(y.data(), scores[j], &v[(first_key + j) * width], width);
      }
    }
    write(result, row * width, y);
  });
  return result;
}

Tensor compute(const op::PagedAttention& op, const Evaluation& e) {
  const std::vector<std::int64_t> sequences = e.in[3].to_integers();
  const std::vector<std::int64_t> positions = e.in[4].to_integers();
  const std::vector<std::int64_t> table = op.has_table ? e.in[5].to_integers() : std::vector<std::int64_t>();
  const std::vector<double> sinks = op.has_sinks ? e.in.back().to_doubles() : std::vector<double>();
  const Extents& pages = e.in[1].shape();
  const std::int64_t heads = e.shape[1];
  const std::int64_t width = e.shape[2];
  Tensor result = e.blank();
  for_each_index(result.elements() / width, pages[2] * pages[3], [&](std::int64_t row) {
    const std::int64_t sequence = sequences[row / heads];
    const std::int64_t end = positions[row / heads] + 1;
    const std::int64_t begin = op.sliding_window > 0 ? std::max<std::int64_t>(end - op.sliding_window, 0) : 0;
    const auto cached = [&](int operand, std::int64_t key) {
      const std::int64_t page =
          op.has_table ? table[sequence * e.in[5].shape()[1] + key / pages[2]] : sequence;
      const std::int64_t slot =
          (page * pages[1] + row % heads / (heads / pages[1])) * pages[2] + key % pages[2];
      return read<double>(e.in[operand], slot * e.in[operand].shape()[3], e.in[operand].shape()[3]);
    };
    const std::vector<double> q = read<double>(e.in[0], row * pages[3], pages[3]);
    std::vector<double> scores;
    for (std::int64_t key = begin; key < end; ++key) {
      const double score = op.scale * dot(q.data(), cached(1, key).data(), pages[3]);
      scores.push_back(op.softcap != 0 ? op.softcap * std::tanh(score / op.softcap) : score);
    }
    if (op.has_sinks) scores.push_back(sinks[row % heads]);
    softmax_in_place(scores, /*log=*/false);
    std::vector<double> y(width);
    for (std::int64_t key = begin; key < end; ++key)
      add_multiple(y.data(), scores[key - begin], cached(2, key).data(), width);
    write(result, row * width, y);
  });
  return result;
}

}  // namespace ingot::ref
