// Memory planning. Liveness gives each scratch buffer a range of steps, and buffers whose ranges are disjoint
// may share bytes of one arena. The best packing is NP-hard, so this is greedy by size, with first fit.
// Shared bytes add write-after-read dependencies, which a target must respect if it runs steps concurrently.
#include "schedule/packing.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/check.h"

namespace ingot {
namespace {

constexpr std::int64_t alignment = 256;

/// The steps that touch one buffer, in order.
struct Usage {
  std::vector<int> steps;
  std::vector<int> writers;
};

std::vector<Usage> usage_of(const Schedule& schedule) {
  std::vector<Usage> usage(schedule.buffers.size());
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    std::vector<int> written = step.temporaries;
    for (const View* view : writes_of(step)) written.push_back(view->buffer);
    for (const View* view : reads_of(step)) usage[view->buffer].steps.push_back(i);
    for (const int buffer : written) {
      usage[buffer].steps.push_back(i);
      if (schedule.buffers[buffer].kind != Buffer::Kind::constant) usage[buffer].writers.push_back(i);
    }
  }
  return usage;
}

std::int64_t packed_size(const Buffer& buffer, Bindings bindings) {
  return checked_add(buffer.bytes.evaluate(bindings), alignment - 1) / alignment * alignment;
}

/// A set of bytes, as sorted ranges that do not touch.
class ByteRanges {
 public:
  bool empty() const { return ranges_.empty(); }

  /// The lowest offset, from this one on, at which `size` bytes are all outside the set.
  std::int64_t next_gap(std::int64_t offset, std::int64_t size) const {
    auto range = std::ranges::upper_bound(ranges_, offset, {}, &Range::end);
    for (; range != ranges_.end() && range->begin - offset < size; ++range) offset = range->end;
    return offset;
  }

  /// Returns false if the set held them all already.
  bool add(std::int64_t begin, std::int64_t end) {
    const auto first = std::ranges::lower_bound(ranges_, begin, {}, &Range::end);
    if (first != ranges_.end() && first->begin <= begin && end <= first->end) return false;
    auto last = first;
    for (; last != ranges_.end() && last->begin <= end; ++last) {
      begin = std::min(begin, last->begin);
      end = std::max(end, last->end);
    }
    ranges_.insert(ranges_.erase(first, last), {begin, end});
    return true;
  }

 private:
  struct Range {
    std::int64_t begin;
    std::int64_t end;
  };

  std::vector<Range> ranges_;
};

/// The bytes in use at each step, as a segment tree over the steps. A live range is a few of its spans, and
/// buffers that lie side by side merge there, so a search does not visit every buffer that is live.
class Occupancy {
 public:
  explicit Occupancy(std::size_t step_count) : leaves_(std::bit_ceil(step_count)), spans_(2 * leaves_) {}

  /// Takes the lowest `size` bytes that are free from step `first` to step `last`, and returns their offset.
  std::int64_t take_lowest(int first, int last, std::int64_t size) {
    if (size == 0) return 0;
    parts_.clear();
    for (std::size_t low = leaves_ + first, high = leaves_ + last + 1; low < high; low /= 2, high /= 2) {
      if (low % 2 != 0) parts_.push_back(low++);
      if (high % 2 != 0) parts_.push_back(--high);
    }
    obstacles_.clear();
    const auto avoid = [&](const ByteRanges& bytes) {
      if (!bytes.empty()) obstacles_.push_back(&bytes);
    };
    for (const std::size_t part : parts_) avoid(spans_[part].within);
    // A span above one of the parts holds the first step or the last.
    for (std::size_t low = leaves_ + first, high = leaves_ + last; low > 0; low /= 2, high /= 2) {
      avoid(spans_[low].throughout);
      if (high != low) avoid(spans_[high].throughout);
    }

    std::int64_t offset = 0;
    for (std::int64_t tried = -1; std::exchange(tried, offset) != offset;) {
      for (const ByteRanges* obstacle : obstacles_) offset = obstacle->next_gap(offset, size);
    }
    const std::int64_t end = checked_add(offset, size);
    for (std::size_t span : parts_) {
      spans_[span].throughout.add(offset, end);
      while (span > 0 && spans_[span].within.add(offset, end)) span /= 2;
    }
    return offset;
  }

 private:
  struct Span {
    /// Of the live ranges that have this span as a part.
    ByteRanges throughout;
    /// The same, for this span and all those below it.
    ByteRanges within;
  };

  std::size_t leaves_;
  /// The root is at 1, and the halves of span i are at 2 i and 2 i + 1.
  std::vector<Span> spans_;
  /// For one call of `take_lowest`; kept to spare it the allocations.
  std::vector<std::size_t> parts_;
  std::vector<const ByteRanges*> obstacles_;
};

struct Block {
  int buffer;
  int first_step;
  int last_step;
  std::int64_t size;
  std::int64_t offset = 0;
};

/// Puts each block, in order, in the lowest gap among those already placed that are live with it. Returns the
/// total.
std::int64_t place(std::vector<Block>& blocks, std::size_t step_count) {
  Occupancy occupancy(step_count);
  std::int64_t total = 0;
  for (Block& block : blocks) {
    block.offset = occupancy.take_lowest(block.first_step, block.last_step, block.size);
    total = std::max(total, block.offset + block.size);
  }
  return total;
}

/// The buffer that last lay in each byte of the arena.
class Tenants {
 public:
  /// Returns those whose bytes the block takes.
  std::vector<int> move_in(const Block& block) {
    const auto first = boundary_at(block.offset);
    const auto end = boundary_at(block.offset + block.size);
    std::vector<int> earlier;
    for (auto run = first; run != end; ++run) {
      if (run->second != nobody) earlier.push_back(run->second);
    }
    first->second = block.buffer;
    runs_.erase(std::next(first), end);
    return earlier;
  }

