#include "targets/cuda/hopper/hopper.h"

#include <algorithm>
#include <iterator>

#include "base/check.h"
#include "ir/matmul.h"
#include "schedule/blocked.h"
#include "schedule/prologues.h"
#include "targets/cuda/hopper/block_scales.h"
#include "targets/cuda/hopper/cluster_norm.h"
#include "targets/cuda/hopper/conv/conv_pair.h"
#include "targets/cuda/hopper/conv/lines.h"
#include "targets/cuda/hopper/conv/staged_gemm.h"
#include "targets/cuda/hopper/float_attention.h"
#include "targets/cuda/hopper/patches.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/providers/conv/regions.h"
#include "targets/gpu/providers/matrix/phases.h"
#include "targets/gpu/providers/recurrent/recurrent.h"

namespace ingot::cuda {
namespace {

gpu::RowGemmMma warpgroup_mma() {
  const auto define = [](const std::string& name, DType a, DType b, int n) {
    return "#include \"kernels/hopper_row_gemm.cuh\"\n" +
           define_wgmma(name + "Instruction", {a, b, n, /*from_registers=*/true, /*k_major=*/true}) +
           text("using {0} = WarpgroupMma<{0}Instruction>;\n", name);
  };
  return {"hopper", KernelFamily::native, 4, define};
}

class HopperProvider final : public gpu::KernelProvider {
 public:
  std::vector<gpu::Candidate> candidates(const gpu::StepRequest& request) const override {
    if (!request.step.parts.empty()) {
      std::vector<gpu::Candidate> candidates = gpu::row_gemm_candidates(request, warpgroup_mma());
      for (const auto offer : {staged_gemm_candidates, conv_pair_candidates})
        std::ranges::move(offer(request), std::back_inserter(candidates));
      const bool has_prologue = !request.step.parts[0].op;
      return candidates.empty() && has_prologue ? hopper_stem_candidates(request) : candidates;
    }
    const std::optional<Op>& op = request.step.op;
    if (!op) return cluster_norm_candidates(request);
    if (blocked::takes(*op)) return hopper_triangle_candidates(request);
    if (std::holds_alternative<op::Attention>(*op)) {
      const bool is_float32 = request.step.inputs[0].dtype == DType::f32;
      return is_float32 ? hopper_float_attention_candidates(request) : hopper_attention_candidates(request);
    }
    if (std::holds_alternative<op::PagedAttention>(*op)) return hopper_prefill_candidates(request);
    if (std::holds_alternative<op::Conv>(*op)) {
      std::vector<gpu::Candidate> candidates = hopper_gemm_candidates(request);
      gpu::add_phase_candidates(request, hopper_gemm_candidates, candidates);
      std::ranges::move(staged_gemm_candidates(request), std::back_inserter(candidates));
      add_line_candidates(request, candidates);
      add_grouped_patch_candidates(request, candidates);
      return candidates;
    }
    if (std::holds_alternative<op::Recurrent>(*op)) return gpu::clustered_recurrent_candidates(request);
    if (!is_matmul(*op)) return {};
    std::vector<gpu::Candidate> candidates = hopper_gemv_candidates(request);
    if (std::holds_alternative<op::MatMul>(*op) && weight_encoding(*op) == nullptr)
      std::ranges::move(hopper_gemm_candidates(request), std::back_inserter(candidates));
    std::ranges::move(staged_gemm_candidates(request), std::back_inserter(candidates));
    std::ranges::move(block_scaled_candidates(request), std::back_inserter(candidates));
    return candidates;
  }

  std::vector<Region> regions(const Dataflow& flow) const override {
    std::vector<Region> regions = gpu::row_gemm_regions(flow);
    for (const auto find : {prologue_regions, conv_pair_regions, staged_gemm_regions})
      std::ranges::move(find(flow), std::back_inserter(regions));
    return regions;
  }
};

/// A quarter of an SM has 512 registers for each lane, which its warps take in eights.
int share(std::int64_t registers, std::int64_t warps) {
  return static_cast<int>(std::min<std::int64_t>(registers / warps / 8 * 8, 248));
}

RegisterPlan with_producer_warpgroup(int consumers, int blocks, int producer) {
  const int pool = share(512, blocks * (consumers + 1)) * (consumers + 1);
  const int consumer = share(pool - producer, consumers);
  return {128 * (consumers + 1), std::min(pool - consumer * consumers, producer + 8), consumer, consumer};
}

}  // namespace

std::shared_ptr<const gpu::KernelProvider> hopper_provider() { return std::make_shared<HopperProvider>(); }

RegisterPlan plan_registers(int consumers, int blocks, int wanted) {
  const int with_one_producer_warp = share(512, divide_up(blocks * (4 * consumers + 1), 4));
  if (wanted <= with_one_producer_warp) return {128 * consumers + 32, 0, 0, with_one_producer_warp};
  return with_producer_warpgroup(consumers, blocks, 32);
}

RegisterPlan plan_splitting_registers(int consumers, int blocks) {
  return with_producer_warpgroup(consumers, blocks, 56);
}

}  // namespace ingot::cuda
