// Attention over a paged KV cache. A task takes a run of one sequence's tokens, with the query heads that
// share a KV head as their rows, and gathers that head's keys and values a block at a time for the online
// softmax. A few rows, as in decoding, read them where they lie instead.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/matrix/online_softmax.h"

namespace ingot::cpu {
namespace {

/// More rows than this are worth packing keys and values for.
constexpr std::int64_t most_direct_rows = 16;

/// Tokens that follow each other in one sequence.
struct Run {
  std::int64_t first_token = 0;
  std::int64_t tokens = 0;
  std::int64_t sequence = 0;
  std::int64_t first_position = 0;
};

class PagedAttention final : public Kernel {
 public:
  PagedAttention(const Workshop& shop, const Step& step)
      : op_(std::get<op::PagedAttention>(*step.op)),
        in_(step.inputs),
        out_(step.outputs[0]),
        routines_(shop.routines),
        arithmetic_(out_.dtype, shop.routines),
        cache_(shop.routines.cache(in_[1].dtype)),
        heads_(out_.shape[1].fix()),
        sharing_(heads_ / in_[1].shape[1].fix()),
        group_(sharing_) {
    while (group_ > most_queries || sharing_ % group_ != 0) --group_;
  }

  std::string name() const override { return "paged attention"; }

  void run(const Frame& frame) const override {
    if (arithmetic_.accumulator == DType::f64) {
      run_as<double>(frame);
    } else {
      run_as<float>(frame);
    }
  }

 private:
  std::vector<Run> runs_of(const Frame& frame) const {
    const auto* sequences = frame.data<std::int64_t>(in_[3]);
    const auto* positions = frame.data<std::int64_t>(in_[4]);
    std::vector<Run> runs;
    for (std::int64_t token = 0; token < frame(out_.shape[0]); ++token) {
      if (runs.empty() || (runs.back().tokens + 1) * group_ > most_queries ||
          runs.back().sequence != sequences[token] ||
          runs.back().first_position + runs.back().tokens != positions[token])
        runs.push_back({token, 0, sequences[token], positions[token]});
      ++runs.back().tokens;
    }
    return runs;
  }

  std::int64_t first_key(std::int64_t position) const {
    return op_.sliding_window > 0 ? std::max<std::int64_t>(position - op_.sliding_window + 1, 0) : 0;
  }

  /// Calls `body(key - first, rows, length)` for each stretch of one head's keys or values that lies in a
  /// page.
  template <class Body>
  void for_each_page(const Frame& frame, const View& cache, const Run& run, std::int64_t key_head,
                     std::int64_t first, std::int64_t count, Body body) const {
    const std::int64_t page_size = frame(cache.shape[2]);
    const Matrix slots = {cache.dtype, frame.data(cache), frame(cache.shape[3])};
    const auto from = [&](std::int64_t page, std::int64_t slot) {
      return slots.from((page * (heads_ / sharing_) + key_head) * page_size + slot, 0);
    };
    if (!op_.has_table) return body(0, from(run.sequence, first), count);
    const std::int64_t* page =
        frame.data<std::int64_t>(in_[5]) + run.sequence * frame(in_[5].shape[1]) + first / page_size;
    for (std::int64_t done = 0, slot = first % page_size; done < count; slot = 0) {
      const std::int64_t length = std::min(page_size - slot, count - done);
      body(done, from(*page++, slot), length);
      done += length;
    }
  }

  /// The keys or values from `first` on as one matrix, which is `room` if they lie in several pages.
  Matrix gathered(const Frame& frame, const View& cache, const Run& run, std::int64_t key_head,
                  std::int64_t first, std::int64_t count, Matrix room) const {
    for_each_page(frame, cache, run, key_head, first, count,
                  [&](std::int64_t done, const Matrix& rows, std::int64_t length) {
                    if (length == count) {
                      room = rows;
                    } else {
                      copy_matrix(rows, room.from(done, 0), length, rows.row_stride);
                    }
                  });
    return room;
  }

  /// The addresses of a block's keys, then of its values, and then of what is read next.
  void list_rows(const Frame& frame, const Run& run, std::int64_t key_head, std::int64_t first,
                 std::int64_t count, const void** addresses) const {
    const auto add = [&](std::int64_t /*done*/, const Matrix& rows, std::int64_t length) {
      const std::int64_t stride = rows.row_stride * static_cast<std::int64_t>(size_of(rows.dtype));
      for (std::int64_t i = 0; i < length; ++i)
        addresses[i] = static_cast<const char*>(rows.data) + i * stride;
      addresses += length;
    };
    for_each_page(frame, in_[1], run, key_head, first, count, add);
    for_each_page(frame, in_[2], run, key_head, first, count, add);
    std::fill_n(addresses, CacheCall::lookahead, addresses[-1]);
    const std::int64_t left = run.first_position + run.tokens - first - count;
    for_each_page(frame, in_[1], run, key_head, first + count,
                  std::min<std::int64_t>(left, CacheCall::lookahead), add);
  }

