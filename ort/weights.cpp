#include "weights.h"

#include "base/hash.h"
#include "graph.h"

namespace ingot::ort {
namespace {

const OrtValue* input_of(const OrtKernelContext* request, std::size_t place) {
  return get<const OrtValue*>(api->KernelContext_GetInput, request, place);
}

}  // namespace

void Weights::add(const OrtValueInfo* constant, std::size_t place) {
  const auto* value = get<const OrtValue*>(api->ValueInfo_GetInitializerValue, constant);
  entries_.push_back({name_of(constant), place, fingerprint_of(value)});
}

std::vector<std::string> Weights::replaced_in(const OrtKernelContext* request) const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (fingerprint_of(input_of(request, entry.place)) != entry.fingerprint) names.push_back(entry.name);
  }
  return names;
}

std::map<std::string, Tensor> Weights::read(const OrtKernelContext* request) const {
  std::map<std::string, Tensor> tensors;
  for (const Entry& entry : entries_) {
    const OrtValue* value = input_of(request, entry.place);
    tensors[entry.name] = copy_of(value, gpus_->bytes_of(value).to_host().data());
  }
  return tensors;
}

std::string Weights::fingerprint_of(const OrtValue* value) const {
  const Tensor form = view_of(value, nullptr);
  const Tensor bytes = gpus_->bytes_of(value).to_host();
  return text("{}[{}] {}", form.dtype(), join(form.shape()),
              digest({bytes.data_as<const char>(), static_cast<std::size_t>(bytes.bytes())}));
}

}  // namespace ingot::ort
