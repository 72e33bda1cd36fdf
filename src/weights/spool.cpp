#include "weights/spool.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <malloc.h>
#include <omp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <span>
#include <string_view>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/parallel.h"
#include "weights/weight_store.h"

namespace ingot {
namespace {

constexpr std::int64_t least_shared_bytes = 4 << 10;
constexpr std::int64_t least_spooled_bytes = 256 << 10;
/// A multiple of every page size.
constexpr std::int64_t alignment = 64 << 10;
/// What one thread reads and hashes at a time.
constexpr std::int64_t piece_bytes = 256 << 10;
/// A tensor takes a mapping for each lane that it is striped over, and a process has only 65,000 of those.
constexpr std::int64_t least_stripe_bytes = 2 << 20;
constexpr int most_lanes = 16;
/// Once a model has a file, smaller tensors such as its scales go there too, while mappings are plentiful.
constexpr std::int64_t least_following_bytes = 16 << 10;
constexpr int few_mappings = 8192;

/// The tensors that the process has mapped.
std::atomic<int> mappings = 0;

/// The host's one copy of some bytes.
struct Block {
  std::shared_ptr<void> memory;
  char* data;
  std::int64_t bytes;
  std::string key;
  bool is_mapped;
};

/// The deleter of every tensor over a Block.
struct Claim {
  std::shared_ptr<const Block> block;
  std::uint64_t ticket;
  bool is_lease = false;

  void operator()(void* /*data*/) {
    if (is_lease) madvise(block->data, block->bytes, MADV_DONTNEED);
    block.reset();  // A weak pointer would keep this object.
  }
};

const Claim* claim_of(const Tensor& tensor) { return std::get_deleter<Claim>(tensor.owner()); }

Tensor claimed(DType dtype, const Extents& shape, const std::shared_ptr<void>& stored) {
  static std::atomic<std::uint64_t> tickets = 0;
  const auto block = std::static_pointer_cast<const Block>(stored);
  return {dtype, shape, {}, block->data, std::shared_ptr<void>(block->data, Claim{block, ++tickets})};
}

std::shared_ptr<void> published(Block block) {
  const auto shared = std::make_shared<Block>(std::move(block));
  return WeightStore::of_host().add(shared->key, shared);
}

std::string key_of_pieces(const std::vector<std::string>& digests) {
  return "bytes " + digest(join(digests));
}

std::string key_of_bytes(const char* data, std::int64_t bytes) {
  const std::string_view all(data, bytes);
  std::vector<std::string> digests(divide_up(bytes, piece_bytes));
  parallel_for(std::ssize(digests), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) digests[i] = digest(all.substr(i * piece_bytes, piece_bytes));
  });
  return key_of_pieces(digests);
}

/// Whether files of `used` bytes there may grow by `more`, and still leave as much free as they take. A file
/// on tmpfs would take as much memory as the heap.
bool has_room(const std::filesystem::path& folder, std::uintmax_t used, std::uintmax_t more) {
  struct statfs disk = {};
  if (statfs(folder.c_str(), &disk) != 0 || disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC)
    return false;
  rlimit file_size = {};
  getrlimit(RLIMIT_FSIZE, &file_size);  // Passing that limit would kill the process.
  return used + more <= file_size.rlim_cur && used + 2 * more <= disk.f_bavail * disk.f_bsize;
}

