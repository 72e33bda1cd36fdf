// Flash attention. A task takes one block of a head's queries through the keys, a block at a time: a GEMM for
// the scores, an online softmax, and a GEMM into the output accumulators. The scores never leave the cache,
// and blocks of keys past a causal offset are skipped.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/loops/maps.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {
namespace {

// A block's scores take a quarter of a 512 KiB cache.
constexpr std::int64_t most_queries = 132;
constexpr std::int64_t most_keys = 256;

/// The operands of one head.
struct Head {
  Matrix q;
  Matrix k;
  Matrix v;
  std::optional<Matrix> mask;
  Matrix out;
};

struct Sizes {
  std::int64_t keys;
  std::int64_t head_dim;
  std::int64_t value_dim;
  std::optional<std::int64_t> causal_offset;
};

/// The online softmax: keeps each query's largest score so far, and its row sum and accumulators relative to
/// that, rescaling them when it rises. `T` is float or double.
template <class T>
class Attender {
 public:
  Attender(const op::Attention& op, const Sizes& sizes, const Arithmetic& arithmetic,
           const Routines& routines)
      : op_(op),
        sizes_(sizes),
        arithmetic_(arithmetic),
        routines_(routines),
        add_(find_map(routines, Fn::add, type())),
        scale_(find_map(routines, Fn::mul, type())) {
    const auto room = [&](Purpose purpose, std::int64_t rows, std::int64_t columns) {
      const std::int64_t stride = round_up(columns, arithmetic.panel_width) + 16;
      return Matrix{type(), working_memory(purpose, rows * stride * sizeof(T)), stride};
    };
    queries_ = room(Purpose::rows, most_queries, sizes.head_dim);
    scores_ = room(Purpose::scores, most_queries, most_keys);
    accumulators_ = room(Purpose::accumulators, most_queries, sizes.value_dim);
    panel_ = room(Purpose::panel, std::max(sizes.head_dim, most_keys), 1).data;
  }

  void run(const Head& head, std::int64_t first, std::int64_t count) {
    copy_matrix(head.q.from(first, 0), queries_, count, sizes_.head_dim);
    for (std::int64_t i = 0; i < count; ++i) {
      scale(queries_, i, sizes_.head_dim, static_cast<T>(op_.scale));
      std::fill_n(row(accumulators_, i), accumulators_.row_stride, T{0});
      row_max_[i] = -infinity;
      row_sum_[i] = 0;
    }
    const std::int64_t seen = visible(first + count - 1);
    for (std::int64_t key = 0; key < seen; key += most_keys) {
      const Submatrix block{first, count, key, std::min(most_keys, seen - key)};
      multiply(queries_, count, head.k.from(key, 0).transposed(), sizes_.head_dim, block.columns, scores_,
               false);
      if (head.mask) apply_mask(*head.mask, block);
      for (std::int64_t i = 0; i < count; ++i)
        weigh(i, std::clamp<std::int64_t>(visible(first + i) - key, 0, block.columns), block.columns);
      multiply(scores_, count, head.v.from(key, 0), block.columns, sizes_.value_dim, accumulators_, true);
    }
    for (std::int64_t i = 0; i < count; ++i) {
      if (op_.zero_nan_rows ? !(row_sum_[i] > 0) : op_.zero_masked_rows && row_sum_[i] == 0) {
        std::fill_n(row(accumulators_, i), sizes_.value_dim, T{0});
      } else {
        scale(accumulators_, i, sizes_.value_dim, 1 / row_sum_[i]);
      }
    }
    copy_matrix(accumulators_, head.out.from(first, 0), count, sizes_.value_dim);
  }

 private:
  static constexpr T infinity = std::numeric_limits<T>::infinity();

  DType type() const { return arithmetic_.accumulator; }
  static T* row(const Matrix& matrix, std::int64_t i) {
    return static_cast<T*>(matrix.data) + i * matrix.row_stride;
  }

  /// How many keys a query sees.
  std::int64_t visible(std::int64_t query) const {
    return sizes_.causal_offset ? std::min(sizes_.keys, query + *sizes_.causal_offset + 1) : sizes_.keys;
  }

  void scale(const Matrix& matrix, std::int64_t i, std::int64_t count, T factor) const {
    const Block values{row(matrix, i)};
    scale_({.in = {values, {&factor, 0, true}}, .out = values, .columns = count});
  }

  void multiply(const Matrix& a, std::int64_t m, const Matrix& b, std::int64_t k, std::int64_t n,
                const Matrix& out, bool accumulates) const {
    const std::int64_t width = arithmetic_.panel_width;
    for (std::int64_t column = 0; column < n; column += width) {
      const std::int64_t count = std::min(width, n - column);
      pack_panel(arithmetic_, b.from(0, column), k, count, panel_);
      T* accumulators = row(out, 0) + column;
      arithmetic_.multiply({.a = a.data,
                            .a_stride = a.row_stride,
                            .b = panel_,
                            .out = accumulators,
                            .out_stride = out.row_stride,
                            .m = m,
                            .n = round_up(count, arithmetic_.lanes),
                            .k = k,
                            .initial = accumulates ? accumulators : nullptr,
                            .initial_stride = out.row_stride});
    }
  }

