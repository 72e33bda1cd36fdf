// Dynamic dimensions, shapes and arguments.
#include <memory>
#include <vector>

#include "capi/handles.h"
#include "program/files.h"

using namespace ingot;
using namespace ingot::mgx;

namespace {

constexpr int first_type = migraphx_shape_bool_type;

DType type_from(migraphx_shape_datatype_t type) {
  if (type < first_type) fail<UnsupportedError>("Ingot has no shapes of tuples or of packed fp4");
  if (type > migraphx_shape_fp8e5m2fnuz_type)
    throw Refusal(migraphx_status_bad_param, "there is no such element type");
  return type_numbered(type - first_type);
}

const size_t* lend(const Extents& sizes, size_t* count) {
  given(count) = sizes.size();
  return reinterpret_cast<const size_t*>(sizes.data());
}

/// Only its maker knows where a caller's buffer is, and these calls have no target to ask.
Tensor on_host(const_migraphx_argument_t argument) {
  const Tensor& tensor = given(argument).tensor;
  if (!tensor.defined()) throw Refusal(migraphx_status_bad_param, "the argument is empty");
  return located(tensor, nullptr);
}

}  // namespace

migraphx_status migraphx_optimals_create(migraphx_optimals_t* out, const size_t* sizes, size_t count) {
  return create(out, [&] {
    const Extents listed = sizes_from(sizes, count);
    return std::set(listed.begin(), listed.end());
  });
}

migraphx_status migraphx_dynamic_dimension_create_min_max(migraphx_dynamic_dimension_t* out, size_t min,
                                                          size_t max) {
  return create(out, [&] { return Range(size_from(min), size_from(max)); });
}

migraphx_status migraphx_dynamic_dimension_create_min_max_optimals(migraphx_dynamic_dimension_t* out,
                                                                   size_t min, size_t max,
                                                                   migraphx_optimals_t optimals) {
  return create(out, [&] { return Range(size_from(min), size_from(max), given(optimals).sizes); });
}

migraphx_status migraphx_dynamic_dimension_is_fixed(bool* out, const_migraphx_dynamic_dimension_t range) {
  return answer(out, [&] { return given(range).range.is_fixed(); });
}

migraphx_status migraphx_dynamic_dimension_equal(bool* out, const_migraphx_dynamic_dimension_t a,
                                                 const_migraphx_dynamic_dimension_t b) {
  return answer(out, [&] { return given(a).range == given(b).range; });
}

migraphx_status migraphx_dynamic_dimensions_create(migraphx_dynamic_dimensions_t* out,
                                                   const const_migraphx_dynamic_dimension_t* ranges,
                                                   size_t count) {
  return create(out, [&] {
    std::vector<migraphx_dynamic_dimension> items;
    for (const auto* range : given_array(ranges, count)) items.push_back(given(range));
    return items;
  });
}

migraphx_status migraphx_dynamic_dimensions_size(size_t* out, migraphx_dynamic_dimensions_t ranges) {
  return answer(out, [&] { return given(ranges).items.size(); });
}

migraphx_status migraphx_dynamic_dimensions_get(const_migraphx_dynamic_dimension_t* out,
                                                migraphx_dynamic_dimensions_t ranges, size_t index) {
  return answer(out, [&] { return item_at(given(ranges).items, index); });
}

migraphx_status migraphx_shape_create(migraphx_shape_t* out, migraphx_shape_datatype_t type, size_t* lengths,
                                      size_t rank) {
  return create(out, [&] { return Shape(type_from(type), sizes_from(lengths, rank)); });
}

migraphx_status migraphx_shape_create_with_strides(migraphx_shape_t* out, migraphx_shape_datatype_t type,
                                                   size_t* lengths, size_t rank, size_t* strides,
                                                   size_t stride_count) {
  return create(out, [&] {
    return Shape(type_from(type), sizes_from(lengths, rank), sizes_from(strides, stride_count));
  });
}

migraphx_status migraphx_shape_create_scalar(migraphx_shape_t* out, migraphx_shape_datatype_t type) {
  return create(out, [&] { return Shape(type_from(type)); });
}

migraphx_status migraphx_shape_create_dynamic(migraphx_shape_t* out, migraphx_shape_datatype_t type,
                                              migraphx_dynamic_dimensions_t ranges) {
  return create(out, [&] { return Shape::ranged(type_from(type), ranges_from(ranges)); });
}

migraphx_status migraphx_shape_lengths(const size_t** out, size_t* count, const_migraphx_shape_t shape) {
  return answer(out, [&] { return lend(given(shape).shape.lens(), count); });
}

