// Writes wgmma's inline PTX. The instruction lists every accumulator register, so its text depends on N, and
// a template cannot express it.
#include "targets/cuda/hopper/wgmma.h"

#include <vector>

#include "base/check.h"

namespace ingot::cuda {
namespace {

std::string ptx_name(DType type) {
  switch (type) {
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::f32: return "tf32";
    case DType::f8e4m3fn: return "e4m3";
    case DType::f8e5m2: return "e5m2";
    case DType::i8: return "s8";
    case DType::u8: return "u8";
    default: return "";
  }
}

}  // namespace

bool is_wgmma_type(DType type) { return !ptx_name(type).empty(); }

std::string define_wgmma(const std::string& name, const Wgmma& instruction) {
  const bool integers = is_integer(instruction.a);
  const int count = instruction.n / 2;
  std::vector<std::string> numbers;
  std::vector<std::string> accumulators;
  for (int i = 0; i < count; ++i) {
    numbers.push_back(text("%{}", i));
    accumulators.push_back(text("\"+{}\"(d[{}])", integers ? "r" : "f", i));
  }
  // Floats take a sign for each operand, and 16-bit ones say which of those in shared memory are transposed.
  std::string modifiers = integers ? "" : ", 1, 1";
  if (size_of(instruction.a) == 2)
    modifiers += !instruction.from_registers ? ", 0, 0" : instruction.k_major ? ", 0" : ", 1";
  const std::string a_text = instruction.from_registers
                                 ? text("{{%{}, %{}, %{}, %{}}}", count + 2, count + 3, count + 4, count + 5)
                                 : text("%{}", count + 2);
  return text(R"(struct {0} {{
  static INGOT_DEVICE void run({1} (&d)[{2}], {3} a, u64 b, bool accumulate) {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{2}, 0; wgmma.mma_async.sync.aligned.m64n{4}k{5}.{6}.{7}.{8}"
                 " {{{9}}}, {10}, %{11}, p{12};}}"
                 : {13}
                 : "r"(static_cast<int>(accumulate)), "l"(b), {14});
  }}
}};
)",
              name, integers ? "int" : "float", count, instruction.from_registers ? "const u32*" : "u64",
              instruction.n, 32 / size_of(instruction.a), integers ? "s32" : "f32", ptx_name(instruction.a),
              ptx_name(instruction.b), join(numbers), a_text, count + 1, modifiers, join(accumulators),
              instruction.from_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace ingot::cuda
