// Offers kernels/hopper_attention.cuh, Hopper's flash attention: each tiling whose accumulators fit the
// registers and whose pipeline fits shared memory. In fp8 a launch before it transposes V. It has no
// split-KV, so the portable kernel suits decoding better.
#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/matrix/attention_rules.h"

namespace ingot::cuda {
namespace {

constexpr int panel_bytes = 128;

/// See kernels/hopper_attention.cuh.
struct AttentionTiling {
  int warpgroups = 2;
  int keys = 128;
  int stages = 2;
  /// On one SM.
  int blocks = 1;
};

constexpr AttentionTiling tilings[] = {{2, 128, 2, 1}, {2, 176, 2, 1}, {2, 144, 2, 1}, {3, 128, 3, 1},
                                       {2, 64, 2, 1},  {1, 128, 1, 2}, {1, 64, 2, 2},  {1, 128, 1, 3}};
constexpr AttentionTiling fp8_tilings[] = {{2, 128, 4, 1}, {2, 128, 2, 1}, {1, 128, 2, 2}};

/// The columns of ones that `PvGemmFp8` adds to V.
constexpr int row_sum_columns = 8;

bool is_fp8(const Step& step) { return size_of(step.inputs[0].dtype) == 1; }

/// The launch of kernels/hopper_values.cuh.
gpu::Kernel transpose_values(const Schedule& schedule, const View& from, const View& to) {
  constexpr int warps = 4;
  const Dim key_tiles = floor_div(to.shape[3], 64);
  const Dim column_tiles = floor_div(to.shape[2], 32);
  const Dim tiles = to.shape[0] * to.shape[1] * key_tiles * column_tiles;
  gpu::KernelWriter writer(schedule);
  const std::vector<std::string> members = {text("reinterpret_cast<const u8*>({})", writer.pointer(from)),
                                            writer.argument(from.strides[0]),
                                            writer.argument(from.strides[1]),
                                            writer.argument(from.strides[2]),
                                            writer.pointer(to),
                                            writer.narrow_argument(from.shape[2]),
                                            writer.narrow_argument(from.shape[3]),
                                            writer.divisor(from.shape[1]),
                                            writer.divisor(key_tiles),
                                            writer.divisor(column_tiles),
                                            writer.narrow_argument(tiles)};
  gpu::Kernel kernel = writer.finish("hopper_values", text(R"(#include "kernels/hopper_values.cuh"
INGOT_KERNEL({}, 1) {{
  transpose_values({{{}}}, {});
}}
)",
                                                           32 * warps, join(members, ",\n      "), warps));
  kernel.grid = [tiles](Bindings bindings) {
    return gpu::Grid{divide_up(tiles.evaluate(bindings), warps), 1, 1};
  };
  kernel.threads = 32 * warps;
  return kernel;
}

class AttentionKernel {
 public:
  AttentionKernel(const gpu::StepRequest& request, const AttentionTiling& tiling)
      : request_(request),
        tiling_(tiling),
        attention_(std::get<op::Attention>(*request.step.op)),
        inputs_(request.step.inputs),
        is_fp8_(is_fp8(request.step)),
        element_bytes_(is_fp8_ ? 1 : 2),
        qk_steps_(static_cast<int>(divide_up(inputs_[1].shape[3].sample() * element_bytes_, 32))),
        v_dim_(static_cast<int>(round_up(inputs_[2].shape[3].sample(), 32 * element_bytes_))),
        tiles_(inputs_[0].shape[0] * inputs_[0].shape[1] * ceil_div(inputs_[0].shape[2], queries())) {}

  bool fits() const {
    constexpr int kept_by_system = 1024;
    return needed_registers() <= registers().available &&
           (shared_bytes() + kept_by_system) * tiling_.blocks <= request_.chip.shared_bytes_per_sm;
  }

  std::string name() const {
    return text("hopper {}x{} s{}b{}", queries(), tiling_.keys, tiling_.stages, tiling_.blocks);
  }

