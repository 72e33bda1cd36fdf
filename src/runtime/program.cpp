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

std::vector<ValueInfo> without_state(std::vector<ValueInfo> values, const Options& options) {
  values.resize(values.size() - options.state.size());
  return values;
}

}  // namespace

Program::Impl::Impl(Model source, const Options& options, const runtime::OpenTarget& open)
    : Impl(std::make_shared<const Model>(runtime::with_state_inputs_last(std::move(source), options)),
           options, open) {}

Program::Impl::Impl(const std::shared_ptr<const Model>& model, const Options& options,
                    const runtime::OpenTarget& open)
    : plan_options(runtime::with_state_outputs_last(runtime::with_seed(options), *model)),
      plan_inputs(runtime::declared_inputs(*model, options)),
      inputs(without_state(plan_inputs, options)),
      outputs(without_state(runtime::declared_outputs(*model, plan_options), options)),
      engine(checked(options), open),
      plans(engine, model, plan_inputs, plan_options),
      buckets(options.batch_buckets, plan_inputs, plans, proofs),
      forks(options) {
  if (options.memory_limit) admission.emplace(*options.memory_limit);
  require_supported(*model, plan_options);
  if (!options.state.empty()) own_state = new_state({});
}

std::shared_ptr<State::Impl> Program::Impl::new_state(std::map<std::string, Tensor> first_values) const {
  std::vector<ValueInfo> declared(plan_inputs.begin() + std::ssize(inputs), plan_inputs.end());
  const std::shared_ptr<const Model> model = plans.model();
  for (const ValueInfo& input : declared) {
    const auto initializer = model->graph.initializers.find(input.name);
    if (initializer != model->graph.initializers.end() && !first_values.contains(input.name))
      first_values[input.name] = initializer->second.cast(input.dtype.value_or(initializer->second.dtype()));
  }
  return std::make_shared<State::Impl>(token, engine.device, engine.gpu, std::move(declared),
                                       std::move(first_values));
}

std::vector<Tie> Program::Impl::ties_of(std::span<const Tie> buffers) const {
  std::vector<Tie> ties(buffers.begin(), buffers.end());
  for (std::size_t i = 0; i < plan_options.state.size(); ++i)
    ties.push_back({static_cast<int>(inputs.size() + i), static_cast<int>(outputs.size() + i)});
  return ties;
}

runtime::Values Program::Impl::with_state(const runtime::Values& arguments, State::Impl& state) const {
  runtime::Values all = arguments;
  const std::vector<Tensor>& tensors = state.tensors_for(inputs, arguments);
  all.ports.resize(plan_inputs.size());
  all.tensors.insert(all.tensors.end(), tensors.begin(), tensors.end());
  return all;
}

std::shared_ptr<const runtime::Plan> Program::Impl::prepare(Signature signature) {
  return plans.prepare(plans.tied(std::move(signature), ties_of({})));
}

void Program::Impl::prepare_likely_plan() {
  const runtime::ThreadCount threads(engine.options.threads);
  for (const Signature& guess : runtime::guessed_signatures(plan_inputs)) {
    try {
      if (const auto plan = prepare(guess)) refine_outputs(outputs, *plan);
      return;
    } catch (const UnsupportedError&) {
      throw;
    } catch (const ModelError& error) {
      if (guess.sizes.empty()) throw;
      log_at(LogLevel::info, "the guessed sizes {} do not suit the model: {}", guess.sizes, error.what());
    }
  }
}

std::int64_t Program::Impl::working_bytes(const runtime::Values& arguments, std::span<const Tie> ties,
                                          const runtime::Queue& queue) {
  // Scratch is measured as it is laid out, so nothing bounds that of a new shape.
  if (!plans.has_served(buckets.served_signature(arguments, ties)))
    return std::numeric_limits<std::int64_t>::max();
  std::int64_t bytes = engine.counters.scratch_bytes;
  for (const Tensor& input : arguments.tensors) bytes += queue.is_usable(input) ? 0 : input.bytes();
  return bytes;
}

void Program::Impl::require_device() const {
  if (engine.is_offline()) {
    fail<DeviceError>("the program was compiled for '{}' with no device, so it cannot run",
                      engine.options.target);
  }
}

void Program::Impl::hear_of_earlier_requests(const runtime::Queue& queue, bool waits) {
  if (queue.is_capturing()) return;
  if (waits) engine.backlog.wait_for_unclaimed();
  for (const auto& outcome : engine.backlog.take_alarmed()) ranges.learn_late(*outcome);
  engine.backlog.raise_unclaimed();
}

