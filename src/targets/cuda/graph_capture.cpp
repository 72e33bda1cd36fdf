#include <set>

#include "base/check.h"
#include "targets/cuda/cuda_driver.h"

namespace ingot::cuda {
namespace {

/// `parameter` must outlive the result.
CUDA_KERNEL_NODE_PARAMS node_parameters(const gpu::KernelStart& kernel, void*& parameter) {
  parameter = const_cast<gpu::KernelStart::Line*>(kernel.arguments.data());
  return {.func = handle_of(*kernel.function),
          .gridDimX = kernel.grid[0],
          .gridDimY = kernel.grid[1],
          .gridDimZ = kernel.grid[2],
          .blockDimX = static_cast<unsigned>(kernel.threads),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
          .kernelParams = &parameter};
}

/// Kernels become nodes directly. Only library calls need a stream to be captured, during which no thread of
/// the process may wait for the whole device.
class DriverGraph final : public gpu::GraphCapture {
 public:
  explicit DriverGraph(CudaDriver& driver) : driver_(driver), api_(api()) {
    const gpu::OnDevice scope(driver_);
    check(api_.cuGraphCreate(&graph_, 0), "creating a graph");
  }
  DriverGraph(const DriverGraph&) = delete;
  DriverGraph& operator=(const DriverGraph&) = delete;

  ~DriverGraph() override {
    const gpu::OnDevice scope(driver_);
    if (executable_ != nullptr) api_.cuGraphExecDestroy(executable_);
    if (graph_ != nullptr) api_.cuGraphDestroy(graph_);
  }

  void add_kernel(const gpu::KernelStart& kernel, std::span<const int> after, bool dependent) override {
    const gpu::OnDevice scope(driver_);
    void* parameter = nullptr;
    const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(kernel, parameter);
    CUgraphNode node = nullptr;
    check(api_.cuGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters), "adding a kernel to a graph");
    if (kernel.cluster > 1) {
      CUkernelNodeAttrValue value = {};
      value.clusterDim = {static_cast<unsigned>(kernel.cluster), 1, 1};
      check(api_.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value),
            "giving a graph's kernel its cluster");
    }
    if (kernel.is_cooperative) {
      CUkernelNodeAttrValue value = {};
      value.cooperative = 1;
      check(api_.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value),
            "making a graph's kernel cooperative");
    }
    CUgraphEdgeData edge = {};
    if (dependent && !kernel.is_cooperative) {
      edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    for (CUgraphNode earlier : last_nodes_of(after)) {
      check(api_.cuGraphAddDependencies(graph_, &earlier, &node, &edge, 1), "adding an edge to a graph");
    }
    last_nodes_.push_back({node});
  }

  void add_call(const std::function<void(Stream)>& call, std::span<const int> after) override {
    const gpu::OnDevice scope(driver_);
    if (!captured_) captured_.emplace(driver_);
    CUstream stream = as_cuda(*captured_);
    const std::vector<CUgraphNode> earlier = last_nodes_of(after);
    const std::lock_guard lock(driver_.capture_mutex());
    check(api_.cuStreamBeginCaptureToGraph(stream, graph_, earlier.empty() ? nullptr : earlier.data(),
                                           nullptr, earlier.size(), CU_STREAM_CAPTURE_MODE_RELAXED),
          "beginning a capture");
    try {
      call(*captured_);
      last_nodes_.push_back(captured_ends(stream));
    } catch (...) {
      end_capture(stream);
      throw;
    }
    check(end_capture(stream), "capturing a library call");
  }

  void finish() override {
    const gpu::OnDevice scope(driver_);
    captured_.reset();
    check(api_.cuGraphInstantiate(&executable_, graph_, 0), "instantiating a graph");
  }

  void update(int node, const gpu::KernelStart& kernel) override {
    const gpu::OnDevice scope(driver_);
    void* parameter = nullptr;
    const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(kernel, parameter);
    check(api_.cuGraphExecKernelNodeSetParams(executable_, last_nodes_[node].front(), &parameters),
          "updating a graph's kernel");
  }

  void launch(Stream stream) override {
    const gpu::OnDevice scope(driver_);
    check(api_.cuGraphLaunch(executable_, as_cuda(stream)), "launching a graph");
  }

 private:
  std::vector<CUgraphNode> last_nodes_of(std::span<const int> numbers) const {
    std::set<CUgraphNode> seen;
    std::vector<CUgraphNode> nodes;
    for (const int number : numbers) {
      for (CUgraphNode node : last_nodes_[number]) {
        if (seen.insert(node).second) nodes.push_back(node);
      }
    }
    return nodes;
  }

  /// The nodes that the next thing on the stream would wait for.
  std::vector<CUgraphNode> captured_ends(CUstream stream) const {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    check(api_.cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
          "capturing a library call");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) fail<DeviceError>("a library call cannot be captured");
    return {nodes, nodes + count};
  }

  /// The driver may destroy the graph of a capture that went wrong, so it is forgotten then.
  CUresult end_capture(CUstream stream) {
    CUgraph ended = nullptr;
    const CUresult result = api_.cuStreamEndCapture(stream, &ended);
    if (result != CUDA_SUCCESS) graph_ = nullptr;
    return result;
  }

  CudaDriver& driver_;
  const Api& api_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  /// For each of Ingot's nodes, the CUDA graph's nodes that end it.
  std::vector<std::vector<CUgraphNode>> last_nodes_;
  std::optional<gpu::OwnedStream> captured_;
};

}  // namespace

std::unique_ptr<gpu::GraphCapture> make_graph_capture(CudaDriver& driver) {
  return std::make_unique<DriverGraph>(driver);
}

}  // namespace ingot::cuda
