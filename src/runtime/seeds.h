#pragma once

#include <atomic>
#include <cstdint>

#include "ingot/options.h"

/// A random operator's numbers follow from a seed, which lowering fixes, and from the request's number.
namespace ingot::runtime {

/// The same options, with a seed from the system's entropy unless they have one.
Options with_seed(Options options);

/// Keeps a forked child from repeating its parent's numbers, by marking its requests' numbers as
/// ir/random.h describes. It does nothing where the options give a seed.
class ForkWatch {
 public:
  explicit ForkWatch(const Options& options);

  /// Called before each request.
  void renumber_if_forked(std::atomic<std::uint64_t>& requests);

 private:
  const bool is_seeded_;
  std::atomic<int> generation_;
};

}  // namespace ingot::runtime