Outputs Program::Impl::serve(runtime::Job& job, runtime::Queue& queue) {
  const runtime::Delivery& delivery = job.delivery;
  // Under a memory limit, a request's share is free again only once its work is done.
  bool waits = !queue.is_capturing() && (!job.may_queue || !engine.device || admission ||
                                         delivery.is_all_on_host() || delivery.has_host_buffer());
  if (waits) queue.promise_wait();
  hear_of_earlier_requests(queue, waits || ranges.is_on_trial(queue));
  runtime::Values all_arguments;
  if (job.state != nullptr) {
    job.state->follow_last(queue, waits);
    all_arguments = with_state(job.arguments, *job.state);
  }
  const runtime::Values& arguments = job.state != nullptr ? all_arguments : job.arguments;
  const std::vector<Tie> ties = ties_of(delivery.ties());
  std::optional<runtime::AdmissionControl::Pass> pass;
  if (admission) pass.emplace(*admission, working_bytes(arguments, ties, queue));
  delivery.admit(arguments.tensors, queue);
  job.has_started = true;

  Outputs results;
  std::vector<Tensor> next_state;
  ranges.run(arguments, queue, waits, [&](bool must_wait) {
    waits = must_wait;
    try {
      const runtime::Destinations destinations = {delivery.direct_buffers(), true, outputs.size(), ties};
      runtime::Values values = job.may_pad ? buckets.run(arguments, destinations, queue)
                                           : plans.run(arguments, destinations, queue);
      if (job.state != nullptr) next_state = job.state->take_results(values, queue);
      waits = waits || ranges.is_on_trial(queue);
      // A request can be repeated, or fail without loss, only while its inputs are intact.
      if (waits && delivery.may_overwrite_inputs()) queue.wait();
      results = delivery.deliver(std::move(values), queue);
      if (waits) queue.wait();
    } catch (...) {
      if (queue.is_capturing()) throw;
      queue.roll_back();
      // What it has queued must neither outlive the call nor leave a fault for the next one.
      queue.end_with(std::current_exception());
    }
  });
  if (!waits) {
    job.outcome = queue.finish();
    runtime::mark_queued(results, queue);
    if (!queue.undo_log().empty())
      job.undo_log = std::make_shared<const std::vector<runtime::Overwritten>>(std::move(queue.undo_log()));
  }
  if (job.state != nullptr && !queue.is_capturing())
    job.state->commit(std::move(next_state), job.outcome, job.undo_log);
  return results;
}

Outputs Program::Impl::run(const Inputs& request, const RunOptions& options,
                           std::shared_ptr<State::Impl> state, std::vector<runtime::StageProfile>* profile) {
  require_device();
  const runtime::ThreadCount threads(engine.options.threads);
  const InterruptScope interrupts(options.check_interrupt);
  forks.renumber_if_forked(engine.requests);
  const runtime::Values arguments = runtime::checked_arguments(inputs, request);
  const runtime::Delivery delivery(outputs, options.out, arguments);
  std::unique_lock<std::mutex> turn;
  if (state) turn = std::unique_lock(state->turn);
  std::optional<gpu::StreamPool::Loan> loan;
  if (engine.gpu != nullptr && !options.stream) loan.emplace(engine.gpu->streams());
  runtime::Queue queue(engine, loan ? loan->stream() : options.stream.value_or(0),
                       delivery.is_all_on_host() && options.out.empty());
  if (profile != nullptr) queue.start_profile(*profile);
  runtime::Job job = {arguments, delivery, state.get(), options.stream.has_value()};
  return serve(job, queue);
}

std::shared_ptr<State::Impl> Program::state_for(const std::optional<State>& given) const {
  if (!given) return impl_->own_state;
  if (given->impl_->program != impl_->token) fail<InputError>("the state was made by another program");
  return impl_->own_state ? given->impl_ : nullptr;
}

State Program::new_state(const std::map<std::string, Tensor>& first_values) const {
  impl_->require_device();
  const std::shared_ptr<State::Impl> state = impl_->new_state(first_values);
  state->allocate_if_sized(impl_->inputs);
  return State(state);
}

void Program::reset() const {
  if (impl_->own_state) impl_->own_state->reset();
}

std::string Program::target() const { return impl_->engine.target->name(); }
const std::vector<ValueInfo>& Program::inputs() const { return impl_->inputs; }
const std::vector<ValueInfo>& Program::outputs() const { return impl_->outputs; }

Outputs Program::run(const Inputs& inputs, const RunOptions& options) const {
  return impl_->run(inputs, options, state_for(options.state), nullptr);
}

void Program::warmup(const std::map<std::string, Extents>& shapes) const {
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  impl_->prepare(runtime::signature_of_shapes(impl_->plan_inputs, shapes));
}

std::vector<StepProfile> Program::profile(const Inputs& inputs, const std::optional<State>& state) const {
  impl_->require_device();
  std::shared_ptr<State::Impl> copy = state_for(state);
  if (copy) copy = copy->clone();
  // The first run settles on a plan, so that the second times no stage that is then abandoned.
  impl_->run(inputs, {}, copy ? copy->clone() : nullptr, nullptr);
  std::vector<runtime::StageProfile> stages;
  impl_->run(inputs, {}, copy, &stages);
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
          {"state_tensors", std::ssize(impl_->plan_options.state)},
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
