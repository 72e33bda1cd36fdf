#include <algorithm>

#include "base/check.h"
#include "base/interrupt.h"
#include "runtime/plan_cache.h"

namespace ingot::runtime {
namespace {

std::int64_t tensor_count(std::span<const Port> ports) {
  std::int64_t count = 0;
  for (const Port& port : ports) count += port.count;
  return count;
}

/// What a loop that takes no iteration scans. Only the body's declaration says anything of it.
Tensor no_rows(const ValueInfo& declared) {
  Extents shape = {0};
  for (const DeclaredDim& dim : declared.shape.value_or(std::vector<DeclaredDim>())) {
    shape.push_back(dim.size.value_or(0));
  }
  return Tensor::empty(declared.dtype.value_or(DType::f32), shape);
}

Tensor stack(const op::HostTask& task, const ValueInfo& declared, const std::vector<Tensor>& rows,
             Queue& queue) {
  if (rows.empty()) return no_rows(declared);
  Extents shape = rows[0].shape();
  shape.insert(shape.begin(), std::ssize(rows));
  Tensor stacked = queue.allocate(rows[0].dtype(), shape);
  for (std::int64_t iteration = 0; iteration < std::ssize(rows); ++iteration) {
    const Tensor& row = rows[iteration];
    if (row.dtype() != rows[0].dtype() || row.shape() != rows[0].shape()) {
      fail<InputError>("node '{}': the scan output '{}' is {} in the first iteration, but {} in iteration {}",
                       task.name, declared.name, rows[0], row, iteration);
    }
    queue.copy(row, stacked.strided(row.shape(), {}, iteration * row.elements()));
  }
  return stacked;
}

bool read_condition(const op::HostTask& task, const Values& results, Queue& queue) {
  if (results.ports[0].kind != Port::Kind::tensor || results.tensors[0].dtype() != DType::boolean ||
      results.tensors[0].elements() != 1) {
    fail<ModelError>("node '{}': the first output of a loop's body must be one bool", task.name);
  }
  return queue.on_host(results.tensors[0]).to_integers()[0] != 0;
}

}  // namespace

Values run_host_loop(const op::HostTask& task, PlanCache& body, std::span<const Tensor> operands,
                     Queue& queue) {
  const std::int64_t trips = queue.on_host(operands[0]).to_integers()[0];
  bool go = queue.on_host(operands[1]).to_integers()[0] != 0;
  const auto state_ports = std::span(task.ports).first(task.state_count);
  const auto first_captured = operands.begin() + 2 + tensor_count(state_ports);
  Values state = {{state_ports.begin(), state_ports.end()}, {operands.begin() + 2, first_captured}};
  std::vector<Tensor> captured(first_captured, operands.end());
  for (Tensor& tensor : captured) {
    if (tensor.elements() > compiler::most_control_elements) queue.make_usable({&tensor, 1});
  }

  const auto scan_outputs = std::span(task.body.graph.outputs).subspan(1 + task.state_count);
  std::vector<std::vector<Tensor>> rows(scan_outputs.size());
  for (std::int64_t iteration = 0; go && iteration < trips; ++iteration) {
    poll_interrupt();
    Values arguments = std::move(state);
    arguments.ports.insert(arguments.ports.begin(), Port());
    arguments.tensors.insert(arguments.tensors.begin(),
                             Tensor::from_integers(DType::i64, {}, {&iteration, 1}));
    arguments.ports.insert(arguments.ports.end(), task.ports.begin() + task.state_count, task.ports.end());
    arguments.tensors.insert(arguments.tensors.end(), captured.begin(), captured.end());

    // Every body's seeds count from the start, so the name keeps two loops' random numbers apart.
    const Queue::Iteration scope(queue, std::hash<std::string>()(task.name) + iteration);
    state = body.run(arguments, {}, queue);
    go = read_condition(task, state, queue);
    for (auto scan = std::ssize(rows) - 1; scan >= 0; --scan) {
      if (state.ports.back().kind != Port::Kind::tensor) {
        fail<ModelError>("node '{}': the scan output '{}' is not a tensor", task.name,
                         scan_outputs[scan].name);
      }
      rows[scan].push_back(std::move(state.tensors.back()));
      state.ports.pop_back();
      state.tensors.pop_back();
    }
    state.ports.erase(state.ports.begin());
    state.tensors.erase(state.tensors.begin());
  }

  for (std::size_t scan = 0; scan < rows.size(); ++scan) {
    state.ports.emplace_back();
    state.tensors.push_back(stack(task, scan_outputs[scan], rows[scan], queue));
  }
  return state;
}

}  // namespace ingot::runtime
