// Offers kernels/generation/hopper_prefill.cuh for a PagedAttention whose tokens are enough to keep the chip
// busy without split-KV. The portable kernel for decoding follows it, and takes the tokens that are alone.
#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/providers/matrix/paged_attention.h"

namespace ingot::cuda {
namespace {

constexpr int rows = 128;

gpu::AttentionTile tile_for(const gpu::AttentionProblem& problem) {
  const auto dim =
      static_cast<int>(round_up(std::max(problem.head_dim().sample(), problem.value_dim().sample()), 64));
  return {.rows = rows, .keys = dim <= 128 ? 128 : 64, .waves = 12, .qk_dim = dim, .v_dim = dim};
}

std::vector<gpu::Launch> launches(const gpu::StepRequest& request, const gpu::Mma& mma) {
  gpu::PagedProblem paged(request.step);
  const Dim groups = paged.split_groups(rows);
  const gpu::AttentionTile tile = tile_for(paged.problem);
  const int tokens_per_tile = rows / paged.problem.group;
  const int stages = tile.qk_dim == 64 ? 3 : 2;
  const int query_stages = tile.qk_dim == 256 ? 1 : 2;
  const DType type = paged.problem.q.dtype;
  const RegisterPlan registers = plan_splitting_registers(2, 1);

  gpu::KernelWriter writer(request.schedule);
  std::string source = mma.include() + "#include \"kernels/generation/hopper_prefill.cuh\"\n";
  source += define_wgmma("QkWgmma", {type, type, tile.keys});
  source += define_wgmma("PvWgmma", {type, type, tile.v_dim, /*from_registers=*/true});
  source += gpu::paged_kernel_text(request, paged, mma, tile,
                                   {{"Element", type},
                                    {"value_row_bytes", 128},
                                    {"tokens_per_tile", tokens_per_tile},
                                    {"stages", stages},
                                    {"query_stages", query_stages},
                                    {"producer_registers", registers.producer},
                                    {"consumer_registers", registers.consumer}},
                                   1, {"nullptr", "nullptr"}, writer);
  gpu::Kernel kernel = writer.finish(
      "paged_prefill", source + "  HopperPrefill<Config, QkWgmma, PvWgmma>(problem).run();\n}\n");
  kernel.grid = [tiles = ceil_div(paged.tokens, tokens_per_tile) * groups,
                 sms = std::int64_t{request.chip.sms}](Bindings bindings) {
    return gpu::Grid{std::min(tiles.evaluate(bindings), sms), 1, 1};
  };
  kernel.threads = registers.threads;
  // Each buffer has two mbarriers, and each stage of queries a note.
  kernel.shared_bytes =
      2 * stages * (2 * tile.keys * tile.qk_dim + 16) + query_stages * (2 * rows * tile.qk_dim + 32);
  return {kernel, gpu::paged_decoding_kernel(request, mma, tokens_per_tile)};
}

}  // namespace

std::vector<gpu::Candidate> hopper_prefill_candidates(const gpu::StepRequest& request) {
  const gpu::PagedProblem paged(request.step);
  const gpu::AttentionProblem& problem = paged.problem;
  const gpu::Mma mma = gpu::mma_for(request, problem.q.dtype);
  // Products get a new plan at these counts too. With fewer tokens, a long context needs split-KV.
  const std::int64_t most_split_tokens = problem.q.shape[1].fix() >= 24 ? 128 : 512;
  if (paged.table == nullptr || !paged.has_prompts() ||
      !gpu::suits_paged_decoding(paged, mma, request.chip) || vector_width(problem.out, 3, 8) != 8 ||
      !decide_less(most_split_tokens, paged.tokens))
    return {};
  // The tuner cannot time it, and it is always quicker than the portable kernel.
  return {{"hopper paged prefill", KernelFamily::native, gpu::launch_microseconds,
           [request, mma] { return launches(request, mma); }}};
}

}  // namespace ingot::cuda
