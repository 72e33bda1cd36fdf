// Gathers a kernel's pointers, sizes and descriptors into one struct of arguments. Every kernel has that one
// parameter, so launching and patching a captured graph need to know nothing about it.
#include "targets/gpu/codegen/kernel_writer.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace ingot::gpu {
namespace {

/// Leaves 2^26 elements for what a tile or a grid may reach past the end.
constexpr std::int64_t narrow_index_limit = (std::int64_t{1} << 31) - (std::int64_t{1} << 26);

/// Granlund and Montgomery's constants: the shift in the high word, and the multiplier in the low one.
std::int64_t division_constants(std::int64_t divisor) {
  const auto value = static_cast<std::uint64_t>(std::max<std::int64_t>(divisor, 1));
  const std::uint64_t shift = std::bit_width(value - 1);
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - value) << 32) / value + 1;
  return static_cast<std::int64_t>(shift << 32 | multiplier);
}

std::string array_member(std::string_view declaration, std::size_t count) {
  return count == 0 ? "" : text("  {}[{}];\n", declaration, count);
}

}  // namespace

bool force_wide_indices = false;

std::string KernelWriter::pointer(const View& view) {
  INGOT_CHECK(view.buffer >= 0);
  kernel_.pointers.push_back({view.buffer, view.offset * static_cast<std::int64_t>(size_of(view.dtype))});
  return text("reinterpret_cast<{}*>(args.pointers[{}])", storage_type(view.dtype),
              kernel_.pointers.size() - 1);
}

std::string KernelWriter::size(const Dim& value) {
  if (!value.is_constant()) return argument(value);
  // The lowest number has no literal.
  return value.sample() < 0 ? text("({}LL - 1)", value.sample() + 1) : text("{}LL", value.sample());
}

std::string KernelWriter::argument(const Dim& value) {
  return argument(LateSize([value](Bindings bindings) { return value.evaluate(bindings); }));
}

std::string KernelWriter::argument(LateSize value) {
  kernel_.sizes.push_back(std::move(value));
  return text("args.sizes[{}]", kernel_.sizes.size() - 1);
}

std::string KernelWriter::narrow_argument(const Dim& value) { return text("int({})", argument(value)); }

std::string KernelWriter::divisor(const Dim& value) {
  const std::string plain = argument(value);
  const std::string constants =
      argument(LateSize([value](Bindings bindings) { return division_constants(value.evaluate(bindings)); }));
  return text("make_divisor({}, {})", plain, constants);
}

std::string KernelWriter::descriptor(Descriptor descriptor) {
  kernel_.descriptors.push_back(std::move(descriptor));
  return text("args.descriptors[{}]", kernel_.descriptors.size() - 1);
}

std::string KernelWriter::fault(std::string message) {
  return text("report_fault(args.state, {});", fault_number(std::move(message)));
}

std::string KernelWriter::alarm(std::string name) {
  return text("raise_alarm(args.state, {});", fault_number(std::move(name)));
}

std::string KernelWriter::fault_number(std::string entry) {
  if (kernel_.fault_base < 0) {
    kernel_.fault_base = static_cast<int>(kernel_.sizes.size());
    argument(Dim(0));
  }
  kernel_.faults.push_back(std::move(entry));
  return text("static_cast<int>(args.sizes[{}]) + {}", kernel_.fault_base, kernel_.faults.size() - 1);
}

std::string KernelWriter::backwards() {
  kernel_.backwards_argument = static_cast<int>(kernel_.sizes.size());
  return text("bool({})", argument(Dim(0)));
}

std::string KernelWriter::later_weights(const View& own) {
  kernel_.prefetch_pointer = static_cast<int>(kernel_.pointers.size());
  kernel_.prefetch_size = static_cast<int>(kernel_.sizes.size());
  kernel_.pointers.push_back({own.buffer, 0});
  return text("LaterWeights{{args.pointers[{}], {}}}", kernel_.prefetch_pointer, narrow_argument(0));
}

std::string KernelWriter::run_count() {
  kernel_.uses_run_count = true;
  return "args.state->run";
}

Kernel KernelWriter::finish(std::string name, std::string_view body) {
  kernel_.name = std::move(name);
  kernel_.source =
      text("#include \"kernels/prelude.cuh\"\n\nstruct Arguments {{\n{}  RunState* state;\n{}{}}};\n\n{}",
           array_member("Descriptor descriptors", kernel_.descriptors.size()),
           array_member("char* pointers", kernel_.pointers.size()),
           array_member("long long sizes", kernel_.sizes.size()), body);
  return std::move(kernel_);
}

std::string storage_type(DType type) {
  // clang-format off
  constexpr const char* by_number[] = {
      "", "f32", "u8", "i8", "u16", "i16", "i32", "i64", "", "boolean", "f16", "f64", "u32", "u64", "", "", "bf16",
      "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "u4", "i4", "f4e2m1", "f8e8m0", "u2", "i2", "f6e2m3", "f6e3m2"};
  // clang-format on
  return by_number[static_cast<int>(type)];
}

bool fits_32_bits(const Dim& value) { return !force_wide_indices && decide_less(value, narrow_index_limit); }

bool fits_32_bits(const View& view) {
  Dim reach = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const Dim& stride = view.strides[axis];
    reach += (view.shape[axis] - 1) * (decide_less(stride, 0) ? -stride : stride);
  }
  return fits_32_bits(product(view.shape)) && fits_32_bits(reach);
}

}  // namespace ingot::gpu
