#include "llm/generation/staged_request.h"

#include <cstring>
#include <numeric>

#include "base/check.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot::llm {
namespace {

/// That of an allocation, so that every target uses a field where it is.
constexpr std::int64_t field_alignment = 256;

}  // namespace

Lane::Lane(std::shared_ptr<Device> device)
    : device_(std::move(device)), gpu_(dynamic_cast<gpu::GpuDevice*>(device_.get())) {
  if (gpu_ != nullptr) stream_ = std::make_shared<gpu::OwnedStream>(gpu_->driver());
}

Stream Lane::stream() const { return stream_ ? Stream(*stream_) : 0; }

Tensor Lane::allocate(DType dtype, const Extents& shape) const {
  return is_remote() ? gpu_->allocate(dtype, shape, Memory::device, stream()) : Tensor::empty(dtype, shape);
}

Tensor Lane::allocate_staging(DType dtype, const Extents& shape) const {
  return is_remote() ? gpu_->allocate(dtype, shape, Memory::pinned, stream()) : Tensor::empty(dtype, shape);
}

void Lane::copy(const Tensor& from, const Tensor& to) const {
  if (from.data() == to.data() || from.bytes() == 0) return;
  if (!is_remote()) {
    std::memcpy(to.data(), from.data(), from.bytes());
    return;
  }
  // The Device's own copy would hold a pinned tensor until the stream is synchronized, which it never is.
  using enum gpu::CopyDirection;
  const gpu::CopyDirection direction = from.on_host() ? to_device : to.on_host() ? to_host : on_device;
  gpu_->driver().copy(from.data(), to.data(), from.bytes(), direction, stream());
}

std::shared_ptr<gpu::Event> Lane::mark() const {
  return is_remote() ? gpu_->order().record_event(stream()) : nullptr;
}

void Lane::wait_for(const std::shared_ptr<gpu::Event>& mark) {
  if (mark) mark->wait();
}

void Lane::synchronize() const {
  if (is_remote()) gpu_->synchronize(stream());
}

StagedRequest::StagedRequest(const Lane& lane, const Program& program, const std::vector<Field>& fields,
                             Inputs resident, const std::map<std::string, Tensor>& out,
                             const std::optional<State>& state)
    : lane_(lane) {
  std::int64_t bytes = 0;
  for (const Field& field : fields) {
    const std::int64_t count = std::reduce(field.shape.begin(), field.shape.end(), 1L, std::multiplies());
    places_[field.name] = {bytes, count};
    bytes += round_up(count * static_cast<std::int64_t>(size_of(field.dtype)), field_alignment);
  }
  block_ = lane.allocate(DType::u8, {bytes});
  for (Tensor& staging : staging_)
    staging = lane.is_remote() ? lane.allocate_staging(DType::u8, {bytes}) : block_;
  for (const Field& field : fields) {
    resident[field.name] =
        Tensor(field.dtype, field.shape, {}, block_.data_as<char>() + places_[field.name].first,
               block_.owner(), block_.memory(), block_.device());
  }
  request_ = program.prepare(resident, out, state);
}

Event StagedRequest::submit() {
  lane_.copy(staging_[turn_], block_);
  turn_ = 1 - turn_;
  return request_->submit(lane_.stream());
}

}  // namespace ingot::llm
