// Quantizing, compiling and running.
#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "capi/handles.h"
#include "ingot/device.h"
#include "ingot/log.h"
#include "modules/printing.h"

using namespace ingot;
using namespace ingot::mgx;

namespace {

Arguments located_all(Arguments arguments, const Target& target) {
  const std::shared_ptr<Device> device = device_of(target);
  for (auto& each : arguments) each.second = located(each.second, device);
  return arguments;
}

Arguments arguments_for(const Executable& executable, const_migraphx_program_parameters_t parameters) {
  return located_all(given(parameters).arguments, executable.target);
}

std::vector<migraphx_argument> as_results(const std::vector<Tensor>& tensors) {
  std::vector<migraphx_argument> items;
  for (const Tensor& tensor : tensors) items.push_back(argument_of(tensor));
  return items;
}

void halve(migraphx_program_t program, Precision half, const std::set<std::string>& names) {
  given(program).program.halve(half, names.empty() ? std::set<std::string>{"all"} : names);
}

void calibrate(migraphx_program_t program, Precision precision, const Target& target,
               std::vector<Arguments> samples, const std::set<std::string>& names) {
  for (Arguments& sample : samples) sample = located_all(sample, target);
  given(program).program.quantize(precision, target, samples,
                                  names.empty() ? std::set<std::string>{"convolution", "dot"} : names);
}

std::shared_ptr<void> stream_of(migraphx_context& context) {
  const std::lock_guard lock(context.mutex);
  return context.stream;
}

void finish(const migraphx_context& context) {
  if (const auto device = device_of(context.program.compiled().target)) synchronize_all_streams(*device);
}

}  // namespace

migraphx_status migraphx_quantize_op_names_create(migraphx_quantize_op_names_t* out) {
  return create_default(out);
}

migraphx_status migraphx_quantize_op_names_add(migraphx_quantize_op_names_t names, const char* name) {
  return guarded([&] { given(names).names.insert(given_text(name)); });
}

migraphx_status migraphx_quantize_fp16(migraphx_program_t program) {
  return guarded([&] { halve(program, Precision::fp16, {}); });
}

migraphx_status migraphx_quantize_fp16_with_op_names(migraphx_program_t program,
                                                     migraphx_quantize_op_names_t names) {
  return guarded([&] { halve(program, Precision::fp16, given(names).names); });
}

migraphx_status migraphx_quantize_bf16(migraphx_program_t program) {
  return guarded([&] { halve(program, Precision::bf16, {}); });
}

migraphx_status migraphx_quantize_bf16_with_op_names(migraphx_program_t program,
                                                     migraphx_quantize_op_names_t names) {
  return guarded([&] { halve(program, Precision::bf16, given(names).names); });
}

migraphx_status migraphx_quantize_int8_options_create(migraphx_quantize_int8_options_t* out) {
  return create_default(out);
}

migraphx_status migraphx_quantize_int8_options_add_op_name(migraphx_quantize_int8_options_t options,
                                                           const char* name) {
  return guarded([&] { given(options).names.insert(given_text(name)); });
}

migraphx_status migraphx_quantize_int8_options_add_calibration_data(migraphx_quantize_int8_options_t options,
                                                                    migraphx_program_parameters_t sample) {
  return guarded([&] { given(options).samples.push_back(given(sample).arguments); });
}

migraphx_status migraphx_quantize_int8(migraphx_program_t program, migraphx_target_t target,
                                       migraphx_quantize_int8_options_t options) {
  return guarded([&] {
    calibrate(program, Precision::int8, given(target).target, given(options).samples, given(options).names);
  });
}

migraphx_status migraphx_quantize_fp8_options_create(migraphx_quantize_fp8_options_t* out) {
  return create_default(out);
}

migraphx_status migraphx_quantize_fp8_options_add_calibration_data(migraphx_quantize_fp8_options_t options,
                                                                   migraphx_program_parameters_t sample) {
  return guarded([&] { given(options).samples.push_back(given(sample).arguments); });
}

migraphx_status migraphx_quantize_fp8(migraphx_program_t program, migraphx_target_t target,
                                      migraphx_quantize_fp8_options_t options) {
  return guarded(
      [&] { calibrate(program, Precision::fp8, given(target).target, given(options).samples, {}); });
}

migraphx_status migraphx_target_create(migraphx_target_t* out, const char* name) {
  return create(out, [&] {
    try {
      return get_target(given_text(name), Gpu::current);
    } catch (const OptionError& error) {
      throw Refusal(migraphx_status_unknown_target, error.what());
    }
  });
}

migraphx_status migraphx_compile_options_create(migraphx_compile_options_t* out) {
  return create_default(out);
}

migraphx_status migraphx_compile_options_set_offload_copy(migraphx_compile_options_t options, bool is_on) {
  return guarded([&] { given(options).offload_copy = is_on; });
}

migraphx_status migraphx_compile_options_set_fast_math(migraphx_compile_options_t options, bool is_on) {
  return guarded([&] { given(options).fast_math = is_on; });
}

migraphx_status migraphx_compile_options_set_exhaustive_tune_flag(migraphx_compile_options_t options,
                                                                  bool is_on) {
  return guarded([&] { given(options).exhaustive_tune = is_on; });
}

migraphx_status migraphx_compile_options_set_compile_mode(migraphx_compile_options_t options, int8_t mode) {
  return guarded([&] { given(options).mode = mode; });
}

migraphx_status migraphx_compile_options_set_advance_backend_options(migraphx_compile_options_t options,
                                                                     const char* json, ...) {
  return guarded([&] {
    given(options);
    given(json);
    if (is_logged(LogLevel::info))
      write_log(LogLevel::info, "options for MIGraphX's own backend change nothing");
  });
}

