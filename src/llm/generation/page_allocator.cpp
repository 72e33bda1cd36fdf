#include "llm/generation/page_allocator.h"

#include <numeric>

#include "base/check.h"

namespace ingot::llm {

PageAllocator::PageAllocator(std::int64_t count) : entries_(count + 1), blank_(count) {
  std::iota(blank_.rbegin(), blank_.rend(), spare_page + 1);
}

Page PageAllocator::allocate() {
  INGOT_CHECK(available() > 0);
  Page page = spare_page;
  if (blank_.empty()) {
    page = idle_.front();
    idle_.pop_front();
    published_.erase(entries_[page].in_published);
  } else {
    page = blank_.back();
    blank_.pop_back();
  }
  entries_[page] = {.users = 1};
  return page;
}

void PageAllocator::release(Page page) {
  Entry& entry = entries_[page];
  INGOT_CHECK(entry.users > 0);
  if (--entry.users > 0) return;
  if (!entry.prefix) {
    blank_.push_back(page);
  } else {
    entry.in_idle = idle_.insert(idle_.end(), page);
  }
}

PrefixId PageAllocator::publish(Page page, PrefixId before, std::span<const Token> tokens) {
  // Of two pages that were computed side by side, the second stays private.
  const auto [found, is_new] = published_.try_emplace({before, Tokens(tokens.begin(), tokens.end())}, page);
  if (is_new) {
    entries_[page].prefix = ++last_prefix_;
    entries_[page].in_published = found;
  }
  return *entries_[found->second].prefix;
}

std::optional<std::pair<Page, PrefixId>> PageAllocator::share(PrefixId before,
                                                              std::span<const Token> tokens) {
  const auto found = published_.find({before, Tokens(tokens.begin(), tokens.end())});
  if (found == published_.end()) return std::nullopt;
  Entry& entry = entries_[found->second];
  if (entry.users++ == 0) idle_.erase(entry.in_idle);
  return std::pair(found->second, *entry.prefix);
}

}  // namespace ingot::llm
