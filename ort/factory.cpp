#include "factory.h"

#include <fmt/core.h>

#include "provider.h"

namespace ingot::ort {
namespace {

constexpr std::string_view option_prefix = "ep.ingotexecutionprovider.";

Entries entries_of(const OrtSessionOptions* options) {
  const Owned<OrtKeyValuePairs> pairs(get<OrtKeyValuePairs*>(api->GetSessionOptionsConfigEntries, options),
                                      api->ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  std::size_t count = 0;
  api->GetKeyValuePairs(pairs.get(), &keys, &values, &count);
  Entries entries;
  for (std::size_t i = 0; i < count; ++i) entries[keys[i]] = values[i];
  return entries;
}

class ComputeFactory : public Factory {
 public:
  ComputeFactory() : Factory(provider_name, Recycling::on) {}

 private:
  std::size_t offer(Hardware hardware, std::span<OrtEpDevice*> devices) override {
    std::size_t count = 0;
    for (const OrtHardwareDevice* each : hardware) {
      if (count == 0 && api->HardwareDevice_Type(each) == OrtHardwareDeviceType_CPU)
        devices[count++] = make_device(each, "host");
    }
    return count + Factory::offer(hardware, devices.subspan(count));
  }

  OrtEp* create(const OrtHardwareDevice* hardware, const OrtSessionOptions* options) override {
    const Entries session = entries_of(options);
    Entries own;
    for (const auto& [key, value] : session) {
      if (key.starts_with(option_prefix)) own[key.substr(option_prefix.size())] = value;
    }
    Settings settings = read_settings(own);
    settings.device_io = false;
    for (const Gpu& gpu : gpus_.list) {
      if (gpu.hardware.get() != hardware) continue;
      if (settings.options.target != "auto" && settings.options.target != gpu.platform)
        throw OptionError(fmt::format("target is '{}', but the device is {}:{}", settings.options.target,
                                      gpu.platform, gpu.ordinal));
      settings.options.target = gpu.platform;
      settings.options.device = gpu.ordinal;
      settings.device_io = true;
    }
    return new Provider(std::move(settings), ContextSettings(session), Overrides(options), gpus_);
  }

  void release(OrtEp* provider) noexcept override { delete static_cast<Provider*>(provider); }
};

class TransferFactory : public Factory {
 public:
  // A later provider on the same GPU gets this allocator too, and uses it on streams of its own.
  TransferFactory() : Factory(transfer_provider_name, Recycling::off) {}

 private:
  OrtEp* create(const OrtHardwareDevice*, const OrtSessionOptions*) override {
    auto* provider = new OrtEp{.ort_version_supported = api_version};
    provider->GetName = [](const OrtEp*) noexcept { return transfer_provider_name; };
    provider->GetCapability = [](OrtEp*, const OrtGraph*, OrtEpGraphSupportInfo*) noexcept -> OrtStatus* {
      return nullptr;
    };
    return provider;
  }

  void release(OrtEp* provider) noexcept override { delete provider; }
};

}  // namespace

Factory::Factory(const char* name, Recycling recycling)
    : OrtEpFactory{.ort_version_supported = api_version}, gpus_(recycling), name_(name) {
  GetName = [](const OrtEpFactory* self) noexcept { return static_cast<const Factory*>(self)->name_; };
  GetVendor = [](const OrtEpFactory*) noexcept { return "Ingot"; };
  GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
  GetVersion = [](const OrtEpFactory*) noexcept { return INGOT_VERSION; };
  IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, std::size_t count,
                           OrtEpDevice** devices, std::size_t room, std::size_t* made) noexcept {
    return guarded([&] { *made = static_cast<Factory*>(self)->offer({hardware, count}, {devices, room}); });
  };
  CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, const OrtKeyValuePairs* const*,
                std::size_t count, const OrtSessionOptions* options, const OrtLogger*,
                OrtEp** result) noexcept {
    return guarded([&] {
      if (count != 1) throw OptionError(fmt::format("a session takes one of Ingot's devices, not {}", count));
      *result = static_cast<Factory*>(self)->create(hardware[0], options);
    });
  };
  ReleaseEp = [](OrtEpFactory* self, OrtEp* provider) noexcept {
    static_cast<Factory*>(self)->release(provider);
  };
  CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* memory, const OrtKeyValuePairs*,
                       OrtAllocator** result) noexcept -> OrtStatus* {
    *result = static_cast<Factory*>(self)->gpus_.find(ep_api->MemoryInfo_GetMemoryDevice(memory));
    return nullptr;
  };
  ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** result) noexcept -> OrtStatus* {
    *result = &static_cast<Factory*>(self)->gpus_;
    return nullptr;
  };
}

OrtEpDevice* Factory::make_device(const OrtHardwareDevice* hardware, const std::string& memory) {
  OrtKeyValuePairs* pairs = nullptr;
  api->CreateKeyValuePairs(&pairs);
  const Owned<OrtKeyValuePairs> metadata(pairs, api->ReleaseKeyValuePairs);
  api->AddKeyValuePair(pairs, "memory", memory.c_str());
  return get<OrtEpDevice*>(ep_api->CreateEpDevice, this, hardware, pairs, nullptr);
}

std::size_t Factory::offer(Hardware, std::span<OrtEpDevice*> devices) {
  std::size_t count = 0;
  for (const Gpu& gpu : gpus_.list) {
    if (count == devices.size()) break;
    devices[count] = make_device(gpu.hardware.get(), fmt::format("{}:{}", gpu.platform, gpu.ordinal));
    check(ep_api->EpDevice_AddAllocatorInfo(devices[count++], gpu.memory_info.get()));
  }
  return count;
}

std::unique_ptr<Factory> make_compute_factory() { return std::make_unique<ComputeFactory>(); }

std::unique_ptr<Factory> make_transfer_factory() { return std::make_unique<TransferFactory>(); }

}  // namespace ingot::ort
