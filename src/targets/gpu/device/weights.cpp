#include "targets/gpu/device/weights.h"

#include "base/check.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "targets/gpu/device/staged_transfer.h"

namespace ingot::gpu {
namespace {

constexpr std::int64_t weight_alignment = 256;
/// What one thread hashes at a time.
constexpr std::size_t piece_bytes = 512 << 10;

/// The bytes from a tensor's lowest element to its highest.
std::string_view memory_of(const Tensor& tensor) {
  const auto element = static_cast<std::int64_t>(size_of(tensor.dtype()));
  std::int64_t low = 0;
  std::int64_t high = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis];
    (reach < 0 ? low : high) += reach;
  }
  return {tensor.data_as<char>() + low * element, static_cast<std::size_t>((high - low) * element)};
}

/// For each tensor, a key that covers its memory and the way that it is laid over that memory.
std::vector<std::string> content_keys(const std::vector<Tensor>& tensors) {
  std::vector<std::pair<std::size_t, std::string_view>> parts;
  std::vector<std::string> keys;
  for (const Tensor& tensor : tensors) {
    const std::string_view memory = tensor.elements() > 0 ? memory_of(tensor) : std::string_view();
    for (std::size_t at = 0; at < memory.size(); at += piece_bytes) {
      parts.emplace_back(keys.size(), memory.substr(at, piece_bytes));
    }
    keys.push_back(text("{}{}", tensor, tensor.strides()));
  }
  std::vector<std::string> digests(parts.size());
  parallel_for(std::ssize(parts), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) digests[i] = digest(parts[i].second);
  });
  for (std::size_t i = 0; i < parts.size(); ++i) keys[parts[i].first] += digests[i];
  for (std::string& key : keys) key = digest(key);
  return keys;
}

}  // namespace

std::vector<Allocation> upload(GpuDevice& device, const std::vector<Tensor>& tensors, bool isolate) {
  if (tensors.empty()) return {};
  std::int64_t total_bytes = 0;
  for (const Tensor& tensor : tensors) total_bytes += round_up(tensor.bytes(), weight_alignment);
  const Allocation slab = isolate ? nullptr : device.reserve(total_bytes);
  std::vector<Allocation> copies;
  std::vector<Upload> uploads;
  std::int64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    copies.push_back(isolate ? device.reserve(tensor.bytes())
                             : Allocation(slab, static_cast<char*>(slab.get()) + offset));
    offset += round_up(tensor.bytes(), weight_alignment);
    uploads.push_back({tensor, static_cast<char*>(copies.back().get())});
  }
  const OwnedStream stream(device.driver());
  if (isolate) {
    for (const Upload& one : uploads) send_staged(device, {one}, stream);
  } else {
    send_staged(device, uploads, stream);
  }
  return copies;
}

std::vector<Allocation> WeightStore::get(GpuDevice& device, const std::vector<Tensor>& tensors,
                                         bool isolate) {
  const std::vector<std::string> keys = content_keys(tensors);
  const std::lock_guard lock(mutex_);
  std::erase_if(by_content_, [](const auto& entry) { return entry.second.expired(); });
  std::map<std::string, Allocation> held;
  std::vector<Tensor> missing;
  std::vector<std::string> missing_keys;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto [entry, is_first] = held.emplace(keys[i], by_content_[keys[i]].lock());
    if (!is_first || entry->second) continue;
    missing.push_back(tensors[i]);
    missing_keys.push_back(keys[i]);
  }
  const std::vector<Allocation> uploaded = upload(device, missing, isolate);
  for (std::size_t i = 0; i < uploaded.size(); ++i)
    by_content_[missing_keys[i]] = held[missing_keys[i]] = uploaded[i];
  std::vector<Allocation> copies;
  for (const std::string& key : keys) copies.push_back(held[key]);
  return copies;
}

}  // namespace ingot::gpu
