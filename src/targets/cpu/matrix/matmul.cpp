// MatMul over gemm.h. If all batches share B, they fold into M where strides allow. 4-bit weights are
// dequantized a panel at a time into the first-level cache, so memory delivers only the codes and the
// microkernel is the float one.
#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {
namespace {

/// As `Routines::expand_nibbles`.
void expand_to_doubles(std::int64_t width, const std::uint8_t* codes, std::int64_t pairs,
                       const double* scales, const double* zeros, double* out) {
  for (std::int64_t row = 0; row < 2 * pairs; ++row) {
    for (std::int64_t i = 0; i < width; ++i) {
      out[row * width + i] = ((codes[row / 2 * width + i] >> (row % 2 * 4) & 15) - zeros[i]) * scales[i];
    }
  }
}

/// Weights that stay in 4 bits, and are expanded one panel at a time.
class NibblePanels final : public Panels {
 public:
  NibblePanels(Workshop& shop, Step& step)
      : routines_(shop.routines),
        width_(Arithmetic(step.inputs[0].dtype, shop.routines).panel_width),
        group_size_(std::get<op::MatMul4Bit>(*step.op).group_size),
        sources_(step.inputs.begin() + 1, step.inputs.end()) {
    for (const View& source : sources_) {
      const Shape shape{ceil_div(source.shape[0], width_), source.shape[1], width_};
      const DType dtype = source.dtype == DType::u8 ? DType::u8 : held_type(source.dtype);
      if (!shop.is_known(source)) {
        packed_.push_back({.temporary = shop.add_temporary(step, {dtype, shape})});
        continue;
      }
      const Tensor original = shop.take(source).read();
      const Tensor packed = Tensor::empty(dtype, samples(shape));
      interleave({original.dtype(), original.data(), original.strides()[0], original.strides()[1]},
                 original.shape()[0], original.shape()[1], dtype, packed.data());
      packed_.push_back({.constant = resident(packed)});
    }
  }

  /// Packs the operands that are not constant.
  void prepare(const Frame& frame) const {
    for (int i = 0; i < std::ssize(sources_); ++i) {
      if (packed_[i].constant.defined()) continue;
      const View& source = sources_[i];
      interleave(matrix_at(frame, source, 0), frame(source.shape[0]), frame(source.shape[1]),
                 packed_[i].temporary.dtype, frame.data(packed_[i].temporary));
    }
  }

  Panel read(const Frame& frame, std::int64_t, std::int64_t column, std::int64_t first, std::int64_t length,
             void* room) const override {
    const std::int64_t groups = frame(sources_[1].shape[1]);
    const auto* codes =
        static_cast<const std::uint8_t*>(packed_[0].data(frame)) + column * frame(sources_[0].shape[1]);
    const DType held = held_type(sources_[1].dtype);
    for (std::int64_t k = first; k < first + length;) {
      const std::int64_t group = k / group_size_;
      const std::int64_t end = std::min(first + length, (group + 1) * group_size_);
      const auto expand = [&]<class T>(T* out, auto routine) {
        const auto of_group = [&](const Packed& packed) {
          return static_cast<const T*>(packed.data(frame)) + column * groups + group * width_;
        };
        routine(codes + k / 2 * width_, divide_up(end - k, 2), of_group(packed_[1]), of_group(packed_[2]),
                out + (k - first) * width_);
      };
      if (held == DType::f32) {
        expand(static_cast<float*>(room), routines_.expand_nibbles);
      } else {
        expand(static_cast<double*>(room),
               [&](auto... arguments) { expand_to_doubles(width_, arguments...); });
      }
      k = end;
    }
    return {room, false};
  }

 private:
  struct Packed {
    Tensor constant;
    View temporary;
    const void* data(const Frame& frame) const {
      return constant.defined() ? constant.data() : frame.data(temporary);
    }
  };

  /// [columns, length] -> [panels, length, panel width].
  void interleave(const Matrix& source, std::int64_t columns, std::int64_t length, DType dtype,
                  void* packed) const {
    parallel_for(divide_up(columns, width_), divide_up(1 << 16, length * width_),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t column = begin * width_; column < end * width_; column += width_) {
                     void* panel = advance(packed, dtype, column * length);
                     if (columns - column < width_) std::memset(panel, 0, length * width_ * size_of(dtype));
                     copy_matrix(source.from(column, 0).transposed(), {dtype, panel, width_}, length,
                                 std::min(width_, columns - column));
                   }
                 });
  }

  const Routines& routines_;
  std::int64_t width_;
  std::int64_t group_size_;
  /// The codes, the scales and the zeros.
  std::vector<View> sources_;
  std::vector<Packed> packed_;
};

/// `a` as one tall matrix, if its strides allow that.
View stacked(const View& a) {
  return reshaped(a, {product(std::span(a.shape).first(a.rank() - 1)), a.shape.back()}).value_or(a);
}

class MatMul : public Kernel {
 public:
  MatMul(const Workshop& shop, const Step& step, View a, const Arithmetic& arithmetic,
         std::unique_ptr<Panels> b)
      : a_(std::move(a)),
        n_(step.fused.shape.back()),
        arithmetic_(arithmetic),
        b_(std::move(b)),
        epilogue_(step.fused, static_cast<int>(step.fused.shape.size()) - 1, shop.routines) {}

  std::string name() const override { return "matmul"; }

  void run(const Frame& frame) const override {
    const int rank = a_.rank();
    Gemm gemm{.arithmetic = arithmetic_,
              .a = [&](std::int64_t batch, const Submatrix& block,
                       const Matrix& room) { return rows_of(matrix_at(frame, a_, batch), block, room); },
              .b = *b_,
              .epilogue = epilogue_,
              .m = frame(a_.shape[rank - 2]),
              .k = frame(a_.shape[rank - 1]),
              .n = frame(n_)};
    for (int axis = 0; axis < rank - 2; ++axis) gemm.batches *= frame(a_.shape[axis]);
    gemm.run(frame);
  }

 protected:
  const Panels& panels() const { return *b_; }

 private:
  View a_;
  Dim n_;
  Arithmetic arithmetic_;
  std::unique_ptr<Panels> b_;
  Epilogue epilogue_;
};

class MatMul4Bit final : public MatMul {
 public:
  MatMul4Bit(Workshop& shop, Step& step)
      : MatMul(shop, step, stacked(step.inputs[0]), {step.inputs[0].dtype, shop.routines},
               std::make_unique<NibblePanels>(shop, step)) {}

  std::string name() const override { return "matmul, 4-bit weights"; }

  void run(const Frame& frame) const override {
    static_cast<const NibblePanels&>(panels()).prepare(frame);
    MatMul::run(frame);
  }
};

}  // namespace

std::unique_ptr<Kernel> make_matmul(Workshop& shop, Step& step) {
  const View& a = step.inputs[0];
  const View& b = step.inputs[1];
  const Arithmetic arithmetic(a.dtype, b.dtype, shop.routines);
  bool is_shared = true;
  for (int axis = 0; axis < b.rank() - 2; ++axis)
    is_shared = is_shared && (b.shape[axis] == 1 || b.strides[axis] == 0);
  return std::make_unique<MatMul>(shop, step, is_shared ? stacked(a) : a, arithmetic,
                                  make_panels(shop, b, arithmetic));
}

std::unique_ptr<Kernel> make_matmul_4bit(Workshop& shop, Step& step) {
  return std::make_unique<MatMul4Bit>(shop, step);
}

}  // namespace ingot::cpu
