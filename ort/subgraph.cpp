#include "subgraph.h"

#include <fmt/core.h>

#include <algorithm>

#include "fingerprint.h"
#include "graph.h"

namespace ingot::ort {
namespace {

/// Up to here, outputs are better brought back from a GPU together and then copied on the host.
constexpr std::int64_t most_coalesced_bytes = 256 << 10;

std::optional<Extents> fixed_shape(const ValueInfo& info) {
  if (!info.shape || !info.dtype) return std::nullopt;
  Extents shape;
  for (const DeclaredDim& dim : *info.shape) {
    if (!dim.size) return std::nullopt;
    shape.push_back(*dim.size);
  }
  return shape;
}

}  // namespace

std::string digest_of(const Tensor& bytes) {
  const Tensor host = bytes.to_host();
  return fingerprint({host.data_as<const char>(), static_cast<std::size_t>(host.bytes())});
}

Subgraph::Subgraph(std::unique_ptr<HintedProgram> compiled, std::vector<Override> overrides,
                   std::vector<std::size_t> input_places, const std::vector<std::string>& output_names,
                   Gpus& gpus, Placement placement)
    : OrtNodeComputeInfo{.ort_version_supported = api_version},
      program_(std::move(compiled)),
      overrides_(std::move(overrides)),
      input_places_(std::move(input_places)),
      gpus_(gpus),
      placement_(placement) {
  const std::vector<ValueInfo>& infos = program().outputs();
  for (const std::string& name : output_names) {
    const auto info = std::ranges::find(infos, name, &ValueInfo::name);
    if (info == infos.end())
      throw InternalError(fmt::format("a bug in Ingot: a subgraph lacks the output '{}'", name));
    outputs_.push_back({static_cast<std::size_t>(info - infos.begin())});
  }
  choose_direct_outputs();

  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return guarded([&] {
      auto& subgraph = *static_cast<Subgraph*>(self);
      subgraph.require_overrides(context);
      subgraph.run(context);
    });
  };
}

void Subgraph::choose_direct_outputs() {
  const bool is_where_computed =
      placement_ == Placement::device || program().target() == "cpu" || program().target() == "ref";
  for (Output& output : outputs_) {
    const ValueInfo& info = program().outputs()[output.number];
    output.direct_shape = fixed_shape(info);
    if (!output.direct_shape || is_where_computed) continue;
    auto bytes = static_cast<double>(size_of(*info.dtype));
    for (const std::int64_t size : *output.direct_shape) bytes *= static_cast<double>(size);
    if (bytes <= most_coalesced_bytes) output.direct_shape.reset();
  }
}

void Subgraph::require_overrides(const OrtKernelContext* context) {
  if (has_seen_overrides_) return;
  for (const Override& weight : overrides_) {
    const auto* value = get<const OrtValue*>(api->KernelContext_GetInput, context, weight.place);
    if (digest_of(gpus_.bytes_of(value)) != weight.models_digest) continue;
    throw InputError(fmt::format(
        "the session replaces '{}', but ONNX Runtime passes the model's value: with device_io, give "
        "add_initializer a value that is on the GPU and differs from the model's",
        weight.name));
  }
  has_seen_overrides_ = true;
}

Tensor Subgraph::wherever_it_lies(const OrtValue* value) const {
  const std::shared_ptr<Device> device = gpus_.holder_of(value);
  if (device && placement_ == Placement::shared_host) {
    throw InputError(
        fmt::format("a tensor is bound on a GPU, where the nodes that Ingot left to the CPU cannot reach it: "
                    "set the option device_io, add {} to the session, or bind it on the host",
                    transfer_provider_name));
  }
  return view_of(value, device);
}

Tensor Subgraph::buffer_for(OrtKernelContext* context, std::size_t output, const Extents& shape) const {
  return wherever_it_lies(
      get<OrtValue*>(api->KernelContext_GetOutput, context, output, shape.data(), shape.size()));
}

void Subgraph::run(OrtKernelContext* context) const {
  Inputs inputs;
  for (std::size_t i = 0; i < input_places_.size(); ++i) {
    inputs.emplace(program().inputs()[i].name, wherever_it_lies(get<const OrtValue*>(
                                                   api->KernelContext_GetInput, context, input_places_[i])));
  }
  const Program& chosen = program_->for_inputs(inputs);
  const auto is_direct = [&](const Output& output) { return output.direct_shape && &chosen == &program(); };
  RunOptions options;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Output& output = outputs_[i];
    if (is_direct(output))
      options.out.emplace(chosen.outputs()[output.number].name, buffer_for(context, i, *output.direct_shape));
  }
  const Outputs results = chosen.run(inputs, options);
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (is_direct(outputs_[i])) continue;
    const auto& result = std::get<Tensor>(results[outputs_[i].number].second);
    copy(result, buffer_for(context, i, result.shape()));
  }
}

}  // namespace ingot::ort
