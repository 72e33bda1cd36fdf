// A record is converted, hashed and moved in blocks, many at once. So writing takes a few blocks of memory
// and needs no seeking, and a checksum is of its blocks' digests.
#include "runtime/saved_weights.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "base/bit_packing.h"
#include "base/check.h"
#include "base/elements.h"
#include "base/hash.h"
#include "base/interrupt.h"
#include "base/parallel.h"

namespace ingot::runtime {
namespace {

constexpr std::int64_t block_elements = 1 << 20;
constexpr std::int64_t blocks_at_once = 16;
constexpr std::size_t digest_size = 32;

/// A type, and a narrower one that its values often come from.
constexpr std::pair<DType, DType> narrowings[] = {
    {DType::f32, DType::f16}, {DType::f32, DType::bf16}, {DType::i8, DType::i4}, {DType::u8, DType::u4}};

std::int64_t stored_bytes(DType type, std::int64_t count) {
  return divide_up(checked_mul(count, bits_of(type)), 8);
}

/// Some of a dense tensor's elements.
struct Block {
  Block(const Tensor& tensor, std::int64_t number, std::int64_t size = block_elements)
      : first(number * size),
        count(std::min(size, tensor.elements() - first)),
        data(tensor.data_as<char>() + first * size_of(tensor.dtype())),
        bytes(count * size_of(tensor.dtype())) {}

  std::int64_t first;
  std::int64_t count;
  char* data;
  std::size_t bytes;
};

/// Whether every element comes back from `narrow` with the same bits.
bool survives(const Tensor& tensor, DType narrow) {
  constexpr std::int64_t size = 4096;  // Small, as the first block nearly always fails.
  const auto block_survives = [&](std::int64_t number) {
    const Block block(tensor, number, size);
    std::string there(block.count * size_of(narrow), '\0');
    std::string back(block.bytes, '\0');
    convert_elements(tensor.dtype(), block.data, narrow, there.data(), block.count);
    convert_elements(narrow, there.data(), tensor.dtype(), back.data(), block.count);
    return back == std::string_view(block.data, block.bytes);
  };
  if (!block_survives(0)) return false;
  std::atomic<bool> all = true;
  parallel_for(divide_up(tensor.elements(), size), 64, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t number = begin; number < end && all; ++number) {
      if (!block_survives(number)) all = false;
    }
  });
  return all;
}

DType narrowest_type(const Tensor& tensor) {
  for (const auto& [wide, narrow] : narrowings) {
    if (wide == tensor.dtype() && survives(tensor, narrow)) return narrow;
  }
  return tensor.dtype();
}

/// The block as it is stored, in `room` unless that is as it lies.
std::string_view encoded(const Block& block, DType dtype, DType stored, std::string& room) {
  const int bits = bits_of(stored);
  if (stored == dtype && bits >= 8) return {block.data, block.bytes};
  room.resize(stored_bytes(stored, block.count));
  if (bits < 8) {
    pack_bits(block.data, block.count, bits, room.data());
  } else {
    convert_elements(dtype, block.data, stored, room.data(), block.count);
  }
  return room;
}

/// Fills the block from its stored bytes, which this may change.
void decode(std::string& bytes, DType stored, DType dtype, const Block& block) {
  if (const int bits = bits_of(stored); bits < 8) {
    bytes.resize(block.count);
    unpack_bits(bytes.data(), block.count, bits, bytes.data());
  }
  convert_elements(stored, bytes.data(), dtype, block.data, block.count);
}

std::string checksum(std::size_t number, std::int64_t form, const std::vector<std::string>& block_digests) {
  return digest(text("{} {} {}", number, form, join(block_digests, "")));
}

/// Returns the blocks' digests.
std::vector<std::string> write_elements(const Tensor& tensor, DType stored, const ByteSink& write) {
  std::vector<std::string> digests(divide_up(tensor.elements(), block_elements));
  std::vector<std::string> rooms(blocks_at_once);
  for (std::int64_t first = 0; first < std::ssize(digests); first += blocks_at_once) {
    poll_interrupt();
    std::vector<std::string_view> pieces(std::min(blocks_at_once, std::ssize(digests) - first));
    parallel_for(std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        pieces[i] = encoded(Block(tensor, first + i), tensor.dtype(), stored, rooms[i]);
        digests[first + i] = digest(pieces[i]);
      }
    });
    for (const std::string_view piece : pieces) write(piece);
  }
  return digests;
}

}  // namespace

