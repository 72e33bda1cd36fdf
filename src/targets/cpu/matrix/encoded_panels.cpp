// Encoded weights as a GEMM's B. Each column's codes are cut into 32-bit words, which are interleaved into
// panels, so that a vector holds a word of each of its columns. Every number of rows reads that one copy.
#include "targets/cpu/matrix/encoded_panels.h"

#include <algorithm>
#include <cstddef>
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

/// How a matrix with a row for every `group_n` of `n` columns becomes [panels, length, width] of `dtype`.
/// Bytes become words of uint32, and zeros fill what is left.
struct Interleaving {
  DType dtype;
  std::int64_t n;
  std::int64_t group_n;
  std::int64_t length;
  std::int64_t width;

  void pack(const View& source, const Frame& frame, void* destination) const {
    const std::int64_t matrices = source.rank() == 3 ? frame(source.shape[0]) : 1;
    const std::int64_t panels = divide_up(n, width);
    const DType element = dtype == DType::u32 ? DType::u8 : dtype;
    const std::int64_t line = length * static_cast<std::int64_t>(size_of(dtype) / size_of(element));
    parallel_for(
        matrices * panels, divide_up(1 << 16, line * width), [&](std::int64_t begin, std::int64_t end) {
          std::vector<std::byte> room(width * length * size_of(dtype));
          const Matrix lines{element, room.data(), line};
          for (std::int64_t number = begin; number < end; ++number) {
            const Matrix from = matrix_at(frame, source, number / panels);
            const std::int64_t first = number % panels * width;
            const std::int64_t columns = std::min(width, n - first);
            if (columns < width) std::memset(room.data(), 0, room.size());
            const std::int64_t run = group_n == 1 ? columns : 1;
            for (std::int64_t i = 0; i < columns; i += run)
              copy_matrix(from.from((first + i) / group_n, 0), lines.from(i, 0), run,
                          frame(source.shape.back()));
            copy_matrix({dtype, room.data(), 1, length},
                        {dtype, advance(destination, dtype, number * length * width), width}, length, width);
          }
        });
  }

  Weight packed(const Weight& weight, const Extents& shape) const {
    const auto transform = [*this, shape](std::span<const Tensor> operands) {
      const Tensor& plain = operands[0];
      Tensor result = room_for_weight(dtype, shape);
      pack({0, plain.dtype(), to_shape(plain.shape()), to_shape(plain.strides())}, {{plain.data()}},
           result.data());
      return result;
    };
    return {text("interleaved {} {}", n, group_n), {weight}, dtype, shape, transform};
  }
};

/// The codes, the scales or the zeros, as [matrices, panels, length, width]. A constant is packed once, and
/// anything else by each `prepare`.
class Interleaved {
 public:
  Interleaved(Workshop& shop, Step& step, const View& source, DType dtype, std::int64_t group_n,
              const Dim& length, std::int64_t width)
      : source_(source),
        dtype_(dtype),
        n_(step.fused.shape.back()),
        length_(length),
        group_n_(group_n),
        width_(width),
        is_stacked_(source.rank() == 3) {
    const TensorType type{dtype, {is_stacked_ ? source.shape[0] : 1, ceil_div(n_, width), length, width}};
    if (shop.is_known(source) && n_.is_constant()) {
      const Interleaving layout{dtype, n_.sample(), group_n, length.sample(), width};
      constant_ = resident(layout.packed(shop.take(source), samples(type.shape)));
    } else {
      temporary_ = shop.add_temporary(step, type);
    }
  }

  void prepare(const Frame& frame) const {
    if (constant_.defined()) return;
    Interleaving{dtype_, frame(n_), group_n_, frame(length_), width_}.pack(source_, frame,
                                                                           frame.data(temporary_));
  }

  /// The first row of the panel that starts at `column`.
  const std::byte* panel(const Frame& frame, std::int64_t matrix, std::int64_t column) const {
    if (is_stacked_) column += matrix * round_up(frame(n_), width_);
    return advance(constant_.defined() ? constant_.data() : frame.data(temporary_), dtype_,
                   column * frame(length_));
  }

 private:
  View source_;
  DType dtype_;
  Dim n_;
  Dim length_;
  std::int64_t group_n_;
  std::int64_t width_;
  bool is_stacked_;
  Tensor constant_;
  View temporary_;
};

class EncodedPanels final : public Panels {
 public:
  EncodedPanels(Workshop& shop, Step& step, std::int64_t width)
      : encoding_(*weight_encoding(*step.op)),
        // bfloat16 holds every scale of 8 bits.
        scale_type_(size_of(encoding_.scale) == 1 ? DType::bf16 : encoding_.scale),
        routines_(shop.routines.narrow(encoding_.code)),
        rounds_(rounds_activations(step, shop.routines)),
        bytes_per_k_(width * bits_of(encoding_.code) / 8) {
    if (rounds_) {
      routines_.multiply = shop.routines.multiply_rounded(encoding_.code);
      encoding_.group_k = round_up(encoding_.group_k, RoundedBlock::size);
    }
    // A block of activations meets as many words as a code has bits.
    const std::int64_t block_words = bits_of(encoding_.code);
    const Dim words = ceil_div(step.inputs[1].shape.back(), 4 * block_words) * block_words;
    operands_.emplace_back(shop, step, step.inputs[1], DType::u32, 1, words, width);
    for (int i = 2; i <= weight_operands(*step.op); ++i) {
      const View& groups = step.inputs[i];
      operands_.emplace_back(shop, step, groups, scale_type_, encoding_.group_n, groups.shape.back(), width);
    }
  }

  void prepare(const Frame& frame) const override {
    for (const Interleaved& operand : operands_) operand.prepare(frame);
  }

  const void* read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
                   std::int64_t length, void* room) const override {
    routines_.expand(panel(frame, batch, column), first, length, static_cast<float*>(room));
    return room;
  }

  const void* address(const Frame& frame, std::int64_t batch, std::int64_t column,
                      std::int64_t first) const override {
    return operands_[0].panel(frame, batch, column) + first * bytes_per_k_;
  }

  bool multiplies(std::int64_t rows) const override { return rounds_ || rows <= few_rows; }

  void multiply(const Frame& frame, std::int64_t batch, std::int64_t column,
                const SliceCall& call) const override {
    routines_.multiply(panel(frame, batch, column), call);
  }

 private:
  NarrowPanel panel(const Frame& frame, std::int64_t batch, std::int64_t column) const {
    return {.weights = operands_[0].panel(frame, batch, column),
            .scales = operands_[1].panel(frame, batch, column),
            .zeros = encoding_.has_zeros ? operands_[2].panel(frame, batch, column) : nullptr,
            .scale_type = scale_type_,
            .zero = static_cast<float>(encoding_.zero),
            .group_k = encoding_.group_k};
  }

  WeightEncoding encoding_;
  DType scale_type_;
  NarrowRoutines routines_;
  bool rounds_;
  std::int64_t bytes_per_k_;
  std::vector<Interleaved> operands_;
};

}  // namespace

bool rounds_activations(const Step& step, const Routines& routines) {
  const WeightEncoding* encoding = weight_encoding(*step.op);
  return encoding != nullptr && encoding->rounds_activations &&
         routines.multiply_rounded(encoding->code) != nullptr &&
         (encoding->group_k % RoundedBlock::size == 0 || step.inputs[2].shape.back() == 1);
}

std::unique_ptr<Panels> make_encoded_panels(Workshop& shop, Step& step, const Arithmetic& arithmetic) {
  return std::make_unique<EncodedPanels>(shop, step, arithmetic.panel_width);
}

}  // namespace ingot::cpu
