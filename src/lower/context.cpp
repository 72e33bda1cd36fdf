#include "lower/context.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "ref/fold.h"

namespace ingot::lowering {
namespace {

/// Shapes, axes and the lengths of a sequence's parts stay far below this.
constexpr std::int64_t most_elements_read = 1 << 16;

int opset_of(const Model& model, const ModelNode& node) {
  if (node.opset) return *node.opset;
  const auto opset = model.opsets.find(node.domain);
  if (opset != model.opsets.end()) return opset->second;
  INGOT_REQUIRE(!node.domain.empty(), "the model imports no opset for the default domain");
  return 1;
}

std::string kind_of(const Attribute& attribute) {
  constexpr const char* kinds[] = {"an integer",         "a float",          "a string",
                                   "a tensor",           "a graph",          "a type",
                                   "a list of integers", "a list of floats", "a list of strings"};
  static_assert(std::size(kinds) == std::variant_size_v<Attribute>);
  return kinds[attribute.index()];
}

std::string kind_of(const Operand& operand) {
  constexpr const char* kinds[] = {"missing", "a tensor", "a sequence"};
  return kinds[operand.index()];
}

/// A symbol for a value read from data. "To the end" is written near an end of int64's range, where
/// arithmetic on a symbol would overflow, so such a value is fixed.
Dim add_read_value(Symbols& symbols, std::string name, std::int64_t sample) {
  constexpr std::int64_t beyond_any_size = std::int64_t{1} << 61;
  Dim value = symbols.add_value(std::move(name), sample);
  if (sample < beyond_any_size && sample > -beyond_any_size) return value;
  // The least int64 cannot be subtracted, but this quotient tells it from every other.
  (sample == std::numeric_limits<std::int64_t>::min() ? floor_div(value + 1, 2) : value).fix();
  return sample;
}

}  // namespace

int normalized_axis(std::int64_t axis, int rank) {
  INGOT_REQUIRE(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Context::Context(Scope& scope, const ModelNode& node, std::vector<bool> wanted)
    : b(scope.builder()),
      scope(scope),
      node(node),
      opset(opset_of(scope.session().model, node)),
      wanted_(std::move(wanted)),
      outputs_(node.outputs.size()) {}

bool Context::has_input(int number) const { return !std::holds_alternative<std::monostate>(operand(number)); }

const Operand& Context::operand(int number) const {
  static const Operand nothing;
  return number < input_count() && !node.inputs[number].empty() ? scope.find(node.inputs[number]) : nothing;
}

Value Context::input(int number) const {
  const auto* value = std::get_if<Value>(&operand(number));
  INGOT_REQUIRE(value != nullptr, "input {} must be a tensor, but is {}", number, kind_of(operand(number)));
  return *value;
}

Value Context::input(int number, int rank) const {
  const Value value = input(number);
  INGOT_REQUIRE(value.rank() == rank, "input '{}' must have rank {}, but is {}", node.inputs[number], rank,
                value.type());
  return value;
}

Value Context::scalar_input(int number) const {
  const Value value = input(number);
  INGOT_REQUIRE(decide_equal(value.type().elements(), 1), "input '{}' must have one element, but is {}",
                node.inputs[number], value.type());
  return b.reshape(value, {});
}

std::vector<Value> Context::inputs(int first) const {
  std::vector<Value> values;
  for (int number = first; number < input_count(); ++number) values.push_back(input(number));
  return values;
}

const Sequence& Context::sequence(int number) const {
  const auto* sequence = std::get_if<Sequence>(&operand(number));
  INGOT_REQUIRE(sequence != nullptr, "input {} must be a sequence, but is {}", number,
                kind_of(operand(number)));
  return *sequence;
}

void Context::set_output(int number, Operand operand) {
  if (wants(number)) outputs_[number] = std::move(operand);
}

template <class T>
const T* Context::find(const char* name, bool is_required) const {
  const auto entry = node.attributes.find(name);
  if (entry == node.attributes.end()) {
    INGOT_REQUIRE(!is_required, "the attribute '{}' is missing", name);
    return nullptr;
  }
  const T* value = std::get_if<T>(&entry->second);
  INGOT_REQUIRE(value != nullptr, "the attribute '{}' must be {}, but is {}", name, kind_of(Attribute(T())),
                kind_of(entry->second));
  return value;
}

std::int64_t Context::integer(const char* name, std::optional<std::int64_t> fallback) const {
  const auto* value = find<std::int64_t>(name, !fallback);
  return value != nullptr ? *value : *fallback;
}

std::int64_t Context::positive(const char* name, std::optional<std::int64_t> fallback) const {
  const std::int64_t value = integer(name, fallback);
  INGOT_REQUIRE(value > 0, "the attribute '{}' must be positive, but is {}", name, value);
  return value;
}

double Context::real(const char* name, std::optional<double> fallback) const {
  const auto* value = find<float>(name, !fallback);
  return value != nullptr ? *value : *fallback;
}

std::string Context::string(const char* name, const char* fallback) const {
  const auto* value = find<std::string>(name, fallback == nullptr);
  return value != nullptr ? *value : fallback;
}

std::string Context::choice(const char* name, std::initializer_list<const char*> choices) const {
  std::string value = string(name, *choices.begin());
  INGOT_REQUIRE(std::ranges::find(choices, value) != choices.end(),
                "the attribute '{}' is '{}', but must be one of: {}", name, value, join(choices));
  return value;
}

DType Context::dtype(const char* name, std::optional<DType> fallback) const {
  const std::int64_t code = integer(name, fallback ? std::optional<std::int64_t>(0) : std::nullopt);
  if (code == 0 && fallback) return *fallback;
  const std::optional<DType> type = dtype_from_onnx(code);
  if (!type)
    fail<UnsupportedError>("the attribute '{}' is {}, which is not a real or boolean type", name, code);
  return *type;
}

int Context::axis(const char* name, std::optional<std::int64_t> fallback, int rank) const {
  return normalized_axis(integer(name, fallback), rank);
}

const Tensor& Context::tensor(const char* name) const {
  const Tensor& value = *find<Tensor>(name, true);
  if (!value.defined()) fail<UnsupportedError>("the attribute '{}' holds strings or complex numbers", name);
  return value;
}

const ModelGraph& Context::graph(const char* name) const {
  const auto& value = *find<std::shared_ptr<const ModelGraph>>(name, true);
  INGOT_REQUIRE(value != nullptr, "the attribute '{}' holds no graph", name);
  return *value;
}

std::vector<std::int64_t> Context::integers(const char* name) const {
  const auto* values = find<std::vector<std::int64_t>>(name, false);
  return values != nullptr ? *values : std::vector<std::int64_t>();
}

std::vector<double> Context::reals(const char* name) const {
  const auto* values = find<std::vector<float>>(name, false);
  return values != nullptr ? std::vector<double>(values->begin(), values->end()) : std::vector<double>();
}

std::vector<std::string> Context::strings(const char* name) const {
  const auto* values = find<std::vector<std::string>>(name, false);
  return values != nullptr ? *values : std::vector<std::string>();
}

std::vector<Dim> Context::sizes_of(Value value) {
  INGOT_REQUIRE(!is_float(value.dtype()), "sizes, axes and counts must be integers, not {}", value.type());
  INGOT_REQUIRE(value.type().elements().sample() <= most_elements_read,
                "{} is too large to hold sizes or axes", value.type());
  if (is_empty(value)) return {};
  if (auto known = ref::known_sizes(value)) return std::move(*known);
  // Looking through these reads only the part that is data, under one set of symbols however it is wrapped.
  while (value.as<op::Reshape>()) value = value.input(0);
  if (value.as<op::Concat>() && value.rank() == 1 && std::ranges::any_of(value.node->inputs, [](Value part) {
        return ref::known_sizes(part).has_value();
      })) {
    std::vector<Dim> joined;
    for (const Value& part : value.node->inputs)
      std::ranges::copy(sizes_of(part), std::back_inserter(joined));
    return joined;
  }
  if (const auto known = ref::known_tensor(value)) return to_shape(known->to_integers());
  return read(value, std::nullopt);
}

Dim Context::size_of(Value value) {
  INGOT_REQUIRE(decide_equal(value.type().elements(), 1), "expected one number, but got {}", value.type());
  return sizes_of(value).at(0);
}

std::vector<std::int64_t> Context::integers_of(Value value) {
  std::vector<std::int64_t> integers;
  for (const Dim& size : sizes_of(value)) integers.push_back(size.fix());
  return integers;
}

std::vector<double> Context::reals_of(Value value) {
  if (is_empty(value)) return {};
  if (const auto known = ref::known_tensor(value)) return known->to_doubles();
  // The bits are read in halves, which keeps them in the range where guards do their arithmetic.
  const Value bits =
      b.emit(op::Bitcast{DType::i64}, {b.cast(b.reshape(value, {value.type().elements(), 1}), DType::f64)});
  const auto halves =
      integers_of(b.concat({b.map(Fn::shift_right, bits, 32), b.map(Fn::bit_and, bits, 0xffffffff)}, 1));
  std::vector<double> reals;
  for (std::size_t i = 0; i < halves.size(); i += 2)
    reals.push_back(std::bit_cast<double>(halves[i] << 32 | halves[i + 1]));
  return reals;
}

Dim Context::count_of(Value value, const Dim& most) {
  if (most == 0) return 0;
  if (const auto known = ref::known_tensor(value)) return known->to_integers().at(0);
  // Neither 0, 1 nor the bound, each of which would give a plan that serves that count alone.
  return read(value, std::min(most.sample(), std::max<std::int64_t>(2, most.sample() / 2))).at(0);
}

std::optional<std::vector<Dim>> Context::sizes_from(int number, const char* attribute) {
  if (has_input(number)) return sizes_of(input(number));
  if (has(attribute)) return to_shape(integers(attribute));
  return std::nullopt;
}

std::vector<Dim> Context::read(Value value, std::optional<std::int64_t> guess) {
  if (!scope.can_bind_symbols()) throw NeedsHost();
  Session& session = scope.session();
  const std::int64_t count = value.type().elements().fix();
  value = b.reshape(b.cast(value, DType::i64), {count});
  if (const auto earlier = session.reads.find(value); earlier != session.reads.end()) return earlier->second;

  Symbols& symbols = *b.graph().symbols();
  const int first = symbols.count();
  b.emit_all(op::ReadSizes{first}, {value});
  const bool is_seen = session.observed(first + static_cast<int>(count) - 1).has_value();
  std::vector<Dim> sizes;
  for (int i = 0; i < count; ++i) {
    std::string name = text("{}.{}", *b.origin(), first + i);
    const std::int64_t sample = is_seen ? *session.observed(first + i) : guess.value_or(0);
    sizes.push_back(guess ? symbols.add_size(std::move(name), sample)
                          : add_read_value(symbols, std::move(name), sample));
  }
  if (!is_seen && !guess) throw NeedsRun();
  session.has_guessed |= !is_seen;
  return session.reads[value] = sizes;
}

}  // namespace ingot::lowering
