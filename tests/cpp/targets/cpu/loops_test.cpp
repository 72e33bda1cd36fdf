#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "ref/evaluate.h"
#include "support/tensors.h"
#include "targets/cpu/case.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::testing {
namespace {

using enum DType;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr Combine combines[] = {Combine::sum, Combine::product, Combine::min, Combine::max};

std::vector<DType> all_types() {
  std::vector<DType> types;
  for (int code = 0; code < 64; ++code) {
    if (const auto type = dtype_from_onnx(code)) types.push_back(*type);
  }
  return types;
}

/// Values at the edges of functions' domains and of types' ranges. No integer is zero.
Tensor awkward_values(DType dtype) {
  if (is_float(dtype)) {
    const std::vector<double> values{0,   -0.0, 1, -1, 0.5,  -0.5,     1.5,       2.5,         -2.5,
                                     0.3, -0.7, 3, -4, 7.25, infinity, -infinity, not_a_number};
    return Tensor::from_doubles(dtype, {std::ssize(values)}, values);
  }
  const std::int64_t top = std::int64_t{1} << (bits_of(dtype) - 1);
  std::vector<std::int64_t> values{1, -1, 3, -3, 5, 7, 9, 15, 17, 31, 33, 63, 65, 101, top, ~top};
  if (bits_of(dtype) >= 8 && dtype != boolean) values.insert(values.end(), {2, 8, 16, 32, 64});
  if (dtype == boolean) values.push_back(0);
  return Tensor::from_integers(i64, {std::ssize(values)}, values).cast(dtype);
}

TEST(CpuLoops, EveryFunctionOfEveryType) {
  for (const DType dtype : all_types()) {
    Case c;
    const Value x = c.input(awkward_values(dtype));
    const Value column = c.b.reshape(x, {x.dim(0), 1});
    const Value condition = c.input(boolean, x.shape());
    std::vector<Value> outputs;
    for (int number = 0; number < function_count; ++number) {
      const auto fn = static_cast<Fn>(number);
      if (!accepts(fn, dtype)) continue;
      outputs.push_back(arity(fn) == 1   ? c.b.map(fn, x)
                        : arity(fn) == 2 ? c.b.map(fn, column, x)
                                         : c.b.select(condition, column, x));
    }
    EXPECT_TRUE(c.agrees(outputs, tolerance_for(dtype))) << to_string(dtype);
  }
}

TEST(CpuLoops, NarrowIntegersWrapBetweenOperations) {
  for (const DType dtype : {i8, u8, i16, u16, i32, u32}) {
    Case c;
    const Value x = c.input(awkward_values(dtype));
    const Value square = c.b.mul(x, x);
    EXPECT_TRUE(c.agrees({c.b.cast(c.b.div(square, 3.0), i64), c.b.less(c.b.map(Fn::neg, x), square)}))
        << to_string(dtype);
  }
}

TEST(CpuLoops, EveryCast) {
  for (const DType from : all_types()) {
    Case c;
    const Value edges = c.input(awkward_values(from));
    const Value large = c.input(random_tensor(f64, {19}, 1, is_float(from) ? 3e9 : 300).cast(from));
    const Value small = c.input(random_tensor(f64, {19}, 2, 300).cast(from));
    const Value x = c.b.concat({edges, large}, 0);
    std::vector<Value> outputs;
    for (const DType to : all_types()) {
      outputs.push_back(c.b.cast(x, to));
      outputs.push_back(c.b.cast(small, to, is_float(to)));
      if (bits_of(to) == bits_of(from) && bits_of(to) >= 8 && is_arithmetic(from) && to != boolean &&
          from != boolean) {
        outputs.push_back(c.b.emit(op::Bitcast{to}, {small}));
      }
    }
    EXPECT_TRUE(c.agrees(outputs, 0)) << to_string(from);
  }
}

TEST(CpuLoops, VectorFunctionsAreAccurateAtEveryMagnitude) {
  std::vector<double> points;
  for (std::uint64_t bits = 0; bits < 1ULL << 32; bits += 400'009)
    points.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  for (int i = -10500; i < 10500; ++i) points.push_back(i * 0.01);
  for (int i = 1; i < 700'000; i += 1 + i / 500) points.push_back(i * std::numbers::pi / 2);
  const Tensor x = Tensor::from_doubles(f32, {std::ssize(points)}, points);
  points = x.to_doubles();
  for (const Fn fn : {Fn::exp, Fn::expm1, Fn::log, Fn::log1p, Fn::tanh, Fn::erf, Fn::sigmoid, Fn::silu,
                      Fn::gelu, Fn::gelu_tanh, Fn::rsqrt, Fn::floor, Fn::ceil, Fn::round, Fn::sin, Fn::cos}) {
    Case c;
    const std::vector<double> actual = c.run({c.b.map(fn, c.input(x))})[0].to_doubles();
    const std::vector<double> expected = ref::evaluate(*c.graph, c.inputs)[0].to_doubles();
    for (std::size_t i = 0; i < points.size(); ++i) {
      if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
      // In GELU's negative tail, the rounding of the exponent is magnified by the exponent itself.
      const bool in_tail = (fn == Fn::gelu || fn == Fn::gelu_tanh) && points[i] < 0;
      const double ulps = 4 + (in_tail ? -2 * std::log(std::abs(expected[i] / points[i]) + 1e-45) : 0);
      // Where a factor would be subnormal, these give zero.
      const double flushed = in_tail || fn == Fn::sigmoid || fn == Fn::silu ? 2e-36 : 2e-45;
      ASSERT_NEAR(actual[i], expected[i], ulps * 0x1p-23 * std::abs(expected[i]) + flushed)
          << to_string(fn) << " of " << points[i];
    }
  }
}

TEST(CpuLoops, TransposesAndShortAxes) {
  for (const DType dtype : {f32, f16, u8, f64}) {
    for (const Extents& shape : {Extents{2, 3, 701}, {2, 701, 3}, {3, 70, 67}, {5, 2, 3}}) {
      Case c;
      const Value x = c.input(dtype, {c.size(shape[0]), shape[1], shape[2]});
      const Value turned = c.b.transpose(x, {0, 2, 1});
      const Value backwards = c.b.slice(x, 2, shape[2] - 1, shape[2], -1);
      EXPECT_TRUE(c.agrees({turned, c.b.add(turned, c.input(dtype, {shape[2], 1})),
                            c.b.mul(backwards, c.input(dtype, {shape[2]})),
                            c.b.cast(c.b.transpose(backwards, {2, 1, 0}), f32)}));
    }
  }
}

TEST(CpuLoops, ReductionsAlongAnyAxes) {
  const std::vector<std::pair<Extents, std::vector<int>>> cases{{{5, 77}, {1}},
                                                                {{77, 45}, {0}},
                                                                {{900, 3}, {1}},
                                                                {{700, 3}, {0}},
                                                                {{3, 600, 40}, {1}},
                                                                {{2, 9000}, {1}},
                                                                {{2, 33000}, {1}},
                                                                {{9, 5, 33}, {0, 2}},
                                                                {{300, 6, 4}, {0, 2}},
                                                                {{70001}, {0}},
                                                                {{3, 2, 5, 2, 3}, {0, 2, 4}}};
  for (const auto& [shape, axes] : cases) {
    for (const DType dtype : {f32, f64, i8, u64}) {
      Case c;
      Shape symbolic = to_shape(shape);
      symbolic[0] = c.size(shape[0]);
      const Value x = c.input(dtype, symbolic);
      const Value near_one = is_float(dtype) ? c.b.add(c.b.mul(x, 0x1p-9), 1.0) : c.b.map(Fn::bit_or, x, 1.0);
      std::vector<Value> outputs;
      for (const Combine combine : combines) outputs.push_back(c.b.reduce(combine, near_one, axes));
      // A product's error grows with the square root of its length.
      EXPECT_TRUE(c.agrees(outputs, 30 * tolerance_for(dtype))) << to_string(shape);
    }
    Case c;
    const Value x = c.input(f32, to_shape(shape), 3);
    EXPECT_TRUE(
        c.agrees({c.b.emit(op::Normalize{axes, true, 1e-5}, {x}), c.b.emit(op::Softmax{axes[0]}, {x})}))
        << to_string(shape);
  }
}

TEST(CpuLoops, SymbolicAxesOfSizeOne) {
  Case c;
  const Value x = c.input(f32, {c.size(1), 9, c.size(1)});
  EXPECT_TRUE(c.agrees({c.b.reduce(Combine::sum, x, {2}), c.b.reduce(Combine::max, x, {0, 2}),
                        c.b.emit(op::Softmax{0}, {x}), c.b.add(x, x)}));
}

TEST(CpuLoops, NanWinsInReductions) {
  for (const int position : {0, 17, 40, 44}) {
    Case c;
    const Value x = c.input(f32, {45, 45});
    c.inputs[0].data_as<float>()[position * 46] = std::numeric_limits<float>::quiet_NaN();
    EXPECT_TRUE(c.agrees({c.b.reduce(Combine::max, x, {0}), c.b.reduce(Combine::max, x, {1}),
                          c.b.reduce(Combine::min, x, {1})}));
  }
}

TEST(CpuLoops, ExtremesAreFoundAtEveryPlaceOfEveryLength) {
  for (const cpu::Routines* routines : cpu::usable_routines()) {
    for (std::int64_t length = 1; length <= 100; ++length) {
      for (std::int64_t place = 0; place < length; ++place) {
        const auto extreme_with = [&](Combine combine, double odd_one) {
          std::vector<float> values(length, 1);
          values[place] = static_cast<float>(odd_one);
          return routines->reduce(combine, values.data(), length);
        };
        ASSERT_TRUE(extreme_with(Combine::max, infinity) == infinity &&
                    extreme_with(Combine::min, -infinity) == -infinity &&
                    std::isnan(extreme_with(Combine::max, -not_a_number)) &&
                    std::isnan(extreme_with(Combine::min, not_a_number)))
            << routines->name << ": place " << place << " of " << length;
      }
    }
  }
}

TEST(CpuLoops, LongSumsStayAccurate) {
  for (const Shape& shape : {Shape{4'000'000, 1}, Shape{250'000, 16}}) {
    Case c;
    const Value tenths = c.b.broadcast(c.input(Tensor::from_doubles(f32, {}, std::vector{0.1})), shape);
    const Value terms = c.b.add(tenths, c.b.cast(c.b.less(c.b.iota(shape, 0), c.b.iota(shape, 1)), f32));
    const double exact = static_cast<double>(shape[0].sample()) * 0.1F;
    EXPECT_NEAR(c.run({c.b.reduce(Combine::sum, terms, {0})})[0].to_doubles()[0], exact, 3e-6 * exact);
  }
}

TEST(CpuLoops, WholeRowsOfSoftmaxAndNormalization) {
  for (const std::int64_t length : {3, 16, 37, 2100}) {
    Case c;
    const Dim columns = length == 16 ? Dim(length) : c.size(length);
    const Value x = c.input(DType::f32, {c.size(21), columns}, 5);
    const Value by_row = c.b.broadcast(c.input(DType::f32, {x.dim(0), 1}), x.shape());
    const Value by_column = c.b.broadcast(c.input(DType::f32, {1, columns}), x.shape());
    const auto affine = [&](Value rows, Value gain, Value bias) {
      return c.b.add(c.b.mul(c.b.emit(op::Normalize{{1}, true, 0.5}, {rows}), gain), bias);
    };
    const Value masked =
        c.b.select(c.b.less(by_column, by_row), x, c.b.full(DType::f32, x.shape(), -HUGE_VAL));
    EXPECT_TRUE(c.agrees({c.b.emit(op::Softmax{1}, {x}), c.b.emit(op::Softmax{1}, {by_row}),
                          c.b.emit(op::Softmax{1}, {masked}), c.b.emit(op::Softmax{1}, {c.b.map(Fn::log, x)}),
                          affine(x, by_row, by_column), affine(by_column, x, by_row)}))
        << length;
  }
}

TEST(CpuLoops, PadsOfManyLongRows) {
  for (const DType type : {DType::f32, DType::f16, DType::i8, DType::i64}) {
    Case c;
    const Value x = c.input(type, {3, c.size(9), c.size(20)}, 50);
    const auto padded = [&](Value data, const Shape& before, const Shape& after, double fill) {
      return c.b.emit(op::Pad{before, after}, {data, c.b.scalar(type, fill)});
    };
    const Value wide = padded(x, {0, 1, 30}, {0, 0, c.size(2)}, 3);
    EXPECT_TRUE(c.agrees(
        {padded(x, {1, 2, 3}, {0, 1, 4}, 0), padded(c.b.slice(x, 2, 1, 17), {0, 0, 0}, {2, 3, 0}, -7),
         c.b.slice(wide, 2, 0, 25), c.b.slice(wide, 2, 32, 19)},
        0))
        << to_string(type);
  }
}

TEST(CpuLoops, GathersPadsAndRandomNumbers) {
  for (const DType dtype : {f32, bf16, i64, boolean}) {
    Case c;
    const Value table = c.input(dtype, {c.size(23), 37});
    const Value indices = c.input(i32, {4, 11});
    const Value fill = c.b.scalar(dtype, 1);
    EXPECT_TRUE(c.agrees(
        {c.b.gather(table, c.b.checked_index(indices, table.dim(0)), 0),
         c.b.cast(c.b.gather(table, c.b.checked_index(indices, 37), 1), f64),
         c.b.emit(op::Pad{{2, 0}, {1, 0}}, {table, fill}), c.b.emit(op::Pad{{0, 3}, {2, 5}}, {table, fill}),
         c.b.emit(op::Random{table.shape(), 7}, {})},
        0));
  }
}

TEST(CpuLoops, GathersBetweenPlanesAndChannelsLastPixels) {
  constexpr std::int64_t width = 70;
  for (const std::int64_t channels : {3, 21, 40}) {
    // Indices that repeat, that skip, that run backwards, and that scatter.
    for (const double slope : {0.3, 1.0, 2.5, -0.5, 37.0}) {
      Extents picks(slope == 2.5 ? 27 : 150);
      for (std::size_t i = 0; i < picks.size(); ++i)
        picks[i] = static_cast<std::int64_t>(2 * width + slope * static_cast<double>(i)) % width;
      Case c;
      const Value indices = c.b.constant(Tensor::from_integers(i64, {std::ssize(picks)}, picks));
      const Value planes = c.input(f32, {2, channels, 9, width});
      const Value pixels = c.b.move_axis(c.input(f32, {2, 9, width, channels}), 3, 1);
      EXPECT_TRUE(
          c.agrees({c.b.move_axis(c.b.gather(planes, indices, 3), 1, 3), c.b.gather(pixels, indices, 3)}, 0))
          << channels << " channels, slope " << slope;
    }
  }
}

TEST(CpuLoops, FaultsNameTheirNode) {
  const auto message_of = [](const std::function<Value(Builder&, Value)>& build) -> std::string {
    Case c;
    const Value x = c.input(Tensor::from_integers(i64, {3}, std::vector<std::int64_t>{2, 0, -9}));
    c.b.set_origin(std::make_shared<std::string>("culprit"));
    try {
      c.run({build(c.b, x)});
    } catch (const InputError& error) {
      return error.what();
    }
    return "no fault";
  };
  EXPECT_EQ(message_of([](Builder& b, Value x) { return b.div(7.0, x); }),
            "node 'culprit': integer division by zero");
  EXPECT_EQ(message_of([](Builder& b, Value x) { return b.map(Fn::rem, 7.0, b.cast(x, i8)); }),
            "node 'culprit': integer division by zero");
  EXPECT_EQ(message_of([](Builder& b, Value x) { return b.gather(x, b.checked_index(x, 3), 0); }),
            "node 'culprit': the index -9 is out of range for an axis of size 3");
}

TEST(CpuOrdered, ScatterScanAndSort) {
  for (const DType dtype : {f32, f16, f64, i8, u32, u64}) {
    Case c;
    const Value data = c.input(dtype, {c.size(9), 21});
    const Value rows = c.b.checked_index(c.input(i64, {3}), data.dim(0));
    const Value twice = c.b.concat({rows, rows}, 0);
    const Value updates = c.input(dtype, {6, 21});
    std::vector<Value> outputs{c.b.emit(op::Scatter{}, {data, twice, updates})};
    for (const Combine combine : combines) {
      outputs.push_back(c.b.emit(op::Scatter{combine}, {data, twice, updates}));
      outputs.push_back(c.b.emit(op::Scan{combine}, {data}));
    }
    const Value edges = c.input(awkward_values(dtype));
    for (const Value x : {data, c.b.concat({edges, edges}, 0)}) {
      for (const op::Sort& sort :
           {op::Sort{false, x.dim(-1)}, op::Sort{true, x.dim(-1)}, op::Sort{true, 4}}) {
        for (const Value result : c.b.emit_all(sort, {x})) outputs.push_back(result);
      }
    }
    EXPECT_TRUE(c.agrees(outputs)) << to_string(dtype);
  }
}

TEST(CpuOrdered, FirstFewOfLongRows) {
  for (const DType dtype : {f32, f16, f64, i8, i32, u32, i64, u64}) {
    Case c;
    const Value x = c.input(dtype, {c.size(3), 1501}, 20);
    const Value edges = c.input(awkward_values(dtype));
    const Value places = c.b.iota({1501}, 0);
    const Value rare_edges = c.b.select(c.b.less(c.b.map(Fn::rem, places, 53.0), 1.0),
                                        c.b.gather(edges, c.b.map(Fn::rem, places, 16.0), 0), x);
    const Value last = c.b.slice(edges, 0, edges.dim(0) - 1, 1, 1);
    const Value mostly_last = c.b.select(c.b.less(c.b.map(Fn::rem, places, 97.0), 1.0), x, last);
    std::vector<Value> outputs;
    for (const Value row : {x, rare_edges, mostly_last}) {
      for (const bool descending : {false, true}) {
        for (const int keep : {1, 7, 23, 24}) {
          for (const Value result : c.b.emit_all(op::Sort{descending, keep}, {row}))
            outputs.push_back(result);
        }
      }
    }
    EXPECT_TRUE(c.agrees(outputs, 0)) << to_string(dtype);
  }
}

TEST(CpuOrdered, CompactAndNms) {
  Case c;
  std::vector<Value> outputs = c.b.emit_all(op::Compact{}, {c.input(boolean, {c.size(101)})});
  const Value order = c.b.emit_all(op::Sort{true, 60}, {c.input(f32, {2, 3, 60})})[1];
  const Value counts =
      c.input(Tensor::from_integers(i64, {2, 3}, std::vector<std::int64_t>{60, 0, 1, 30, 59, 60}));
  outputs.push_back(c.b.emit(
      op::Nms{}, {c.input(f32, {2, 60, 4}), order, counts, c.b.scalar(i64, 25), c.b.scalar(f32, 0.2)}));
  EXPECT_TRUE(c.agrees(outputs));
}

}  // namespace
}  // namespace ingot::testing