migraphx_status migraphx_program_compile(migraphx_program_t program, migraphx_target_t target,
                                         migraphx_compile_options_t options) {
  return guarded([&] {
    const Tune tune = given(options).exhaustive_tune || options->mode >= migraphx_compile_mode_max
                          ? Tune::exhaustive
                      : options->mode <= migraphx_compile_mode_eager ? Tune::none
                                                                     : Tune::quick;
    given(program).program.compile(given(target).target, {options->offload_copy, tune});
  });
}

migraphx_status migraphx_program_get_parameter_shapes(migraphx_program_parameter_shapes_t* out,
                                                      migraphx_program_t program) {
  return create(out, [&] {
    decltype(migraphx_program_parameter_shapes::items) items;
    for (const auto& [name, shape] : given(program).program.parameters()) items.push_back({name, {shape}});
    return items;
  });
}

migraphx_status migraphx_program_get_output_shapes(migraphx_shapes_t* out, migraphx_program_t program) {
  return create(out, [&] {
    std::vector<migraphx_shape> items;
    for (const Shape& shape : given(program).program.output_shapes()) items.push_back({shape});
    return items;
  });
}

migraphx_status migraphx_program_parameter_shapes_size(size_t* out,
                                                       migraphx_program_parameter_shapes_t shapes) {
  return answer(out, [&] { return given(shapes).items.size(); });
}

migraphx_status migraphx_program_parameter_shapes_get(const_migraphx_shape_t* out,
                                                      migraphx_program_parameter_shapes_t shapes,
                                                      const char* name) {
  return answer(out, [&] {
    const std::string wanted = given_text(name);
    for (const auto& each : given(shapes).items) {
      if (each.first == wanted) return &each.second;
    }
    fail<InputError>("there is no parameter '{}'", wanted);
  });
}

migraphx_status migraphx_program_parameter_shapes_names(const char** out,
                                                        migraphx_program_parameter_shapes_t shapes) {
  return guarded([&] {
    const auto& items = given(shapes).items;
    std::ranges::transform(items, given_array(out, items.size()).begin(),
                           [](const auto& each) { return each.first.c_str(); });
  });
}

migraphx_status migraphx_program_parameters_create(migraphx_program_parameters_t* out) {
  return create_default(out);
}

migraphx_status migraphx_program_parameters_add(migraphx_program_parameters_t parameters, const char* name,
                                                const_migraphx_argument_t argument) {
  return guarded([&] { given(parameters).arguments[given_text(name)] = given(argument).tensor; });
}

migraphx_status migraphx_program_run(migraphx_arguments_t* out, migraphx_program_t program,
                                     migraphx_program_parameters_t parameters) {
  return create(out, [&] {
    given(parameters);
    const Executable& executable = given(program).program.compiled();
    const std::shared_ptr<void> stream = stream_of(program->context);
    const auto handle = stream ? std::optional(reinterpret_cast<std::uintptr_t>(stream.get())) : std::nullopt;
    const std::vector<Tensor> results = executable.run(arguments_for(executable, parameters), handle);
    if (stream) finish(program->context);
    return as_results(results);
  });
}

migraphx_status migraphx_program_run_async(migraphx_arguments_t* out, migraphx_program_t program,
                                           migraphx_program_parameters_t parameters, void* stream,
                                           const char* stream_type) {
  return create(out, [&] {
    given(parameters);
    require_stream_type(given_text(stream_type));
    const Executable& executable = given(program).program.compiled();
    return as_results(
        executable.run(arguments_for(executable, parameters), reinterpret_cast<std::uintptr_t>(stream)));
  });
}

migraphx_status migraphx_program_run_trace(migraphx_arguments_t* out, migraphx_program_t program,
                                           migraphx_program_parameters_t parameters,
                                           migraphx_trace_callback_t callback, void* data) {
  return create(out, [&] {
    given(parameters);
    given(callback);
    const auto observe = [&](std::size_t position, const Instruction& instruction, const Tensor& result) {
      migraphx_trace_info info = {position, to_text(instruction.op), argument_of(result)};
      if (const migraphx_status status = callback(&info, data); status != migraphx_status_success)
        throw Refusal(status, fmt::format("the callback failed at instruction {}", position));
    };
    const mgx::Program& traced = given(program).program;
    return as_results(traced.trace(arguments_for(traced.compiled(), parameters), observe));
  });
}

migraphx_status migraphx_trace_info_create(migraphx_trace_info_t* out) { return create_default(out); }

migraphx_status migraphx_trace_info_get_index(size_t* out, const_migraphx_trace_info_t info) {
  return answer(out, [&] { return given(info).index; });
}

migraphx_status migraphx_trace_info_get_name(const char** out, const_migraphx_trace_info_t info) {
  return answer(out, [&] { return given(info).name.c_str(); });
}

migraphx_status migraphx_trace_info_get_result(const_migraphx_argument_t* out,
                                               const_migraphx_trace_info_t info) {
  return answer(out, [&] { return &given(info).result; });
}

migraphx_status migraphx_program_experimental_get_context(migraphx_context_t* out,
                                                          const_migraphx_program_t program) {
  return answer(out, [&] { return &given(program).context; });
}

migraphx_status migraphx_context_finish(const_migraphx_context_t context) {
  return guarded([&] { finish(given(context)); });
}

migraphx_status migraphx_context_get_queue(void** out, migraphx_context_t context) {
  return answer(out, [&] {
    const std::shared_ptr<Device> device = device_of(given(context).program.compiled().target);
    if (!device) fail<UnsupportedError>("the program runs on the host, so it has no stream");
    const std::lock_guard lock(context->mutex);
    if (!context->stream) context->stream = open_stream(device);
    return context->stream.get();
  });
}
