#include "targets/gpu/device/staged_transfer.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"
#include "tensor/strided_copy.h"

namespace ingot::gpu {
namespace {

/// What one thread copies at a time.
constexpr std::int64_t piece_bytes = 256 << 10;
/// Pinning memory is slow, so the windows are small, and the device's cache of blocks keeps them.
constexpr std::int64_t window_bytes = 4 << 20;

class Windows {
 public:
  explicit Windows(GpuDevice& device)
      : memory_(device.allocate(DType::u8, {2, window_bytes}, Memory::pinned, 0)) {}

  char* operator[](std::int64_t iteration) const {
    return memory_.data_as<char>() + iteration % 2 * window_bytes;
  }
  const std::shared_ptr<void>& owner() const { return memory_.owner(); }

 private:
  Tensor memory_;
};

/// Cuts a tensor along its leading axes, so that each piece is adjacent in the dense copy.
void add_pieces(const Tensor& tensor, char* destination, std::vector<Upload>& pieces) {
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

/// Where in a window each of the first pieces goes, for as many as fit.
std::vector<std::int64_t> fill_window(std::span<const Upload> pieces) {
  std::vector<std::int64_t> offsets;
  std::int64_t used = 0;
  for (const Upload& piece : pieces) {
    used = round_up(used, static_cast<std::int64_t>(size_of(piece.source.dtype())));
    if (used + piece.source.bytes() > window_bytes) break;
    offsets.push_back(used);
    used += piece.source.bytes();
  }
  return offsets;
}

}  // namespace

void send_staged(GpuDevice& device, const std::vector<Upload>& uploads, Stream stream) {
  std::vector<Upload> all_pieces;
  for (const auto& [source, destination] : uploads) {
    if (source.elements() > 0) add_pieces(source, destination, all_pieces);
  }
  Driver& driver = device.driver();
  const Windows windows(device);
  std::span<const Upload> pieces = all_pieces;
  for (int iteration = 0; !pieces.empty(); ++iteration) {
    const std::vector<std::int64_t> offsets = fill_window(pieces);
    parallel_for(std::ssize(offsets), 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const Tensor& source = pieces[i].source;
        copy_on_host(source, Tensor(source.dtype(), source.shape(), {}, windows[iteration] + offsets[i],
                                    windows.owner()));
      }
    });
    // Frees the other window for the next iteration.
    driver.synchronize(stream);
    // Pieces that are neighbours on both sides go as one.
    for (std::size_t first = 0, last = 0; first < offsets.size(); first = last) {
      std::int64_t bytes = 0;
      while (last < offsets.size() && offsets[last] == offsets[first] + bytes &&
             pieces[last].destination == pieces[first].destination + bytes) {
        bytes += pieces[last++].source.bytes();
      }
      driver.copy(windows[iteration] + offsets[first], pieces[first].destination, bytes,
                  CopyDirection::to_device, stream);
    }
    pieces = pieces.subspan(offsets.size());
  }
  driver.synchronize(stream);
}

void fetch_staged(GpuDevice& device, const char* from, char* to, std::int64_t bytes, Stream stream) {
  Driver& driver = device.driver();
  const Windows windows(device);
  const auto length = [&](std::int64_t iteration) {
    return std::min(window_bytes, bytes - iteration * window_bytes);
  };
  const auto request = [&](std::int64_t iteration) {
    if (length(iteration) > 0)
      driver.copy(from + iteration * window_bytes, windows[iteration], length(iteration),
                  CopyDirection::to_host, stream);
  };
  request(0);
  for (std::int64_t iteration = 0; length(iteration) > 0; ++iteration) {
    driver.synchronize(stream);
    request(iteration + 1);
    parallel_for(length(iteration), piece_bytes, [&](std::int64_t begin, std::int64_t end) {
      std::memcpy(to + iteration * window_bytes + begin, windows[iteration] + begin, end - begin);
    });
  }
}

}  // namespace ingot::gpu
