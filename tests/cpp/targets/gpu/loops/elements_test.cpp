// Every function and conversion, element by element.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/check.h"
#include "base/elements.h"
#include "targets/gpu/loops/case.h"

namespace ingot::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

const std::vector<DType> narrow_types = {DType::f8e4m3fn, DType::f8e4m3fnuz, DType::f8e5m2, DType::f8e5m2fnuz,
                                         DType::f8e8m0,   DType::f6e2m3,     DType::f6e3m2, DType::f4e2m1,
                                         DType::i4,       DType::u4,         DType::i2,     DType::u2};
const std::vector<DType> wide_types = {DType::f16, DType::bf16, DType::f32,    DType::f64, DType::i8,
                                       DType::u8,  DType::i16,  DType::u16,    DType::i32, DType::u32,
                                       DType::i64, DType::u64,  DType::boolean};

/// Gathers many results as the rows of one output, so that a few kernels compute them all.
class Table {
 public:
  /// Every operand has as many elements.
  Table(int rows, const std::vector<Tensor>& operands) : rows_(rows), operands_(operands) {}

  Builder& builder() { return case_.b; }
  Value operand(int number) {
    const Tensor& tensor = operands_[number];
    if (!inputs_.contains(number))
      inputs_[number] = case_.input(tensor.strided({rows_, tensor.elements()}, {0, 1}).dense());
    return inputs_[number];
  }

  void add(std::string name, Value row) {
    Tensor mask = Tensor::zeros(DType::boolean, {rows_, 1});
    mask.data_as<bool>()[names_.size()] = true;
    names_.push_back(std::move(name));
    all_ = all_ ? builder().select(builder().constant(mask), row, all_) : row;
  }

  /// A float may be off by `relative` times its size, plus `absolute`.
  void check(double relative = 0, double absolute = 0) {
    case_.output(all_);
    const Tensor actual = case_.run()[0];
    const Tensor expected = case_.expected()[0];
    const std::vector<double> got = actual.to_doubles();
    const std::vector<double> wanted = expected.to_doubles();
    const std::int64_t columns = operands_[0].elements();
    std::vector<int> failures(names_.size());
    for (std::int64_t i = 0; i < std::ssize(names_) * columns; ++i) {
      const bool agrees = !is_float(actual.dtype()) ? same_bits(actual, expected, i)
                          : std::isfinite(wanted[i])
                              ? std::abs(got[i] - wanted[i]) <= relative * std::abs(wanted[i]) + absolute
                              : got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]));
      if (agrees || ++failures[i / columns] > 3) continue;
      std::vector<double> arguments;
      for (const Tensor& operand : operands_) arguments.push_back(operand.to_doubles()[i % columns]);
      ADD_FAILURE() << text("{} of {} gave {}, not {}", names_[i / columns], arguments, got[i], wanted[i]);
    }
  }

 private:
  static bool same_bits(const Tensor& a, const Tensor& b, std::int64_t index) {
    const std::size_t size = size_of(a.dtype());
    return std::memcmp(a.data_as<char>() + index * size, b.data_as<char>() + index * size, size) == 0;
  }

  Case case_;
  std::int64_t rows_;
  std::vector<Tensor> operands_;
  std::map<int, Value> inputs_;
  std::vector<std::string> names_;
  Value all_;
};

Tensor floats(DType dtype, const std::vector<double>& values) {
  return Tensor::from_doubles(dtype, {std::ssize(values)}, values);
}

Tensor integers(DType dtype, const std::vector<std::int64_t>& values) {
  return Tensor::from_integers(dtype, {std::ssize(values)}, values);
}

/// Two lists that hold every ordered pair of the values. Their length is odd if that of the values is, which
/// keeps the kernels scalar and so quick to compile.
template <class T>
std::array<std::vector<T>, 2> all_pairs(const std::vector<T>& values) {
  std::array<std::vector<T>, 2> pairs;
  for (const T a : values) {
    pairs[0].insert(pairs[0].end(), values.size(), a);
    pairs[1].insert(pairs[1].end(), values.begin(), values.end());
  }
  return pairs;
}

