// Making a program: from ONNX, from a file, or instruction by instruction.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>

#include "capi/handles.h"
#include "ingot/files.h"
#include "modules/printing.h"
#include "program/files.h"
#include "program/relaxed_json.h"

using namespace ingot;
using namespace ingot::mgx;

namespace {

Module& module_of(const_migraphx_module_t module) { return *given(module).module; }

migraphx_status refuse_custom_operator(
    const std::source_location& function = std::source_location::current()) {
  const auto refuse = [] {
    fail<UnsupportedError>(
        "Ingot runs no custom operators: build this one from the others, or compute it between two programs");
  };
  return guarded(refuse, function);
}

}  // namespace

migraphx_status migraphx_onnx_options_create(migraphx_onnx_options_t* out) { return create_default(out); }

migraphx_status migraphx_onnx_options_set_input_parameter_shape(migraphx_onnx_options_t options,
                                                                const char* input, size_t* lengths,
                                                                size_t rank) {
  return guarded([&] { given(options).options.sizes[given_text(input)] = sizes_from(lengths, rank); });
}

migraphx_status migraphx_onnx_options_set_dyn_input_parameter_shape(migraphx_onnx_options_t options,
                                                                    const char* input,
                                                                    migraphx_dynamic_dimensions_t ranges) {
  return guarded([&] { given(options).options.ranges[given_text(input)] = ranges_from(ranges); });
}

migraphx_status migraphx_onnx_options_set_default_dim_value(migraphx_onnx_options_t options, size_t size) {
  return guarded([&] { given(options).options.default_size = size_from(size); });
}

migraphx_status migraphx_onnx_options_set_default_dyn_dim_value(migraphx_onnx_options_t options,
                                                                const_migraphx_dynamic_dimension_t range) {
  return guarded([&] { given(options).options.default_range = given(range).range; });
}

migraphx_status migraphx_onnx_options_set_default_loop_iterations(migraphx_onnx_options_t options,
                                                                  int64_t count) {
  return guarded([&] { given(options).options.loops.unknown_trips = count; });
}

migraphx_status migraphx_onnx_options_set_limit_loop_iterations(migraphx_onnx_options_t options,
                                                                int64_t count) {
  return guarded([&] { given(options).options.loops.most_trips = count; });
}

migraphx_status migraphx_onnx_options_set_external_data_path(migraphx_onnx_options_t options,
                                                             const char* folder) {
  return guarded([&] { given(options).options.data_folder = given_text(folder); });
}

migraphx_status migraphx_onnx_options_set_use_debug_symbols(migraphx_onnx_options_t options, bool /*is_on*/) {
  return guarded([&] { given(options); });
}

migraphx_status migraphx_parse_onnx(migraphx_program_t* out, const char* file,
                                    migraphx_onnx_options_t options) {
  return create(out, [&] { return parse_file(given_text(file), given(options).options); });
}

migraphx_status migraphx_parse_onnx_buffer(migraphx_program_t* out, const void* bytes, size_t size,
                                           migraphx_onnx_options_t options) {
  return create(out, [&] {
    return parse_bytes(given_array(static_cast<const std::byte*>(bytes), size), given(options).options);
  });
}

migraphx_status migraphx_get_onnx_operators_size(size_t* out) {
  return answer(out, [] { return onnx_operators().size(); });
}

migraphx_status migraphx_get_onnx_operator_name_at_index(char** out, size_t index) {
  return answer(out, [&] { return const_cast<char*>(item_at(onnx_operators(), index)->c_str()); });
}

migraphx_status migraphx_file_options_create(migraphx_file_options_t* out) { return create_default(out); }

migraphx_status migraphx_file_options_set_file_format(migraphx_file_options_t options, const char* format) {
  return guarded([&] {
    const std::string name = given_text(format);
    if (!is_among(name, "msgpack json"))
      fail<OptionError>("the format is '{}', but must be 'msgpack' or 'json'", name);
    given(options).is_json = name == "json";
  });
}

