#include "llm/generation/scheduler.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <ranges>

#include "base/check.h"

namespace ingot::llm {
namespace {

/// Admission leaves a free page for this many running sequences, or their next tokens would often preempt the
/// sequence that has just been computed.
constexpr std::int64_t sequences_per_spare_page = 2;

}  // namespace

void Scheduler::finish(Sequence& sequence) {
  if (std::exchange(sequence.is_finished, true)) return;
  auto& queue = sequence.pages.empty() ? waiting_ : running_;
  release(sequence);
  queue.erase(std::ranges::find(queue, &sequence, &std::shared_ptr<Sequence>::get));
}

Step Scheduler::plan() {
  Step step;
  const auto load = static_cast<std::int64_t>(std::bit_ceil(running_.size() + waiting_.size()));
  std::int64_t budget = std::clamp(load * tokens_per_sequence, capacity_.quiet_tokens, capacity_.tokens);
  const std::int64_t preemptions = preemptions_;
  for (auto i = std::ssize(running_) - 1; i >= 0; --i) {
    if (!running_[i]->has_outgrown_rope() || !running_[i]->can_run()) continue;
    release(*running_[i]);
    waiting_.push_front(running_[i]);
    running_.erase(running_.begin() + i);
  }
  // Only the youngest can be part of the way through its prompt, so the others always have their token.
  for (std::size_t i = 0; i < running_.size() && budget > 0; ++i) {
    if (running_[i]->can_run() && make_room_for(i)) budget -= add_chunk(step, running_[i], budget);
  }
  for (auto next = waiting_.begin(); next != waiting_.end() && budget > 0 && preemptions == preemptions_;) {
    if (!(*next)->can_run()) {
      ++next;
      continue;
    }
    if (!admit(**next)) break;
    budget -= add_chunk(step, running_.emplace_back(*next), budget);
    next = waiting_.erase(next);
  }
  // Not before now: a step never reads a page that it writes for another sequence.
  for (const Chunk& chunk : step) publish(*chunk.sequence);
  steps_ += step.empty() ? 0 : 1;
  return step;
}

std::int64_t Scheduler::missing_pages(const Sequence& sequence) const {
  return divide_up(sequence.length(), capacity_.page_size) - std::ssize(sequence.pages);
}

/// False if the running sequence at that position has itself had to go.
bool Scheduler::make_room_for(std::size_t position) {
  while (position < running_.size() && missing_pages(*running_[position]) > pages_.available())
    preempt_youngest();
  return position < running_.size();
}

/// Gives it the published pages of its longest prefix, if there is room for the rest.
bool Scheduler::admit(Sequence& sequence) {
  INGOT_CHECK(sequence.in_flight == 0);
  if (std::ssize(running_) == capacity_.rows) return false;
  const std::int64_t size = capacity_.page_size;
  sequence.has_long_rope = sequence.needs_long_rope();
  sequence.prefix = empty_prefix(2 * sequence.adapter + (sequence.has_long_rope ? 1 : 0));
  // The last token is always computed, for its logits.
  while (sequence.computed + size < sequence.length()) {
    const auto shared =
        pages_.share(sequence.prefix, std::span(sequence.tokens).subspan(sequence.computed, size));
    if (!shared) break;
    sequence.pages.push_back(shared->first);
    sequence.prefix = shared->second;
    sequence.computed = ++sequence.published * size;
  }
  if (missing_pages(sequence) + std::ssize(running_) / sequences_per_spare_page > pages_.available()) {
    release(sequence);
    return false;
  }
  shared_tokens_ += sequence.computed;
  return true;
}

/// Gives the number of its tokens.
std::int64_t Scheduler::add_chunk(Step& step, const std::shared_ptr<Sequence>& sequence,
                                  std::int64_t budget) {
  Sequence& s = *sequence;
  while (missing_pages(s) > 0) s.pages.push_back(pages_.allocate());
  Chunk chunk = {sequence, s.computed, std::min(s.length(), s.computed + budget)};
  chunk.samples = chunk.end == s.length();
  if (s.in_flight > 0) chunk.fed_by = s.row_in_flight;
  if (chunk.samples) {
    ++s.in_flight;
    s.row_in_flight = static_cast<int>(step.size());
  }
  s.computed = chunk.end;
  step.push_back(chunk);
  computed_tokens_ += chunk.end - chunk.begin;
  return chunk.end - chunk.begin;
}

FinishReason Scheduler::append(Sequence& sequence, Token token) {
  --sequence.in_flight;
  ++generated_tokens_;
  sequence.tokens.push_back(token);
  sequence.mask.clear();
  if (has_penalties(*sequence.sampling)) ++sequence.counts[token];
  const bool stops = std::ranges::count(sequence.sampling->stop_tokens, token) > 0;
  if (!stops && std::ssize(sequence.tokens) < sequence.last_length) return FinishReason::none;
  finish(sequence);
  return stops ? FinishReason::stop : FinishReason::length;
}

void Scheduler::publish(Sequence& sequence) {
  const std::int64_t size = capacity_.page_size;
  const std::int64_t full = std::min(sequence.computed, std::ssize(sequence.tokens)) / size;
  for (std::int64_t& page = sequence.published; page < full; ++page) {
    sequence.prefix = pages_.publish(sequence.pages[page], sequence.prefix,
                                     std::span(sequence.tokens).subspan(page * size, size));
  }
}

void Scheduler::release(Sequence& sequence) {
  publish(sequence);
  // The last first, so that a prefix outlasts what continues it.
  for (const Page page : sequence.pages | std::views::reverse) pages_.release(page);
  sequence.pages.clear();
  sequence.computed = sequence.published = 0;
}

bool Scheduler::is_blocked() const { return std::ranges::any_of(waiting_, &Sequence::can_run); }

void Scheduler::preempt_youngest() {
  INGOT_CHECK(!running_.empty());
  release(*running_.back());
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++preemptions_;
}

void Scheduler::start_again() {
  while (!running_.empty()) preempt_youngest();
  for (const auto& sequence : waiting_) sequence->in_flight = 0;
  pages_ = PageAllocator(capacity_.pages);
}

std::map<std::string, std::int64_t> Scheduler::stats() const {
  return {{"pages", pages_.count()},          {"free_pages", pages_.available()},
          {"page_size", capacity_.page_size}, {"running", std::ssize(running_)},
          {"waiting", std::ssize(waiting_)},  {"steps", steps_},
          {"preemptions", preemptions_},      {"computed_tokens", computed_tokens_},
          {"shared_tokens", shared_tokens_},  {"generated_tokens", generated_tokens_},
          {"max_running", capacity_.rows}};
}

}  // namespace ingot::llm
