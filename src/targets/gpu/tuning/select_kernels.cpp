// Providers list their candidates for each step and each region, in the cost model's order. With a device,
// the promising ones of all steps are compiled in one parallel batch and timed, steps before regions, so that
// a region meets its steps at their best. Equal steps are tuned once, and winners are cached on disk.

#include "targets/gpu/tuning/select_kernels.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <future>
#include <ranges>
#include <set>

#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/codegen/disk_cache.h"
#include "targets/gpu/tuning/shortlist.h"
#include "targets/gpu/tuning/turn.h"

namespace ingot::gpu {
namespace {

using Wanted = std::vector<std::pair<StepChoice*, StepChoice::Entry*>>;

/// Builds all the kernels of the wanted candidates in one batch. Libraries are loaded and set up meanwhile.
void build_together(const Wanted& wanted, KernelCache& cache) {
  const auto write_all = [&](bool of_vendor) {
    std::vector<const Kernel*> kernels;
    for (const auto& [choice, entry] : wanted) {
      const bool is_vendors = entry->candidate.family == KernelFamily::vendor;
      if (is_vendors == of_vendor && choice->write(*entry)) collect_kernels(entry->launches, kernels);
    }
    return kernels;
  };
  const std::vector<const Kernel*> own = write_all(false);
  const auto calls_library = [](const auto& one) {
    return one.second->candidate.family == KernelFamily::vendor;
  };
  if (std::none_of(wanted.begin(), wanted.end(), calls_library)) return cache.prepare(own);
  std::future<void> compiling = std::async(std::launch::async, [&] { cache.prepare(own); });
  const auto start = std::chrono::steady_clock::now();
  const std::vector<const Kernel*> helpers = write_all(true);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  log_at(LogLevel::info, "libraries planned their calls in {:.3f} s", taken.count());
  cache.prepare(helpers);
  compiling.get();
}

/// Another compiler may have another winner.
std::string disk_key(const std::string& tuning_key, const Session& session) {
  return digest(tuning_key + session.kernels.toolchain().identity());
}

/// Prefers the candidate that won when an equal step was tuned, in this process or an earlier one.
bool prefer_winner(StepChoice& choice, const std::string& key, Session& session) {
  if (!session.winners.contains(key)) {
    const std::optional<std::string> stored = read_cache("choices", disk_key(key, session));
    if (!stored) return false;
    session.winners[key] = *stored;
  }
  return choice.prefer(session.winners[key]);
}

/// Times the first of each group of equal steps, and gives its winner to them all.
void tune(const StepGroups& groups, const Schedule& schedule, Session& session) {
  const TuningTurn turn;
  const auto start = std::chrono::steady_clock::now();
  try {
    Tuner tuner(session, schedule);
    for (const bool of_regions : {false, true}) {
      for (const auto& [key, group] : groups) {
        if (group.front()->parts().empty() == of_regions) continue;
        // Another process may have timed the step while this one waited for its turn.
        if (!prefer_winner(*group.front(), key, session)) {
          session.winners[key] = group.front()->tune(tuner);
          write_cache("choices", disk_key(key, session), session.winners[key]);
        }
        for (StepChoice* choice : group) choice->prefer(session.winners[key]);
      }
    }
  } catch (const OutOfMemoryError& error) {
    log_at(LogLevel::warning, "tuning stops early, and the cost model picks the other kernels: {}",
           error.what());
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  log_at(LogLevel::info, "timed the candidates for {} distinct steps in {:.3f} s", groups.size(),
         taken.count());
}

class Selection {
 public:
  Selection(Schedule& schedule, Session& session) : schedule_(schedule), session_(session) {
    for (const Step& step : schedule.steps) ask(steps_.emplace_back(session, schedule, step));
    const Dataflow flow(schedule);
    // A region goes to the first that offers it, and the portable provider is the last resort.
    for (const auto& provider : std::views::reverse(session.providers)) {
      for (const Region& region : provider->regions(flow)) consider(region, flow, *provider);
    }
  }

  /// Puts first the candidate that is to run each step and each region, and builds it.
  void settle() {
    StepGroups to_tune;
    std::set<const StepChoice*> idle;
    for (Offer& offer : offers_) {
      StepChoice& region = *offer.choice;
      const bool is_tuned = !prefer_known(region, to_tune);
      if (is_tuned ? may_stay_apart(region) : region.favourite().candidate.name == steps_apart) continue;
      for (StepChoice* part : region.parts()) {
        idle.insert(part);
        // They remain as what the region's kernels are checked against.
        if (is_tuned) part->prefer_portable();
      }
    }
    for (StepChoice& step : steps_) {
      if (!idle.contains(&step)) prefer_known(step, to_tune);
    }
    tune_and_build(to_tune);

    // Steps that were given no chance may have won all the same.
    to_tune.clear();
    for (Offer& offer : offers_) {
      if (offer.choice->favourite().candidate.name != steps_apart) continue;
      for (StepChoice* part : offer.choice->parts()) {
        if (!idle.contains(part)) continue;
        part->rank();
        prefer_known(*part, to_tune);
      }
    }
    tune_and_build(to_tune);
  }

  /// Rewrites the schedule, so that the choices are of no more use.
  std::vector<StepPlan> finish() {
    std::vector<std::optional<StepPlan>> by_step(steps_.size());
    std::vector<Step*> runs;
    for (Step& step : schedule_.steps) runs.push_back(&step);
    for (Offer& offer : offers_) {
      const int last = offer.region.steps.back();
      if (!(by_step[last] = offer.choice->finish_region())) continue;
      for (const int position : offer.region.steps) runs[position] = nullptr;
      runs[last] = &offer.step;
    }
    std::vector<StepPlan> plans;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (runs[i] != nullptr) plans.push_back(by_step[i] ? *std::move(by_step[i]) : steps_[i].finish());
    }
    std::vector<Step> kept;
    for (Step* step : runs) {
      if (step != nullptr) kept.push_back(std::move(*step));
    }
    schedule_.steps = std::move(kept);
    return plans;
  }

 private:
  struct Offer {
    Region region;
    Step step;
    std::optional<StepChoice> choice;
  };

  static Wanted favourites(const std::vector<StepChoice*>& choices) {
    Wanted wanted;
    for (StepChoice* choice : choices) wanted.emplace_back(choice, &choice->favourite());
    return wanted;
  }

  void tune_and_build(const StepGroups& to_tune) {
    if (!to_tune.empty()) {
      draw_up_shortlists(to_tune, session_.options.tune);
      Wanted wanted = favourites(known_);
      for (const auto& [key, group] : to_tune) {
        for (StepChoice::Entry& entry : group.front()->entries()) {
          if (entry.is_listed) wanted.emplace_back(group.front(), &entry);
        }
      }
      build_together(wanted, session_.kernels);
      tune(to_tune, schedule_, session_);
      for (const auto& [key, group] : to_tune) known_.insert(known_.end(), group.begin(), group.end());
    }
    const Wanted chosen = favourites(known_);
    build_together(chosen, session_.kernels);
    std::vector<const Kernel*> kernels;
    for (const auto& [choice, entry] : chosen) collect_kernels(entry->launches, kernels);
    session_.kernels.choose(kernels);
    known_.clear();
    // The compiler's threads leave hundreds of megabytes of freed memory in their arenas.
    if (!to_tune.empty()) malloc_trim(0);
  }

  void ask(StepChoice& choice) const {
    if (session_.settings.choose) choice.prefer_as_told();
  }

  void consider(const Region& region, const Dataflow& flow, const KernelProvider& provider) {
    const auto is_taken = [&](int step) { return claimed_.contains(step) || schedule_.steps[step].extras; };
    if (std::ranges::any_of(region.steps, is_taken)) return;
    std::optional<Step> joined = flow.join(region);
    if (!joined) return;
    std::vector<StepChoice*> parts;
    for (const int step : region.steps) parts.push_back(&steps_[step]);
    Offer& offer = offers_.emplace_back();
    offer.region = region;
    offer.step = *std::move(joined);
    StepChoice& choice = offer.choice.emplace(session_, schedule_, offer.step, provider, std::move(parts));
    const auto is_rival = [](const StepChoice::Entry& entry) {
      return entry.is_allowed && entry.candidate.name != steps_apart;
    };
    if (std::ranges::none_of(choice.entries(), is_rival)) return offers_.pop_back();
    claimed_.insert(region.steps.begin(), region.steps.end());
    ask(choice);
  }

  /// Whether the region's steps are worth tuning alone.
  bool may_stay_apart(StepChoice& region) const {
    const double most = widest_misjudgement * region.favourite().candidate.microseconds;
    return std::ranges::any_of(region.entries(), [&](const StepChoice::Entry& entry) {
      return entry.candidate.name == steps_apart && entry.is_allowed &&
             (session_.options.tune == Tune::exhaustive || entry.candidate.microseconds <= most);
    });
  }

  /// Returns true if the choice needs no timing, and otherwise adds it to its group.
  bool prefer_known(StepChoice& choice, StepGroups& to_tune) {
    const bool may_time = session_.device && session_.settings.time_candidates && !session_.settings.choose;
    const std::string key = may_time ? choice.tuning_key() : "";
    const bool is_known =
        key.empty() || prefer_winner(choice, key, session_) || !session_.kernels.toolchain().can_compile();
    (is_known ? known_ : to_tune[key]).push_back(&choice);
    return is_known;
  }

  Schedule& schedule_;
  Session& session_;
  std::deque<StepChoice> steps_;
  std::list<Offer> offers_;
  std::set<int> claimed_;
  /// Those that wait for no timing, but to be built.
  std::vector<StepChoice*> known_;
};

}  // namespace

std::vector<StepPlan> select_kernels(Schedule& schedule, Session& session) {
  const std::lock_guard lock(session.choosing);
  std::optional<OnDevice> scope;
  if (session.device) scope.emplace(session.device->driver());
  Selection selection(schedule, session);
  selection.settle();
  return selection.finish();
}

}  // namespace ingot::gpu
