#include "tensor/spool.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "base/check.h"
#include "base/files.h"
#include "base/log.h"

namespace ingot {
namespace {

constexpr std::int64_t smallest_tensor = 256 << 10;
/// A multiple of every page size.
constexpr std::int64_t alignment = 64 << 10;

struct Unmap {
  std::int64_t bytes;
  void operator()(void* mapping) const { munmap(mapping, bytes); }
};

struct EndLease {
  Tensor spooled;
  void operator()(void* data) const { madvise(data, spooled.bytes(), MADV_DONTNEED); }
};

/// Whether a file may grow to `size`, and still leave as much free as it takes.
bool has_room(const std::filesystem::path& folder, std::uintmax_t size) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  rlimit file_size = {};
  getrlimit(RLIMIT_FSIZE, &file_size);  // Passing that limit would kill the process.
  const std::uintmax_t available = std::filesystem::space(folder, error).available;
  return !error && size <= std::min<std::uintmax_t>(available / 2, file_size.rlim_cur);
}

/// The system caches a file in pieces as large as its writes, and maps a whole piece to read any of it.
bool write_in_small_pieces(int file, const Tensor& tensor, std::int64_t offset) {
  for (std::int64_t done = 0; done < tensor.bytes();) {
    const ssize_t count = pwrite(file, tensor.data_as<char>() + done,
                                 std::min(alignment, tensor.bytes() - done), offset + done);
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

Spool::~Spool() {
  if (file_ < 0) return;
  close(file_);
  malloc_trim(0);  // The heap would keep what the smaller tensors took.
}

void Spool::take(Tensor& tensor) {
  if (tensor.owner().use_count() != 1 || std::get_deleter<Unmap>(tensor.owner()) != nullptr ||
      !tensor.on_host() || !tensor.is_dense() || tensor.bytes() < smallest_tensor)
    return;
  const std::filesystem::path folder = cache_folder();
  const std::int64_t bytes = round_up(tensor.bytes(), alignment);
  if (!has_room(folder, size_ + bytes))
    return log_at(LogLevel::info, "{} stays in memory: '{}' has no room", tensor, folder);
  if (file_ < 0) {
    std::string name = folder / "weights-XXXXXX";
    file_ = mkostemp(name.data(), O_CLOEXEC);
    if (file_ < 0) return;
    unlink(name.c_str());
  }
  if (!write_in_small_pieces(file_, tensor, size_)) return;
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file_, size_);
  if (mapping == MAP_FAILED) return;
  tensor = Tensor(tensor.dtype(), tensor.shape(), {}, mapping, std::shared_ptr<void>(mapping, Unmap{bytes}));
  size_ += bytes;
}

Tensor leased(const Tensor& tensor) {
  if (std::get_deleter<Unmap>(tensor.owner()) == nullptr) return tensor;
  return {tensor.dtype(), tensor.shape(), tensor.strides(), tensor.data(),
          std::shared_ptr<void>(tensor.data(), EndLease{tensor})};
}

bool is_leased(const Tensor& tensor) { return std::get_deleter<EndLease>(tensor.owner()) != nullptr; }

}  // namespace ingot
