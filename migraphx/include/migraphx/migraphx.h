/* MIGraphX's C API, on Ingot. See docs/guide/migraphx.md.
 *
 * A call gives its result through its first parameter. The caller destroys each handle that it is given, but
 * for those that are const, which live as long as their owner, and a program's modules and context. A call
 * that fails says why on standard error. */
#ifndef INGOT_MIGRAPHX_H
#define INGOT_MIGRAPHX_H

#include <migraphx/api/export.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  migraphx_status_success = 0,
  migraphx_status_bad_param = 1,
  migraphx_status_unknown_target = 3,
  migraphx_status_unknown_error = 4
} migraphx_status;

/* No shape can be made of the first two. */
typedef enum {
  migraphx_shape_tuple_type = 0,
  migraphx_shape_fp4x2_type = 1,
  migraphx_shape_bool_type = 2,
  migraphx_shape_half_type = 3,
  migraphx_shape_float_type = 4,
  migraphx_shape_double_type = 5,
  migraphx_shape_uint8_type = 6,
  migraphx_shape_int8_type = 7,
  migraphx_shape_uint16_type = 8,
  migraphx_shape_int16_type = 9,
  migraphx_shape_int32_type = 10,
  migraphx_shape_int64_type = 11,
  migraphx_shape_uint32_type = 12,
  migraphx_shape_uint64_type = 13,
  migraphx_shape_fp8e4m3fnuz_type = 14,
  migraphx_shape_fp8e4m3fn_type = 15,
  migraphx_shape_fp8e5m2_type = 16,
  migraphx_shape_bf16_type = 17,
  migraphx_shape_fp8e5m2fnuz_type = 18
} migraphx_shape_datatype_t;

/* How long to tune: not at all, briefly, or exhaustively. */
typedef enum {
  migraphx_compile_mode_eager = 0,
  migraphx_compile_mode_balanced = 50,
  migraphx_compile_mode_max = 100
} migraphx_compile_mode;

/* Why the thread's last call that failed did so. This function is Ingot's own. */
MIGRAPHX_C_EXPORT const char* ingot_migraphx_last_error(void);

#define INGOT_MIGRAPHX_CALL MIGRAPHX_C_EXPORT migraphx_status

/* Each X(name) has a handle migraphx_NAME_t, with migraphx_NAME_destroy and migraphx_NAME_assign_to. */
/* clang-format off */
#define INGOT_MIGRAPHX_OWNED_HANDLES(X)                                                                   \
  X(optimals) X(dynamic_dimension) X(dynamic_dimensions) X(shape) X(shapes) X(argument) X(arguments)      \
  X(target) X(program) X(program_parameters) X(program_parameter_shapes) X(trace_info) X(operation)       \
  X(instruction) X(instructions) X(modules) X(onnx_options) X(tf_options) X(file_options)                 \
  X(compile_options) X(quantize_op_names) X(quantize_int8_options) X(quantize_fp8_options)                \
  X(experimental_custom_op)
/* clang-format on */

#define INGOT_MIGRAPHX_HANDLE(name)                    \
  typedef struct migraphx_##name* migraphx_##name##_t; \
  typedef const struct migraphx_##name* const_migraphx_##name##_t;
#define INGOT_MIGRAPHX_LIFETIME(name)                                        \
  INGOT_MIGRAPHX_CALL migraphx_##name##_destroy(migraphx_##name##_t handle); \
  INGOT_MIGRAPHX_CALL migraphx_##name##_assign_to(migraphx_##name##_t to, const_migraphx_##name##_t from);

INGOT_MIGRAPHX_HANDLE(module)
INGOT_MIGRAPHX_HANDLE(context)
INGOT_MIGRAPHX_OWNED_HANDLES(INGOT_MIGRAPHX_HANDLE)
INGOT_MIGRAPHX_OWNED_HANDLES(INGOT_MIGRAPHX_LIFETIME)

/* Dynamic dimensions: inclusive ranges, which are not enforced. */

INGOT_MIGRAPHX_CALL migraphx_optimals_create(migraphx_optimals_t* out, const size_t* sizes, size_t count);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimension_create_min_max(migraphx_dynamic_dimension_t* out, size_t min,
                                                              size_t max);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimension_create_min_max_optimals(migraphx_dynamic_dimension_t* out,
                                                                       size_t min, size_t max,
                                                                       migraphx_optimals_t optimals);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimension_is_fixed(bool* out, const_migraphx_dynamic_dimension_t range);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimension_equal(bool* out, const_migraphx_dynamic_dimension_t a,
                                                     const_migraphx_dynamic_dimension_t b);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimensions_create(migraphx_dynamic_dimensions_t* out,
                                                       const const_migraphx_dynamic_dimension_t* ranges,
                                                       size_t count);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimensions_size(size_t* out, migraphx_dynamic_dimensions_t ranges);
