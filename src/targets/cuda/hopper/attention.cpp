// Offers kernels/hopper_attention.cuh, Hopper's flash attention: each tiling whose accumulators fit the
// registers and whose pipeline fits shared memory. In fp8 a launch before it transposes V. It has no
// split-KV, so the portable kernel suits decoding better.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <optional>

#include "base/check.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/matrix/attention_rules.h"

namespace ingot::cuda {
namespace {

/// See kernels/hopper_attention.cuh.
struct AttentionTiling {
  int warpgroups = 2;
  int keys = 128;
  /// The most, where shared memory has room.
  int stages = 2;
  /// On one SM.
  int blocks = 1;
  /// Tiles that share the columns of a long value. Each computes all the scores.
  int value_chunks = 1;

  /// More warpgroups keep the tensor cores busy in any order.
  bool pingpongs() const { return warpgroups == 2 || warpgroups == 3; }
};

constexpr AttentionTiling tilings[] = {{2, 128, 3, 1}, {2, 176, 2, 1}, {2, 144, 2, 1}, {3, 128, 3, 1},
                                       {4, 64, 6, 1},  {2, 64, 3, 1},  {2, 32, 2, 1},  {1, 128, 2, 2},
                                       {1, 64, 2, 2},  {1, 64, 3, 3},  {1, 64, 2, 4}};
constexpr AttentionTiling fp8_tilings[] = {{2, 128, 4, 1}, {1, 128, 2, 2}};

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

/// Rows of at most 64 bytes take half of the shared memory, and of TMA's time, in panels of their own width.
int panel_row_bytes(int bytes) { return bytes <= 64 ? 64 : 128; }

/// A mask or a bias as TMA reads it: without repeats, and in pairs of bytes, so that a float32 keeps its
/// bits. Nothing unless it is a matrix of floats that TMA can read.
std::optional<View> stageable(const std::optional<View>& term) {
  if (!term || !is_float(term->dtype) || gpu::repeats_along(*term, 2) || term->strides[3] != 1)
    return std::nullopt;
  const auto pairs = static_cast<std::int64_t>(size_of(term->dtype) / 2);
  View view = *term;
  view.dtype = DType::f16;
  view.offset *= pairs;
  view.shape[3] *= pairs;
  for (int axis = 0; axis < 3; ++axis) {
    if (gpu::repeats_along(view, axis)) view.shape[axis] = 1;
    view.strides[axis] *= pairs;
  }
  return is_mappable(view) ? std::optional(view) : std::nullopt;
}

class AttentionKernel {
 public:
  AttentionKernel(const gpu::StepRequest& request, const gpu::ScoreRules& rules,
                  const AttentionTiling& tiling)
      : request_(request),
        rules_(rules),
        tiling_(tiling),
        attention_(std::get<op::Attention>(*request.step.op)),
        inputs_(request.step.inputs),
        is_fp8_(is_fp8(request.step)),
        element_bytes_(is_fp8_ ? 1 : 2),
        qk_steps_(static_cast<int>(divide_up(inputs_[1].shape[3].sample() * element_bytes_, 32))),
        v_dim_(static_cast<int>(
            round_up(divide_up(inputs_[2].shape[3].sample(), tiling.value_chunks), is_fp8_ ? 32 : 8))),
        advance_(tiling.keys),
        tiles_(inputs_[0].shape[0] * inputs_[0].shape[1] * ceil_div(inputs_[0].shape[2], queries()) *
               tiling.value_chunks) {
    if (const int columns = rules.grid_columns(); columns > 0) {
      advance_ = tiling.keys / columns * columns;
      if (!is_fp8_) tiling_.keys = static_cast<int>(round_up(advance_, 16));
    }
    stages_bias_ = (staged_ = stageable(rules.extras().bias)).has_value();
    if (!staged_) staged_ = stageable(rules.extras().mask);
    // Queries ahead matter most where a tile has few steps, and a third stage least.
    while (!has_room() && tiling_.stages > 2) --tiling_.stages;
    if (!has_room()) query_stages_ = 1;
    if (!has_room() && (tiling_.blocks > 1 || tiling_.keys <= 64)) tiling_.stages = 1;
  }

