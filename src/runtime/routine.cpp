#include "runtime/routine.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"
#include "ref/evaluate.h"

namespace ingot::runtime {
namespace {

namespace step = compiler::step;
using compiler::most_control_elements;
using compiler::Routine;
using Tensors = std::vector<Tensor>;
/// Nothing when a guard fails.
using Results = std::optional<Tensors>;

Tensor host_integer(std::int64_t value) { return Tensor::from_integers(DType::i64, {}, {&value, 1}); }

std::int64_t read_integer(const Tensor& tensor, Queue& queue) {
  return queue.on_host(tensor).to_integers()[0];
}

bool fits(const Tensor& tensor, const TensorType& type, Bindings bindings) {
  return tensor.dtype() == type.dtype &&
         std::ranges::equal(tensor.shape(), type.shape, [&](std::int64_t size, const Dim& dim) {
           return size == dim.evaluate(bindings);
         });
}

/// Gives the Updates their inputs to write, and one block for their undo logs.
void place_updates(const compiler::Stage& stage, std::span<const Tensor> inputs, Tensors& outputs,
                   Attempt& attempt) {
  std::vector<std::size_t> logs;
  for (const compiler::InPlace& update : stage.updates) {
    if (update.output >= 0) outputs[update.output] = inputs[update.input];
    logs.push_back(update.rows);
    logs.push_back(update.replaced);
  }
  attempt.queue.allocate_together(logs, stage.types, attempt.bindings, outputs,
                                  attempt.queue.room_for_undo_log());
}

/// The inputs must be usable.
Tensors run_stage(const step::Stage& step, std::span<const Tensor> inputs, const Destinations& destinations,
                  Attempt& attempt) {
  Queue& queue = attempt.queue;
  const compiler::Stage& stage = attempt.plan.stages[step.number];
  Tensors outputs(stage.types.size());
  for (std::size_t i = 0; i < stage.output_numbers.size() && !destinations.tensors.empty(); ++i) {
    const Tensor& wanted = destinations.tensors[stage.output_numbers[i]];
    if (wanted.defined() && fits(wanted, stage.types[i], attempt.bindings) && queue.is_usable(wanted)) {
      outputs[i] = wanted;
    }
  }
  if (!stage.updates.empty()) place_updates(stage, inputs, outputs, attempt);
  const auto allocate = [&](std::size_t i) {
    if (!outputs[i].defined())
      outputs[i] = queue.allocate(stage.types[i].dtype, evaluate(stage.types[i].shape, attempt.bindings));
  };
  if (destinations.are_final && !stage.output_numbers.empty()) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (std::cmp_greater_equal(stage.output_numbers[i], destinations.first_kept)) allocate(i);
    }
    queue.allocate_results(stage.types, attempt.bindings, outputs);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) allocate(i);
  queue.run(stage.executable, inputs, outputs, attempt.bindings, stage.updates);
  return outputs;
}

/// Returns whether the guards on the new symbols hold.
bool bind_symbols(int first_symbol, const std::vector<std::int64_t>& values, Attempt& attempt) {
  INGOT_CHECK(first_symbol == attempt.bound);
  attempt.bound += static_cast<int>(values.size());
  if (std::ssize(attempt.bindings) < attempt.bound) attempt.bindings.resize(attempt.bound);
  std::ranges::copy(values, attempt.bindings.begin() + first_symbol);
  return guards_hold(attempt.plan.guards, first_symbol, Bindings(attempt.bindings).first(attempt.bound));
}

/// Rows `first` to `first + count` of a dense tensor.
Tensor rows_of(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  Extents shape = tensor.shape();
  shape[0] = count;
  return tensor.strided(std::move(shape), {}, first * tensor.strides()[0]);
}

/// Runs one iteration or a block of them, from `iteration` on, and moves `iteration` and the state along.
/// Returns whether the loop goes on.
bool advance(const step::Loop& loop, bool as_block, std::int64_t& iteration, Tensors& arguments,
             const Tensors& scanned, Attempt& attempt) {
  Queue& queue = attempt.queue;
  const Routine& routine = as_block ? *loop.block : *loop.body;
  const std::int64_t iterations = as_block ? loop.block_iterations : 1;
  const std::size_t first_scanned = 1 + loop.state_count;
  Tensors places(routine.outputs.size());
  for (std::size_t i = 0; i < scanned.size(); ++i) {
    INGOT_CHECK(iteration + iterations <= scanned[i].shape()[0]);
    const Tensor rows = rows_of(scanned[i], iteration, iterations);
    places[first_scanned + i] =
        as_block ? rows : rows.reshaped({rows.shape().begin() + 1, rows.shape().end()});
  }
  poll_interrupt();
  arguments[0] = host_integer(iteration);
  const Queue::Iteration scope(queue, iteration);
  Tensors results = *run(routine, arguments, {places}, attempt);
  for (std::size_t i = first_scanned; i < first_scanned + scanned.size(); ++i) {
    if (results[i].data() != places[i].data()) queue.copy(results[i], places[i]);
  }
  std::move(results.begin() + 1, results.begin() + first_scanned, arguments.begin() + 1);
  const bool go = read_integer(results[0], queue) != 0;
  iteration +=
      !go && as_block && loop.block_counts_iterations ? read_integer(results.back(), queue) : iterations;
  return go;
}

