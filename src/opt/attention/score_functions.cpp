// Turns pointwise nodes at the size of an attention's scores into its ScoreFunction. What varies with both
// the query and the key is computed in the kernel. What varies with only one is a term, which an ordinary
// loop makes. Indices are narrowed to 32 bits where their ranges allow.
#include "opt/attention/score_functions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/matmul.h"
#include "opt/match.h"

namespace ingot::opt {
namespace {

using Kind = ScoreValue::Kind;

/// A kernel repeats its function for each of a thread's scores.
constexpr std::size_t most_steps = 24;
constexpr double unbounded = std::numeric_limits<double>::infinity();
constexpr double largest_int32 = std::numeric_limits<std::int32_t>::max();
/// A symbolic size or offset is guarded to be below this.
constexpr std::int64_t position_limit = 1 << 22;
/// float32 holds every integer up to this.
constexpr double largest_exact_float = 1 << 24;

bool suits_kernel(DType type) {
  return type == DType::boolean || (is_arithmetic(type) && type != DType::f64);
}

/// Whether the value is pointwise work that cannot fault.
bool can_compute(Value value) {
  if (!value.as<op::Elementwise>() && !(value.as<op::Cast>() && !value.as<op::Cast>()->saturate))
    return false;
  const bool divides = (value.is(Fn::div) || value.is(Fn::rem)) && !is_float(value.dtype());
  return suits_kernel(value.dtype()) && (!divides || scalar_of(value.input(1)).value_or(0) != 0) &&
         std::ranges::all_of(value.node->inputs, [](Value input) { return suits_kernel(input.dtype()); });
}

bool is_matrix(Value value) { return value.rank() >= 2 && value.dim(-1) != 1 && value.dim(-2) != 1; }

bool looks_up(Value value) {
  const auto* gather = value.as<op::Gather>();
  return gather != nullptr && gather->axis == value.input(0).rank() - 1 && value.input(1).rank() >= 2 &&
         suits_kernel(value.dtype());
}

/// For a Gather along the last axis, the places that it reads among all its table's elements.
Value flat_places(Builder& b, Value gather) {
  const Value table = gather.input(0);
  if (table.rank() == 1) return gather.input(1);
  Shape rows(table.shape().begin(), table.shape().end() - 1);
  const Value numbers = b.iota({product(rows)}, 0);
  rows.resize(gather.rank(), 1);
  return b.add(gather.input(1), b.reshape(b.mul(numbers, b.size(table.dim(-1))), rows));
}

ScoreFunction without_unused_values(const ScoreFunction& function) {
  std::vector<bool> is_used(function.values.size());
  for (int number = static_cast<int>(is_used.size()) - 1; number >= 0; --number) {
    if (number == function.score || number == function.bias) is_used[number] = true;
    if (!is_used[number]) continue;
    for (const int operand : function.values[number].operands) is_used[operand] = true;
  }
  ScoreFunction kept = {.terms = function.terms};
  std::vector<int> numbers;
  for (std::size_t number = 0; number < is_used.size(); ++number) {
    numbers.push_back(static_cast<int>(kept.values.size()));
    if (!is_used[number]) continue;
    for (int& operand : kept.values.emplace_back(function.values[number]).operands)
      operand = numbers[operand];
  }
  if (function.score >= 0) kept.score = numbers[function.score];
  if (function.bias >= 0) kept.bias = numbers[function.bias];
  return kept;
}

/// Finds the values between a product and what is made of it.
class WorkSearch {
 public:
  bool leads_to_product(Value value) {
    if (const auto known = verdicts_.find(value); known != verdicts_.end()) return known->second;
    if (!work.product && is_plain_matmul(*value.node)) work.product = value;
    bool leads = value == work.product;
    if (++visits_ <= 8 * most_steps && (can_compute(value) || regroups_batches(value))) {
      for (const Value& input : value.node->inputs) {
        if (!leads_to_product(input)) continue;
        leads = true;
        readers[input].push_back(value);
      }
    }
    if (leads) work.steps.insert(value);
    return verdicts_[value] = leads;
  }