  bool fits() const {
    constexpr int longest_wgmma = 256;
    // A step is whole words of bits and blocks of a map. Only a grid changes where it starts.
    const int multiple = rules_.extras().block_map ? 64 : rules_.has_bits() ? 32 : 1;
    const bool is_noted = attention_.adds_causal_mask && advance_ % 4 != 0;
    // The tuner's mask hides nothing, so it would not see that a tall tile skips less of a window.
    const std::optional<View>& map = rules_.extras().block_map;
    if (map && !gpu::repeats_along(*map, 1) && tiling_.warpgroups > 2) return false;
    // The assembler wants each wgmma to fit the registers that a thread starts with.
    const int at_launch = 65536 / (registers().threads * tiling_.blocks) / 8 * 8;
    if (std::max(pv_n(), tiling_.keys) / 2 + 30 > at_launch) return false;
    return advance_ > 0 && advance_ % multiple == 0 && !is_noted && !(is_fp8_ && advance_ != tiling_.keys) &&
           v_dim_ <= longest_wgmma && needed_registers() <= registers().available && has_room();
  }

  std::string name() const {
    return text("hopper {}x{} s{}b{}{}", queries(), tiling_.keys, tiling_.stages, tiling_.blocks,
                tiling_.value_chunks > 1 ? text(" by {}", v_dim_) : "");
  }

  double microseconds() const {
    constexpr double clocks_per_microsecond = 1700;
    const double steps = std::ceil(static_cast<double>(inputs_[1].shape[2].sample()) / advance_ /
                                   (attention_.causal_offset ? 2 : 1));
    const double rounds = std::ceil(static_cast<double>(tiles_.sample()) / request_.chip.sms);
    const double multiplying = queries() * tiling_.keys * key_and_value_bytes() / 4096.0;
    // Two warps on a scheduler leave gaps that a third would fill.
    const double gaps = tiling_.warpgroups * tiling_.blocks <= 2 && tiling_.blocks == 1 ? 1.15 : 1;
    const double softmax = gaps * queries() * tiling_.keys / (inputs_.size() > 3 ? 12.0 : 15.0) *
                           (1 + 0.04 * rules_.function_size());
    // TMA is slow over a row that ends inside its panel.
    const double ragged_rows = inputs_[1].shape[3].sample() * element_bytes_ % 64 != 0 ? 2 * tiling_.keys : 0;
    const double loading =
        std::max((tiling_.keys * key_and_value_bytes() + staged_bytes()) / 56.0, 7 * ragged_rows);
    // A warpgroup's own work is a chain, which only others on its SM overlap.
    const double resident = std::min<double>(tiling_.blocks, rounds);
    const double chain = ((multiplying + softmax) / tiling_.warpgroups + 450) / resident;
    const double overlapped =
        std::max({multiplying, softmax, loading}) + 0.3 * std::min(multiplying, softmax);
    const double step = std::max(chain, overlapped + 150 / resident) + (tiling_.stages == 1 ? loading : 0);
    return 2.5 + rounds * (steps * step + 2000 / resident) / clocks_per_microsecond;
  }

  std::vector<gpu::Launch> launches() const {
    std::vector<gpu::Launch> launches;
    View values = inputs_[2];
    if (is_fp8_) {
      const Shape& v = inputs_[2].shape;
      values = request_.schedule.add_scratch({DType::u8, {v[0], v[1], v_dim_, ceil_div(v[2], 64) * 64}},
                                             row_major_order(4));
      launches.emplace_back(transpose_values(request_.schedule, inputs_[2], values));
    }
    gpu::Kernel kernel = write(values, launches);
    launches.emplace_back(std::move(kernel));
    return launches;
  }

 private:
  std::vector<gpu::Setting> settings() const {
    const RegisterPlan plan = registers();
    std::vector<gpu::Setting> settings = {
        {"Element", inputs_[0].dtype},
        {"warpgroups", tiling_.warpgroups},
        {"pingpong", tiling_.pingpongs()},
        {"keys", tiling_.keys},
        {"advance", advance_},
        {"stages", tiling_.stages},
        {"query_stages", query_stages_},
        {"qk_steps", qk_steps_},
        {"key_row_bytes", key_row_bytes()},
        {"value_row_bytes", value_row_bytes()},
        {"v_dim", v_dim_},
        {"value_chunks", tiling_.value_chunks},
        {"producer_registers", plan.producer},
        {"consumer_registers", plan.consumer},
        gpu::Setting(text("static constexpr Staged staged = Staged::{};", stages_bias_ ? "bias"
                                                                          : staged_    ? "mask"
                                                                                       : "nothing"))};
    std::ranges::copy(rules_.settings(), std::back_inserter(settings));
    return settings;
  }

