#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <future>

#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/codegen/disk_cache.h"
#include "targets/gpu/tuning/shortlist.h"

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
  const std::vector<const Kernel*> helpers = write_all(true);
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
  const auto start = std::chrono::steady_clock::now();
  try {
    Tuner tuner(session, schedule);
    for (const auto& [key, group] : groups) {
      const std::string winner = session.winners[key] = group.front()->tune(tuner);
      write_cache("choices", disk_key(key, session), winner);
      for (StepChoice* choice : group) choice->prefer(winner);
    }
  } catch (const OutOfMemoryError& error) {
    log_at(LogLevel::warning, "tuning stops early, and the cost model picks the other kernels: {}",
           error.what());
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  log_at(LogLevel::info, "timed the candidates for {} distinct steps in {:.3f} s", groups.size(),
         taken.count());
}

}  // namespace

std::vector<StepPlan> choose_candidates(Schedule& schedule, Session& session) {
  const std::lock_guard lock(session.choosing);
  std::optional<OnDevice> scope;
  if (session.device) scope.emplace(session.device->driver());
  const bool may_time = session.device && session.settings.time_candidates && !session.settings.choose;
  std::list<StepChoice> choices;
  StepGroups to_tune;
  Wanted wanted;
  for (const Step& step : schedule.steps) {
    StepChoice& choice = choices.emplace_back(session, schedule, step);
    if (session.settings.choose) choice.prefer_as_told();
    const std::string key = may_time ? choice.tuning_key() : "";
    if (key.empty() || prefer_winner(choice, key, session) || !session.kernels.toolchain().can_compile()) {
      wanted.emplace_back(&choice, &choice.favourite());
    } else {
      to_tune[key].push_back(&choice);
    }
  }
  draw_up_shortlists(to_tune, session.options.tune);
  for (const auto& [key, group] : to_tune) {
    for (StepChoice::Entry& entry : group.front()->entries()) {
      if (entry.is_listed) wanted.emplace_back(group.front(), &entry);
    }
  }
  build_together(wanted, session.kernels);

  if (!to_tune.empty()) {
    tune(to_tune, schedule, session);
    wanted.clear();
    for (StepChoice& choice : choices) wanted.emplace_back(&choice, &choice.favourite());
    build_together(wanted, session.kernels);
  }
  std::vector<StepPlan> plans;
  for (StepChoice& choice : choices) plans.push_back(choice.finish());
  // The compiler's threads leave hundreds of megabytes of freed memory in their arenas.
  if (!to_tune.empty()) malloc_trim(0);
  return plans;
}

}  // namespace ingot::gpu
