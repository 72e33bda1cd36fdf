#include "targets/gpu/device/weight_upload.h"

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/parallel.h"
#include "targets/gpu/device/staged_transfer.h"

namespace ingot::gpu {
namespace {

constexpr std::int64_t weight_alignment = 256;
/// Small weights share an allocation, since the driver rounds each up to a page of 2 MiB. But any one of them
/// keeps it alive, and they are all on the host at once.
constexpr std::int64_t most_slab_bytes = 64 << 20;

struct Missing {
  const Weight* weight;
  std::string key;
  std::int64_t bytes;
};

/// Sends the weights into one allocation, and returns their parts of it.
std::vector<Allocation> send_slab(GpuDevice& device, std::span<const Missing> weights, std::int64_t bytes,
                                  Stream stream) {
  const Allocation slab = device.reserve(bytes);
  std::vector<Allocation> copies;
  std::vector<Upload> uploads;
  char* place = static_cast<char*>(slab.get());
  for (const Missing& missing : weights) {
    copies.emplace_back(slab, place);
    uploads.push_back({{}, place});
    place += missing.bytes;
  }
  // Many small weights are made side by side, and a few large ones each by all the threads.
  constexpr std::int64_t most_in_turn = 8;
  const auto count = std::ssize(weights);
  parallel_for(count, count > most_in_turn ? 1 : count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) uploads[i].source = weights[i].weight->make();
  });
  send_staged(device, uploads, stream);
  return copies;
}

}  // namespace

std::vector<Allocation> resident_weights(GpuDevice& device, std::span<const Weight> weights, bool isolate) {
  std::vector<std::string> keys;
  std::unordered_map<std::string, Allocation> held;
  std::vector<Missing> missing;
  for (const Weight& weight : weights) {
    const std::string& key = keys.emplace_back(weight.key() + (isolate ? " alone" : ""));
    const auto [entry, is_first] = held.emplace(key, device.weights().find(key));
    if (is_first && !entry->second)
      missing.push_back({&weight, key, round_up(weight.bytes(), isolate ? 1 : weight_alignment)});
  }

  std::optional<OwnedStream> stream;
  std::int64_t sent_bytes = 0;
  for (std::size_t first = 0, end = 0; first < missing.size(); first = end) {
    poll_interrupt();
    if (!stream) stream.emplace(device.driver());
    std::int64_t bytes = missing[end++].bytes;
    while (!isolate && end < missing.size() && bytes + missing[end].bytes <= most_slab_bytes)
      bytes += missing[end++].bytes;
    const std::span<const Missing> slab = std::span(missing).subspan(first, end - first);
    const std::vector<Allocation> copies = send_slab(device, slab, bytes, *stream);
    for (std::size_t i = 0; i < slab.size(); ++i)
      held[slab[i].key] = device.weights().add(slab[i].key, copies[i]);
    sent_bytes += bytes;
  }
  log_at(LogLevel::info, "{} of {} weights are new to the device, with {} bytes", missing.size(), held.size(),
         sent_bytes);

  std::vector<Allocation> copies;
  for (const std::string& key : keys) copies.push_back(held[key]);
  return copies;
}

}  // namespace ingot::gpu