migraphx_status migraphx_save(migraphx_program_t program, const char* file, migraphx_file_options_t options) {
  return guarded([&] {
    if (given(options).is_json) return write_file(given_text(file), save_json(given(program).program));
    save(given(program).program, given_text(file));
  });
}

migraphx_status migraphx_load(migraphx_program_t* out, const char* file,
                              migraphx_file_options_t /*options*/) {
  return create(out, [&] { return mgx::load(given_text(file), Gpu::current); });
}

migraphx_status migraphx_operation_create(migraphx_operation_t* out, const char* name, const char* attributes,
                                          ...) {
  char* text = nullptr;
  std::va_list values;
  va_start(values, attributes);
  const bool is_formatted = vasprintf(&text, attributes != nullptr ? attributes : "{}", values) >= 0;
  va_end(values);
  const std::unique_ptr<char, void (*)(void*)> owner(is_formatted ? text : nullptr, std::free);
  return create(out, [&] {
    Operation op = {given_text(name), parse_attributes(given_text(owner.get()))};
    require_known(op);
    return op;
  });
}

migraphx_status migraphx_operation_name(char* out, size_t room, migraphx_operation_t operation) {
  return guarded([&] { std::snprintf(&given(out), room, "%s", given(operation).op.name.c_str()); });
}

migraphx_status migraphx_instructions_create(migraphx_instructions_t* out,
                                             const const_migraphx_instruction_t* instructions, size_t count) {
  return create(out, [&] {
    Instructions items;
    for (const auto* each : given_array(instructions, count)) items.push_back(given(each).instruction);
    return items;
  });
}

migraphx_status migraphx_modules_create(migraphx_modules_t* out, migraphx_module_t* modules, size_t count) {
  return create(out, [&] {
    std::vector<const Module*> items;
    for (const auto* each : given_array(modules, count)) items.push_back(&module_of(each));
    return items;
  });
}

migraphx_status migraphx_module_create(migraphx_module_t* out, char* name) {
  return create(out, [&] { return std::make_shared<Module>(given_text(name)); });
}

migraphx_status migraphx_module_print(const_migraphx_module_t module) {
  return guarded([&] { std::cout << to_text(module_of(module)) << std::endl; });
}

migraphx_status migraphx_module_add_parameter(migraphx_instruction_t* out, migraphx_module_t module,
                                              const char* name, const_migraphx_shape_t shape) {
  return create(out, [&] { return module_of(module).add_parameter(given_text(name), given(shape).shape); });
}

migraphx_status migraphx_module_add_literal(migraphx_instruction_t* out, migraphx_module_t module,
                                            const_migraphx_shape_t shape, const char* buffer) {
  return create(out, [&] {
    const Shape& s = given(shape).shape;
    return module_of(module).add_literal(
        located({s.type(), s.lens(), s.strides(), const_cast<char*>(buffer), nullptr}, nullptr));
  });
}

migraphx_status migraphx_module_add_allocation(migraphx_instruction_t* out, migraphx_module_t module,
                                               const_migraphx_shape_t shape) {
  return create(out, [&] {
    const Shape& s = given(shape).shape;
    return module_of(module).add_instruction(
        {"allocate", {{"shape.type", name_of(s.type())}, {"shape.lens", s.lens()}}}, {});
  });
}

migraphx_status migraphx_module_add_instruction(migraphx_instruction_t* out, migraphx_module_t module,
                                                migraphx_operation_t operation,
                                                migraphx_instructions_t operands) {
  return create(
      out, [&] { return module_of(module).add_instruction(given(operation).op, given(operands).items); });
}

