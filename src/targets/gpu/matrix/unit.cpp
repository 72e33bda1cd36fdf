#include "targets/gpu/matrix/unit.h"

#include <algorithm>

namespace ingot::gpu {

std::string Unit::include() const {
  return (std::getenv("INGOT_TRY_A") ? "#define TRY_A\n" : "") +
         text("#include \"kernels/unit_{}.cuh\"\n", kind == MatrixUnit::mma_sync ? "mma" : "fma");
}

Setting Unit::setting() const {
  return Setting(text("template <class A, class B, int m, int n> using Unit = {}Product<A, B, m, n>;",
                      kind == MatrixUnit::mma_sync ? "Mma" : "Fma"));
}

Unit unit_for(const StepRequest& request, DType operand) {
  const Chip& chip = request.chip;
  const double peak = chip.flops_per_second * 1e-6 / chip.processors;
  const bool fp8 = operand == DType::f8e4m3fn || operand == DType::f8e5m2;
  const bool on_unit = operand == DType::f16 || operand == DType::bf16 || operand == DType::i8 ||
                       operand == DType::u8 || (operand == DType::f32 && request.allow_tf32) ||
                       (fp8 && chip.matrix_fp8);
  if (chip.matrix_unit == MatrixUnit::mma_sync && on_unit) {
    // One instruction covers the same bytes whatever the type.
    return {MatrixUnit::mma_sync, 0.78 * peak * 2 / static_cast<double>(size_of(operand))};
  }
  return {MatrixUnit::none, peak / (size_of(operand) == 8 ? 40 : 20)};
}

int resident_blocks(const Chip& chip, int shared_bytes, int by_registers) {
  // The system keeps a kilobyte for each block.
  return std::clamp(chip.shared_bytes_per_processor / (shared_bytes + 1024), 1, by_registers);
}

}  // namespace ingot::gpu
