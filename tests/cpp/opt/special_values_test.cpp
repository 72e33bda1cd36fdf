// Every function and cast, with every special constant, on every special value: the optimiser may change
// none.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "ir/builder.h"
#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

using enum DType;

constexpr DType types[] = {boolean, i8, u8, i16, i32, u32, i64, u64, f16, bf16, f32, f64};

bool is_same_number(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

bool are_identical(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype())) return a.to_integers() == b.to_integers();
  return std::ranges::equal(a.to_doubles(), b.to_doubles(), is_same_number);
}

/// `compute` gives values of x, which holds the type's special values.
void expect_no_change(DType type, const std::function<std::vector<Value>(Builder&, Value x)>& compute) {
  const std::vector<Tensor> inputs = {special_values(type)};
  Graph graph;
  Builder b(graph);
  graph.set_outputs(compute(b, graph.add_input({type, to_shape(inputs[0].shape())}, "x")));
  graph.tidy();
  std::vector<std::string> names;
  for (const Value& output : graph.outputs()) names.push_back(name_of(output.node->op));
  const std::vector<Tensor> expected = ref::evaluate(graph, inputs);
  optimize(graph, {}, {});
  const std::vector<Tensor> actual = ref::evaluate(graph, inputs);
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(are_identical(actual[i], expected[i]))
        << names[i] << " of " << to_string(type) << ", output " << i;
}

std::vector<Value> special_constants(Builder& b, DType type) {
  const Tensor values = special_values(type);
  std::vector<Value> constants;
  for (std::int64_t i = 0; i < values.elements(); ++i)
    constants.push_back(b.constant(values.strided({}, {}, i)));
  return constants;
}

TEST(SpecialValues, MeetEverySpecialConstantInEveryFunction) {
  for (const DType type : types) {
    expect_no_change(type, [&](Builder& b, Value x) {
      std::vector<Value> results;
      for (const Value& constant : special_constants(b, type)) {
        for (int number = 0; number < function_count; ++number) {
          const auto fn = static_cast<Fn>(number);
          if (arity(fn) != 2 || !accepts(fn, type)) continue;
          const bool may_fault = !is_float(type) && (fn == Fn::div || fn == Fn::rem);
          if (!may_fault || uniform_value(constant) != 0) results.push_back(b.map(fn, x, constant));
          const bool may_give_either_zero = (fn == Fn::min || fn == Fn::max) && uniform_value(constant) == 0;
          if (!may_fault && !may_give_either_zero) results.push_back(b.map(fn, constant, x));
        }
      }
      return results;
    });
  }
}

TEST(SpecialValues, PassThroughEveryPairOfCasts) {
  for (const DType type : types) {
    expect_no_change(type, [&](Builder& b, Value x) {
      std::vector<Value> results;
      for (const DType middle : types) {
        for (const DType last : types) results.push_back(b.cast(b.cast(x, middle), last));
      }
      return results;
    });
  }
}

TEST(SpecialValues, PadEveryCast) {
  for (const DType type : {boolean, i8, u32, f16, f64}) {
    for (const DType to : {u8, i64, f32}) {
      for (std::int64_t i = 0; i < special_values(to).elements(); ++i) {
        expect_no_change(type, [&](Builder& b, Value x) {
          return std::vector{b.emit(op::Pad{{1}, {0}}, {b.cast(x, to), special_constants(b, to)[i]})};
        });
      }
    }
  }
}

}  // namespace
}  // namespace ingot::testing
