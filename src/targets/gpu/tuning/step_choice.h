#pragma once

#include <list>

#include "ingot/error.h"
#include "targets/gpu/tuning/tuner.h"

namespace ingot::gpu {

/// One step's candidates in order of preference, and what has been built of them.
class StepChoice {
 public:
  struct Entry {
    Candidate candidate;
    /// False for portable kernels that the options rule out. They serve only if nothing else does.
    bool is_allowed = true;
    bool is_dropped = false;
    /// Whether it is to be timed.
    bool is_listed = false;
    /// Empty until it has been written.
    std::vector<Launch> launches;
  };

  StepChoice(Session& session, Schedule& schedule, const Step& step);
  /// For a region that `provider` has offered. `parts` choose for its steps.
  StepChoice(Session& session, Schedule& schedule, const Step& region, const KernelProvider& provider,
             std::vector<StepChoice*> parts);
  StepChoice(const StepChoice&) = delete;
  StepChoice& operator=(const StepChoice&) = delete;

  const Step& step() const { return request_.step; }
  const std::vector<StepChoice*>& parts() const { return parts_; }

  /// The same for steps that would be tuned alike. Empty if there is nothing to tune.
  std::string tuning_key() const;
  /// Puts the candidates in the cost model's order, as they start.
  void rank();
  /// Puts a candidate first. Returns false if there is none of that name.
  bool prefer(const std::string& name);
  /// Puts first what the settings' `choose` picks.
  void prefer_as_told();

  void prefer_portable();
  /// The first candidate that has not been dropped.
  Entry& favourite();
  std::list<Entry>& entries() { return entries_; }
  /// Writes the entry's launches if they are not yet. Returns false if it has been dropped.
  bool write(Entry& entry);

  /// The name of the fastest of those that are listed.
  std::string tune(Tuner& tuner);
  /// The favourite, or the first after it that builds.
  StepPlan finish();
  /// The same for a region. Nothing if its steps stay apart.
  std::optional<StepPlan> finish_region();

 private:
  void add(std::vector<Candidate> candidates);
  std::optional<std::vector<ReadyLaunch>> build(Entry& entry);
  void drop(Entry& entry, const Error& error);

  Session& session_;
  StepRequest request_;
  std::vector<StepChoice*> parts_;
  std::list<Entry> entries_;
  std::string last_failure_;
};

}  // namespace ingot::gpu
