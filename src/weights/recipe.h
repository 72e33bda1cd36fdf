#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "weights/weight.h"

namespace ingot {

/// The memory that a Weight is a view of: a source, or else the result of a transform.
class Recipe {
 public:
  explicit Recipe(Tensor source) : source(std::move(source)) {}
  Recipe(std::string name, std::vector<Weight> operands, Weight::Transform transform);
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe();

  /// Starts the name of a transform that changes only the type of its dense operand.
  static constexpr std::string_view same_bits = "same bits";

  /// A tensor whose first element is the recipe's. With `keeps`, a result may be kept for the next call.
  Tensor elements(bool keeps) const;
  const std::string& key() const;

  const Tensor source;
  const std::string name;
  const std::vector<Weight> operands;
  const Weight::Transform transform;
  /// The most transforms between this and a source.
  const int depth = 0;

 private:
  mutable std::once_flag has_key_;
  mutable std::string key_;
  mutable std::mutex mutex_;
  mutable Tensor kept_;
};

}  // namespace ingot