int open_nameless(const std::filesystem::path& folder) {
  std::string name = folder / "weights-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

/// The system caches a file in pieces as large as its writes, and maps a whole piece to read any of it.
bool write_in_small_pieces(int file, const char* data, std::int64_t bytes, std::int64_t offset) {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(file, data + done, std::min(alignment, bytes - done), offset + done);
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

Spool::~Spool() {
  for (const Lane& lane : lanes_) close(lane.file);
  if (!lanes_.empty()) malloc_trim(0);  // The heap would keep what the smaller tensors took.
}

bool Spool::suits_heap(std::int64_t bytes) const {
  const bool follows = !lanes_.empty() && mappings < few_mappings;
  return bytes < (follows ? least_following_bytes : least_spooled_bytes) || bytes <= heap_bytes_;
}

bool Spool::open_lanes(std::size_t count, std::int64_t bytes) {
  if (lanes_.empty()) {
    std::error_code ignored;
    std::filesystem::create_directories(cache_folder(), ignored);
    for (const std::filesystem::path& folder : {cache_folder(), std::filesystem::path("/var/tmp")}) {
      const int file = has_room(folder, 0, bytes) ? open_nameless(folder) : -1;
      if (file < 0) continue;
      folder_ = folder;
      lanes_.push_back({file});
      break;
    }
  }
  std::int64_t used = 0;
  for (const Lane& lane : lanes_) used += lane.size;
  if (lanes_.empty() || !has_room(folder_, used, bytes)) return false;
  while (lanes_.size() < count) {
    const int file = open_nameless(folder_);
    if (file < 0) return false;
    lanes_.push_back({file});
  }
  return true;
}

std::shared_ptr<void> Spool::write(std::int64_t bytes, const Source& source) {
  const std::int64_t threads = std::min(omp_get_max_threads(), most_lanes);
  const std::int64_t stripe = round_up(std::max(divide_up(bytes, threads), least_stripe_bytes), piece_bytes);
  const std::int64_t stripes = divide_up(bytes, stripe);
  const std::int64_t mapped = round_up(bytes, alignment);
  if (!open_lanes(stripes, mapped)) {
    log_at(LogLevel::info, "{} bytes of weights stay in memory: neither '{}' nor /var/tmp has room on a disk",
           bytes, cache_folder());
    return nullptr;
  }
  std::atomic<bool> has_failed = false;
  parallel_for(stripes, 1, [&](std::int64_t begin, std::int64_t end) {
    std::string room;
    for (std::int64_t at = begin * stripe; at < std::min(end * stripe, bytes); at += piece_bytes) {
      const Lane& lane = lanes_[at / stripe];
      const std::int64_t count = std::min(piece_bytes, bytes - at);
      if (has_failed) return;
      if (!write_in_small_pieces(lane.file, source(at, count, room), count, lane.size + at % stripe))
        has_failed = true;
    }
  });
  if (has_failed) return nullptr;

  void* range = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  ++mappings;
  std::shared_ptr<void> memory(range, [mapped](void* mapping) {
    munmap(mapping, mapped);
    --mappings;
  });
  for (std::int64_t i = 0; i < stripes; ++i) {
    const std::int64_t length = std::min(stripe, mapped - i * stripe);
    if (mmap(static_cast<char*>(range) + i * stripe, length, PROT_READ, MAP_SHARED | MAP_FIXED,
             lanes_[i].file, lanes_[i].size) == MAP_FAILED)
      return nullptr;
    lanes_[i].size += length;
  }
  return memory;
}

void Spool::take(Tensor& tensor) {
  const std::int64_t bytes = tensor.bytes();
  if (bytes < least_shared_bytes || !tensor.on_host() || !tensor.is_dense() || claim_of(tensor) != nullptr)
    return;
  const char* data = tensor.data_as<char>();
  const std::string key = key_of_bytes(data, bytes);
  std::shared_ptr<void> block = WeightStore::of_host().find(key);
  if (!block && !suits_heap(bytes)) {
    const auto memory = write(bytes, [&](std::int64_t at, std::int64_t, std::string&) { return data + at; });
    if (memory) block = published({memory, static_cast<char*>(memory.get()), bytes, key, true});
  }
  if (!block) {
    // Only memory that `Tensor::empty` gave, and that nobody else holds, is sure not to be written.
    const bool is_own = tensor.owner().use_count() == 1 && tensor.owner().get() == data;
    if (!is_own && !suits_heap(bytes)) return;
    const Tensor own = is_own ? tensor : Tensor::empty(tensor.dtype(), tensor.shape());
    if (!is_own) copy(tensor, own);
    if (bytes >= least_spooled_bytes) heap_bytes_ -= bytes;
    block = published({own.owner(), own.data_as<char>(), bytes, key, false});
  }
  tensor = claimed(tensor.dtype(), tensor.shape(), block);
}

Tensor Spool::read(DType dtype, const Extents& shape, const InputFile& file, std::int64_t offset) {
  const std::int64_t bytes = Tensor(dtype, shape, {}, nullptr, nullptr).bytes();
  if (!suits_heap(bytes)) {
    const std::vector<Lane> before = lanes_;
    std::vector<std::string> digests(divide_up(bytes, piece_bytes));
    const auto memory = write(bytes, [&](std::int64_t at, std::int64_t count, std::string& room) {
      room.resize(count);
      file.read(offset + at, std::as_writable_bytes(std::span(room)));
      digests[at / piece_bytes] = digest(room);
      return room.data();
    });
    if (memory) {
      auto* data = static_cast<char*>(memory.get());
      const Tensor tensor =
          claimed(dtype, shape, published({memory, data, bytes, key_of_pieces(digests), true}));
      // The next tensor overwrites one that the host had already.
      for (std::size_t i = 0; tensor.data() != data && i < lanes_.size(); ++i)
        lanes_[i].size = i < before.size() ? before[i].size : 0;
      return tensor;
    }
  }
  Tensor tensor = Tensor::empty(dtype, shape);
  file.read_in_parallel(offset, {tensor.data_as<std::byte>(), static_cast<std::size_t>(bytes)});
  take(tensor);
  return tensor;
}

Tensor leased(const Tensor& tensor) {
  const Claim* claim = claim_of(tensor);
  if (claim == nullptr || !claim->block->is_mapped) return tensor;
  return {tensor.dtype(), tensor.shape(), tensor.strides(), tensor.data(),
          std::shared_ptr<void>(tensor.data(), Claim{claim->block, claim->ticket, true})};
}

std::string content_key(const Tensor& tensor) {
  const char* first = tensor.data_as<char>();
  if (const Claim* claim = claim_of(tensor))
    return text("{}+{}", claim->block->key, first - claim->block->data);
  if (tensor.elements() == 0) return "nothing";
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype()));
  std::int64_t low = 0;
  std::int64_t high = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis];
    (reach < 0 ? low : high) += reach;
  }
  return text("{}+{}", key_of_bytes(first + low * size, (high - low) * size), -low * size);
}

std::uint64_t spool_ticket(const Tensor& tensor) {
  const Claim* claim = claim_of(tensor);
  return claim != nullptr ? claim->ticket : 0;
}

}  // namespace ingot
