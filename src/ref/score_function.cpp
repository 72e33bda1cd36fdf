#include "ref/score_function.h"

#include <span>
#include <vector>

#include "base/check.h"
#include "ir/builder.h"
#include "ref/evaluate.h"

namespace ingot::ref {

std::vector<Tensor> evaluate_score_function(const ScoreFunction& function, const Tensor& scores,
                                            std::span<const Tensor> terms) {
  using Kind = ScoreValue::Kind;
  std::vector<Tensor> inputs = {scores};
  inputs.insert(inputs.end(), terms.begin(), terms.end());
  Graph graph;
  for (const Tensor& input : inputs)
    graph.add_input({input.dtype(), Shape(input.shape().begin(), input.shape().end())}, "term");
  const Value score = graph.inputs()[0];
  Builder b(graph);
  b.set_origin(score.node->origin);
  std::vector<Value> values;
  const auto define = [&](const ScoreValue& value) {
    std::vector<Value> operands;
    for (const int operand : value.operands) operands.push_back(values[operand]);
    const auto term = [&] { return graph.inputs()[1 + static_cast<int>(value.number)]; };
    switch (value.kind) {
      case Kind::score: return score;
      case Kind::position: return b.iota(score.shape(), static_cast<int>(value.number));
      case Kind::term: return term();
      case Kind::lookup: return b.gather(term(), b.cast(operands[0], DType::i64), 0);
      case Kind::literal: return b.full(value.dtype, score.shape(), value.number);
      case Kind::map: return b.map(value.fn, operands);
      case Kind::cast: return operands[0];
    }
    INGOT_UNREACHABLE();
  };
  for (const ScoreValue& value : function.values) values.push_back(b.cast(define(value), value.dtype));
  graph.set_outputs({function.score >= 0 ? values[function.score] : score,
                     function.bias >= 0 ? values[function.bias] : b.full(DType::f32, score.shape(), 0)});
  graph.tidy();
  return evaluate(graph, inputs);
}

}  // namespace ingot::ref
