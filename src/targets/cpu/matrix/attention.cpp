// Flash attention. A task takes one block of a head's queries through the keys, a block at a time: a GEMM for
// the scores, an online softmax, and a GEMM into the output accumulators. The scores never leave the cache,
// and blocks of keys past a causal offset are skipped.
#include <omp.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/attention.h"
#include "targets/cpu/matrix/online_softmax.h"

namespace ingot::cpu {
namespace {

/// The operands of one head.
struct Head {
  Matrix q;
  Matrix k;
  Matrix v;
  std::optional<Matrix> mask;
  std::optional<Matrix> sink;
  Matrix out;
};

struct Sizes {
  std::int64_t keys;
  std::int64_t head_dim;
  std::int64_t value_dim;
  std::optional<std::int64_t> causal_offset;
};

/// Applies the mask and the causal rule around the online softmax. `T` is float or double.
template <class T>
class Attender {
 public:
  Attender(const op::Attention& op, const Sizes& sizes, const Arithmetic& arithmetic,
           const Routines& routines)
      : op_(op),
        sizes_(sizes),
        type_(arithmetic.accumulator),
        add_(find_map(routines, Fn::add, type_)),
        softmax_(sizes.head_dim, sizes.value_dim, arithmetic, routines) {}

  void run(const Head& head, std::int64_t first, std::int64_t count) {
    copy_matrix(head.q.from(first, 0), softmax_.queries(), count, sizes_.head_dim);
    softmax_.begin(count, op_.scale);
    std::int64_t seen = std::max<std::int64_t>(visible(first + count - 1), 0);
    // An added triangle does not hide a key that is not finite.
    if (op_.adds_causal_mask && !are_finite(head.k, seen)) seen = sizes_.keys;
    for (std::int64_t key = 0; key < seen; key += most_keys) {
      const Submatrix block{first, count, key, std::min(most_keys, seen - key)};
      softmax_.score(head.k.from(key, 0), block.columns);
      for (std::int64_t i = 0; op_.softcap != 0 && i < count; ++i)
        softmax_.cap(i, block.columns, static_cast<T>(op_.softcap));
      if (head.mask) apply_mask(*head.mask, block);
      for (std::int64_t i = 0; i < count; ++i) {
        const auto shown = std::clamp<std::int64_t>(visible(first + i) - key, 0, block.columns);
        for (std::int64_t j = shown; op_.adds_causal_mask && j < block.columns; ++j)
          softmax_.scores(i)[j] -= infinity;
        softmax_.weigh(i, op_.adds_causal_mask ? block.columns : shown, block.columns);
      }
      softmax_.accumulate(head.v.from(key, 0), block.columns);
    }
    T sink = 0;
    if (head.sink) copy_matrix(*head.sink, {type_, &sink}, 1, 1);
    for (std::int64_t i = 0; i < count; ++i) {
      if (head.sink) softmax_.add_sink(i, sink);
      const T sum = softmax_.row_sum(i);
      if (op_.zero_nan_rows ? !(sum > 0) : op_.zero_masked_rows && sum == 0) {
        softmax_.clear(i);
      } else {
        softmax_.normalize(i);
      }
    }
    copy_matrix(softmax_.results(), head.out.from(first, 0), count, sizes_.value_dim);
  }

 private:
  static constexpr T infinity = std::numeric_limits<T>::infinity();

  /// How many keys a query sees.
  std::int64_t visible(std::int64_t query) const {
    return sizes_.causal_offset ? std::min(sizes_.keys, query + *sizes_.causal_offset + 1) : sizes_.keys;
  }

  /// For the keys from `first` on.
  bool are_finite(const Matrix& keys, std::int64_t first) const {
    constexpr std::int64_t most_rows = 32;
    std::vector<T> elements(first < sizes_.keys ? most_rows * sizes_.head_dim : 0);
    T zero = 0;
    for (; first < sizes_.keys; first += most_rows) {
      const std::int64_t rows = std::min(most_rows, sizes_.keys - first);
      copy_matrix(keys.from(first, 0), {type_, elements.data(), sizes_.head_dim}, rows, sizes_.head_dim);
#pragma omp simd reduction(+ : zero)
      for (std::int64_t i = 0; i < rows * sizes_.head_dim; ++i) zero += elements[i] * 0;
    }
    return zero == 0;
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
            terms[key] = allowed[key] != 0 ? 0 : static_cast<T>(op_.fill);
        } else {
          copy_matrix(source, {type_, terms}, 1, block.columns);
        }
      }
      const Block scores{softmax_.scores(i)};
      add_({.in = {scores, {terms}}, .out = scores, .columns = block.columns});
      if (op_.replacing_limit) replace(softmax_.scores(i), terms, block.columns);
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

  const op::Attention& op_;
  const Sizes& sizes_;
  DType type_;
  Map add_;
  OnlineSoftmax<T> softmax_;
};

class Attention final : public Kernel {
 public:
  Attention(const Workshop& shop, const Step& step)
      : op_(std::get<op::Attention>(*step.op)),
        inputs_(step.inputs),
        extras_(extras_of(op_, inputs_)),
        out_(step.outputs[0]),
        routines_(shop.routines),
        arithmetic_(out_.dtype, shop.routines) {
    if (extras_.sinks) sinks_ = reshaped(*extras_.sinks, {extras_.sinks->shape[0], 1, 1});
  }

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
        if (extras_.mask) head.mask = matrix_at(frame, *extras_.mask, number);
        if (sinks_) head.sink = matrix_at(frame, *sinks_, number % frame(q.shape[1]));
        const std::int64_t first = task % blocks * height;
        attender.run(head, first, std::min(height, queries - first));
      }
    });
  }

  op::Attention op_;
  std::vector<View> inputs_;
  AttentionExtras<View> extras_;
  /// As a matrix of one element for each head.
  std::optional<View> sinks_;
  View out_;
  const Routines& routines_;
  Arithmetic arithmetic_;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(Workshop& shop, Step& step) {
  return std::make_unique<Attention>(shop, step);
}

}  // namespace ingot::cpu
