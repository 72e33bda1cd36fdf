#include "schedule/packing.h"

#include <algorithm>
#include <bitset>
#include <set>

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

struct Block {
  int buffer;
  int first_step;
  int last_step;
  std::int64_t size;
  std::int64_t offset = 0;
};

/// Puts each block, in turn, in the lowest gap among those already placed that are alive with it. Returns the
/// total.
std::int64_t place(std::vector<Block>& blocks, std::size_t step_count) {
  std::vector<std::vector<int>> alive(step_count);
  std::vector<std::vector<int>> starting(step_count);
  std::vector<std::pair<std::int64_t, std::int64_t>> taken;
  std::int64_t total = 0;
  for (int i = 0; i < std::ssize(blocks); ++i) {
    Block& block = blocks[i];
    taken.clear();
    for (int step = block.first_step; step <= block.last_step; ++step) {
      for (const int other : step == block.first_step ? alive[step] : starting[step]) {
        taken.emplace_back(blocks[other].offset, blocks[other].offset + blocks[other].size);
      }
      alive[step].push_back(i);
    }
    starting[block.first_step].push_back(i);
    std::ranges::sort(taken);
    block.offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin - block.offset >= block.size) break;
      block.offset = std::max(block.offset, end);
    }
    total = std::max(total, checked_add(block.offset, block.size));
  }
  return total;
}

}  // namespace

Packing pack_scratch(const Schedule& schedule, Bindings bindings) {
  const std::vector<Usage> usage = usage_of(schedule);
  std::vector<Block> blocks;
  std::vector<std::int64_t> live(schedule.steps.size());
  Packing packing{.offsets = std::vector<std::int64_t>(schedule.buffers.size(), -1)};
  for (int buffer = 0; buffer < std::ssize(usage); ++buffer) {
    const std::vector<int>& steps = usage[buffer].steps;
    if (steps.empty() || schedule.buffers[buffer].kind != Buffer::Kind::scratch) continue;
    blocks.push_back({buffer, steps.front(), steps.back(), packed_size(schedule.buffers[buffer], bindings)});
    for (int step = steps.front(); step <= steps.back(); ++step) {
      live[step] = checked_add(live[step], blocks.back().size);
      packing.live_bytes = std::max(packing.live_bytes, live[step]);
    }
  }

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
  // The analysis is quadratic, so a longer schedule simply runs in order.
  constexpr int most_steps = 2048;
  const int count = static_cast<int>(schedule.steps.size());
  std::vector<std::vector<int>> waits(count);
  if (count > most_steps) {
    for (int step = 1; step < count; ++step) waits[step] = {step - 1};
    return waits;
  }

  // Each element of a buffer is written once, so within one buffer only a read has anything to wait for.
  using Steps = std::bitset<most_steps>;
  std::vector<Steps> needs(count);
  const std::vector<Usage> usage = usage_of(schedule);
  for (int step = 0; step < count; ++step) {
    for (const View* view : reads_of(schedule.steps[step])) {
      for (const int writer : usage[view->buffer].writers) needs[step][writer] = writer < step;
    }
  }
  std::vector<Block> blocks;
  for (int buffer = 0; buffer < std::ssize(usage); ++buffer) {
    if (packing.offsets[buffer] < 0) continue;
    blocks.push_back({buffer, usage[buffer].steps.front(), usage[buffer].steps.back(),
                      packed_size(schedule.buffers[buffer], bindings), packing.offsets[buffer]});
  }
  for (const Block& later : blocks) {
    for (const Block& earlier : blocks) {
      const bool overlap =
          earlier.offset < later.offset + later.size && later.offset < earlier.offset + earlier.size;
      if (!overlap || earlier.last_step >= later.first_step) continue;
      for (const int writer : usage[later.buffer].writers) {
        for (const int user : usage[earlier.buffer].steps) needs[writer][user] = true;
      }
    }
  }

  std::vector<Steps> ancestors(count);
  for (int step = 0; step < count; ++step) {
    for (int other = step - 1; other >= 0; --other) {
      if (!needs[step][other] || ancestors[step][other]) continue;
      waits[step].push_back(other);
      ancestors[step] |= ancestors[other];
      ancestors[step][other] = true;
    }
  }
  return waits;
}

}  // namespace ingot
