#include "ingot/program.h"

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace ingot::python {
namespace {

using namespace nb::literals;

/// Calls `visit(name, value)` for each item of a mapping with string keys.
template <class Visit>
void for_each_named(nb::handle mapping, std::string_view argument, Visit visit) {
  nb::dict items = nb::isinstance<nb::dict>(mapping) ? nb::borrow<nb::dict>(mapping) : nb::dict();
  if (!items.is(mapping)) {
    if (!nb::hasattr(mapping, "keys"))
      throw InputError(fmt::format("{} is of type {}, but must be a dict keyed by name", argument,
                                   nb::inst_name(mapping).c_str()));
    items.attr("update")(mapping);
  }
  for (const auto [key, value] : items) {
    std::string name;
    if (!nb::try_cast(key, name))
      throw InputError(
          fmt::format("{} has the key {}, but its keys must be names", argument, nb::repr(key).c_str()));
    visit(name, value);
  }
}

Datum read_datum(nb::handle value, const Use& use) {
  if (value.is_none()) return {};
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) return borrow(value, use);
  std::vector<Tensor> sequence;
  for (const nb::handle item : value) {
    // Tokenizers give lists, which are easily taken for tensors.
    if (PyList_Check(item.ptr()) || PyLong_CheckExact(item.ptr()) || PyFloat_CheckExact(item.ptr())) {
      throw InputError(fmt::format(
          "{} '{}' is a list of numbers or of lists, but must be an array: use numpy.array(values, dtype)",
          use.role, use.name));
    }
    sequence.push_back(borrow(item, {"an item of the sequence", use.name, use.consumer}));
  }
  return sequence;
}

std::optional<Stream> read_stream(nb::handle stream) {
  std::optional<Stream> handle;
  if (!stream.is_none() && !nb::try_cast(stream, handle.emplace())) {
    throw InputError(
        fmt::format("stream is {}, but must be a driver's handle, such as a torch stream's cuda_stream",
                    nb::repr(stream).c_str()));
  }
  return handle;
}

RunOptions read_run_options(nb::handle out, nb::handle stream, nb::handle state, Consumer& consumer) {
  RunOptions options = {.stream = read_stream(stream), .state = read_state(state)};
  consumer.stream = options.stream.value_or(0);
  if (!out.is_none()) {
    for_each_named(out, "out", [&](const std::string& name, nb::handle value) {
      options.out.emplace(name, borrow(value, {"the buffer for output", name, &consumer, true}));
    });
  }
  return options;
}

nb::object to_python(Datum&& datum) {
  if (auto* tensor = std::get_if<Tensor>(&datum)) return nb::cast(Array{std::move(*tensor)});
  auto* sequence = std::get_if<std::vector<Tensor>>(&datum);
  if (sequence == nullptr) return nb::none();
  nb::list items;
  for (Tensor& item : *sequence) items.append(Array{std::move(item)});
  return items;
}

nb::dict run(const Program& program, nb::handle arrays, nb::handle out, nb::handle stream, nb::handle state) {
  Consumer consumer;
  const RunOptions options = read_run_options(out, stream, state, consumer);
  const Inputs inputs = read_inputs(arrays, &consumer);
  Outputs outputs;
  {
    const Unlocked unlocked;
    outputs = program.run(inputs, options);
  }
  release_dropped_owners();
  return to_dict(std::move(outputs));
}

/// Python's ingot.Request.
struct Prepared {
  Request request;
  Consumer consumer;
};

Prepared prepare(const Program& program, nb::handle arrays, nb::handle out, nb::handle state) {
  Consumer consumer = {.keeps_arrays = true};
  const RunOptions options = read_run_options(out, nb::none(), state, consumer);
  const Inputs inputs = read_inputs(arrays, &consumer);
  const Unlocked unlocked;
  return {program.prepare(inputs, options.out, options.state), std::move(consumer)};
}

Event submit(const Prepared& prepared, nb::handle stream) {
  const Stream handle = read_stream(stream).value_or(0);
  prepared.consumer.follow_again(handle);
  std::optional<Event> event;
  {
    const Unlocked unlocked;
    event = prepared.request.submit(handle);
  }
  release_dropped_owners();
  return *std::move(event);
}

nb::dict outputs_of(const Prepared& prepared) {
  Outputs outputs;
  {
    const Unlocked unlocked;
    outputs = prepared.request.outputs();
  }
  return to_dict(std::move(outputs));
}

State new_state(const Program& program, nb::handle mapping) {
  std::map<std::string, Tensor> first_values;
  if (!mapping.is_none()) {
    for_each_named(mapping, "first_values", [&](const std::string& name, nb::handle value) {
      first_values.emplace(name, borrow(value, {"the first value of", name}));
    });
  }
  const Unlocked unlocked;
  return program.new_state(first_values);
}

nb::dict values_of(const State& state) {
  Outputs values;
  {
    const Unlocked unlocked;
    for (auto& [name, tensor] : state.values()) values.emplace_back(name, std::move(tensor));
  }
  return to_dict(std::move(values));
}

void warmup(const Program& program, nb::handle mapping) {
  std::map<std::string, Extents> shapes;
  if (!mapping.is_none()) {
    for_each_named(mapping, "shapes", [&](const std::string& name, nb::handle sizes) {
      if (!nb::try_cast(sizes, shapes[name]))
        throw InputError(fmt::format("the shape of '{}' is {}, but must be a list of sizes", name,
                                     nb::repr(sizes).c_str()));
    });
  }
  const Unlocked unlocked;
  program.warmup(shapes);
}

nb::list profile(const Program& program, nb::handle arrays, nb::handle given) {
  const std::optional<State> state = read_state(given);
  const Inputs inputs = read_inputs(arrays);
  std::vector<StepProfile> steps;
  {
    const Unlocked unlocked;
    steps = program.profile(inputs, state);
  }
  const nb::object record = nb::module_::import_("ingot._records").attr("StepProfile");
  nb::list result;
  for (const StepProfile& step : steps)
    result.append(record(to_str(step.name), to_str(step.kernel), step.milliseconds, step.flops, step.bytes,
                         step.floor_milliseconds));
  return result;
}

void update_weights(const Program& program, nb::handle mapping) {
  std::map<std::string, Tensor> weights;
  for_each_named(mapping, "weights", [&](const std::string& name, nb::handle value) {
    weights.emplace(name, borrow(value, {"the weight", name}));
  });
  const Unlocked unlocked;
  program.update_weights(weights);
}

nb::dict stats(const Program& program) {
  std::map<std::string, std::int64_t> counts;
  {
    const Unlocked unlocked;  // A thread that holds the program's lock may be logging.
    counts = program.stats();
  }
  nb::dict result;
  for (const auto& [name, count] : counts) result[to_str(name)] = count;
  return result;
}

nb::bytes pickled(const Program& program) {
  std::string bytes;
  {
    const Unlocked unlocked;
    bytes = program.serialize();
  }
  return nb::bytes(bytes.data(), bytes.size());
}

void unpickle(Program& uninitialised, const nb::bytes& state) {
  const std::string_view bytes(state.c_str(), state.size());
  const Unlocked unlocked;
  new (&uninitialised) Program(deserialize(bytes));
}

}  // namespace

