// Launches kernels/loops/nms.cuh, with a block to each class of each image. The boxes' order is an input, so
// nothing is sorted here.
#include "base/check.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {

std::vector<Launch> nms_launches(const StepRequest& request) {
  constexpr int threads = 256;
  // A box, a mask and a flag for each thread, and a count.
  constexpr int shared_bytes = threads * (16 + threads / 8 + 4) + 16;
  const View& output = request.step.outputs[0];
  KernelWriter writer(request.schedule);
  std::string members;
  auto input = request.step.inputs.begin();
  for (const char* name : {"boxes", "order", "counts", "limit", "threshold"}) {
    members += accessor(name, writer.pointer(*input++));
  }
  members += accessor("output", writer.pointer(output));
  members +=
      accessor("kept_boxes",
               writer.pointer(request.schedule.add_scratch({DType::f32, {product(output.shape) * 4}}, {0})));
  members += accessor("classes", writer.argument(output.shape[1]));
  members += accessor("length", writer.argument(output.shape[2]));
  Kernel kernel =
      writer.finish("nms", text(R"(#include "kernels/loops/nms.cuh"

struct Nms {{
  static constexpr int threads = {}, shared_bytes = {};
{}}};
{})",
                                threads, shared_bytes, members, entry_point(threads, "run_nms<Nms>")));
  kernel.shared_bytes = shared_bytes;
  return {with_grid(std::move(kernel), threads, output.shape[0] * output.shape[1])};
}

}  // namespace ingot::gpu
