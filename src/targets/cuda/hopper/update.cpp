// Offers kernels/hopper_update.cuh for the float32 updates of the blocked Cholesky and its inverse. The
// panels and the packing stay on the portable kernels.
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/triangles/triangles.h"

namespace ingot::cuda {
namespace {

gpu::Kernel write_kernel(const gpu::StepRequest& request, const gpu::PackedUpdate& update) {
  constexpr int side = 128;
  constexpr int stages = 6;
  constexpr int row_bytes = 128;
  // Three sets of 64 accumulators, and addresses.
  const RegisterPlan registers = plan_registers(2, 1, 232);
  const std::string config = gpu::struct_text("Config", {{"stages", stages},
                                                         {"width", update.width},
                                                         {"producer_registers", registers.producer},
                                                         {"consumer_registers", registers.consumer}});
  gpu::KernelWriter writer(request.schedule);
  const std::string problem = update.problem(writer);
  const std::string packed = writer.descriptor(tiled_map(update.packed, {side, row_bytes / 2}));
  gpu::Kernel kernel = writer.finish(
      "hopper_update", text(R"(#include "kernels/hopper_update.cuh"
{}{}
INGOT_KERNEL({}, 1) {{ HopperUpdate<Config, Wgmma>::run({}, {}); }}
)",
                            config, define_wgmma("Wgmma", {.n = side}), registers.threads, problem, packed));
  kernel.grid = [grid = update.grid](Bindings bindings) { return grid(bindings, side); };
  kernel.threads = registers.threads;
  kernel.shared_bytes = stages * (2 * side * row_bytes + 16);
  return kernel;
}

}  // namespace

std::vector<gpu::Candidate> hopper_triangle_candidates(const gpu::StepRequest& request) {
  const auto write = [request](const gpu::PackedUpdate& update) { return write_kernel(request, update); };
  return gpu::split_candidates(request, {"hopper blocked, split", KernelFamily::native, 0.6, write});
}

}  // namespace ingot::cuda
