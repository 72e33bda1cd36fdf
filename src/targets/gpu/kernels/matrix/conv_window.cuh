// Convolution as an implicit GEMM: M is the output pixels, N the output channels, and K the taps times the
// input channels. The im2col matrix is never stored: the loader finds each vector's address as it copies a
// tile, and fills the padding with zeros. An address is a pixel's part plus a tap's part, so only the latter
// is recomputed along K.
#pragma once

#include "kernels/matrix/strided_matrix.cuh"

/// `Divisor`, for numbers past 2^31.
struct WideDivisor {
  long long value;

  INGOT_DEVICE long long divide(long long n) const { return n / value; }
};

template <class Index>
using DivisorOf = Choose<sizeof(Index) == 4, Divisor, WideDivisor>;

template <class Index>
struct ConvAxis {
  DivisorOf<Index> outputs;
  DivisorOf<Index> taps;
  DivisorOf<Index> stride;
  Index dilation;
  Index pad;
  Index inputs;
  /// The input's stride in memory.
  Index pitch;
};

/// Output pixels (batch included) and the window's taps are each numbered in row-major order.
template <class Index, int rank, bool transposed>
struct ConvWindow {
  Index image_pitch;
  ConvAxis<Index> axes[rank];

  /// A pixel's or a tap's share of an input's coordinates, and of its offset in memory.
  struct Part {
    Index offset;
    Index coordinates[rank];
  };

  INGOT_DEVICE Part pixel(Index number) const {
    Part part{};
    INGOT_UNROLL
    for (int i = rank - 1; i >= 0; --i) {
      const ConvAxis<Index>& axis = axes[i];
      const Index rest = axis.outputs.divide(number);
      const Index output = number - rest * axis.outputs.value;
      part.coordinates[i] = transposed ? output + axis.pad : output * axis.stride.value - axis.pad;
      if (!transposed) part.offset += part.coordinates[i] * axis.pitch;
      number = rest;
    }
    part.offset += number * image_pitch;
    return part;
  }

  INGOT_DEVICE Part tap(Index number) const {
    Part part{};
    INGOT_UNROLL
    for (int i = rank - 1; i >= 0; --i) {
      const ConvAxis<Index>& axis = axes[i];
      const Index rest = i == 0 ? 0 : axis.taps.divide(number);
      const Index reach = (number - rest * axis.taps.value) * axis.dilation;
      part.coordinates[i] = transposed ? -reach : reach;
      if (!transposed) part.offset += reach * axis.pitch;
      number = rest;
    }
    return part;
  }

  /// Whether the tap of the pixel meets the input on the first `checked` axes, and if so where.
  template <int checked = rank>
  INGOT_DEVICE bool locate(const Part& pixel, const Part& tap, Index& offset) const {
    using Position = Unsigned<sizeof(Index)>;
    bool inside = true;
    offset = pixel.offset + tap.offset;
    INGOT_UNROLL
    for (int i = 0; i < checked; ++i) {
      const ConvAxis<Index>& axis = axes[i];
      Index input = pixel.coordinates[i] + tap.coordinates[i];
      if constexpr (transposed) {
        const Index spread = input;
        input = axis.stride.divide(larger<Index>(spread, 0));
        inside &= input * axis.stride.value == spread;
        offset += input * axis.pitch;
      }
      inside &= static_cast<Position>(input) < static_cast<Position>(axis.inputs);
    }
    return inside;
  }
};

/// The im2col matrix of a channels-last input, as operand A: a row for each output pixel, and along K each
/// tap's channels. `Access` is as for StridedMatrix, with the window's `rank`, whether it is `transposed`,
/// and whether neighbouring pixels `reread` the same inputs.
template <class Access_, class Index>
struct Im2colInput {
  using Access = Access_;
  using T = typename Access::Type;
  using Window = ConvWindow<Index, Access::rank, Access::transposed>;

  const T* data;
  DivisorOf<Index> channels;
  Window window;

  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const Im2colInput& input, const OperandRange<Index>& range)
        : input_(input), k_(range.k_begin + Share::element()), k_end_(range.k_end) {
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        // Rows past the end repeat the last one, and their results are dropped.
        const int row = smaller(Share::line() + pass * Share::lines_per_pass, range.count - 1);
        pixels_[pass] = input.window.pixel(range.first + row);
      }
      find_tap();
    }

    INGOT_DEVICE void copy(int tile, int part = 0, int parts = 1) const {
      if constexpr (!has_async_copies) return part == 0 ? fetched().store(tile) : void();
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        if (!Share::takes(pass, part, parts)) continue;
        Index offset;
        const bool inside = input_.window.locate(pixels_[pass], tap_, offset);
        Share::template copy<Access::reread>(tile, pass, input_.data + offset, inside & (k_ < k_end_));
      }
    }

    INGOT_DEVICE auto fetched() const -> typename TileShare<Tile, threads, Access::width>::Fetched {
      typename Share::Fetched elements;
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        Index offset;
        const bool inside = input_.window.locate(pixels_[pass], tap_, offset);
        if constexpr (is_buffered<Access>) {
          elements.load(pass, input_.data, offset, inside & (k_ < k_end_));
        } else {
          elements.load(pass, input_.data + offset, inside & (k_ < k_end_));
        }
      }
      return elements;
    }

    INGOT_DEVICE void advance() {
      k_ += Tile::k_extent;
      find_tap();
    }

   private:
    using Share = TileShare<Tile, threads, Access::width>;

    INGOT_DEVICE void find_tap() {
      const Index k = smaller<Index>(k_, k_end_ - Access::width);
      const Index number = input_.channels.divide(k);
      tap_ = input_.window.tap(number);
      tap_.offset += k - number * input_.channels.value;
    }

    const Im2colInput& input_;
    typename Window::Part pixels_[Share::passes];
    typename Window::Part tap_;
    Index k_;
    Index k_end_;
  };
};
