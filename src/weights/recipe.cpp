#include "weights/recipe.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "weights/spool.h"

namespace ingot {
namespace {

/// The optimiser asks several things of one weight, and the tuner then uploads it. Keeping results for them
/// spares a small model all repeated work, and the limit spares a large one the memory. They go with their
/// recipes, when a plan has been linked.
constexpr std::int64_t most_kept_bytes = 512 << 20;
std::atomic<std::int64_t> kept_bytes = 0;

int depth_over(const std::vector<Weight>& operands) {
  int deepest = 0;
  for (const Weight& operand : operands) deepest = std::max(deepest, operand.recipe()->depth);
  return deepest + 1;
}

}  // namespace

Recipe::Recipe(std::string its_name, std::vector<Weight> its_operands, Weight::Transform its_transform)
    : name(std::move(its_name)),
      operands(std::move(its_operands)),
      transform(std::move(its_transform)),
      depth(depth_over(operands)) {}

Recipe::~Recipe() { kept_bytes -= kept_.bytes(); }

Tensor Recipe::elements(bool keeps) const {
  if (source.defined()) return leased(source);
  const std::lock_guard lock(mutex_);
  if (kept_.defined()) return kept_;
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size());
  for (const Weight& operand : operands) tensors.push_back(operand.make());
  Tensor result = transform(tensors);
  INGOT_CHECK(result.is_dense());
  if (keeps && kept_bytes + result.bytes() <= most_kept_bytes) {
    kept_bytes += result.bytes();
    kept_ = result;
  }
  return result;
}

const std::string& Recipe::key() const {
  std::call_once(has_key_, [this] {
    std::string all = name;
    for (const Weight& operand : operands) all += text("\n{} {}", operand.key(), operand.shape());
    key_ = source.defined() ? content_key(source) : digest(all);
  });
  return key_;
}

}  // namespace ingot
