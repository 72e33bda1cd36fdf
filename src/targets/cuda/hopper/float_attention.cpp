// Offers kernels/hopper_float_attention.cuh, after a launch that transposes V.
#include "targets/cuda/hopper/float_attention.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/providers/matrix/attention_rules.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::cuda {
namespace {

constexpr int step_keys = 64;
constexpr int panel_size = 32;
constexpr int row_bytes = 128;

struct Tiling {
  Tiling(const gpu::StepRequest& request, int consumers)
      : warpgroups(consumers),
        key_panels(static_cast<int>(divide_up(request.step.inputs[0].shape[3].sample(), panel_size))),
        v_dim(static_cast<int>(round_up(request.step.inputs[2].shape[3].sample(), 8))),
        stages((request.chip.shared_bytes_per_block - query_bytes()) / stage_bytes()) {}

  int queries() const { return 64 * warpgroups; }
  // With their mbarriers.
  int query_bytes() const { return key_panels * queries() * row_bytes + 16; }
  int stage_bytes() const { return 2 * std::max(step_keys, v_dim) * row_bytes + 32; }

  int warpgroups;
  int key_panels;
  int v_dim;
  int stages;
};

Dim tile_count(const Step& step, const Tiling& tiling) {
  const Shape& q = step.inputs[0].shape;
  return q[0] * q[1] * ceil_div(q[2], tiling.queries());
}

/// The members of a FloatAttentionProblem, but for the last.
std::string problem_text(gpu::KernelWriter& writer, const Step& step) {
  const auto& attention = std::get<op::Attention>(step.op.value());
  const Shape& q = step.inputs[0].shape;
  const Shape& v = step.inputs[2].shape;
  std::vector<std::string> members;
  for (const Dim& size :
       {q[0], q[1], floor_div(q[1], v[1]), q[2], v[2], v[3], attention.causal_offset.value_or(0)})
    members.push_back(writer.narrow_argument(size));
  members.push_back(text("float({})", attention.scale));
  members.push_back(writer.pointer(step.outputs[0]));
  for (int axis = 0; axis < 3; ++axis) members.push_back(writer.argument(step.outputs[0].strides[axis]));
  return join(members, ",\n      ");
}

std::vector<gpu::Launch> write_launches(const gpu::StepRequest& request, const gpu::ScoreRules& rules,
                                        const Tiling& tiling) {
  const std::vector<View>& inputs = request.step.inputs;
  const Shape& v = inputs[2].shape;
  View values = request.schedule.add_scratch({DType::f32, {v[0], v[1], v[3], ceil_div(v[2], 4) * 4}},
                                             row_major_order(4));
  values.shape[3] = v[2];
  std::vector<gpu::Launch> launches = gpu::loop_launches(
      copy_loop(transposed(inputs[2], AxisOrder{0, 1, 3, 2}), values), request.schedule, request.chip);

  const RegisterPlan registers = plan_splitting_registers(tiling.warpgroups, 1);
  std::vector<gpu::Setting> settings = {{"warpgroups", tiling.warpgroups},
                                        {"keys", step_keys},
                                        {"advance", step_keys},
                                        {"stages", tiling.stages},
                                        {"key_panels", tiling.key_panels},
                                        {"v_dim", tiling.v_dim},
                                        {"producer_registers", registers.producer},
                                        {"consumer_registers", registers.consumer},
                                        gpu::Setting("static constexpr Staged staged = Staged::nothing;")};
  std::ranges::copy(rules.settings(), std::back_inserter(settings));
  gpu::KernelWriter writer(request.schedule);
  const auto map = [&](const View& view, int rows) {
    return writer.descriptor(tiled_map(unrounded(view), {1, 1, rows, panel_size}));
  };
  const std::vector<std::string> maps = {map(inputs[0], tiling.queries()), map(inputs[1], step_keys),
                                         map(values, tiling.v_dim)};
  const std::string problem = problem_text(writer, request.step);
  const std::string operands = rules.operands(request.schedule, writer, launches);
  gpu::Kernel kernel = writer.finish(
      "hopper_float_attention", text(R"(#include "kernels/hopper_float_attention.cuh"
{}{}{}
INGOT_KERNEL({}, 1) {{
  FloatAttention<Config, QkWgmma, PvWgmma>({{
      {},
      {}}}).run({});
}}
)",
                                     gpu::struct_text("Config", settings),
                                     define_wgmma("QkWgmma", {DType::f32, DType::f32, step_keys, true}),
                                     define_wgmma("PvWgmma", {DType::f32, DType::f32, tiling.v_dim, true}),
                                     registers.threads, problem, operands, join(maps)));
  kernel.grid = [tiles = tile_count(request.step, tiling), sms = std::int64_t{request.chip.sms}](
                    Bindings bindings) { return gpu::Grid{std::min(tiles.evaluate(bindings), sms), 1, 1}; };
  kernel.threads = registers.threads;
  kernel.shared_bytes = tiling.query_bytes() + tiling.stages * tiling.stage_bytes();
  launches.emplace_back(std::move(kernel));
  return launches;
}

