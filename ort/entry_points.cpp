#include <fmt/core.h>
#include "ingot/log.h"

#include "factory.h"
#include "provider.h"

namespace ingot::ort {
namespace {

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
                             OrtEpFactory** factories, std::size_t room, std::size_t* count) {
  api = base->GetApi(api_version);
  if (api == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Ingot needs ONNX Runtime 1.24 or later");
  ep_api = api->GetEpApi();
  return guarded([&] {
    is_logged(LogLevel::info);  // Rejects a bad INGOT_LOG here, where that can be reported.
    std::array made = {make_compute_factory(), make_transfer_factory()};
    if (room < made.size())
      throw UnsupportedError(fmt::format("ONNX Runtime takes {} factories, not {}", room, made.size()));
    *count = 0;
    for (std::unique_ptr<Factory>& factory : made) factories[(*count)++] = factory.release();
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
/// Returns what is wrong with the options, valid until the thread's next call; or else null, with `gpu`
/// set to the metadata of the GPU that they ask for, which is empty for the host's targets.
const char* ingot_ort_check_options(const char* const* keys, const char* const* values, std::size_t count,
                                    const char** gpu, bool* device_io) {
  thread_local std::string answer;
  try {
    Entries entries;
    for (std::size_t i = 0; i < count; ++i) entries[keys[i]] = values[i];
    const Settings settings = read_settings(entries);
    const std::shared_ptr<Device> device = open_device(settings.options.target, settings.options.device);
    ranges_for(settings);
    answer = device ? fmt::format("{}:{}", id_of(*device).target, id_of(*device).ordinal) : "";
    *gpu = answer.c_str();
    *device_io = settings.device_io && device != nullptr;
    return nullptr;
  } catch (const std::exception& error) {
    return (answer = error.what()).c_str();
  }
}
}
#pragma GCC visibility pop

}  // namespace ingot::ort
