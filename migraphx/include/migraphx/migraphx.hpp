// MIGraphX's C++ API, on Ingot: classes over the handles of migraphx.h, whose comments apply here too. A
// failure throws a std::runtime_error that says why. It needs C++14.
#pragma once

#include <migraphx/migraphx.h>

#include <migraphx/api/handle.hpp>
#include <string>
#include <utility>
#include <vector>

// Programs count on MIGraphX's header to bring these.
#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>
#include <iostream>
#include <numeric>

struct CUstream_st;

namespace migraphx {
inline namespace api {

// Shapes and arguments.

struct optimals : handle<migraphx_optimals> {
  using handle::handle;
  optimals(std::initializer_list<size_t> sizes) {
    make_handle(migraphx_optimals_create, sizes.begin(), sizes.size());
  }
};

struct dynamic_dimension : handle<const migraphx_dynamic_dimension> {
  using handle::handle;
  dynamic_dimension(size_t min, size_t max) {
    make_handle(migraphx_dynamic_dimension_create_min_max, min, max);
  }
  dynamic_dimension(size_t min, size_t max, const optimals& likely) {
    make_handle(migraphx_dynamic_dimension_create_min_max_optimals, min, max, likely.get_handle_ptr());
  }

  bool is_fixed() const { return ask<bool>(migraphx_dynamic_dimension_is_fixed); }
  friend bool operator==(const dynamic_dimension& a, const dynamic_dimension& b) {
    return a.ask<bool>(migraphx_dynamic_dimension_equal, b.get_handle_ptr());
  }
  friend bool operator!=(const dynamic_dimension& a, const dynamic_dimension& b) { return !(a == b); }
};

struct dynamic_dimensions : handle<migraphx_dynamic_dimensions>, array_base<dynamic_dimensions> {
  using handle::handle;
  dynamic_dimensions() : dynamic_dimensions(std::vector<dynamic_dimension>()) {}
  template <class... More>
  dynamic_dimensions(const dynamic_dimension& first, const More&... more)
      : dynamic_dimensions(std::vector<dynamic_dimension>{first, more...}) {}
  explicit dynamic_dimensions(const std::vector<dynamic_dimension>& ranges) {
    std::vector<const_migraphx_dynamic_dimension_t> handles;
    for (const dynamic_dimension& range : ranges) handles.push_back(range.get_handle_ptr());
    make_handle(migraphx_dynamic_dimensions_create, handles.data(), handles.size());
  }

  size_t size() const { return ask<size_t>(migraphx_dynamic_dimensions_size); }
  dynamic_dimension operator[](size_t index) const {
    return ask_for_part<const migraphx_dynamic_dimension>(migraphx_dynamic_dimensions_get, index);
  }
};

struct shape : handle<const migraphx_shape> {
  using handle::handle;
  shape() = default;
  shape(const migraphx_shape* borrowed) : handle(borrowed, borrow()) {}
  /// A scalar.
  shape(migraphx_shape_datatype_t type) { make_handle(migraphx_shape_create_scalar, type); }
  shape(migraphx_shape_datatype_t type, std::vector<size_t> lengths) {
    make_handle(migraphx_shape_create, type, lengths.data(), lengths.size());
  }
  shape(migraphx_shape_datatype_t type, std::initializer_list<size_t> lengths)
      : shape(type, std::vector<size_t>(lengths)) {}
  shape(migraphx_shape_datatype_t type, std::vector<size_t> lengths, std::vector<size_t> strides) {
    make_handle(migraphx_shape_create_with_strides, type, lengths.data(), lengths.size(), strides.data(),
                strides.size());
  }
  shape(migraphx_shape_datatype_t type, const dynamic_dimensions& ranges) {
    make_handle(migraphx_shape_create_dynamic, type, ranges.get_handle_ptr());
  }

  std::vector<size_t> lengths() const { return by_axis(migraphx_shape_lengths); }
  std::vector<size_t> strides() const { return by_axis(migraphx_shape_strides); }
  dynamic_dimensions dyn_dims() const {
    return ask_for_new<migraphx_dynamic_dimensions>(migraphx_shape_dyn_dims);
  }
  migraphx_shape_datatype_t type() const { return ask<migraphx_shape_datatype_t>(migraphx_shape_type); }
  size_t ndim() const { return ask<size_t>(migraphx_shape_ndim); }
  size_t elements() const { return ask<size_t>(migraphx_shape_elements); }
  size_t bytes() const { return ask<size_t>(migraphx_shape_bytes); }
  size_t index(size_t number) const { return ask<size_t>(migraphx_shape_index, number); }
  bool standard() const { return ask<bool>(migraphx_shape_standard); }
  bool dynamic() const { return ask<bool>(migraphx_shape_dynamic); }
  friend bool operator==(const shape& a, const shape& b) {
    return a.ask<bool>(migraphx_shape_equal, b.get_handle_ptr());
  }
  friend bool operator!=(const shape& a, const shape& b) { return !(a == b); }

 private:
  std::vector<size_t> by_axis(decltype(&migraphx_shape_lengths) function) const {
    size_t count = 0;
    const size_t* first = result_of_call<const size_t*>(function, &count, get_handle_ptr());
    return std::vector<size_t>(first, first + count);
  }
};

struct shapes : handle<migraphx_shapes>, array_base<shapes> {
  using handle::handle;
  size_t size() const { return ask<size_t>(migraphx_shapes_size); }
  shape operator[](size_t index) const {
    return ask_for_part<const migraphx_shape>(migraphx_shapes_get, index);
  }
};

struct argument : handle<const migraphx_argument> {
  using handle::handle;
  argument() = default;
  argument(const migraphx_argument* borrowed) : handle(borrowed, borrow()) {}
  argument(const shape& s) { make_handle(migraphx_argument_create_empty, s.get_handle_ptr()); }
  argument(const shape& s, void* buffer) {
    make_handle(migraphx_argument_create, s.get_handle_ptr(), buffer);
  }

  static argument generate(const shape& s, size_t seed = 0) {
    return {make<migraphx_argument>(migraphx_argument_generate, s.get_handle_ptr(), seed), own()};
  }
  static argument load_argument(const std::string& file) {
    return {make<migraphx_argument>(migraphx_argument_load, file.c_str()), own()};
  }
  static void save_argument(const argument& saved, const std::string& file) {
    saved.tell(migraphx_argument_save, file.c_str());
  }

  shape get_shape() const { return ask_for_part<const migraphx_shape>(migraphx_argument_shape); }
  char* data() const { return ask<char*>(migraphx_argument_buffer); }
  /// The elements of an argument on the host, in row-major order. `Element` must be their type.
  template <class Element>
  std::vector<Element> as_vector() const {
    const shape s = get_shape();
    const auto* first = reinterpret_cast<const Element*>(data());
    if (s.standard()) return std::vector<Element>(first, first + s.elements());
    std::vector<Element> elements(s.elements());
    for (size_t i = 0; i < elements.size(); ++i) elements[i] = first[s.index(i)];
    return elements;
  }
  friend bool operator==(const argument& a, const argument& b) {
    return a.ask<bool>(migraphx_argument_equal, b.get_handle_ptr());
  }
  friend bool operator!=(const argument& a, const argument& b) { return !(a == b); }
};

struct arguments : handle<migraphx_arguments>, array_base<arguments> {
  using handle::handle;
  size_t size() const { return ask<size_t>(migraphx_arguments_size); }
  argument operator[](size_t index) const {
    return ask_for_part<const migraphx_argument>(migraphx_arguments_get, index);
  }
};

struct program_parameter_shapes : handle<migraphx_program_parameter_shapes> {
  using handle::handle;
  size_t size() const { return ask<size_t>(migraphx_program_parameter_shapes_size); }
  shape operator[](const char* name) const {
    return ask_for_part<const migraphx_shape>(migraphx_program_parameter_shapes_get, name);
  }
  /// They live as long as this object.
  std::vector<const char*> names() const {
    std::vector<const char*> all(size());
    call(migraphx_program_parameter_shapes_names, all.data(), get_handle_ptr());
    return all;
  }
};

struct program_parameters : handle<migraphx_program_parameters> {
  using handle::handle;
  program_parameters() { make_handle(migraphx_program_parameters_create); }
  program_parameters(migraphx_program_parameters* borrowed) : handle(borrowed, borrow()) {}
  program_parameters(std::initializer_list<std::pair<std::string, argument>> named) : program_parameters() {
    for (const auto& each : named) add(each.first.c_str(), each.second);
  }

  void add(const char* name, const argument& value) const {
    tell(migraphx_program_parameters_add, name, value.get_handle_ptr());
  }
};

// Building.

struct operation : handle<migraphx_operation> {
  using handle::handle;
  template <class... Values>
  operation(const char* name, const char* attributes = nullptr, Values... values) {
    make_handle(migraphx_operation_create, name, attributes, values...);
  }

  std::string name() const {
    char letters[256];
    call(migraphx_operation_name, letters, sizeof letters, get_handle_ptr());
    return letters;
  }
};

struct instruction : handle<const migraphx_instruction> {
  using handle::handle;
};

struct instructions : handle<migraphx_instructions> {
  using handle::handle;
  instructions() { make_handle(migraphx_instructions_create, nullptr, 0); }
  template <class... More>
  instructions(const instruction& first, const More&... more) {
    const const_migraphx_instruction_t handles[] = {first.get_handle_ptr(), more.get_handle_ptr()...};
    make_handle(migraphx_instructions_create, handles, 1 + sizeof...(More));
  }
};

struct modules : handle<migraphx_modules> {
  using handle::handle;
  modules() { make_handle(migraphx_modules_create, nullptr, 0); }
  template <class... More>
  modules(const handle<migraphx_module>& first, const More&... more) {
    migraphx_module_t handles[] = {first.get_handle_ptr(), more.get_handle_ptr()...};
    make_handle(migraphx_modules_create, handles, 1 + sizeof...(More));
  }
};

struct module : handle<migraphx_module> {
  using handle::handle;
  module(migraphx_module* borrowed) :handle(borrowed, borrow()) {}

  void print() const { tell(migraphx_module_print); }
  instruction add_parameter(const std::string& name, const shape& s) {
    return add(migraphx_module_add_parameter, name.c_str(), s.get_handle_ptr());
  }
  template <class Element>
  instruction add_literal(const shape& s, Element* buffer) {
    return add(migraphx_module_add_literal, s.get_handle_ptr(), reinterpret_cast<const char*>(buffer));
  }
  instruction add_allocation(const shape& s) {
    return add(migraphx_module_add_allocation, s.get_handle_ptr());
  }
  instruction add_instruction(const operation& op, const instructions& operands) {
    return add(migraphx_module_add_instruction, op.get_handle_ptr(), operands.get_handle_ptr());
  }
  instruction add_instruction(const operation& op, const instructions& operands, const modules& branches) {
    return add(migraphx_module_add_instruction_with_mod_args, op.get_handle_ptr(), operands.get_handle_ptr(),
               branches.get_handle_ptr());
  }
  instruction add_return(const instructions& results) {
    return add(migraphx_module_add_return, results.get_handle_ptr());
  }

 private:
  template <class Function, class... Arguments>
  instruction add(Function function, Arguments... given) {
    return ask_for_new<migraphx_instruction>(function, given...);
  }
};

// Compiling and running.

struct target : handle<migraphx_target> {
  using handle::handle;
  target() = default;
  target(const char* name) { make_handle(migraphx_target_create, name); }
};

struct compile_options : handle<migraphx_compile_options> {
  using handle::handle;
  compile_options() { make_handle(migraphx_compile_options_create); }

  void set_offload_copy(bool is_on = true) { tell(migraphx_compile_options_set_offload_copy, is_on); }
  void set_fast_math(bool is_on = true) { tell(migraphx_compile_options_set_fast_math, is_on); }
  void set_exhaustive_tune_flag(bool is_on = true) {
    tell(migraphx_compile_options_set_exhaustive_tune_flag, is_on);
  }
  void set_compile_mode(int8_t mode) { tell(migraphx_compile_options_set_compile_mode, mode); }
  template <class... Values>
  void set_advance_backend_options(const char* json, Values... values) {
    tell(migraphx_compile_options_set_advance_backend_options, json, values...);
  }
  template <class Value>
  void set_advance_backend_option(const std::string& name, const Value& /*value*/) {
    set_advance_backend_options("{\"%s\": null}", name.c_str());
  }
};

struct context : handle<migraphx_context> {
  using handle::handle;
  void finish() const { tell(migraphx_context_finish); }
  template <class Stream>
  Stream get_queue() const {
    return reinterpret_cast<Stream>(ask<void*>(migraphx_context_get_queue));
  }
};

struct trace_info : handle<migraphx_trace_info> {
  using handle::handle;
  trace_info() { make_handle(migraphx_trace_info_create); }

  size_t get_index() const { return ask<size_t>(migraphx_trace_info_get_index); }
  std::string get_name() const { return ask<const char*>(migraphx_trace_info_get_name); }
  argument get_result() const {
    return ask_for_part<const migraphx_argument>(migraphx_trace_info_get_result);
  }
};

struct program : handle<migraphx_program> {
  using handle::handle;
  program() { make_handle(migraphx_program_create); }

  module get_main_module() const { return ask_for_part<migraphx_module>(migraphx_program_get_main_module); }
  module create_module(const std::string& name) {
    return ask_for_part<migraphx_module>(migraphx_program_create_module, name.c_str());
  }
  context experimental_get_context() const {
    return ask_for_part<migraphx_context>(migraphx_program_experimental_get_context);
  }
  program_parameter_shapes get_parameter_shapes() const {
    return ask_for_new<migraphx_program_parameter_shapes>(migraphx_program_get_parameter_shapes);
  }
  shapes get_output_shapes() const {
    return ask_for_new<migraphx_shapes>(migraphx_program_get_output_shapes);
  }
  void print() const { tell(migraphx_program_print); }
  program sort() {
    tell(migraphx_program_sort);
    return *this;
  }

  void compile(const target& place, const compile_options& options = compile_options()) const {
    tell(migraphx_program_compile, place.get_handle_ptr(), options.get_handle_ptr());
  }
  arguments eval(const program_parameters& parameters) const {
    return ask_for_new<migraphx_arguments>(migraphx_program_run, parameters.get_handle_ptr());
  }
  /// The stream is a hipStream_t or a cudaStream_t.
  template <class Stream>
  arguments run_async(const program_parameters& parameters, Stream* stream) const {
    const char* type = std::is_same<Stream, CUstream_st>::value ? "CUstream_st" : "ihipStream_t";
    return ask_for_new<migraphx_arguments>(migraphx_program_run_async, parameters.get_handle_ptr(), stream,
                                           type);
  }
  /// An exception from `callback(const trace_info&)` stops the run.
  template <class Callback>
  arguments run_trace(const program_parameters& parameters, Callback callback) const {
    const migraphx_trace_callback_t forward = [](migraphx_trace_info_t info, void* data) {
      try {
        // A copy of its own, so that the callback may keep the result.
        trace_info kept;
        handle_traits<migraphx_trace_info>::assign(kept.get_handle_ptr(), info);
        (*static_cast<Callback*>(data))(kept);
      } catch (...) {
        return migraphx_status_unknown_error;
      }
      return migraphx_status_success;
    };
    return ask_for_new<migraphx_arguments>(migraphx_program_run_trace, parameters.get_handle_ptr(), forward,
                                           &callback);
  }

  friend bool operator==(const program& a, const program& b) {
    return a.ask<bool>(migraphx_program_equal, b.get_handle_ptr());
  }
  friend bool operator!=(const program& a, const program& b) { return !(a == b); }
};

// Reading and writing.

struct onnx_options : handle<migraphx_onnx_options> {
  using handle::handle;
  onnx_options() { make_handle(migraphx_onnx_options_create); }

  void set_input_parameter_shape(const std::string& input, std::vector<size_t> lengths) {
    tell(migraphx_onnx_options_set_input_parameter_shape, input.c_str(), lengths.data(), lengths.size());
  }
  void set_dyn_input_parameter_shape(const std::string& input, const dynamic_dimensions& ranges) {
    tell(migraphx_onnx_options_set_dyn_input_parameter_shape, input.c_str(), ranges.get_handle_ptr());
  }
  void set_default_dim_value(unsigned size) { tell(migraphx_onnx_options_set_default_dim_value, size); }
  void set_default_dyn_dim_value(const dynamic_dimension& range) {
    tell(migraphx_onnx_options_set_default_dyn_dim_value, range.get_handle_ptr());
  }
  void set_default_loop_iterations(int64_t count) {
    tell(migraphx_onnx_options_set_default_loop_iterations, count);
  }
  void set_limit_loop_iterations(int64_t count) {
    tell(migraphx_onnx_options_set_limit_loop_iterations, count);
  }
  void set_external_data_path(const std::string& folder) {
    tell(migraphx_onnx_options_set_external_data_path, folder.c_str());
  }
  void set_use_debug_symbols(bool is_on = true) { tell(migraphx_onnx_options_set_use_debug_symbols, is_on); }
};

inline program parse_onnx(const char* file, const onnx_options& options = onnx_options()) {
  return {make<migraphx_program>(migraphx_parse_onnx, file, options.get_handle_ptr()), own()};
}
inline program parse_onnx_buffer(const void* bytes, size_t size,
                                 const onnx_options& options = onnx_options()) {
  return {make<migraphx_program>(migraphx_parse_onnx_buffer, bytes, size, options.get_handle_ptr()), own()};
}
inline program parse_onnx_buffer(const std::string& bytes, const onnx_options& options = onnx_options()) {
  return parse_onnx_buffer(bytes.data(), bytes.size(), options);
}

inline std::vector<std::string> get_onnx_operators() {
  std::vector<std::string> names(result_of_call<size_t>(migraphx_get_onnx_operators_size));
  for (size_t i = 0; i < names.size(); ++i)
    names[i] = result_of_call<char*>(migraphx_get_onnx_operator_name_at_index, i);
  return names;
}

struct file_options : handle<migraphx_file_options> {
  using handle::handle;
  file_options() { make_handle(migraphx_file_options_create); }

  void set_file_format(const char* format) { tell(migraphx_file_options_set_file_format, format); }
};

inline program load(const char* file, const file_options& options = file_options()) {
  return {make<migraphx_program>(migraphx_load, file, options.get_handle_ptr()), own()};
}
inline void save(const program& saved, const char* file, const file_options& options = file_options()) {
  call(migraphx_save, saved.get_handle_ptr(), file, options.get_handle_ptr());
}

// Quantizing.

struct quantize_op_names : handle<migraphx_quantize_op_names> {
  using handle::handle;
  quantize_op_names() { make_handle(migraphx_quantize_op_names_create); }

  void add(const std::string& name) { tell(migraphx_quantize_op_names_add, name.c_str()); }
};

struct quantize_int8_options : handle<migraphx_quantize_int8_options> {
  using handle::handle;
  quantize_int8_options() { make_handle(migraphx_quantize_int8_options_create); }

  void add_op_name(const std::string& name) {
    tell(migraphx_quantize_int8_options_add_op_name, name.c_str());
  }
  void add_calibration_data(const program_parameters& sample) {
    tell(migraphx_quantize_int8_options_add_calibration_data, sample.get_handle_ptr());
  }
};

struct quantize_fp8_options : handle<migraphx_quantize_fp8_options> {
  using handle::handle;
  quantize_fp8_options() { make_handle(migraphx_quantize_fp8_options_create); }

  void add_calibration_data(const program_parameters& sample) {
    tell(migraphx_quantize_fp8_options_add_calibration_data, sample.get_handle_ptr());
  }
};

inline void quantize_fp16(const program& p, const quantize_op_names& names = quantize_op_names()) {
  call(migraphx_quantize_fp16_with_op_names, p.get_handle_ptr(), names.get_handle_ptr());
}
inline void quantize_bf16(const program& p, const quantize_op_names& names = quantize_op_names()) {
  call(migraphx_quantize_bf16_with_op_names, p.get_handle_ptr(), names.get_handle_ptr());
}
inline void quantize_int8(const program& p, const target& place, const quantize_int8_options& options) {
  call(migraphx_quantize_int8, p.get_handle_ptr(), place.get_handle_ptr(), options.get_handle_ptr());
}
inline void quantize_fp8(const program& p, const target& place, const quantize_fp8_options& options) {
  call(migraphx_quantize_fp8, p.get_handle_ptr(), place.get_handle_ptr(), options.get_handle_ptr());
}

// What is refused. A program that mentions these still compiles.

struct tf_options : handle<migraphx_tf_options> {
  using handle::handle;
  tf_options() { make_handle(migraphx_tf_options_create); }

  void set_nhwc(bool is_nhwc = true) { tell(migraphx_tf_options_set_nhwc, is_nhwc); }
  void set_default_dim_value(unsigned size) { tell(migraphx_tf_options_set_default_dim_value, size); }
  void set_input_parameter_shape(const std::string& input, std::vector<size_t> lengths) {
    tell(migraphx_tf_options_set_input_parameter_shape, input.c_str(), lengths.data(), lengths.size());
  }
  void set_output_names(std::vector<const char*> names) {
    tell(migraphx_tf_options_set_output_names, names.data(), names.size());
  }
};

inline program parse_tf(const char* file, const tf_options& options = tf_options()) {
  return {make<migraphx_program>(migraphx_parse_tf, file, options.get_handle_ptr()), own()};
}
inline program parse_tf_buffer(const void* bytes, size_t size, const tf_options& options = tf_options()) {
  return {make<migraphx_program>(migraphx_parse_tf_buffer, bytes, size, options.get_handle_ptr()), own()};
}
inline program parse_tf_buffer(const std::string& bytes, const tf_options& options = tf_options()) {
  return parse_tf_buffer(bytes.data(), bytes.size(), options);
}

struct experimental_custom_op_base {
  virtual ~experimental_custom_op_base() = default;
  virtual std::string name() const = 0;
  virtual shape compute_shape(shapes operands) const = 0;
  virtual argument compute(context place, shape result, arguments operands) const = 0;
  virtual bool runs_on_offload_target() const = 0;
  virtual std::vector<size_t> output_alias(shapes /*operands*/) const { return {}; }
};

struct experimental_custom_op : handle<migraphx_experimental_custom_op> {
  experimental_custom_op(experimental_custom_op_base& op) {
    make_handle(migraphx_experimental_custom_op_create, &op, nullptr, nullptr, "", op.name().c_str());
  }

  void register_op() { tell(migraphx_experimental_custom_op_register); }
};

template <class Operator>
void register_experimental_custom_op(Operator& op) {
  experimental_custom_op(op).register_op();
}

}  // namespace api
}  // namespace migraphx
