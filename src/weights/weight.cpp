#include "weights/weight.h"

#include <utility>

#include "base/check.h"
#include "weights/recipe.h"
#include "weights/spool.h"

namespace ingot {
namespace {

Tensor layout_of(DType dtype, Extents shape, Extents strides) {
  return {dtype, std::move(shape), std::move(strides), nullptr, nullptr};
}

}  // namespace

Weight::Weight(const Tensor& source) {
  if (!source.defined()) return;
  layout_ = layout_of(source.dtype(), source.shape(), source.strides());
  recipe_ = std::make_shared<const Recipe>(source);
}

Weight::Weight(std::string name, std::vector<Weight> operands, DType dtype, Extents shape,
               Transform transform)
    : layout_(layout_of(dtype, std::move(shape), {})),
      recipe_(std::make_shared<const Recipe>(text("{} to {}", name, layout_), std::move(operands),
                                             std::move(transform))) {}

Weight Weight::strided(Extents shape, Extents strides, std::int64_t offset) const {
  Weight view = *this;
  view.layout_ = layout_.strided(std::move(shape), std::move(strides));
  view.offset_ += offset;
  return view;
}

Weight Weight::transposed(std::span<const int> permutation) const {
  Weight view = *this;
  view.layout_ = layout_.transposed(permutation);
  return view;
}

Weight Weight::reshaped(Extents shape) const {
  Weight view = dense();
  view.layout_ = view.layout_.reshaped(std::move(shape));
  return view;
}

Weight Weight::dense() const {
  if (is_dense()) return *this;
  return {"copy", {*this}, dtype(), shape(), [](std::span<const Tensor> x) { return x[0].dense(); }};
}

Tensor Weight::read() const { return recipe_->elements(true).strided(shape(), strides(), offset_); }

Tensor Weight::make() const { return recipe_->elements(false).strided(shape(), strides(), offset_); }

std::string Weight::key() const {
  if (recipe_->name.starts_with(Recipe::same_bits))
    return recipe_->operands[0].strided(shape(), strides(), offset_).key();
  // Axes that are walked as one are merged, so that reshapes and undone transposes leave no trace.
  Extents sizes;
  Extents steps;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape()[axis] == 1) continue;
    if (steps.empty() || steps.back() != strides()[axis] * shape()[axis]) {
      sizes.push_back(1);
      steps.emplace_back();
    }
    sizes.back() *= shape()[axis];
    steps.back() = strides()[axis];
  }
  return text("{} {}{}{}+{}", recipe_->key(), dtype(), sizes, steps, offset_);
}

bool Weight::is_same(const Weight& other) const {
  // Two tensors of a model that happen to be equal share memory, and are still two: either may be updated.
  return address() == other.address() && dtype() == other.dtype() && shape() == other.shape() &&
         strides() == other.strides() &&
         (recipe_ == other.recipe_ || (recipe_->source.defined() && other.recipe_->source.defined() &&
                                       spool_ticket(recipe_->source) == spool_ticket(other.recipe_->source)));
}

std::uintptr_t Weight::address() const {
  const void* first = recipe_->source.defined() ? recipe_->source.data() : recipe_.get();
  return reinterpret_cast<std::uintptr_t>(first) + offset_ * size_of(dtype());
}

Weight Weight::over(std::shared_ptr<const Recipe> recipe) const {
  Weight view = *this;
  view.recipe_ = std::move(recipe);
  return view;
}

}  // namespace ingot