Tensors run_loop(const step::Loop& loop, Tensors operands, Attempt& attempt) {
  Queue& queue = attempt.queue;
  const std::int64_t trips = read_integer(operands[0], queue);
  bool go = read_integer(operands[1], queue) != 0;
  Tensors arguments(std::make_move_iterator(operands.begin() + 1), std::make_move_iterator(operands.end()));
  for (std::size_t i = 1 + loop.state_count; i < arguments.size(); ++i) {
    if (loop.body->target_reads[i] || (loop.block && loop.block->target_reads[i]))
      queue.make_usable({&arguments[i], 1});
  }
  Tensors scanned;
  for (const TensorType& type : loop.scanned) {
    scanned.push_back(queue.allocate(type.dtype, evaluate(type.shape, attempt.bindings)));
  }
  std::int64_t iteration = 0;
  while (go && iteration < trips)
    go = advance(loop, loop.block && trips - iteration >= loop.block_iterations, iteration, arguments,
                 scanned, attempt);

  Tensors results(arguments.begin() + 1, arguments.begin() + 1 + loop.state_count);
  for (Tensor& tensor : scanned) {
    const Tensor rest = rows_of(tensor, iteration, tensor.shape()[0] - iteration);
    queue.copy(Tensor::zeros(rest.dtype(), rest.shape()), rest);
    results.push_back(std::move(tensor));
  }
  results.push_back(host_integer(iteration));
  return results;
}

Results run_host_call(const step::HostLoop& loop, const Tensors& operands, Attempt& attempt) {
  PlanCache& body = *attempt.plan.bodies[loop.number];
  const std::vector before(attempt.bindings.begin(), attempt.bindings.begin() + attempt.bound);
  auto finished = std::ranges::find_if(attempt.finished_loops, [&](const FinishedLoop& earlier) {
    return earlier.body == &body && earlier.bindings_before == before;
  });
  if (finished == attempt.finished_loops.end()) {
    finished = attempt.finished_loops.insert(
        finished,
        {&body, before, run_host_loop(*attempt.plan.host_tasks[loop.number], body, operands, attempt.queue)});
  }
  const std::vector<std::int64_t> record = encode_results(finished->results.ports, finished->results.tensors);
  const bool agrees =
      bind_symbols(loop.first_symbol, record, attempt) && std::ssize(record) == loop.symbol_count;
  return agrees ? Results(finished->results.tensors) : std::nullopt;
}

Results run_step(const compiler::Step& step, Tensors& slots, const Destinations& destinations,
                 Attempt& attempt) {
  Queue& queue = attempt.queue;
  Tensors operands;
  operands.reserve(step.inputs.size());
  for (const int slot : step.inputs) operands.push_back(slots[slot]);
  return std::visit(
      Overloaded{
          [&](const step::Stage& stage) -> Results {
            queue.make_usable(operands);
            // Later stages reuse a large tensor's copy. A small one stays where the host can read it.
            for (std::size_t i = 0; i < operands.size(); ++i) {
              Tensor& slot = slots[step.inputs[i]];
              if (slot.elements() > most_control_elements && slot.data() != operands[i].data())
                slot = operands[i];
            }
            return run_stage(stage, operands, destinations, attempt);
          },
          [&](const step::HostMath& math) -> Results {
            queue.bring_to_host(operands);
            return ref::evaluate(*math.graph, operands, attempt.bindings);
          },
          [&](const step::Read& read) -> Results {
            const bool agrees =
                bind_symbols(read.first_symbol, queue.on_host(operands[0]).to_integers(), attempt);
            return agrees ? Results(Tensors()) : std::nullopt;
          },
          [&](const step::Loop& loop) -> Results { return run_loop(loop, std::move(operands), attempt); },
          [&](const step::Branch& branch) {
            const Routine& taken = read_integer(operands[0], queue) != 0 ? *branch.if_true : *branch.if_false;
            return run(taken, std::span(operands).subspan(1), {}, attempt);
          },
          [&](const step::HostLoop& loop) { return run_host_call(loop, operands, attempt); },
      },
      step.action);
}

}  // namespace

bool guards_hold(std::span<const std::pair<int, Guard>> guards, int first, Bindings bindings) {
  auto guard = std::ranges::lower_bound(guards, first, {}, &std::pair<int, Guard>::first);
  for (; guard != guards.end() && guard->first < std::ssize(bindings); ++guard) {
    if (!guard->second.holds(bindings)) return false;
  }
  return true;
}

std::optional<std::vector<Tensor>> run(const Routine& routine, std::span<const Tensor> inputs,
                                       const Destinations& destinations, Attempt& attempt) {
  if (routine.is_one_stage &&
      std::ranges::all_of(inputs, [&](const Tensor& input) { return attempt.queue.is_usable(input); })) {
    return run_stage(std::get<step::Stage>(routine.steps[0].action), inputs, destinations, attempt);
  }
  Tensors slots(routine.slot_count);
  std::ranges::copy(inputs, slots.begin());
  for (const auto& [slot, tensor] : routine.constants) slots[slot] = tensor;
  for (const compiler::Step& step : routine.steps) {
    Results results = run_step(step, slots, destinations, attempt);
    if (!results) return std::nullopt;
    for (std::size_t i = 0; i < step.outputs.size(); ++i) slots[step.outputs[i]] = std::move((*results)[i]);
    for (const int slot : step.released) slots[slot] = {};
  }
  Tensors outputs;
  outputs.reserve(routine.outputs.size());
  for (const int slot : routine.outputs) outputs.push_back(slots[slot]);
  return outputs;
}

}  // namespace ingot::runtime
