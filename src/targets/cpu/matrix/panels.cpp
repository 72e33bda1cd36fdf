// Packs a GEMM's B into panels, [K, panel width], that the microkernel reads as one stream. Narrow integers
// interleave two or four values of K in each 32-bit word, as pmaddwd and VNNI take them. Weights are packed
// once, and other operands as they are read.
#include "targets/cpu/matrix/panels.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "base/check.h"
#include "base/parallel.h"
#include "weights/transforms.h"

namespace ingot::cpu {
namespace {

constexpr int widest_panel = 64;
constexpr int plain_width = 16;

/// For the types that have no vector routine. Integers are unsigned here, so that they wrap.
template <class T>
void multiply_plainly(const MultiplyCall& call) {
  for (std::int64_t row = 0; row < call.m; ++row) {
    T accumulators[plain_width] = {};
    const T* a = static_cast<const T*>(call.a) + row * call.a_stride;
    for (std::int64_t k = 0; k < call.k; ++k) {
      const T* b = static_cast<const T*>(call.b) + k * plain_width;
#pragma omp simd
      for (std::int64_t i = 0; i < call.n; ++i) accumulators[i] += a[k] * b[i];
    }
    for (std::int64_t i = 0; i < call.n; ++i) {
      if (call.initial != nullptr)
        accumulators[i] += static_cast<const T*>(call.initial)[row * call.initial_stride + i];
      static_cast<T*>(call.out)[row * call.out_stride + i] = accumulators[i];
    }
  }
}

/// Makes each 32-bit word hold one column of neighbouring rows.
template <class T>
void interleave_rows(T* panel, std::int64_t k, std::int64_t width) {
  constexpr int count = 4 / sizeof(T);
  for (std::int64_t row = 0; row < k; row += count) {
    T* words = panel + row * width;
    T rows[count * widest_panel];
    std::copy_n(words, count * width, rows);
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < count; ++j) words[count * i + j] = rows[j * width + i];
    }
  }
}

/// Packs each panel as it is needed.
class ViewPanels final : public Panels {
 public:
  ViewPanels(View view, const Arithmetic& arithmetic) : view_(std::move(view)), arithmetic_(arithmetic) {}

  const void* read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
                   std::int64_t length, void* room) const override {
    const std::int64_t n =
        std::min<std::int64_t>(arithmetic_.panel_width, frame(view_.shape.back()) - column);
    pack_panel(arithmetic_, matrix_at(frame, view_, batch).from(first, column), length, n, room);
    return room;
  }

 private:
  View view_;
  Arithmetic arithmetic_;
};

/// Weights [batch..., K, N] as [batches, panels, padded K, panel width].
Weight in_panels(const Weight& weights, const Arithmetic& arithmetic) {
  const std::int64_t k = weights.shape().end()[-2];
  const std::int64_t n = weights.shape().back();
  const std::int64_t width = arithmetic.panel_width;
  const std::int64_t panels = divide_up(n, width);
  const Extents shape = {weights.elements() / (k * n), panels, round_up(k, arithmetic.k_multiple), width};
  const auto pack = [=](std::span<const Tensor> operands) {
    const Tensor& plain = operands[0];
    Tensor packed = room_for_weight(arithmetic.operand, shape);
    const View whole{0, plain.dtype(), to_shape(plain.shape()), to_shape(plain.strides())};
    const Frame frame{{plain.data()}};
    parallel_for(shape[0] * panels, divide_up(1 << 16, k * width), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t panel = begin; panel < end; ++panel) {
        const std::int64_t column = panel % panels * width;
        pack_panel(arithmetic, matrix_at(frame, whole, panel / panels).from(0, column), k,
                   std::min(width, n - column),
                   advance(packed.data(), packed.dtype(), panel * packed.strides()[1]));
      }
    });
    return packed;
  };
  return {text("panels {}", arithmetic.k_multiple), {weights}, arithmetic.operand, shape, pack};
}

class PackedPanels : public Panels {
 public:
  /// `weights` has size 1 on the batch axes that `shape` repeats it along.
  PackedPanels(const Weight& weights, Shape shape, const Arithmetic& arithmetic)
      : batch_shape_(shape.begin(), shape.end() - 2),
        distinct_(weights.shape().begin(), weights.shape().end() - 2),
        packed_(resident(in_panels(weights, arithmetic))) {}

  const void* read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
                   std::int64_t, void*) const override {
    return address(frame, batch, column, first);
  }

  const void* address(const Frame& frame, std::int64_t batch, std::int64_t column,
                      std::int64_t first) const final {
    const std::int64_t width = packed_.shape()[3];
    std::int64_t offset = column / width * packed_.strides()[1] + first * width;
    std::int64_t stride = packed_.strides()[0];
    for (int axis = static_cast<int>(distinct_.size()) - 1; axis >= 0; --axis) {
      const std::int64_t size = frame(batch_shape_[axis]);
      if (distinct_[axis] > 1) offset += batch % size * stride;
      batch /= size;
      stride *= distinct_[axis];
    }
    return advance(packed_.data(), packed_.dtype(), offset);
  }

 private:
  Shape batch_shape_;
  Extents distinct_;
  Tensor packed_;
};

