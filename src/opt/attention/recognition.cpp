// Attention fusion. From a MatMul, it walks back through a softmax to the MatMul of the scores, collecting
// the scales, masks, softcap and sinks on the way, and emits one Attention. Its kernels use an online softmax
// and never store the scores, so no step between the two may have another reader. For a target that generates
// its kernels, any other pointwise work on the scores becomes the attention's function.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/matmul.h"
#include "opt/attention/score_functions.h"
#include "opt/match.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

/// A fused kernel keeps a row of the result in registers. Past this, two GEMMs are faster.
constexpr std::int64_t widest_quick_head = 256;
/// A head up to this wide is still fused where it has so many scores that their memory matters more.
constexpr std::int64_t widest_head = 512;
constexpr std::int64_t many_scores = 1 << 22;
/// Steps looked through between two of attention's landmarks.
constexpr int most_steps = 24;
/// A higher number that replaces scores is not meant as a mask.
constexpr double highest_fill = -1e4;

/// Something done to the scores between their product and the softmax.
struct Masking {
  /// What is added; or, with `keep`, the number that replaces the other scores.
  Value operand;
  /// What the scores are multiplied by afterwards.
  double factor = 1;
  Value keep;
  bool keeps_where_false = false;

  double fill() const { return *scalar_of(operand) * factor; }
};

struct Scores {
  Value product;
  double factor = 1;
  /// In the order applied.
  std::vector<Masking> maskings;
  double softcap = 0;
  /// Comes before the maskings, and is followed by a multiplication by `later_factor`.
  std::optional<ScoreWork> work;
  double later_factor = 1;
};

bool changes_only_form(Value value) {
  return regroups_batches(value) || (value.as<op::Cast>() && uncast(value) != value);
}

std::optional<Scores> trace_scores(Value value, double factor, int steps, bool takes_work);

/// For the steps that an Attention has attributes or operands for.
std::optional<Scores> trace_known_step(Value value, double factor, int steps, bool takes_work) {
  const auto trace_operand = [&](Value operand, double its_factor) {
    return has_one_use(operand) ? trace_scores(operand, its_factor, steps - 1, takes_work) : std::nullopt;
  };
  if (is_plain_matmul(*value.node)) return Scores{value, factor, {}};
  if (value.is(Fn::tanh)) {
    std::optional<Scores> scores = trace_operand(value.input(0), factor);
    if (!scores || !scores->maskings.empty() || scores->softcap != 0 || scores->work) return std::nullopt;
    scores->softcap = factor;
    return scores;
  }
  if (value.as<op::Reshape>() || changes_only_form(value)) {
    std::optional<Scores> scores = trace_operand(value.input(0), factor);
    // A cast to 16 bits may make a finite mask infinite.
    const bool narrows = size_of(value.dtype()) == 2 && value.dtype() != value.input(0).dtype();
    return scores && narrows && !scores->maskings.empty() ? std::nullopt : scores;
  }
  if (const std::optional<Scaled> scaled = as_scaled(value); scaled && scaled->factor > 0) {
    return trace_operand(scaled->x, factor * scaled->factor);
  }
  const auto masked = [&](Value inner, const Masking& masking) {
    std::optional<Scores> scores = trace_operand(inner, factor);
    if (scores) scores->maskings.push_back(masking);
    return scores;
  };
  if (value.is(Fn::sub)) return masked(value.input(0), {value.input(1), -factor});
  if (value.is(Fn::add)) {
    for (const auto& [inner, mask] : either_order(value)) {
      if (std::optional<Scores> scores = masked(inner, {mask, factor})) return scores;
    }
  }
  if (!value.is(Fn::select)) return std::nullopt;
  for (const int filled : {2, 1}) {
    if (scalar_of(value.input(filled)).value_or(0) * factor <= highest_fill) {
      return masked(value.input(3 - filled), {value.input(filled), factor, value.input(0), filled == 1});
    }
  }
  return std::nullopt;
}

/// Follows `value` back to a product, through steps that nothing else reads. `factor` multiplies it later.
std::optional<Scores> trace_scores(Value value, double factor, int steps, bool takes_work) {
  if (steps == 0) return std::nullopt;
  std::optional<Scores> scores = trace_known_step(value, factor, steps, takes_work);
  if (scores || !takes_work) return scores;
  const std::optional<ScoreWork> work = trace_score_work(value);
  if (!work) return std::nullopt;
  return Scores{.product = work->product, .factor = work->scale, .work = work, .later_factor = factor};
}