  ScoreWork work;
  std::unordered_map<Value, std::vector<Value>> readers;

 private:
  std::unordered_map<Value, bool> verdicts_;
  std::size_t visits_ = 0;
};

class FunctionBuilder {
 public:
  FunctionBuilder(Builder& b, const AttentionParts& parts, const ScoreWork* work)
      : function(parts.op.function),
        terms(parts.extras.terms),
        b_(b),
        shape_(parts.scores()),
        work_(work),
        reaches_(function.values.size(), unbounded) {}

  /// The value as a float32, which has as many elements as the scores.
  int float_of(Value value) { return cast(add(value, {}), DType::f32); }

  int times(int operand, double factor) {
    return factor == 1 ? operand : map(Fn::mul, DType::f32, {operand, literal(DType::f32, factor)});
  }

  void give_to(AttentionParts& parts) {
    parts.op.function = without_unused_values(function);
    parts.extras.terms = terms;
  }

  ScoreFunction function;
  std::vector<Value> terms;
  /// Of the values that need no score: how many are computed for each, and whether one is loaded for each.
  std::size_t matrix_steps = 0;
  bool loads_matrix = false;

 private:
  /// The views that lead from a value to the scores' size, in the order applied.
  using Views = std::vector<const Node*>;

  int add(Value value, Views views) {
    for (; !is_score(value) && (value.as<op::Broadcast>() || regroups_batches(value)); value = value.input(0))
      views.insert(views.begin(), value.node);
    const Value whole = b_.reshape(ViewChain{value, views}.applied_to(b_, value), shape_);
    if (const auto known = numbers_.find(whole); known != numbers_.end()) return known->second;
    return numbers_[whole] = define(value, views, whole);
  }

  bool is_score(Value value) const { return work_ != nullptr && value == work_->scaled; }

  int define(Value value, const Views& views, Value whole) {
    if (is_score(value)) return push({.kind = Kind::score});
    const bool needs_score = work_ != nullptr && work_->steps.contains(value);
    if (const std::optional<double> number = scalar_of(value); number && is_exact(*number, value.dtype()))
      return literal(value.dtype(), *number);
    if (const std::optional<Ramp> ramp = as_ramp(whole)) {
      if (const std::optional<int> sum = positions(*ramp)) return *sum;
    }
    const bool casts_positions = value.as<op::Cast>() && as_ramp(value.input(0));
    const bool has_room = is_matrix(value) && matrix_steps < most_steps;
    if (needs_score || (can_compute(value) && (has_room || casts_positions))) {
      matrix_steps += !needs_score && is_matrix(value) ? 1 : 0;
      std::vector<int> operands;
      for (const Value& input : value.node->inputs) operands.push_back(add(input, views));
      if (value.as<op::Cast>()) return converted(operands[0], value.dtype());
      return map(value.as<op::Elementwise>()->fn, value.dtype(), std::move(operands));
    }
    if (looks_up(value) && has_room) {
      ++matrix_steps;
      const int index = add(flat_places(b_, value), views);
      return term(Kind::lookup, b_.reshape(value.input(0), {value.input(0).type().elements()}), {index});
    }
    loads_matrix |= is_matrix(value);
    return term(Kind::term, whole, {});
  }

  static bool is_exact(double number, DType type) {
    return is_float(type) ? !std::isnan(number) : std::abs(number) <= largest_int32;
  }

  static DType held_type(DType type) { return is_float(type) ? DType::f32 : type; }
  DType type_of(int number) const { return function.values[number].dtype; }

  int push(ScoreValue value, double reach = unbounded) {
    function.values.push_back(std::move(value));
    reaches_.push_back(reach);
    return static_cast<int>(reaches_.size()) - 1;
  }

