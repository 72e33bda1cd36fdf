// Scan, and Compact, which is a scan that counts. Rows are cut into segments, at the cost of a second launch,
// only where they are long and too few to fill the SMs.
#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

constexpr int threads = 256;
constexpr int items_per_thread = 4;
/// A segment of fewer rounds would not repay the second launch.
constexpr int least_rounds = 4;

/// `elements` names what is read and written: a class template of kernels/loops/scan.cuh.
std::vector<Launch> launches(const StepRequest& request, Combine combine, std::string_view elements) {
  const Step& step = request.step;
  const View& input = step.inputs[0];
  const Dim length = input.shape.back();
  const Dim rows = product(std::span(input.shape).first(input.rank() - 1));
  const auto team = static_cast<int>(std::bit_ceil<std::uint64_t>(
      std::min<std::int64_t>(divide_up(planned_length(length, 128), items_per_thread), threads)));
  const Dim blocks = ceil_div(rows, threads / team);
  const std::int64_t segments =
      std::max<std::int64_t>(std::min(length.sample() / (threads * items_per_thread * least_rounds),
                                      8 * request.chip.sms / blocks.sample()),
                             1);

  guard_growth(length, harmless_rounds * team * items_per_thread * segments);
  if (segments > 1) guard_growth(rows * segments, harmless_totals);

  KernelWriter writer(request.schedule);
  std::string members = accessor("only_totals", writer.argument(Dim(0)));
  members += accessor("rows", writer.argument(rows));
  members += accessor("length", writer.argument(length));
  members += accessor("segment", writer.argument(ceil_div(length, segments * team * items_per_thread) *
                                                 (team * items_per_thread)));
  members += accessor("input", writer.pointer(input));
  members += accessor("output", writer.pointer(step.outputs[0]));
  if (step.outputs.size() > 1) members += accessor("count", writer.pointer(step.outputs[1]));
  members += accessor("totals", segments == 1 ? "static_cast<u64*>(nullptr)"
                                              : writer.pointer(request.schedule.add_scratch(
                                                    {DType::u64, {rows * segments}}, {0})));
  const std::string body = text(R"({}#include "kernels/loops/scan.cuh"

struct Scan {{
  using Type = {};
  using Combine = {};
  static constexpr int threads = {}, team = {}, items_per_thread = {};
{}}};
{})",
                                include_for(input.dtype), storage_type(input.dtype), combine_type(combine),
                                threads, team, items_per_thread, members,
                                entry_point(threads, text("run_scan<Scan, loops::{}<Scan>>", elements)));
  Kernel scan = with_grid(writer.finish("scan", body), threads, blocks, segments);
  scan.shared_bytes = threads / request.chip.wave_size * 8;
  if (segments == 1) return {scan};
  Kernel totals = scan;
  totals.sizes[0] = [](Bindings) { return 1; };
  return {totals, scan};
}

}  // namespace

std::vector<Launch> scan_launches(const StepRequest& request) {
  return launches(request, std::get<op::Scan>(request.step.op.value()).combine, "RunningValues");
}

std::vector<Launch> compact_launches(const StepRequest& request) {
  return launches(request, Combine::sum, "TruePositions");
}

}  // namespace ingot::gpu
