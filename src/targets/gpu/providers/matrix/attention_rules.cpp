#include "targets/gpu/providers/matrix/attention_rules.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/score_function.h"

namespace ingot::gpu {
namespace {

/// As in the kernels.
constexpr int reach_parts = 128;
/// With no more queries than this, the causal rule hides too little to pay for a look at the keys.
constexpr std::int64_t few_queries = 256;

/// A literal for a stride that is known to be 0 or 1 lets a thread's rows, or its keys, share their loads.
std::string strides_text(const View& view, KernelWriter& writer) {
  std::vector<std::string> strides;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const bool is_unit = axis + 1 == view.rank() && view.strides[axis] == 1;
    strides.push_back(repeats_along(view, axis) ? "0" : is_unit ? "1" : writer.argument(view.strides[axis]));
  }
  return "{" + join(strides) + "}";
}

std::string term_text(const View& view, KernelWriter& writer) {
  std::vector<std::string> members = {writer.pointer(view), strides_text(view, writer)};
  members.push_back(view.rank() == 5 ? writer.narrow_argument(view.shape[4])
                                     : writer.argument(view.shape[3]));
  if (view.rank() == 5) members.push_back(writer.divisor(view.shape[3]));
  return "{" + join(members) + "}";
}

/// A table that is looked up is one row.
std::string function_term_text(const View& view, KernelWriter& writer) {
  if (view.rank() == 4) return term_text(view, writer);
  return text("{{{}, {{0, 0, 0, {}}}, {}}}", writer.pointer(view),
              view.strides[0] == 1 ? "1" : writer.argument(view.strides[0]), writer.argument(view.shape[0]));
}

std::string reach_operand_text(const View& heads, int width, KernelWriter& writer) {
  AxisOrder order = order_of(heads);
  std::erase(order, 3);
  order.push_back(3);
  const View view = transposed(heads, order);
  const Dim per_line = floor_div(view.shape[3], width);
  const std::vector<std::string> members = {
      writer.pointer(view),
      writer.argument(view.strides[0]),
      writer.argument(view.strides[1]),
      writer.argument(view.strides[2]),
      writer.divisor(view.shape[1]),
      writer.divisor(view.shape[2]),
      writer.divisor(per_line),
      writer.narrow_argument(view.shape[0] * view.shape[1] * view.shape[2] * per_line)};
  return text("ReachOperand<{}>{{{}}}", storage_type(view.dtype), join(members));
}

}  // namespace

Setting exact_setting(std::string_view name, double value) {
  return Setting(text("static constexpr double {} = __builtin_bit_cast(double, {:#x}ULL);  // {}", name,
                      std::bit_cast<std::uint64_t>(value), value));
}

bool repeats_along(const View& view, int axis) { return view.shape[axis] == 1 || view.strides[axis] == 0; }

ScoreRules::ScoreRules(const Step& step)
    : op_(std::get<op::Attention>(step.op.value())),
      extras_(extras_of(op_, step.inputs)),
      mask_repeats_(extras_.mask && extras_.mask->shape[0] != step.inputs[0].shape[0]),
      queries_(step.inputs[0]),
      keys_(step.inputs[1]) {
  const Dim& queries = queries_.shape[2];
  const Dim keys = keys_.shape[2];
  if (!extras_.gap && !(op_.causal_offset && op_.adds_causal_mask)) return;
  const bool pays = extras_.block_map || decide_less(few_queries, queries);
  // Nothing is known of what a function makes of bounded scores.
  const bool can_look = pays && op_.function.score < 0 && fits_32_bits(product(queries_.shape)) &&
                        fits_32_bits(product(keys_.shape));
  skipping_ = can_look ? Skipping::if_bounded : Skipping::never;
  // A KV cache's earlier keys are hidden from no query.
  if (can_look && !extras_.gap && op_.causal_offset == keys - queries && !decide_less(keys, queries)) {
    keys_.offset += (keys - queries) * keys_.strides[2];
    keys_.shape[2] = queries;
  }
}

int ScoreRules::grid_columns() const {
  return extras_.column_bias ? static_cast<int>(extras_.column_bias->shape[4].sample()) : 0;
}

