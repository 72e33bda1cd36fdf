#include "data/target.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "data/text.h"
#include "ingot/device.h"
#include "ingot/program.h"

namespace ingot::mgx {
namespace {

struct Shared {
  std::mutex mutex;
  std::optional<std::string> chosen;
  std::map<std::pair<std::string, int>, std::shared_ptr<Device>> devices;
};

/// Never destroyed: at exit the driver may have gone first.
Shared& shared() {
  static auto* one = new Shared;
  return *one;
}

std::optional<std::string> chosen_backend() {
  const std::lock_guard lock(shared().mutex);
  const char* named = std::getenv("INGOT_MIGRAPHX_GPU");
  return shared().chosen || named == nullptr || *named == '\0' ? shared().chosen : named;
}

}  // namespace

void set_gpu_target(const std::optional<std::string>& backend) {
  if (backend) describe_target(*backend);
  const std::lock_guard lock(shared().mutex);
  shared().chosen = backend;
}

Target gpu_or_cpu(Gpu which) {
  const std::optional<std::string> chosen = chosen_backend();
  const DeviceId first = chosen ? DeviceId{*chosen} : automatic_device();
  const int current = which == Gpu::current ? current_device(first.target) : 0;
  if (current != 0) return {"gpu", first.target, current};
  // A platform's name alone means its GPU 0.
  return {"gpu", first.ordinal == 0 ? first.target : "auto"};
}

Target get_target(const std::string& name, Gpu which) {
  if (name == "cpu" || name == "ref") return {name, name};
  if (name != "gpu") fail<OptionError>("the target is '{}', but must be 'gpu', 'cpu' or 'ref'", name);
  Target target = gpu_or_cpu(which);
  if (target.backend == "cpu" && !chosen_backend()) {
    fail<DeviceError>(
        "the target \"gpu\" needs a GPU, but none is present; to use the CPU in its place, set "
        "INGOT_MIGRAPHX_GPU=cpu, or run: python -m ingot.migraphx --target cpu SCRIPT");
  }
  return target;
}

void require_stream_type(const std::string& name) {
  if (!is_among(name, "ihipStream_t CUstream_st"))
    fail<InputError>("stream_name is '{}', but must be 'ihipStream_t' or 'CUstream_st'", name);
}

std::shared_ptr<Device> device_of(const Target& target) {
  const std::pair key(target.backend, target.ordinal);
  std::unique_lock lock(shared().mutex);
  if (const auto found = shared().devices.find(key); found != shared().devices.end()) return found->second;
  lock.unlock();  // Opening may log, and a sink may wait for a thread that is here.
  const std::shared_ptr<Device> device = open_device(target.backend, target.ordinal);
  lock.lock();
  return shared().devices.try_emplace(key, device).first->second;
}

}  // namespace ingot::mgx
