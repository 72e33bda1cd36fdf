#include "ir/ops.h"

#include <cstring>

namespace ingot {

bool op::Constant::operator==(const Constant& other) const {
  constexpr std::int64_t most_bytes_compared = 1024;
  if (value.dtype() != other.value.dtype() || value.shape() != other.value.shape()) return false;
  if (value.is_same(other.value)) return true;
  return value.bytes() <= most_bytes_compared &&
         std::memcmp(value.read().dense().data(), other.value.read().dense().data(), value.bytes()) == 0;
}

bool is_view(const Op& op) {
  return std::holds_alternative<op::Reshape>(op) || std::holds_alternative<op::Transpose>(op) ||
         std::holds_alternative<op::Broadcast>(op) || std::holds_alternative<op::Slice>(op);
}

std::vector<Graph*> subgraphs(const Op& op) {
  if (const auto* loop = std::get_if<op::Loop>(&op)) return {loop->body.get()};
  if (const auto* branch = std::get_if<op::Branch>(&op))
    return {branch->if_true.get(), branch->if_false.get()};
  return {};
}

}  // namespace ingot