  /// Adds to `before` what has to run first.
  gpu::Kernel write(const View& values, std::vector<gpu::Launch>& before) const {
    gpu::KernelWriter writer(request_.schedule);
    const DType type = inputs_[0].dtype;
    const RegisterPlan plan = registers();
    std::string source =
        "#include \"kernels/hopper_attention.cuh\"\n" + gpu::struct_text("Config", settings());
    source += define_wgmma("QkWgmma", {type, type, tiling_.keys});
    source += define_wgmma("PvWgmma", {type, type, pv_n(), /*from_registers=*/true});
    if (is_fp8_) {
      source += gpu::write_epilogue(writer, request_.step.fused, {.rows = {0, 1, 2}, .column = 3}, 8).source;
      source += "using PvGemm = PvGemmFp8<Config, PvWgmma, Epilogue>;\n";
    } else {
      source += "using PvGemm = PvGemm16<Config, PvWgmma>;\n";
    }
    const int key_columns = key_row_bytes() / element_bytes_;
    std::vector<std::string> maps = {
        writer.descriptor(tiled_map(inputs_[0], {1, 1, queries(), key_columns})),
        writer.descriptor(tiled_map(inputs_[1], {1, 1, tiling_.keys, key_columns})),
        writer.descriptor(
            tiled_map(values, {1, 1, is_fp8_ ? v_dim_ : tiling_.keys, value_row_bytes() / element_bytes_}))};
    maps.push_back(staged_ ? writer.descriptor(tiled_map(*staged_, {1, 1, queries(), 64}))
                           : std::string(maps[0]));
    source += text(R"(
INGOT_KERNEL({}, {}) {{
  HopperAttention<Config, QkWgmma, PvGemm>({{
      {}}}).run({});
}}
)",
                   plan.threads, tiling_.blocks, problem_text(writer, before), join(maps));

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
  int key_row_bytes() const { return is_fp8_ ? 128 : panel_row_bytes(32 * qk_steps_); }
  int value_row_bytes() const { return is_fp8_ ? 128 : panel_row_bytes(2 * v_dim_); }
  int key_and_value_bytes() const { return 32 * qk_steps_ + v_dim_ * element_bytes_; }

  int needed_registers() const {
    // In fp8 a mask may spill a few, which costs far less than widening the operands would.
    if (is_fp8_) return v_dim_ + tiling_.keys * 5 / 8 + 24;
    const AttentionExtras<View>& extras = rules_.extras();
    const bool loads_mask = extras.mask && (stages_bias_ || !staged_);
    const bool loads_floats = (loads_mask && !rules_.has_bits()) || (extras.bias && !stages_bias_);
    int terms = loads_floats ? 12 : loads_mask ? 4 + tiling_.keys / 16 : staged_ ? 4 : 0;
    if (const int columns = rules_.grid_columns(); columns > 0) {
      const int period = std::min(tiling_.keys / 8, columns / std::gcd(columns, 8));
      terms =
          4 + 2 * advance_ / columns + period * static_cast<int>(size_of(extras.column_bias.value().dtype));
    }
    if (rules_.function_size() > 0) terms += 8;
    return terms + v_dim_ / 2 + tiling_.keys * 3 / 4 + 20;
  }
  RegisterPlan registers() const {
    return plan_registers(tiling_.warpgroups, tiling_.blocks, needed_registers() + 8);
  }

  int staged_bytes() const {
    if (!staged_) return 0;
    const DType type = (stages_bias_ ? rules_.extras().bias : rules_.extras().mask).value().dtype;
    return queries() *
           static_cast<int>(round_up(tiling_.keys * static_cast<std::int64_t>(size_of(type)), 128));
  }

  int shared_bytes() const {
    const auto key_bytes = static_cast<int>(round_up(32 * qk_steps_, key_row_bytes()));
    const auto value_bytes = is_fp8_ ? pv_n() : static_cast<int>(round_up(2 * v_dim_, value_row_bytes()));
    // Each buffer has two mbarriers, and each stage a note.
    const int stage_bytes = tiling_.keys * (key_bytes + value_bytes) + staged_bytes() + 2 * 16 + 8;
    return query_stages_ * (queries() * key_bytes + 16) + tiling_.stages * stage_bytes;
  }