/// Packed 16-bit floats, for a GEMM in float32.
class HalfPanels final : public PackedPanels {
 public:
  HalfPanels(const Weight& weights, Shape shape, const Arithmetic& arithmetic, const Routines& routines)
      : PackedPanels(weights, std::move(shape), holding(weights.dtype(), arithmetic)),
        routines_(routines.narrow(weights.dtype())) {}

  const void* read(const Frame& frame, std::int64_t batch, std::int64_t column, std::int64_t first,
                   std::int64_t length, void* room) const override {
    routines_.expand({address(frame, batch, column, 0)}, first, length, static_cast<float*>(room));
    return room;
  }

  bool multiplies(std::int64_t rows) const override { return rows <= few_rows; }

  void multiply(const Frame& frame, std::int64_t batch, std::int64_t column,
                const SliceCall& call) const override {
    routines_.multiply({address(frame, batch, column, 0)}, call);
  }

 private:
  static Arithmetic holding(DType type, Arithmetic arithmetic) {
    arithmetic.operand = type;
    return arithmetic;
  }

  NarrowRoutines routines_;
};

}  // namespace

Arithmetic::Arithmetic(DType a, DType b, const Routines& routines)
    : operand(held_type(a)),
      accumulator(operand),
      multiply(routines.multiply_floats),
      lanes(routines.lanes),
      panel_width(routines.panel_width),
      panel_rows(routines.panel_rows) {
  INGOT_CHECK(panel_width <= widest_panel);
  if (b == DType::i8 && routines.multiply_quads != nullptr) {
    operand = a;
    multiply = a == DType::u8 ? routines.multiply_quads : routines.multiply_signed_quads;
    k_multiple = 4;
  } else if (a == DType::i8 || a == DType::u8) {
    // Pairs of 16-bit products go straight into 32 bits, so nothing saturates.
    operand = DType::i16;
    multiply = routines.multiply_pairs;
    k_multiple = 2;
  } else if (accumulator == DType::f64) {
    multiply = routines.multiply_doubles;
    lanes /= 2;
    panel_width /= 2;
  } else if (accumulator != DType::f32) {
    lanes = 1;
    panel_width = plain_width;
    multiply = accumulator == DType::i32 ? multiply_plainly<std::uint32_t> : multiply_plainly<std::uint64_t>;
  }
}

Arithmetic Arithmetic::for_rounded_rows(const Routines& routines) {
  Arithmetic arithmetic(DType::f32, routines);
  arithmetic.operand = DType::i8;
  arithmetic.multiply = nullptr;
  arithmetic.k_multiple = 4;
  arithmetic.panel_width = routines.strip_width;
  return arithmetic;
}

std::unique_ptr<Panels> make_panels(Workshop& shop, const View& view, const Arithmetic& arithmetic) {
  View distinct = view;
  for (int axis = 0; axis < view.rank() - 2; ++axis) {
    if (view.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  if (!shop.is_known(distinct)) return make_unpacked_panels(view, arithmetic);
  const Weight weights = shop.take(distinct);
  if (const std::optional<Weight> halves = as_halves(weights))
    return std::make_unique<HalfPanels>(*halves, view.shape, arithmetic, shop.routines);
  return std::make_unique<PackedPanels>(weights, view.shape, arithmetic);
}

std::unique_ptr<Panels> make_unpacked_panels(const View& view, const Arithmetic& arithmetic) {
  return std::make_unique<ViewPanels>(view, arithmetic);
}

std::unique_ptr<Panels> make_panels(const Weight& weights, const Arithmetic& arithmetic) {
  return std::make_unique<PackedPanels>(weights, to_shape(weights.shape()), arithmetic);
}

void pack_panel(const Arithmetic& arithmetic, const Matrix& source, std::int64_t k, std::int64_t n,
                void* panel) {
  const std::int64_t width = arithmetic.panel_width;
  const std::int64_t padded_k = round_up(k, arithmetic.k_multiple);
  if (n < width || k < padded_k) std::memset(panel, 0, padded_k * width * size_of(arithmetic.operand));
  copy_matrix(source, {arithmetic.operand, panel, width}, k, n);
  if (arithmetic.k_multiple == 2) interleave_rows(static_cast<std::int16_t*>(panel), k, width);
  if (arithmetic.k_multiple == 4) interleave_rows(static_cast<std::int8_t*>(panel), k, width);
}

Matrix matrix_at(const Frame& frame, const View& view, std::int64_t batch) {
  const int rank = view.rank();
  std::int64_t offset = 0;
  for (int axis = rank - 3; axis >= 0; --axis) {
    const std::int64_t size = frame(view.shape[axis]);
    offset += batch % size * frame(view.strides[axis]);
    batch /= size;
  }
  return {view.dtype, advance(frame.data(view), view.dtype, offset), frame(view.strides[rank - 2]),
          frame(view.shape[rank - 1]) == 1 ? 1 : frame(view.strides[rank - 1])};
}

}  // namespace ingot::cpu
