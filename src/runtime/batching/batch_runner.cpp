#include "runtime/batching/batch_runner.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <variant>

#include "base/check.h"
#include "runtime/program_impl.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot::runtime {
namespace {

/// With two runners, fewer than an executable keeps captured graphs for.
constexpr std::size_t most_sizes = 96;
/// Capturing a graph costs more than it saves on sizes that seldom come again.
constexpr int usual_runs_before_preparing = 3;
/// Pinned memory is scarce, and the device stages a larger transfer in pieces by itself.
constexpr std::int64_t most_staged_bytes = 256 << 20;
/// That of an allocation, so that kernels use each tensor where it is.
constexpr std::int64_t alignment = 256;

std::int64_t bytes_of(const std::vector<Tensor>& tensors) {
  std::int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

Tensor placed(const Tensor& block, std::int64_t offset, DType dtype, const Extents& shape) {
  return {dtype, shape, {}, block.data_as<char>() + offset, block.owner(), block.memory(), block.device()};
}

}  // namespace

BatchRunner::BatchRunner(const Program& program)
    : program_(program), impl_(Program::Impl::of(program)), sizes_(most_sizes) {
  if (impl_.engine.gpu != nullptr) stream_ = std::make_unique<gpu::OwnedStream>(impl_.engine.gpu->driver());
}

BatchRunner::~BatchRunner() = default;

std::vector<Outputs> BatchRunner::run(const Batch& batch) {
  return batch.split(compute(batch, usual_runs_before_preparing), impl_.outputs);
}

void BatchRunner::warm(const Batch& batch) {
  // The first run shows the outputs' shapes, the second is recorded, and the third is captured.
  const int runs = stream_ ? 3 : 1;
  std::int64_t bytes = 0;
  for (int run = 0; run < runs && bytes <= most_staged_bytes; ++run) bytes = bytes_of(compute(batch, 1));
}

std::vector<Tensor> BatchRunner::compute(const Batch& batch, int runs_before_preparing) {
  if (!stream_) return run_once(batch);
  if (const std::int64_t now = impl_.plans.generation(); std::exchange(generation_, now) != now)
    sizes_.clear();
  const Rows& first = *batch.members[0];
  const Signature signature = first.batch.resized(first.signature, batch.rows);
  Sizes* sizes = sizes_.find(signature);
  if (sizes == nullptr) sizes = &sizes_.emplace(signature);
  if (!sizes->prepared && sizes->runs >= runs_before_preparing)
    sizes->prepared = prepare(batch, sizes->outputs);
  if (sizes->prepared) return submit(batch, *sizes->prepared);

  std::vector<Tensor> results = run_once(batch);
  // A proof rules out sizes that come from data, so the outputs always have these shapes.
  sizes->outputs.clear();
  for (const Tensor& result : results) sizes->outputs.push_back({result.dtype(), result.shape()});
  const std::int64_t input_bytes = bytes_of(first.arguments.tensors) / first.batch.rows * batch.rows;
  if (std::max(input_bytes, bytes_of(results)) <= most_staged_bytes) ++sizes->runs;
  return results;
}

std::vector<Tensor> BatchRunner::run_once(const Batch& batch) const {
  std::vector<Tensor> tensors;
  for (const Tensor& like : batch.members[0]->arguments.tensors)
    tensors.push_back(Tensor::empty(like.dtype(), batch.shape_of(tensors.size())));
  batch.join(tensors);
  std::vector<Tensor> results;
  for (auto& [name, datum] : program_.run(batch.as_inputs(tensors, impl_.inputs)))
    results.push_back(std::get<Tensor>(std::move(datum)));
  return results;
}

BatchRunner::Staged BatchRunner::stage(Staging& staging, const std::vector<Layout>& tensors) {
  Staged staged;
  std::vector<std::int64_t> offsets;
  for (const Layout& tensor : tensors) {
    auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
    for (const std::int64_t size : tensor.shape) bytes = checked_mul(bytes, size);
    offsets.push_back(std::exchange(staged.bytes, staged.bytes + round_up(bytes, alignment)));
  }
  if (!staging.device.defined() || staging.device.bytes() < staged.bytes) {
    // Requests keep the blocks that they were prepared with. Doubling bounds the sum of those.
    const Extents room = {std::max(staged.bytes, 2 * staging.device.bytes())};
    gpu::GpuDevice& gpu = *impl_.engine.gpu;
    staging = {gpu.allocate(DType::u8, room, Memory::pinned, *stream_),
               gpu.allocate(DType::u8, room, Memory::device, *stream_)};
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    staged.pinned.push_back(placed(staging.pinned, offsets[i], tensors[i].dtype, tensors[i].shape));
    staged.device.push_back(placed(staging.device, offsets[i], tensors[i].dtype, tensors[i].shape));
  }
  return staged;
}

BatchRunner::Prepared BatchRunner::prepare(const Batch& batch, const std::vector<Layout>& outputs) {
  std::vector<Layout> inputs;
  for (const Tensor& like : batch.members[0]->arguments.tensors)
    inputs.push_back({like.dtype(), batch.shape_of(inputs.size())});
  Staged in = stage(inputs_, inputs);
  Staged out = stage(outputs_, outputs);
  std::map<std::string, Tensor> buffers;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    // A model may list one output twice.
    const auto first = std::ranges::find(impl_.outputs, impl_.outputs[i].name, &ValueInfo::name);
    buffers.emplace(first->name, out.device[i]);
    out.pinned[i] = out.pinned[first - impl_.outputs.begin()];
  }
  Request request = program_.prepare(batch.as_inputs(in.device, impl_.inputs), buffers);
  return {std::move(in), std::move(out), std::move(request)};
}

const std::vector<Tensor>& BatchRunner::submit(const Batch& batch, const Prepared& prepared) const {
  gpu::Driver& driver = impl_.engine.gpu->driver();
  const auto transfer = [&](const std::vector<Tensor>& from, const std::vector<Tensor>& to,
                            std::int64_t bytes, gpu::CopyDirection direction) {
    if (bytes > 0) driver.copy(from[0].data(), to[0].data(), bytes, direction, *stream_);
  };
  const auto& [in, out, request] = prepared;
  batch.join(in.pinned);
  transfer(in.pinned, in.device, in.bytes, gpu::CopyDirection::to_device);
  const Event event = request.submit(*stream_);
  transfer(out.device, out.pinned, out.bytes, gpu::CopyDirection::to_host);
  impl_.engine.gpu->synchronize(*stream_);
  event.wait();
  return out.pinned;
}

}  // namespace ingot::runtime