Inputs read_inputs(nb::handle mapping, Consumer* consumer) {
  // Another kind of mapping may compute its values as they are read.
  if (consumer != nullptr && !PyDict_Check(mapping.ptr())) consumer->forget_order();
  Inputs inputs;
  for_each_named(mapping, "inputs", [&](const std::string& name, nb::handle value) {
    inputs.emplace(name, read_datum(value, {"input", name, consumer}));
  });
  return inputs;
}

std::optional<State> read_state(nb::handle state) {
  if (state.is_none()) return std::nullopt;
  if (!nb::isinstance<State>(state))
    throw InputError(
        fmt::format("state is of type {}, but must come from new_state", nb::inst_name(state).c_str()));
  return nb::cast<State>(state);
}

nb::dict to_dict(Outputs outputs) {
  nb::dict result;
  for (auto& [name, datum] : outputs) result[to_str(name)] = to_python(std::move(datum));
  return result;
}

void bind_program(nb::module_& module) {
  nb::class_<State>(module, "State",
                    "The tensors that one stream of requests hands on from each to the next.")
      .def("reset", &State::reset, nb::call_guard<Unlocked>(), "Goes back to the first values.")
      .def("values", values_of, "Host copies of the tensors, by input name, which new_state takes too.")
      .attr("__module__") = "ingot";
  nb::class_<Event>(module, "Event", "The end of a submitted request.")
      .def("done", &Event::done, "Whether the work has finished, with or without a fault.")
      .def("wait", &Event::wait, nb::call_guard<Unlocked>(), "Waits for the work, and raises its fault.")
      .attr("__module__") = "ingot";
  nb::class_<Prepared>(module, "Request", "Inputs, outputs and state that have been bound once.")
      .def("submit", submit, "stream"_a = nb::none(),
           "Queues a run on what the inputs hold now: on a driver's stream, or else on the default one.")
      .def_prop_ro("outputs", outputs_of, "{name: Tensor}, which the next submit may overwrite.")
      .attr("__module__") = "ingot";
  nb::class_<Program>(module, "Program", "A compiled model. Many threads may run it at once.")
      .def_prop_ro("target", &Program::target)
      .def_prop_ro("inputs", [](const Program& self) { return describe(self.inputs()); })
      .def_prop_ro("outputs", [](const Program& self) { return describe(self.outputs()); })
      .def("run", run, "inputs"_a.none(), "out"_a = nb::none(), "stream"_a = nb::none(),
           "state"_a = nb::none(),
           "Computes {name: Tensor} from {name: array}, on the device if any input is.\n\n"
           "`out` names buffers to write outputs into. With `stream`, a driver's handle, it returns once the "
           "work is queued there. Without `state`, it uses the Program's own.")
      .def("prepare", prepare, "inputs"_a.none(), "out"_a = nb::none(), "state"_a = nb::none(),
           "Binds these arrays to a Request, which can be submitted many times.")
      .def("new_state", new_state, "first_values"_a = nb::none(),
           "A State that starts from {name: array}, and otherwise from the model's own values or zeros.")
      .def("reset", &Program::reset, nb::call_guard<Unlocked>(), "Resets the Program's own State.")
      .def("warmup", warmup, "shapes"_a = nb::none(), "Prepares the plan for inputs of these shapes.")
      .def("profile", profile, "inputs"_a.none(), "state"_a = nb::none(),
           "Times each step of the plan for these inputs, alone.")
      .def("stats", stats, "Counts what the program has done so far, and the memory that it holds.")
      .def("update_weights", update_weights, "weights"_a.none(),
           "Replaces weights from {name: array}. A request sees all the old ones or all the new.")
      .def("save", &Program::save, "file"_a, nb::call_guard<Unlocked>(),
           "Writes the program to a file that ingot.load reads.")
      .def("serialize", pickled, "The bytes that `save` writes, which ingot.load takes too.")
      .def("__getstate__", pickled)
      .def("__setstate__", unpickle)
      .attr("__module__") = "ingot";
}

}  // namespace ingot::python
