// Threads take whole bags. Rows lie anywhere in a table that no cache holds, so each is prefetched a few
// indices ahead of its turn.
#include "targets/cpu/loops/embedding_bag.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/blocks.h"
#include "targets/cpu/loops/maps.h"

namespace ingot::cpu {
namespace {

using Bag = op::EmbeddingBag;

/// Indices, offsets or weights. A vector is a matrix of one row.
Matrix matrix_of(const Frame& frame, const View& view) {
  return {view.dtype, frame.data(view), view.rank() == 2 ? frame(view.strides[0]) : 0,
          frame(view.strides.back())};
}

std::int64_t integer_at(const Matrix& integers, std::int64_t row, std::int64_t column) {
  const std::int64_t place = row * integers.row_stride + column * integers.column_stride;
  return integers.dtype == DType::i32 ? static_cast<const std::int32_t*>(integers.data)[place]
                                      : static_cast<const std::int64_t*>(integers.data)[place];
}

class EmbeddingBag final : public Kernel {
 public:
  EmbeddingBag(const Workshop& shop, const Step& step)
      : op_(std::get<Bag>(*step.op)),
        node_(step.name),
        in_(step.inputs),
        out_(step.outputs[0]),
        held_(held_type(out_.dtype)),
        combine_(find_map(shop.routines, op_.mode == Bag::Mode::max ? Fn::max : Fn::add, held_)),
        multiply_(find_map(shop.routines, Fn::mul, held_)),
        divide_(find_map(shop.routines, Fn::div, held_)) {}

  std::string name() const override { return name_of(op_); }

  void run(const Frame& frame) const override {
    constexpr std::int64_t elements_per_task = 1 << 14;
    const std::int64_t bags = frame(out_.shape[0]);
    const std::int64_t per_bag = (frame(product(in_[1].shape)) / bags + 1) * frame(out_.shape[1]);
    parallel_for(bags, divide_up(elements_per_task, per_bag),
                 [&](std::int64_t begin, std::int64_t end) { pool(frame, begin, end); });
  }

 private:
  /// The positions of a bag's indices. `length` is that of their last axis.
  std::pair<std::int64_t, std::int64_t> range_of(const Matrix& offsets, std::int64_t bag, bool is_last,
                                                 std::int64_t length) const {
    if (op_.offsets == Bag::Offsets::none) return {0, length};
    const std::int64_t first = integer_at(offsets, 0, bag);
    const std::int64_t end =
        is_last && op_.offsets == Bag::Offsets::starts ? length : integer_at(offsets, 0, bag + 1);
    if (first < 0 || first > end || end > length)
      fail<InputError>("node '{}': the offsets {} and {} are no range of the {} indices", node_, first, end,
                       length);
    return {first, end};
  }

  void pool(const Frame& frame, std::int64_t first_bag, std::int64_t end_bag) const {
    constexpr std::int64_t rows_ahead = 8;
    const Matrix table = matrix_of(frame, in_[0]);
    const Matrix indices = matrix_of(frame, in_[1]);
    const Matrix offsets = op_.offsets != Bag::Offsets::none ? matrix_of(frame, in_[2]) : Matrix();
    const Matrix weights = matrix_of(frame, in_.back());
    const Matrix out = matrix_of(frame, out_);
    const std::int64_t rows = frame(in_[0].shape[0]);
    const std::int64_t width = frame(out_.shape[1]);
    const std::int64_t bags = frame(out_.shape[0]);
    const std::int64_t length = frame(in_[1].shape.back());
    void* const total =
        working_memory(Purpose::rows, (2 * width + 1) * static_cast<std::int64_t>(size_of(held_)));
    void* const converted = advance(total, held_, width);
    const Block factor = {.data = advance(total, held_, 2 * width), .repeats = true};

    for (std::int64_t bag = first_bag; bag < end_bag; ++bag) {
      const auto [first, end] = range_of(offsets, bag, bag + 1 == bags, length);
      std::int64_t count = 0;
      for (std::int64_t i = first; i < end; ++i) {
        const std::int64_t later_bag = bag + (in_[1].rank() == 2 ? (i + rows_ahead) / length : 0);
        if (later_bag < end_bag)
          prefetch(table, rows, width, integer_at(indices, later_bag, (i + rows_ahead) % length));
        const std::int64_t given = integer_at(indices, bag, i);
        const std::int64_t index = op_.wraps && given < 0 ? given + rows : given;
        if (index < 0 || index >= rows)
          fail<InputError>("node '{}': the index {} is out of range for a table of {} rows", node_, given,
                           rows);
        if (index == op_.padding) continue;
        void* row = table.from(index, 0).data;
        if (count == 0 || table.dtype != held_ || op_.has_weights) {
          void* const copy = count == 0 ? total : converted;
          convert(table.dtype, std::exchange(row, copy), held_, copy, width);
        }
        if (op_.has_weights) {
          convert(weights.dtype, weights.from(bag, i).data, held_, factor.data, 1);
          multiply_({.in = {{row}, factor}, .out = {row}, .columns = width});
        }
        if (count++ > 0) combine_({.in = {{total}, {row}}, .out = {total}, .columns = width});
      }
      if (count == 0) fill_with_identity(Combine::sum, held_, total, width);
      if (count > 1 && op_.mode == Bag::Mode::mean) {
        convert(DType::i64, &count, held_, factor.data, 1);
        divide_({.in = {{total}, factor}, .out = {total}, .columns = width});
      }
      convert(held_, total, out.dtype, out.from(bag, 0).data, width);
    }
  }

  static void prefetch(const Matrix& table, std::int64_t rows, std::int64_t width, std::int64_t index) {
    constexpr std::int64_t line = 64;
    if (index < 0 || index >= rows) return;
    const std::byte* const end = advance(table.from(index, 0).data, table.dtype, width);
    for (const std::byte* byte = advance(end, table.dtype, -width); byte < end; byte += line)
      __builtin_prefetch(byte);
  }

  Bag op_;
  std::string node_;
  std::vector<View> in_;
  View out_;
  DType held_;
  Map combine_;
  Map multiply_;
  Map divide_;
};

}  // namespace

std::unique_ptr<Kernel> make_embedding_bag(const Workshop& shop, const Step& step) {
  return std::make_unique<EmbeddingBag>(shop, step);
}

}  // namespace ingot::cpu