  bool has_room() const {
    constexpr int kept_by_system = 1024;
    return (round_up(shared_bytes(), 128) + kept_by_system) * tiling_.blocks <=
           request_.chip.shared_bytes_per_sm;
  }

  /// The members of an AttentionProblem.
  std::string problem_text(gpu::KernelWriter& writer, std::vector<gpu::Launch>& before) const {
    const Shape& q = inputs_[0].shape;
    const Shape& v = inputs_[2].shape;
    std::vector<std::string> members = {writer.narrow_argument(q[0]), writer.divisor(q[1]),
                                        writer.divisor(floor_div(q[1], v[1])),
                                        writer.divisor(ceil_div(q[2], queries()))};
    for (const Dim& size : {q[2], v[2], v[3], attention_.causal_offset.value_or(0)})
      members.push_back(writer.narrow_argument(size));
    members.push_back(text("float({})", attention_.scale));
    if (is_fp8_) {
      members.emplace_back("args");
    } else {
      const View& out = request_.step.outputs[0];
      const std::vector<std::string> output = {writer.pointer(out), writer.argument(out.strides[0]),
                                               writer.argument(out.strides[1]),
                                               writer.argument(out.strides[2])};
      members.push_back("{" + join(output) + "}");
    }
    members.push_back(rules_.operands(request_.schedule, writer, before));
    return join(members, ",\n      ");
  }

  gpu::StepRequest request_;
  gpu::ScoreRules rules_;
  AttentionTiling tiling_;
  const op::Attention& attention_;
  const std::vector<View>& inputs_;
  bool is_fp8_;
  int element_bytes_;
  int qk_steps_;
  int v_dim_;
  /// From one step's first key to the next's.
  int advance_;
  int query_stages_ = 2;
  Dim tiles_;
  std::optional<View> staged_;
  bool stages_bias_ = false;
};

bool is_supported(const Step& step) {
  const auto& attention = std::get<op::Attention>(*step.op);
  const std::span<const View> operands = std::span(step.inputs).first(3);
  const Shape& q = operands[0].shape;
  const Dim offset = attention.causal_offset.value_or(0);
  const auto suits = [](const View& view) {
    return view.shape[3].is_constant() && view.shape[3].sample() <= 512 && is_mappable(view);
  };
  const Shape& v = operands[2].shape;
  const bool can_store = is_fp8(step) ? v[3].sample() % 4 == 0 && gpu::fits_32_bits(v[0] * v[1] * v[2])
                                      : vector_width(step.outputs[0], 3, 8) == 8;
  return size_of(operands[0].dtype) <= 2 && can_store && attention.scale > 0 &&
         std::isnormal(static_cast<float>(attention.scale)) && std::ranges::all_of(operands, suits) &&
         gpu::fits_32_bits(q[0] * q[1] * q[2] * 4) && gpu::fits_32_bits(q[2] + offset) &&
         gpu::fits_32_bits(operands[1].shape[2] - offset);
}

}  // namespace

std::vector<gpu::Candidate> hopper_attention_candidates(const gpu::StepRequest& request) {
  if (!is_supported(request.step)) return {};
  using Tilings = std::span<const AttentionTiling>;
  std::vector<gpu::Candidate> candidates;
  const gpu::ScoreRules rules(request.step);
  const bool is_long = !is_fp8(request.step) && request.step.inputs[2].shape[3].sample() > 256;
  for (AttentionTiling tiling : is_fp8(request.step) ? Tilings(fp8_tilings) : Tilings(tilings)) {
    for (const int chunks : {1, 2, 4}) {
      tiling.value_chunks = chunks;
      const AttentionKernel kernel(request, rules, tiling);
      if ((chunks > 1) != is_long || !kernel.fits()) continue;
      // A grid's rows may bring two tilings to the same.
      if (std::ranges::count(candidates, kernel.name(), &gpu::Candidate::name) > 0) continue;
      candidates.push_back({kernel.name(), KernelFamily::native, kernel.microseconds(),
                            [kernel] { return kernel.launches(); }});
    }
  }
  return candidates;
}

}  // namespace ingot::cuda
