#include "targets/gpu/execution/replay_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/format.h"

namespace ingot::gpu {
namespace {

std::vector<Tensor> download(GpuDevice& device, std::span<const Tensor> tensors, Stream stream) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) {
    device.copy(tensor, copies.emplace_back(Tensor::empty(tensor.dtype(), tensor.shape())), stream);
  }
  return copies;
}

/// The outputs are filled with `background` first, so that one which is left unwritten shows. Those that are
/// inputs too are left as they were.
std::vector<Tensor> outputs_of(GpuDevice& device, const Call& call, std::uint8_t background,
                               const std::function<void()>& run) {
  std::vector<Tensor> in_place;
  for (const Tensor& output : call.outputs) {
    if (output.bytes() == 0) continue;
    if (std::ranges::count(call.inputs, output.data(), &Tensor::data) > 0) {
      in_place.push_back(output);
    } else {
      device.driver().fill(output.data(), background, output.bytes(), call.stream);
    }
  }
  const std::vector<Tensor> before = download(device, in_place, call.stream);
  run();
  std::vector<Tensor> copies = download(device, call.outputs, call.stream);
  for (std::size_t i = 0; i < in_place.size(); ++i) device.copy(before[i], in_place[i], call.stream);
  return copies;
}

template <class T, class Agree>
std::string first_difference(const std::vector<T>& eager, const std::vector<T>& replayed,
                             const Agree& agree) {
  const auto [wanted, got] = std::mismatch(eager.begin(), eager.end(), replayed.begin(), agree);
  return wanted == eager.end()
             ? ""
             : text("element {} is {} rather than {}", wanted - eager.begin(), *got, *wanted);
}

}  // namespace

std::string compare_replay(GpuDevice& device, const Call& call, double tolerance,
                           const std::function<void()>& run_eagerly, const std::function<void()>& replay) {
  const std::vector<Tensor> eager = outputs_of(device, call, 0, run_eagerly);
  const std::vector<Tensor> replayed = outputs_of(device, call, 0xff, replay);
  const auto is_near = [&](double a, double b) {
    return a == b || std::abs(a - b) <= tolerance || (std::isnan(a) && std::isnan(b));
  };
  for (std::size_t i = 0; i < eager.size(); ++i) {
    if (std::memcmp(eager[i].data(), replayed[i].data(), eager[i].bytes()) == 0) continue;
    const std::string difference =
        is_float(eager[i].dtype())
            ? first_difference(eager[i].to_doubles(), replayed[i].to_doubles(), is_near)
            : first_difference(eager[i].to_integers(), replayed[i].to_integers(), std::equal_to());
    if (!difference.empty()) return text("in output {}, {}, {}", i, eager[i], difference);
  }
  return "";
}

}  // namespace ingot::gpu
