// The pipeline. Its order matters: QDQ patterns are matched before constant folding dequantizes their
// weights, scales fold into weights before mixed precision rounds them, and convolutions are aligned last,
// once their types and channels are settled. The verifier runs after each pass that may have changed the
// graph.
#include "opt/optimize.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "base/files.h"
#include "base/format.h"
#include "base/interrupt.h"
#include "opt/attention/mask_splitting.h"
#include "opt/lookups.h"
#include "opt/passes.h"
#include "opt/row_moves.h"
#include "opt/rules.h"

namespace ingot {
namespace {

using opt::Rules;

struct Pass {
  std::string_view name;
  /// Returns whether the graph may have changed.
  std::function<bool(Graph&)> run;
};

Rules joined(std::initializer_list<Rules> families) {
  Rules rules;
  for (const Rules& family : families) rules.insert(rules.end(), family.begin(), family.end());
  return rules;
}

/// The type of the float work that 4 or 8 bits do not cover.
DType narrow_type_for(Precision precision, const OptimizeGoals& goals) {
  switch (precision) {
    case Precision::fp16: return DType::f16;
    case Precision::bf16: return DType::bf16;
    case Precision::int4:
    case Precision::int8:
    case Precision::fp8: return goals.beside_eight_bits;
    default: return DType::f32;
  }
}

/// One pass, with the second one's name.
Pass in_turn(const Pass& first, const Pass& second) {
  return {second.name, [first, second](Graph& graph) {
            const bool changed = first.run(graph);
            return second.run(graph) || changed;
          }};
}

/// Puts each rewrite of one pass to `Options::allow_rewrite`.
opt::Permission permission_for(std::string_view pass, const Options& options) {
  if (!options.allow_rewrite) return {};
  return [pass, &options](const Node& node, Value replacement) {
    return options.allow_rewrite(text("in the pass {}, {} of node '{}' becomes {}", pass, name_of(node.op),
                                      *node.origin, name_of(replacement.node->op)));
  };
}

std::vector<Pass> pipeline(const Options& options, const OptimizeGoals& goals,
                           opt::MixedPrecisionJob& mixed_precision) {
  using namespace opt;
  const Rules basic = joined({view_rules(), folding_rules(), algebra_rules(), movement_rules(), bag_rules(),
                              product_rules(), encoded_weight_rules(), quantized_input_rules()});
  const auto by_rules = [&options](std::string_view name, const Rules& rules) {
    return Pass{name, [&options, name, rules](Graph& graph) {
                  rewrite(graph, rules, options.keep_float, permission_for(name, options));
                  return true;
                }};
  };
  const auto applying = [&](std::string_view name, const Rules& more) {
    return by_rules(name, joined({basic, more}));
  };
  const auto if_quantized = [&](std::string_view name, const Rules& rules) {
    return Pass{name, [apply = by_rules(name, rules).run, is_idle = rules.empty()](Graph& graph) {
                  const auto is_coded = [](const std::unique_ptr<Node>& node) {
                    return node->as<op::Quantize>() || node->as<op::Dequantize>();
                  };
                  return !is_idle && std::ranges::any_of(graph.nodes(), is_coded) && apply(graph);
                }};
  };
  // A pass that has a walk of its own counts as one rewrite.
  const auto at_once = [&options](std::string_view name, const std::function<bool(Graph&)>& change) {
    return Pass{name, [&options, name, change](Graph& graph) {
                  return (!options.allow_rewrite || options.allow_rewrite(text("the whole pass {}", name))) &&
                         change(graph);
                }};
  };
  const auto then_simplifying = [&](std::string_view name, const std::function<bool(Graph&)>& change) {
    return Pass{name, [change = at_once(name, change).run, simplify = applying(name, {}).run](Graph& graph) {
                  return change(graph) && simplify(graph);
                }};
  };
  const bool is_exact = options.precision == Precision::fp32 || options.precision == Precision::tf32;
  const bool quantizes = options.precision == Precision::int8 || options.precision == Precision::fp8;
  const bool rounds_attention = goals.fp8_attention && options.precision == Precision::fp8;
  return {
      in_turn(if_quantized("weight_encoding", weight_encoding_rules()),
              if_quantized("eight_bits", joined({view_rules(), folding_rules_sparing_weights(),
                                                 quantized_rules(goals.fp8_products, goals.fp8_is_fnuz)}))),
      applying("simplify", {}),
      applying("recognise",
               joined({function_rules(), attention_rules(goals.split_masks), attention_operand_rules()})),
      at_once("causal_masks", prove_masks_causal),
      if_quantized("fp8_activations",
                   goals.fp8_products
                       ? joined({view_rules(), fp8_activation_rules(goals.fp8_is_fnuz, rounds_attention)})
                       : Rules()),
      in_turn(then_simplifying("unread_rows", drop_unread_rows), applying("fold_scales", affine_rules())),
      at_once("reciprocals",
              [&options](Graph& graph) { return multiply_by_reciprocals(graph, options.precision); }),
      then_simplifying(
          "mixed_precision",
          [&mixed_precision](Graph& graph) { return apply_mixed_precision(graph, mixed_precision); }),
      in_turn(at_once("lookups", [&](Graph& graph) { return goals.joins_bags && lookups_as_bags(graph); }),
              applying("join_summands",
                       joined({summand_rules(), goals.matrix_alignment > 0 ? upsampling_rules() : Rules()}))),
      in_turn(
          at_once("pair_columns", [&](Graph& graph) { return goals.paired_columns && pair_columns(graph); }),
          then_simplifying("horizontal_fusion", fuse_horizontally)),
      then_simplifying("align",
                       [&](Graph& graph) { return align_convolutions(graph, goals.matrix_alignment); }),
      applying("move_rows", row_move_rules()),
      {"split_masks",
       [&goals, split = applying("split_masks", mask_splitting_rules()).run](Graph& graph) {
         const auto is_masked = [](const std::unique_ptr<Node>& node) {
           return node->as<op::Attention>() && node->inputs.size() > 3;
         };
         return goals.split_masks && std::ranges::any_of(graph.nodes(), is_masked) && split(graph);
       }},
      if_quantized("quick_quantize", is_exact ? Rules() : quick_quantize_rules(quantizes)),
      {"quantize_rows",
       [&](Graph& graph) {
         return goals.fp8_products && !goals.fp8_is_fnuz &&
                quantize_rows(graph, options.precision == Precision::fp8);
       }},
      at_once("rotations", [&](Graph& graph) { return goals.mirrored_loads && fuse_rotations(graph); }),
      if_quantized("borders", goals.border_tables ? border_rules() : Rules()),
  };
}

/// Calls `visit` once on the graph, and then on each graph nested in what it has left.
void for_each_graph(Graph& root, const std::function<void(Graph&)>& visit) {
  std::vector<Graph*> stack = {&root};
  std::unordered_set<Graph*> seen;
  while (!stack.empty()) {
    Graph& graph = *stack.back();
    stack.pop_back();
    visit(graph);
    for (const auto& node : graph.nodes()) {
      for (Graph* subgraph : subgraphs(node->op)) {
        if (seen.insert(subgraph).second) stack.push_back(subgraph);
      }
    }
  }
}

}  // namespace

void optimize(Graph& graph, const Options& options, const OptimizeGoals& goals, opt::Ranges* ranges) {
  graph.tidy();
  opt::MixedPrecisionJob mixed_precision = {narrow_type_for(options.precision, goals), options.keep_float,
                                            ranges};
  int step = 0;
  for (const Pass& pass : pipeline(options, goals, mixed_precision)) {
    poll_interrupt();
    bool changed = false;
    for_each_graph(graph, [&](Graph& part) { changed |= pass.run(part); });
    if (!options.dump.empty())
      write_file(options.dump / text("pass{}_{}.txt", ++step, pass.name), to_string(graph));
    if (changed) verify(graph, pass.name);
  }
}

}  // namespace ingot
