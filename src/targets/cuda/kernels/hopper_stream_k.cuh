// The work of a persistent GEMM's blocks, and stream-K for the tiles that would leave a last wave part empty.
//
// The iterations of those tiles, laid end to end, are cut into equal ranges, which blocks run before their
// whole tiles. Of the warps that share a part of a tile, the last to finish adds up the others' accumulators,
// in the order of K whichever it is, and runs the epilogue. So results have the same bits in every run, and
// no block waits for another: they need not be on the chip together.
#pragma once

#include "kernels/hopper.cuh"

// Accumulators must keep their type. Through a Vector's words, the compiler would hold them as integers, and
// copy them around each wgmma.

template <class T>
INGOT_DEVICE void store_four(T* to, const T* values) {
  if constexpr (is_same<T, float>) {
    asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3])
                 : "memory");
  } else {
    store_vector(to, encode_vector<T, 4>(values));
  }
}

template <class T>
INGOT_DEVICE void load_four(T (&values)[4], const T* from) {
  if constexpr (is_same<T, float>) {
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                 : "l"(from));
  } else {
    decode_vector(load_vector<4>(from), values);
  }
}

/// A run of one tile's K tiles.
struct Piece {
  int tile;
  int first_k_tile;
  int k_tiles;
  /// With Config::sliced, which slice of K it is.
  int slice = 0;
};

/// The first `tiles` tiles are shared by the first `workers` workers, of which there are no fewer. A worker
/// is a block, or a multicast pair.
struct StreamK {
  int tiles;
  int workers;
  /// Two tiles of accumulators for each block, and a counter for each warp of each shared tile.
  void* partials;
  int* counters;

  /// Where a worker's range starts, among the iterations of tiles of `k_tiles` each.
  INGOT_DEVICE int start(int worker, int k_tiles) const {
    return static_cast<u32>(smaller(worker, workers) * tiles * k_tiles) / workers;
  }

  INGOT_DEVICE int worker_of(int iteration, int k_tiles) const {
    return static_cast<u32>((iteration + 1) * workers - 1) / (tiles * k_tiles);
  }

  /// Takes a warp's accumulators for a piece, where each worker has `warps` that cooperate on a tile. Returns
  /// whether this one finishes the tile, and then they are the totals.
  template <int warps, class T, int slabs, int count>
  INGOT_DEVICE bool reduce(T (&acc)[slabs][count], const Piece& piece, int k_tiles, int worker,
                           int warp) const {
    const int tile_start = piece.tile * k_tiles;
    const int first = worker_of(tile_start, k_tiles);
    const int last = worker_of(tile_start + k_tiles - 1, k_tiles);
    // Only a tile's first worker can have had a piece of another tile.
    const auto slot = [&](int of) {
      const int number = (2 * of + (of == first ? 1 : 0)) * warps + warp;
      return static_cast<T*>(partials) + number * (32 * slabs * count) + 4 * lane_id();
    };
    int* counter = counters + piece.tile * warps + warp;

    // Addition commutes, so either of the first two can start from its own registers.
    const bool can_lead = worker <= first + 1;
    if (!can_lead || read_count(counter, 0) != last - first) {
      T* own = slot(worker);
      INGOT_UNROLL
      for (int i = 0; i < slabs * count; i += 4) store_four(own + 32 * i, acc[i / count] + i % count);
      if (read_count(counter, 1) != last - first) return false;
    }
    if (lane_id() == 0) *counter = 0;
    INGOT_UNROLL
    for (int i = 0; i < slabs * count; ++i) {
      if (!can_lead) acc[i / count][i % count] = static_cast<T>(-0.0F);
    }

    INGOT_NO_UNROLL
    for (int other = first; other <= last; ++other) {
      if (can_lead && other == worker) continue;
      const T* theirs = slot(other);
      INGOT_UNROLL
      for (int i = 0; i < slabs * count; i += 4) {
        T part[4];
        load_four(part, theirs + 32 * i);
        INGOT_UNROLL
        for (int j = 0; j < 4; ++j) acc[i / count][i % count + j] += part[j];
      }
    }
    return true;
  }

  /// How many had arrived before this warp adds `arrivals`. It publishes the warp's stores, and shows it
  /// theirs.
  static INGOT_DEVICE int read_count(int* counter, int arrivals) {
    int count = 0;
    sync_wave();
    if (lane_id() == 0 && arrivals == 0)
      asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (lane_id() == 0 && arrivals > 0)
      asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], %2;"
                   : "=r"(count)
                   : "l"(counter), "r"(arrivals)
                   : "memory");
    sync_wave();
    return shuffle(count, 0);
  }
};

/// One worker's pieces, in order. With Config::split_k it has one, which is its rank's share of a tile.
template <class Config>
class PieceList {
 public:
  INGOT_DEVICE PieceList(int tiles, int k_tiles, int splits, const StreamK& stream)
      : tiles_(tiles), k_tiles_(k_tiles), slices_(splits) {
    const int cluster = Config::multicast ? 2 : Config::split_k ? splits : 1;
    rank = block_id() % cluster;
    worker = block_id() / cluster;
    workers = block_count() / cluster;
    first_whole_tile_ = worker;
    if constexpr (Config::split_k) {
      first_k_tile_ = k_tiles * rank / cluster;
      k_tiles_ = k_tiles * (rank + 1) / cluster - first_k_tile_;
    } else if constexpr (Config::stream_k) {
      const int start = stream.start(worker, k_tiles);
      shared_length_ = stream.start(worker + 1, k_tiles) - start;
      first_shared_tile_ = static_cast<u32>(start) / k_tiles;
      first_k_tile_ = start - first_shared_tile_ * k_tiles;
      shared_pieces_ = shared_length_ == 0 ? 0 : first_k_tile_ + shared_length_ > k_tiles ? 2 : 1;
      first_whole_tile_ += stream.tiles;
    }
  }

  /// Past the last, a piece whose tile does not exist.
  INGOT_DEVICE Piece operator[](int i) const {
    if constexpr (Config::sliced) {
      const u32 number = worker + i * workers;
      const int slice = number / tiles_;
      const int first = static_cast<u32>(k_tiles_ * slice) / slices_;
      return {slice < slices_ ? static_cast<int>(number) - slice * tiles_ : tiles_, first,
              static_cast<int>(static_cast<u32>(k_tiles_ * (slice + 1)) / slices_) - first, slice};
    }
    if (Config::stream_k && i < shared_pieces_) {
      const int head = smaller(shared_length_, k_tiles_ - first_k_tile_);
      return {first_shared_tile_ + i, i == 0 ? first_k_tile_ : 0, i == 0 ? head : shared_length_ - head};
    }
    return {first_whole_tile_ + (i - shared_pieces_) * workers, Config::split_k ? first_k_tile_ : 0,
            k_tiles_};
  }

  INGOT_DEVICE bool exists(const Piece& piece) const { return piece.tile < tiles_; }

  int rank;
  int worker;
  int workers;

 private:
  int tiles_;
  int k_tiles_;
  int slices_;
  int first_whole_tile_;
  int first_k_tile_ = 0;
  int first_shared_tile_ = 0;
  int shared_length_ = 0;
  int shared_pieces_ = 0;
};
