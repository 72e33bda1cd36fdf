#include "llm/checkpoint/parameters.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"

namespace ingot::llm {
namespace {

bool has_precision(const Matrix& matrix, Precision precision) {
  if (bits_of(matrix.code) == 4) return precision == Precision::int4;
  return precision == (is_float(matrix.code) ? Precision::fp8 : Precision::int8);
}

bool has_infinity(const Tensor& halves) {
  constexpr int magnitude = 0x7fff;
  constexpr int infinity = 0x7c00;
  return std::ranges::any_of(std::span(halves.data_as<std::uint16_t>(), halves.elements()),
                             [](std::uint16_t bits) { return (bits & magnitude) == infinity; });
}

/// Kernels need not load zero points that are all the same.
void drop_uniform_zeros(Matrix& matrix) {
  if (!matrix.zeros.defined()) return;
  const Tensor zeros = matrix.zeros.cast(DType::f32);
  const float* first = zeros.data_as<float>();
  if (*first < 0 || *first != std::trunc(*first) ||
      std::count(first, first + zeros.elements(), *first) != zeros.elements())
    return;
  matrix.zero = static_cast<int>(*first);
  matrix.zeros = {};
}

}  // namespace

bool is_quantized(std::optional<Precision> precision) {
  return precision == Precision::int4 || precision == Precision::int8 || precision == Precision::fp8;
}

ParameterLoader::ParameterLoader(Checkpoint checkpoint, const Json& quantization,
                                 std::optional<Precision> precision, std::int64_t heap_bytes)
    : checkpoint_(std::move(checkpoint)), format_(quantization), precision_(precision), spool_(heap_bytes) {}

Tensor ParameterLoader::read_floats(const std::string& name, const Extents& shape, bool narrows,
                                    bool is_final) {
  const StoredTensor& stored = checkpoint_.floats(name, shape);
  DType type = stored.dtype == DType::f64 ? DType::f32 : stored.dtype;
  if (narrows && precision_ == Precision::fp16) type = DType::f16;
  if (narrows && precision_ == Precision::bf16) type = DType::bf16;
  if (is_final && type == stored.dtype) return stored.read(spool_);
  const Tensor floats = stored.read().cast(type);
  if (type == DType::f16 && stored.dtype != type && has_infinity(floats))
    fail<OptionError>("precision is fp16, but '{}' has weights that are too large for it; use bf16", name);
  return floats;
}

const Tensor& ParameterLoader::tensor(const std::string& name, const Extents& shape, bool is_table) {
  if (const auto found = loaded_.tensors.find(name); found != loaded_.tensors.end()) return found->second;
  Tensor tensor = read_floats(name, shape, is_table, true);
  spool_.take(tensor);
  return loaded_.tensors[name] = tensor;
}

bool ParameterLoader::rounds(const MatrixSpec& spec) const {
  return is_quantized(precision_) && spec.role != MatrixSpec::Role::router;
}

Matrix ParameterLoader::read_matrix(const MatrixSpec& spec, bool is_final) {
  poll_interrupt();
  if (spec.is_split()) {
    return stacked(
        spec.experts, [&](std::int64_t expert) { return read_matrix(spec.expert(expert), false); },
        spec.module);
  }
  if (std::optional<Matrix> codes = format_.read(checkpoint_, spec)) return *std::move(codes);
  const Extents sizes =
      spec.is_transposed ? Extents{spec.inputs, spec.outputs} : Extents{spec.outputs, spec.inputs};
  const Tensor floats =
      read_floats(spec.weight_name(), spec.shape(sizes), true, is_final && !spec.is_transposed);
  return {spec.inputs, spec.is_transposed ? swapped(floats) : floats};
}

void ParameterLoader::finish(const MatrixSpec& spec, Matrix& matrix, const Feedback* feedback) {
  const bool is_head = spec.role == MatrixSpec::Role::head;
  if (rounds(spec) && !matrix.is_encoded()) {
    try {
      // The head's errors go straight into the logits, so it gets the most accurate codes.
      matrix = precision_ == Precision::int4 && !is_head
                   ? rounded_to_four_bits(matrix, feedback)
                   : rounded_to_eight_bits(
                         matrix, precision_ == Precision::fp8 && !is_head ? DType::f8e4m3fn : DType::i8);
    } catch (const ModelError& error) {
      fail<ModelError>("'{}' cannot be quantized: {}", spec.module, error.what());
    }
  } else if (rounds(spec) && !is_head && !has_precision(matrix, *precision_)) {
    fail<OptionError>(
        "precision is {}, but '{}' is already quantized to {}; leave precision out to run it as stored",
        *precision_, spec.module, matrix.code);
  }
  drop_uniform_zeros(matrix);
  for (const auto part : matrix_parts) {
    if ((matrix.*part).defined()) spool_.take(matrix.*part);
  }
}

const Matrix& ParameterLoader::matrix(const MatrixSpec& spec) {
  if (const auto found = loaded_.linears.find(spec.module); found != loaded_.linears.end())
    return found->second.matrix;
  Matrix matrix = read_matrix(spec, !rounds(spec));
  if (!defers_rounding_) finish(spec, matrix, nullptr);
  return (loaded_.linears[spec.module] = {spec, std::move(matrix)}).matrix;
}

const Matrix& ParameterLoader::tied(const MatrixSpec& spec, const Tensor& embeddings) {
  if (!loaded_.tied_head) {
    Matrix matrix = {spec.inputs, rounds(spec) ? leased(embeddings) : embeddings};
    finish(spec, matrix, nullptr);
    loaded_.tied_head = std::move(matrix);
  }
  return *loaded_.tied_head;
}

void ParameterLoader::round(const MatrixSpec& spec, const Feedback* feedback) {
  finish(spec, loaded_.linears.at(spec.module).matrix, feedback);
}

}  // namespace ingot::llm
