#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "llm/generation/sequence.h"

namespace ingot::llm {

struct Capacity {
  /// Without the spare one. They hold any one sequence.
  std::int64_t pages = 0;
  std::int64_t page_size = 0;
  /// In one step. There are no more rows than tokens.
  std::int64_t rows = 0;
  std::int64_t tokens = 0;
  /// The most tokens in a step while few sequences run or wait, so that a prompt holds no stream up for long.
  std::int64_t quiet_tokens = tokens;
  /// For the inputs of all the steps that are kept prepared. A block table is large if many sequences run
  /// beside a long one.
  std::int64_t prepared_bytes = 256 << 20;
};

/// Past `quiet_tokens`, a step may have so many for each sequence. Under such load throughput matters more.
constexpr std::int64_t tokens_per_sequence = 64;

/// Decides what each step computes: continuous batching with chunked prefill, first come first served.
///
/// A sequence is admitted once there are pages for its prompt, and takes more as it grows. When they run out
/// the youngest is preempted, to be computed again later. So the oldest always advances, and none starves.
///
/// Steps run in the order of their planning, so a page may change hands while its last step is in flight.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity) : capacity_(capacity), pages_(capacity.pages) {}

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  /// Frees its pages. Does nothing to one that has finished.
  void finish(Sequence& sequence);

  /// Empty if nothing can run. All steps but the latest must have been read.
  Step plan();
  /// Takes in the token that a step has sampled for an unfinished sequence, and finishes that if it is over.
  FinishReason append(Sequence& sequence, Token token);

  /// After an empty plan with no step in flight: whether a sequence could run, but for the pages or the rows
  /// of others that wait for their masks.
  bool is_blocked() const;
  void preempt_youngest();
  /// Forgets the contents of every page, and the tokens in flight.
  void start_again();

  std::map<std::string, std::int64_t> stats() const;

 private:
  std::int64_t missing_pages(const Sequence& sequence) const;
  bool make_room_for(std::size_t position);
  bool admit(Sequence& sequence);
  std::int64_t add_chunk(Step& step, const std::shared_ptr<Sequence>& sequence, std::int64_t budget);
  void publish(Sequence& sequence);
  void release(Sequence& sequence);

  const Capacity capacity_;
  PageAllocator pages_;
  /// The oldest first.
  std::deque<std::shared_ptr<Sequence>> running_;
  std::deque<std::shared_ptr<Sequence>> waiting_;

  std::int64_t steps_ = 0;
  std::int64_t preemptions_ = 0;
  std::int64_t computed_tokens_ = 0;
  std::int64_t shared_tokens_ = 0;
  std::int64_t generated_tokens_ = 0;
};

}  // namespace ingot::llm