  int literal(DType type, double number) {
    const DType held = type == DType::i64 ? DType::i32 : held_type(type);
    return push({.kind = Kind::literal, .dtype = held, .number = number}, std::abs(number));
  }

  int term(Kind kind, Value operand, std::vector<int> operands) {
    terms.push_back(operand);
    return push(
        {kind, held_type(operand.dtype()), std::move(operands), static_cast<double>(function.terms++)});
  }

  int cast(int operand, DType type, double reach = unbounded) {
    return type_of(operand) == type ? operand : push({Kind::cast, type, {operand}}, reach);
  }

  /// An op::Cast. An int64 may be held as an int32. A narrow float is held as a float32, and rounded unless
  /// it was an integer.
  int converted(int operand, DType type) {
    if (type == DType::i64 && type_of(operand) == DType::i32) return operand;
    if (is_float(type) && type_of(operand) == DType::i32) return in_floats(operand);
    return cast(cast(operand, type), held_type(type));
  }

  /// An int32 as a float32. Sums of positions are made in floats where those are exact, since a GPU adds
  /// twice as quickly as it converts.
  int in_floats(int number) {
    const ScoreValue value = function.values[number];
    const auto is_exact = [&](int each) { return reaches_[each] <= largest_exact_float; };
    if (value.kind == Kind::literal && is_exact(number)) return literal(DType::f32, value.number);
    // Other products, and negation, could give a negative zero.
    const bool is_step = value.fn == Fn::mul && function.values[value.operands[0]].kind == Kind::position;
    constexpr std::array plain = {Fn::add, Fn::sub, Fn::abs, Fn::min, Fn::max};
    if (value.kind != Kind::map || !(is_step || std::ranges::count(plain, value.fn) > 0) || !is_exact(number))
      return cast(number, DType::f32);
    std::vector<int> operands;
    for (const int operand : value.operands) operands.push_back(in_floats(operand));
    return map(value.fn, DType::f32, std::move(operands));
  }

  /// The most that the magnitude of an integer result can be.
  double reach_of(Fn fn, const std::vector<int>& operands) const {
    const double first = reaches_[operands[fn == Fn::select ? 1 : 0]];
    const double last = reaches_[operands.back()];
    switch (fn) {
      case Fn::add:
      case Fn::sub: return first + last;
      case Fn::mul: return first * last;
      case Fn::neg:
      case Fn::abs:
      case Fn::div:
      case Fn::rem:
      case Fn::min:
      case Fn::max:
      case Fn::select: return std::max(first, last);
      default: return unbounded;
    }
  }

  int map(Fn fn, DType type, std::vector<int> operands) {
    const auto first = operands.begin() + (fn == Fn::select ? 1 : 0);
    const auto is_wide = [&](int operand) { return type_of(operand) == DType::i64; };
    const double reach = is_signed(type) && !is_float(type) ? reach_of(fn, operands) : unbounded;
    const bool is_narrow = reach <= largest_int32;
    if (std::any_of(first, operands.end(), is_wide) || (type == DType::i64 && !is_narrow)) {
      for (auto operand = first; operand != operands.end(); ++operand) *operand = cast(*operand, DType::i64);
    } else if (type == DType::i64) {
      type = DType::i32;
    }
    return push({.kind = Kind::map, .dtype = held_type(type), .operands = std::move(operands), .fn = fn},
                is_narrow && type == DType::i32 ? reach : unbounded);
  }

  /// Records a guard for a symbolic size.
  static std::optional<double> bound_of(const Dim& size) {
    if (!decide_less(size, position_limit) || !decide_less(-position_limit, size)) return std::nullopt;
    return static_cast<double>(size.is_constant() ? std::abs(size.sample()) : position_limit);
  }

