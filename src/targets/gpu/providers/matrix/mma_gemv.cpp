// Offers kernels/matrix/mma_gemv.cuh, or on AMD's chips amd_gemv.cuh, for a few rows by encoded weights. The
// candidates differ in a block's columns, which share each load of the activations but leave fewer blocks,
// and in how many waves share K.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/check.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// What sets mma.sync's kernel apart from that of AMD's matrix cores.
struct Form {
  const char* name;
  int wave_size;
  /// An instruction's rows of activations, and the parts of K that a column's lanes hold.
  int rows;
  int k_groups;
  int unroll;
  int most_m_tiles;
  int registers_per_sm;
  int most_registers;
  /// How many instructions, each on 16 columns, one SM issues in a microsecond.
  double issue_rate;

  bool is_amds() const { return rows == 16; }
};

Form form_for(const Chip& chip) {
  if (chip.tensor_cores == TensorCores::mma_sync) return {"mma_gemv", 32, 8, 4, 2, 4, 64 << 10, 255, 4000};
  if (chip.tensor_cores == TensorCores::mfma) return {"amd_gemv", 64, 16, 4, 2, 2, 128 << 10, 224, 4000};
  return {"amd_gemv", 32, 16, chip.repeats_operands ? 1 : 2, 4, 1, 128 << 10, 224, 16000};
}

/// A configuration of either kernel.
struct MmaGemvTiling {
  Form form;
  int parts = 1;
  int m_tiles = 1;
  int n_tiles = 1;
  int waves = 1;

  int block_m() const { return form.rows / parts * m_tiles; }
  int block_n() const { return 16 * n_tiles; }
  int threads() const { return form.wave_size * waves; }
  int shared_bytes() const { return waves * block_m() * (block_n() + 8) * 4; }
  /// What is loaded ahead, two sets of sums, the activations, and addresses.
  int registers() const {
    if (!form.is_amds())
      return 12 * form.unroll * n_tiles + 8 * m_tiles * n_tiles + 8 * m_tiles + 8 * n_tiles + 32;
    const int lane_sums = 16 * 16 / form.wave_size;
    return form.unroll * (6 * n_tiles + 16 * m_tiles) + 2 * lane_sums * m_tiles * (n_tiles + 1) +
           9 * n_tiles + 56;
  }
  /// How many blocks fit an SM's registers.
  int blocks() const { return form.registers_per_sm / (threads() * registers()); }
};

Kernel mma_gemv_kernel(const StepRequest& request, const Gemm& gemm, const MmaGemvTiling& tiling) {
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, gemm.wide);
  const Dim m_blocks = ceil_div(gemm.m, tiling.block_m());
  const Dim n_blocks = ceil_div(gemm.n, tiling.block_n());
  const std::string shape = text(
      "{{\n      .m = {}, .n = {}, .k = {},\n      .m_blocks = {}, .n_blocks = {}}}", sizes.index(gemm.m),
      sizes.index(gemm.n), sizes.index(gemm.k), writer.divisor(m_blocks), writer.divisor(n_blocks));
  const std::string config = struct_text("Config", {Setting(sizes.definition()),
                                                    {"parts", tiling.parts},
                                                    {"m_tiles", tiling.m_tiles},
                                                    {"n_tiles", tiling.n_tiles},
                                                    {"waves", tiling.waves},
                                                    {"unroll", tiling.form.unroll},
                                                    {"constant_b", gemm.b.constant}});
  Kernel kernel = finish_gemv(request, gemm, sizes,
                              {.name = tiling.form.name,
                               .config = config,
                               .shape = text("MmaGemvShape<Index> shape{}", shape),
                               .threads = tiling.threads(),
                               .resident = tiling.blocks(),
                               .blocks = gemm.batches * m_blocks * n_blocks});
  kernel.shared_bytes = tiling.shared_bytes();
  return kernel;
}

