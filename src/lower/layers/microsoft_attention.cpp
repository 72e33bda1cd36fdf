// ONNX Runtime's attention operators, each unpacked into an AttentionSpec. GroupQueryAttention's KV cache has
// a length for each batch entry. As in ONNX Runtime, a cache that shares its buffer with the output only
// gains its new rows, and any other is copied with zeros after them.
#include <algorithm>
#include <cmath>

#include "lower/data/slicing.h"
#include "lower/idioms.h"
#include "lower/layers/attention.h"
#include "lower/layers/caches.h"
#include "lower/layers/quantization.h"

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

struct Cached {
  /// The past rows that count, and then the new ones.
  Value rows;
  Value present;
};

/// `past` may be a buffer with room to spare, of which `used` rows count. The present then keeps its size.
Cached after_past(Builder& b, Value past, const Dim& used, Value fresh, bool is_buffer) {
  const Dim total = used + fresh.dim(2);
  INGOT_REQUIRE(!is_buffer || (!decide_less(used, 0) && !decide_less(past.dim(2), total)),
                "past_sequence_length is {}, but the past has room for {} rows, and {} are new", used,
                past.dim(2), fresh.dim(2));
  const Value rows = b.concat({is_buffer ? b.slice(past, 2, 0, used) : past, fresh}, 2);
  return {rows, is_buffer ? b.concat({rows, b.slice(past, 2, total, past.dim(2) - total)}, 2) : rows};
}

/// What Attention and QAttention do once they have projected their input. Null values are left out.
void attend_to_projections(Context& c, Value projected, Value mask, Value cache, Value bias) {
  Builder& b = c.b;
  refuse_if(c.flag("do_rotary"), "do_rotary in this operator");
  const bool is_buffer = cache && c.flag("past_present_share_buffer");
  refuse_if(is_buffer && c.node.op_type != "Attention", "past_present_share_buffer in this operator");
  Shape widths = to_shape(c.integers("qkv_hidden_sizes"));
  if (widths.empty()) widths.assign(3, divided(projected.dim(2), 3, "the width of the weights"));
  INGOT_REQUIRE(widths.size() == 3, "qkv_hidden_sizes must have 3 entries, unlike {}", widths);
  std::vector<Value> parts = split_into(b, projected, 2, widths);
  for (Value& part : parts) part = split_heads(b, part, c.positive("num_heads"));
  const Dim past = is_buffer ? c.size_of(c.input(6)) : cache ? cache.dim(3) : 0;
  std::vector<Value> present = {parts[1], parts[2]};
  for (int i = 0; cache && i < 2; ++i) {
    const Cached cached = after_past(b, pick(b, cache, 0, i), past, parts[i + 1], is_buffer);
    parts[i + 1] = cached.rows;
    present[i] = cached.present;
  }
  const AttentionSpec spec{parts[0], parts[1], parts[2]};
  c.set_output(0, join_heads(b, attend_with_padding(c, spec, mask, bias, past, false).output));
  if (c.wants(1)) c.set_output(1, stacked(b, present, 0));
}

void attention(Context& c) {
  const Value projected = with_bias(c.b, c.b.matmul(c.input(0, 3), c.input(1, 2)), c.optional_input(2), 2);
  attend_to_projections(c, projected, c.optional_input(3), c.has_input(4) ? c.input(4, 5) : Value(),
                        c.optional_input(5));
}

void quantized_attention(Context& c) {
  Builder& b = c.b;
  INGOT_REQUIRE(c.input(0).rank() == 3 && c.input(1).rank() == 2, "cannot project {} by the weights {}",
                c.input(0).type(), c.input(1).type());
  const Value product = real_product(b, quantized_input(c, 0, 3, 6), quantized_input(c, 1, 4, 7));
  attend_to_projections(c, with_bias(b, b.cast(product, c.input(2).dtype()), c.input(2), 2),
                        c.optional_input(5), c.has_input(8) ? c.input(8, 5) : Value(), Value());
}

