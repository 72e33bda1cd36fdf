#include "ingot/model_builder.h"

#include <gtest/gtest.h>

#include "ingot/ingot.h"

namespace ingot {
namespace {

using Numbers = std::vector<double>;
using Integers = std::vector<std::int64_t>;

Tensor floats(const Numbers& values) {
  return Tensor::from_doubles(DType::f32, {std::ssize(values)}, values);
}

std::vector<Numbers> results(const Model& model, const Inputs& inputs) {
  std::vector<Numbers> all;
  for (const auto& output : compile(model, {.target = "ref"}).run(inputs))
    all.push_back(std::get<Tensor>(output.second).to_doubles());
  return all;
}

void expect_refusal(const std::function<void()>& call, const std::string& words) {
  try {
    call();
    ADD_FAILURE() << "no error, where one should say: " << words;
  } catch (const ModelError& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

TEST(ModelBuilder, BuildsAModelThatSharesItsWeights) {
  const Tensor gains = floats({1, -1, 2});
  ModelBuilder b;
  const std::string scaled = b.node("Mul", {b.input("x", DType::f32, {"n"}), b.weight("gains", gains)});
  const auto [values, indices] = b.node<2>("TopK", {scaled, b.integers({2})});
  b.output("top", b.node("Clip", {values, "", b.scalar(5, DType::f32)}), DType::f32, {2});
  b.output(indices);
  const Model model = b.build();
  EXPECT_EQ(model.graph.initializers.at("gains").data(), gains.data());
  EXPECT_EQ(model.graph.inputs[0].shape->at(0).name, "n");
  EXPECT_EQ(model.graph.outputs[0].shape->at(0).size, 2);
  EXPECT_EQ(results(model, {{"x", floats({1, 2, 3})}}), (std::vector<Numbers>{{5, 1}, {2, 0}}));
}

TEST(ModelBuilder, AWeightMayHaveAnyStrides) {
  ModelBuilder b;
  const Tensor transposed = floats({1, 2, 3, 4}).strided({2, 2}, {1, 2});
  b.output(b.node("MatMul", {b.input("x", DType::f32, {2}), b.constant(transposed)}));
  const Program program = compile(b.build(), {.target = "cpu"});
  EXPECT_EQ(std::get<Tensor>(program.run({{"x", floats({1, 10})}})[0].second).to_doubles(),
            (Numbers{21, 43}));
}

TEST(ModelBuilder, AttributesTakeTheTypesThatTheyAreWrittenIn) {
  const std::int64_t heads = 4;
  ModelBuilder b;
  b.import_domain("my.own", 3);
  b.node("my.own.Op", {},
         {{"zero", 0},
          {"real", 0.5},
          {"text", "edge"},
          {"type", DType::f16},
          {"one", {1}},
          {"sizes", {0, heads}},
          {"reals", {0.5, 2.0}},
          {"texts", ModelBuilder::Names{"a", "b"}},
          {"tensor", floats({7})}});
  const Model model = b.build();
  const ModelNode& node = model.graph.nodes[0];
  EXPECT_EQ(node.domain, "my.own");
  EXPECT_EQ(node.op_type, "Op");
  EXPECT_EQ(model.opsets, (std::map<std::string, int>{{"", 23}, {"my.own", 3}}));
  EXPECT_EQ(attribute_or<std::int64_t>(node, "zero", 1), 0);
  EXPECT_EQ(attribute_or(node, "real", 0.0F), 0.5F);
  EXPECT_EQ(attribute_or<std::string>(node, "text", ""), "edge");
  EXPECT_EQ(attribute_or<std::int64_t>(node, "type", 0), 10);
  EXPECT_EQ(attribute_or(node, "one", Integers()), Integers{1});
  EXPECT_EQ(attribute_or(node, "sizes", Integers()), (Integers{0, 4}));
  EXPECT_EQ(attribute_or(node, "reals", std::vector<float>()), (std::vector<float>{0.5, 2}));
  EXPECT_EQ(attribute_or(node, "texts", ModelBuilder::Names()), (ModelBuilder::Names{"a", "b"}));
  EXPECT_EQ(attribute_or(node, "tensor", Tensor()).to_doubles(), Numbers{7});
}

TEST(ModelBuilder, SubgraphsSeeOuterValuesAndHideTheirOwn) {
  ModelBuilder b;
  const std::string x = b.input("x", DType::f32, {2});
  std::string inner;
  const auto body = b.subgraph([&] {
    b.input("iteration", DType::i64, {});
    b.output(b.input("again", DType::boolean, {}));
    inner = b.node("Mul", {b.input("power", DType::f32, {2}), x});
    b.output(inner);
  });
  expect_refusal([&] { b.node("Neg", {inner}); }, "reads 'Mul', which is not defined");
  b.output("power", b.node("Loop", {b.scalar(2, DType::i64), "", x}, {{"body", body}}));
  EXPECT_EQ(results(b.build(), {{"x", floats({2, 3})}})[0], (Numbers{8, 27}));

  ModelBuilder other;
  expect_refusal([&] { other.node("Loop", {}, {{"body", body}}); }, "reads 'x'");
}

TEST(ModelBuilder, RewritesAModelInAnotherOpset) {
  ModelBuilder first(11);
  first.output("y", first.node("ReduceSum", {first.input("x", DType::f32, {2})}, {{"axes", {0}}}));

  ModelBuilder b(first.build(), 18);
  std::vector<ModelNode> nodes = b.take_nodes();
  EXPECT_NE(b.fresh("y"), "y");
  expect_refusal([&] { b.append(nodes[1]); }, "reads 'ReduceSum'");
  b.append(nodes[0]);
  b.set_prefix("tail/");
  b.node_into({"y"}, "ReduceMax", {b.node("Neg", nodes[0].outputs), b.integers({0})}, {}, "largest");
  const Model model = b.build();
  EXPECT_EQ(model.graph.nodes[1].name, "tail/Neg");
  EXPECT_EQ(model.graph.nodes[2].name, "tail/largest");
  EXPECT_EQ(model.graph.nodes[0].opset, std::nullopt);
  EXPECT_EQ(model.graph.nodes[2].opset, 18);
  EXPECT_EQ(results(model, {{"x", floats({2, 3})}})[0], Numbers{-5});
}

TEST(ModelBuilder, MisuseIsRefusedAndAddsNothing) {
  ModelBuilder b;
  const std::string x = b.input("x", DType::f32, {1});
  b.output(x);
  expect_refusal([&] { b.node_into({"y", "y"}, "Split", {x}); }, "defines 'y'");
  expect_refusal([&] { b.node("Softmax", {x}, {{"axis", 0}, {"axis", 1}}); }, "attribute 'axis' twice");
  expect_refusal([&] { b.node("Constant", {}, {{"value", Tensor()}}); }, "holds nothing");
  expect_refusal([&] { b.weight("w", Tensor()); }, "weight 'w' holds nothing");
  expect_refusal([&] { b.subgraph([&] { b.take_nodes(); }); }, "inside a subgraph");
  const Model model = b.build();
  EXPECT_TRUE(model.graph.nodes.empty());
  EXPECT_TRUE(model.graph.initializers.empty());
  expect_refusal([&] { b.fresh("z"); }, "handed its model over");
}

}  // namespace
}  // namespace ingot