  std::optional<int> positions(const Ramp& ramp) {
    if (!bound_of(ramp.offset)) return std::nullopt;
    for (int axis = 0; axis < 4; ++axis) {
      const Dim& step = ramp.steps[axis];
      if (!step.is_constant() || !bound_of(step) || (step != 0 && !bound_of(shape_[axis])))
        return std::nullopt;
    }
    int sum = -1;
    if (ramp.offset.is_constant()) {
      sum = literal(DType::i64, static_cast<double>(ramp.offset.sample()));
    } else {
      const int offset = term(Kind::term, b_.broadcast(b_.size(ramp.offset), shape_), {});
      sum = cast(offset, DType::i32, position_limit);
    }
    for (int axis = 0; axis < 4; ++axis) {
      if (ramp.steps[axis] == 0) continue;
      const int place = push({Kind::position, DType::i32, {}, static_cast<double>(axis)},
                             bound_of(shape_[axis]).value_or(unbounded));
      const int step = literal(DType::i64, static_cast<double>(ramp.steps[axis].sample()));
      sum = map(Fn::add, DType::i64, {sum, map(Fn::mul, DType::i64, {place, step})});
    }
    return sum;
  }

  Builder& b_;
  Shape shape_;
  const ScoreWork* work_;
  /// For each value, a bound on its magnitude if it is an integer.
  std::vector<double> reaches_;
  std::unordered_map<Value, int> numbers_;
};

}  // namespace

bool regroups_batches(Value value) {
  return value.as<op::Reshape>() && value.rank() >= 2 && value.input(0).rank() >= 2 &&
         value.dim(-1) == value.input(0).dim(-1) && value.dim(-2) == value.input(0).dim(-2);
}

std::optional<ScoreWork> trace_score_work(Value result) {
  WorkSearch search;
  if (!search.leads_to_product(result) || search.work.steps.size() > most_steps) return std::nullopt;
  for (const auto& [value, readers] : search.readers) {
    if (value.node->uses != std::ssize(readers)) return std::nullopt;
  }
  ScoreWork work = std::move(search.work);
  work.result = result;
  for (work.scaled = work.product; work.scaled != result && has_one_use(work.scaled);) {
    const Value reader = search.readers.at(work.scaled)[0];
    const std::optional<Scaled> scaled = as_scaled(reader);
    if (scaled && scaled->factor > 0) {
      work.scale *= scaled->factor;
    } else if (!regroups_batches(reader) && uncast(reader) == reader) {
      break;
    }
    work.scaled = reader;
  }
  return work;
}

void add_score_work(Builder& b, AttentionParts& parts, const ScoreWork& work, double factor) {
  FunctionBuilder builder(b, parts, &work);
  builder.function.score = builder.times(builder.float_of(work.result), factor);
  builder.give_to(parts);
}

bool add_computed_bias(Builder& b, AttentionParts& parts, Value bias) {
  // A smaller bias stays in the cache, and a longer formula costs more than reading it.
  constexpr std::int64_t fewest_elements = 1 << 22;
  constexpr std::size_t most_cheap_steps = 8;
  // So does looking each element up, which is worth it only for the memory.
  constexpr std::int64_t fewest_looked_up = 1 << 26;
  const Value source = unbroadcast(bias);
  if (source.dim(1) == 1 || !is_matrix(source) || bias.shape() != parts.scores() ||
      is_at_most(source.type().elements(), fewest_elements))
    return false;
  FunctionBuilder builder(b, parts, nullptr);
  builder.function.bias = builder.float_of(bias);
  const auto is_costly = [&](const ScoreValue& value) {
    if (value.kind == Kind::lookup) return is_at_most(source.type().elements(), fewest_looked_up);
    return value.kind == Kind::map &&
           ((value.fn >= Fn::sqrt && value.fn <= Fn::gelu_tanh) || value.fn == Fn::pow);
  };
  const auto added = builder.function.values.begin() + std::ssize(parts.op.function.values);
  if (builder.loads_matrix || builder.matrix_steps > most_cheap_steps ||
      std::any_of(added, builder.function.values.end(), is_costly))
    return false;
  builder.give_to(parts);
  return true;
}

}  // namespace ingot::opt