/// T5's bias for each pair of a query and a key. Half of the buckets are one distance each, and the others
/// grow geometrically.
Value relative_position_bias(Context& c) {
  Builder& b = c.b;
  const Value table = c.input(0, 2);
  const bool both_ways = c.flag("is_bidirectional");
  const std::int64_t buckets = table.dim(0).fix() / (both_ways ? 2 : 1);
  const std::int64_t exact = buckets / 2;
  const std::int64_t farthest = c.positive("max_distance");
  INGOT_REQUIRE(exact > 0 && farthest > exact, "{} buckets do not suit a max_distance of {}", buckets,
                farthest);
  const Value lead = b.sub(positions(b, c.size_of(c.input(2))), positions(b, c.size_of(c.input(1)), 0, 2));
  const Value distance = both_ways ? b.map(Fn::abs, lead) : b.max(b.map(Fn::neg, lead), 0);
  // Comparing with each bucket's first distance, unlike a logarithm, gives the same answer on every target.
  Value bucket = b.min(distance, b.size(exact));
  for (std::int64_t step = 1; step < buckets - exact; ++step) {
    const double growth = std::pow(static_cast<double>(farthest) / static_cast<double>(exact),
                                   static_cast<double>(step) / static_cast<double>(buckets - exact));
    const double first = std::ceil(static_cast<double>(exact) * growth * (1 - 1e-9));
    bucket = b.add(bucket, b.cast(b.less_equal(first, distance), DType::i64));
  }
  if (both_ways) bucket = b.add(bucket, masked(b, b.less(0, lead), b.size(buckets)));
  // The shape is [buckets, heads], but the memory is column-major.
  return insert_axis(b, b.gather(b.reshape(table, {table.dim(1), table.dim(0)}), bucket, 1), 0);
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
  refuse_if(c.has_input(9), "cache_indirection");
  AttentionSpec spec = unpacked_heads(c);
  const bool is_buffer = c.has_input(6) && c.has_input(8);
  const Dim past = is_buffer ? c.size_of(c.input(8)) : c.has_input(6) ? c.input(6, 4).dim(2) : 0;
  for (int i = 0; i < 2; ++i) {
    Value& x = i == 0 ? spec.key : spec.value;
    const Cached cached =
        c.has_input(6) ? after_past(b, c.input(6 + i, 4), past, x, is_buffer) : Cached{x, x};
    x = cached.rows;
    c.set_output(1 + i, cached.present);
  }
  const AttentionSteps steps =
      attend_with_padding(c, spec, c.optional_input(4), c.optional_input(5), past, c.wants(3));
  c.set_output(0, join_heads(b, steps.output));
  if (c.wants(3)) c.set_output(3, b.cast(steps.scores, spec.query.dtype()));
}

/// Rotates by the rows of the tables in inputs `cosines` and the next, at `places` [batch or 1, length], or
/// [batch, length, pairs] if each pair has a position of its own.
Value rotated_at(Context& c, Value x, Value places, int cosines, const Dim& pairs, bool interleaved) {
  Builder& b = c.b;
  const auto table = [&](int number) {
    const Value rows = b.slice(c.input(number, 2), 1, 0, pairs);
    const Value row = checked_position(b, places, rows.dim(0));
    if (places.rank() == 2) return b.gather(rows, row, 0);
    return b.gather(flattened(b, c.input(number)),
                    linear_index(b, {row, positions(b, pairs)}, c.input(number).shape()), 0);
  };
  return rotated(b, x, table(cosines), table(cosines + 1), interleaved);
}

