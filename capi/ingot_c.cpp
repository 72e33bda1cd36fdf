// Programs and errors.
#include "ingot/ingot_c.h"

#include "handles.h"
#include "ingot/files.h"
#include "ingot/option_table.h"

using namespace ingot;
using namespace ingot::capi;

const char* ingot_version() { return INGOT_VERSION; }

ingot_error_kind ingot_error_kind_of(const ingot_error* error) { return error->kind; }
const char* ingot_error_text(const ingot_error* error) { return error != nullptr ? error->text.c_str() : ""; }

ingot_error* ingot_compile(const char* onnx_file, const ingot_option* options, size_t option_count,
                           ingot_program** program) {
  return attempt([&] {
    *required(program, "program") = nullptr;
    Options chosen;
    for (const ingot_option& option : array_of(options, option_count, "options"))
      set_option(chosen,
                 {required(option.name, "an option's name"), required(option.value, "an option's value")});
    Model model = read_onnx_for(required(onnx_file, "onnx_file"), chosen.target);
    resolve_shapes(chosen, model.graph.inputs);
    *program = new ingot_program(compile(std::move(model), chosen), chosen.target, chosen.device);
  });
}

ingot_error* ingot_load(const char* file, const char* target, int device, ingot_program** program) {
  return attempt([&] {
    *required(program, "program") = nullptr;
    const Program loaded =
        load(required(file, "file"), target != nullptr ? std::optional<std::string>(target) : std::nullopt,
             device);
    *program = new ingot_program(loaded, target != nullptr ? target : loaded.target(), device);
  });
}

ingot_error* ingot_save(const ingot_program* program, const char* file) {
  return attempt([&] { required(program, "program")->program.save(required(file, "file")); });
}

ingot_error* ingot_update_weights(const ingot_program* program, const ingot_tensor* weights, size_t count) {
  return attempt([&] {
    const auto named = borrowed_by_name(*required(program, "program"), array_of(weights, count, "weights"));
    program->program.update_weights(named);
  });
}

const ingot_tensor* ingot_program_inputs(const ingot_program* program, size_t* count) {
  return program->inputs.views(count);
}

const ingot_tensor* ingot_program_outputs(const ingot_program* program, size_t* count) {
  return program->outputs.views(count);
}

void ingot_error_free(ingot_error* error) { delete error; }
void ingot_program_free(ingot_program* program) { delete program; }
