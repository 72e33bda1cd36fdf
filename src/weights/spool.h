#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "ingot/tensor.h"

namespace ingot {

/// Makes a Model's own copies of its weights. Each is hashed once, is never written, and is shared with every
/// other model that has the same bytes. Large ones lie in nameless files, mapped read-only: they take memory
/// only while they are read, and the system can take that back. They all outlive this object.
///
/// The files are in the cache folder, or else in /var/tmp. Without room on a disk, weights stay on the heap.
class Spool {
 public:
  /// What a GPU's Program may leave on the heap, so that small models cost no writing.
  static constexpr std::int64_t small_model_bytes = 256 << 20;

  /// The first `heap_bytes` of large tensors stay on the heap.
  explicit Spool(std::int64_t heap_bytes = 0) : heap_bytes_(heap_bytes) {}
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  /// Replaces a dense host tensor by such a copy. It leaves a tiny one, and one whose memory others hold if
  /// the disk has no room for it.
  void take(Tensor& tensor);
  /// Such a copy of the elements that start at `offset`, which never are in memory all at once.
  Tensor read(DType dtype, const Extents& shape, const InputFile& file, std::int64_t offset);

 private:
  /// A file, with the length that is in use. Writes to one file take turns, so each thread has its own.
  struct Lane {
    int file = -1;
    std::int64_t size = 0;
  };
  /// Gives `count` bytes from `offset` on, which it may put in `room`. Called from many threads.
  using Source = std::function<const char*(std::int64_t offset, std::int64_t count, std::string& room)>;

  bool suits_heap(std::int64_t bytes) const;
  bool open_lanes(std::size_t count, std::int64_t bytes);
  /// Writes the bytes to the files, and maps them. Null if that fails.
  std::shared_ptr<void> write(std::int64_t bytes, const Source& source);

  std::int64_t heap_bytes_;
  std::filesystem::path folder_;
  std::vector<Lane> lanes_;
};

/// The same elements. If they lie in a Spool's file, their pages leave the process once the result is
/// dropped.
Tensor leased(const Tensor& tensor);

/// Identifies the memory under a host tensor by its bytes, and says where in it the first element is. For a
/// Spool's copy it reads nothing.
std::string content_key(const Tensor& tensor);

/// Differs for each copy that a Spool has handed out, even where two share memory. 0 for any other tensor.
std::uint64_t spool_ticket(const Tensor& tensor);

}  // namespace ingot
