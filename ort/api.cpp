#include <fmt/core.h>

#include "api.h"

namespace ingot::ort {

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api->ReleaseStatus);
  throw HostError(api->GetErrorCode(status), api->GetErrorMessage(status));
}

OrtStatus* current_failure() noexcept {
  const auto status = [](OrtErrorCode code, const std::exception& error) {
    return api->CreateStatus(code, fmt::format("Ingot: {}", error.what()).c_str());
  };
  try {
    throw;
  } catch (const HostError& error) {
    return api->CreateStatus(error.code, error.what());
  } catch (const InputError& error) {
    return status(ORT_INVALID_ARGUMENT, error);
  } catch (const OptionError& error) {
    return status(ORT_INVALID_ARGUMENT, error);
  } catch (const UnsupportedError& error) {
    return status(ORT_NOT_IMPLEMENTED, error);
  } catch (const ModelError& error) {
    return status(ORT_INVALID_GRAPH, error);
  } catch (const FileError& error) {
    return status(ORT_NO_SUCHFILE, error);
  } catch (const DeviceError& error) {
    return status(ORT_EP_FAIL, error);
  } catch (const std::exception& error) {
    return status(ORT_FAIL, error);
  }
}

}  // namespace ingot::ort
