// MatMul and GroupedMatMul over gemm.h. If all of a MatMul's batches share B, they fold into M where strides
// allow. A GroupedMatMul sorts its rows by their matrices, and makes a batch of each matrix that has any.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ir/matmul.h"
#include "targets/cpu/matrix/encoded_panels.h"
#include "targets/cpu/matrix/gemm.h"
#include "targets/cpu/matrix/rounded_rows.h"

namespace ingot::cpu {
namespace {

/// `a` as one tall matrix, if its strides allow that.
View stacked(const View& a) {
  return reshaped(a, {product(std::span(a.shape).first(a.rank() - 1)), a.shape.back()}).value_or(a);
}

class MatMul : public Kernel {
 public:
  MatMul(Workshop& shop, Step& step, View a)
      : a_(std::move(a)),
        n_(step.fused.shape.back()),
        encoding_(weight_encoding(*step.op) != nullptr ? text(", {} weights", weight_encoding(*step.op)->code)
                                                       : ""),
        rounded_(rounds_activations(step, shop.routines) ? std::make_unique<RoundedRows>(shop, step)
                                                         : nullptr),
        arithmetic_(rounded_ ? Arithmetic::for_rounded_rows(shop.routines)
                             : Arithmetic(a_.dtype, encoding_.empty() ? step.inputs[1].dtype : a_.dtype,
                                          shop.routines)),
        b_(encoding_.empty() ? make_panels(shop, step.inputs[1], arithmetic_)
                             : make_encoded_panels(shop, step, arithmetic_)),
        epilogue_(step.fused, static_cast<int>(step.fused.shape.size()) - 1, shop.routines) {}

  std::string name() const override { return "matmul" + encoding_ + (rounded_ ? ", int8 activations" : ""); }

  void run(const Frame& frame) const override {
    Gemm gemm = prepared(frame);
    gemm.m = frame(a_.shape.end()[-2]);
    for (int axis = 0; axis < a_.rank() - 2; ++axis) gemm.batches *= frame(a_.shape[axis]);
    if (rounded_) {
      rounded_->fill(
          frame, [&](std::int64_t row) { return matrix_at(frame, a_, row / gemm.m).from(row % gemm.m, 0); });
    }
    gemm.a = [&](std::int64_t batch, const Submatrix& block, const Matrix& room) {
      return rounded_ ? rounded_->part(frame, batch * gemm.m, block)
                      : rows_of(matrix_at(frame, a_, batch), block, room);
    };
    gemm.run(frame);
  }

 protected:
  const View& a() const { return a_; }
  /// Null if the rows are multiplied as they are.
  const RoundedRows* rounded() const { return rounded_.get(); }

  /// All of the GEMM but its rows.
  Gemm prepared(const Frame& frame) const {
    b_->prepare(frame);
    return {.arithmetic = arithmetic_,
            .b = *b_,
            .epilogue = epilogue_,
            .k = rounded_ ? rounded_->padded_k(frame) : frame(a_.shape.back()),
            .n = frame(n_)};
  }

 private:
  View a_;
  Dim n_;
  std::string encoding_;
  std::unique_ptr<RoundedRows> rounded_;
  Arithmetic arithmetic_;
  std::unique_ptr<Panels> b_;
  Epilogue epilogue_;
};

class GroupedMatMul final : public MatMul {
 public:
  GroupedMatMul(Workshop& shop, Step& step)
      : MatMul(shop, step, step.inputs[0]), indices_(step.inputs.back()) {}

  std::string name() const override { return "grouped " + MatMul::name(); }

  void run(const Frame& frame) const override {
    const std::int64_t slots = frame(indices_.shape[1]);
    const auto* indices = frame.data<std::int64_t>(indices_);
    std::vector<std::int64_t> order(frame(indices_.shape[0]) * slots);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int64_t row) { return indices[row]; });

    Gemm gemm = prepared(frame);
    for (auto first = order.begin(); first != order.end();) {
      const std::int64_t matrix = indices[*first];
      const auto end =
          std::find_if(first, order.end(), [&](std::int64_t row) { return indices[row] != matrix; });
      gemm.routes.push_back({matrix, {first, end}});
      gemm.m = std::max(gemm.m, end - first);
      first = end;
    }
    gemm.batches = std::ssize(gemm.routes);
    const auto sorted_row = [&](std::int64_t number) {
      return matrix_at(frame, a(), order[number] / slots).from(order[number] % slots, 0);
    };
    if (rounded() != nullptr) rounded()->fill(frame, sorted_row);
    gemm.a = [&](std::int64_t batch, const Submatrix& block, const Matrix& room) {
      const std::int64_t first = gemm.routes[batch].rows.data() - order.data();
      if (rounded() != nullptr) return rounded()->part(frame, first, block);
      for (std::int64_t i = 0; i < block.rows; ++i)
        copy_matrix(sorted_row(first + block.row + i).from(0, block.column), room.from(i, 0), 1,
                    block.columns);
      return room;
    };
    gemm.run(frame);
  }

 private:
  View indices_;
};

}  // namespace

std::unique_ptr<Kernel> make_matmul(Workshop& shop, Step& step) {
  if (std::holds_alternative<op::GroupedMatMul>(*step.op)) return std::make_unique<GroupedMatMul>(shop, step);
  const View& a = step.inputs[0];
  const View& b = step.inputs[1];
  bool is_shared = true;
  for (int axis = 0; axis < b.rank() - 2; ++axis)
    is_shared = is_shared && (b.shape[axis] == 1 || b.strides[axis] == 0);
  return std::make_unique<MatMul>(shop, step, is_shared ? stacked(a) : a);
}

}  // namespace ingot::cpu
