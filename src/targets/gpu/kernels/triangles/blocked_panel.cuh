// blocked::Panel, the panel factorisation and TRSM of the blocked algorithms: substitution against a small
// triangle, with a thread to each row.
//
// Every block holds the whole triangle, and factors it too if that is the job, so a panel takes one launch.
// The block that is the last to have read the triangle writes what replaces it.
#pragma once

#include "kernels/triangles/matrix_part.cuh"

enum class PanelJob { solve, solve_unit, factor, invert };

template <class T>
struct PanelProblem {
  MatrixPart<T> triangle;
  MatrixPart<T> rows;
  i64 position;
  /// For each matrix of the batch: how many blocks have read the triangle, and the first pivot that failed.
  int* readers;
  i64* failures;
};

template <class T, int side, PanelJob job>
class PanelSubstitution {
 public:
  static INGOT_DEVICE void run(const PanelProblem<T>& problem) {
    pdl_launch_dependents();
    const int blocks = larger(static_cast<int>((problem.rows.rows + own_rows - 1) / own_rows), 1);
    const int batch = block_id() / blocks;
    const MatrixPart<T> triangle = problem.triangle.from(batch, 0, 0);
    const MatrixPart<T> rows = problem.rows.from(batch, static_cast<i64>(block_id() % blocks) * own_rows, 0);
    const int size = static_cast<int>(triangle.rows);
    const int place = thread_id() - own_rows;
    if (job == PanelJob::invert && place >= 0 && place < side) {
      for (int k = 0; k < side; k += width) store_vector(line(thread_id()) + k, Vector<T, width>{});
      line(thread_id())[place] = 1;
    }
    pdl_wait();
    triangle.template fetch<side, side, threads, pitch>(
        line(triangle_line), [](int i, int j) { return job == PanelJob::solve_unit ? j < i : j <= i; });
    rows.template fetch<own_rows, side, threads, pitch>(line(0), [](int, int) { return true; });
    finish_fetches();
    int earlier_readers = 0;
    if (writes_triangle && thread_id() == threads - 1)
      earlier_readers = atomic_add(problem.readers + batch, 1);

    if constexpr (!factors) {
      if (thread_id() < side) {
        T& diagonal = line(triangle_line + thread_id())[thread_id()];
        diagonal = job == PanelJob::solve_unit ? 1 : 1 / diagonal;
      }
      sync_block();
    }

    int failure = 0;
    INGOT_NO_UNROLL
    for (int first = 0; first < size; first += step) {
      const bool has_work =
          place < 0 ? thread_id() < rows.rows
                    : writes_triangle && place < size && (factors ? place >= first : place < first + step);
      eliminate(first, has_work, failure);
    }
    if (thread_id() == threads - 1) *is_last() = earlier_readers == blocks - 1 ? 1 : 0;
    sync_block();
    rows.template for_each<own_rows, side, threads>([](int i, int j, T* address, bool exists) {
      if (exists) *address = line(i)[j];
    });
    if (!writes_triangle || *is_last() == 0) return;
    triangle.template walk<side, side, threads>([](int i, int j, T* address, bool exists) {
      if (exists && (factors ? j <= i : j >= i)) *address = line(own_rows + i)[j];
    });
    if (thread_id() == 0) problem.readers[batch] = 0;
    // The thread of the triangle's last row has seen every pivot, and then the zeros past the last.
    if (factors && place == size - 1) {
      const i64 number = failure > 0 && failure <= size ? problem.position + failure : 0;
      if (problem.position == 0 || (number != 0 && problem.failures[batch] == 0))
        problem.failures[batch] = number;
    }
  }

 private:
  static constexpr bool factors = job == PanelJob::factor;
  static constexpr bool writes_triangle = factors || job == PanelJob::invert;
  static constexpr int threads = 128;
  static constexpr int own_rows = 64;
  /// Columns that are finished at a time.
  static constexpr int step = 8;
  static constexpr int width = 16 / sizeof(T);
  static constexpr int pitch = side + width;
  /// Shared memory has a line for each thread's row. After the block's own rows come the triangle's, or when
  /// inverting, those of the identity and then the triangle's.
  static constexpr int triangle_line = job == PanelJob::invert ? own_rows + side : own_rows;

