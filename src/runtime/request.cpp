// Prepared requests. A submit first goes the way of `Program::run`, and its queue records what it does. If
// that was nothing but running stages, later submits only start those stages again, each as one captured
// graph, and look at no tensor.
#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/log.h"
#include "runtime/interface.h"
#include "runtime/program_impl.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot {

using runtime::Outcome;

struct Event::Impl {
  explicit Impl(std::shared_ptr<Outcome> claimed) : outcome(std::move(claimed)) { ++outcome->event_claims; }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { --outcome->event_claims; }

  Outcome& uncaptured() const {
    if (outcome->stream.is_capturing())
      fail<DeviceError>("this request was captured into a graph, so only a launch of that graph has an end");
    return *outcome;
  }

  const std::shared_ptr<Outcome> outcome;
};

bool Event::done() const { return impl_->uncaptured().is_done(); }
void Event::wait() const { impl_->uncaptured().raise_fault(); }

struct Request::Impl {
 public:
  Impl(std::shared_ptr<Program::Impl> program, const Inputs& inputs, std::map<std::string, Tensor> out,
       std::shared_ptr<State::Impl> state)
      : program_(std::move(program)),
        state_(std::move(state)),
        arguments_(runtime::checked_arguments(program_->inputs, inputs)),
        buffers_(std::move(out)),
        delivery_(std::in_place, program_->outputs, buffers_, arguments_) {
    allocate_outputs();
    for (const ValueInfo& output : program_->outputs) {
      if (buffers_.contains(output.name)) outputs_.emplace_back(output.name, buffers_[output.name]);
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    try {
      hold_tensors();
    } catch (const DeviceError& error) {
      log_at(LogLevel::warning, "a request's tensors cannot be kept until it has finished: {}", error.what());
    }
  }

  std::shared_ptr<Outcome> submit(Stream stream) {
    const runtime::ThreadCount threads(program_->engine.options.threads);
    program_->forks.renumber_if_forked(program_->engine.requests);
    const std::lock_guard lock(mutex_);
    std::unique_lock<std::mutex> turn;
    if (state_) turn = std::unique_lock(state_->turn);
    runtime::Queue queue(program_->engine, stream, delivery_->is_all_on_host() && buffers_.empty());
    std::shared_ptr<Outcome> outcome = can_replay(queue) ? replay(queue) : serve(queue);
    // The outputs of the one before can no longer be read.
    if (last_) last_->is_exposed = true;
    return last_ = std::move(outcome);
  }

  Outputs outputs() {
    const std::lock_guard lock(mutex_);
    if (last_ && !last_->event) last_->raise_fault();
    if (outputs_.size() < program_->outputs.size())
      fail<InputError>("the shapes of this request's outputs are not known until it has been submitted");
    return outputs_;
  }

 private:
  struct Replay {
    runtime::Recording recording;
    /// These must be as they were.
    gpu::StreamIdentity stream;
    std::int64_t generation = 0;
    std::int64_t state_version = 0;

    std::shared_ptr<const std::vector<runtime::Overwritten>> undo_log;
    gpu::BoundTensors tensors;
  };

  /// Compiles the plan, and gives each output a buffer if the inputs' shapes settle theirs.
  void allocate_outputs() {
    std::unique_lock<std::mutex> turn;
    if (state_) turn = std::unique_lock(state_->turn);
    const runtime::Values all = state_ ? program_->with_state(arguments_, *state_) : arguments_;
    const auto plan = program_->plans.prepare_for(all, program_->ties_of(delivery_->ties()));
    const Extents sizes = program_->plans.signature_of(all).sizes;
    const auto is_tensor = [](const Port& port) { return port.kind == Port::Kind::tensor; };
    if (!plan || plan->symbols->count() > std::ssize(sizes) ||
        !std::ranges::all_of(plan->output_ports, is_tensor))
      return;
    const std::size_t count = program_->outputs.size();
    for (std::size_t i = 0; i + arguments_.tensors.size() < all.tensors.size(); ++i) {
      if (evaluate(plan->output_types[count + i].shape, sizes) !=
          all.tensors[arguments_.tensors.size() + i].shape())
        return;
    }
    const std::shared_ptr<Device> device = delivery_->device();
    for (std::size_t i = 0; i < count; ++i) {
      const std::string& name = program_->outputs[i].name;
      const DType dtype = plan->output_types[i].dtype;
      const Extents shape = evaluate(plan->output_types[i].shape, sizes);
      if (!buffers_.contains(name)) own_outputs_.push_back(name);
      if (!buffers_.contains(name))
        buffers_[name] =
            device ? device->allocate(dtype, shape, Memory::device, 0) : Tensor::empty(dtype, shape);
      runtime::require_fit(name, dtype, shape, buffers_[name]);
    }
    own_outputs_sizes_ = sizes;
    // Their memory may have just been freed by work on the default stream.
    if (device) device->synchronize(0);
    delivery_.emplace(program_->outputs, buffers_, arguments_);
  }

  std::shared_ptr<Outcome> serve(runtime::Queue& queue) {
    replay_.reset();
    drop_outputs_of_other_shapes();
    runtime::Recording recording;
    const std::int64_t state_version = state_ ? state_->version() : 0;
    if (may_record_ && !queue.is_capturing()) queue.start_recording(recording);
    queue.write_as(writer_);
    runtime::Job job = {arguments_, *delivery_, state_.get(), /*may_queue=*/true, /*may_pad=*/false};
    try {
      outputs_ = program_->serve(job, queue);
    } catch (const InputError& error) {
      if (!job.has_started) throw;
      const auto failed = std::make_shared<Outcome>(std::make_shared<runtime::Failure>(error.what()));
      mark_failed(failed);
      program_->engine.backlog.add(failed);
      if (state_) state_->commit({}, failed, nullptr);
      return failed;
    }
    if (!job.outcome) return std::make_shared<Outcome>(nullptr);
    if (queue.is_capturing()) return job.outcome;
    may_record_ = may_record_ && recording.is_whole && state_version == (state_ ? state_->version() : 0);
    if (may_record_)
      keep({std::move(recording), queue.identity(), queue.generation(), state_version, job.undo_log});
    return job.outcome;
  }

  /// A reset, or another request, may have given the State other shapes than the outputs were made for.
  void drop_outputs_of_other_shapes() {
    if (!state_ || own_outputs_.empty() ||
        program_->plans.signature_of(program_->with_state(arguments_, *state_)).sizes == own_outputs_sizes_)
      return;
    for (const std::string& name : std::exchange(own_outputs_, {})) buffers_.erase(name);
    delivery_.emplace(program_->outputs, buffers_, arguments_);
  }

  void mark_failed(const std::shared_ptr<Outcome>& failed) {
    if (program_->engine.gpu == nullptr) return;
    gpu::advance(*writer_, failed);
    for (auto& [name, datum] : outputs_) {
      auto* tensor = std::get_if<Tensor>(&datum);
      if (tensor == nullptr || tensor->device() != program_->engine.device || tensor->on_host()) continue;
      failed->outputs = writer_;
      gpu::mark_written(*tensor, writer_);
    }
  }

  void keep(Replay replay) {
    static std::atomic<std::int64_t> numbers = 0;
    for (runtime::Recording::Run& run : replay.recording.runs) run.number = ++numbers;
    for (const Tensor& input : arguments_.tensors) replay.tensors.add_input(input);
    for (const auto& [name, datum] : outputs_) {
      if (const auto* tensor = std::get_if<Tensor>(&datum)) replay.tensors.add_output(*tensor);
      if (const auto* items = std::get_if<std::vector<Tensor>>(&datum)) {
        for (const Tensor& item : *items) replay.tensors.add_output(item);
      }
    }
    replay_ = std::move(replay);
  }

  bool can_replay(runtime::Queue& queue) {
    if (!replay_ || queue.identity() != replay_->stream) return false;
    program_->hear_of_earlier_requests(queue, /*waits=*/false);
    if (state_) state_->follow_last(queue, /*waits=*/false);
    return program_->plans.generation() == replay_->generation && !program_->ranges.is_on_trial(queue) &&
           (!state_ || state_->version() == replay_->state_version) &&
           replay_->recording.reads_are_unchanged();
  }

  std::shared_ptr<Outcome> replay(runtime::Queue& queue) {
    if (!replay_->tensors.are_left_to(*writer_)) delivery_->admit(arguments_.tensors, queue);
    if (!delivery_->ties().empty() && last_->verdict != Outcome::Verdict::clean)
      queue.follow_unless_raised(last_);
    for (const runtime::Recording::Run& run : replay_->recording.runs) {
      try {
        queue.run(run);
      } catch (...) {
        if (run.logged > 0)
          queue.undo_log().assign(replay_->undo_log->begin(),
                                  replay_->undo_log->begin() + static_cast<std::ptrdiff_t>(run.logged));
        queue.roll_back();
        queue.end_with(std::current_exception());
      }
    }
    const std::shared_ptr<Outcome>& outcome = queue.finish();
    outcome->outputs = writer_;
    replay_->tensors.mark_written(writer_, outcome);
    if (state_) state_->commit({}, outcome, replay_->undo_log);
    return outcome;
  }

  /// Replays do not keep the caller's tensors alive one by one.
  void hold_tensors() {
    if (!replay_ || last_->is_done()) return;
    std::vector<Tensor> tensors = arguments_.tensors;
    for (const auto& [name, buffer] : buffers_) tensors.push_back(buffer);
    // Holding one of Ingot's own would make it seem that the caller can still read it, and so hear of a
    // fault.
    gpu::StreamOrder& order = program_->engine.gpu->order();
    std::erase_if(tensors, [&](const Tensor& tensor) { return order.protect(tensor, 0, last_->stream); });
    if (!tensors.empty()) order.hold(std::move(tensors), last_->event, last_->stream);
  }

  const std::shared_ptr<Program::Impl> program_;
  const std::shared_ptr<State::Impl> state_;
  const runtime::Values arguments_;
  std::map<std::string, Tensor> buffers_;
  /// The buffers that are not the caller's, and the sizes that they suit.
  std::vector<std::string> own_outputs_;
  Extents own_outputs_sizes_;
  std::optional<runtime::Delivery> delivery_;
  const std::shared_ptr<gpu::Writer> writer_ = std::make_shared<gpu::Writer>();

  std::mutex mutex_;
  Outputs outputs_;
  std::shared_ptr<Outcome> last_;
  std::optional<Replay> replay_;
  /// False once a submit has done what no replay can.
  bool may_record_ = program_->engine.gpu != nullptr;
};

Event Request::submit(std::uintptr_t stream) const {
  return Event(std::make_shared<Event::Impl>(impl_->submit(stream)));
}

Outputs Request::outputs() const { return impl_->outputs(); }

Request Program::prepare(const Inputs& inputs, const std::map<std::string, Tensor>& out,
                         const std::optional<State>& state) const {
  impl_->require_device();
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  return Request(std::make_shared<Request::Impl>(impl_, inputs, out, state_for(state)));
}

}  // namespace ingot
