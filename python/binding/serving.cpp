// What ingot.Batcher and ingot.serve are built on.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "binding.h"
#include "inbox.h"
#include "ingot/files.h"
#include "ingot/inspect.h"
#include "ingot/option_table.h"
#include "ingot/saved_program.h"
#include "ingot/serving/batcher.h"
#include "sender.h"

namespace ingot::python {
namespace {

using Microseconds = std::chrono::microseconds;

void open_batcher(Held<Batcher>* self, const Program& program, std::int64_t max_batch_size,
                  std::int64_t max_queue_delay, const Extents& preferred_batch_sizes,
                  std::int64_t max_queue_size, std::optional<int> workers) {
  const Unlocked unlocked;
  new (self) Held(Batcher(program, {max_batch_size, Microseconds(max_queue_delay), preferred_batch_sizes,
                                    max_queue_size, workers}));
}

SubmitOptions read_submit_options(nb::handle state, std::optional<std::int64_t> timeout) {
  return {read_state(state), timeout ? std::optional(Microseconds(*timeout)) : std::nullopt};
}

nb::dict run(const Held<Batcher>& self, nb::handle arrays, nb::handle state,
             std::optional<std::int64_t> timeout) {
  const SubmitOptions options = read_submit_options(state, timeout);
  Inputs inputs = read_inputs(arrays);
  Outputs outputs;
  {
    const Unlocked unlocked;
    outputs = self->run(std::move(inputs), options);
  }
  release_dropped_owners();
  return to_dict(std::move(outputs));
}

/// It keeps the GIL, as it waits only for a lock that no thread holds for long.
Batcher::Ticket submit(const Held<Batcher>& self, nb::handle arrays, nb::handle state,
                       std::optional<std::int64_t> timeout, const InboxHandle& handle, std::uint64_t key) {
  return self->submit(
      read_inputs(arrays), [inbox = handle.inbox, key](Reply reply) { inbox->post(key, std::move(reply)); },
      read_submit_options(state, timeout));
}

bool warmup(const Held<Batcher>& self, nb::handle arrays, nb::handle given) {
  const std::optional<State> state = read_state(given);
  const Inputs inputs = read_inputs(arrays);
  const Unlocked unlocked;
  return self->warmup(inputs, state);
}

nb::tuple stats(const Held<Batcher>& self) {
  const BatcherStats counts = self->stats();
  nb::dict batches;
  for (const auto& [rows, of_size] : counts.batches)
    batches[nb::int_(rows)] = nb::make_tuple(of_size.count, of_size.time.count());
  return nb::make_tuple(counts.waiting, batches);
}

nb::object to_python(Inbox::Result result) {
  Reply* const reply = std::get_if<Reply>(&result);
  if (reply == nullptr) return nb::int_(std::get<std::int64_t>(result));
  if (reply->error) return to_exception(reply->error);
  return nb::make_tuple(to_dict(std::move(reply->outputs)), reply->queue_time.count(),
                        reply->compute_time.count());
}

nb::list take(const InboxHandle& self) {
  nb::list results;
  for (auto& [key, result] : self.inbox->take())
    results.append(nb::make_tuple(key, to_python(std::move(result))));
  release_dropped_owners();
  return results;
}

void send(Sender& self, int socket, const nb::list& buffers, const InboxHandle& handle, std::uint64_t key) {
  std::vector<Tensor> parts;
  for (const nb::handle buffer : buffers) parts.push_back(borrow(buffer, {"argument", "buffers"}).dense());
  self.send(socket, std::move(parts), handle.inbox, key);
}

/// Each flag is an option's name, its spelling and its value.
using Flags = std::vector<std::vector<std::string>>;

Options with_flags(Options options, const Flags& flags) {
  for (const auto& flag : flags) apply_flag(options, find_option(flag.at(0)), {flag.at(1), flag.at(2)});
  return options;
}

Program compile_with_flags(Model model, const Flags& flags) {
  Options options = with_flags({}, flags);
  resolve_shapes(options, model.graph.inputs);
  return compile(std::move(model), options);
}

Program open_with_flags(const std::filesystem::path& file, const Flags& flags) {
  if (!is_saved_program(file))
    return compile_with_flags(read_onnx_for(file, with_flags({}, flags).target), flags);
  SavedProgram saved = read_saved_program(file);
  saved.options = with_flags(std::move(saved.options), flags);
  return load(std::move(saved));
}

}  // namespace

void bind_serving(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<InboxHandle>(module, "Inbox")
      .def(nb::init<>())
      .def("fileno", [](const InboxHandle& self) { return self.inbox->descriptor(); })
      .def("take", take);
  nb::class_<Sender>(module, "Sender").def(nb::init<int>()).def("send", send);
  nb::class_<Held<Batcher>>(module, "Batcher")
      .def("__init__", open_batcher, "program"_a, "max_batch_size"_a, "max_queue_delay"_a,
           "preferred_batch_sizes"_a, "max_queue_size"_a, "workers"_a.none())
      .def("run", run, "inputs"_a.none(), "state"_a.none(), "timeout"_a.none())
      .def("submit", submit, "inputs"_a.none(), "state"_a.none(), "timeout"_a.none(), "inbox"_a, "key"_a)
      .def("cancel", [](const Held<Batcher>& self, Batcher::Ticket ticket) { self->cancel(ticket); })
      .def("warmup", warmup, "sample"_a.none(), "state"_a.none())
      .def("stats", stats)
      .def("close", [](const Held<Batcher>& self) { self->close(); }, nb::call_guard<Unlocked>());
  module.def("state_inputs_of", [](const Program& program) { return describe(state_inputs_of(program)); });
  module.def("is_saved_program", is_saved_program);
  module.def("option_help", [](const std::string& name) { return find_option(name).help; });
  module.def("check_flags", [](const Flags& flags) { with_flags({}, flags); });
  module.def("compile_with_flags", compile_with_flags, nb::call_guard<Unlocked>());
  module.def("open_with_flags", open_with_flags, nb::call_guard<Unlocked>());
}

}  // namespace ingot::python