/// In one mask, the numbers that replace scores must be told from those that are added by their size alone.
bool can_combine(const std::vector<Masking>& maskings) {
  return maskings.size() == 1 || std::ranges::all_of(maskings, [](const Masking& masking) {
           return !masking.keep || masking.fill() <= absorbing_score;
         });
}

/// Whether the combined mask may hide a NaN key that the maskings would not: an added term as low as a fill
/// is taken for one.
bool may_hide_more(const std::vector<Masking>& maskings) {
  const auto replaces = [](const Masking& masking) { return static_cast<bool>(masking.keep); };
  return std::ranges::any_of(maskings, replaces) && !std::ranges::all_of(maskings, replaces);
}

/// Half of the highest fill, which leaves room for rounding it and for what is added to it later.
std::optional<double> replacing_limit(const std::vector<Masking>& maskings) {
  std::optional<double> limit;
  for (const Masking& masking : maskings) {
    if (masking.keep) limit = std::max(limit, std::optional(masking.fill() / 2));
  }
  return limit;
}

/// One mask of this shape, which is what the maskings would make of scores of zero.
Value combined_mask(Builder& b, const std::vector<Masking>& maskings, const Shape& shape, DType score_type) {
  const bool stays = std::ranges::all_of(maskings, [&](const Masking& masking) {
    return !masking.keep && masking.factor == 1 && masking.operand.dtype() == score_type;
  });
  const DType type = stays ? score_type : DType::f32;
  Value mask;
  for (const Masking& masking : maskings) {
    if (masking.keep) {
      const Value keep = b.reshape(masking.keep, shape);
      const Value kept = mask ? mask : b.scalar(type, 0);
      const Value fill = b.scalar(type, masking.fill());
      mask = masking.keeps_where_false ? b.select(keep, fill, kept) : b.select(keep, kept, fill);
    } else {
      const Value term = b.mul(b.cast(b.reshape(masking.operand, shape), type), masking.factor);
      mask = mask ? b.add(mask, term) : term;
    }
  }
  return mask;
}

struct Probabilities {
  Value softmax;
  bool zero_nan_rows = false;
  /// Whether the softmax's last column is left out.
  bool drops_last = false;
  /// If set, rows in which this is minus infinity throughout give zeros.
  Value tested_scores;
};

/// The scores, if the condition says of each of their rows that it is minus infinity throughout, or if
/// `is_negated` that it is not. Otherwise null.
Value tested_for_masked_rows(Value condition, bool is_negated) {
  bool is_reduced = false;
  Value value = condition;
  for (int step = 0; step < most_steps && has_one_use(value); ++step, value = value.input(0)) {
    const auto* reduce = value.as<op::Reduce>();
    if (value.is(Fn::equal)) {
      if (is_negated || scalar_of(value.input(1)) != -std::numeric_limits<double>::infinity()) break;
      const Value tested = value.input(0);
      if (is_reduced) return tested;
      const auto* largest = tested.as<op::Reduce>();
      const bool is_largest = largest != nullptr && *largest == op::Reduce{Combine::max, {tested.rank() - 1}};
      return is_largest && has_one_use(tested) ? tested.input(0) : Value();
    }
    if (value.is(Fn::bit_not) && value.dtype() == DType::boolean) {
      is_negated = !is_negated;
    } else if (reduce != nullptr && !is_reduced &&
               *reduce == op::Reduce{is_negated ? Combine::max : Combine::min, {value.rank() - 1}}) {
      is_reduced = true;
    } else if (!value.as<op::Broadcast>() && !(value.as<op::Cast>() && !is_float(value.input(0).dtype()))) {
      break;
    }
  }
  return {};
}

bool drops_last_column(Value value) {
  const auto* slice = value.as<op::Slice>();
  if (slice == nullptr) return false;
  Shape whole = value.shape();
  whole.back() += 1;
  return whole == value.input(0).shape() && slice->starts == Shape(whole.size()) &&
         std::ranges::count(slice->steps, 1) == value.rank();
}

