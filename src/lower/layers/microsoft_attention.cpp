// ONNX Runtime's attention operators, each unpacked into an AttentionSpec. GroupQueryAttention's KV cache has
// a length for each batch entry. As in ONNX Runtime, a cache that shares its buffer with the output only
// gains its new rows, and any other is copied with zeros after them.
#include <algorithm>

#include "lower/data/slicing.h"
#include "lower/idioms.h"
#include "lower/layers/attention.h"

namespace ingot::lowering {
namespace {

void refuse_if(bool is_used, const char* feature) {
  if (is_used) fail<UnsupportedError>("Ingot does not support {}", feature);
}

void take_scale(const Context& c, AttentionSpec& spec) {
  if (c.real("scale", 0) != 0) spec.scale = c.real("scale");
}

/// Whether each key is real, by any of the layouts of a padding mask, broadcastable to the scores.
Value real_keys(Builder& b, Value mask, const AttentionSpec& spec) {
  const Dim batch = spec.query.dim(0);
  const Dim queries = spec.query.dim(2);
  const Dim keys = spec.key.dim(2);
  INGOT_REQUIRE(mask.rank() >= 1 && mask.rank() <= 4, "{} is not a padding mask", mask.type());
  if (mask.rank() == 4) mask = b.slice(b.slice(mask, 2, keys - queries, queries), 3, 0, keys);
  if (mask.rank() > 1) return b.less(0, replace_axes(b, mask, 1, 1, Shape(4 - mask.rank(), 1)));

  const auto bound = [&](const Dim& first) {
    return placed(b, b.cast(b.slice(mask, 0, first, batch), DType::i64), 0, 4);
  };
  const Value key = positions(b, keys, 3, 4);
  const Value is_before_end = b.less(key, bound(0));
  return decide_equal(mask.dim(0), 2 * batch) ? both(b, is_before_end, b.less_equal(bound(batch), key))
                                              : is_before_end;
}

/// What Attention and MultiHeadAttention do once they have their heads. Padding is a large penalty, not a
/// ban.
AttentionSteps attend_with_padding(Context& c, AttentionSpec spec, Value mask, Value bias, const Dim& past,
                                   bool shows_steps) {
  Builder& b = c.b;
  take_scale(c, spec);
  if (c.flag("unidirectional")) spec.causal_offset = past;
  if (bias) spec.add_bias(b, bias);
  if (mask)
    spec.add_bias(b, masked(b, real_keys(b, mask, spec), b.scalar(wide_type(spec.query.dtype()), 0),
                            c.real("mask_filter_value", -10000)));
  return attend(b, spec, shows_steps);
}

void attention(Context& c) {
  Builder& b = c.b;
  refuse_if(c.flag("do_rotary"), "do_rotary in this operator");
  refuse_if(c.flag("past_present_share_buffer"), "past_present_share_buffer");
  const Value projected = with_bias(b, b.matmul(c.input(0, 3), c.input(1, 2)), c.optional_input(2), 2);
  Shape widths = to_shape(c.integers("qkv_hidden_sizes"));
  if (widths.empty()) widths.assign(3, divided(projected.dim(2), 3, "the width of the weights"));
  INGOT_REQUIRE(widths.size() == 3, "qkv_hidden_sizes must have 3 entries, unlike {}", widths);
  std::vector<Value> parts = split_into(b, projected, 2, widths);
  for (Value& part : parts) part = split_heads(b, part, c.positive("num_heads"));
  const Dim past = c.has_input(4) ? c.input(4, 5).dim(3) : 0;
  for (int i = 1; c.has_input(4) && i < 3; ++i)
    parts[i] = b.concat({pick(b, c.input(4), 0, i - 1), parts[i]}, 2);
  const AttentionSpec spec{parts[0], parts[1], parts[2]};
  c.set_output(
      0, join_heads(
             b, attend_with_padding(c, spec, c.optional_input(3), c.optional_input(5), past, false).output));
  if (c.wants(1)) c.set_output(1, stacked(b, {spec.key, spec.value}, 0));
}

/// The queries, keys and values of MultiHeadAttention, from any of its layouts, with their biases.
AttentionSpec unpacked_heads(Context& c) {
  Builder& b = c.b;
  const Dim heads = c.positive("num_heads");
  const auto packed = [&](int number, int part) {
    return b.move_axis(pick(b, c.input(number, 5), 3, part), 2, 1);
  };
  AttentionSpec spec;
  spec.query = c.has_input(1) ? split_heads(b, c.input(0), heads) : packed(0, 0);
  const int key_rank = c.has_input(1) ? c.input(1).rank() : 0;
  spec.key = key_rank == 0   ? packed(0, 1)
             : key_rank == 5 ? packed(1, 0)
             : key_rank == 4 ? c.input(1)
                             : split_heads(b, c.input(1), heads);
  spec.value = key_rank == 0   ? packed(0, 2)
               : key_rank == 5 ? packed(1, 1)
               : key_rank == 4 ? c.input(2, 4)
                               : split_heads(b, c.input(2), heads);
  if (!c.has_input(3)) return spec;

  const auto biases = split_into(
      b, c.input(3, 1), 0, {heads * spec.query.dim(3), heads * spec.key.dim(3), heads * spec.value.dim(3)});
  const auto biased = [&](Value x, int part) {
    return b.add(x, b.reshape(biases[part], {heads, 1, x.dim(3)}));
  };
  spec.query = biased(spec.query, 0);
  // Keys and values that come as heads are an earlier call's, and have their biases.
  if (key_rank == 4) return spec;
  spec.key = biased(spec.key, 1);
  spec.value = biased(spec.value, 2);
  return spec;
}

void multi_head_attention(Context& c) {
  Builder& b = c.b;
  refuse_if(c.has_input(8) || c.has_input(9), "past_sequence_length and cache_indirection");
  AttentionSpec spec = unpacked_heads(c);
  const Dim past = c.has_input(6) ? c.input(6, 4).dim(2) : 0;
  if (c.has_input(6)) {
    spec.key = b.concat({c.input(6), spec.key}, 2);
    spec.value = b.concat({c.input(7), spec.value}, 2);
  }
  const AttentionSteps steps =
      attend_with_padding(c, spec, c.optional_input(4), c.optional_input(5), past, c.wants(3));
  c.set_output(0, join_heads(b, steps.output));
  c.set_output(1, spec.key);
  c.set_output(2, spec.value);
  if (c.wants(3)) c.set_output(3, b.cast(steps.scores, spec.query.dtype()));
}

/// Rotates by the rows of the tables in inputs `cosines` and the next, at `places` [batch or 1, length].
Value rotated_at(Context& c, Value x, Value places, int cosines, const Dim& pairs, bool interleaved) {
  Builder& b = c.b;
  const auto table = [&](int number) {
    const Value rows = b.slice(c.input(number, 2), 1, 0, pairs);
    return b.gather(rows, checked_position(b, places, rows.dim(0)), 0);
  };
  return rotated(b, x, table(cosines), table(cosines + 1), interleaved);
}

Value rotary_embedding(Context& c) {
  Builder& b = c.b;
  refuse_if(c.flag("is_packed_batching"), "is_packed_batching");
  const std::int64_t channels = c.integer("rotary_embedding_dim", 0);
  const Dim table_pairs = c.input(2, 2).dim(1);
  const bool is_joined = c.input(0).rank() == 3;
  Value x = c.input(0, is_joined ? 3 : 4);
  if (is_joined) {
    x = split_heads(b, x,
                    c.integer("num_heads", 0) > 0 ? c.integer("num_heads")
                                                  : divided(x.dim(2), 2 * table_pairs, "the hidden size"));
  }
  const Value places =
      c.input(1).rank() == 2 ? c.input(1) : b.add(positions(b, x.dim(2), 1, 2), c.scalar_input(1));
  const Value y =
      rotated_at(c, x, places, 2, channels > 0 ? channels / 2 : table_pairs, c.flag("interleaved"));
  return is_joined ? join_heads(b, y) : y;
}

AttentionSpec grouped_heads(Context& c) {
  Builder& b = c.b;
  const Dim heads = c.positive("num_heads");
  const Dim key_heads = c.positive("kv_num_heads");
  const std::vector<Value> parts =
      c.has_input(1) ? std::vector{split_heads(b, c.input(0), heads), split_heads(b, c.input(1), key_heads),
                                   split_heads(b, c.input(2), key_heads)}
                     : split_into(b, split_heads(b, c.input(0), heads + 2 * key_heads), 1,
                                  {heads, key_heads, key_heads});
  const auto normalized = [&](Value x, int weight, const char* epsilon) {
    if (!c.has_input(weight)) return x;
    return b.mul(b.emit(op::Normalize{{3}, false, c.real(epsilon, c.real("qk_norm_epsilon", 1e-6))}, {x}),
                 c.input(weight, 1));
  };
  return {normalized(parts[0], 14, "q_norm_epsilon"), normalized(parts[1], 15, "k_norm_epsilon"), parts[2]};
}

/// The KV cache, lengthened to `capacity`, with each batch entry's new rows written from its own `past`
/// [batch, 1, 1] on. Zeros follow them: a NaN that was left there would reach the result even with no weight.
Value updated_kv_cache(Builder& b, Value cache, Value fresh, Value past, const Dim& capacity) {
  const Value place = b.sub(positions(b, capacity, 2, 3), past);
  const Value source =
      b.broadcast(clamped(b, place, 0, b.size(fresh.dim(2) - 1)), {fresh.dim(0), fresh.dim(1), capacity});
  const Value spread = b.gather(merge_axes(b, fresh, 0, 3),
                                linear_index_along(b, source, 2, subshape(fresh.shape(), 0, 3)), 0);
  if (cache)
    require_shape(cache, {fresh.dim(0), fresh.dim(1), cache.dim(2), fresh.dim(3)},
                  "the past keys and values");
  const Value earlier =
      cache ? masked(b, insert_axis(b, b.less(place, 0), 3), padded(b, cache, 2, 0, capacity - cache.dim(2)))
            : b.scalar(fresh.dtype(), 0);
  return b.select(insert_axis(b, is_within(b, place, 0, fresh.dim(2)), 3), spread, earlier);
}

/// The KV cache with the new rows at `places` [batch, 1, length], and all others as they were.
Value with_new_rows(Builder& b, Value cache, Value fresh, Value places) {
  require_shape(cache, {fresh.dim(0), fresh.dim(1), cache.dim(2), fresh.dim(3)}, "the past keys and values");
  const Value rows = linear_index_along(b, b.broadcast(places, subshape(fresh.shape(), 0, 3)), 2,
                                        subshape(cache.shape(), 0, 3));
  return b.reshape(b.emit(op::Scatter{.distinct = true},
                          {merge_axes(b, cache, 0, 3), flattened(b, rows), merge_axes(b, fresh, 0, 3)}),
                   cache.shape());
}

/// One query for each batch entry, at `places` [batch], which reads its cache no further. -> [batch, 1,
/// hidden]
Value attend_to_cache(Builder& b, const AttentionSpec& spec, Value places, std::int64_t window) {
  const Value q = drop_axes(b, spec.query, {2});
  std::vector<Value> operands = {q, spec.key, spec.value, positions(b, q.dim(0)), places};
  if (spec.sink) operands.push_back(b.broadcast(b.cast(spec.sink, DType::f32), {q.dim(1)}));
  const op::PagedAttention attention = {.scale = scale_of(spec),
                                        .sliding_window = window,
                                        .softcap = spec.softcap,
                                        .has_sinks = static_cast<bool>(spec.sink)};
  return insert_axis(b, merge_axes(b, b.emit(attention, std::move(operands)), 1, 3), 1);
}

void group_query_attention(Context& c) {
  Builder& b = c.b;
  refuse_if(c.has_input(12) || c.has_input(13), "a quantized cache");
  refuse_if(c.flag("sliding_window_cache"), "sliding_window_cache");
  refuse_if(c.has_input(16), "query_seqlens");
  AttentionSpec spec = grouped_heads(c);
  take_scale(c, spec);
  spec.softcap = c.real("softcap", 0);
  const Dim length = spec.query.dim(2);
  const Dim total = c.size_of(c.input(6));
  const Dim capacity = decide_max(total, c.has_input(3) ? c.input(3, 4).dim(2) : 0);
  const Value totals = b.add(b.reshape(checked_position(b, c.input(5), total), {spec.query.dim(0), 1, 1}), 1);
  // A first prompt that is padded on the right has fewer real tokens than queries, and no past.
  const Value past = b.max(b.sub(totals, b.size(length)), 0);
  const Value places = b.add(past, positions(b, length, 2, 3));

  if (c.flag("do_rotary")) {
    const Value position_ids = c.has_input(9) ? c.input(9, 2) : drop_axes(b, places, {1});
    for (Value* x : {&spec.query, &spec.key})
      *x = rotated_at(c, *x, position_ids, 7, c.input(7, 2).dim(1), c.flag("rotary_interleaved"));
  }
  const std::int64_t window = c.integer("local_window_size", -1);
  if (c.integer("smooth_softmax", 0) == 1) spec.sink = b.full(spec.query.dtype(), {1}, 0);
  if (c.has_input(11)) spec.sink = c.input(11, 1);
  const bool fits = !decide_less(total, length);
  const bool decodes = fits && c.flag("causal", true) && window != 0 && !c.has_input(10) && !c.wants(3) &&
                       decide_equal(length, 1);
  for (int part = 0; part < 2; ++part) {
    Value& x = part == 0 ? spec.key : spec.value;
    const Value cache = c.has_input(3 + part) ? c.input(3 + part, 4) : Value();
    const bool is_shared =
        fits && std::ranges::count(c.scope.session().tied, cache) > 0 && decide_equal(capacity, cache.dim(2));
    x = is_shared ? with_new_rows(b, cache, x, places) : updated_kv_cache(b, cache, x, past, capacity);
    c.set_output(1 + part, x);
    if (decodes) continue;
    x = b.slice(x, 2, 0, total);
    // The rows past an entry's length may hold NaN, which no mask hides.
    if (is_shared) x = masked(b, insert_axis(b, b.less(positions(b, total, 2, 3), totals), 3), x);
  }
  if (decodes)
    return c.set_output(0, attend_to_cache(b, spec, flattened(b, past), std::max<std::int64_t>(window, 0)));

  const Value key = positions(b, total, 3, 4);
  const Value lag = b.sub(insert_axis(b, places, 3), key);
  spec.allow_only(b, b.less(key, insert_axis(b, totals, 3)));
  if (c.flag("causal", true)) {
    spec.allow_only(b, b.less_equal(0, lag));
    // The mask implies this, but only this lets a kernel skip keys.
    spec.causal_offset = decide_max(total - length, 0);
  }
  if (window >= 0) spec.allow_only(b, b.less(lag, b.size(window)));
  if (c.has_input(10)) spec.add_bias(b, b.slice(c.input(10, 4), 3, 0, total));

  const AttentionSteps steps = attend(b, spec, c.wants(3));
  c.set_output(0, join_heads(b, steps.output));
  if (c.wants(3))
    c.set_output(
        3, b.cast(c.integer("qk_output", 0) == 2 ? steps.probabilities : steps.scores, spec.query.dtype()));
}

}  // namespace

void add_microsoft_attention(OperatorTable& table) {
  table.add("com.microsoft.Attention", attention);
  table.add("com.microsoft.MultiHeadAttention", multi_head_attention);
  table.add("com.microsoft.GroupQueryAttention", group_query_attention);
  table.add("com.microsoft.RotaryEmbedding", rotary_embedding);
}

}  // namespace ingot::lowering