/// The operands are two of the type under test, and a divisor.
void check_functions(const std::vector<Tensor>& operands, Fn first, Fn last, double relative,
                     double absolute) {
  const DType dtype = operands[0].dtype();
  Table table(function_count, operands);
  for (int number = static_cast<int>(first); number <= static_cast<int>(last); ++number) {
    const auto fn = static_cast<Fn>(number);
    if (!accepts(fn, dtype)) continue;
    std::vector<Value> arguments{table.operand(0)};
    if (arity(fn) == 2) arguments.push_back(table.operand(fn == Fn::div || fn == Fn::rem ? 2 : 1));
    table.add(text("{} {}", dtype, fn), table.builder().cast(table.builder().map(fn, arguments), dtype));
  }
  table.check(relative, absolute);
}

TEST(Elements, FloatFunctionsAgreeOnOrdinaryAndSpecialValues) {
  const auto [a, b] = all_pairs<double>(
      {0.0, -0.0, 1e-3, -0.25, 0.5, 1, -1, 1.5, 2, -2.5, 3, -7, 20, -100, infinity, -infinity, not_a_number});
  for (const auto& [dtype, relative, absolute] : {std::tuple(DType::f64, 1e-13, 1e-300),
                                                  {DType::f32, 1e-5, 1e-37},
                                                  {DType::f16, 1e-3, 1e-6},
                                                  {DType::bf16, 8e-3, 1e-6}}) {
    check_functions({floats(dtype, a), floats(dtype, b), floats(dtype, b)}, Fn::neg, Fn::less_equal, relative,
                    absolute);
  }
}

TEST(Elements, QuickFunctionsAreWithinOneStepForEveryHalf) {
  std::vector<std::int64_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  const Tensor bits = integers(DType::u16, codes);
  const Tensor halves(DType::f16, bits.shape(), {}, bits.data(), bits.owner());
  Table table(7, {halves});
  for (const Fn fn : {Fn::exp, Fn::tanh, Fn::erf, Fn::sigmoid, Fn::silu, Fn::gelu, Fn::gelu_tanh}) {
    table.add(to_string(fn), table.builder().map(fn, table.operand(0)));
  }
  table.check(0x1p-10, 6e-7);
}

TEST(Elements, AQuotientThatIsFlooredIsExact) {
  std::vector<double> divisors(201);
  std::iota(divisors.begin(), divisors.end(), 1);
  Table table(1, {floats(DType::f16, divisors)});
  Builder& b = table.builder();
  table.add("floor(7x / x)", b.map(Fn::floor, b.div(b.mul(table.operand(0), 7.0), table.operand(0))));
  table.check();
}

TEST(Elements, IntegerFunctionsWrap) {
  for (const DType dtype : wide_types) {
    if (is_float(dtype)) continue;
    const std::int64_t bits = bits_of(dtype);
    const auto top = static_cast<std::int64_t>(std::uint64_t{1} << (bits - 1));
    const auto [a, b] = all_pairs<std::int64_t>({0, 1, -1, 2, -3, 7, 100, bits - 1, bits, top, ~top});
    std::vector<std::int64_t> divisors = b;
    std::ranges::replace(divisors, 0, 5);
    check_functions({integers(dtype, a), integers(dtype, b), integers(dtype, divisors)}, Fn::neg,
                    Fn::less_equal, 0, 0);
  }
}

/// Casts to each type, and on to float64 or int64, which lose nothing.
void check_casts(const std::vector<Tensor>& sources, const std::vector<DType>& destinations,
                 bool saturate = false) {
  for (const bool to_floats : {true, false}) {
    if (std::ranges::none_of(destinations, [&](DType to) { return is_float(to) == to_floats; })) continue;
    Table table(static_cast<int>(sources.size() * destinations.size()), sources);
    for (int source = 0; source < std::ssize(sources); ++source) {
      for (const DType to : destinations) {
        if (is_float(to) != to_floats) continue;
        const Value cast = table.builder().cast(table.operand(source), to, saturate && to_floats);
        table.add(text("the cast from {} to {}", sources[source].dtype(), to),
                  table.builder().cast(cast, to_floats ? DType::f64 : DType::i64));
      }
    }
    table.check();
  }
}

