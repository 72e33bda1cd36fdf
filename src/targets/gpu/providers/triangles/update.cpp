// Configures kernels/triangles/blocked_update.cuh: 128 by 128 tiles on the tensor cores for split operands,
// and otherwise 64 by 64 with SIMT FMAs, which keep the type's full precision.
#include <algorithm>

#include "targets/gpu/providers/matrix/mma.h"
#include "targets/gpu/providers/triangles/triangles.h"

namespace ingot::gpu {

Kernel write_update(const StepRequest& request, DType type, const PackedUpdate& update) {
  const bool is_split = update.packed.dtype != type;
  const Mma mma = is_split ? mma_for(request, update.packed.dtype) : Mma();
  const int side = is_split ? 128 : 64;
  const int waves_m = 2;
  const int waves_n = is_split ? 4 : 2;
  const int stage_bytes = 2 * side * 128;
  const int stages = std::min(request.chip.shared_bytes_per_block / stage_bytes, 3);
  const int threads = waves_m * waves_n * request.chip.wave_size;

  const std::string config = struct_text("Config", {{"T", type},
                                                    {"Operand", update.packed.dtype},
                                                    mma.setting(),
                                                    {"side", side},
                                                    {"waves_m", waves_m},
                                                    {"waves_n", waves_n},
                                                    {"stages", stages},
                                                    {"width", update.width}});
  KernelWriter writer(request.schedule);
  const std::string problem = update.problem(writer);
  Kernel kernel = writer.finish(is_split ? "update_split" : "update",
                                text(R"(#include "kernels/triangles/blocked_update.cuh"
{}{}
INGOT_KERNEL({}, {}) {{ PackedUpdate<Config>::run({}); }}
)",
                                     mma.include(), config, threads, is_split ? 1 : 2, problem));
  kernel.grid = [grid = update.grid, side](Bindings bindings) { return grid(bindings, side); };
  kernel.threads = threads;
  kernel.shared_bytes = stages * stage_bytes;
  return kernel;
}

}  // namespace ingot::gpu
