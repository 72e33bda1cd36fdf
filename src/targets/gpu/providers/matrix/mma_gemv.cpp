// Offers kernels/matrix/mma_gemv.cuh for a few rows by encoded weights. The candidates differ in a block's
// columns, which share each load of the activations but leave fewer blocks, and in how many waves share K.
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

constexpr int unroll = 2;
constexpr int registers_per_sm = 64 * 1024;

/// A configuration of kernels/matrix/mma_gemv.cuh.
struct MmaGemvTiling {
  int parts = 1;
  int m_tiles = 1;
  int n_tiles = 1;
  int waves = 1;

  int block_m() const { return 8 / parts * m_tiles; }
  int block_n() const { return 16 * n_tiles; }
  int threads() const { return 32 * waves; }
  int shared_bytes() const { return waves * block_m() * (block_n() + 8) * 4; }
  /// The codes that are loaded ahead, two sets of sums, the activations, and addresses.
  int registers() const {
    return 12 * unroll * n_tiles + 8 * m_tiles * n_tiles + 8 * m_tiles + 8 * n_tiles + 32;
  }
  /// How many blocks fit an SM's registers.
  int blocks() const { return registers_per_sm / (threads() * registers()); }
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
                                                    {"unroll", unroll},
                                                    {"constant_b", gemm.b.constant}});
  Kernel kernel = finish_gemv(request, gemm, sizes,
                              {.name = "mma_gemv",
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
  // One SM's instructions and bytes of activations in a microsecond.
  constexpr double issue_rate = 4000;
  constexpr double fetch_rate = 60e3;
  const auto count = [](const Dim& size, int part) {
    return static_cast<double>(divide_up(size.sample(), part));
  };
  const double blocks =
      count(gemm.batches, 1) * count(gemm.m, tiling.block_m()) * count(gemm.n, tiling.block_n());
  const double queued = std::ceil(blocks / chip.sms);
  const double steps = count(gemm.k, 4 * gemm.b.width);
  const double decoding = is_integer(gemm.b.encoding->code) ? 14 : 30;
  const int words = gemm.b.width / 8;
  const double instructions =
      words * (tiling.n_tiles * (decoding + 3 * tiling.m_tiles) + 8 * tiling.m_tiles) +
      tiling.n_tiles * (16 + 10 * tiling.m_tiles) + 20;
  const double rows = std::min<double>(tiling.block_m(), count(gemm.m, 1));
  const double computing =
      queued * (steps * instructions / issue_rate + rows * count(gemm.k, 1) * 2 / fetch_rate);
  const double waiting = std::max(1.0, queued / tiling.blocks()) *
                         (std::ceil(steps / (tiling.waves * unroll)) + 1) * load_latency;
  const double reading = weight_bytes(gemm) / (chip.bytes_per_second * 1e-6);
  return launch_microseconds + std::max({reading, computing, waiting}) + 0.1 * (computing + waiting);
}

}  // namespace

void add_mma_gemv_candidates(const StepRequest& request, const Gemm& whole,
                             std::vector<Candidate>& candidates) {
  if (!whole.b.encoding || request.chip.tensor_cores != TensorCores::mma_sync ||
      size_of(whole.a.dtype) != 2 || !whole.a.k_major || whole.a.width != 8 || whole.b.width < 8) {
    return;
  }
  Gemm narrowed = whole;
  const int width = narrowed.b.width = power_of_two_factor(whole.k, whole.b.width);
  const auto gemm = std::make_shared<const Gemm>(std::move(narrowed));
  const std::int64_t group = whole.b.encoding->group_k;
  const bool is_one_group = whole.k.is_constant() && whole.k.sample() <= group;
  const int parts = is_one_group ? 1 : 4 * width / power_of_two_factor(group, 4 * width);
  const auto needed =
      static_cast<unsigned>(std::min<std::int64_t>(divide_up(whole.m.sample(), 8 / parts), 4));
  const int m_tiles = static_cast<int>(std::bit_ceil(needed));
  for (const int n_tiles : {1, 2, 4}) {
    for (const int waves : {2, 4, 8, 16}) {
      const MmaGemvTiling tiling{.parts = parts, .m_tiles = m_tiles, .n_tiles = n_tiles, .waves = waves};
      const bool idles = waves > 2 && waves / 2 * unroll * 4 * width >= whole.k.sample();
      if (idles || tiling.blocks() == 0 || tiling.registers() > 255 ||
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
