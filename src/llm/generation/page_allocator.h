#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ingot/llm.h"

namespace ingot::llm {

using Page = std::int32_t;
/// Takes the writes of padding, and is never handed out.
constexpr Page spare_page = 0;

/// Stands for the tokens of some full pages, from the start of a sequence. Numbers are never used again, so
/// two sequences have the same one only if they have the same tokens: no hash is trusted.
using PrefixId = std::int64_t;
/// Each variant of the model, by adapter and RoPE, has its own, since it gives other keys and values.
constexpr PrefixId empty_prefix(int variant) { return -variant; }

/// Hands out the pages of the KV cache, and counts their users. A published page keeps its contents after its
/// last user has gone, until there is no other to hand out.
class PageAllocator {
 public:
  /// The pages are numbered from 1 to `count`.
  explicit PageAllocator(std::int64_t count);

  std::int64_t count() const { return std::ssize(entries_) - 1; }
  /// Those without a user.
  std::int64_t available() const { return std::ssize(blank_) + std::ssize(idle_); }

  /// One must be available.
  Page allocate();
  void release(Page page);

  /// Says that the page holds `tokens` after `before`, and will not be written again. Gives the longer
  /// prefix.
  PrefixId publish(Page page, PrefixId before, std::span<const Token> tokens);
  /// Adds a user to the page that holds these, if any does, and gives it with the longer prefix.
  std::optional<std::pair<Page, PrefixId>> share(PrefixId before, std::span<const Token> tokens);

 private:
  using Published = std::map<std::pair<PrefixId, Tokens>, Page>;
  struct Entry {
    int users = 0;
    /// The prefix that ends with this page, if it is published.
    std::optional<PrefixId> prefix;
    Published::iterator in_published;
    std::list<Page>::iterator in_idle;
  };

  std::vector<Entry> entries_;
  std::vector<Page> blank_;
  /// Published pages without a user, the longest idle first.
  std::list<Page> idle_;
  Published published_;
  PrefixId last_prefix_ = 0;
};

}  // namespace ingot::llm