  double microseconds() const {
    constexpr double clocks_per_microsecond = 1700;
    const double steps = std::ceil(static_cast<double>(inputs_[1].shape[2].sample()) / tiling_.keys /
                                   (attention_.causal_offset ? 2 : 1));
    const double rounds = std::ceil(static_cast<double>(tiles_.sample()) / request_.chip.sms);
    const double multiplying = queries() * tiling_.keys * key_and_value_bytes() / 4096.0;
    const double softmax = queries() * tiling_.keys / (inputs_.size() > 3 ? 8.0 : 14.0);
    const double loading = tiling_.keys * key_and_value_bytes() / 36.0;
    const double step =
        std::max({multiplying, softmax, loading}) + 0.3 * std::min(multiplying, softmax) + 150;
    return 2.5 + rounds * (steps * step + 2000.0 / tiling_.blocks) / clocks_per_microsecond;
  }

  std::vector<gpu::Launch> launches() const {
    if (!is_fp8_) return {write(inputs_[2])};
    const Shape& v = inputs_[2].shape;
    const View transposed = request_.schedule.add_scratch(
        {DType::u8, {v[0], v[1], v_dim_, ceil_div(v[2], 64) * 64}}, row_major_order(4));
    return {transpose_values(request_.schedule, inputs_[2], transposed), write(transposed)};
  }

 private:
  gpu::Kernel write(const View& values) const {
    gpu::KernelWriter writer(request_.schedule);
    const DType type = inputs_[0].dtype;
    const View* mask = inputs_.size() > 3 ? &inputs_[3] : nullptr;
    const RegisterPlan plan = registers();
    std::string source =
        text(R"(#include "kernels/hopper_attention.cuh"
struct Config {{
  using Element = {};
  using Mask = {};
  static constexpr int warpgroups = {}, keys = {}, stages = {}, qk_steps = {}, v_dim = {};
  static constexpr bool mask_pairs = {}, causal = {};
  {}
  static constexpr int producer_registers = {}, consumer_registers = {};
}};
)",
             gpu::storage_type(type), mask != nullptr ? gpu::storage_type(mask->dtype) : "void",
             tiling_.warpgroups, tiling_.keys, tiling_.stages, qk_steps_, v_dim_,
             mask != nullptr && vector_width(*mask, 3, 2) == 2, attention_.causal_offset.has_value(),
             gpu::attention_rules_text(attention_), plan.producer, plan.consumer);
    source += define_wgmma("QkWgmma", {type, type, tiling_.keys});
    source += define_wgmma("PvWgmma", {type, type, pv_n(), /*from_registers=*/true});
    if (is_fp8_) {
      source += gpu::write_epilogue(writer, request_.step.fused, {.rows = {0, 1, 2}, .column = 3}, 8).source;
      source += "using PvGemm = PvGemmFp8<Config, PvWgmma, Epilogue>;\n";
    } else {
      source += "using PvGemm = PvGemm16<Config, PvWgmma>;\n";
    }
    const int panel_columns = panel_bytes / element_bytes_;
    const std::vector<std::string> maps = {
        writer.descriptor(tiled_map(inputs_[0], {1, 1, queries(), panel_columns})),
        writer.descriptor(tiled_map(inputs_[1], {1, 1, tiling_.keys, panel_columns})),
        writer.descriptor(tiled_map(values, {1, 1, is_fp8_ ? v_dim_ : tiling_.keys, panel_columns}))};
    source += text(R"(
INGOT_KERNEL({}, {}) {{
  HopperAttention<Config, QkWgmma, PvGemm>({{
      {}}}).run({});
}}
)",
                   plan.threads, tiling_.blocks, problem_text(writer, mask), join(maps));