/// M-RoPE: each pair takes one of a token's three positions, for time, height and width.
Value places_by_pair(Context& c, const Dim& pairs) {
  const Extents sections = c.integers("mrope_section");
  INGOT_REQUIRE(sections.size() == 3 && std::ranges::min(sections) >= 0 &&
                    decide_equal(Dim(sections[0]) + sections[1] + sections[2], pairs),
                "mrope_section {} does not cut {} pairs in three", sections, pairs.sample());
  INGOT_REQUIRE(decide_equal(c.input(1, 3).dim(0), 3), "{} does not hold three positions for each token",
                c.input(1).type());
  refuse_if(c.real("scale", 1) != 1, "a scale in this operator");
  Shape chosen;
  for (std::int64_t pair = 0; pair < pairs.fix(); ++pair) {
    if (c.flag("mrope_layout")) {
      chosen.emplace_back(pair < 3 * sections[pair % 3] ? pair % 3 : 0);
    } else {
      chosen.emplace_back(pair < sections[0] ? 0 : pair < sections[0] + sections[1] ? 1 : 2);
    }
  }
  return c.b.gather(c.b.move_axis(c.input(1), 0, 2), c.b.sizes(chosen, {pairs.fix()}), 2);
}

template <bool is_multimodal>
Value rotary_embedding(Context& c) {
  Builder& b = c.b;
  refuse_if(c.flag("is_packed_batching"), "is_packed_batching");
  const std::int64_t channels = c.integer("rotary_embedding_dim", 0);
  const Dim table_pairs = c.input(2, 2).dim(1);
  const Dim pairs = channels > 0 ? channels / 2 : table_pairs;
  const bool is_joined = c.input(0).rank() == 3;
  Value x = c.input(0, is_joined ? 3 : 4);
  if (is_joined) {
    x = split_heads(b, x,
                    c.integer("num_heads", 0) > 0 ? c.integer("num_heads")
                                                  : divided(x.dim(2), 2 * table_pairs, "the hidden size"));
  }
  const Value places = is_multimodal ? places_by_pair(c, pairs)
                       : c.input(1).rank() == 2
                           ? c.input(1)
                           : b.add(positions(b, x.dim(2), 1, 2), b.cast(c.scalar_input(1), DType::i64));
  const Value y = rotated_at(c, x, places, 2, pairs, c.flag("interleaved"));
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

/// Where a step's tokens lie in their sequences.
struct Tokens {
  /// How many each batch entry has before the step and after it, as [batch, 1, 1].
  Value past;
  Value totals;
  /// [batch, 1, length]
  Value places;
};

/// `counts`, unless null, says how many of each entry's `length` rows are not padding. Without it, only a
/// first prompt may be padded.
Tokens tokens_of(Builder& b, Value totals, const Dim& length, Value counts = {}) {
  const Value past = b.max(b.sub(totals, counts ? counts : b.size(length)), 0);
  return {past, totals, b.add(past, positions(b, length, 2, 3))};
}

/// Applies RoPE if the node asks for it. The tables are input `cosines` and the next.
void rotate(Context& c, AttentionSpec& spec, Value places, int cosines) {
  if (!c.flag("do_rotary")) return;
  for (Value* x : {&spec.query, &spec.key})
    *x = rotated_at(c, *x, places, cosines, c.input(cosines, 2).dim(1), c.flag("rotary_interleaved"));
}

/// The rest of GroupQueryAttention, once it has its keys, whose positions are `key` [batch or 1, 1, 1, keys].
void attend_to_keys(Context& c, AttentionSpec spec, const Tokens& tokens, Value key) {
  Builder& b = c.b;
  const Value lag = b.sub(insert_axis(b, tokens.places, 3), key);
  if (c.flag("causal", true)) spec.allow_only(b, b.less_equal(0, lag));
  if (const std::int64_t window = c.integer("local_window_size", -1); window >= 0)
    spec.allow_only(b, b.less(lag, b.size(window)));
  const AttentionSteps steps = attend(b, spec, c.wants(3));
  c.set_output(0, join_heads(b, steps.output));
  if (c.wants(3))
    c.set_output(
        3, b.cast(c.integer("qk_output", 0) == 2 ? steps.probabilities : steps.scores, spec.query.dtype()));
}

void attend_with_windowed_cache(Context& c, AttentionSpec spec, const Tokens& tokens) {
  Builder& b = c.b;
  refuse_if(c.wants(3), "qk_output with sliding_window_cache");
  const WindowedCache cache(b, c.input(3, 4).dim(2), c.integer("local_window_size", -1), tokens.past,
                            tokens.totals, spec.query.dim(2));
  spec.key = cache.rows(c.input(3), spec.key);
  spec.value = cache.rows(c.input(4, 4), spec.value);
  c.set_output(1, cache.updated(spec.key));
  c.set_output(2, cache.updated(spec.value));
  const Value key = insert_axis(b, cache.places(), 2);
  spec.allow_only(b, b.less_equal(0, key));
  if (c.has_input(10)) {
    const Value given = c.input(10, 4);
    const Shape rows = {key.dim(0), given.dim(1), given.dim(2)};
    const Value columns =
        b.broadcast(b.checked_index(b.max(key, 0), given.dim(3)), joined(rows, {key.dim(3)}));
    spec.add_bias(b, take_along(b, b.broadcast(given, joined(rows, {given.dim(3)})), columns, 3));
  }
  attend_to_keys(c, spec, tokens, key);
}

void group_query_attention(Context& c) {
  Builder& b = c.b;
  refuse_if(c.has_input(12) || c.has_input(13), "a quantized cache");
  AttentionSpec spec = grouped_heads(c);
  take_scale(c, spec);
  spec.softcap = c.real("softcap", 0);
  const Dim length = spec.query.dim(2);
  const Dim total = c.size_of(c.input(6));
  const Shape each = {spec.query.dim(0), 1, 1};
  const Value counts =
      c.has_input(16) ? b.reshape(checked_position(b, c.input(16), length + 1), each) : Value();
  const Tokens tokens =
      tokens_of(b, b.add(b.reshape(checked_position(b, c.input(5), total), each), 1), length, counts);
  const auto [past, totals, places] = tokens;
  // Padding may lie past the end of the tables.
  const Value real_places = drop_axes(b, counts ? b.min(places, b.sub(totals, 1)) : places, {1});
  rotate(c, spec, c.has_input(9) ? c.input(9, 2) : real_places, 7);
  const std::int64_t window = c.integer("local_window_size", -1);
  if (c.integer("smooth_softmax", 0) == 1) spec.sink = b.full(spec.query.dtype(), {1}, 0);
  if (c.has_input(11)) spec.sink = c.input(11, 1);
  if (c.flag("sliding_window_cache")) return attend_with_windowed_cache(c, spec, tokens);

  const Dim capacity = decide_max(total, c.has_input(3) ? c.input(3, 4).dim(2) : 0);
  const bool fits = !decide_less(total, length);
  const bool decodes = fits && c.flag("causal", true) && window != 0 && !c.has_input(10) && !c.wants(3) &&
                       !counts && decide_equal(length, 1);
  for (int part = 0; part < 2; ++part) {
    Value& x = part == 0 ? spec.key : spec.value;
    const Value cache = c.has_input(3 + part) ? c.input(3 + part, 4) : Value();
    const bool is_shared =
        fits && std::ranges::count(c.scope.session().tied, cache) > 0 && decide_equal(capacity, cache.dim(2));
    x = is_shared ? with_new_rows(b, cache, x, counts ? checked_position(b, places, capacity) : places)
                  : updated_kv_cache(b, cache, x, past, capacity);
    c.set_output(1 + part, x);
    if (decodes) continue;
    x = b.slice(x, 2, 0, total);
    // The rows past an entry's length may hold NaN, which no mask hides.
    if (is_shared || counts) x = masked(b, insert_axis(b, b.less(positions(b, total, 2, 3), totals), 3), x);
  }
  if (decodes)
    return c.set_output(0, attend_to_cache(b, spec, flattened(b, past), std::max<std::int64_t>(window, 0)));

  const Value key = positions(b, total, 3, 4);
  spec.allow_only(b, b.less(key, insert_axis(b, totals, 3)));
  // The mask implies this, but only this lets a kernel skip keys.
  if (c.flag("causal", true) && !counts) spec.causal_offset = decide_max(total - length, 0);
  if (c.has_input(10)) spec.add_bias(b, b.slice(c.input(10, 4), 3, 0, total));
  attend_to_keys(c, spec, tokens, key);
}

/// Whether each block of queries sees each block of keys, as [layouts, blocks, blocks], from the CSR form.
Value visible_blocks(Builder& b, Value starts, Value columns) {
  const Dim blocks = starts.dim(1) - 1;
  const Shape shape = {starts.dim(0), blocks, blocks};
  require_shape(columns, {shape[0], columns.dim(1)}, "the blocks' columns");
  const Value ends = insert_axis(b, b.slice(b.cast(starts, DType::i64), 1, 1, blocks), 1);
  const Value has_ended = b.less_equal(ends, positions(b, columns.dim(1), 1, 3));
  const Value row = drop_axes(b, b.reduce(Combine::sum, b.cast(has_ended, DType::i64), {2}), {2});
  // The padding after a layout's last row goes to a spare place.
  const Value is_real = b.less(row, b.size(blocks));
  const Value column = checked_position(b, masked(b, is_real, columns), blocks);
  const Value places = b.select(is_real, linear_index(b, {positions(b, shape[0], 0, 2), row, column}, shape),
                                b.size(product(shape)));
  const Value marks =
      b.emit(op::Scatter{}, {b.full(DType::boolean, {product(shape) + 1, 1}, 0), flattened(b, places),
                             b.full(DType::boolean, {places.type().elements(), 1}, 1)});
  return b.reshape(b.slice(marks, 0, 0, product(shape)), shape);
}

/// Causal attention in which the heads take turns with a few layouts of visible blocks. Those become a mask.
void sparse_attention(Context& c) {
  Builder& b = c.b;
  AttentionSpec spec = grouped_heads(c);
  take_scale(c, spec);
  const Dim total = c.size_of(c.input(7));
  const Value totals = b.reshape(checked_position(b, c.input(8), total + 1), {spec.query.dim(0), 1, 1});
  const Tokens tokens = tokens_of(b, totals, spec.query.dim(2));
  rotate(c, spec, drop_axes(b, tokens.places, {1}), 9);
  for (int part = 0; part < 2; ++part) {
    Value& x = part == 0 ? spec.key : spec.value;
    const Value cache = c.input(3 + part, 4);
    x = with_new_rows(b, cache, x, checked_position(b, tokens.places, cache.dim(2)));
    c.set_output(1 + part, x);
    x = masked(b, insert_axis(b, b.less(positions(b, total, 2, 3), totals), 3), b.slice(x, 2, 0, total));
  }
  const Value visible = visible_blocks(b, c.input(5, 2), c.input(6, 2));
  const auto block_of = [&](Value place) {
    return b.checked_index(b.div(place, b.size(c.positive("sparse_block_size"))), visible.dim(1));
  };
  const Value key = positions(b, total, 3, 4);
  const Value layout = b.map(Fn::rem, positions(b, spec.query.dim(1), 1, 4), b.size(visible.dim(0)));
  const Value block =
      linear_index(b, {layout, block_of(insert_axis(b, tokens.places, 3)), block_of(key)}, visible.shape());
  spec.allow_only(b, b.gather(flattened(b, visible), block, 0));
  attend_to_keys(c, spec, tokens, key);
}

}  // namespace

void add_microsoft_attention(OperatorTable& table) {
  table.add("com.microsoft.Attention", attention);
  table.add("com.microsoft.MultiHeadAttention", multi_head_attention);
  table.add("com.microsoft.GroupQueryAttention", group_query_attention);
  table.add("com.microsoft.QAttention", quantized_attention);
  table.add("com.microsoft.SparseAttention", sparse_attention);
  table.add("com.microsoft.RelativePositionBias", relative_position_bias);
  table.add("com.microsoft.RotaryEmbedding", rotary_embedding<false>);
  table.add("com.microsoft.MRotaryEmbedding", rotary_embedding<true>);
}

}  // namespace ingot::lowering