INGOT_MIGRAPHX_CALL migraphx_dynamic_dimensions_get(const_migraphx_dynamic_dimension_t* out,
                                                    migraphx_dynamic_dimensions_t ranges, size_t index);

/* Shapes. Strides count elements, and a scalar has one axis of length 1 and stride 0. A dynamic shape has
 * lengths too, for sizing buffers. */

INGOT_MIGRAPHX_CALL migraphx_shape_create(migraphx_shape_t* out, migraphx_shape_datatype_t type,
                                          size_t* lengths, size_t rank);
INGOT_MIGRAPHX_CALL migraphx_shape_create_with_strides(migraphx_shape_t* out, migraphx_shape_datatype_t type,
                                                       size_t* lengths, size_t rank, size_t* strides,
                                                       size_t stride_count);
INGOT_MIGRAPHX_CALL migraphx_shape_create_scalar(migraphx_shape_t* out, migraphx_shape_datatype_t type);
INGOT_MIGRAPHX_CALL migraphx_shape_create_dynamic(migraphx_shape_t* out, migraphx_shape_datatype_t type,
                                                  migraphx_dynamic_dimensions_t ranges);
INGOT_MIGRAPHX_CALL migraphx_shape_lengths(const size_t** out, size_t* count, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_strides(const size_t** out, size_t* count, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_dyn_dims(migraphx_dynamic_dimensions_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_type(migraphx_shape_datatype_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_elements(size_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_bytes(size_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_ndim(size_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_equal(bool* out, const_migraphx_shape_t a, const_migraphx_shape_t b);
INGOT_MIGRAPHX_CALL migraphx_shape_standard(bool* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_shape_dynamic(bool* out, const_migraphx_shape_t shape);
/* Where the element that has this number in row-major order lies. */
INGOT_MIGRAPHX_CALL migraphx_shape_index(size_t* out, const_migraphx_shape_t shape, size_t number);
INGOT_MIGRAPHX_CALL migraphx_shapes_size(size_t* out, migraphx_shapes_t shapes);
INGOT_MIGRAPHX_CALL migraphx_shapes_get(const_migraphx_shape_t* out, migraphx_shapes_t shapes, size_t index);

/* Arguments. */

/* The buffer stays the caller's. To run or calibrate, it may be on the host or the device. */
INGOT_MIGRAPHX_CALL migraphx_argument_create(migraphx_argument_t* out, const_migraphx_shape_t shape,
                                             void* buffer);
INGOT_MIGRAPHX_CALL migraphx_argument_create_empty(migraphx_argument_t* out, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_argument_generate(migraphx_argument_t* out, const_migraphx_shape_t shape,
                                               size_t seed);
INGOT_MIGRAPHX_CALL migraphx_argument_shape(const_migraphx_shape_t* out, const_migraphx_argument_t argument);
INGOT_MIGRAPHX_CALL migraphx_argument_buffer(char** out, const_migraphx_argument_t argument);
INGOT_MIGRAPHX_CALL migraphx_argument_equal(bool* out, const_migraphx_argument_t a,
                                            const_migraphx_argument_t b);
INGOT_MIGRAPHX_CALL migraphx_argument_save(const_migraphx_argument_t argument, const char* file);
INGOT_MIGRAPHX_CALL migraphx_argument_load(migraphx_argument_t* out, const char* file);
INGOT_MIGRAPHX_CALL migraphx_arguments_size(size_t* out, migraphx_arguments_t arguments);
INGOT_MIGRAPHX_CALL migraphx_arguments_get(const_migraphx_argument_t* out, migraphx_arguments_t arguments,
                                           size_t index);

/* Reading ONNX. */

INGOT_MIGRAPHX_CALL migraphx_onnx_options_create(migraphx_onnx_options_t* out);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_input_parameter_shape(migraphx_onnx_options_t options,
                                                                    const char* input, size_t* lengths,
                                                                    size_t rank);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_dyn_input_parameter_shape(migraphx_onnx_options_t options,
                                                                        const char* input,
                                                                        migraphx_dynamic_dimensions_t ranges);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_default_dim_value(migraphx_onnx_options_t options, size_t size);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_default_dyn_dim_value(migraphx_onnx_options_t options,
                                                                    const_migraphx_dynamic_dimension_t range);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_default_loop_iterations(migraphx_onnx_options_t options,
                                                                      int64_t count);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_limit_loop_iterations(migraphx_onnx_options_t options,
                                                                    int64_t count);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_external_data_path(migraphx_onnx_options_t options,
                                                                 const char* folder);
INGOT_MIGRAPHX_CALL migraphx_onnx_options_set_use_debug_symbols(migraphx_onnx_options_t options, bool is_on);
INGOT_MIGRAPHX_CALL migraphx_parse_onnx(migraphx_program_t* out, const char* file,
                                        migraphx_onnx_options_t options);
INGOT_MIGRAPHX_CALL migraphx_parse_onnx_buffer(migraphx_program_t* out, const void* bytes, size_t size,
                                               migraphx_onnx_options_t options);
INGOT_MIGRAPHX_CALL migraphx_get_onnx_operators_size(size_t* out);
/* The name belongs to the library. */
INGOT_MIGRAPHX_CALL migraphx_get_onnx_operator_name_at_index(char** out, size_t index);

/* Building. */

/* `attributes` is null, or a format for printf that gives JSON in which words need no quotes. */
INGOT_MIGRAPHX_CALL migraphx_operation_create(migraphx_operation_t* out, const char* name,
                                              const char* attributes, ...);
INGOT_MIGRAPHX_CALL migraphx_operation_name(char* out, size_t room, migraphx_operation_t operation);
INGOT_MIGRAPHX_CALL migraphx_instructions_create(migraphx_instructions_t* out,
                                                 const const_migraphx_instruction_t* instructions,
                                                 size_t count);
INGOT_MIGRAPHX_CALL migraphx_modules_create(migraphx_modules_t* out, migraphx_module_t* modules,
                                            size_t count);
/* A module of no program, which is never freed. */
INGOT_MIGRAPHX_CALL migraphx_module_create(migraphx_module_t* out, char* name);
INGOT_MIGRAPHX_CALL migraphx_module_print(const_migraphx_module_t module);
INGOT_MIGRAPHX_CALL migraphx_module_add_parameter(migraphx_instruction_t* out, migraphx_module_t module,
                                                  const char* name, const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_module_add_literal(migraphx_instruction_t* out, migraphx_module_t module,
                                                const_migraphx_shape_t shape, const char* buffer);
INGOT_MIGRAPHX_CALL migraphx_module_add_allocation(migraphx_instruction_t* out, migraphx_module_t module,
                                                   const_migraphx_shape_t shape);
INGOT_MIGRAPHX_CALL migraphx_module_add_instruction(migraphx_instruction_t* out, migraphx_module_t module,
                                                    migraphx_operation_t operation,
                                                    migraphx_instructions_t operands);
INGOT_MIGRAPHX_CALL migraphx_module_add_instruction_with_mod_args(migraphx_instruction_t* out,
                                                                  migraphx_module_t module,
                                                                  migraphx_operation_t operation,
                                                                  migraphx_instructions_t operands,
                                                                  migraphx_modules_t branches);
INGOT_MIGRAPHX_CALL migraphx_module_add_return(migraphx_instruction_t* out, migraphx_module_t module,
                                               migraphx_instructions_t results);
INGOT_MIGRAPHX_CALL migraphx_program_create(migraphx_program_t* out);
INGOT_MIGRAPHX_CALL migraphx_program_get_main_module(migraphx_module_t* out, migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_program_create_module(migraphx_module_t* out, migraphx_program_t program,
                                                   const char* name);
INGOT_MIGRAPHX_CALL migraphx_program_print(const_migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_program_sort(migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_program_equal(bool* out, const_migraphx_program_t a, const_migraphx_program_t b);

/* Quantizing, in place and before compiling. */

INGOT_MIGRAPHX_CALL migraphx_quantize_op_names_create(migraphx_quantize_op_names_t* out);
INGOT_MIGRAPHX_CALL migraphx_quantize_op_names_add(migraphx_quantize_op_names_t names, const char* name);
INGOT_MIGRAPHX_CALL migraphx_quantize_fp16(migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_quantize_fp16_with_op_names(migraphx_program_t program,
                                                         migraphx_quantize_op_names_t names);
INGOT_MIGRAPHX_CALL migraphx_quantize_bf16(migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_quantize_bf16_with_op_names(migraphx_program_t program,
                                                         migraphx_quantize_op_names_t names);
INGOT_MIGRAPHX_CALL migraphx_quantize_int8_options_create(migraphx_quantize_int8_options_t* out);
INGOT_MIGRAPHX_CALL migraphx_quantize_int8_options_add_op_name(migraphx_quantize_int8_options_t options,
                                                               const char* name);
/* The sample's buffers are read when the program is quantized. */
INGOT_MIGRAPHX_CALL migraphx_quantize_int8_options_add_calibration_data(
    migraphx_quantize_int8_options_t options, migraphx_program_parameters_t sample);
INGOT_MIGRAPHX_CALL migraphx_quantize_int8(migraphx_program_t program, migraphx_target_t target,
                                           migraphx_quantize_int8_options_t options);
INGOT_MIGRAPHX_CALL migraphx_quantize_fp8_options_create(migraphx_quantize_fp8_options_t* out);
INGOT_MIGRAPHX_CALL migraphx_quantize_fp8_options_add_calibration_data(
    migraphx_quantize_fp8_options_t options, migraphx_program_parameters_t sample);
INGOT_MIGRAPHX_CALL migraphx_quantize_fp8(migraphx_program_t program, migraphx_target_t target,
                                          migraphx_quantize_fp8_options_t options);

/* Compiling. */

/* "cpu", "ref", or "gpu", which is the thread's current one. */
INGOT_MIGRAPHX_CALL migraphx_target_create(migraphx_target_t* out, const char* name);
INGOT_MIGRAPHX_CALL migraphx_compile_options_create(migraphx_compile_options_t* out);
/* Without it, "gpu" adds a parameter main:#output_N for each output's buffer. */
INGOT_MIGRAPHX_CALL migraphx_compile_options_set_offload_copy(migraphx_compile_options_t options, bool is_on);
INGOT_MIGRAPHX_CALL migraphx_compile_options_set_fast_math(migraphx_compile_options_t options, bool is_on);
INGOT_MIGRAPHX_CALL migraphx_compile_options_set_exhaustive_tune_flag(migraphx_compile_options_t options,
                                                                      bool is_on);
INGOT_MIGRAPHX_CALL migraphx_compile_options_set_compile_mode(migraphx_compile_options_t options,
                                                              int8_t mode);
/* Hints for MIGraphX's own kernels, which change nothing here. */
INGOT_MIGRAPHX_CALL migraphx_compile_options_set_advance_backend_options(migraphx_compile_options_t options,
                                                                         const char* json, ...);
INGOT_MIGRAPHX_CALL migraphx_program_compile(migraphx_program_t program, migraphx_target_t target,
                                             migraphx_compile_options_t options);

/* Running. Many threads may run one program. */

INGOT_MIGRAPHX_CALL migraphx_program_get_parameter_shapes(migraphx_program_parameter_shapes_t* out,
                                                          migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_program_get_output_shapes(migraphx_shapes_t* out, migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_program_parameter_shapes_size(size_t* out,
                                                           migraphx_program_parameter_shapes_t shapes);
INGOT_MIGRAPHX_CALL migraphx_program_parameter_shapes_get(const_migraphx_shape_t* out,
                                                          migraphx_program_parameter_shapes_t shapes,
                                                          const char* name);
/* `out` has room for every name. */
INGOT_MIGRAPHX_CALL migraphx_program_parameter_shapes_names(const char** out,
                                                            migraphx_program_parameter_shapes_t shapes);
INGOT_MIGRAPHX_CALL migraphx_program_parameters_create(migraphx_program_parameters_t* out);
INGOT_MIGRAPHX_CALL migraphx_program_parameters_add(migraphx_program_parameters_t parameters,
                                                    const char* name, const_migraphx_argument_t argument);
/* Waits for the results. */
INGOT_MIGRAPHX_CALL migraphx_program_run(migraphx_arguments_t* out, migraphx_program_t program,
                                         migraphx_program_parameters_t parameters);
/* `stream_type` is "ihipStream_t" or "CUstream_st". */
INGOT_MIGRAPHX_CALL migraphx_program_run_async(migraphx_arguments_t* out, migraphx_program_t program,
                                               migraphx_program_parameters_t parameters, void* stream,
                                               const char* stream_type);
INGOT_MIGRAPHX_CALL migraphx_program_experimental_get_context(migraphx_context_t* out,
                                                              const_migraphx_program_t program);
INGOT_MIGRAPHX_CALL migraphx_context_finish(const_migraphx_context_t context);
/* A stream, on which migraphx_program_run works from then on. */
INGOT_MIGRAPHX_CALL migraphx_context_get_queue(void** out, migraphx_context_t context);

/* Tracing: a call for each instruction that computes, with its result on the host. */

typedef migraphx_status (*migraphx_trace_callback_t)(migraphx_trace_info_t info, void* data);
INGOT_MIGRAPHX_CALL migraphx_program_run_trace(migraphx_arguments_t* out, migraphx_program_t program,
                                               migraphx_program_parameters_t parameters,
                                               migraphx_trace_callback_t callback, void* data);
INGOT_MIGRAPHX_CALL migraphx_trace_info_create(migraphx_trace_info_t* out);
INGOT_MIGRAPHX_CALL migraphx_trace_info_get_index(size_t* out, const_migraphx_trace_info_t info);
INGOT_MIGRAPHX_CALL migraphx_trace_info_get_name(const char** out, const_migraphx_trace_info_t info);
INGOT_MIGRAPHX_CALL migraphx_trace_info_get_result(const_migraphx_argument_t* out,
                                                   const_migraphx_trace_info_t info);

/* Files, in Ingot's own format. Those that MIGraphX wrote are refused. */

INGOT_MIGRAPHX_CALL migraphx_file_options_create(migraphx_file_options_t* out);
/* "msgpack" or "json". */
INGOT_MIGRAPHX_CALL migraphx_file_options_set_file_format(migraphx_file_options_t options,
                                                          const char* format);
INGOT_MIGRAPHX_CALL migraphx_save(migraphx_program_t program, const char* file,
                                  migraphx_file_options_t options);
INGOT_MIGRAPHX_CALL migraphx_load(migraphx_program_t* out, const char* file, migraphx_file_options_t options);

/* TensorFlow. Options may be set, but parsing is refused. */

INGOT_MIGRAPHX_CALL migraphx_tf_options_create(migraphx_tf_options_t* out);
INGOT_MIGRAPHX_CALL migraphx_tf_options_set_nhwc(migraphx_tf_options_t options, bool is_nhwc);
INGOT_MIGRAPHX_CALL migraphx_tf_options_set_input_parameter_shape(migraphx_tf_options_t options,
                                                                  const char* input, size_t* lengths,
                                                                  size_t rank);
INGOT_MIGRAPHX_CALL migraphx_tf_options_set_default_dim_value(migraphx_tf_options_t options, size_t size);
INGOT_MIGRAPHX_CALL migraphx_tf_options_set_output_names(migraphx_tf_options_t options, const char** names,
                                                         size_t count);
INGOT_MIGRAPHX_CALL migraphx_parse_tf(migraphx_program_t* out, const char* file,
                                      migraphx_tf_options_t options);
INGOT_MIGRAPHX_CALL migraphx_parse_tf_buffer(migraphx_program_t* out, const void* bytes, size_t size,
                                             migraphx_tf_options_t options);

/* Custom operators, which are refused. */

typedef migraphx_status (*migraphx_experimental_custom_op_copy)(void** out, void* object);
typedef migraphx_status (*migraphx_experimental_custom_op_delete)(void* object);
typedef migraphx_status (*migraphx_experimental_custom_op_compute)(migraphx_argument_t out, void* object,
                                                                   char* message, size_t room,
                                                                   migraphx_context_t context,
                                                                   migraphx_shape_t result,
                                                                   migraphx_arguments_t operands);
typedef migraphx_status (*migraphx_experimental_custom_op_compute_shape)(migraphx_shape_t out, void* object,
                                                                         char* message, size_t room,
                                                                         migraphx_shapes_t operands);
typedef migraphx_status (*migraphx_experimental_custom_op_output_alias)(size_t* out, size_t* count,
                                                                        void* object, char* message,
                                                                        size_t room,
                                                                        migraphx_shapes_t operands);
typedef migraphx_status (*migraphx_experimental_custom_op_runs_on_offload_target)(bool* out, void* object,
                                                                                  char* message, size_t room);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_create(migraphx_experimental_custom_op_t* out,
                                                           void* object,
                                                           migraphx_experimental_custom_op_copy copy,
                                                           migraphx_experimental_custom_op_delete destroy,
                                                           const char* type_name, const char* name);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_set_compute(
    migraphx_experimental_custom_op_t op, migraphx_experimental_custom_op_compute function);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_set_compute_shape(
    migraphx_experimental_custom_op_t op, migraphx_experimental_custom_op_compute_shape function);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_set_output_alias(
    migraphx_experimental_custom_op_t op, migraphx_experimental_custom_op_output_alias function);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_set_runs_on_offload_target(
    migraphx_experimental_custom_op_t op, migraphx_experimental_custom_op_runs_on_offload_target function);
INGOT_MIGRAPHX_CALL migraphx_experimental_custom_op_register(migraphx_experimental_custom_op_t op);

#ifdef __cplusplus
}
#endif

#endif
