#include "targets/gpu/weights.h"

#include "base/check.h"
#include "base/hash.h"
#include "base/parallel.h"
#include "tensor/strided_copy.h"

namespace ingot::gpu {
namespace {

constexpr std::int64_t weight_alignment = 256;
/// What one thread hashes or densifies at a time.
constexpr std::int64_t piece_bytes = 512 << 10;
/// Pinning memory is slow, so there are only two windows of this size: one fills while the other is sent.
constexpr std::int64_t window_bytes = 8 << 20;

/// Part of a tensor, and where its elements go.
struct Piece {
  Tensor source;
  char* destination;
};

/// Cuts a tensor along its leading axes, so that each piece is adjacent in the dense copy.
void add_pieces(const Tensor& tensor, char* destination, std::vector<Piece>& pieces) {
  if (tensor.bytes() <= piece_bytes) return pieces.push_back({tensor, destination});
  int axis = 0;
  while (tensor.shape()[axis] == 1) ++axis;
  const std::int64_t rows = tensor.shape()[axis];
  const std::int64_t row_bytes = tensor.bytes() / rows;
  const std::int64_t step = std::max<std::int64_t>(piece_bytes / row_bytes, 1);
  Extents shape = tensor.shape();
  for (std::int64_t row = 0; row < rows; row += step) {
    shape[axis] = std::min(step, rows - row);
    add_pieces(tensor.strided(shape, tensor.strides(), row * tensor.strides()[axis]),
               destination + row * row_bytes, pieces);
  }
}

void send(GpuDevice& device, std::span<const Piece> pieces, std::int64_t total_bytes) {
  Driver& driver = device.driver();
  const std::int64_t capacity = std::min(window_bytes, total_bytes);
  const Tensor staging =
      device.allocate(DType::u8, {total_bytes > capacity ? 2 : 1, capacity}, Memory::pinned, 0);
  const OwnedStream stream(driver);
  for (int turn = 0; !pieces.empty(); ++turn) {
    char* window = staging.data_as<char>() + turn % 2 * capacity;
    std::vector<char*> places;
    for (std::int64_t used = 0; places.size() < pieces.size();) {
      const std::int64_t bytes = round_up(pieces[places.size()].source.bytes(), weight_alignment);
      if (used + bytes > capacity) break;
      places.push_back(window + used);
      used += bytes;
    }
    parallel_for(std::ssize(places), 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const Tensor& source = pieces[i].source;
        copy_on_host(source, Tensor(source.dtype(), source.shape(), {}, places[i], staging.owner()));
      }
    });
    // Frees the other window for the next turn.
    driver.synchronize(stream);
    for (std::size_t i = 0; i < places.size(); ++i) {
      driver.copy(places[i], pieces[i].destination, pieces[i].source.bytes(), CopyDirection::to_device,
                  stream);
    }
    pieces = pieces.subspan(places.size());
  }
  driver.synchronize(stream);
}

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
  std::vector<Piece> pieces;
  std::int64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    copies.push_back(isolate ? device.reserve(tensor.bytes())
                             : Allocation(slab, static_cast<char*>(slab.get()) + offset));
    offset += round_up(tensor.bytes(), weight_alignment);
    if (tensor.elements() > 0) add_pieces(tensor, static_cast<char*>(copies.back().get()), pieces);
  }
  send(device, pieces, total_bytes);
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
