#pragma once

#include <cstdint>

#include "ingot/tensor.h"

namespace ingot {

/// A nameless file in the cache folder, from which tensors are mapped read-only. Then they take memory only
/// while they are read, and the system can take that back. They outlive this object.
class Spool {
 public:
  Spool() = default;
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  /// Moves a large, dense host tensor to the file, unless it shares its memory or the folder has no room.
  void take(Tensor& tensor);

 private:
  int file_ = -1;
  std::int64_t size_ = 0;
};

/// The same elements. If they are spooled, their pages leave the process once the result is dropped.
Tensor leased(const Tensor& tensor);
bool is_leased(const Tensor& tensor);

}  // namespace ingot
