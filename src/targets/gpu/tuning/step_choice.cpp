#include "targets/gpu/tuning/step_choice.h"

#include <algorithm>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/providers/matrix/dequantized.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::gpu {

StepChoice::StepChoice(Session& session, Schedule& schedule, const Step& step)
    : session_(session),
      request_{schedule, step, session.chip(), session.options.precision == Precision::tf32} {
  for (const auto& provider : session.providers) {
    add(step.extras ? candidates_with_extras(request_, *provider) : provider->candidates(request_));
    add(dequantized_candidates(request_, *provider));
  }
  rank();
}

StepChoice::StepChoice(Session& session, Schedule& schedule, const Step& region,
                       const KernelProvider& provider, std::vector<StepChoice*> parts)
    : session_(session),
      request_{schedule, region, session.chip(), session.options.precision == Precision::tf32},
      parts_(std::move(parts)) {
  add(provider.candidates(request_));
  Entry& apart = entries_.emplace_back(Entry{{.name = std::string(steps_apart)}});
  for (StepChoice* part : parts_) {
    apart.candidate.microseconds += part->favourite().candidate.microseconds;
    apart.is_allowed &= part->favourite().is_allowed;
  }
  apart.candidate.build = [this] {
    std::vector<Launch> launches;
    for (StepChoice* part : parts_) {
      while (!part->write(part->favourite())) continue;
      std::ranges::copy(part->favourite().launches, std::back_inserter(launches));
    }
    return launches;
  };
  rank();
}

void StepChoice::rank() {
  // There is no cost model for libraries, so they come after Ingot's own kernels, in their own order.
  const auto key = [](const Entry& entry) {
    const bool is_vendors = entry.candidate.family == KernelFamily::vendor;
    return std::tuple(!entry.is_allowed, is_vendors, is_vendors ? 0 : entry.candidate.microseconds);
  };
  entries_.sort([&](const Entry& a, const Entry& b) { return key(a) < key(b); });
}

void StepChoice::add(std::vector<Candidate> candidates) {
  const std::vector<KernelFamily>& families = session_.options.kernels;
  for (Candidate& candidate : candidates) {
    const bool is_allowed = families.empty() || !is_matrix_step(step()) ||
                            std::find(families.begin(), families.end(), candidate.family) != families.end();
    if (is_allowed || candidate.family == KernelFamily::portable)
      entries_.push_back({std::move(candidate), is_allowed});
  }
}

std::string StepChoice::tuning_key() const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (entry.is_allowed) names.push_back(entry.candidate.name);
  }
  if (names.size() < 2 || !can_be_timed(step())) return "";
  for (const StepChoice* part : parts_) names.push_back(part->tuning_key());
  return digest(text("{}\n{}\n{}\n{} {}\n{}", tuning_form(step(), request_.schedule), names,
                     session_.device->driver().device_name(), session_.options.tune, request_.allow_tf32,
                     digest_of_all_headers()));
}

bool StepChoice::prefer(const std::string& name) {
  const auto found = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& entry) { return entry.candidate.name == name; });
  if (found == entries_.end()) return false;
  entries_.splice(entries_.begin(), entries_, found);
  return true;
}

void StepChoice::prefer_as_told() {
  std::vector<Candidate> allowed;
  for (const Entry& entry : entries_) {
    if (entry.is_allowed) allowed.push_back(entry.candidate);
  }
  if (!allowed.empty()) prefer(allowed.at(session_.settings.choose(step(), allowed)).name);
}

void StepChoice::prefer_portable() {
  const auto is_portable = [](const Entry& entry) {
    return entry.candidate.family == KernelFamily::portable;
  };
  entries_.splice(entries_.begin(), entries_, std::ranges::find_if(entries_, is_portable));
}

StepChoice::Entry& StepChoice::favourite() {
  for (Entry& entry : entries_) {
    if (!entry.is_dropped) return entry;
  }
  fail<InternalError>("nothing can run node '{}' ({}): {}", step().name, describe(step()), last_failure_);
}

void StepChoice::drop(Entry& entry, const Error& error) {
  entry.is_dropped = true;
  last_failure_ = error.what();
  // Libraries refuse many shapes as a matter of course.
  const bool is_bug = dynamic_cast<const InternalError*>(&error) != nullptr;
  if (is_bug && session_.settings.choose)
    fail<InternalError>("{}: {}: {}", describe(step()), entry.candidate.name, error.what());
  log_at(is_bug ? LogLevel::warning : LogLevel::debug, "{}: {} is dropped: {}", describe(step()),
         entry.candidate.name, error.what());
}

bool StepChoice::write(Entry& entry) {
  if (entry.is_dropped || !entry.launches.empty()) return !entry.is_dropped;
  try {
    entry.launches = entry.candidate.build();
  } catch (const Error& error) {
    drop(entry, error);
  }
  return !entry.is_dropped;
}

std::optional<std::vector<ReadyLaunch>> StepChoice::build(Entry& entry) {
  if (!write(entry)) return std::nullopt;
  try {
    return make_ready(entry.launches, session_.kernels);
  } catch (const InternalError& error) {
    drop(entry, error);
    return std::nullopt;
  }
}

std::string StepChoice::tune(Tuner& tuner) {
  std::vector<Contender> contenders;
  std::size_t allowed = 0;
  for (Entry& entry : entries_) {
    const Candidate& candidate = entry.candidate;
    // The parts may have been tuned since it was written.
    if (candidate.name == steps_apart) entry.launches.clear();
    if (auto launches = entry.is_listed ? build(entry) : std::nullopt) {
      contenders.push_back({candidate.name, candidate.family, candidate.microseconds, std::move(*launches)});
      allowed += entry.is_allowed ? 1 : 0;
    }
  }
  if (allowed == 0) return favourite().candidate.name;
  const auto is_portable = [](const Contender& contender) {
    return contender.family == KernelFamily::portable;
  };
  const auto portable = std::find_if(contenders.begin(), contenders.end(), is_portable);
  const Contender& reference = portable != contenders.end() ? *portable : contenders.front();
  const Contender* fastest = tuner.fastest(step(), std::span(contenders).first(allowed), reference);
  return fastest != nullptr ? fastest->name : reference.name;
}

StepPlan StepChoice::finish() {
  while (true) {
    Entry& entry = favourite();
    if (auto launches = build(entry)) return {entry.candidate.name, std::move(*launches)};
  }
}

std::optional<StepPlan> StepChoice::finish_region() {
  for (Entry& entry : entries_) {
    if (entry.candidate.name == steps_apart) break;
    if (auto launches = build(entry)) return StepPlan{entry.candidate.name, std::move(*launches)};
  }
  return std::nullopt;
}

}  // namespace ingot::gpu
