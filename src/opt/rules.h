#pragma once

#include "opt/rewrite.h"

/// The rules, by family. Within a list, the first that fires wins.
namespace ingot::opt {

/// Merges views, and moves broadcasts after other work.
Rules view_rules();
/// Constant folding.
Rules folding_rules();
/// The same, but leaves 8-bit weights for `quantized_rules` to find.
Rules folding_rules_sparing_weights();
/// Gives a product of floats by dequantized constants their codes instead. It must run before any folding.
Rules weight_encoding_rules();
/// Makes constants of encoded weights, and a GroupedMatMul of a product by gathered ones.
Rules encoded_weight_rules();
/// Keeps quantized values in 8 bits through views, concats and maxima, and multiplies them so.
Rules quantized_rules(bool fp8_products, bool fp8_is_fnuz);
/// Once attention is recognised, multiplies activations by each other in fp8: if `in_attention`, there too.
Rules fp8_activation_rules(bool fp8_is_fnuz, bool in_attention);
/// Quantizes a graph input in the pass that pads it.
Rules quantized_input_rules();
/// Spares Quantize its division, where the last bit does not matter. Unless `of_exact_values`, that leaves
/// out values that come from an input or a Dequantize by elementwise work alone. With it, a bias also takes
/// in the correction for a zero point.
Rules quick_quantize_rules(bool of_exact_values);
/// Identities of arithmetic, logic and casts.
Rules algebra_rules();
/// Simplifies Gather, CheckIndex, Concat and Pad.
Rules movement_rules();
/// Recognises activations, softmax and norms that are spelt out.
Rules function_rules();
/// A matmul of at most this K is taken to transform coordinates.
constexpr std::int64_t longest_transform = 4;
/// Adding a score to this or less leaves it as it is, even in double.
constexpr double absorbing_score = -1e30;
/// Recognises attention: `with_functions`, whatever pointwise work it does on its scores.
Rules attention_rules(bool with_functions);
/// Gives an Attention the cheapest form of its mask and of its key heads.
Rules attention_operand_rules();
/// Simplifies what surrounds a MatMul or a Conv.
Rules product_rules();
/// Makes one convolution of two that are added.
Rules summand_rules();
/// Makes a transposed convolution of one whose image was upsampled by repeating its pixels.
Rules upsampling_rules();
/// Spares an integer convolution the copy that pads its codes with their zero point. Nothing may simplify
/// the result, as folding would store a value for each pixel.
Rules border_rules();
/// Moves per-channel scales and shifts into weights and one bias.
Rules affine_rules();

}  // namespace ingot::opt
