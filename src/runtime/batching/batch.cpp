#include "runtime/batching/batch.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "runtime/interface.h"
#include "runtime/program_impl.h"

namespace ingot::runtime {

Rows::Rows(const Program::Impl& program, const Inputs& inputs)
    : arguments(checked_arguments(program.inputs, inputs)), axes(arguments.tensors.size(), -1) {
  const auto is_sequence = [](const Port& port) { return port.kind == Port::Kind::sequence; };
  if (program.own_state || std::ranges::any_of(arguments.ports, is_sequence) ||
      !std::ranges::all_of(arguments.tensors, &Tensor::on_host))
    return;
  signature = program.plans.signature_of(arguments);
  batch = find_batch(free_axes(program.inputs, arguments), signature);
  // The row analysis proves nothing of a tensor with two batch axes.
  for (const FreeAxis& axis : batch.axes) axes[axis.tensor] = axis.axis;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (axes[i] < 0) arguments.tensors[i] = arguments.tensors[i].dense();
  }
}

bool Rows::is_like(const Rows& other) const {
  if (other.batch.rows == 0 || signature.form != other.signature.form || batch.symbols != other.batch.symbols)
    return false;
  for (int symbol = 0; symbol < std::ssize(signature.sizes); ++symbol) {
    if (signature.sizes[symbol] != other.signature.sizes[symbol] &&
        std::ranges::count(batch.symbols, symbol) == 0)
      return false;
  }
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Tensor& own = arguments.tensors[i];
    if (axes[i] < 0 && own.bytes() > 0 &&
        std::memcmp(own.data(), other.arguments.tensors[i].data(), own.bytes()) != 0)
      return false;
  }
  return true;
}

Extents Batch::shape_of(std::size_t tensor) const {
  Extents shape = members[0]->arguments.tensors[tensor].shape();
  if (const int axis = members[0]->axes[tensor]; axis >= 0) shape[axis] = rows;
  return shape;
}

void Batch::join(std::span<const Tensor> into) const {
  for (std::size_t i = 0; i < into.size(); ++i) {
    const int axis = members[0]->axes[i];
    if (axis < 0) {
      copy(members[0]->arguments.tensors[i], into[i]);
      continue;
    }
    std::int64_t next = 0;
    for (const Rows* member : members) {
      copy(member->arguments.tensors[i], part_along(into[i], axis, next, member->batch.rows));
      next += member->batch.rows;
    }
    if (next == rows) continue;
    const Rows& last = *members.back();
    copy(part_along(last.arguments.tensors[i], axis, last.batch.rows - 1, rows - next, 0),
         part_along(into[i], axis, next, rows - next));
  }
}

std::vector<Outputs> Batch::split(std::span<const Tensor> results,
                                  const std::vector<ValueInfo>& names) const {
  std::vector<Outputs> parts;
  std::int64_t next = 0;
  for (const Rows* member : members) {
    Outputs& outputs = parts.emplace_back();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const int axis = proof->row_axes->at(i);
      const Tensor part = axis < 0 ? results[i] : part_along(results[i], axis, next, member->batch.rows);
      Tensor own = Tensor::empty(part.dtype(), part.shape());
      copy(part, own);
      outputs.emplace_back(names[i].name, std::move(own));
    }
    next += member->batch.rows;
  }
  return parts;
}

Inputs Batch::as_inputs(std::span<const Tensor> tensors, const std::vector<ValueInfo>& names) const {
  Inputs inputs;
  auto tensor = tensors.begin();
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (members[0]->arguments.ports[i].kind == Port::Kind::tensor) inputs[names[i].name] = *tensor++;
  }
  return inputs;
}

}  // namespace ingot::runtime
