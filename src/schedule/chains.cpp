// Between two GEMMs there are often several steps that each take less time than a launch, such as RoPE and
// the writes to a KV cache. They can share a launch if no row needs another's results. That is read from the
// views: every step must reach a shared buffer only within the row's own stretch of it.
#include "schedule/chains.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <utility>

namespace ingot {
namespace {

/// Bounds a kernel's compile time and its count of arguments.
constexpr int most_steps = 16;
constexpr std::size_t most_instructions = 256;
/// What one block does for a row, in one step.
constexpr std::int64_t most_points = 8192;
constexpr std::int64_t longest_reduction = 512;

/// How much of the leading axis each row has, if that is static and the step is small.
std::optional<std::int64_t> extent_per_row(const Step& step, const Dim& rows) {
  const Shape& shape = points_of(step);
  if (shape.empty()) return rows == 1 ? std::optional(1) : std::nullopt;
  const std::optional<Dim> extent = exact_div(shape[0], rows);
  const auto inner = std::span(shape).subspan(1);
  if (!extent || !extent->is_constant() || !is_static(inner) || extent->sample() > most_points ||
      extent->sample() * product(inner).sample() > most_points)
    return std::nullopt;
  if (rows != 1 && step.fused.reduced_rank == std::ssize(shape)) return std::nullopt;
  return extent->sample();
}

/// The bytes from one row to the next, if the view keeps each row within its own stretch of that length.
std::optional<std::int64_t> row_pitch(const View& view, const Dim& rows) {
  if (view.rank() == 0 || !is_static(view.strides) || !view.offset.is_constant()) return std::nullopt;
  const std::optional<Dim> extent = exact_div(view.shape[0], rows);
  if (!extent || !extent->is_constant()) return std::nullopt;
  std::int64_t lowest = view.offset.sample();
  std::int64_t highest = lowest;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t reach =
        ((axis == 0 ? *extent : view.shape[axis]).sample() - 1) * view.strides[axis].sample();
    (reach < 0 ? lowest : highest) += reach;
  }
  const std::int64_t pitch = extent->sample() * view.strides[0].sample();
  if (lowest < 0 || highest >= pitch) return std::nullopt;
  return pitch * static_cast<std::int64_t>(size_of(view.dtype));
}

/// Whether the step reaches the buffer at places that depend on data.
bool indexes(const Step& step, int buffer) {
  if (step.op) return step.outputs[0].buffer == buffer;
  return std::ranges::any_of(step.fused.instructions, [&](const Instruction& instruction) {
    return instruction.index >= 0 && instruction.view.buffer == buffer;
  });
}

bool reads_from(const Step& reader, const Step& writer) {
  const std::vector<const View*> written = writes_of(writer);
  return std::ranges::any_of(reads_of(reader), [&](const View* read) {
    return std::ranges::count(written, read->buffer, &View::buffer) > 0;
  });
}

bool keeps_rows_apart(std::span<const Step> steps, const Chain& chain) {
  if (!std::ranges::all_of(chain.steps,
                           [&](int step) { return extent_per_row(steps[step], chain.rows).has_value(); }))
    return false;
  if (chain.rows == 1) return true;
  for (const int writer : chain.steps) {
    for (const int reader : chain.steps) {
      if (reader <= writer) continue;
      for (const View* written : writes_of(steps[writer])) {
        for (const View* read : reads_of(steps[reader])) {
          if (read->buffer != written->buffer) continue;
          const std::optional<std::int64_t> pitch = row_pitch(*written, chain.rows);
          if (!pitch || pitch != row_pitch(*read, chain.rows) || indexes(steps[writer], read->buffer) ||
              indexes(steps[reader], read->buffer))
            return false;
        }
      }
    }
  }
  return true;
}

/// Sets the most rows that suit the chain's steps. False if none do.
bool find_rows(std::span<const Step> steps, Chain& chain) {
  std::int64_t common = 0;
  Dim symbolic = 1;
  for (const int step : chain.steps) {
    const Shape& shape = points_of(steps[step]);
    const Dim leading = shape.empty() ? 1 : shape[0];
    const std::int64_t factor = leading.known_divisor();
    common = std::gcd(common, factor);
    symbolic = exact_div(leading, factor).value_or(leading);
  }
  // A loop's leading axis may have merged with the next ones, so a row may be any part of it.
  constexpr std::int64_t most_tried = 64;
  // Vectors need rows of a few elements.
  constexpr std::int64_t vector = 8;
  std::int64_t first = symbolic == 1 ? common : 1;
  while (first % 2 == 0 && first * vector > common &&
         std::ranges::any_of(chain.steps, [&](int step) { return points_of(steps[step]).size() == 1; }))
    first /= 2;
  for (std::int64_t joined = 1; joined <= std::min(first, most_tried); ++joined) {
    chain.rows = symbolic * (first / joined);
    if (first % joined == 0 && keeps_rows_apart(steps, chain)) return true;
  }
  chain.rows = symbolic;
  return keeps_rows_apart(steps, chain);
}

bool is_small_work(const Step& step) {
  if (step.op) return std::holds_alternative<op::Update>(*step.op) && std::get<op::Update>(*step.op).distinct;
  const auto reduced = std::span(step.fused.shape).last(step.fused.reduced_rank);
  return is_static(reduced) && product(reduced).sample() <= longest_reduction;
}

/// Joins a step to the chains that it reads from. If it cannot, they stay as they are.
bool add_step(std::span<const Step> steps, int added, std::vector<Chain>& chains) {
  if (!is_small_work(steps[added])) return false;
  std::map<int, int> depths = {{added, 0}};
  std::vector<Chain> others;
  for (const Chain& chain : chains) {
    bool is_read = false;
    for (std::size_t i = 0; i < chain.steps.size(); ++i) {
      // An Update also comes after whatever reads the rows that it replaces.
      const Step& earlier = steps[chain.steps[i]];
      if (steps[added].op && reads_from(earlier, steps[added])) return false;
      if (!reads_from(steps[added], earlier)) continue;
      is_read = true;
      depths[added] = std::max(depths[added], chain.depths[i] + 1);
    }
    for (std::size_t i = 0; is_read && i < chain.steps.size(); ++i) depths[chain.steps[i]] = chain.depths[i];
    if (!is_read) others.push_back(chain);
  }
  Chain joined;
  for (const auto& [step, depth] : depths) {
    joined.steps.push_back(step);
    joined.depths.push_back(depth);
  }
  if (!find_rows(steps, joined)) return false;
  others.push_back(std::move(joined));
  chains = std::move(others);
  return true;
}

}  // namespace

std::vector<Region> chain_regions(const Dataflow& flow) {
  const std::vector<Step>& steps = flow.schedule().steps;
  std::vector<Region> regions;
  for (int next = 0; next < std::ssize(steps);) {
    Region region;
    std::vector<Chain> chains;
    std::size_t instructions = 0;
    for (; next < std::ssize(steps) && std::ssize(region.steps) < most_steps; ++next) {
      instructions += steps[next].fused.instructions.size();
      if (instructions > most_instructions || !add_step(steps, next, chains)) break;
      region.steps.push_back(next);
    }
    if (region.steps.empty()) ++next;
    if (region.steps.size() > 1) regions.push_back(std::move(region));
  }
  return regions;
}

std::vector<Chain> chains_of(std::span<const Step> steps) {
  std::vector<Chain> chains;
  for (int step = 0; step < std::ssize(steps); ++step) {
    if (!add_step(steps, step, chains)) return {};
  }
  return chains;
}

const Shape& points_of(const Step& step) { return step.op ? step.inputs[2].shape : step.fused.shape; }

}  // namespace ingot
