#include "data/shape.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>

#include "data/text.h"

namespace ingot::mgx {
namespace {

struct TypeNames {
  DType type;
  const char* name;
  const char* in_cpp;
};

constexpr std::array<TypeNames, 17> types = {{
    {DType::boolean, "bool_type", "bool"},
    {DType::f16, "half_type", "half"},
    {DType::f32, "float_type", "float"},
    {DType::f64, "double_type", "double"},
    {DType::u8, "uint8_type", "uint8_t"},
    {DType::i8, "int8_type", "int8_t"},
    {DType::u16, "uint16_type", "uint16_t"},
    {DType::i16, "int16_type", "int16_t"},
    {DType::i32, "int32_type", "int32_t"},
    {DType::i64, "int64_type", "int64_t"},
    {DType::u32, "uint32_type", "uint32_t"},
    {DType::u64, "uint64_type", "uint64_t"},
    {DType::f8e4m3fnuz, "fp8e4m3fnuz_type", "migraphx::fp8::fp8e4m3fnuz"},
    {DType::f8e4m3fn, "fp8e4m3fn_type", "migraphx::fp8::fp8e4m3fn"},
    {DType::f8e5m2, "fp8e5m2_type", "migraphx::fp8::fp8e5m2"},
    {DType::bf16, "bf16_type", "bf16"},
    {DType::f8e5m2fnuz, "fp8e5m2fnuz_type", "migraphx::fp8::fp8e5m2fnuz"},
}};

std::string all_names() {
  return joined(types, ", ", [](const TypeNames& each) { return each.name; });
}

/// a * b + c
std::int64_t checked(std::int64_t a, std::int64_t b, std::int64_t c = 0) {
  if (__builtin_mul_overflow(a, b, &a) || __builtin_add_overflow(a, c, &a))
    fail<InputError>("a shape is too large: its size does not fit in 63 bits");
  return a;
}

}  // namespace

DType type_numbered(std::int64_t number) {
  if (number < 0 || number >= std::ssize(types))
    fail<OptionError>("the type is number {}, but must be one of {}", number, all_names());
  return types[number].type;
}

int number_of(DType type) {
  const auto found = std::ranges::find(types, type, &TypeNames::type);
  if (found == types.end()) fail<UnsupportedError>("MIGraphX has no type for {}", to_string(type));
  return static_cast<int>(found - types.begin());
}

DType type_named(std::string_view name) {
  for (const TypeNames& each : types) {
    if (name == each.name || name == each.in_cpp || name == to_string(each.type)) return each.type;
  }
  if (const std::optional<DType> narrow = dtype_from_name(name)) return *narrow;
  fail<OptionError>("the type is '{}', but must be one of {}", name, all_names());
}

std::string name_of(DType type) {
  const auto found = std::ranges::find(types, type, &TypeNames::type);
  return found != types.end() ? found->name : to_string(type);
}

bool is_fp8(DType type) { return is_float(type) && bits_of(type) == 8 && type != DType::f8e8m0; }

Range::Range(std::int64_t least, std::int64_t most, std::set<std::int64_t> likely)
    : min(least), max(most), optimals(std::move(likely)) {
  if (min < 0 || min > max)
    fail<OptionError>("a dynamic dimension is {} to {}, but needs 0 <= min <= max", min, max);
}

Shape::Shape(DType type, Extents lens, Extents strides)
    : type_(type), lens_(std::move(lens)), strides_(std::move(strides)) {
  if (std::ranges::any_of(lens_, [](std::int64_t size) { return size < 0; }))
    fail<InputError>("lens are [{}], but none may be negative", joined(lens_));
  if (!strides_.empty() && strides_.size() != lens_.size())
    fail<InputError>("lens are [{}], but strides are [{}]", joined(lens_), joined(strides_));
  if (lens_.empty()) {
    lens_ = {1};
    strides_ = {0};
  }
  elements();
  if (strides_.empty()) strides_ = row_major_strides(lens_);
}

Shape Shape::ranged(DType type, std::vector<Range> ranges) {
  Extents lens;
  for (const Range& axis : ranges)
    lens.push_back(axis.max == unbounded ? std::max<std::int64_t>(axis.min, 1) : axis.max);
  Shape shape(type, std::move(lens));
  shape.ranges_ = std::move(ranges);
  return shape;
}

Shape Shape::with_type(DType type) const {
  Shape shape = *this;
  shape.type_ = type;
  return shape;
}

std::int64_t Shape::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t size : lens_) count = checked(count, size);
  return count;
}

std::int64_t Shape::span() const {
  if (elements() == 0) return 0;
  std::int64_t count = 1;
  for (int axis = 0; axis < rank(); ++axis) count = checked(lens_[axis] - 1, std::abs(strides_[axis]), count);
  return count;
}

std::int64_t Shape::bytes() const { return checked(span(), static_cast<std::int64_t>(size_of(type_))); }

std::int64_t Shape::offset_of(std::int64_t number) const {
  if (number < 0 || number >= elements())
    fail<InputError>("the shape {} has no element number {}", to_text(*this), number);
  std::int64_t offset = 0;
  for (int axis = rank() - 1; axis >= 0; number /= lens_[axis--])
    offset = checked(number % lens_[axis], strides_[axis], offset);
  return offset;
}

bool Shape::is_packed() const {
  std::int64_t distinct = 1;
  for (int axis = 0; axis < rank(); ++axis) distinct *= strides_[axis] != 0 ? lens_[axis] : 1;
  return !is_dynamic() && std::ranges::min(strides_) >= 0 && (span() == 0 || span() == distinct);
}

bool Shape::is_transposed() const {
  Extents steps;
  for (int axis = 0; axis < rank(); ++axis) {
    if (lens_[axis] != 1 && strides_[axis] != 0) steps.push_back(strides_[axis]);
  }
  return !std::ranges::is_sorted(steps, std::greater());
}

const Shape* find_shape(const Parameters& parameters, std::string_view name) {
  const auto found = std::ranges::find(parameters, name, &Parameters::value_type::first);
  return found != parameters.end() ? &found->second : nullptr;
}

std::string to_text(const Range& range) {
  return fmt::format("[ {}, {}, {{{}}} ]", range.min, range.max, joined(range.optimals));
}

std::string to_text(const Shape& shape) {
  if (shape.is_dynamic()) {
    return fmt::format("{}, {{{}}}", name_of(shape.type()),
                       joined(shape.ranges(), ", ", [](const Range& axis) { return to_text(axis); }));
  }
  return fmt::format("{}, {{{}}}, {{{}}}", name_of(shape.type()), joined(shape.lens()),
                     joined(shape.strides()));
}

}  // namespace ingot::mgx
