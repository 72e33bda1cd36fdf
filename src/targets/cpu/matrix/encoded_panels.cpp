// Encoded weights as a GEMM's B. The codes are interleaved into panels of bytes, and dequantized a panel at a
// time into the first-level cache, so memory delivers only the codes and the microkernel is the float one.
#include "targets/cpu/matrix/encoded_panels.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/matmul.h"

namespace ingot::cpu {
namespace {

/// How a matrix with a row for every `group_n` of `n` columns becomes [panels, length, panel width].
struct Interleaving {
  std::int64_t n;
  std::int64_t group_n;
  std::int64_t width;

  void pack(const View& source, const Frame& frame, DType dtype, void* destination) const {
    const std::int64_t matrices = source.rank() == 3 ? frame(source.shape[0]) : 1;
    const std::int64_t panels = divide_up(n, width);
    const std::int64_t length = frame(source.shape.back());
    parallel_for(
        matrices * panels, divide_up(1 << 16, length * width), [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t number = begin; number < end; ++number) {
            const Matrix from = matrix_at(frame, source, number / panels);
            const Matrix to{dtype, advance(destination, dtype, number * length * width), width};
            const std::int64_t first = number % panels * width;
            const std::int64_t columns = std::min(width, n - first);
            if (columns < width) std::memset(to.data, 0, length * width * size_of(dtype));
            const std::int64_t run = group_n == 1 ? columns : 1;
            for (std::int64_t i = 0; i < columns; i += run)
              copy_matrix(from.from((first + i) / group_n, 0).transposed(), to.from(0, i), length, run);
          }
        });
  }

  Weight packed(const Weight& weight, DType dtype, const Extents& shape) const {
    const auto transform = [*this, dtype, shape](std::span<const Tensor> operands) {
      const Tensor& plain = operands[0];
      Tensor result = Tensor::empty(dtype, shape);
      pack({0, plain.dtype(), to_shape(plain.shape()), to_shape(plain.strides())}, {{plain.data()}}, dtype,
           result.data());
      return result;
    };
    return {text("interleaved {} {} {} {}", dtype, n, group_n, width), {weight}, dtype, shape, transform};
  }
};

/// The codes, the scales or the zeros, as [matrices, panels, length, panel width]. A constant is packed once,
/// and anything else by each `prepare`.
class Interleaved {
 public:
  Interleaved(Workshop& shop, Step& step, const View& source, DType dtype, std::int64_t group_n)
      : source_(source), n_(step.fused.shape.back()), group_n_(group_n), width_(shop.routines.panel_width) {
    const Dim matrices = source.rank() == 3 ? source.shape[0] : 1;
    const TensorType type{dtype, {matrices, ceil_div(n_, width_), source.shape.back(), width_}};
    if (shop.is_known(source) && n_.is_constant()) {
      const Interleaving layout{n_.sample(), group_n, width_};
      constant_ = resident(layout.packed(shop.take(source), dtype, samples(type.shape)));
    } else {
      temporary_ = shop.add_temporary(step, type);
    }
  }

  void prepare(const Frame& frame) const {
    if (constant_.defined()) return;
    Interleaving{frame(n_), group_n_, width_}.pack(source_, frame, temporary_.dtype, frame.data(temporary_));
  }

  /// The first row of the panel that starts at `column`.
  template <class T>
  const T* panel(const Frame& frame, std::int64_t matrix, std::int64_t column) const {
    const T* first = constant_.defined() ? constant_.data_as<T>() : frame.data<T>(temporary_);
    if (source_.rank() == 3) column += matrix * round_up(frame(n_), width_);
    return first + column * frame(source_.shape.back());
  }

 private:
  View source_;
  Dim n_;
  std::int64_t group_n_;
  std::int64_t width_;
  Tensor constant_;
  View temporary_;
};

class EncodedPanels final : public Panels {
 public:
  EncodedPanels(Workshop& shop, Step& step)
      : encoding_(*weight_encoding(*step.op)),
        expand_(shop.routines.expansion(encoding_.code)),
        width_(shop.routines.panel_width),
        fixed_zeros_(width_, static_cast<float>(encoding_.zero)) {
    operands_.emplace_back(shop, step, step.inputs[1], DType::u8, 1);
    for (int i = 2; i <= weight_operands(*step.op); ++i)
      operands_.emplace_back(shop, step, step.inputs[i], DType::f32, encoding_.group_n);
  }

  void prepare(const Frame& frame) const override {
    for (const Interleaved& operand : operands_) operand.prepare(frame);
  }

  Panel read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
             std::int64_t length, void* room) const override {
    const auto* codes = operands_[0].panel<std::uint8_t>(frame, batch, column);
    const auto* scales = operands_[1].panel<float>(frame, batch, column);
    const float* zeros = encoding_.has_zeros ? operands_[2].panel<float>(frame, batch, column) : nullptr;
    const int shift = codes_per_byte(encoding_) - 1;
    for (std::int64_t k = first, group = first / encoding_.group_k; k < first + length; ++group) {
      const std::int64_t end = std::min(first + length, (group + 1) * encoding_.group_k);
      expand_(codes + (k >> shift) * width_, (end - k + shift) >> shift, scales + group * width_,
              zeros != nullptr ? zeros + group * width_ : fixed_zeros_.data(),
              static_cast<float*>(room) + (k - first) * width_);
      k = end;
    }
    return {room, false};
  }

 private:
  WeightEncoding encoding_;
  Expansion expand_;
  std::int64_t width_;
  std::vector<float> fixed_zeros_;
  std::vector<Interleaved> operands_;
};

}  // namespace

std::unique_ptr<Panels> make_encoded_panels(Workshop& shop, Step& step) {
  return std::make_unique<EncodedPanels>(shop, step);
}

}  // namespace ingot::cpu
