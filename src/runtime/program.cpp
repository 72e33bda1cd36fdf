#include <omp.h>

#include <limits>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/option_table.h"
#include "runtime/interface.h"
#include "runtime/program_impl.h"
#include "runtime/results.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot {
namespace runtime {

ThreadCount::ThreadCount(std::optional<int> threads) {
  if (!threads) return;
  previous_ = omp_get_max_threads();
  omp_set_num_threads(*threads);
}

ThreadCount::~ThreadCount() {
  if (previous_) omp_set_num_threads(*previous_);
}

}  // namespace runtime

namespace {

/// Adds what a plan shows of the outputs for every request.
void refine_outputs(std::vector<ValueInfo>& outputs, const runtime::Plan& plan) {
  auto type = plan.output_types.begin();
  for (std::size_t i = 0; i < outputs.size(); type += plan.output_ports[i++].count) {
    if (plan.output_ports[i].kind != Port::Kind::tensor) continue;
    outputs[i].dtype = type->dtype;
    if (plan.symbols->count() > 0) continue;
    outputs[i].shape.emplace();
    for (const Dim& size : type->shape) outputs[i].shape->push_back({size.sample(), ""});
  }
}

}  // namespace

Program::Impl::Impl(Model source, const Options& options, const runtime::OpenTarget& open)
    : model(std::make_shared<const Model>(std::move(source))),
      inputs(runtime::declared_inputs(*model, options)),
      outputs(runtime::declared_outputs(*model, options)),
      engine(checked(options), open),
      plans(engine, model, inputs, runtime::with_seed(options)),
      buckets(options.batch_buckets, inputs, plans),
      forks(options) {
  if (options.memory_limit) admission.emplace(*options.memory_limit);
  require_supported(*model, options);
}

void Program::Impl::prepare_likely_plan() {
  const runtime::ThreadCount threads(engine.options.threads);
  for (const Signature& guess : runtime::guessed_signatures(inputs)) {
    try {
      if (const auto plan = plans.prepare(guess)) refine_outputs(outputs, *plan);
      return;
    } catch (const UnsupportedError&) {
      throw;
    } catch (const ModelError& error) {
      if (guess.sizes.empty()) throw;
      log_at(LogLevel::info, "the guessed sizes {} do not suit the model: {}", guess.sizes, error.what());
    }
  }
}

std::int64_t Program::Impl::working_bytes(const runtime::Values& arguments, const runtime::Queue& queue) {
  // Scratch is measured as it is laid out, so nothing bounds that of a new shape.
  if (!plans.has_served(buckets.served_signature(arguments))) return std::numeric_limits<std::int64_t>::max();
  std::int64_t bytes = engine.counters.scratch_bytes;
  for (const Tensor& input : arguments.tensors) bytes += queue.is_usable(input) ? 0 : input.bytes();
  return bytes;
}

Outputs Program::Impl::attempt(const runtime::Values& arguments, const runtime::Delivery& delivery,
                               runtime::Queue& queue, bool waits) {
  Outputs results;
  try {
    runtime::Values values = buckets.run(arguments, {delivery.direct_buffers(), true}, queue);
    waits = waits || ranges.is_on_trial(queue);
    // A request can be repeated only while its inputs are intact.
    if (waits && engine.is_watched && delivery.may_overwrite_inputs()) queue.wait();
    results = delivery.deliver(std::move(values), queue);
  } catch (const Error& error) {
    // What it has queued must neither outlive the call nor leave a fault for the next one. An InputError may
    // be the first of an earlier request's faults.
    if (waits || (dynamic_cast<const InputError*>(&error) != nullptr && !queue.is_capturing())) queue.wait();
    throw;
  } catch (const runtime::Queue::Alarm&) {
    throw;
  } catch (...) {
    if (waits) queue.abandon();
    throw;
  }
  if (waits) queue.wait();
  return results;
}

Outputs Program::Impl::run(const Inputs& request, const RunOptions& options,
                           std::vector<runtime::StageProfile>* profile) {
  if (engine.is_offline()) {
    fail<DeviceError>("the program was compiled for '{}' with no device, so it cannot run",
                      engine.options.target);
  }
  const runtime::ThreadCount threads(engine.options.threads);
  const InterruptScope interrupts(options.check_interrupt);
  forks.renumber_if_forked(engine.requests);
  const runtime::Values arguments = runtime::checked_arguments(inputs, request);
  const runtime::Delivery delivery(outputs, options.out, arguments.tensors);
  std::optional<gpu::StreamPool::Loan> loan;
  if (engine.gpu != nullptr && !options.stream) loan.emplace(engine.gpu->streams());
  runtime::Queue queue(engine, loan ? loan->stream() : options.stream.value_or(0),
                       delivery.is_all_on_host() && options.out.empty());
  if (profile != nullptr) queue.start_profile(*profile);
  std::optional<runtime::AdmissionControl::Pass> pass;
  if (admission) pass.emplace(*admission, working_bytes(arguments, queue));
  // Under a memory limit, a request's share is free again only once its work is done.
  const bool waits = !queue.is_capturing() && (!options.stream || admission || delivery.is_all_on_host() ||
                                               delivery.has_host_buffer());
  if (waits) queue.promise_wait();
  delivery.admit(arguments.tensors, queue);
  Outputs results;
  ranges.run(arguments, queue, waits,
             [&](bool must_wait) { results = attempt(arguments, delivery, queue, must_wait); });
  if (!waits) runtime::mark_queued(results, queue);
  return results;
}

std::string Program::target() const { return impl_->engine.target->name(); }
const std::vector<ValueInfo>& Program::inputs() const { return impl_->inputs; }
const std::vector<ValueInfo>& Program::outputs() const { return impl_->outputs; }

Outputs Program::run(const Inputs& inputs, const RunOptions& options) const {
  return impl_->run(inputs, options, nullptr);
}

void Program::warmup(const std::map<std::string, Extents>& shapes) const {
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  impl_->plans.prepare(runtime::signature_of_shapes(impl_->inputs, shapes));
}

std::vector<StepProfile> Program::profile(const Inputs& inputs) const {
  // The first run settles on a plan, so that the second times no stage that is then abandoned.
  run(inputs);
  std::vector<runtime::StageProfile> stages;
  impl_->run(inputs, {}, &stages);
  std::vector<StepProfile> steps;
  for (runtime::StageProfile& stage : stages) {
    const auto first = static_cast<int>(steps.size());
    for (StepProfile& step : stage.steps) {
      for (int& source : step.sources) source += first;
      step.milliseconds *= static_cast<double>(stage.runs);
      step.floor_milliseconds *= static_cast<double>(stage.runs);
      step.flops *= stage.runs;
      step.bytes *= stage.runs;
      steps.push_back(std::move(step));
    }
  }
  return steps;
}

std::map<std::string, std::int64_t> Program::stats() const {
  const Counters& counters = impl_->engine.counters;
  return {{"lowerings", counters.lowerings.load()},
          {"plans", std::ssize(impl_->plans.plans())},
          {"padded", impl_->buckets.padded_requests()},
          {"repeats", impl_->ranges.repeats()},
          {"waits", impl_->admission ? impl_->admission->waits() : 0},
          {"kernels_compiled", counters.kernels_compiled.load()},
          {"launches", counters.launches.load()},
          {"replays", counters.replays.load()},
          {"uploads", counters.uploads.load()},
          {"downloads", counters.downloads.load()},
          {"scratch_bytes", counters.scratch_bytes.load()},
          {"live_bytes", counters.live_bytes.load()}};
}

}  // namespace ingot