migraphx_status migraphx_module_add_instruction_with_mod_args(migraphx_instruction_t* out,
                                                              migraphx_module_t module,
                                                              migraphx_operation_t operation,
                                                              migraphx_instructions_t operands,
                                                              migraphx_modules_t branches) {
  return create(out, [&] {
    return module_of(module).add_instruction(given(operation).op, given(operands).items,
                                             given(branches).items);
  });
}

migraphx_status migraphx_module_add_return(migraphx_instruction_t* out, migraphx_module_t module,
                                           migraphx_instructions_t results) {
  return create(out, [&] { return module_of(module).add_return(given(results).items); });
}

migraphx_status migraphx_program_create(migraphx_program_t* out) { return create_default(out); }

migraphx_status migraphx_program_get_main_module(migraphx_module_t* out, migraphx_program_t program) {
  return answer(out, [&] { return &given(program).main; });
}

migraphx_status migraphx_program_create_module(migraphx_module_t* out, migraphx_program_t program,
                                               const char* name) {
  return answer(out, [&] {
    return &given(program).branches.emplace_back(migraphx_module{std::make_shared<Module>(given_text(name))});
  });
}

migraphx_status migraphx_program_print(const_migraphx_program_t program) {
  return guarded([&] { std::cout << given(program).program.text() << std::endl; });
}

/// Instructions are always in an order that can run, and equality does not depend on it.
migraphx_status migraphx_program_sort(migraphx_program_t program) {
  return guarded([&] { given(program); });
}

migraphx_status migraphx_program_equal(bool* out, const_migraphx_program_t a, const_migraphx_program_t b) {
  return answer(out, [&] { return are_equal(given(a).program, given(b).program); });
}

migraphx_status migraphx_tf_options_create(migraphx_tf_options_t* out) { return create_default(out); }

migraphx_status migraphx_tf_options_set_nhwc(migraphx_tf_options_t options, bool) {
  return guarded([&] { given(options); });
}

migraphx_status migraphx_tf_options_set_input_parameter_shape(migraphx_tf_options_t options, const char*,
                                                              size_t*, size_t) {
  return guarded([&] { given(options); });
}

migraphx_status migraphx_tf_options_set_default_dim_value(migraphx_tf_options_t options, size_t) {
  return guarded([&] { given(options); });
}

migraphx_status migraphx_tf_options_set_output_names(migraphx_tf_options_t options, const char**, size_t) {
  return guarded([&] { given(options); });
}

migraphx_status migraphx_parse_tf(migraphx_program_t*, const char*, migraphx_tf_options_t) {
  return guarded(refuse_tensorflow);
}

migraphx_status migraphx_parse_tf_buffer(migraphx_program_t*, const void*, size_t, migraphx_tf_options_t) {
  return guarded(refuse_tensorflow);
}

migraphx_status migraphx_experimental_custom_op_create(migraphx_experimental_custom_op_t*, void*,
                                                       migraphx_experimental_custom_op_copy,
                                                       migraphx_experimental_custom_op_delete, const char*,
                                                       const char*) {
  return refuse_custom_operator();
}

migraphx_status migraphx_experimental_custom_op_set_compute(migraphx_experimental_custom_op_t,
                                                            migraphx_experimental_custom_op_compute) {
  return refuse_custom_operator();
}

migraphx_status migraphx_experimental_custom_op_set_compute_shape(
    migraphx_experimental_custom_op_t, migraphx_experimental_custom_op_compute_shape) {
  return refuse_custom_operator();
}

migraphx_status migraphx_experimental_custom_op_set_output_alias(
    migraphx_experimental_custom_op_t, migraphx_experimental_custom_op_output_alias) {
  return refuse_custom_operator();
}

migraphx_status migraphx_experimental_custom_op_set_runs_on_offload_target(
    migraphx_experimental_custom_op_t, migraphx_experimental_custom_op_runs_on_offload_target) {
  return refuse_custom_operator();
}

migraphx_status migraphx_experimental_custom_op_register(migraphx_experimental_custom_op_t) {
  return refuse_custom_operator();
}