    gpu::Kernel kernel = writer.finish("hopper_attention", source);
    kernel.grid = [tiles = tiles_,
                   most = std::int64_t{request_.chip.sms} * tiling_.blocks](Bindings bindings) {
      return gpu::Grid{std::min(tiles.evaluate(bindings), most), 1, 1};
    };
    kernel.threads = plan.threads;
    kernel.shared_bytes = shared_bytes();
    return kernel;
  }

  int queries() const { return 64 * tiling_.warpgroups; }
  int pv_n() const { return v_dim_ + (is_fp8_ ? row_sum_columns : 0); }
  int key_and_value_bytes() const { return 32 * qk_steps_ + v_dim_ * element_bytes_; }
  int needed_registers() const {
    if (is_fp8_) return v_dim_ + tiling_.keys * 5 / 8 + 24;
    return v_dim_ / 2 + tiling_.keys * 3 / 4 + (inputs_.size() > 3 ? 32 : 20);
  }
  RegisterPlan registers() const {
    return plan_registers(tiling_.warpgroups, tiling_.blocks, needed_registers() + 8);
  }

  int shared_bytes() const {
    const int key_bytes = static_cast<int>(round_up(32 * qk_steps_, panel_bytes));
    const int stage_bytes = tiling_.keys * (key_bytes + pv_n() * element_bytes_);
    return queries() * key_bytes + tiling_.stages * stage_bytes + 16 * (2 * tiling_.stages + 1);
  }

  /// The members of an AttentionProblem.
  std::string problem_text(gpu::KernelWriter& writer, const View* mask) const {
    const Shape& q = inputs_[0].shape;
    const Shape& v = inputs_[2].shape;
    std::vector<std::string> members;
    for (const Dim& size :
         {q[0], q[1], floor_div(q[1], v[1]), q[2], v[2], v[3], attention_.causal_offset.value_or(0)}) {
      members.push_back(writer.narrow_argument(size));
    }
    members.push_back(text("float({})", attention_.scale));
    const auto add_view = [&](const View& view, int axes) {
      members.push_back(writer.pointer(view));
      std::vector<std::string> strides;
      // A stride that is known to be zero lets both of a thread's rows share their loads.
      for (int axis = 0; axis < axes; ++axis) {
        strides.push_back(
            view.shape[axis] == 1 || view.strides[axis] == 0 ? "0" : writer.argument(view.strides[axis]));
      }
      members.push_back("{" + join(strides) + "}");
    };
    if (is_fp8_) {
      members.emplace_back("args");
    } else {
      add_view(request_.step.outputs[0], 3);
    }
    if (mask != nullptr) add_view(*mask, 4);
    return join(members, ",\n      ");
  }

  gpu::StepRequest request_;
  AttentionTiling tiling_;
  const op::Attention& attention_;
  const std::vector<View>& inputs_;
  bool is_fp8_;
  int element_bytes_;
  int qk_steps_;
  int v_dim_;
  Dim tiles_;
};

bool is_supported(const Step& step) {
  const auto& attention = std::get<op::Attention>(*step.op);
  const std::span<const View> operands = std::span(step.inputs).first(3);
  const Shape& q = operands[0].shape;
  const Dim offset = attention.causal_offset.value_or(0);
  const auto suits = [](const View& view) {
    return view.shape[3].is_constant() && view.shape[3].sample() <= 256 && is_mappable(view);
  };
  const Shape& v = operands[2].shape;
  const bool can_store = is_fp8(step) ? v[3].sample() % 4 == 0 && gpu::fits_32_bits(v[0] * v[1] * v[2])
                                      : vector_width(step.outputs[0], 3, 8) == 8;
  return size_of(operands[0].dtype) <= 2 && can_store && attention.scale > 0 &&
         std::isnormal(static_cast<float>(attention.scale)) && std::ranges::all_of(operands, suits) &&
         gpu::fits_32_bits(q[0] * q[1] * q[2]) && gpu::fits_32_bits(q[2] + offset) &&
         gpu::fits_32_bits(operands[1].shape[2] - offset);
}

}  // namespace

std::vector<gpu::Candidate> hopper_attention_candidates(const gpu::StepRequest& request) {
  if (!is_supported(request.step)) return {};
  using Tilings = std::span<const AttentionTiling>;
  std::vector<gpu::Candidate> candidates;
  for (const AttentionTiling& tiling : is_fp8(request.step) ? Tilings(fp8_tilings) : Tilings(tilings)) {
    const AttentionKernel kernel(request, tiling);
    if (!kernel.fits()) continue;
    candidates.push_back(
        {kernel.name(), KernelFamily::native, kernel.microseconds(), [kernel] { return kernel.launches(); }});
  }
  return candidates;
}

}  // namespace ingot::cuda
