#include "targets/gpu/tuning/step_choice.h"

#include <algorithm>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "schedule/blocked.h"

namespace ingot::gpu {
namespace {

bool is_matrix_step(const Step& step) {
  return step.op &&
         (std::holds_alternative<op::MatMul>(*step.op) || std::holds_alternative<op::MatMul4Bit>(*step.op) ||
          std::holds_alternative<op::Conv>(*step.op) || std::holds_alternative<op::Attention>(*step.op) ||
          blocked::takes(*step.op));
}

bool is_static(const Step& step) {
  const auto is_fixed = [](const View* view) {
    return ingot::is_static(view->shape) && ingot::is_static(view->strides) && view->offset.is_constant();
  };
  const std::vector<const View*> reads = reads_of(step);
  const std::vector<const View*> writes = writes_of(step);
  return std::all_of(reads.begin(), reads.end(), is_fixed) &&
         std::all_of(writes.begin(), writes.end(), is_fixed);
}

}  // namespace

StepChoice::StepChoice(Session& session, Schedule& schedule, const Step& step)
    : session_(session),
      request_{schedule, step, session.chip(), session.options.precision == Precision::tf32},
      plain_request_{schedule, step.prologue ? plain_step_ : step, request_.chip, request_.allow_tf32} {
  const Toolchain& toolchain = session.kernels.toolchain();
  if (step.prologue) {
    plain_step_ = step;
    plain_step_.prologue.reset();
    add(toolchain.native_candidates(request_));
  }
  const bool is_matrix = is_matrix_step(step);
  add_plain(is_matrix ? matrix_candidates(plain_request_) : general_candidates(plain_request_));
  add_plain(toolchain.native_candidates(plain_request_));
  entries_.sort(
      [](const Entry& a, const Entry& b) { return a.candidate.microseconds < b.candidate.microseconds; });
  if (is_matrix && session.device && is_static(step))
    add_plain(session.device->driver().vendor_candidates(plain_request_));
  entries_.sort([](const Entry& a, const Entry& b) { return a.is_allowed && !b.is_allowed; });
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

void StepChoice::add_plain(std::vector<Candidate> candidates) {
  if (!step().prologue) return add(std::move(candidates));
  const Step loop = {.fused = *step().prologue};
  const double loop_microseconds =
      general_candidates({request_.schedule, loop, request_.chip}).front().microseconds;
  for (Candidate& candidate : candidates) {
    candidate.name += ", from a copy";
    candidate.microseconds += loop_microseconds;
    candidate.build = [this, convolve = candidate.build] {
      std::vector<Launch> launches = loop_launches(*step().prologue, request_.schedule, request_.chip);
      std::ranges::move(convolve(), std::back_inserter(launches));
      return launches;
    };
  }
  add(std::move(candidates));
}

std::string StepChoice::tuning_key() const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (entry.is_allowed) names.push_back(entry.candidate.name);
  }
  if (names.size() < 2 || !can_be_timed(step())) return "";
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

}  // namespace ingot::gpu
