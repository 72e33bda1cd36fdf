#include "targets/gpu/providers/norms/fusion.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "schedule/region.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::gpu {
namespace {

AxisOrder columns_last(const Step& step) {
  const int rank = static_cast<int>(step.fused.shape.size());
  return std::holds_alternative<op::Conv>(step.op.value()) ? channels_last_order(rank)
                                                           : row_major_order(rank);
}

}  // namespace

std::vector<Candidate> NormFusion::candidates(const Step& step) const {
  std::vector<Candidate> all;
  for (const auto& provider : providers) {
    for (Candidate& candidate : provider->candidates(request_for(step))) {
      if (!step.op || options.kernels.empty() || std::ranges::count(options.kernels, candidate.family) > 0)
        all.push_back(std::move(candidate));
    }
  }
  return all;
}

bool NormFusion::has_library(const Step& step) const {
  return std::ranges::count(candidates(step), KernelFamily::vendor, &Candidate::family) > 0;
}

bool ReservedSteps::contains(int position) const {
  if (positions_) return positions_->contains(position);
  const Dataflow flow(fusion_.schedule);
  const auto has_gemm = [&](int step) { return has_matrix_of_results(fusion_.schedule.steps[step]); };
  std::set<int>& positions = positions_.emplace();
  for (const auto& provider : fusion_.providers) {
    for (const Region& region : provider->regions(flow)) {
      if (std::ranges::none_of(region.steps, has_gemm)) continue;
      const std::optional<Step> joined = flow.join(region);
      if (joined && !provider->candidates(fusion_.request_for(*joined)).empty())
        positions.insert(region.steps.begin(), region.steps.end());
    }
  }
  return positions.contains(position);
}

void fuse_norms(const NormFusion& fusion) {
  fold_row_norms(fusion);
  fuse_head_loops(fusion);
  hand_over_group_moments(fusion);
}

bool has_matrix_of_results(const Step& step) {
  if (!step.op) return false;
  if (const auto* conv = std::get_if<op::Conv>(&*step.op)) return conv->groups == 1 && !conv->transposed;
  const auto* matmul = std::get_if<op::MatMul>(&*step.op);
  return matmul != nullptr && !matmul->encoding && step.inputs[1].rank() == 2;
}

std::optional<View> as_matrix(const Step& step, const View& view) {
  const View last = transposed(view, columns_last(step));
  return reshaped(last, {product(std::span(last.shape).first(last.rank() - 1)), last.shape.back()});
}

View as_epilogue_view(const Step& step, const View& matrix) {
  const AxisOrder order = columns_last(step);
  View view = {matrix.buffer, matrix.dtype, step.fused.shape, step.fused.shape, matrix.offset};
  view.strides[order.back()] = matrix.strides[1];
  Dim stride = matrix.strides[0];
  for (auto axis = order.rbegin() + 1; axis != order.rend(); ++axis) {
    view.strides[*axis] = stride;
    stride *= view.shape[*axis];
  }
  return view;
}

std::optional<int> store_of(const Step& step, const View& matrix) {
  if (!has_matrix_of_results(step) || !is_float(matrix.dtype) || bits_of(matrix.dtype) != 16)
    return std::nullopt;
  return whole_store_of(step, matrix);
}

std::optional<int> whole_store_of(const Step& step, const View& matrix) {
  const int vector = static_cast<int>(16 / size_of(matrix.dtype));
  if (step.fused.is_paired || !matrix.shape[1].is_constant() || vector_width(matrix, 1, vector) < vector)
    return std::nullopt;
  for (int i = 0; i < std::ssize(step.fused.stores); ++i) {
    const View& view = step.fused.stores[i].view;
    if (view.buffer == matrix.buffer && as_matrix(step, view) == matrix) return i;
  }
  return std::nullopt;
}

EpilogueExtras extras_of(const Step& step) { return step.extras ? *step.extras : EpilogueExtras(); }

double modelled_microseconds(const NormFusion& fusion, const Step& step) {
  double least = HUGE_VAL;
  for (const Candidate& candidate : fusion.candidates(step)) {
    if (candidate.family != KernelFamily::vendor) least = std::min(least, candidate.microseconds);
  }
  return least;
}

bool runs_within(const NormFusion& fusion, const Step& step, double microseconds) {
  // On a longer step, a library may beat a portable kernel by more than a norm costs.
  constexpr double short_microseconds = 15;
  const Candidate* able = nullptr;
  const std::vector<Candidate> candidates = fusion.candidates(step);
  for (const Candidate& candidate : candidates) {
    if (candidate.does_extras && (able == nullptr || candidate.microseconds < able->microseconds))
      able = &candidate;
  }
  if (able == nullptr || able->microseconds > microseconds) return false;
  if (able->family == KernelFamily::portable)
    return able->microseconds < short_microseconds || !fusion.has_library(step);
  // The tuner checks other kernels against a portable one.
  return !step.extras || !candidates_with_extras(fusion.request_for(step), *portable_provider()).empty();
}

void erase_steps(Schedule& schedule, const std::set<int>& positions) {
  for (auto position = positions.rbegin(); position != positions.rend(); ++position)
    schedule.steps.erase(schedule.steps.begin() + *position);
}

}  // namespace ingot::gpu