std::optional<Probabilities> trace_probabilities(Value value) {
  bool zeroes = false;
  bool drops_last = false;
  Value tested;
  int expected_uses = 1;
  for (int step = 0; step < most_steps && value.node->uses == expected_uses; ++step) {
    if (const auto* softmax = value.as<op::Softmax>()) {
      if (softmax->log || softmax->axis != value.rank() - 1) break;
      if (tested && (drops_last || tested != value.input(0))) break;
      return Probabilities{value, zeroes, drops_last, tested};
    }
    if (changes_only_form(value) || (!drops_last && drops_last_column(value))) {
      drops_last |= drops_last_column(value);
      value = value.input(0);
      expected_uses = 1;
    } else if (value.is(Fn::select) && value.input(0).is(Fn::is_nan) && has_one_use(value.input(0)) &&
               value.input(0).input(0) == value.input(2) && scalar_of(value.input(1)) == 0) {
      value = value.input(2);
      expected_uses = 2;
      zeroes = true;
    } else if (value.is(Fn::select) && !tested) {
      const int kept = scalar_of(value.input(1)) == 0 ? 2 : 1;
      tested = tested_for_masked_rows(value.input(0), /*is_negated=*/kept == 1);
      if (!tested || scalar_of(value.input(3 - kept)) != 0 || !value.input(kept).as<op::Softmax>()) break;
      value = value.input(kept);
      expected_uses = 1;
    } else {
      break;
    }
  }
  return std::nullopt;
}

/// What a softmax is taken of.
struct Logits {
  Value scores;
  /// [1, heads or 1, 1, 1], for a last column that is concatenated to the scores.
  Value sinks;
};

std::optional<Logits> trace_logits(const Probabilities& probabilities) {
  Value value = probabilities.softmax.input(0);
  if (!probabilities.drops_last) return Logits{value, {}};
  int expected_uses = 1;
  for (int step = 0; step < most_steps && value.node->uses == expected_uses; ++step) {
    if (const auto* concat = value.as<op::Concat>()) {
      if (concat->axis != 3 || value.rank() != 4 || value.node->inputs.size() != 2) break;
      const Value sinks = unbroadcast(value.input(1));
      if (value.input(1).dim(3) != 1 || sinks.dim(0) != 1 || sinks.dim(2) != 1) break;
      return Logits{value.input(0), sinks};
    }
    // The softmax subtracts each row's maximum itself.
    const Value largest = value.is(Fn::sub) ? unbroadcast(value.input(1)) : value;
    const auto* reduce = largest.as<op::Reduce>();
    const bool shifts = value.is(Fn::sub) && reduce != nullptr && has_one_use(largest) &&
                        *reduce == op::Reduce{Combine::max, {3}} && largest.input(0) == value.input(0);
    if (!shifts && !changes_only_form(value)) break;
    value = value.input(0);
    expected_uses = shifts ? 2 : 1;
  }
  return std::nullopt;
}

/// `value` without the positive numbers that multiply it, which move into `factor`.
Value unscaled(Builder& b, Value value, double& factor) {
  const ViewChain chain = view_chain(value);
  const std::optional<Scaled> scaled = as_scaled(uncast(chain.source));
  if (!scaled || scaled->factor <= 0) return value;
  const Value x = scaled->x.dtype() == value.dtype() ? scaled->x : uncast(scaled->x);
  if (x.dtype() != value.dtype()) return value;
  factor *= scaled->factor;
  return chain.applied_to(b, x);
}

/// [batch, heads] for scores with any number of leading axes. A split that the graph makes somewhere is
/// preferred, because the operands are views in that shape.
Shape batch_and_heads(const Scores& scores) {
  const Value q = scores.product.input(0);
  std::vector<Value> candidates = {q};
  for (const Masking& masking : scores.maskings) candidates.push_back(masking.operand);
  if (regroups_batches(q)) candidates.push_back(q.input(0));
  for (const Value& candidate : candidates) {
    if (candidate.rank() == 4 && candidate.dim(2) == q.dim(-2) &&
        candidate.dim(0) * candidate.dim(1) * q.dim(-2) * q.dim(-1) == q.type().elements())
      return {candidate.dim(0), candidate.dim(1)};
  }
  const std::span<const Dim> leading = std::span(q.shape()).first(q.rank() - 2);
  if (leading.size() < 2) return {product(leading), 1};
  return {product(leading.first(leading.size() - 1)), leading.back()};
}

