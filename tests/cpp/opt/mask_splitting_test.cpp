#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>

#include "ir/attention.h"
#include "ref/evaluate.h"
#include "support/masked_attention.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

class MaskSplitting : public ::testing::TestWithParam<Masking> {};

TEST_P(MaskSplitting, KeepsTheResultAndMakesNothingAsLargeAsTheScores) {
  constexpr std::array attributes = {"zero_masked_rows block_map gap",
                                     "replacing -inf block_map",
                                     "e+38 block_map gap",
                                     "zero_masked_rows block_map gap",
                                     "zero_masked_rows block_map gap",
                                     "fill -10000 bias where kept block_map gap",
                                     "bias block_map gap",
                                     "zero_masked_rows",
                                     "grid_bias",
                                     "grid_bias",
                                     "grid_bias",
                                     "softcap 5 sinks",
                                     "causal -1 added zero_masked_rows",
                                     "gives bias 13 block_map gap",
                                     "gives bias 19",
                                     "gives score 7 block_map"};
  const MaskedAttention made(GetParam(), LastKey::nan);
  const Graph& graph = *made.graph;
  const Value attention = graph.outputs()[0];
  EXPECT_TRUE(attention_text(*attention.as<op::Attention>())
                  .ends_with(attributes.at(static_cast<std::size_t>(GetParam()))))
      << to_string(graph);
  const Dim scores = attention.dim(0) * attention.dim(1) * attention.dim(2) * attention.input(1).dim(2);
  for (const auto& node : graph.nodes()) {
    if (is_view(node->op)) continue;
    EXPECT_LT(node->types[0].elements().sample(), scores.sample()) << to_string(graph);
  }
  // The two halves of a grid bias were added in float16.
  EXPECT_LE(
      relative_error(ref::evaluate(graph, made.inputs, graph.symbols()->samples())[0], made.expected[0]),
      5e-4);
}

INSTANTIATE_TEST_SUITE_P(Each, MaskSplitting, ::testing::ValuesIn(all_maskings()),
                         ::testing::PrintToStringParamName());

/// The two words of each row of the first sequence's map, and the gap.
std::string map_of(Masking masking) {
  const MaskedAttention made(masking);
  Graph& graph = *made.graph;
  const Value attention = graph.outputs()[0];
  const auto extras = extras_of(*attention.as<op::Attention>(), attention.node->inputs);
  graph.set_outputs({extras.block_map.value(), extras.gap.value()});
  graph.tidy();
  const auto results = ref::evaluate(graph, made.inputs, graph.symbols()->samples());
  const auto words = results[0].to_integers();
  std::string text;
  for (std::size_t i = 0; i < words.size() / 2; ++i)
    text += std::to_string(words[i]) + (i % 2 == 0 ? "/" : " ");
  return text + std::to_string(std::min(results[1].to_doubles()[0], 99999.0)).substr(0, 5);
}

TEST(BlockMap, AWindowAndPaddingArePackedApart) {
  const MaskedAttention made(Masking::window);
  for (const auto& node : made.graph->nodes()) {
    const bool is_whole_mask =
        node->types[0].dtype == DType::boolean && node->types[0].elements().sample() >= 2 * 333 * 333;
    EXPECT_FALSE(is_whole_mask) << to_string(*made.graph);
  }
}

TEST(BlockMap, TellsHiddenBlocksFromThoseThatAreLeftWhole) {
  // Of six blocks, padding leaves two whole and hides the last three.
  EXPECT_EQ(map_of(Masking::float_padding), "56/60 56/60 56/60 56/60 56/60 56/60 10000");
  EXPECT_EQ(map_of(Masking::finite_padding), "56/60 56/60 56/60 56/60 56/60 56/60 99999");
  EXPECT_EQ(map_of(Masking::window), "60/63 56/63 57/63 63/63 63/63 63/63 99999");
}

}  // namespace
}  // namespace ingot::testing
