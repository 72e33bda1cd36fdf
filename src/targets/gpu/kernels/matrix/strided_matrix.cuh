// A GEMM operand with any strides, copied to shared memory a K tile at a time. Copies past an edge are
// predicated and fill with zeros, so the mainloop needs no special case for a partial tile.
#pragma once

#include "kernels/matrix/shared_tile.cuh"

/// The part of an operand that one block multiplies: `count` positions from `first`, over a range of K.
template <class Index>
struct OperandRange {
  Index first;
  int count;
  Index k_begin;
  Index k_end;
};

/// `Access` gives the element `Type`, whether memory is `k_major`, and the `width` of the aligned vectors
/// that lie along that axis. It may also say that the operand is `buffered`.
template <class Access_, class Index>
struct StridedMatrix {
  using Access = Access_;
  using T = typename Access::Type;

  const T* data;
  Index position_stride;
  Index k_stride;

  /// Walks along K. What lies outside the range is loaded as zero.
  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const StridedMatrix& matrix, const OperandRange<Index>& range) {
      constexpr bool k_major = Tile::k_major;
      constexpr bool vectors = Access::width > 1;
      const Index position_stride = vectors && !k_major ? 1 : matrix.position_stride;
      const Index k_stride = vectors && k_major ? 1 : matrix.k_stride;
      const int position = k_major ? Share::line() : Share::element();
      const int k = k_major ? Share::element() : Share::line();
      data_ = matrix.data;
      offset_ = static_cast<Offset>(range.first + position) * position_stride +
                static_cast<Offset>(range.k_begin + k) * k_stride;
      line_stride_ = k_major ? position_stride : k_stride;
      k_stride_ = k_stride;
      positions_left_ = range.count - position;
      k_left_ = range.k_end - range.k_begin - k;
    }

    INGOT_DEVICE void copy(int tile, int part = 0, int parts = 1) const {
      if constexpr (!has_async_copies) return part == 0 ? fetched().store(tile) : void();
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        const int line = pass * Share::lines_per_pass;
        if (Share::takes(pass, part, parts)) {
          Share::copy(tile, pass, address(line), line < lines_left());
        }
      }
    }

    /// The first half of a `copy` that passes through registers.
    INGOT_DEVICE auto fetched() const -> typename TileShare<Tile, threads, Access::width>::Fetched {
      typename Share::Fetched elements;
      Index left = lines_left();
      // The compiler would keep a mask for each pass, in more scalar registers than there are.
      if constexpr (Share::passes > 8) compute_by_now(left);
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        const int line = pass * Share::lines_per_pass;
        if constexpr (is_buffered<Access>) {
          elements.load(pass, data_, offset_ + line * line_stride_, line < left);
        } else {
          elements.load(pass, address(line), line < left);
        }
      }
      return elements;
    }

    /// Prefetches the next `tiles` into the last-level cache.
    INGOT_DEVICE void prefetch_tiles(int tiles) const {
      if (Share::element() * sizeof(T) % prefetched_bytes != 0) return;
      INGOT_NO_UNROLL
      for (Loader ahead = *this; tiles > 0; --tiles, ahead.advance()) {
        INGOT_UNROLL
        for (int line = 0; line < Tile::lines; line += Share::lines_per_pass) {
          if (line < ahead.lines_left()) prefetch(ahead.address(line));
        }
      }
    }

    INGOT_DEVICE void advance() {
      offset_ += Tile::k_extent * k_stride_;
      k_left_ -= Tile::k_extent;
    }

   private:
    using Share = TileShare<Tile, threads, Access::width>;

    /// It may wrap around outside the range.
    using Offset = Unsigned<sizeof(Index)>;

    INGOT_DEVICE const T* address(int line) const {
      return data_ + static_cast<Index>(offset_ + line * line_stride_);
    }

    /// From this thread's first line.
    INGOT_DEVICE Index lines_left() const {
      return Tile::k_major ? (k_left_ > 0 ? positions_left_ : 0) : (positions_left_ > 0 ? k_left_ : 0);
    }

    const T* data_;
    Offset offset_;
    Offset line_stride_;
    Offset k_stride_;
    int positions_left_;
    Index k_left_;
  };
};