double estimated_microseconds(const gpu::StepRequest& request, const Tiling& tiling) {
  constexpr double clocks_per_microsecond = 1700;
  const auto run = [&](int columns) {
    return std::max(6.5 * columns * tiling.warpgroups, 8.0 * columns + 450);
  };
  const double step = tiling.key_panels * run(step_keys) + 2 * run(tiling.v_dim) + 500;
  const View& values = request.step.inputs[2];
  const bool is_causal = std::get<op::Attention>(request.step.op.value()).causal_offset.has_value();
  const double steps =
      std::ceil(static_cast<double>(values.shape[2].sample()) / step_keys / (is_causal ? 2 : 1));
  const double rounds =
      std::ceil(static_cast<double>(tile_count(request.step, tiling).sample()) / request.chip.sms);
  const double transposing =
      8e6 * static_cast<double>(product(values.shape).sample()) / request.chip.bytes_per_second;
  return 4 + transposing + rounds * (steps * step + 2000) / clocks_per_microsecond;
}

bool is_supported(const gpu::StepRequest& request) {
  const Step& step = request.step;
  const auto& attention = std::get<op::Attention>(step.op.value());
  const View& q = step.inputs[0];
  const View& k = step.inputs[1];
  const auto is_at_most = [](const Dim& size, int limit) {
    return size.is_constant() && size.sample() <= limit;
  };
  const Dim offset = attention.causal_offset.value_or(0);
  // The 16-bit kernels' tanh is too coarse for a softcap.
  return is_at_most(q.shape[3], 256) && is_at_most(step.inputs[2].shape[3], 128) &&
         gpu::takes_tf32x3(request, q.dtype, q.shape[3]) && attention.softcap == 0 &&
         !attention.has_grid_bias && attention.scale > 0 &&
         std::isnormal(static_cast<float>(attention.scale)) && is_mappable(q) && is_mappable(k) &&
         vector_width(step.outputs[0], 3, 2) == 2 &&
         gpu::fits_32_bits(q.shape[0] * q.shape[1] * q.shape[2]) && gpu::fits_32_bits(q.shape[2] + offset) &&
         gpu::fits_32_bits(k.shape[2] - offset);
}

}  // namespace

std::vector<gpu::Candidate> hopper_float_attention_candidates(const gpu::StepRequest& request) {
  if (!is_supported(request)) return {};
  const gpu::ScoreRules rules(request.step);
  std::vector<gpu::Candidate> candidates;
  for (const int warpgroups : {2, 3}) {
    const Tiling tiling(request, warpgroups);
    // Three warpgroups have registers only for short values.
    if (tiling.stages < 3 || (warpgroups == 3 && tiling.v_dim > 64)) continue;
    candidates.push_back({text("hopper {}x{} 3xTF32", tiling.queries(), step_keys), KernelFamily::native,
                          estimated_microseconds(request, tiling),
                          [request, rules, tiling] { return write_launches(request, rules, tiling); }});
  }
  return candidates;
}

}  // namespace ingot::cuda