std::vector<Setting> ScoreRules::settings() const {
  constexpr std::array skipping_names = {"always", "if_bounded", "never"};
  const auto type_of = [](const std::optional<View>& view) { return view ? view->dtype : DType::f32; };
  const auto width_of = [](const std::optional<View>& view) {
    return view ? vector_width(*view, view->rank() - 1, 4) : 1;
  };
  std::vector<Setting> settings = {{"zero_masked_rows", op_.zero_masked_rows},
                                   {"zero_nan_rows", op_.zero_nan_rows},
                                   {"causal", op_.causal_offset.has_value()},
                                   {"adds_causal_mask", op_.adds_causal_mask},
                                   {"replaces", op_.replacing_limit.has_value()},
                                   exact_setting("replacing_limit", op_.replacing_limit.value_or(0)),
                                   exact_setting("fill", op_.fill),
                                   {"fill_replaces_bias", op_.fill_replaces_bias},
                                   {"masked", extras_.mask.has_value()},
                                   {"Mask", type_of(extras_.mask)},
                                   {"mask_width", width_of(extras_.mask)},
                                   {"mask_repeats", mask_repeats_},
                                   {"biased", extras_.bias.has_value()},
                                   {"Bias", type_of(extras_.bias)},
                                   {"bias_width", width_of(extras_.bias)},
                                   {"grid_columns", grid_columns()},
                                   {"Grid", type_of(extras_.column_bias)},
                                   {"grid_width", width_of(extras_.column_bias)},
                                   {"has_sinks", op_.has_sinks},
                                   {"Sink", type_of(extras_.sinks)},
                                   {"has_block_map", op_.has_block_map},
                                   Setting(text("static constexpr Skipping skipping = Skipping::{};",
                                                skipping_names[static_cast<int>(skipping_)]))};
  if (op_.softcap != 0) settings.push_back(exact_setting("softcap", op_.softcap));
  if (function_size() > 0)
    settings.emplace_back(score_function_text(op_.function, extras_.terms, size_of(queries_.dtype) <= 2));
  return settings;
}

std::string ScoreRules::operands(Schedule& schedule, KernelWriter& writer,
                                 std::vector<Launch>& launches) const {
  std::vector<std::string> members;
  const auto add = [&](std::string_view name, const std::string& value) {
    members.push_back(text(".{} = {}", name, value));
  };
  const auto add_term = [&](std::string_view name, const std::optional<View>& view) {
    if (view) add(name, term_text(*view, writer));
  };
  add_term("mask", extras_.mask);
  if (extras_.mask && mask_repeats_) add("mask_batches", writer.divisor(extras_.mask->shape[0]));
  add_term("bias", extras_.bias);
  add_term("row_bias", extras_.row_bias);
  add_term("column_bias", extras_.column_bias);
  if (extras_.sinks) {
    add("sinks", writer.pointer(*extras_.sinks));
    add("sink_stride", writer.argument(extras_.sinks->strides[0]));
  }
  add_term("block_map", extras_.block_map);
  if (skipping_ == Skipping::if_bounded) {
    const View reaches = schedule.add_scratch({DType::f32, {2 * reach_parts}}, {0});
    launches.emplace_back(reach_kernel(schedule, reaches));
    if (extras_.gap) add("gap", writer.pointer(*extras_.gap));
    add("reaches", writer.pointer(reaches));
    add("reach_factor",
        text("float({}) * {}", std::abs(op_.scale), writer.narrow_argument(queries_.shape[3])));
  }
  std::vector<std::string> terms;
  for (const View& term : extras_.terms) terms.push_back(function_term_text(term, writer));
  if (!terms.empty()) add("function", "{" + join(terms) + "}");
  return "{" + join(members, ",\n        ") + "}";
}

Kernel ScoreRules::reach_kernel(const Schedule& schedule, const View& reaches) const {
  constexpr int threads = 1024;
  const DType type = queries_.dtype;
  const int width = vector_width(keys_, 3, vector_width(queries_, 3, full_width(type)));
  KernelWriter writer(schedule);
  std::vector<std::string> arguments = {
      reach_operand_text(queries_, width, writer), reach_operand_text(keys_, width, writer),
      extras_.gap ? writer.pointer(*extras_.gap) : "nullptr",
      type == DType::f16 || size_of(type) == 1 ? "65504.0F" : "infinity", writer.pointer(reaches)};
  Kernel kernel = writer.finish(
      "attention_reach", text(R"({}#include "kernels/matrix/attention_reach.cuh"
INGOT_KERNEL({}, 1) {{
  attention_reach<{}, {}>(
      {});
}}
)",
                              includes_for(type), threads, threads, width, join(arguments, ",\n      ")));
  kernel.grid = [](Bindings /*bindings*/) { return Grid{reach_parts, 1, 1}; };
  kernel.threads = threads;
  kernel.shared_bytes = threads / 4;
  return kernel;
}

}  // namespace ingot::gpu