bool suits_fused_kernel(Value q, Value keys, Value v, DType result) {
  const Dim scores = q.dim(-2) * keys.dim(-1);
  const std::int64_t widest = is_at_most(scores, many_scores - 1) ? widest_quick_head : widest_head;
  // Layers with a softmax between them are faster as GEMMs with packed weights.
  const auto is_layer = [&](Value x) { return x.node->is_constant && x.rank() < q.rank(); };
  const bool are_layers = (keys.node->is_constant && v.node->is_constant) || is_layer(keys) || is_layer(v);
  return !are_layers && q.dtype() != DType::f64 && is_arithmetic(q.dtype()) && v.dtype() == q.dtype() &&
         (result == q.dtype() || result == DType::f32) && is_at_most(q.dim(-1), widest) &&
         is_at_most(v.dim(-1), widest);
}

// softmax(f(q k' * scale) + mask) v == attention(q, k, v, mask), where f is nothing unless it `takes_work`
template <bool takes_work>
Replacement recognise_attention(Builder& b, Value value) {
  if (!is_plain_matmul(*value.node)) return std::nullopt;
  const std::optional<Probabilities> probabilities = trace_probabilities(value.input(0));
  const std::optional<Logits> logits = probabilities ? trace_logits(*probabilities) : std::nullopt;
  if (!probabilities || !logits) return std::nullopt;
  if (logits->scores.node->uses != (probabilities->tested_scores ? 2 : 1)) return std::nullopt;
  const std::optional<Scores> scores = trace_scores(logits->scores, 1, most_steps, takes_work);
  if (!scores || !can_combine(scores->maskings)) return std::nullopt;
  // Such a key would spoil its rows. Where the graph clears those, the difference is between finite results.
  if (probabilities->zero_nan_rows && may_hide_more(scores->maskings)) return std::nullopt;
  const Value q = scores->product.input(0);
  const Value keys = scores->product.input(1);
  const Value v = value.input(1);
  if (logits->scores.rank() < 2 || logits->scores.dim(-2) != q.dim(-2) ||
      logits->scores.dim(-1) != keys.dim(-1) || !suits_fused_kernel(q, keys, v, value.dtype()))
    return std::nullopt;

  Shape leading =
      logits->sinks ? Shape{logits->scores.dim(0), logits->scores.dim(1)} : batch_and_heads(*scores);
  // The number of heads must be static.
  if (!known_number(leading[1])) {
    if (logits->sinks) return std::nullopt;
    leading = {leading[0] * leading[1], 1};
  }
  const auto in_heads = [&](Value x) { return b.reshape(x, {leading[0], leading[1], x.dim(-2), x.dim(-1)}); };
  // A MatMul's right operand is one matrix if every batch and head shares it.
  const Dim key_heads = keys.rank() == 2 && v.rank() == 2 ? Dim(1) : leading[1];
  const auto in_key_heads = [&](Value x) {
    return x.rank() == 2 ? b.broadcast(x, {leading[0], key_heads, x.dim(0), x.dim(1)}) : in_heads(x);
  };
  op::Attention attention{.scale = scores->factor,
                          .zero_masked_rows = static_cast<bool>(probabilities->tested_scores),
                          .zero_nan_rows = probabilities->zero_nan_rows,
                          .replacing_limit = replacing_limit(scores->maskings),
                          .softcap = scores->softcap,
                          .has_sinks = static_cast<bool>(logits->sinks)};
  b.set_origin(probabilities->softmax.node->origin);
  std::vector<Value> operands = {in_heads(unscaled(b, q, attention.scale)),
                                 in_key_heads(b.move_axis(unscaled(b, keys, attention.scale), -1, -2)),
                                 in_key_heads(v)};
  if (!scores->maskings.empty()) {
    operands.push_back(
        combined_mask(b, scores->maskings, {leading[0], leading[1], q.dim(-2), keys.dim(-1)}, q.dtype()));
  }
  if (logits->sinks) {
    operands.push_back(
        b.broadcast(b.reshape(b.cast(logits->sinks, DType::f32), {logits->sinks.dim(1)}), {leading[1]}));
  }
  AttentionParts parts(attention, std::move(operands));
  if (scores->work) add_score_work(b, parts, *scores->work, scores->later_factor);
  return b.cast(b.reshape(parts.emit(b), value.shape()), value.dtype());
}

}  // namespace

Rules attention_rules(bool with_functions) {
  if (with_functions) return {recognise_attention<false>, recognise_attention<true>};
  return {recognise_attention<false>};
}

}  // namespace ingot::opt
