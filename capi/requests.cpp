// Running a program: at once or prepared, on its own state or on another.
#include "handles.h"

using namespace ingot;
using namespace ingot::capi;

struct ingot_state {
  State state;
};

struct ingot_request {
  Request request;
};

struct ingot_event {
  Event event;
};

namespace {

std::optional<State> state_in(const ingot_state* handle) {
  return handle != nullptr ? std::optional(handle->state) : std::nullopt;
}

}  // namespace

ingot_error* ingot_run(const ingot_program* program, const ingot_tensor* inputs, size_t input_count,
                       ingot_outputs** outputs) {
  if (outputs == nullptr) return attempt([&] { required(outputs, "outputs"); });
  return ingot_run_with_state(program, nullptr, inputs, input_count, nullptr, 0, nullptr, outputs);
}

ingot_error* ingot_run_into(const ingot_program* program, const ingot_tensor* inputs, size_t input_count,
                            const ingot_tensor* buffers, size_t buffer_count, const uintptr_t* stream) {
  return ingot_run_with_state(program, nullptr, inputs, input_count, buffers, buffer_count, stream, nullptr);
}

ingot_error* ingot_run_with_state(const ingot_program* program, ingot_state* state,
                                  const ingot_tensor* inputs, size_t input_count, const ingot_tensor* buffers,
                                  size_t buffer_count, const uintptr_t* stream, ingot_outputs** outputs) {
  return attempt([&] {
    if (outputs != nullptr) *outputs = nullptr;
    const Inputs request = request_of(*required(program, "program"), array_of(inputs, input_count, "inputs"));
    RunOptions options = {.out = borrowed_by_name(*program, array_of(buffers, buffer_count, "buffers")),
                          .state = state_in(state)};
    if (stream != nullptr) options.stream = *stream;
    Outputs results = program->program.run(request, options);
    if (outputs != nullptr) *outputs = new ingot_outputs(std::move(results));
  });
}

const ingot_tensor* ingot_outputs_tensors(const ingot_outputs* outputs, size_t* count) {
  return outputs->tensors.views(count);
}

ingot_error* ingot_new_state(const ingot_program* program, const ingot_tensor* first_values, size_t count,
                             ingot_state** state) {
  return attempt([&] {
    *required(state, "state") = nullptr;
    const auto values =
        borrowed_by_name(*required(program, "program"), array_of(first_values, count, "first_values"));
    *state = new ingot_state{program->program.new_state(values)};
  });
}

ingot_error* ingot_program_reset(const ingot_program* program) {
  return attempt([&] { required(program, "program")->program.reset(); });
}

ingot_error* ingot_state_reset(ingot_state* state) {
  return attempt([&] { required(state, "state")->state.reset(); });
}

ingot_error* ingot_state_values(const ingot_state* state, ingot_outputs** values) {
  return attempt([&] {
    *required(values, "values") = nullptr;
    const std::map<std::string, Tensor> copies = required(state, "state")->state.values();
    *values = new ingot_outputs({copies.begin(), copies.end()});
  });
}

ingot_error* ingot_prepare(const ingot_program* program, ingot_state* state, const ingot_tensor* inputs,
                           size_t input_count, const ingot_tensor* buffers, size_t buffer_count,
                           ingot_request** request) {
  return attempt([&] {
    *required(request, "request") = nullptr;
    const Inputs bound = request_of(*required(program, "program"), array_of(inputs, input_count, "inputs"));
    const auto out = borrowed_by_name(*program, array_of(buffers, buffer_count, "buffers"));
    *request = new ingot_request{program->program.prepare(bound, out, state_in(state))};
  });
}

ingot_error* ingot_submit(ingot_request* request, uintptr_t stream, ingot_event** event) {
  return attempt([&] {
    if (event != nullptr) *event = nullptr;
    Event end = required(request, "request")->request.submit(stream);
    if (event != nullptr) *event = new ingot_event{std::move(end)};
  });
}

ingot_error* ingot_request_outputs(const ingot_request* request, ingot_outputs** outputs) {
  return attempt([&] {
    *required(outputs, "outputs") = nullptr;
    *outputs = new ingot_outputs(required(request, "request")->request.outputs());
  });
}

ingot_error* ingot_event_done(const ingot_event* event, int* is_done) {
  return attempt([&] { *required(is_done, "is_done") = required(event, "event")->event.done() ? 1 : 0; });
}

ingot_error* ingot_event_wait(const ingot_event* event) {
  return attempt([&] { required(event, "event")->event.wait(); });
}

void ingot_outputs_free(ingot_outputs* outputs) { delete outputs; }
void ingot_state_free(ingot_state* state) { delete state; }
void ingot_request_free(ingot_request* request) { delete request; }
void ingot_event_free(ingot_event* event) { delete event; }
