#include "tensor/spool.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>

#include "base/check.h"
#include "base/files.h"
#include "base/log.h"

namespace ingot {
namespace {

constexpr std::int64_t smallest_tensor = 64 << 10;
constexpr std::int64_t smallest_total = 16 << 20;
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

/// A file with room for `bytes`, or -1. It leaves at least as much free as it takes.
int nameless_file(std::int64_t bytes) {
  const std::filesystem::path folder = cache_folder();
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  rlimit file_size = {};
  getrlimit(RLIMIT_FSIZE, &file_size);  // Passing that limit would kill the process.
  const std::uintmax_t room = std::filesystem::space(folder, error).available / 2;
  if (error || std::min<std::uintmax_t>(room, file_size.rlim_cur) < static_cast<std::uintmax_t>(bytes))
    return -1;
  std::string name = folder / "weights-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

bool write_all(int file, const Tensor& tensor, std::int64_t offset) {
  for (std::int64_t done = 0; done < tensor.bytes();) {
    const ssize_t count = pwrite(file, tensor.data_as<char>() + done, tensor.bytes() - done, offset + done);
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

void spool(const std::vector<Tensor*>& tensors) {
  std::vector<Tensor*> chosen;
  std::int64_t total = 0;
  for (Tensor* tensor : tensors) {
    if (tensor->owner().use_count() != 1 || !tensor->on_host() || !tensor->is_dense() ||
        tensor->bytes() < smallest_tensor)
      continue;
    chosen.push_back(tensor);
    total += round_up(tensor->bytes(), alignment);
  }
  if (total < smallest_total) return;
  const int file = nameless_file(total);
  if (file < 0) return log_at(LogLevel::info, "the weights stay in memory: '{}' has no room", cache_folder());
  if (void* mapping = mmap(nullptr, total, PROT_READ, MAP_SHARED, file, 0); mapping != MAP_FAILED) {
    const std::shared_ptr<void> owner(mapping, Unmap{total});
    std::int64_t offset = 0;
    for (Tensor* tensor : chosen) {
      if (!write_all(file, *tensor, offset)) break;
      *tensor = Tensor(tensor->dtype(), tensor->shape(), {}, static_cast<char*>(mapping) + offset, owner);
      offset += round_up(tensor->bytes(), alignment);
    }
  }
  close(file);
  malloc_trim(0);  // The heap would keep what the smaller tensors took.
}

Tensor leased(const Tensor& tensor) {
  if (std::get_deleter<Unmap>(tensor.owner()) == nullptr) return tensor;
  return {tensor.dtype(), tensor.shape(), tensor.strides(), tensor.data(),
          std::shared_ptr<void>(tensor.data(), EndLease{tensor})};
}

bool is_leased(const Tensor& tensor) { return std::get_deleter<EndLease>(tensor.owner()) != nullptr; }

}  // namespace ingot
