#pragma once

#include <span>

#include "api.h"
#include "devices.h"

namespace ingot::ort {

/// What the library's two providers share: ONNX Runtime's calls, and the machine's GPUs.
class Factory : public OrtEpFactory {
 public:
  Factory(const char* name, Recycling recycling);
  virtual ~Factory() = default;

 protected:
  using Hardware = std::span<const OrtHardwareDevice* const>;

  /// Fills the start of `devices`, and returns how many: by default, one for each GPU.
  virtual std::size_t offer(Hardware hardware, std::span<OrtEpDevice*> devices);
  virtual OrtEp* create(const OrtHardwareDevice* hardware, const OrtSessionOptions* options) = 0;
  virtual void release(OrtEp* provider) noexcept = 0;

  /// `memory` is the device's metadata of that name.
  OrtEpDevice* make_device(const OrtHardwareDevice* hardware, const std::string& memory);

  Gpus gpus_;

 private:
  const char* name_;
};

/// The provider that computes. It offers one device whose tensors are in the host's memory, which computes on
/// any target, and one for each GPU whose tensors are in that GPU's.
std::unique_ptr<Factory> make_compute_factory();

/// A provider that takes no node. If all of a session's providers keep their tensors on the host, ONNX
/// Runtime copies no output, and so lets a node on the CPU write to a buffer that is bound on a GPU. With
/// this provider in the session, it copies each output to where it is bound.
std::unique_ptr<Factory> make_transfer_factory();

}  // namespace ingot::ort
