#include "targets/cpu/kernel.h"

#include <cstdint>

#include "weights/recipe.h"
#include "weights/spool.h"
#include "weights/weight_store.h"

namespace ingot::cpu {
namespace {

template <class Make>
Tensor found_or_made(const Weight& weight, Make make) {
  const std::string key = weight.key();
  std::shared_ptr<void> memory = WeightStore::of_host().find(key);
  if (!memory) {
    const Tensor made = make();
    memory = WeightStore::of_host().add(key, {made.owner(), made.data()});
  }
  return {weight.dtype(), weight.shape(), {}, memory.get(), memory};
}

}  // namespace

Tensor resident(const Weight& weight) {
  const Tensor& source = weight.recipe()->source;
  if (weight.is_dense() && spool_ticket(source) != 0) return weight.make();
  return found_or_made(weight, [&] {
    Tensor elements = weight.make();
    if (weight.is_dense() && !source.defined()) return elements;
    // Any other source may be the caller's memory, and lie at any address.
    Tensor own = Tensor::empty(weight.dtype(), weight.shape());
    copy(elements, own);
    return own;
  });
}

Tensor resident(const Tensor& made) {
  return found_or_made(made, [&] { return made; });
}

bool Workshop::is_known(const View& view) const {
  return schedule.is_constant(view) && is_static(view.shape) && is_static(view.strides) &&
         view.offset.is_constant();
}

Weight Workshop::take(const View& view) {
  taken.push_back(view.buffer);
  return schedule.weight(view);
}

View Workshop::add_temporary(Step& step, const TensorType& type) {
  View view = schedule.add_scratch(type, row_major_order(type.rank()));
  step.temporaries.push_back(view.buffer);
  return view;
}

}  // namespace ingot::cpu
