// Offers kernels/matrix/gemv.cuh for a GEMM whose M is at most 4, where a tile would be mostly empty. The
// candidates differ in how many threads share K: more threads shorten each one's chain of loads, and lengthen
// the reduction.
#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// With a larger M, arithmetic without tensor cores would take longer than reading the weights.
constexpr int largest_m = 4;
constexpr int threads = 256;

/// A configuration of kernels/matrix/gemv.cuh.
struct GemvTiling {
  int tile_m = 1;
  int tile_n = 1;
  int team = 1;
  int unroll = 1;

  int block_n() const { return threads / team * tile_n; }
};

Kernel gemv_kernel(const StepRequest& request, const Gemm& gemm, const GemvTiling& tiling) {
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, gemm.wide);
  const Dim n_blocks = ceil_div(gemm.n, tiling.block_n());
  const std::string shape =
      text("{{\n      .m = int({}), .n = {}, .k = {}, .n_blocks = {}}}", writer.argument(gemm.m),
           sizes.index(gemm.n), sizes.index(gemm.k), writer.divisor(n_blocks));
  const std::string config = struct_text("Config", {Setting(sizes.definition()),
                                                    {"tile_m", tiling.tile_m},
                                                    {"tile_n", tiling.tile_n},
                                                    {"team", tiling.team},
                                                    {"threads", threads},
                                                    {"unroll", tiling.unroll},
                                                    {"constant_b", gemm.b.constant}});
  Kernel kernel = finish_gemv(request, gemm, sizes,
                              {.name = "gemv",
                               .config = config,
                               .shape = text("GemvShape<Index> shape{}", shape),
                               .threads = threads,
                               .resident = 2,
                               .blocks = gemm.batches * n_blocks});
  kernel.shared_bytes = threads / request.chip.wave_size * tiling.tile_m * tiling.tile_n *
                        static_cast<int>(size_of(accumulator_type(gemm.a.dtype)));
  return kernel;
}

double gemv_microseconds(const Gemm& gemm, const GemvTiling& tiling, const Chip& chip) {
  constexpr double load_latency = 0.6;
  constexpr double resident_blocks = 3;
  const auto blocks =
      static_cast<double>(gemm.batches.sample() * divide_up(gemm.n.sample(), tiling.block_n()));
  const std::int64_t k_per_iteration = std::int64_t{tiling.team} * tiling.unroll * gemm.b.width;
  const auto iterations = static_cast<double>(divide_up(gemm.k.sample(), k_per_iteration));
  const double waiting =
      std::max(1.0, blocks / (chip.sms * resident_blocks)) * (iterations + 0.5) * load_latency;
  const double weights = static_cast<double>((gemm.batches * gemm.n * gemm.k).sample());
  const double reading = weight_bytes(gemm) / (chip.bytes_per_second * 1e-6);
  // Plain instructions run at about a thirtieth of the tensor cores' operations.
  const double computing =
      weights * (1.5 * tiling.tile_m + (gemm.b.encoding ? 4 : 1)) / (chip.flops_per_second * 1e-6 / 35);
  return launch_microseconds + std::max({reading, computing, waiting}) + 0.05 * waiting;
}

}  // namespace

Kernel finish_gemv(const StepRequest& request, const Gemm& gemm, const IndexWriter& sizes,
                   const GemvText& parts) {
  const Step& step = request.step;
  KernelWriter& writer = sizes.writer();
  const std::string a = source_text(gemm.a, step, sizes);
  const std::string b = source_text(gemm.b, step, sizes);
  const EpilogueCode epilogue = write_epilogue(writer, step.fused, gemm.axes, step.fused.is_paired ? 2 : 1);
  const std::string matrix = gemm.b.indexed ? text("\n  const i64 matrix = chosen_matrix({}, batch);",
                                                   writer.pointer(step.inputs.back()))
                                            : "";
  Kernel kernel = writer.finish(
      parts.name, text(R"({}{}#include "kernels/matrix/{}.cuh"

{}
{}{}{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  const {};
  [[maybe_unused]] const int batch = shape.batch();{}
  const GemvOperand<AccessA, Index> a{};
  const {}<AccessB, Index> b{};
  {}<Config, Epilogue>(args, shape, a, b);
}}
)",
                       includes_for(gemm.a.dtype),
                       gemm.b.encoding ? "#include \"kernels/matrix/encoded_weights.cuh\"\n" : "", parts.name,
                       epilogue.source, parts.config, access_text("AccessA", gemm.a, step),
                       access_text("AccessB", gemm.b, step), parts.threads, parts.resident, parts.shape,
                       matrix, a, gemm.b.encoding ? "EncodedWeights" : "GemvOperand", b, parts.name));
  kernel.grid = [blocks = parts.blocks](Bindings bindings) { return Grid{blocks.evaluate(bindings), 1, 1}; };
  kernel.threads = parts.threads;
  return kernel;
}

void add_gemv_candidates(const StepRequest& request, const Gemm& whole, std::vector<Candidate>& candidates) {
  // A symbolic M may grow, and then needs tiles.
  if (!whole.m.is_constant() || whole.m.sample() > largest_m || whole.grouped ||
      whole.a.kind != Operand::Kind::strided || !whole.b.k_major) {
    return;
  }
  Gemm narrowed = whole;
  narrowed.a.width = whole.a.k_major ? std::min(whole.a.width, whole.b.width) : 1;
  const auto gemm = std::make_shared<const Gemm>(std::move(narrowed));
  const int tile_m = static_cast<int>(whole.m.sample());
  const std::int64_t vectors = divide_up(whole.k.sample(), whole.b.width);
  const int unroll = whole.b.width > 16 ? 1 : 2;
  for (const int team : {16, 32, 64, 128, 256}) {
    if (team > 16 && team / 2 >= vectors) break;
    const GemvTiling tiling{.tile_m = tile_m, .tile_n = 4, .team = team, .unroll = unroll};
    candidates.push_back({.name = text("portable GEMV, {} threads along K", team),
                          .microseconds = gemv_microseconds(*gemm, tiling, request.chip),
                          .build = [request, gemm, tiling] {
                            return std::vector<Launch>{gemv_kernel(request, *gemm, tiling)};
                          }});
  }
}

}  // namespace ingot::gpu
