#pragma once

#include <optional>

#include "targets/gpu/session.h"
#include "weights/derivation.h"

namespace ingot::gpu {

/// A schedule with its kernels and weights on the device: all of an executable that runs do not change.
struct CompiledStage {
  /// An input or an output that some launch names.
  struct Port {
    int buffer = 0;
    bool is_output = false;
    int number = 0;
    /// Positions in `launches`.
    std::vector<int> users;
  };

  /// `graph_weights` are the constants of the graph that was scheduled.
  CompiledStage(std::shared_ptr<Session> session, std::unique_ptr<Schedule> schedule,
                std::vector<StepPlan> plans, std::span<const Weight> graph_weights);

  /// The same launches for a graph that differs only in those. Nothing if its buffers cannot be derived.
  std::optional<CompiledStage> with_weights(std::span<const Weight> graph_weights) const;

  Driver& driver() const { return session->device->driver(); }

  std::shared_ptr<Session> session;
  std::shared_ptr<Schedule> schedule;
  /// Step i is launches [first_launch[i], first_launch[i + 1]).
  std::vector<ReadyLaunch> launches;
  std::vector<int> first_launch;
  std::vector<std::string> candidate_names;
  /// By buffer number. Null for all but the constants that launches name.
  std::vector<Allocation> constants;
  /// The numbers of those constants, and how they follow from the graph's.
  std::vector<int> constant_numbers;
  std::optional<Derivation> derivation;
  std::vector<Port> ports;
  /// The numbers of the counters buffers that launches name.
  std::vector<int> counters;
  /// The message for fault number i + 1.
  std::vector<std::string> faults;
  bool uses_run_count = false;
  /// The symbols that the launches and buffers may depend on are those below this.
  int symbol_count = 0;
  /// Whether no buffer's size depends on a symbol.
  bool is_static = true;
  /// Whether so few launches depend on the sizes, as in a decoder whose cache grows, that patching them in
  /// one captured graph is quicker than starting them all.
  bool patches_sizes = false;
};

}  // namespace ingot::gpu