Tensor all_codes(DType dtype) {
  Tensor codes = Tensor::empty(dtype, {257});
  for (int i = 0; i < 257; ++i) codes.data_as<std::uint8_t>()[i] = i % (1 << bits_of(dtype));
  return codes;
}

/// Each value of each narrow float, the ties between them, those ties' neighbours, and the ends of the wide
/// types.
std::vector<double> telling_values() {
  std::vector<double> values = {0x1p-140, 0x1.002p0, 0x1.01p0, 65504, 65520,   0x1p31,
                                0x1p32,   0x1p63,    0x1p64,   1e300, infinity};
  for (const DType dtype : narrow_types) {
    const std::vector<double> exact = all_codes(dtype).to_doubles();
    for (int i = 0; i < 255; ++i)
      values.insert(values.end(), {exact[i], (exact[i] + exact[i + 1]) / 2, exact[i] * 33 / 32});
  }
  std::erase_if(values, [](double value) { return !(value >= 0); });
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  for (const double value : std::vector(values)) {
    values.insert(values.end(),
                  {-value, value * (1 + 0x1p-40), value * (1 - 0x1p-40), value * (1 + 0x1p-22)});
  }
  values.resize(values.size() | 1, not_a_number);
  return values;
}

TEST(Elements, EveryNarrowCodeDecodes) {
  std::vector<Tensor> codes;
  for (const DType dtype : narrow_types) codes.push_back(all_codes(dtype));
  check_casts(codes, {DType::f32, DType::i32});
}

TEST(Elements, FloatsRoundOnceToEveryType) {
  const std::vector<double> values = telling_values();
  for (const DType from : {DType::f64, DType::f32, DType::f16}) {
    check_casts({floats(from, values)}, narrow_types);
    check_casts({floats(from, values)}, wide_types);
  }
}

TEST(Elements, SaturatingCastsStopAtTheLargestValue) {
  const std::vector<double> values = telling_values();
  std::vector<DType> destinations = {DType::f16, DType::bf16, DType::f32};
  std::ranges::copy_if(narrow_types, std::back_inserter(destinations), is_float);
  for (const DType from : {DType::f64, DType::f32})
    check_casts({floats(from, values)}, destinations, /*saturate=*/true);
}

TEST(Elements, IntegersConvertToEveryType) {
  const std::vector<std::int64_t> values = {0,
                                            1,
                                            -1,
                                            9,
                                            -129,
                                            300,
                                            65519,
                                            65520,
                                            (1 << 30) + (1 << 22) + 1,
                                            std::numeric_limits<std::int64_t>::min(),
                                            std::numeric_limits<std::int64_t>::max()};
  std::vector<Tensor> sources;
  for (const DType dtype : {DType::i64, DType::u64, DType::i32, DType::i8, DType::boolean}) {
    sources.push_back(integers(dtype, values));
  }
  check_casts(sources, wide_types);
  check_casts({sources[0]}, narrow_types);
}

TEST(Elements, MovedValuesKeepTheirBits) {
  Case c;
  const Value bits =
      c.input(integers(DType::u16, {0x7c01, 0xfe35, 0x8000, 0x0001, 0x7c00, 0x3c00, 0xffff, 0x7d00}));
  const Value halves = c.b.emit(op::Bitcast{DType::f16}, {bits});
  const Value chosen = c.b.select(c.input(DType::boolean, {8}), halves, c.b.slice(halves, 0, 7, 8, -1));
  c.output(c.b.emit(op::Bitcast{DType::i16}, {chosen}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Elements, RandomNumbersAreThoseOfRef) {
  Case c;
  c.output(c.b.emit(op::Random{{5, 12}, 0xfedcba9876543210}, {}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

}  // namespace
}  // namespace ingot::testing