migraphx_status migraphx_shape_strides(const size_t** out, size_t* count, const_migraphx_shape_t shape) {
  return answer(out, [&] { return lend(given(shape).shape.strides(), count); });
}

migraphx_status migraphx_shape_dyn_dims(migraphx_dynamic_dimensions_t* out, const_migraphx_shape_t shape) {
  return create(out, [&] {
    std::vector<migraphx_dynamic_dimension> items;
    for (const Range& range : given(shape).shape.ranges()) items.push_back({range});
    if (items.empty()) fail<InputError>("the shape {} is not dynamic", to_text(shape->shape));
    return items;
  });
}

migraphx_status migraphx_shape_type(migraphx_shape_datatype_t* out, const_migraphx_shape_t shape) {
  return answer(out, [&] {
    return static_cast<migraphx_shape_datatype_t>(number_of(given(shape).shape.type()) + first_type);
  });
}

migraphx_status migraphx_shape_elements(size_t* out, const_migraphx_shape_t shape) {
  return answer(out, [&] { return given(shape).shape.elements(); });
}

migraphx_status migraphx_shape_bytes(size_t* out, const_migraphx_shape_t shape) {
  return answer(out, [&] { return given(shape).shape.bytes(); });
}

migraphx_status migraphx_shape_ndim(size_t* out, const_migraphx_shape_t shape) {
  return answer(out, [&] { return given(shape).shape.rank(); });
}

migraphx_status migraphx_shape_equal(bool* out, const_migraphx_shape_t a, const_migraphx_shape_t b) {
  return answer(out, [&] { return given(a).shape == given(b).shape; });
}

migraphx_status migraphx_shape_standard(bool* out, const_migraphx_shape_t shape) {
  return answer(out, [&] { return given(shape).shape.is_standard(); });
}

migraphx_status migraphx_shape_dynamic(bool* out, const_migraphx_shape_t shape) {
  return answer(out, [&] { return given(shape).shape.is_dynamic(); });
}

migraphx_status migraphx_shape_index(size_t* out, const_migraphx_shape_t shape, size_t number) {
  return answer(out, [&] { return given(shape).shape.offset_of(size_from(number)); });
}

migraphx_status migraphx_shapes_size(size_t* out, migraphx_shapes_t shapes) {
  return answer(out, [&] { return given(shapes).items.size(); });
}

migraphx_status migraphx_shapes_get(const_migraphx_shape_t* out, migraphx_shapes_t shapes, size_t index) {
  return answer(out, [&] { return item_at(given(shapes).items, index); });
}

migraphx_status migraphx_argument_create(migraphx_argument_t* out, const_migraphx_shape_t shape,
                                         void* buffer) {
  return create(out, [&] {
    const Shape& s = given(shape).shape;
    return argument_of(Tensor(s.type(), s.lens(), s.strides(), buffer, nullptr));
  });
}

migraphx_status migraphx_argument_create_empty(migraphx_argument_t* out, const_migraphx_shape_t shape) {
  return create(out, [&] { return argument_of(zero_argument(given(shape).shape)); });
}

migraphx_status migraphx_argument_generate(migraphx_argument_t* out, const_migraphx_shape_t shape,
                                           size_t seed) {
  return create(out, [&] { return argument_of(generate_argument(given(shape).shape, seed)); });
}

migraphx_status migraphx_argument_shape(const_migraphx_shape_t* out, const_migraphx_argument_t argument) {
  return answer(out, [&] { return &given(argument).shape; });
}

migraphx_status migraphx_argument_buffer(char** out, const_migraphx_argument_t argument) {
  return answer(out, [&] { return given(argument).tensor.data_as<char>(); });
}

migraphx_status migraphx_argument_equal(bool* out, const_migraphx_argument_t a, const_migraphx_argument_t b) {
  return answer(out, [&] { return are_equal(on_host(a), on_host(b)); });
}

migraphx_status migraphx_argument_save(const_migraphx_argument_t argument, const char* file) {
  return guarded([&] { save_argument(on_host(argument), given_text(file)); });
}

migraphx_status migraphx_argument_load(migraphx_argument_t* out, const char* file) {
  return create(out, [&] { return argument_of(load_argument(given_text(file))); });
}

migraphx_status migraphx_arguments_size(size_t* out, migraphx_arguments_t arguments) {
  return answer(out, [&] { return given(arguments).items.size(); });
}

migraphx_status migraphx_arguments_get(const_migraphx_argument_t* out, migraphx_arguments_t arguments,
                                       size_t index) {
  return answer(out, [&] { return item_at(given(arguments).items, index); });
}