double mma_gemv_microseconds(const Gemm& gemm, const MmaGemvTiling& tiling, const Chip& chip) {
  constexpr double load_latency = 0.6;
  // One SM's bytes of activations in a microsecond.
  constexpr double fetch_rate = 60e3;
  const auto count = [](const Dim& size, int part) {
    return static_cast<double>(divide_up(size.sample(), part));
  };
  const double blocks =
      count(gemm.batches, 1) * count(gemm.m, tiling.block_m()) * count(gemm.n, tiling.block_n());
  const double queued = std::ceil(blocks / chip.sms);
  const double steps = count(gemm.k, tiling.form.k_groups * gemm.b.width);
  const double decoding = is_integer(gemm.b.encoding->code) || gemm.b.converted ? 14 : 30;
  const int words = gemm.b.width / 8;
  const double instructions =
      words * (tiling.n_tiles * (decoding + 3 * tiling.m_tiles) + 8 * tiling.m_tiles) +
      tiling.n_tiles * (16 + 10 * tiling.m_tiles) + 20;
  const double rows = std::min<double>(tiling.block_m(), count(gemm.m, 1));
  const double computing =
      queued * (steps * instructions / tiling.form.issue_rate + rows * count(gemm.k, 1) * 2 / fetch_rate);
  const double waiting = std::max(1.0, queued / tiling.blocks()) *
                         (std::ceil(steps / (tiling.waves * tiling.form.unroll)) + 1) * load_latency;
  const double reading = weight_bytes(gemm) / (chip.bytes_per_second * 1e-6);
  return launch_microseconds + std::max({reading, computing, waiting}) + 0.1 * (computing + waiting);
}

}  // namespace

void add_mma_gemv_candidates(const StepRequest& request, const Gemm& whole,
                             std::vector<Candidate>& candidates) {
  if (!whole.b.encoding || request.chip.tensor_cores == TensorCores::none || size_of(whole.a.dtype) != 2 ||
      !whole.a.k_major || whole.a.width != 8 || whole.b.width < 8) {
    return;
  }
  const Form form = form_for(request.chip);
  if (form.is_amds() && (whole.wide || !mma_for(request, whole.a.dtype).buffers(whole.a.view))) return;
  Gemm narrowed = whole;
  const int width = narrowed.b.width = power_of_two_factor(whole.k, whole.b.width);
  const auto gemm = std::make_shared<const Gemm>(std::move(narrowed));
  const std::int64_t group = whole.b.encoding->group_k;
  const bool is_one_group = whole.k.is_constant() && whole.k.sample() <= group;
  const int step = form.k_groups * width;
  const int parts = is_one_group ? 1 : step / power_of_two_factor(group, step);
  const auto needed = static_cast<unsigned>(
      std::min<std::int64_t>(divide_up(whole.m.sample(), form.rows / parts), form.most_m_tiles));
  const int m_tiles = static_cast<int>(std::bit_ceil(needed));
  for (const int n_tiles : {1, 2, 4}) {
    for (const int waves : {2, 4, 8, 16}) {
      const MmaGemvTiling tiling{
          .form = form, .parts = parts, .m_tiles = m_tiles, .n_tiles = n_tiles, .waves = waves};
      const bool idles = waves > 2 && waves / 2 * form.unroll * step >= whole.k.sample();
      if (idles || tiling.blocks() == 0 || tiling.registers() > form.most_registers ||
          tiling.shared_bytes() > request.chip.shared_bytes_per_block) {
        continue;
      }
      candidates.push_back(
          {.name = text("portable MMA GEMV {}x{} on {} waves", tiling.block_m(), tiling.block_n(), waves),
           .microseconds = mma_gemv_microseconds(*gemm, tiling, request.chip),
           .build = [request, gemm, tiling] {
             return std::vector<Launch>{mma_gemv_kernel(request, *gemm, tiling)};
           }});
    }
  }
}

}  // namespace ingot::gpu
