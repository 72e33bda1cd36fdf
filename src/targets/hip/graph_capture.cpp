#include <exception>
#include <set>
#include <utility>

#include "base/check.h"
#include "targets/hip/hip_driver.h"

namespace ingot::hip {
namespace {

/// Each update of an instance's kernel takes new memory for the arguments, which goes only with the instance.
constexpr int updates_per_instance = 1024;

/// HIP does not promise that a queued launch survives a change to its graph, so each change waits for them.
class DriverGraph final : public gpu::GraphCapture {
 public:
  explicit DriverGraph(HipDriver& driver) : driver_(driver), launched_(driver.create_event()) {
    check(api_.hipGraphCreate(&graph_, 0), "creating a graph");
  }
  DriverGraph(const DriverGraph&) = delete;
  DriverGraph& operator=(const DriverGraph&) = delete;

  ~DriverGraph() override {
    const gpu::OnDevice scope(driver_);
    if (queued_on_) driver_.drain();
    if (executable_ != nullptr) handled(api_.hipGraphExecDestroy(executable_));
    handled(api_.hipGraphDestroy(graph_));
  }

  void add_kernel(const gpu::KernelStart& kernel, std::span<const int> after, bool /*dependent*/) override {
    const gpu::OnDevice scope(driver_);
    const std::vector<hipGraphNode*> earlier = nodes_of(after);
    void* parameter = nullptr;
    const KernelNode start = describe_start(kernel, parameter);
    check(api_.hipGraphAddKernelNode(&nodes_.emplace_back(), graph_, earlier.data(), earlier.size(), &start),
          "adding a kernel to a graph");
  }

  /// The call is captured as a graph of its own, of which this one takes a copy.
  void add_call(const std::function<void(Stream)>& call, std::span<const int> after) override {
    const gpu::OnDevice scope(driver_);
    const gpu::OwnedStream stream(driver_);
    const std::lock_guard lock(driver_.capture_mutex());
    check(api_.hipStreamBeginCapture(as_hip(stream), CaptureMode::relaxed), "beginning a capture");
    std::exception_ptr failure;
    try {
      call(stream);
    } catch (...) {
      failure = std::current_exception();
    }
    ihipGraph* captured = nullptr;
    const Status ended = handled(api_.hipStreamEndCapture(as_hip(stream), &captured));
    const std::unique_ptr<ihipGraph, Status (*)(ihipGraph*)> owner(captured, api_.hipGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(ended, "capturing a library call");
    const std::vector<hipGraphNode*> earlier = nodes_of(after);
    check(api_.hipGraphAddChildGraphNode(&nodes_.emplace_back(), graph_, earlier.data(), earlier.size(),
                                         captured),
          "adding a library call to a graph");
  }

  void finish() override {
    const gpu::OnDevice scope(driver_);
    check(api_.hipGraphInstantiate(&executable_, graph_, nullptr, nullptr, 0), "instantiating a graph");
  }

  void update(int node, const gpu::KernelStart& kernel) override {
    const gpu::OnDevice scope(driver_);
    wait_for_launches();
    void* parameter = nullptr;
    const KernelNode start = describe_start(kernel, parameter);
    // The graph is kept in step, for the next instance.
    check(api_.hipGraphKernelNodeSetParams(nodes_[node], &start), "updating a graph's kernel");
    if (++updates_ % updates_per_instance != 0) {
      return check(api_.hipGraphExecKernelNodeSetParams(executable_, nodes_[node], &start),
                   "updating a graph's kernel");
    }
    check(api_.hipGraphExecDestroy(std::exchange(executable_, nullptr)), "destroying a graph's instance");
    finish();
  }

  void launch(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    const gpu::StreamIdentity identity = driver_.identify(stream);
    if (queued_on_ != identity) wait_for_launches();
    check(api_.hipGraphLaunch(executable_, as_hip(stream)), "launching a graph");
    queued_on_ = identity;
    launched_->record(stream);
  }

 private:
  std::vector<hipGraphNode*> nodes_of(std::span<const int> numbers) const {
    std::vector<hipGraphNode*> nodes;
    for (const int number : std::set(numbers.begin(), numbers.end())) nodes.push_back(nodes_[number]);
    return nodes;
  }

  void wait_for_launches() {
    if (queued_on_) launched_->wait();
    queued_on_.reset();
  }

  const Api& api_ = api();
  HipDriver& driver_;
  std::unique_ptr<gpu::Event> launched_;
  /// The stream of the launches that may not have finished.
  std::optional<gpu::StreamIdentity> queued_on_;
  std::int64_t updates_ = 0;
  ihipGraph* graph_ = nullptr;
  hipGraphExec* executable_ = nullptr;
  std::vector<hipGraphNode*> nodes_;
};

}  // namespace

std::unique_ptr<gpu::GraphCapture> make_graph_capture(HipDriver& driver) {
  const gpu::OnDevice scope(driver);
  return std::make_unique<DriverGraph>(driver);
}

}  // namespace ingot::hip
