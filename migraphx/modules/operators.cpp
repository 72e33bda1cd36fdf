#include "modules/operators.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "data/text.h"

namespace ingot::mgx {
namespace {

using Write = std::function<Results(Call&)>;
constexpr std::int64_t zero = 0;
constexpr std::int64_t one = 1;

Extents counting(std::int64_t first, std::int64_t count) {
  Extents numbers(std::max<std::int64_t>(count, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

std::string reshaped(Call& c, const std::string& x, const Extents& lens) {
  return c.node("Reshape", {x, c.b.integers(lens)}, {{"allowzero", 1}});
}

// Comparisons and logic give their operands' type.

Operator predicate(const std::string& op_type, std::size_t count) {
  return {"", count, count, [op_type](Call& c) { return c.cast(c.node(op_type, c.all()), c.type()); },
          op_type};
}

Operator logical(const std::string& op_type, std::size_t count) {
  const auto write = [op_type](Call& c) {
    Names truths = c.all();
    for (std::string& x : truths) x = c.cast(x, DType::boolean);
    return c.cast(c.node(op_type, truths), c.type());
  };
  return {"", count, count, write, op_type};
}

/// The remainder has the divisor's sign.
Results modulo(Call& c) {
  if (!is_float(c.type())) return c.node("Mod", c.all());
  const std::string shifted = c.node("Add", {c.node("Mod", c.all(), {{"fmod", 1}}), c.x(1)});
  return c.node("Mod", {shifted, c.x(1)}, {{"fmod", 1}});
}

void add_pointwise(OperatorTable& t) {
  for (const char* name : {"Abs",     "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil",
                           "Cos",     "Cosh", "Erf",   "Exp",  "Floor", "Log",  "Neg",   "Relu",
                           "Sigmoid", "Sign", "Sin",   "Sinh", "Sqrt",  "Tan",  "Tanh",  "IsInf"})
    t[lowercase(name)] = direct(name, 1, 1);
  for (const char* name : {"Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"})
    t[lowercase(name)] = direct(name, 2, 2);
  for (const char* name : {"Equal", "Greater", "Less"}) t[lowercase(name)] = predicate(name, 2);
  for (const char* name : {"And", "Or", "Xor"}) t["logical_" + lowercase(name)] = logical(name, 2);
  t["not"] = logical("Not", 1);
  t["isnan"] = predicate("IsNaN", 1);
  t["bitwise_and"] = direct("BitwiseAnd", 2, 2);
  t["elu"] = direct("Elu", 1, 1, {{"alpha", 1.0F}});
  t["leaky_relu"] = direct("LeakyRelu", 1, 1, {{"alpha", 0.01F}});
  t["nearbyint"] = direct("Round", 1, 1);
  t["recip"] = direct("Reciprocal", 1, 1);
  t["rsqrt"] = {"", 1, 1, [](Call& c) { return c.node("Reciprocal", {c.node("Sqrt", {c.x()})}); }};
  t["log2"] = {"", 1, 1, [](Call& c) {
                 return c.node("Div", {c.node("Log", {c.x()}), c.b.scalar(std::numbers::ln2, c.type())});
               }};
  t["mod"] = {"", 2, 2, modulo, "Mod"};
  t["fmod"] = {"", 2, 2, [](Call& c) { return c.node("Mod", c.all(), {{"fmod", 1}}); }, "Mod"};
  t["sqdiff"] = {"", 2, 2, [](Call& c) { return c.node("Mul", Names(2, c.node("Sub", c.all()))); }};
  t["clip"] = {"", 3, 3, [](Call& c) { return c.node("Min", {c.node("Max", {c.x(), c.x(1)}), c.x(2)}); },
               "Clip"};
  t["where"] = {"", 3, 3,
                [](Call& c) { return c.node("Where", {c.cast(c.x(), DType::boolean), c.x(1), c.x(2)}); },
                "Where"};
  t["convert"] = {"target_type", 1, 1, [](Call& c) { return c.cast(c.x(), c.dtype("target_type")); }, "Cast"};
  t["bit_cast"] = {"target_type", 1, 1,
                   [](Call& c) { return c.node("BitCast", {c.x()}, {{"to", c.dtype("target_type")}}); },
                   "BitCast"};
}

std::string reduced_axes(Call& c) { return c.has(1) ? c.cast(c.x(1), DType::i64) : c.list("axes"); }

Operator truth_reduction(const char* op_type) {
  return {"axes", 1, 2, [op_type](Call& c) {
            const std::string truths = c.cast(c.cast(c.x(), DType::boolean), DType::i32);
            return c.cast(c.node(op_type, {truths, reduced_axes(c)}), c.type());
          }};
}

Results prefix_sum(Call& c) {
  return c.node("CumSum", {c.x(), c.b.scalar(static_cast<double>(c.integer("axis", 0)), DType::i64)},
                {{"exclusive", c.integer("exclusive", 0)}, {"reverse", c.integer("reverse", 0)}});
}

Results top_k(Call& c) {
  return c.b.node(2, "TopK", {c.x(), c.b.integers({c.integer("k", 1)})},
                  {{"axis", c.integer("axis", 0)}, {"largest", c.integer("largest", 1)}});
}

void add_reductions(OperatorTable& t) {
  for (const std::string name : {"Max", "Mean", "Min", "Prod", "Sum"}) {
    const auto write = [name](Call& c) { return c.node("Reduce" + name, {c.x(), reduced_axes(c)}); };
    t["reduce_" + lowercase(name)] = {"axes", 1, 2, write, "Reduce" + name};
  }
  t["reduce_all"] = truth_reduction("ReduceMin");
  t["reduce_any"] = truth_reduction("ReduceMax");
  t["argmax"] = direct("ArgMax", 1, 1, {{"axis", zero}, {"select_last_index", zero}});
  t["argmin"] = direct("ArgMin", 1, 1, {{"axis", zero}, {"select_last_index", zero}});
  t["softmax"] = direct("Softmax", 1, 1, {{"axis", one}});
  t["logsoftmax"] = direct("LogSoftmax", 1, 1, {{"axis", one}});
  t["prefix_scan_sum"] = {"axis exclusive reverse", 1, 1, prefix_sum, "CumSum"};
  t["topk"] = {"k axis largest", 1, 1, top_k, "TopK"};
}

Results reshape(Call& c) {
  return c.node("Reshape", {c.x(), c.has(1) ? c.node("Shape", {c.x(1)}) : c.list("dims")});
}

Results squeeze(Call& c) {
  return c.node("Squeeze", {c.x(), c.integers("axes").empty() ? "" : c.list("axes")});
}

/// A step moves that factor of the following axis into the new one.
Results unsqueeze(Call& c) {
  const Extents axes = c.integers("axes");
  const Extents steps = c.integers("steps");
  if (c.shape().is_rankless()) return c.x();
  if (steps.empty()) return c.node("Unsqueeze", {c.x(), c.list("axes")});
  Extents rest = c.fixed_lens();
  const auto rank = std::ssize(rest) + std::ssize(axes);
  Extents lens;
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    const auto is_here = [&](std::int64_t each) { return each == axis || each == axis - rank; };
    const std::size_t which = std::ranges::find_if(axes, is_here) - axes.begin();
    const std::int64_t step = which < std::min(steps.size(), axes.size()) ? steps[which] : 1;
    if (rest.empty() ? which == axes.size() || step != 1 : step < 1 || rest[0] % step != 0)
      fail<ModelError>("the axes or the steps do not fit the operand");
    lens.push_back(which == axes.size() ? rest[0] : step);
    if (!rest.empty()) rest[0] /= step;
    if (which == axes.size()) rest.erase(rest.begin());
  }
  return reshaped(c, c.x(), lens);
}

Results broadcast(Call& c) {
  const std::int64_t rank = c.has(1) ? c.shape(1).rank() : std::ssize(c.integers("out_lens"));
  const std::int64_t trailing = rank - c.axis("axis", 0, static_cast<int>(rank)) - c.shape().rank();
  if (trailing < 0) fail<ModelError>("the operand does not fit in {} axes from that axis on", rank);
  const std::string x =
      trailing == 0 ? c.x()
                    : c.node("Unsqueeze", {c.x(), c.b.integers(counting(c.shape().rank(), trailing))});
  return c.node("Expand", {x, c.has(1) ? c.node("Shape", {c.x(1)}) : c.list("out_lens")});
}

Results multibroadcast(Call& c) {
  std::string x = c.has(1) ? c.x() : c.node("Expand", {c.x(), c.list("out_lens")});
  for (std::size_t i = 1; i < c.operands.size(); ++i) x = c.node("Expand", {x, c.node("Shape", {c.x(i)})});
  return x;
}

Results broadcast_for_dot(Call& c) {
  const std::string batch = c.node("Shape", {c.x(1)}, {{"end", -2}});
  return c.node("Expand", {c.x(), c.node("Concat", {batch, c.b.integers({1, 1})}, {{"axis", 0}})});
}

/// Operands supply, in this order, what the attributes do not.
Results slice(Call& c) {
  Names inputs = {c.x()};
  std::size_t next = 1;
  for (const char* name : {"starts", "ends", "axes"})
    inputs.push_back(c.integers(name).empty() && c.has(next) ? c.cast(c.x(next++), DType::i64)
                                                             : c.list(name));
  return c.node("Slice", inputs);
}

std::string strided_slice(Call& c, const Extents& steps) {
  Extents starts;
  Extents ends;
  for (const std::int64_t step : steps) {
    starts.push_back(step > 0 ? 0 : -1);
    ends.push_back(step > 0 ? unbounded : -unbounded);
  }
  return c.node("Slice",
                {c.x(), c.b.integers(starts), c.b.integers(ends), c.list("axes"), c.b.integers(steps)});
}

Results pad(Call& c) {
  constexpr const char* modes[] = {"constant", "reflect", "edge"};
  return c.node("Pad", {c.x(), c.list("pads"), c.b.scalar(c.real("value", 0), c.type())},
                {{"mode", modes[c.choice("mode", {"constant_pad", "reflect_pad", "edge_pad"})]}});
}

/// A scalar index takes its axis away.
Results gather(Call& c) {
  return c.node("Gather", {c.x(), c.operands[1].name}, {{"axis", c.integer("axis", 0)}});
}

Operator scatter(const std::string& op_type, const std::string& reduction) {
  const bool has_axis = op_type == "ScatterElements";
  const auto write = [=](Call& c) {
    if (c.integer("skip_out_of_bounds", 0) != 0)
      fail<UnsupportedError>("Ingot reports an index that is out of bounds");
    ModelBuilder::Attributes attributes = {{"reduction", reduction}};
    if (has_axis) attributes.emplace_back("axis", c.integer("axis", 0));
    return c.node(op_type, c.all(), attributes);
  };
  return {has_axis ? "axis skip_out_of_bounds" : "", 3, 3, write, op_type};
}

void add_movement(OperatorTable& t) {
  const Write same = [](Call& c) { return c.node("Identity", {c.x()}); };
  t["identity"] = {"", 1, any_number, same, "Identity"};
  t["contiguous"] = {"", 1, 1, same};
  t["layout"] = {"permutation", 1, 1, same};
  t["reshape"] = {"dims", 1, 2, reshape, "Reshape"};
  t["reshape_lazy"] = {"dims", 1, 1, reshape};
  t["flatten"] = direct("Flatten", 1, 1, {{"axis", one}});
  t["squeeze"] = {"axes", 1, 1, squeeze, "Squeeze"};
  t["unsqueeze"] = {"axes steps", 1, 1, unsqueeze, "Unsqueeze"};
  t["transpose"] = {
      "permutation", 1, 1,
      [](Call& c) { return c.node("Transpose", {c.x()}, {{"perm", c.integers("permutation")}}); },
      "Transpose"};
  t["broadcast"] = {"axis out_lens", 1, 2, broadcast};
  t["multibroadcast"] = {"out_lens", 1, any_number, multibroadcast, "Expand"};
  t["broadcast_for_dot"] = {"", 2, 2, broadcast_for_dot};
  t["broadcast_with_dims"] = {"", 2, 2,
                              [](Call& c) { return c.node("Expand", {c.x(), c.cast(c.x(1), DType::i64)}); }};
  t["scalar"] = {"scalar_bcst_dims", 1, 1,
                 [](Call& c) { return c.node("Expand", {c.x(), c.list("scalar_bcst_dims")}); }};
  t["slice"] = {"axes starts ends", 1, 4, slice, "Slice"};
  t["step"] = {"axes steps", 1, 1, [](Call& c) { return strided_slice(c, c.integers("steps")); }};
  t["reverse"] = {"axes", 1, 1,
                  [](Call& c) { return strided_slice(c, Extents(c.integers("axes").size(), -1)); }};
  t["concat"] = direct("Concat", 1, any_number, {{"axis", zero}});
  t["pad"] = {"mode pads value", 1, 1, pad, "Pad"};
  t["gather"] = {"axis", 2, 2, gather, "Gather"};
  t["gathernd"] = direct("GatherND", 2, 2, {{"batch_dims", zero}});
  for (const std::string name : {"none", "add", "mul", "min", "max"}) {
    t["scatter_" + name] = scatter("ScatterElements", name);
    t["scatternd_" + name] = scatter("ScatterND", name);
  }
}

Results allocate(Call& c) {
  const std::string lens = c.has(0) ? c.cast(c.x(), DType::i64) : c.list("shape.lens");
  return c.node("Expand", {c.b.scalar(0, c.dtype(c.is_set("buf_type") ? "buf_type" : "shape.type")), lens});
}

Results one_hot(Call& c) {
  const std::string depth = c.is_set("depth") ? c.b.integers({c.integer("depth")}) : c.x(1);
  return c.node("OneHot", {c.x(), depth, c.x(c.operands.size() - 1)}, {{"axis", c.integer("axis", -1)}});
}

/// There is a column for every element: zeros follow those that count. A stable sort brings these to the
/// front.
Results nonzero(Call& c) {
  const Extents& lens = c.fixed_lens();
  const std::int64_t count = c.shape().elements();
  const std::string truths = c.cast(c.cast(reshaped(c, c.x(), {count}), DType::boolean), DType::i64);
  const auto [counts, places] = c.b.node<2>("TopK", {truths, c.b.integers({count})});
  const auto column = [&](const Extents& numbers) {
    return reshaped(c, c.b.integers(numbers), {std::ssize(lens), 1});
  };
  const std::string steps = c.node("Div", {c.node("Mul", {places, counts}), column(row_major_strides(lens))});
  return c.node("Mod", {steps, column(lens)});
}

/// Unless the output is dynamic, zeros pad it to a row for each score.
Results suppress_boxes(Call& c) {
  const std::string rows =
      c.node("NonMaxSuppression", c.all(), {{"center_point_box", c.integer("center_point_box", 0)}});
  if (c.integer("use_dyn_output", 0) != 0 || c.shape().is_dynamic() || c.shape(1).is_dynamic()) return rows;
  c.padded_sizes = {c.shape(1).elements(), 3};
  const std::string missing = c.node("Sub", {c.b.integers(*c.padded_sizes), c.node("Shape", {rows})});
  return c.node("Pad", {rows, c.node("Concat", {c.b.integers({0, 0}), missing}, {{"axis", 0}})});
}

/// A draw's class is the number of running totals that it reaches.
Results multinomial(Call& c) {
  const auto last_axis = [&](std::int64_t start, std::int64_t end) {
    const std::string part =
        c.node("Slice", {c.x(), c.b.integers({start}), c.b.integers({end}), c.b.integers({1})});
    return c.node("Unsqueeze", {part, c.b.integers({1})});
  };
  const std::string draws = c.node("Unsqueeze", {c.cast(c.x(1), c.type()), c.b.integers({2})});
  const std::string reached =
      c.node("LessOrEqual", {last_axis(0, -1), c.node("Mul", {draws, last_axis(-1, unbounded)})});
  return c.cast(c.node("ReduceSum", {c.cast(reached, DType::i64), c.b.integers({2})}, {{"keepdims", 0}}),
                c.dtype("dtype", DType::i32));
}

void add_creation(OperatorTable& t) {
  t["allocate"] = {"buf_type shape.lens shape.strides shape.type", 0, 1, allocate};
  t["fill"] = {"", 2, 2, [](Call& c) { return c.node("Expand", {c.x(), c.node("Shape", {c.x(1)})}); }};
  t["dimensions_of"] = direct("Shape", 1, 1, {{"start", zero}, {"end", unbounded}});
  t["onehot"] = {"axis depth", 2, 3, one_hot, "OneHot"};
  t["nonzero"] = {"", 1, 1, nonzero, "NonZero"};
  t["nonmaxsuppression"] = {"center_point_box use_dyn_output", 2, 5, suppress_boxes, "NonMaxSuppression"};
  t["multinomial"] = {"dtype", 2, 2, multinomial, "Multinomial"};
}

Operator convolution(const std::string& op_type) {
  const auto write = [op_type](Call& c) {
    ModelBuilder::Attributes attributes = window(c, "padding", "stride", "dilation");
    attributes.emplace_back("group", c.integer("group", 1));
    if (op_type != "ConvInteger" || !is_fp8(c.type())) return c.node(op_type, c.all(), attributes);
    return c.node("Conv", {c.cast(c.x(), DType::f32), c.cast(c.x(1), DType::f32)}, attributes);
  };
  return {"padding stride dilation group padding_mode", 2, 2, write, op_type};
}

/// Sums in int32, or in float32 for fp8.
Results quantized_product(Call& c) {
  if (!is_fp8(c.type())) return c.node("MatMulInteger", c.all());
  return c.node("MatMul", {c.cast(c.x(), DType::f32), c.cast(c.x(1), DType::f32)});
}

Results pooling(Call& c) {
  constexpr const char* op_types[] = {"AveragePool", "MaxPool", "LpPool"};
  const std::string op_type = op_types[c.choice("mode", {"average", "max", "lpnorm"})];
  const bool is_global = c.integer("dyn_global", 0) != 0;
  ModelBuilder::Attributes attributes;
  if (!is_global) {
    attributes = window(c, "padding", "stride", "dilations");
    const Extents lengths = c.integers("lengths");
    attributes.emplace_back("kernel_shape",
                            lengths.empty() ? Extents(std::max(c.shape().rank() - 2, 0), 1) : lengths);
    attributes.emplace_back("ceil_mode", c.integer("ceil_mode", 0));
    if (op_type == "AveragePool")
      attributes.emplace_back("count_include_pad", c.integer("count_include_pad", 0));
  }
  if (op_type == "LpPool") attributes.emplace_back("p", c.integer("lp_order", 2));
  return c.node(is_global ? "Global" + op_type : op_type, {c.x()}, attributes);
}

/// Its value is every step's hidden state. It also holds the last states, for the operators that select them.
Operator recurrent(const std::string& op_type, std::size_t results, const std::string& flag) {
  const auto write = [=](Call& c) {
    constexpr const char* directions[] = {"forward", "reverse", "bidirectional"};
    ModelBuilder::Attributes attributes = {
        {"hidden_size", c.integer("hidden_size", 1)},
        {"direction", directions[c.choice("direction", {"forward", "reverse", "bidirectional"})]}};
    if (c.real("clip", 0) != 0) attributes.emplace_back("clip", c.real("clip", 0));
    if (!flag.empty()) attributes.emplace_back(flag, c.integer(flag.c_str(), 0));
    const auto functions = c.op.attributes.find("actv_func");
    if (const Names* names = c.is_set("actv_func") ? std::get_if<Names>(&functions->second) : nullptr) {
      Names activations = *names;
      for (std::string& name : activations) std::erase(name, '_');
      attributes.emplace_back("activations", activations);
    } else if (!c.integers("actv_func").empty()) {
      fail<ModelError>("the attribute 'actv_func' must list operators");
    }
    return c.b.node(results, op_type, c.all(), attributes);
  };
  return {"hidden_size actv_func direction clip " + flag, 3, 8, write, op_type};
}

Results resize(Call& c) {
  const std::vector<float> reals = c.reals("scales");
  const bool is_by_sizes = c.has(1) ? !is_float(c.type(1)) : !c.integers("sizes").empty();
  const std::string amounts =
      c.has(1)      ? c.cast(c.x(1), is_by_sizes ? DType::i64 : DType::f32)
      : is_by_sizes ? c.list("sizes")
                    : c.b.constant(Tensor::from_doubles(DType::f32, {std::ssize(reals)},
                                                        std::vector<double>(reals.begin(), reals.end())));
  return c.node("Resize", {c.x(), "", is_by_sizes ? "" : amounts, is_by_sizes ? amounts : ""},
                {{"mode", c.text("mode", "nearest")},
                 {"nearest_mode", c.text("nearest_mode", "floor")},
                 {"coordinate_transformation_mode", c.text("coordinate_transformation_mode", "half_pixel")},
                 {"cubic_coeff_a", c.real("cubic_coeff_a", -0.75F)}});
}

Results align_regions(Call& c) {
  return c.node("RoiAlign", {c.x(), c.x(1), c.cast(c.x(2), DType::i64)},
                {{"coordinate_transformation_mode", c.text("coordinate_transformation_mode", "half_pixel")},
                 {"mode", c.choice("mode", {"average", "max"}) == 0 ? "avg" : "max"},
                 {"output_height", c.integer("output_height", 1)},
                 {"output_width", c.integer("output_width", 1)},
                 {"sampling_ratio", c.integer("sampling_ratio", 0)},
                 {"spatial_scale", c.real("spatial_scale", 1)}});
}

void add_layers(OperatorTable& t) {
  t["dot"] = direct("MatMul", 2, 2);
  t["dot"].onnx_names = "MatMul Gemm Einsum";
  t["quant_dot"] = {"", 2, 2, quantized_product, "MatMulInteger"};
  t["convolution"] = convolution("Conv");
  t["convolution_backwards"] = convolution("ConvTranspose");
  t["quant_convolution"] = convolution("ConvInteger");
  t["pooling"] = {
      "mode padding padding_mode stride lengths dilations ceil_mode count_include_pad lp_order dyn_global", 1,
      1, pooling, "AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool"};
  t["lrn"] = direct("LRN", 1, 1, {{"alpha", 1e-4F}, {"beta", 0.75F}, {"bias", 1.0F}, {"size", one}});
  t["rnn"] = recurrent("RNN", 2, "");
  t["gru"] = recurrent("GRU", 2, "linear_before_reset");
  t["lstm"] = recurrent("LSTM", 3, "input_forget");
  t["resize"] = {"scales sizes nearest_mode mode coordinate_transformation_mode cubic_coeff_a", 1, 2, resize,
                 "Resize"};
  t["roialign"] = {
      "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale", 3, 3,
      align_regions, "RoiAlign"};
}

/// The scale and the zero point have the operand's shape, which ONNX's own operator does not allow.
Results quantize(Call& c) {
  const DType to = c.has(2) ? c.type(2) : c.dtype("out_type", DType::u8);
  std::string steps = c.node("Div", {c.x(), c.x(1)});
  if (is_integer(to)) steps = c.node("Round", {steps});
  if (c.has(2)) steps = c.node("Add", {steps, c.cast(c.x(2), c.type())});
  if (!is_integer(to)) return c.cast(steps, to);
  const double levels = std::ldexp(1.0, bits_of(to));
  const double lowest = is_signed(to) ? -levels / 2 : 0;
  return c.cast(
      c.node("Clip", {steps, c.b.scalar(lowest, c.type()), c.b.scalar(lowest + levels - 1, c.type())}), to);
}

Results dequantize(Call& c) {
  const std::string steps = c.cast(c.x(), c.type(1));
  return c.node("Mul", {c.has(2) ? c.node("Sub", {steps, c.cast(c.x(2), c.type(1))}) : steps, c.x(1)});
}

// Two codes share a byte, the first in its low half. Mod gives the divisor's sign.

Results unpack_int4(Call& c) {
  const std::int64_t axis = c.axis("axis", -1, c.shape().rank());
  const auto number = [&](double value) { return c.b.scalar(value, DType::i32); };
  const std::string bytes = c.node("Unsqueeze", {c.cast(c.x(), DType::i32), c.b.integers({axis + 1})});
  const std::string low = c.node("Mod", {bytes, number(16)});
  const std::string high = c.node("Div", {c.node("Sub", {bytes, low}), number(16)});
  std::string codes = c.node("Concat", {low, high}, {{"axis", axis + 1}});
  if (is_signed(c.type()))
    codes = c.node("Sub", {c.node("Mod", {c.node("Add", {codes, number(8)}), number(16)}), number(8)});
  Extents lens = c.fixed_lens();
  lens[axis] *= 2;
  return c.cast(reshaped(c, codes, lens), c.type());
}

Results pack_int4(Call& c) {
  const std::int64_t axis = c.axis("axis", -1, c.shape().rank());
  if (c.fixed_lens()[axis] % 2 != 0) fail<ModelError>("axis {} must have an even length", axis);
  const auto number = [&](double value) { return c.b.scalar(value, DType::i32); };
  const double lowest = is_signed(c.type()) ? -8 : 0;
  const std::string codes = c.node("Clip", {c.cast(c.x(), DType::i32), number(lowest), number(lowest + 15)});
  const auto every_other = [&](std::int64_t first) {
    return c.node("Slice", {codes, c.b.integers({first}), c.b.integers({unbounded}), c.b.integers({axis}),
                            c.b.integers({2})});
  };
  const std::string low = c.node("Mod", {every_other(0), number(16)});
  return c.cast(c.node("Add", {low, c.node("Mul", {every_other(1), number(16)})}), c.type());
}

}  // namespace

const OperatorTable& operator_table() {
  static const OperatorTable table = [] {
    OperatorTable t;
    add_pointwise(t);
    add_reductions(t);
    add_movement(t);
    add_creation(t);
    add_layers(t);
    t["quantizelinear"] = {"out_type", 2, 3, quantize, "QuantizeLinear"};
    t["dequantizelinear"] = {"", 2, 3, dequantize, "DequantizeLinear"};
    t["pack_int4"] = {"axis", 1, 1, pack_int4};
    t["unpack_int4"] = {"axis", 1, 1, unpack_int4};
    t["if"] = {.onnx_names = "If"};
    t["loop"] = {.attributes = "max_iterations", .onnx_names = "Loop"};
    t["get_tuple_elem"] = {"index"};
    for (const char* name : {"rnn_last_hs_output", "rnn_last_cell_output", "undefined"}) t[name] = {};
    return t;
  }();
  return table;
}

}  // namespace ingot::mgx
