#include "targets/gpu/providers/provider.h"

#include <algorithm>
#include <iterator>

#include "ir/matmul.h"
#include "schedule/bags.h"
#include "schedule/blocked.h"
#include "schedule/chains.h"
#include "targets/gpu/providers/conv/regions.h"
#include "targets/gpu/providers/loops/bags.h"
#include "targets/gpu/providers/recurrent/recurrent.h"

namespace ingot::gpu {
namespace {

class PortableProvider final : public KernelProvider {
 public:
  std::vector<Candidate> candidates(const StepRequest& request) const override {
    const Step& main = main_part(request.step);
    if (is_bag(main)) return bag_candidates(request);
    if (main.op && std::holds_alternative<op::Recurrent>(*main.op)) return recurrent_candidates(request);
    return is_matrix_step(request.step) ? matrix_candidates(request) : general_candidates(request);
  }

  std::vector<Region> regions(const Dataflow& flow) const override {
    std::vector<Region> regions;
    for (const auto find : {bag_regions, separable_regions, row_gemm_regions, chain_regions})
      std::ranges::move(find(flow), std::back_inserter(regions));
    return regions;
  }
};

}  // namespace

std::shared_ptr<const KernelProvider> portable_provider() { return std::make_shared<PortableProvider>(); }

bool is_matrix_step(const Step& step) {
  if (!step.op) return std::ranges::any_of(step.parts, is_matrix_step);
  return is_matmul(*step.op) || std::holds_alternative<op::Conv>(*step.op) ||
         std::holds_alternative<op::Attention>(*step.op) ||
         std::holds_alternative<op::PagedAttention>(*step.op) ||
         std::holds_alternative<op::Recurrent>(*step.op) || blocked::takes(*step.op);
}

}  // namespace ingot::gpu