  template <class T>
  void attend(const Frame& frame, const Run& run, std::int64_t first_head, OnlineSoftmax<T>& softmax,
              T* room) const {
    const std::int64_t head_dim = frame(in_[0].shape[2]);
    const std::int64_t value_dim = frame(out_.shape[2]);
    const auto heads_of = [&](const View& view, std::int64_t token) {
      return Matrix{view.dtype, frame.data(view), frame(view.shape[2])}.from(
          (run.first_token + token) * heads_ + first_head, 0);
    };
    const std::int64_t rows = run.tokens * group_;
    for (std::int64_t token = 0; token < run.tokens; ++token)
      copy_matrix(heads_of(in_[0], token), softmax.queries().from(token * group_, 0), group_, head_dim);
    softmax.begin(rows, op_.scale);

    const std::int64_t end = run.first_position + run.tokens;
    const std::int64_t key_head = first_head / sharing_;
    const bool is_direct = cache_.score != nullptr && rows <= most_direct_rows &&
                           head_dim % routines_.lanes == 0 && value_dim % routines_.lanes == 0;
    const void* addresses[2 * most_keys + CacheCall::lookahead];
    for (std::int64_t key = first_key(run.first_position); key < end; key += most_keys) {
      const std::int64_t count = std::min(most_keys, end - key);
      const auto block_of = [&](const View& cache, std::int64_t width) {
        return gathered(frame, cache, run, key_head, key, count, {arithmetic_.accumulator, room, width});
      };
      if (is_direct) list_rows(frame, run, key_head, key, count, addresses);
      is_direct ? softmax.score(cache_, addresses, count) : softmax.score(block_of(in_[1], head_dim), count);
      for (std::int64_t row = 0; row < rows; ++row) {
        T* scores = softmax.scores(row);
        if (op_.softcap != 0) softmax.cap(row, count, static_cast<T>(op_.softcap));
        const std::int64_t position = run.first_position + row / group_;
        std::fill_n(scores, std::clamp<std::int64_t>(first_key(position) - key, 0, count), -softmax.infinity);
        softmax.weigh(row, std::clamp<std::int64_t>(position + 1 - key, 0, count), count);
      }
      is_direct ? softmax.accumulate(cache_, addresses + count, count)
                : softmax.accumulate(block_of(in_[2], value_dim), count);
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      if (op_.has_sinks) softmax.add_sink(row, frame.data<float>(in_.back())[first_head + row % group_]);
      softmax.normalize(row);
    }
    for (std::int64_t token = 0; token < run.tokens; ++token)
      copy_matrix(softmax.results().from(token * group_, 0), heads_of(out_, token), group_, value_dim);
  }

  template <class T>
  void run_as(const Frame& frame) const {
    const std::vector<Run> runs = runs_of(frame);
    const std::int64_t groups = heads_ / group_;
    const std::int64_t head_dim = frame(in_[0].shape[2]);
    const std::int64_t value_dim = frame(out_.shape[2]);
    // Heads are outermost, since the runs of a prompt differ much in length, and each thread then has them
    // all.
    parallel_for(groups * std::ssize(runs), 1, [&](std::int64_t begin, std::int64_t end) {
      OnlineSoftmax<T> softmax(head_dim, value_dim, arithmetic_, routines_);
      auto* room = reinterpret_cast<T*>(
          working_memory(Purpose::library, most_keys * std::max(head_dim, value_dim) * sizeof(T)));
      for (std::int64_t task = begin; task < end; ++task)
        attend(frame, runs[task % runs.size()], task / std::ssize(runs) * group_, softmax, room);
    });
  }

  op::PagedAttention op_;
  std::vector<View> in_;
  View out_;
  const Routines& routines_;
  Arithmetic arithmetic_;
  CacheRoutines cache_;
  std::int64_t heads_;
  /// The query heads of a KV head, and as many of those as one task takes.
  std::int64_t sharing_;
  std::int64_t group_;
};

}  // namespace

std::unique_ptr<Kernel> make_paged_attention(Workshop& shop, Step& step) {
  return std::make_unique<PagedAttention>(shop, step);
}

}  // namespace ingot::cpu