 private:
  static constexpr int nobody = -1;

  std::map<std::int64_t, int>::iterator boundary_at(std::int64_t offset) {
    return runs_.try_emplace(offset, std::prev(runs_.upper_bound(offset))->second).first;
  }

  /// By the offset at which each begins.
  std::map<std::int64_t, int> runs_ = {{0, nobody}};
};

}  // namespace

Packing pack_scratch(const Schedule& schedule, Bindings bindings) {
  const std::vector<Usage> usage = usage_of(schedule);
  std::vector<Block> blocks;
  // At first, each step's change from the one before.
  std::vector<std::int64_t> live(schedule.steps.size());
  Packing packing{.offsets = std::vector<std::int64_t>(schedule.buffers.size(), -1)};
  for (int buffer = 0; buffer < std::ssize(usage); ++buffer) {
    const std::vector<int>& steps = usage[buffer].steps;
    if (steps.empty() || schedule.buffers[buffer].kind != Buffer::Kind::scratch) continue;
    blocks.push_back({buffer, steps.front(), steps.back(), packed_size(schedule.buffers[buffer], bindings)});
    const Block& block = blocks.back();
    live[block.first_step] = checked_add(live[block.first_step], block.size);
    if (const int after = block.last_step + 1; after < std::ssize(live))
      live[after] = checked_add(live[after], -block.size);
  }
  std::partial_sum(live.begin(), live.end(), live.begin(), checked_add);
  if (!live.empty()) packing.live_bytes = std::ranges::max(live);

  std::ranges::stable_sort(blocks, std::greater(), &Block::size);
  packing.bytes = place(blocks, live.size());
  if (packing.bytes > packing.live_bytes) {
    // Largest first can strand a long-lived block above gaps. Longest first is the usual cure.
    std::vector<Block> by_life = blocks;
    std::ranges::stable_sort(by_life, std::greater(),
                             [](const Block& block) { return block.last_step - block.first_step; });
    if (const std::int64_t bytes = place(by_life, live.size()); bytes < packing.bytes) {
      packing.bytes = bytes;
      blocks = std::move(by_life);
    }
  }
  for (const Block& block : blocks) packing.offsets[block.buffer] = block.offset;
  packing.live_by_step = std::move(live);
  return packing;
}

std::vector<std::vector<int>> step_sources(const Schedule& schedule) {
  const std::vector<Usage> usage = usage_of(schedule);
  std::vector<std::vector<int>> sources;
  for (const Step& step : schedule.steps) {
    std::set<int> writers;
    for (const View* view : reads_of(step)) {
      for (const int writer : usage[view->buffer].writers) {
        if (writer < std::ssize(sources)) writers.insert(writer);
      }
    }
    sources.emplace_back(writers.begin(), writers.end());
  }
  return sources;
}

std::vector<std::vector<int>> step_dependencies(const Schedule& schedule, const Packing& packing,
                                                Bindings bindings) {
  // Each step has a set of all its ancestors, so a longer schedule simply runs in order.
  constexpr int most_steps = 2048;
  const int count = static_cast<int>(schedule.steps.size());
  std::vector<std::vector<int>> waits(count);
  if (count > most_steps) {
    for (int step = 1; step < count; ++step) waits[step] = {step - 1};
    return waits;
  }

  // Each element of a buffer is written once, so within one buffer only a read has anything to wait for.
  std::vector<std::vector<int>> needs(count);
  const std::vector<Usage> usage = usage_of(schedule);
  for (int step = 0; step < count; ++step) {
    for (const View* view : reads_of(schedule.steps[step])) {
      const std::vector<int>& writers = usage[view->buffer].writers;
      needs[step].insert(needs[step].end(), writers.begin(), writers.end());
    }
  }
  std::vector<Block> blocks;
  for (int buffer = 0; buffer < std::ssize(usage); ++buffer) {
    if (packing.offsets[buffer] < 0) continue;
    blocks.push_back({buffer, usage[buffer].steps.front(), usage[buffer].steps.back(),
                      packed_size(schedule.buffers[buffer], bindings), packing.offsets[buffer]});
  }
  // A block waits only for the last to use its bytes, which has waited for those before.
  std::ranges::stable_sort(blocks, {}, &Block::first_step);
  Tenants tenants;
  for (const Block& block : blocks) {
    if (block.size == 0) continue;
    for (const int earlier : tenants.move_in(block)) {
      const std::vector<int>& users = usage[earlier].steps;
      for (const int writer : usage[block.buffer].writers)
        needs[writer].insert(needs[writer].end(), users.begin(), users.end());
    }
  }

  std::vector<std::bitset<most_steps>> ancestors(count);
  for (int step = 0; step < count; ++step) {
    std::ranges::sort(needs[step], std::greater());
    for (const int other : needs[step]) {
      if (other >= step || ancestors[step][other]) continue;
      waits[step].push_back(other);
      ancestors[step] |= ancestors[other];
      ancestors[step][other] = true;
    }
  }
  return waits;
}

}  // namespace ingot
