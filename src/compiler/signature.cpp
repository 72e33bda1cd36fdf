#include "compiler/signature.h"

#include <map>

#include "base/format.h"

namespace ingot {

void Signature::add_port(const Port& port) {
  form.push_back(static_cast<std::int64_t>(port.kind));
  form.push_back(port.count);
}

void Signature::add_tensor(const ValueInfo& declared, DType dtype, const Extents& shape) {
  form.push_back(static_cast<std::int64_t>(dtype));
  form.push_back(std::ssize(shape));
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const DeclaredDim* dim = declared_axis(declared, axis);
    if (dim == nullptr || !dim->size) sizes.push_back(shape[axis]);
  }
}

const DeclaredDim* declared_axis(const ValueInfo& declared, std::size_t axis) {
  return declared.shape && !declared.is_sequence ? &declared.shape->at(axis) : nullptr;
}

LoweringRequest lowering_request(const std::vector<ValueInfo>& inputs, const Signature& signature,
                                 std::span<const std::int64_t> observed) {
  LoweringRequest request{.symbols = std::make_shared<Symbols>(),
                          .observed = {observed.begin(), observed.end()}};
  std::size_t next = 0;
  const auto next_field = [&] { return signature.form.at(next++); };
  std::map<std::pair<std::string, std::int64_t>, Dim> named;
  const auto size_of_axis = [&](const ValueInfo& input, int axis) -> Dim {
    const DeclaredDim* declared = declared_axis(input, axis);
    if (declared != nullptr && declared->size) return *declared->size;
    const std::int64_t sample = signature.sizes.at(request.symbols->count());
    if (declared == nullptr || declared->name.empty()) {
      return request.symbols->add_size(text("{}.{}", input.name, axis), sample);
    }
    const Dim size = request.symbols->add_size(declared->name, sample);
    const Dim& first = named.emplace(std::pair(declared->name, sample), size).first->second;
    decide_equal(first, size);
    return first;
  };
  for (const ValueInfo& input : inputs) {
    const Port port = {static_cast<Port::Kind>(next_field()), static_cast<int>(next_field())};
    request.ports.push_back(port);
    for (int item = 0; item < port.count; ++item) {
      TensorType& type = request.types.emplace_back(TensorType{static_cast<DType>(next_field()), {}});
      for (const std::int64_t rank = next_field(); type.rank() < rank;) {
        type.shape.push_back(size_of_axis(input, type.rank()));
      }
    }
  }
  while (next < signature.form.size())
    request.ties.push_back({static_cast<int>(next_field()), static_cast<int>(next_field())});
  return request;
}

}  // namespace ingot
