// The library's entry points. It offers ONNX Runtime one device whose tensors are in the host's memory, which
// computes on any target, and one for each GPU whose tensors are in that GPU's.
#include "base/log.h"
#include "base/shared_library.h"
#include "devices.h"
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

class Factory : public OrtEpFactory {
 public:
  Factory() : OrtEpFactory{.ort_version_supported = api_version} {
    GetName = [](const OrtEpFactory*) noexcept { return provider_name; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "Ingot"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return INGOT_VERSION; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, std::size_t count,
                             OrtEpDevice** devices, std::size_t room, std::size_t* made) noexcept {
      return guarded([&] { *made = static_cast<Factory*>(self)->offer({hardware, count}, {devices, room}); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                  const OrtKeyValuePairs* const*, std::size_t count, const OrtSessionOptions* options,
                  const OrtLogger*, OrtEp** result) noexcept {
      return guarded([&] { *result = static_cast<Factory*>(self)->create({hardware, count}, options); });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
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

 private:
  using Hardware = std::span<const OrtHardwareDevice* const>;

  OrtEpDevice* make_device(const OrtHardwareDevice* hardware, const std::string& memory) {
    OrtKeyValuePairs* pairs = nullptr;
    api->CreateKeyValuePairs(&pairs);
    const Owned<OrtKeyValuePairs> metadata(pairs, api->ReleaseKeyValuePairs);
    api->AddKeyValuePair(pairs, "memory", memory.c_str());
    return get<OrtEpDevice*>(ep_api->CreateEpDevice, this, hardware, pairs, nullptr);
  }

  std::size_t offer(Hardware hardware, std::span<OrtEpDevice*> devices) {
    std::size_t count = 0;
    for (const OrtHardwareDevice* each : hardware) {
      if (count == 0 && api->HardwareDevice_Type(each) == OrtHardwareDeviceType_CPU)
        devices[count++] = make_device(each, "host");
    }
    for (const Gpu& gpu : gpus_.list) {
      if (count == devices.size()) break;
      devices[count] = make_device(gpu.hardware.get(), text("{}:{}", gpu.platform, gpu.ordinal));
      check(ep_api->EpDevice_AddAllocatorInfo(devices[count++], gpu.memory_info.get()));
    }
    return count;
  }

  Provider* create(Hardware hardware, const OrtSessionOptions* options) {
    if (hardware.size() != 1)
      fail<OptionError>("a session takes one of Ingot's devices, not {}", hardware.size());
    const Entries session = entries_of(options);
    Entries own;
    for (const auto& [key, value] : session) {
      if (key.starts_with(option_prefix)) own[key.substr(option_prefix.size())] = value;
    }
    Settings settings = read_settings(own);
    settings.device_io = false;
    for (const Gpu& gpu : gpus_.list) {
      if (gpu.hardware.get() != hardware[0]) continue;
      if (settings.options.target != "auto" && settings.options.target != gpu.platform)
        fail<OptionError>("target is '{}', but the device is {}:{}", settings.options.target, gpu.platform,
                          gpu.ordinal);
      settings.options.target = gpu.platform;
      settings.options.device = gpu.ordinal;
      settings.device_io = true;
    }
    return new Provider(std::move(settings), ContextSettings(session), gpus_);
  }

  Gpus gpus_;
};

void log_through(const OrtLogger* logger) {
  set_log_sink([logger](LogLevel level, const std::string& message) {
    // What INGOT_LOG lets through was asked for, so it must pass ONNX Runtime's default filter too.
    const OrtLoggingLevel severity =
        level == LogLevel::error ? ORT_LOGGING_LEVEL_ERROR : ORT_LOGGING_LEVEL_WARNING;
    api->ReleaseStatus(api->Logger_LogMessage(logger, severity, message.c_str(), "ingot", 0, provider_name));
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks for these names.
#pragma GCC visibility push(default)
extern "C" {

OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger* logger,
                             OrtEpFactory** factories, std::size_t, std::size_t* count) {
  api = base->GetApi(api_version);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Ingot needs ONNX Runtime 1.24 or later");
  ep_api = api->GetEpApi();
  return guarded([&] {
    is_logged(LogLevel::info);  // Rejects a bad INGOT_LOG here, where that can be reported.
    factories[0] = new Factory;
    *count = 1;
    log_through(logger);
  });
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  set_log_sink(nullptr);
  delete static_cast<Factory*>(factory);
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)

/// Adds a place to look for NVRTC, cuDNN and oneDNN.
void ingot_ort_add_library_folder(const char* folder) { add_library_folder(folder); }

/// For ingot.ort, since Python's InferenceSession answers a provider that fails to start by using the CPU's.
/// Returns what is wrong with the options, valid until the thread's next call; or else null, with `memory`
/// set to the metadata of the device that they ask for.
const char* ingot_ort_check_options(const char* const* keys, const char* const* values, std::size_t count,
                                    const char** memory) {
  thread_local std::string answer;
  try {
    Entries entries;
    for (std::size_t i = 0; i < count; ++i) entries[keys[i]] = values[i];
    const Settings settings = read_settings(entries);
    const std::shared_ptr<Device> device = open_device(settings.options.target, settings.options.device);
    ranges_for(settings);
    answer = settings.device_io && device ? text("{}:{}", device->platform(), device->ordinal()) : "host";
    *memory = answer.c_str();
    return nullptr;
  } catch (const std::exception& error) {
    return (answer = error.what()).c_str();
  }
}
}
#pragma GCC visibility pop

}  // namespace ingot::ort