  void apply_mask(const Matrix& mask, const Submatrix& block) const {
    T terms[most_keys];
    for (std::int64_t i = 0; i < block.rows; ++i) {
      if (i == 0 || mask.row_stride != 0) {
        const Matrix source = mask.from(block.row + i, block.column);
        if (mask.dtype == DType::boolean) {
          std::uint8_t allowed[most_keys];
          copy_matrix(source, {DType::boolean, allowed}, 1, block.columns);
#pragma omp simd
          for (std::int64_t key = 0; key < block.columns; ++key)
            terms[key] = allowed[key] != 0 ? 0 : -infinity;
        } else {
          copy_matrix(source, {type(), terms}, 1, block.columns);
        }
      }
      const Block scores{row(scores_, i)};
      add_({.in = {scores, {terms}}, .out = scores, .columns = block.columns});
      if (op_.replacing_limit) replace(row(scores_, i), terms, block.columns);
    }
  }

  void replace(T* scores, const T* terms, std::int64_t count) const {
    const auto limit = static_cast<T>(op_.replacing_limit.value_or(0));
#pragma omp simd
    for (std::int64_t key = 0; key < count; ++key) {
      const T term = terms[key];
      const T score = scores[key];
      scores[key] = term <= limit ? term : score;
    }
  }

  /// Turns the first `seen` of a query's `count` scores into weights, and the others into zeros.
  void weigh(std::int64_t i, std::int64_t seen, std::int64_t count) {
    T* scores = row(scores_, i);
    const std::int64_t padded = round_up(count, arithmetic_.lanes);
    std::fill(scores + seen, scores + padded, -infinity);
    // A NaN score may be passed over here, since it spoils the total anyway.
    const T largest = std::max(row_max_[i], largest_of(scores, padded));
    const T shift = largest == -infinity ? 0 : largest;
    if (largest > row_max_[i] && row_max_[i] > -infinity) {
      const T factor = std::exp(row_max_[i] - largest);
      scale(accumulators_, i, sizes_.value_dim, factor);
      row_sum_[i] *= factor;
    }
    row_sum_[i] += exponentiate(scores, padded, shift);
    row_max_[i] = largest;
  }

  float largest_of(const float* x, std::int64_t count) const {
    return routines_.reduce(Combine::max, x, count);
  }
  double largest_of(const double* x, std::int64_t count) const { return *std::max_element(x, x + count); }

  float exponentiate(float* x, std::int64_t count, float shift) const {
    return routines_.exponentiate(x, count, shift);
  }
  double exponentiate(double* x, std::int64_t count, double shift) const {
    double total = 0;
    for (std::int64_t i = 0; i < count; ++i) total += x[i] = std::exp(x[i] - shift);
    return total;
  }

  const op::Attention& op_;
  const Sizes& sizes_;
  const Arithmetic& arithmetic_;
  const Routines& routines_;
  Map add_;
  Map scale_;
  Matrix queries_;
  Matrix scores_;
  Matrix accumulators_;
  void* panel_;
  T row_max_[most_queries];
  T row_sum_[most_queries];
};

class Attention final : public Kernel {
 public:
  Attention(const Workshop& shop, const Step& step)
      : op_(std::get<op::Attention>(*step.op)),
        inputs_(step.inputs),
        out_(step.outputs[0]),
        routines_(shop.routines),
        arithmetic_(out_.dtype, shop.routines) {}

  std::string name() const override { return "attention"; }

  void run(const Frame& frame) const override {
    const View& q = inputs_[0];
    Sizes sizes{frame(inputs_[1].shape[2]), frame(q.shape[3]), frame(out_.shape[3])};
    if (op_.causal_offset) sizes.causal_offset = frame(*op_.causal_offset);
    if (arithmetic_.accumulator == DType::f64) {
      run_as<double>(frame, sizes);
    } else {
      run_as<float>(frame, sizes);
    }
  }

 private:
  template <class T>
  void run_as(const Frame& frame, const Sizes& sizes) const {
    const View& q = inputs_[0];
    const std::int64_t heads = frame(q.shape[0]) * frame(q.shape[1]);
    const std::int64_t sharing = frame(q.shape[1]) / frame(inputs_[1].shape[1]);
    const std::int64_t queries = frame(q.shape[2]);
    // Every block packs the keys anew, so blocks shrink only to give each thread a few. Under a causal mask
    // their ends decide how sums are grouped, so there the shape alone chooses.
    const std::int64_t threads = sizes.causal_offset ? 1 : omp_get_max_threads();
    const std::int64_t wanted =
        std::clamp<std::int64_t>(queries * heads / (3 * threads), most_queries / 4, most_queries);
    const std::int64_t height =
        round_up(divide_up(queries, divide_up(queries, wanted)), arithmetic_.panel_rows);
    const std::int64_t blocks = divide_up(queries, height);

    const std::int64_t grain = divide_up(1 << 18, height * sizes.keys * (sizes.head_dim + sizes.value_dim));
    parallel_for(heads * blocks, grain, [&](std::int64_t begin, std::int64_t end) {
      Attender<T> attender(op_, sizes, arithmetic_, routines_);
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t number = task / blocks;
        Head head{.q = matrix_at(frame, q, number),
                  .k = matrix_at(frame, inputs_[1], number / sharing),
                  .v = matrix_at(frame, inputs_[2], number / sharing),
                  .out = matrix_at(frame, out_, number)};
        if (inputs_.size() > 3) head.mask = matrix_at(frame, inputs_[3], number);
        const std::int64_t first = task % blocks * height;
        attender.run(head, first, std::min(height, queries - first));
      }
    });
  }

  op::Attention op_;
  std::vector<View> inputs_;
  View out_;
  const Routines& routines_;
  Arithmetic arithmetic_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(Workshop& shop, Step& step) {
  return std::make_unique<Attention>(shop, step);
}

}  // namespace ingot::cpu
