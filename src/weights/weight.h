#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ingot/tensor.h"

namespace ingot {

class Recipe;

/// A constant tensor as a recipe, not as bytes: a strided view of a source in host memory, or of a transform
/// of other Weights. Nothing is computed until the elements are read. It never changes, copies are cheap, and
/// it is safe from many threads.
class Weight {
 public:
  /// Gives a dense tensor of the declared type and shape, which depends only on its operands' elements.
  using Transform = std::function<Tensor(std::span<const Tensor> operands)>;

  /// Holds nothing: `defined()` is false.
  Weight() = default;
  /// From a host tensor with any strides, which is never written again.
  Weight(const Tensor& source);
  /// `name` must differ for any two transforms that can give different results for the same operands.
  Weight(std::string name, std::vector<Weight> operands, DType dtype, Extents shape, Transform transform);

  bool defined() const { return recipe_ != nullptr; }
  DType dtype() const { return layout_.dtype(); }
  const Extents& shape() const { return layout_.shape(); }
  const Extents& strides() const { return layout_.strides(); }
  int rank() const { return layout_.rank(); }
  std::int64_t elements() const { return layout_.elements(); }
  std::int64_t bytes() const { return layout_.bytes(); }
  bool is_dense() const { return layout_.is_dense(); }

  // As Tensor's, but where those copy, these add a transform.
  Weight strided(Extents shape, Extents strides, std::int64_t offset = 0) const;
  Weight transposed(std::span<const int> permutation) const;
  Weight reshaped(Extents shape) const;
  Weight dense() const;

  /// The elements, with these strides. Within a budget, what had to be computed is kept for the next reader.
  Tensor read() const;
  /// The same for a last reader, which keeps nothing.
  Tensor make() const;
  std::vector<double> to_doubles() const { return read().to_doubles(); }
  std::vector<std::int64_t> to_integers() const { return read().to_integers(); }

  /// Weights with one key have the same bytes in row-major order, in any Program. It reads no elements, but
  /// for those of a source that no Spool has hashed, once.
  std::string key() const;
  /// Whether both are the same view of one of a model's tensors, or of one transform.
  bool is_same(const Weight& other) const;
  /// Equal for those that are the same.
  std::uintptr_t address() const;

  const std::shared_ptr<const Recipe>& recipe() const { return recipe_; }
  /// In elements, from the recipe's first.
  std::int64_t offset() const { return offset_; }
  /// The same view of another recipe.
  Weight over(std::shared_ptr<const Recipe> recipe) const;

 private:
  /// It has no data.
  Tensor layout_;
  std::int64_t offset_ = 0;
  std::shared_ptr<const Recipe> recipe_;
};

}  // namespace ingot
