#pragma once

#include <mutex>

#include "runtime/routine.h"

namespace ingot::runtime {

/// The model with its state's inputs after all the others, in the order of `Options::state`. An initializer
/// that the option names becomes such an input too. Throws an OptionError for a name that is neither.
Model with_state_inputs_last(Model model, const Options& options);
/// Options whose `outputs` end with the state's, in the same order.
Options with_state_outputs_last(Options options, const Model& model);

}  // namespace ingot::runtime

namespace ingot {

/// A tensor that a plan updates in place never moves. Any other is swapped for the output that replaces it. A
/// request that fails changes nothing: what it overwrote is kept until the next one starts.
struct State::Impl {
  /// `declared` are the state's inputs. The first values are checked and copied.
  Impl(std::shared_ptr<const void> program, std::shared_ptr<Device> device, gpu::GpuDevice* gpu,
       std::vector<ValueInfo> declared, std::map<std::string, Tensor> first_values);

  /// Allocates the tensors, unless a size is to come from the first request's inputs. Throws an InputError
  /// for a size that cannot.
  void allocate_if_sized(const std::vector<ValueInfo>& fed);
  void reset();
  std::map<std::string, Tensor> values();
  /// Another that starts from this one's values.
  std::shared_ptr<Impl> clone();
  /// Has all its requests keep their undo logs in `room`, where each prepared one would hold its own. They
  /// must use one stream. A request that fails after it has been queued then leaves the state to be reset.
  void share_undo_log(Tensor room) { shared_undo_log_ = std::move(room); }

  /// Held for as long as a request is being queued. The rest are called under it.
  std::mutex turn;

  /// Takes back the last request if it has failed, and raises its failure unless that has been done. Waits
  /// for it if told to. Orders the queue after it, and lends it any shared undo log.
  void follow_last(runtime::Queue& queue, bool waits);
  /// For a request whose other inputs are these.
  const std::vector<Tensor>& tensors_for(const std::vector<ValueInfo>& fed, const runtime::Values& arguments);
  /// Takes the state's outputs from the end of a request's results, and gives each memory of its own.
  std::vector<Tensor> take_results(runtime::Values& results, runtime::Queue& queue) const;
  /// `next` may be empty if no tensor has moved. `outcome` is null for a request that has been waited for.
  void commit(std::vector<Tensor> next, std::shared_ptr<runtime::Outcome> outcome,
              std::shared_ptr<const std::vector<runtime::Overwritten>> undo_log);
  /// Changes whenever a tensor moves.
  std::int64_t version() const { return version_; }

  /// Stands for the Program that it belongs to.
  const std::shared_ptr<const void> program;

 private:
  using Sizes = std::map<std::string, std::int64_t>;

  void check_last(bool waits);
  std::optional<Extents> first_shape(const ValueInfo& input, const Sizes& named) const;
  void start(const Sizes& named);

  const std::shared_ptr<Device> device_;
  gpu::GpuDevice* const gpu_;
  const std::vector<ValueInfo> declared_;
  std::map<std::string, Tensor> first_values_;

  /// Empty until they are allocated.
  std::vector<Tensor> tensors_;
  /// The sizes that the first values took from a request, and whether another request may yet choose again.
  Sizes named_sizes_;
  bool is_fresh_ = true;
  std::int64_t version_ = 0;

  /// The last request, until it is known to have succeeded, and how to take it back.
  std::shared_ptr<runtime::Outcome> last_;
  bool was_fresh_ = true;
  std::vector<Tensor> replaced_;
  std::shared_ptr<const std::vector<runtime::Overwritten>> undo_log_;
  Tensor shared_undo_log_;
  /// The one before it, if that was still in flight. Its failure cannot be taken back.
  std::shared_ptr<runtime::Outcome> before_last_;
  std::shared_ptr<runtime::Failure> lost_to_;
};

}  // namespace ingot
