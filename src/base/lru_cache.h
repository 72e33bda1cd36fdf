#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace ingot {

/// A map of bounded size, which makes room by dropping the entry that was used longest ago. Values never
/// move. For one thread at a time, even to look up.
template <class Key, class Value>
class LruCache {
 public:
  /// The capacity is at least 1.
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  std::size_t size() const { return entries_.size(); }
  bool is_full() const { return size() == capacity_; }

  /// Null if there is none. Finding an entry counts as using it.
  Value* find(const Key& key) {
    const auto found = index_.find(key);
    return found != index_.end() ? &use(found->second) : nullptr;
  }

  /// The first in the order of the keys that `suits(key, value)`, so that the answer does not depend on what
  /// has been used lately.
  template <class Predicate>
  Value* find_if(Predicate suits) {
    for (const auto& [key, entry] : index_) {
      if (suits(key, std::as_const(entry->value))) return &use(entry);
    }
    return nullptr;
  }

  /// Makes a value from the arguments, in place of any that the key has. If that throws, nothing changes.
  template <class... Arguments>
  Value& emplace(Key key, Arguments&&... arguments) {
    Entries added;
    added.emplace_front(nullptr, std::forward<Arguments>(arguments)...);
    erase(key);
    added.front().key = &index_.emplace(std::move(key), added.begin()).first->first;
    entries_.splice(entries_.begin(), added);
    if (size() > capacity_) erase(*entries_.back().key);
    return entries_.front().value;
  }

  /// The entry that was used last. Null if there is none.
  Value* newest() { return entries_.empty() ? nullptr : &entries_.front().value; }

  /// Gives that entry a key which no other has.
  void rekey_newest(Key key) {
    auto node = index_.extract(*entries_.front().key);
    node.key() = std::move(key);
    entries_.front().key = &index_.insert(std::move(node)).position->first;
  }

  /// Removes the entry that is next to go, for a caller that must destroy it elsewhere. There must be one.
  Value take_oldest() {
    Value value = std::move(entries_.back().value);
    erase(*entries_.back().key);
    return value;
  }

  void erase(const Key& key) {
    if (const auto node = index_.extract(key)) entries_.erase(node.mapped());
  }

  void clear() {
    index_.clear();
    entries_.clear();
  }

  /// Calls `visit(value)` in the order of the keys, which uses none.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [key, entry] : index_) visit(std::as_const(entry->value));
  }

 private:
  struct Entry {
    template <class... Arguments>
    explicit Entry(const Key* its_key, Arguments&&... arguments)
        : key(its_key), value(std::forward<Arguments>(arguments)...) {}

    const Key* key;
    Value value;
  };
  using Entries = std::list<Entry>;

  Value& use(typename Entries::iterator entry) {
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->value;
  }

  std::size_t capacity_;
  /// The newest first.
  Entries entries_;
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace ingot
