#pragma once

#include <atomic>
#include <cstdint>

#include "ingot/model.h"
#include "ingot/options.h"

/// A random operator's numbers follow from a seed, which lowering fixes, and from the request's number.
namespace ingot::runtime {

/// The same options, with a seed from the system's entropy unless they have one.
Options with_seed(Options options);

/// Keeps a forked child from repeating its parent's numbers, by moving its requests' numbers far away. That
/// changes every operator's, so it does nothing where the options or any node give a seed.
class ForkWatch {
 public:
  ForkWatch(const Model& model, const Options& options);

  /// Called before each request.
  void renumber_if_forked(std::atomic<std::uint64_t>& requests);

 private:
  const bool is_seeded_;
  std::atomic<int> generation_;
};

}  // namespace ingot::runtime
