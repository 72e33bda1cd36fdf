// Text that the GEMM, convolution and attention providers share. Their kernels are templates in real headers,
// so what is generated is only a Config struct, the operands' initializers and a call.
#include "targets/gpu/codegen/kernel_text.h"

#include <numeric>

namespace ingot::gpu {

std::string struct_text(std::string_view name, const std::vector<Setting>& settings) {
  std::vector<std::string> lines;
  for (const Setting& setting : settings) lines.push_back(setting.line);
  return text("struct {} {{\n  {}\n}};\n", name, join(lines, "\n  "));
}

std::string includes_for(DType type) {
  return is_arithmetic(type) ? "" : "#include \"kernels/narrow.cuh\"\n";
}

std::string IndexWriter::divisor(const Dim& value) const {
  return wide_ ? text("WideDivisor{{{}}}", writer_.argument(value)) : writer_.divisor(value);
}

std::string IndexWriter::window(const op::Conv& conv, const View& x) const {
  std::vector<std::string> axes;
  for (std::size_t i = 0; i < conv.window.size(); ++i) {
    const WindowAxis& axis = conv.window[i];
    axes.push_back(text(R"(
      {{.outputs = {}, .taps = {}, .stride = {},
       .dilation = {}, .pad = {}, .inputs = {}, .pitch = {}}})",
                        divisor(axis.output), divisor(axis.size), divisor(axis.stride), index(axis.dilation),
                        index(axis.pad), index(x.shape[i + 2]), index(x.strides[i + 2])));
  }
  return text("{{.image_pitch = {}, .axes = {{{}}}}}", index(x.strides[0]), join(axes, ","));
}

bool window_fits_32_bits(const op::Conv& conv, const View& x) {
  const auto magnitude = [](const Dim& value) { return decide_less(value, 0) ? -value : value; };
  Dim offsets = x.shape[0] * magnitude(x.strides[0]) + x.shape[1];
  for (std::size_t i = 0; i < conv.window.size(); ++i) {
    const WindowAxis& axis = conv.window[i];
    // A pad that depends on the input's size may change its sign, which must not cost a guard.
    const Dim pad = axis.pad.is_constant() ? magnitude(axis.pad) : axis.pad * axis.pad;
    const Dim reach = axis.output * axis.stride + Dim(axis.size) * axis.dilation + pad;
    if (!fits_32_bits(reach)) return false;
    offsets += reach * magnitude(x.strides[i + 2]);
  }
  return fits_32_bits(x) && fits_32_bits(offsets);
}

SplitBuffers add_split_buffers(Schedule& schedule, KernelWriter& writer, DType accumulator,
                               std::int64_t accumulators, std::int64_t tiles, int unused_buffer) {
  if (tiles == 0) {
    // The text must be the same as with a split, so that both share one compiled kernel.
    return {writer.pointer({unused_buffer, accumulator}), writer.pointer({unused_buffer, DType::i32})};
  }
  const View partials = schedule.add_scratch({accumulator, {accumulators}}, {0});
  const View counters = schedule.add_scratch({DType::i32, {tiles}}, {0});
  schedule.buffers[counters.buffer].kind = Buffer::Kind::counters;
  return {writer.pointer(partials), writer.pointer(counters)};
}

int power_of_two_factor(const Dim& size, int limit) {
  return static_cast<int>(std::gcd(size.known_divisor(), std::int64_t{limit}));
}

}  // namespace ingot::gpu
