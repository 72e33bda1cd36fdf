// The objects behind the C API's handles, and how a call reports its failure.
#pragma once

#include <migraphx/migraphx.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "data/text.h"
#include "program/program.h"

struct migraphx_optimals {
  std::set<std::int64_t> sizes;
};
struct migraphx_dynamic_dimension {
  ingot::mgx::Range range;
};
struct migraphx_dynamic_dimensions {
  std::vector<migraphx_dynamic_dimension> items;
};
struct migraphx_shape {
  ingot::mgx::Shape shape;
};
struct migraphx_shapes {
  std::vector<migraphx_shape> items;
};
struct migraphx_argument {
  /// Over a caller's buffer it counts as on the host, until it is `located`.
  ingot::Tensor tensor;
  migraphx_shape shape;
};
struct migraphx_arguments {
  std::vector<migraphx_argument> items;
};
struct migraphx_program_parameters {
  ingot::mgx::Arguments arguments;
};
struct migraphx_program_parameter_shapes {
  std::vector<std::pair<std::string, migraphx_shape>> items;
};
struct migraphx_trace_info {
  std::size_t index = 0;
  std::string name;
  migraphx_argument result;
};

struct migraphx_operation {
  ingot::mgx::Operation op;
};
struct migraphx_instruction {
  ingot::mgx::InstructionRef instruction;
};
struct migraphx_instructions {
  ingot::mgx::Instructions items;
};
struct migraphx_module {
  std::shared_ptr<ingot::mgx::Module> module;
};
struct migraphx_modules {
  std::vector<const ingot::mgx::Module*> items;
};

struct migraphx_context {
  const ingot::mgx::Program& program;
  std::mutex mutex;
  /// Null until the caller has asked for it.
  std::shared_ptr<void> stream;
};
struct migraphx_program {
  /// The handles that it has lent stay its own.
  migraphx_program& operator=(const migraphx_program& other) {
    program = other.program;
    return *this;
  }

  ingot::mgx::Program program;
  migraphx_module main = {{std::shared_ptr<void>(), &program.main}};
  std::list<migraphx_module> branches;
  mutable migraphx_context context = {program};
};

struct migraphx_target {
  ingot::mgx::Target target;
};
/// It starts as MIGraphX's own does, which callers read through the handle.
struct migraphx_compile_options {
  bool offload_copy = false;
  bool fast_math = true;
  bool exhaustive_tune = false;
  std::int8_t mode = migraphx_compile_mode_balanced;
};
struct migraphx_onnx_options {
  ingot::mgx::ParseOptions options;
};
struct migraphx_file_options {
  bool is_json = false;
};
struct migraphx_quantize_op_names {
  std::set<std::string> names;
};
struct migraphx_quantize_fp8_options {
  std::vector<ingot::mgx::Arguments> samples;
};
struct migraphx_quantize_int8_options : migraphx_quantize_fp8_options {
  std::set<std::string> names;
};
struct migraphx_tf_options {};
struct migraphx_experimental_custom_op {};

namespace ingot::mgx {

/// A failure with a status of its own.
struct Refusal : Error {
  Refusal(migraphx_status code, const std::string& reason) : Error(reason), status(code) {}
  migraphx_status status;
};

/// Reports the exception in flight as a failure of the function.
migraphx_status report_failure(const std::source_location& function);

/// No exception leaves it.
migraphx_status guarded(const auto& work,
                        const std::source_location& function = std::source_location::current()) {
  try {
    work();
    return migraphx_status_success;
  } catch (...) {
    return report_failure(function);
  }
}

template <class Object>
Object& given(Object* pointer) {
  if (pointer == nullptr) throw Refusal(migraphx_status_bad_param, "a pointer or a handle is null");
  return *pointer;
}

inline std::string given_text(const char* text) { return &given(text); }

template <class Item>
std::span<Item> given_array(Item* first, std::size_t count) {
  return {count == 0 ? first : &given(first), count};
}

/// Sets `*out` to what `compute` returns.
template <class Result>
migraphx_status answer(Result* out, const auto& compute,
                       const std::source_location& function = std::source_location::current()) {
  const auto work = [&] {
    Result& place = given(out);
    place = compute();
  };
  return guarded(work, function);
}

/// Sets `*out` to a new object whose member is what `compute` returns.
template <class Object>
migraphx_status create(Object** out, const auto& compute,
                       const std::source_location& function = std::source_location::current()) {
  return answer(out, [&] { return new Object{compute()}; }, function);
}

template <class Object>
migraphx_status create_default(Object** out,
                               const std::source_location& function = std::source_location::current()) {
  return answer(out, [] { return new Object(); }, function);
}

template <class Item>
const Item* item_at(const std::vector<Item>& items, std::size_t index) {
  if (index >= items.size())
    throw Refusal(migraphx_status_bad_param,
                  fmt::format("the index is {}, but there are {} items", index, items.size()));
  return &items[index];
}

/// SIZE_MAX stands for no bound.
std::int64_t size_from(std::size_t size);
Extents sizes_from(const std::size_t* sizes, std::size_t count);
std::vector<Range> ranges_from(const_migraphx_dynamic_dimensions_t ranges);
migraphx_argument argument_of(const Tensor& tensor);

}  // namespace ingot::mgx
