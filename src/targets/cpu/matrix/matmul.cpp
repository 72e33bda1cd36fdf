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
        arithmetic_(a_.dtype, encoding_.empty() ? step.inputs[1].dtype : a_.dtype, shop.routines),
        b_(encoding_.empty() ? make_panels(shop, step.inputs[1], arithmetic_)
                             : make_encoded_panels(shop, step)),
        epilogue_(step.fused, static_cast<int>(step.fused.shape.size()) - 1, shop.routines) {}

  std::string name() const override { return "matmul" + encoding_; }

  void run(const Frame& frame) const override {
    Gemm gemm = prepared(frame);
    gemm.a = [&](std::int64_t batch, const Submatrix& block, const Matrix& room) {
      return rows_of(matrix_at(frame, a_, batch), block, room);
    };
    gemm.m = frame(a_.shape.end()[-2]);
    for (int axis = 0; axis < a_.rank() - 2; ++axis) gemm.batches *= frame(a_.shape[axis]);
    gemm.run(frame);
  }

 protected:
  const View& a() const { return a_; }

  /// All of the GEMM but its rows.
  Gemm prepared(const Frame& frame) const {
    b_->prepare(frame);
    return {.arithmetic = arithmetic_,
            .b = *b_,
            .epilogue = epilogue_,
            .k = frame(a_.shape.back()),
            .n = frame(n_)};
  }

 private:
  View a_;
  Dim n_;
  std::string encoding_;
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
    gemm.a = [&](std::int64_t batch, const Submatrix& block, const Matrix& room) {
      for (std::int64_t i = 0; i < block.rows; ++i) {
        const std::int64_t row = gemm.routes[batch].rows[block.row + i];
        copy_matrix(matrix_at(frame, a(), row / slots).from(row % slots, block.column), room.from(i, 0), 1,
                    block.columns);
      }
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