void write_weights(std::span<const Tensor> tensors, const ByteSink& write) {
  std::map<std::tuple<DType, Extents, std::string>, std::int64_t> numbers;
  for (std::int64_t number = 0; number < std::ssize(tensors); ++number) {
    const Tensor tensor = leased(tensors[number]).to_host().dense();
    const auto [first, is_new] =
        numbers.try_emplace({tensor.dtype(), tensor.shape(), content_key(tensor)}, number);
    const DType stored = is_new ? narrowest_type(tensor) : tensor.dtype();
    const std::int64_t form = is_new ? static_cast<std::int64_t>(stored) : -1 - first->second;
    write({reinterpret_cast<const char*>(&form), sizeof form});
    write(
        checksum(number, form, is_new ? write_elements(tensor, stored, write) : std::vector<std::string>()));
  }
}

std::string_view WeightReader::take(std::int64_t size) {
  if (size > std::ssize(rest_)) fail<ModelError>("it ends within weight {}", earlier_.size());
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

std::int64_t WeightReader::offset_of(std::string_view part) const {
  return file_->size() - (rest_.data() + rest_.size() - part.data());
}

std::string WeightReader::fetch(std::string_view part) const {
  if (file_ == nullptr) return std::string(part);
  // Reading through the mapping would leave its pages resident beside the copy.
  std::string bytes(part.size(), '\0');
  file_->read(offset_of(part), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Tensor WeightReader::read_elements(DType stored, DType dtype, const Extents& shape,
                                   std::vector<std::string>& digests) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count = checked_mul(count, std::max<std::int64_t>(size, 0));
  const std::string_view elements = take(stored_bytes(stored, count));
  const bool is_direct = file_ != nullptr && spool_ != nullptr && stored == dtype && bits_of(dtype) >= 8;
  const Tensor tensor =
      is_direct ? spool_->read(dtype, shape, *file_, offset_of(elements)) : Tensor::empty(dtype, shape);
  const Tensor lease = leased(tensor);
  digests.resize(divide_up(count, block_elements));
  parallel_for(std::ssize(digests), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t number = begin; number < end; ++number) {
      const Block block(lease, number);
      if (is_direct) {
        digests[number] = digest({block.data, block.bytes});
        continue;
      }
      std::string bytes =
          fetch(elements.substr(stored_bytes(stored, block.first), stored_bytes(stored, block.count)));
      digests[number] = digest(bytes);
      decode(bytes, stored, dtype, block);
    }
  });
  return tensor;
}

Tensor WeightReader::read(DType dtype, const Extents& shape) {
  poll_interrupt();
  const std::size_t number = earlier_.size();
  std::int64_t form = 0;
  std::memcpy(&form, fetch(take(sizeof form)).data(), sizeof form);
  Tensor tensor;
  std::vector<std::string> digests;
  if (form < 0) {
    const Tensor* first = -1 - form < std::ssize(earlier_) ? &earlier_[-1 - form] : nullptr;
    if (first == nullptr || first->dtype() != dtype || first->shape() != shape)
      fail<ModelError>("weight {} repeats none of its type and shape", number);
    // It is a weight of its own, which can be updated alone. The spool lets the two share memory.
    tensor = Tensor::empty(dtype, shape);
    copy(leased(*first), tensor);
  } else {
    const std::optional<DType> stored = dtype_from_onnx(form);
    if (!stored || (*stored != dtype && std::ranges::count(narrowings, std::pair(dtype, *stored)) == 0))
      fail<ModelError>("weight {}, of {}, cannot be stored as type {}", number, dtype, form);
    tensor = read_elements(*stored, dtype, shape, digests);
  }
  if (fetch(take(digest_size)) != checksum(number, form, digests))
    fail<ModelError>("the checksum of weight {} does not match", number);
  if (spool_ != nullptr) spool_->take(tensor);
  return earlier_.emplace_back(std::move(tensor));
}

}  // namespace ingot::runtime
