#include "runtime/counting_target.h"

#include <cstring>

#include "base/check.h"
#include "ref/evaluate.h"
#include "runtime/program_impl.h"

namespace ingot::testing {
namespace {

constexpr std::int64_t tensor_alignment = 16;

Tensor as_host(const Tensor& tensor) {
  return {tensor.dtype(), tensor.shape(), tensor.strides(), tensor.data(), tensor.owner()};
}

struct Fault final : RunReport {
  explicit Fault(std::string message) : message(std::move(message)) {}
  std::string take(Alarms&) override { return message; }

  std::string message;
};

class CountingExecutable : public Executable {
 public:
  CountingExecutable(std::shared_ptr<const Graph> graph, CountingDevice& device)
      : graph_(std::move(graph)), device_(device) {}

  void run(const Call& call) override {
    ++device_.stages_run;
    if (device_.on_run) device_.on_run();
    const std::vector<Tensor> inputs = checked(call.inputs);
    const std::vector<Tensor> outputs = checked(call.outputs);
    // A real kernel may write an output before it has read every input.
    for (const Tensor& output : outputs) std::memset(output.data(), 0, output.bytes());
    try {
      const std::vector<Tensor> results = ref::evaluate(*graph_, inputs, call.bindings);
      for (std::size_t i = 0; i < results.size(); ++i) copy(results[i], outputs[i]);
    } catch (const InputError& fault) {
      *call.report = std::make_unique<Fault>(fault.what());
    }
  }

  std::vector<StepProfile> profile(const Call&) override { return {{"stage", "ref", 1, 10, 100}}; }

 private:
  static std::vector<Tensor> checked(std::span<const Tensor> tensors) {
    std::vector<Tensor> views;
    for (const Tensor& tensor : tensors) {
      INGOT_CHECK(!tensor.on_host() && tensor.is_dense());
      INGOT_CHECK(reinterpret_cast<std::uintptr_t>(tensor.data()) % tensor_alignment == 0);
      views.push_back(as_host(tensor));
    }
    return views;
  }

  std::shared_ptr<const Graph> graph_;
  CountingDevice& device_;
};

class CountingTarget : public Target {
 public:
  CountingTarget(std::shared_ptr<CountingDevice> device, Counters& counters) : device_(std::move(device)) {
    counters.scratch_bytes = 1000;
  }

  std::string name() const override { return device_->platform(); }
  std::string description() const override { return name(); }
  std::shared_ptr<Device> device() const override { return device_; }
  TargetFeatures features() const override {
    return {.is_remote = true, .specialises_by_size = true, .alignment = tensor_alignment};
  }
  std::optional<OptimizeGoals> goals() const override { return std::nullopt; }

  std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) override {
    verify(*graph, "splitting");
    for (const auto& node : graph->nodes())
      INGOT_CHECK(!binds_symbols(node->op) && subgraphs(node->op).empty());
    return std::make_unique<CountingExecutable>(std::move(graph), *device_);
  }

 private:
  std::shared_ptr<CountingDevice> device_;
};

}  // namespace

Tensor CountingDevice::allocate(DType dtype, const Extents& shape, Memory memory, Stream) {
  if (is_full) fail<OutOfMemoryError>("the device is full");
  const Tensor block = Tensor::empty(dtype, shape);
  std::memset(block.data(), 0xff, block.bytes());
  return {dtype, shape, {}, block.data(), block.owner(), memory, shared_from_this()};
}

void CountingDevice::copy(const Tensor& from, const Tensor& to, Stream) {
  if (to.on_host()) ++downloads;
  ingot::copy(as_host(from), as_host(to));
}

Tensor CountingDevice::upload(const Tensor& tensor) {
  Tensor result = allocate(tensor.dtype(), tensor.shape(), Memory::device, 0);
  copy(tensor, result, 0);
  return result;
}

Program compile_counting(const std::shared_ptr<CountingDevice>& device, Model model, const Options& options) {
  const auto open = [&](const Options&, Counters& counters) {
    return std::make_unique<CountingTarget>(device, counters);
  };
  const auto impl = std::make_shared<Program::Impl>(std::move(model), options, open);
  impl->prepare_likely_plan();
  return Program(impl);
}

}  // namespace ingot::testing
