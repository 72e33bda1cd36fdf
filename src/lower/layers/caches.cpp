#include "lower/layers/caches.h"

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "lower/idioms.h"

namespace ingot::lowering {
namespace {

/// The rows of x that `places` [batch, 1, count] names.
Value rows_at(Builder& b, Value x, Value places) {
  const Value each = b.broadcast(places, {x.dim(0), x.dim(1), places.dim(2)});
  return b.gather(merge_axes(b, x, 0, 3), linear_index_along(b, each, 2, subshape(x.shape(), 0, 3)), 0);
}

void require_cache_for(Value cache, Value fresh) {
  require_shape(cache, {fresh.dim(0), fresh.dim(1), cache.dim(2), fresh.dim(3)}, "the past keys and values");
}

std::int64_t state_window(const Context& c) {
  constexpr std::int64_t most = 8;
  const std::int64_t window = c.integer("state_window", 0);
  INGOT_REQUIRE(window >= 0 && window <= most, "state_window must be from 0 to {}, not {}", most, window);
  return window;
}

}  // namespace

Value updated_kv_cache(Builder& b, Value cache, Value fresh, Value past, const Dim& capacity) {
  const Value place = b.sub(positions(b, capacity, 2, 3), past);
  const Value spread = rows_at(b, fresh, clamped(b, place, 0, b.size(fresh.dim(2) - 1)));
  if (cache) require_cache_for(cache, fresh);
  const Value earlier =
      cache ? masked(b, insert_axis(b, b.less(place, 0), 3), padded(b, cache, 2, 0, capacity - cache.dim(2)))
            : b.scalar(fresh.dtype(), 0);
  return b.select(insert_axis(b, is_within(b, place, 0, fresh.dim(2)), 3), spread, earlier);
}

Value with_new_rows(Builder& b, Value cache, Value fresh, Value places) {
  require_cache_for(cache, fresh);
  const Value rows = linear_index_along(b, b.broadcast(places, subshape(fresh.shape(), 0, 3)), 2,
                                        subshape(cache.shape(), 0, 3));
  return b.reshape(b.emit(op::Scatter{.distinct = true},
                          {merge_axes(b, cache, 0, 3), flattened(b, rows), merge_axes(b, fresh, 0, 3)}),
                   cache.shape());
}

WindowedCache::WindowedCache(Builder& b, const Dim& capacity, std::int64_t window, Value past, Value totals,
                             const Dim& length)
    : b_(b), capacity_(capacity), window_(window), past_(past), totals_(totals) {
  INGOT_REQUIRE(window > 0 && !decide_less(capacity, window),
                "sliding_window_cache needs a local_window_size from 1 to the cache's {} rows, not {}",
                capacity.sample(), window);
  const Value held = b.add(b.sub(past, resident(past)), positions(b, capacity, 2, 3));
  const Value fresh = b.add(past, positions(b, length, 2, 3));
  places_ =
      b.concat({masked(b, b.less(held, past), held, -1), masked(b, b.less(fresh, totals), fresh, -1)}, 2);
}

Value WindowedCache::resident(Value tokens) const {
  const Value batch = b_.size(capacity_ - window_ + 1);
  const Value excess = b_.max(b_.sub(tokens, b_.size(capacity_)), 0);
  return b_.sub(tokens, b_.mul(b_.div(b_.add(excess, b_.sub(batch, 1)), batch), batch));
}

Value WindowedCache::rows(Value cache, Value fresh) const {
  require_shape(cache, {fresh.dim(0), fresh.dim(1), capacity_, fresh.dim(3)}, "the past keys and values");
  return masked(b_, insert_axis(b_, b_.less_equal(0, places_), 3), b_.concat({cache, fresh}, 2));
}

Value WindowedCache::updated(Value rows) const {
  Builder& b = b_;
  const Value place = b.add(b.sub(totals_, resident(totals_)), positions(b, capacity_, 2, 3));
  const Value lead = b.sub(place, past_);
  const Value source = b.add(lead, b.select(b.less(lead, 0), resident(past_), b.size(capacity_)));
  return masked(b, insert_axis(b, b.less(place, totals_), 3),
                rows_at(b, rows, clamped(b, source, 0, b.size(rows.dim(2) - 1))));
}

Value last_state(const Context& c, Value states) {
  const std::int64_t window = state_window(c);
  if (window == 0) return states;
  INGOT_REQUIRE(states.rank() > 1 && decide_equal(states.dim(0), window),
                "the past state {} does not have a window of {}", states.type(), window);
  return pick(c.b, states, 0, window - 1);
}

Value recent_states(const Context& c, const Dim& length, const std::function<Value(const Dim&)>& after) {
  const Value last = after(length);
  if (state_window(c) == 0) return last;
  std::vector<Value> states;
  for (std::int64_t back = state_window(c) - 1; back > 0; --back)
    states.push_back(decide_less(back, length) ? after(length - back)
                                               : c.b.full(last.dtype(), last.shape(), 0));
  states.push_back(last);
  return stacked(c.b, std::move(states), 0);
}

}  // namespace ingot::lowering
