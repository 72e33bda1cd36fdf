#include "overrides.h"

#include "graph.h"

namespace ingot::ort {
namespace {

OrtValue* make_scalar() {
  static float number = 0;
  const Owned<OrtMemoryInfo> host(
      get<OrtMemoryInfo*>(api->CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault),
      api->ReleaseMemoryInfo);
  return get<OrtValue*>(api->CreateTensorWithDataAsOrtValue, host.get(), &number, sizeof number, nullptr, 0,
                        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
}

}  // namespace

Overrides::Overrides(const OrtSessionOptions* session)
    : copy_(get<OrtSessionOptions*>(api->CloneSessionOptions, session), api->ReleaseSessionOptions),
      probe_(make_scalar(), api->ReleaseValue) {}

bool Overrides::contains(const std::string& name) const {
  const auto [answer, is_new] = answers_.try_emplace(name);
  if (is_new) {
    // No call lists them, but a copy of the options refuses a second value for a name.
    const Owned<OrtStatus> refusal(api->AddInitializer(copy_.get(), name.c_str(), probe_.get()),
                                   api->ReleaseStatus);
    answer->second = refusal != nullptr;
  }
  return answer->second;
}

bool Overrides::replaces(const OrtValueInfo* value) const {
  return is_constant(value) && contains(name_of(value));
}

bool Overrides::is_fixed(const OrtValueInfo* value) const {
  return is_constant(value) && !contains(name_of(value));
}

}  // namespace ingot::ort
