// ONNX's attention operators and RoPE. Biases, padding and sliding windows merge into one mask for the fused
// Attention, and the KV cache is concatenated in front of the new keys and values. A request for the scores
// takes the unfused form, which stores them. Linear attention is a loop over tokens.
#include "lower/layers/attention.h"

#include <cmath>

#include "lower/control/recurrence.h"
#include "lower/idioms.h"
#include "lower/layers/caches.h"

namespace ingot::lowering {

Value split_heads(Builder& b, Value x, const Dim& heads) {
  INGOT_REQUIRE(x.rank() == 3, "expected [batch, length, hidden], but got {}", x.type());
  return b.move_axis(replace_axes(b, x, 2, 3, {heads, divided(x.dim(2), heads, "the hidden size")}), 2, 1);
}

Value join_heads(Builder& b, Value x) { return merge_axes(b, b.move_axis(x, 1, 2), 2, 4); }

Value rotated(Builder& b, Value x, Value cosines, Value sines, bool interleaved) {
  const Dim& pairs = cosines.dim(2);
  INGOT_REQUIRE(!decide_less(x.dim(3), 2 * pairs), "heads of size {} do not have {} pairs to rotate",
                x.dim(3).sample(), pairs.sample());
  const Value first = widened(b, b.slice(x, 3, 0, pairs, interleaved ? 2 : 1));
  const Value second = widened(b, b.slice(x, 3, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1));
  const Value cosine = b.broadcast(insert_axis(b, widened(b, cosines), 1), first.shape());
  const Value sine = b.broadcast(insert_axis(b, widened(b, sines), 1), first.shape());
  const std::vector<Value> parts = {b.cast(b.sub(b.mul(first, cosine), b.mul(second, sine)), x.dtype()),
                                    b.cast(b.add(b.mul(first, sine), b.mul(second, cosine)), x.dtype())};
  const Value rest = b.slice(x, 3, 2 * pairs, x.dim(3) - 2 * pairs);
  return interleaved ? b.concat({merge_axes(b, stacked(b, parts, 4), 3, 5), rest}, 3)
                     : b.concat({parts[0], parts[1], rest}, 3);
}

double scale_of(const AttentionSpec& spec) {
  return spec.scale ? *spec.scale : 1 / std::sqrt(static_cast<double>(spec.query.dim(3).fix()));
}

void AttentionSpec::add_bias(Builder& b, Value more) {
  if (more.dtype() != query.dtype()) more = b.cast(more, wide_type(query.dtype()));
  bias = bias ? b.add(widened(b, bias), widened(b, more)) : more;
}

void AttentionSpec::allow_only(Builder& b, Value condition) {
  is_allowed = is_allowed ? both(b, is_allowed, condition) : condition;
}

namespace {

/// Multiplies [batch, heads, rows, k] by [batch, fewer heads, k, columns]; neighbouring heads share a matrix.
Value grouped_matmul(Builder& b, Value left, Value right, DType result) {
  const Dim group = divided(left.dim(1), right.dim(1), "the number of query heads");
  const Value product =
      b.matmul(replace_axes(b, left, 1, 3, {right.dim(1), group * left.dim(2)}), right, result);
  return replace_axes(b, product, 1, 3, {left.dim(1), left.dim(2)});
}

Value scaled_products(Builder& b, const AttentionSpec& spec) {
  return scaled(b, grouped_matmul(b, spec.query, transposed(b, spec.key), wide_type(spec.query.dtype())),
                scale_of(spec));
}

Value weighted_values(Builder& b, const AttentionSpec& spec, Value probabilities) {
  const DType type = spec.query.dtype();
  return grouped_matmul(b, b.cast(probabilities, type), b.cast(spec.value, type), type);
}

AttentionSteps attend_in_steps(Builder& b, AttentionSpec spec) {
  AttentionSteps steps;
  steps.products = scaled_products(b, spec);
  const Shape& shape = steps.products.shape();
  steps.capped = spec.softcap == 0
                     ? steps.products
                     : b.mul(b.map(Fn::tanh, b.div(steps.products, spec.softcap)), spec.softcap);
  if (spec.causal_offset) {
    spec.allow_only(b, b.less_equal(positions(b, shape[3]),
                                    b.add(positions(b, shape[2], 0, 2), b.size(*spec.causal_offset))));
  }
  steps.scores = spec.bias ? b.add(steps.capped, b.broadcast(widened(b, spec.bias), shape)) : steps.capped;
  if (spec.is_allowed) steps.scores = masked(b, b.broadcast(spec.is_allowed, shape), steps.scores, -infinity);

  Value logits = steps.scores;
  if (spec.sink) {
    const Value sink = placed(b, b.cast(spec.sink, logits.dtype()), 1, 4);
    logits = b.concat({logits, b.broadcast(sink, {shape[0], shape[1], shape[2], 1})}, 3);
  }
  const Value is_shut_out = b.equal(b.reduce(Combine::max, logits, {3}), -infinity);
  steps.probabilities =
      masked(b, negated(b, is_shut_out), b.slice(b.emit(op::Softmax{3}, {logits}), 3, 0, shape[3]));
  steps.output = weighted_values(b, spec, steps.probabilities);
  return steps;
}

}  // namespace

AttentionSteps attend(Builder& b, const AttentionSpec& spec, bool shows_steps) {
  const Value q = spec.query;
  INGOT_REQUIRE(q.rank() == 4 && spec.key.rank() == 4 && spec.value.rank() == 4,
                "the queries {}, keys {} and values {} do not match", q.type(), spec.key.type(),
                spec.value.type());
  if (shows_steps) return attend_in_steps(b, spec);
  std::vector<Value> operands = {q, spec.key, b.cast(spec.value, q.dtype())};
  const Value mask = !spec.bias        ? spec.is_allowed
                     : spec.is_allowed ? masked(b, spec.is_allowed, spec.bias, -infinity)
                                       : spec.bias;
  if (mask) operands.push_back(b.broadcast(mask, {q.dim(0), q.dim(1), q.dim(2), spec.key.dim(2)}));
  if (spec.sink) operands.push_back(b.broadcast(b.cast(spec.sink, wide_type(q.dtype())), {q.dim(1)}));
  const op::Attention attention{.scale = scale_of(spec),
                                .causal_offset = spec.causal_offset,
                                .zero_masked_rows = mask || spec.sink,
                                .softcap = std::abs(spec.softcap),
                                .has_sinks = static_cast<bool>(spec.sink)};
  return {.output = b.emit(attention, std::move(operands))};
}

namespace {

AttentionSpec projections(Context& c) {
  const auto heads = [&](int number, const char* count) {
    return c.input(number).rank() == 3 ? split_heads(c.b, c.input(number), c.positive(count))
                                       : c.input(number, 4);
  };
  AttentionSpec spec{heads(0, "q_num_heads"), heads(1, "kv_num_heads"), heads(2, "kv_num_heads")};
  if (c.has("scale")) spec.scale = c.real("scale");
  return spec;
}

/// Applies the causal rule, the windows and the count of real keys.
void limit_keys(Context& c, AttentionSpec& spec, const Dim& past) {
  Builder& b = c.b;
  const Value key = positions(b, spec.key.dim(2), 3, 4);
  Value offset = b.size(past);
  const bool has_counts = c.has_input(6);
  if (has_counts) {
    require_shape(c.input(6), {spec.query.dim(0)}, "the counts of keys");
    const Value counts = placed(b, c.input(6), 0, 4);
    spec.allow_only(b, b.less(key, counts));
    if (!c.has_input(4)) offset = b.sub(counts, b.size(spec.query.dim(2)));
  }
  const Value lead = b.sub(key, b.add(positions(b, spec.query.dim(2), 2, 4), offset));
  if (c.flag("is_causal") && has_counts) spec.allow_only(b, b.less_equal(lead, 0));
  if (c.flag("is_causal") && !has_counts) spec.causal_offset = past;
  if (const std::int64_t left = c.integer("left_window_size", -1); left >= 0)
    spec.allow_only(b, b.less_equal(b.size(-left), lead));
  if (const std::int64_t right = c.integer("right_window_size", -1); right >= 0)
    spec.allow_only(b, b.less_equal(lead, b.size(right)));
}

void attention(Context& c) {
  Builder& b = c.b;
  AttentionSpec spec = projections(c);
  spec.softcap = c.real("softcap", 0);
  const Dim past = c.has_input(4) ? c.input(4, 4).dim(2) : 0;
  if (c.has_input(4) || c.has_input(5)) {
    spec.key = b.concat({c.input(4), spec.key}, 2);
    spec.value = b.concat({c.input(5), spec.value}, 2);
  }
  if (c.has_input(3)) {
    Value mask = c.input(3);
    const bool is_boolean = mask.dtype() == DType::boolean;
    if (!is_boolean && !is_float(mask.dtype())) mask = b.cast(mask, spec.query.dtype());
    if (mask.rank() > 0 && mask.dim(-1) != 1 && decide_less(mask.dim(-1), spec.key.dim(2)) &&
        !decide_equal(mask.dim(-1), 1)) {
      mask = padded(b, mask, mask.rank() - 1, 0, spec.key.dim(2) - mask.dim(-1), -infinity);
    }
    is_boolean ? spec.allow_only(b, mask) : spec.add_bias(b, mask);
  }
  limit_keys(c, spec, past);

  const AttentionSteps steps = attend(b, spec, c.wants(3));
  c.set_output(0, c.input(0).rank() == 3 ? join_heads(b, steps.output) : steps.output);
  c.set_output(1, spec.key);
  c.set_output(2, spec.value);
  if (!c.wants(3)) return;
  const std::int64_t shown = c.integer("qk_matmul_output_mode", 0);
  INGOT_REQUIRE(shown >= 0 && shown <= 3, "qk_matmul_output_mode must be from 0 to 3, not {}", shown);
  c.set_output(3, b.cast(std::array{steps.products, steps.capped, steps.scores, steps.probabilities}[shown],
                         spec.query.dtype()));
}

Value flex_attention(Context& c) {
  Builder& b = c.b;
  const AttentionSpec spec = projections(c);
  const auto modified = [&](const char* attribute, Value x) {
    if (!c.has(attribute)) return x;
    const std::vector<Operand> results = Scope(&c.scope).lower(c.graph(attribute), {x});
    INGOT_REQUIRE(results.size() == 1 && std::holds_alternative<Value>(results[0]), "{} must give one tensor",
                  attribute);
    require_shape(std::get<Value>(results[0]), x.shape(), attribute);
    return std::get<Value>(results[0]);
  };
  const Value products = scaled_products(b, spec);
  const Value scores =
      modified("score_mod", b.cast(products, c.dtype("softmax_precision", products.dtype())));
  return weighted_values(b, spec, modified("prob_mod", b.emit(op::Softmax{3}, {scores})));
}

Value rotary_embedding(Context& c) {
  Builder& b = c.b;
  const bool is_joined = c.input(0).rank() == 3;
  const Value x = is_joined ? split_heads(b, c.input(0), c.positive("num_heads")) : c.input(0, 4);
  const std::int64_t channels = c.integer("rotary_embedding_dim", 0);
  const Dim pairs = divided(channels == 0 ? x.dim(3) : channels, 2, "the number of rotated channels");
  const auto table = [&](int number) {
    if (!c.has_input(3)) return b.slice(c.input(number, 3), 2, 0, pairs);
    const Value rows = b.slice(c.input(number, 2), 1, 0, pairs);
    return b.gather(rows, checked_position(b, c.input(3, 2), rows.dim(0)), 0);
  };
  const Value y = rotated(b, x, table(1), table(2), c.flag("interleaved"));
  return is_joined ? join_heads(b, y) : y;
}

/// One token: rows are the query [batch, heads, queries of a head, dk], key and decay [.., dk, 1], and value
/// and rate [.., 1, dv]. The state is [batch, heads, dk, dv].
Recurrence linear_attention_step(Builder& b, const Recurrence& now, bool keeps_states) {
  const auto [query, key, value, decay, rate] =
      std::array{now.rows[0], now.rows[1], now.rows[2], now.rows[3], now.rows[4]};
  Value state = decay ? b.mul(now.state[0], decay) : now.state[0];
  const Value update =
      rate ? b.mul(rate, b.sub(value, b.reduce(Combine::sum, b.mul(state, key), {2}))) : value;
  state = b.add(state, b.mul(key, update));
  Recurrence next{{state}, {b.matmul(query, state)}};
  if (keeps_states) next.rows.push_back(state);
  return next;
}

void linear_attention(Context& c) {
  Builder& b = c.b;
  const Dim key_heads = c.positive("kv_num_heads");
  const Dim query_heads = c.positive("q_num_heads");
  const Dim heads = c.integer("v_num_heads", 0) == 0 ? key_heads : c.positive("v_num_heads");
  const Shape tokens = subshape(c.input(0, 3).shape(), 0, 2);
  // -> [tokens, batch, heads, size], with heads repeated up to the state's count.
  const auto by_token = [&](int number, const Dim& own_heads) {
    require_shape(c.input(number), joined(tokens, {c.input(number, 3).dim(2)}), "each input");
    const Value x = b.move_axis(split_heads(b, b.cast(c.input(number), DType::f32), own_heads), 2, 0);
    return decide_less(own_heads, heads) ? repeat_each(b, x, 2, divided(heads, own_heads, "v_num_heads")) : x;
  };
  const Value query = by_token(0, query_heads);
  // ONNX Runtime lets the keys have fewer heads than the state.
  const Value key = by_token(1, c.node.domain.empty()
                                    ? key_heads
                                    : divided(c.input(1, 3).dim(2), query.dim(3), "the width of the keys"));
  const Value value = by_token(2, heads);
  const std::string rule = c.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const Value decay =
      rule.starts_with("gated") ? insert_axis(b, b.map(Fn::exp, by_token(4, heads)), 4) : Value();
  const Value rate = rule.ends_with("delta") ? insert_axis(b, by_token(5, c.input(5, 3).dim(2)), 4) : Value();
  const Shape shape = {tokens[0], heads, key.dim(3), value.dim(3)};
  const Value past = c.has_input(3) ? last_state(c, c.input(3)) : b.full(c.input(0).dtype(), shape, 0);
  require_shape(past, shape, "the past state");

  const Value queries = replace_axes(b, query, 2, 3, {heads, divided(query.dim(2), heads, "q_num_heads")});
  const bool keeps_states = c.wants(2) || c.integer("state_window", 0) > 1;
  const Recurrence result = recur(
      b,
      {{b.cast(past, DType::f32)}, {queries, insert_axis(b, key, 4), insert_axis(b, value, 3), decay, rate}},
      [&](Builder& body, const Recurrence& now) { return linear_attention_step(body, now, keeps_states); });
  const double scale =
      c.real("scale", 0) != 0 ? c.real("scale") : 1 / std::sqrt(static_cast<double>(key.dim(3).fix()));
  c.set_output(0, b.cast(b.move_axis(merge_axes(b, scaled(b, result.rows[0], scale), 2, 5), 0, 1),
                         c.input(0).dtype()));
  c.set_output(1, recent_states(c, tokens[1], [&](const Dim& count) {
                 return b.cast(count == tokens[1] ? result.state[0] : pick(b, result.rows[1], 0, count - 1),
                               past.dtype());
               }));
  if (c.wants(2)) c.set_output(2, b.cast(b.move_axis(result.rows[1], 0, 1), past.dtype()));
}

}  // namespace

void add_attention(OperatorTable& table) {
  table.add("Attention", attention);
  table.add("RotaryEmbedding", rotary_embedding);
  table.add("LinearAttention", linear_attention);
  table.add("com.microsoft.LinearAttention", linear_attention);
  table.add("ai.onnx.preview.FlexAttention", flex_attention);
}

}  // namespace ingot::lowering
