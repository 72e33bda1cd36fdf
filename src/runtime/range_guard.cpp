#include "runtime/range_guard.h"

#include <algorithm>

#include "base/check.h"
#include "base/log.h"
#include "opt/range/input_scale.h"

namespace ingot::runtime {
namespace {

constexpr std::int64_t trials_after_late_alarm = 1000;

constexpr std::string_view large_prefix = "ranges/large/";
constexpr std::pair<const char*, bool opt::RangeFacts::*> saved_flags[] = {
    {"ranges/small_inputs", &opt::RangeFacts::has_small_inputs},
    {"ranges/watches_sources", &opt::RangeFacts::watches_sources},
    {"ranges/nothing_fits", &opt::RangeFacts::nothing_fits}};

bool has_small_inputs(const std::set<std::string>& alarms) {
  return alarms.contains(std::string(opt::small_inputs_alarm));
}

}  // namespace

void RangeGuard::run(const Values& arguments, Queue& queue, bool waits,
                     const std::function<void(bool waits)>& attempt) {
  for (;;) {
    const std::int64_t generation = plans_.generation();
    try {
      attempt(waits);
      if (is_on_trial(queue)) --trials_;
      return;
    } catch (const Queue::Alarm&) {
      const std::set<std::string> alarms = queue.abandon();
      ++repeats_;
      const std::lock_guard lock(mutex_);
      if (plans_.generation() == generation) learn_by_survey(alarms, arguments, queue);
      waits = true;
    }
  }
}

std::set<std::string> RangeGuard::survey(const Values& arguments, Queue& queue) {
  const auto survey_in = [&](DType type) {
    return queue.gather_alarms([&] { plans_.survey(type)->run(arguments, {}, queue); });
  };
  // bfloat16 takes no more memory than the plans that it stands in for. But a loop may not converge in it,
  // and its rounding may push an index out of range.
  if (plans_.has_control_flow()) return survey_in(DType::f32);
  try {
    return survey_in(DType::bf16);
  } catch (const InputError&) {
    return survey_in(DType::f32);
  }
}

void RangeGuard::learn_by_survey(const std::set<std::string>& alarms, const Values& arguments, Queue& queue) {
  opt::RangeFacts facts = facts_;
  if (has_small_inputs(alarms)) {
    facts.has_small_inputs = true;
  } else {
    facts.large.merge(survey(arguments, queue));
  }
  // Where nothing is large, the model itself gives NaN.
  if (facts == facts_) (facts.watches_sources ? facts.nothing_fits : facts.watches_sources) = true;
  INGOT_CHECK(facts != facts_);
  adopt(std::move(facts));
}

void RangeGuard::learn_late(Outcome& outcome) {
  const std::lock_guard lock(mutex_);
  trials_ = trials_after_late_alarm;
  opt::RangeFacts facts = facts_;
  // The inputs are gone. Watching where overflows begin at least tells the next one from a NaN.
  (has_small_inputs(outcome.alarms.names()) ? facts.has_small_inputs : facts.watches_sources) = true;
  if (plans_.generation() == outcome.generation && facts != facts_) adopt(std::move(facts));
}

void RangeGuard::adopt(opt::RangeFacts facts) {
  facts_ = std::move(facts);
  log_at(LogLevel::info, "float16's range: {} nodes stay in float32{}{}{}", facts_.large.size(),
         facts_.has_small_inputs ? ", as does all that scales with the inputs" : "",
         facts_.watches_sources ? "; every source of overflow is watched" : "",
         facts_.nothing_fits ? "; nothing is narrowed" : "");
  plans_.start_again(facts_);
}

void RangeGuard::save(CacheEntries& entries) const {
  const std::lock_guard lock(mutex_);
  for (const std::string& name : facts_.large) entries[text("{}{}", large_prefix, name)] = "";
  for (const auto& [key, flag] : saved_flags) {
    if (facts_.*flag) entries[key] = "";
  }
}

void RangeGuard::restore(const CacheEntries& entries) {
  opt::RangeFacts facts;
  for (const auto& [key, contents] : entries) {
    if (key.starts_with(large_prefix)) facts.large.insert(key.substr(large_prefix.size()));
  }
  for (const auto& [key, flag] : saved_flags) facts.*flag = entries.contains(key);
  const std::lock_guard lock(mutex_);
  if (facts != facts_) adopt(std::move(facts));
}

}  // namespace ingot::runtime
