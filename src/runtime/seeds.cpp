#include "runtime/seeds.h"

#include <pthread.h>

#include <random>

#include "ir/random.h"

namespace ingot::runtime {
namespace {

/// How many forks lead to this process. A child changes it while it has one thread.
int generation = 0;
[[maybe_unused]] const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++generation; });

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

}  // namespace

Options with_seed(Options options) {
  if (!options.seed) options.seed = fresh_seed();
  return options;
}

ForkWatch::ForkWatch(const Options& options)
    : is_seeded_(options.seed.has_value()), generation_(generation) {}

void ForkWatch::renumber_if_forked(std::atomic<std::uint64_t>& requests) {
  if (is_seeded_ || generation_ == generation) return;
  requests = forked_run_bit | (fresh_seed() & ~forked_count_bits) | (requests & forked_count_bits);
  generation_ = generation;
}

}  // namespace ingot::runtime
