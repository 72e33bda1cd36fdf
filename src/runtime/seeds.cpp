#include "runtime/seeds.h"

#include <pthread.h>

#include <algorithm>
#include <random>

#include "model/graph_order.h"

namespace ingot::runtime {
namespace {

/// How many forks lead to this process. A child changes it while it has one thread.
int generation = 0;
[[maybe_unused]] const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++generation; });

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

bool has_seed(const ModelGraph* graph) {
  return std::ranges::any_of(graph->nodes, [](const ModelNode& node) {
    return node.attributes.contains("seed") || std::ranges::any_of(nested_graphs(node), has_seed);
  });
}

}  // namespace

Options with_seed(Options options) {
  if (!options.seed) options.seed = fresh_seed();
  return options;
}

ForkWatch::ForkWatch(const Model& model, const Options& options)
    : is_seeded_(options.seed || has_seed(&model.graph)), generation_(generation) {}

void ForkWatch::renumber_if_forked(std::atomic<std::uint64_t>& requests) {
  if (is_seeded_ || generation_ == generation) return;
  requests = fresh_seed();
  generation_ = generation;
}

}  // namespace ingot::runtime