  static INGOT_DEVICE T* line(int number) { return reinterpret_cast<T*>(shared_memory()) + number * pitch; }
  static INGOT_DEVICE int* is_last() { return reinterpret_cast<int*>(line(0) + side); }

  static INGOT_DEVICE void load_step(const T* from, T* values) {
    INGOT_UNROLL
    for (int i = 0; i < step; i += width) decode_vector(load_vector<width>(from + i), values + i);
  }

  static INGOT_DEVICE void store_step(T* to, const T* values) {
    INGOT_UNROLL
    for (int i = 0; i < step; i += width) store_vector(to + i, encode_vector<T, width>(values + i));
  }

  /// Terms are summed in runs, and all before they are subtracted, so that large numbers are seldom rounded.
  static INGOT_DEVICE T dot(const T* a, const T* b, int count) {
    T sum = 0;
    INGOT_UNROLL
    for (int k = 0; k < step; ++k) {
      if (k < count) sum += a[k] * b[k];
    }
    return sum;
  }

  /// What is left of this thread's elements from column `first`, once the columns before are applied.
  static INGOT_DEVICE void apply_earlier_columns(int first, T* x) {
    T sums[step] = {};
    INGOT_NO_UNROLL
    for (int k = 0; k < first; k += step) {
      T own[step];
      load_step(line(thread_id()) + k, own);
      INGOT_UNROLL
      for (int c = 0; c < step; ++c) {
        T other[step];
        load_step(line(triangle_line + first + c) + k, other);
        sums[c] += dot(own, other, step);
      }
    }
    load_step(line(thread_id()) + first, x);
    INGOT_UNROLL
    for (int c = 0; c < step; ++c) x[c] -= sums[c];
  }

  /// Finishes `step` columns. Each thread factors their corner of the triangle for itself, in registers.
  static INGOT_DEVICE void eliminate(int first, bool has_work, int& failure) {
    T x[step];
    if (has_work) apply_earlier_columns(first, x);
    const int corner_row = thread_id() - own_rows - first;
    // A place that the barriers keep apart from the lines being read and written.
    T* const exchange = line(own_rows + side);
    if constexpr (factors) {
      if (corner_row >= 0 && corner_row < step) {
        if (!has_work) load_step(line(thread_id()) + first, x);
        store_step(exchange + corner_row * step, x);
      }
      sync_block();
    }
    if (has_work) {
      T corner[step][step];
      INGOT_UNROLL
      for (int i = 0; i < step; ++i)
        load_step(factors ? exchange + i * step : line(triangle_line + first + i) + first, corner[i]);
      INGOT_UNROLL
      for (int c = 0; c < step; ++c) {
        // A triangle that is given has had its diagonal inverted.
        T diagonal = corner[c][c];
        T reciprocal = diagonal;
        if constexpr (factors) {
          const T pivot = diagonal - dot(corner[c], corner[c], c);
          const bool is_sound = pivot > 0 && pivot < infinity;
          if (!is_sound && failure == 0) failure = first + c + 1;
          const T root = square_root(is_sound ? pivot : 1, reciprocal);
          diagonal = is_sound ? root : pivot;
        }
        INGOT_UNROLL
        for (int i = c + 1; i < (factors ? step : 0); ++i)
          corner[i][c] = (corner[i][c] - dot(corner[i], corner[c], c)) * reciprocal;
        x[c] = factors && corner_row == c ? diagonal : (x[c] - dot(x, corner[c], c)) * reciprocal;
      }
      store_step(line(thread_id()) + first, x);
    }
    if constexpr (factors) sync_block();
  }

  /// Each pivot waits for the one before. In float32, one step of Newton's method from the chip's estimate
  /// rounds as well as the library does, in a third of the time.
  static INGOT_DEVICE T square_root(T x, T& reciprocal) {
    if constexpr (is_same<T, float>) {
      const float estimate = reciprocal_root(x);
      const float rough = x * estimate;
      const float root = fmaf(fmaf(-rough, rough, x), estimate / 2, rough);
      reciprocal = fmaf(fmaf(-root, estimate, 1.0F), estimate, estimate);
      return root;
    } else {
      const T root = sqrt(x);
      reciprocal = 1 / root;
      return root;
    }
  }
};
