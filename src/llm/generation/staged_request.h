#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/program.h"
#include "tensor/device.h"

namespace ingot::gpu {
class Event;
class GpuDevice;
class OwnedStream;
}  // namespace ingot::gpu

namespace ingot::llm {

/// Where a model's steps run, in order: a GPU's stream, or else the calling thread.
class Lane {
 public:
  /// Null for the host.
  explicit Lane(std::shared_ptr<Device> device);

  bool is_remote() const { return gpu_ != nullptr; }
  Stream stream() const;

  /// In the target's memory.
  Tensor allocate(DType dtype, const Extents& shape) const;
  /// In memory of the host that the target copies to and from without a wait.
  Tensor allocate_staging(DType dtype, const Extents& shape) const;
  /// Queues a copy of a dense tensor to the start of another.
  void copy(const Tensor& from, const Tensor& to) const;
  /// The end of the work so far. Null for the host.
  std::shared_ptr<gpu::Event> mark() const;
  static void wait_for(const std::shared_ptr<gpu::Event>& mark);
  void synchronize() const;

 private:
  std::shared_ptr<Device> device_;
  gpu::GpuDevice* gpu_;
  std::shared_ptr<gpu::OwnedStream> stream_;
};

/// A prepared Request with inputs that the host writes before each submit, and that travel in one transfer.
/// At most two submits may be in flight.
class StagedRequest {
 public:
  struct Field {
    std::string name;
    DType dtype;
    Extents shape;
  };

  /// `resident` are the inputs that are in the target's memory already.
  StagedRequest(const Lane& lane, const Program& program, const std::vector<Field>& fields, Inputs resident,
                const std::map<std::string, Tensor>& out, const std::optional<State>& state = {});

  /// The field's elements for the next submit, all set to `fill`.
  template <class T>
  std::span<T> stage(std::string_view name, T fill) {
    const auto [offset, count] = places_.find(name)->second;
    const std::span elements(reinterpret_cast<T*>(staging_[turn_].data_as<char>() + offset), count);
    std::ranges::fill(elements, fill);
    return elements;
  }
  Event submit();
  /// Of the fields. A GPU's host holds them twice more.
  std::int64_t bytes() const { return block_.bytes(); }

 private:
  const Lane& lane_;
  /// Each field's offset in bytes, and its number of elements.
  std::map<std::string, std::pair<std::int64_t, std::size_t>, std::less<>> places_;
  Tensor block_;
  /// On the host, both are the block itself.
  std::array<Tensor, 2> staging_;
  int turn_ = 0;
  std::optional<Request> request_;
};

}  // namespace ingot::llm
