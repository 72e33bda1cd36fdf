#include "targets/gpu/session.h"

namespace ingot::gpu {

Session::Session(std::string platform, std::shared_ptr<const Toolchain> toolchain,
                 std::shared_ptr<GpuDevice> device, const Options& options, Counters& counters)
    : platform(std::move(platform)),
      options(options),
      counters(counters),
      settings(resolve_settings(this->platform, options)),
      device(std::move(device)),
      kernels(std::move(toolchain), this->device ? &this->device->driver() : nullptr,
              counters.kernels_compiled, options.dump),
      providers{portable_provider(), kernels.toolchain().native_provider(),
                this->device ? this->device->driver().vendor_provider() : nullptr} {
  std::erase(providers, nullptr);
}

}  // namespace ingot::gpu
