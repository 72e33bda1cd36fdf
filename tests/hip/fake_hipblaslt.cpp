// hipBLASLt's entry points, which multiply on the host as AMD's header describes. The heuristic knows two
// algorithms. With FAKE_HIP_WRONG_PRODUCT, the last term of each sum is left out.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>

#include "base/elements.h"
#include "failures.h"
#include "lanes.h"
#include "targets/hip/vendor/hipblaslt_abi.h"
#include "targets/sim/sm.h"

using namespace ingot;
using namespace ingot::hip;
using blas::Status;

struct blas::Layout {
  DType type;
  std::uint64_t rows;
  std::uint64_t columns;
  std::int64_t leading;
  std::int32_t batch_count = 1;
  std::int64_t batch_stride = 0;
};

struct blas::Product {
  DType scale_type;
  Transform transform_a = Transform::none;
  Transform transform_b = Transform::none;
  Epilogue epilogue = Epilogue::none;
  const void* bias = nullptr;
  DataType bias_type = DataType::f32;
};

struct blas::Preference {};

namespace {

DType dtype_of(blas::DataType type) {
  static const std::map<unsigned, DType> types = {
      {0, DType::f32},   {2, DType::f16},       {3, DType::i8},           {10, DType::i32},
      {14, DType::bf16}, {28, DType::f8e4m3fn}, {1000, DType::f8e4m3fnuz}};
  return types.at(static_cast<unsigned>(type));
}

template <class T>
Status assign(T& field, const void* value, std::size_t bytes) {
  if (bytes != sizeof(T)) return Status::invalid_value;
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return Status::success;
}

template <class T>
Status create(T** descriptor, T value) {
  *descriptor = new T(value);
  return Status::success;
}

template <class T>
Status destroy(T* descriptor) {
  delete descriptor;
  return Status::success;
}

double read(DType type, const void* address) {
  double value = 0;
  convert_elements(type, address, DType::f64, &value, 1);
  return value;
}

/// A batch of column-major matrices, after their transform.
struct Operand {
  blas::Layout layout;
  const void* data;
  blas::Transform transform = blas::Transform::none;

  bool is_transposed() const { return transform == blas::Transform::transpose; }
  std::int64_t rows() const {
    return static_cast<std::int64_t>(is_transposed() ? layout.columns : layout.rows);
  }
  std::int64_t columns() const { return static_cast<std::int64_t>(layout.rows + layout.columns) - rows(); }

  char* address(int batch, std::int64_t row, std::int64_t column) const {
    const auto size = static_cast<std::int64_t>(size_of(layout.type));
    const std::int64_t within =
        is_transposed() ? row * layout.leading + column : column * layout.leading + row;
    return const_cast<char*>(static_cast<const char*>(data)) + (batch * layout.batch_stride + within) * size;
  }
  double at(int batch, std::int64_t row, std::int64_t column) const {
    return read(layout.type, address(batch, row, column));
  }
  void require_on_device() const {
    const char* last = address(layout.batch_count - 1, rows() - 1, columns() - 1);
    sim::device_memory().check_range(data, last + size_of(layout.type) - address(0, 0, 0));
  }
};

void multiply(const blas::Product& product, double alpha, const Operand& a, const Operand& b, double beta,
              const Operand& c, const Operand& d) {
  const std::int64_t depth = a.columns() - (testing::environment("FAKE_HIP_WRONG_PRODUCT").empty() ? 0 : 1);
  const auto has = [&](blas::Epilogue part) {
    return (static_cast<unsigned>(product.epilogue) & static_cast<unsigned>(part)) != 0;
  };
  const Operand bias = {{dtype_of(product.bias_type)}, product.bias};
  for (std::int64_t i = 0; i < d.layout.batch_count * d.rows() * d.columns(); ++i) {
    const auto batch = static_cast<int>(i / d.rows() / d.columns());
    const std::int64_t row = i % d.rows();
    const std::int64_t column = i / d.rows() % d.columns();
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) sum += alpha * a.at(batch, row, k) * b.at(batch, k, column);
    if (beta != 0) sum += beta * c.at(batch, row, column);
    if (has(blas::Epilogue::bias)) sum += bias.at(0, row, 0);
    if (has(blas::Epilogue::relu)) sum = std::max(sum, 0.0);
    convert_elements(DType::f64, &sum, d.layout.type, d.address(batch, row, column), 1);
  }
}

}  // namespace

extern "C" {

#define INGOT_EXPORT(name, Result, parameters) __attribute__((visibility("default"))) Result name parameters;
INGOT_HIPBLASLT_FUNCTIONS(INGOT_EXPORT)

Status hipblasLtCreate(void** handle) {
  static int context = 0;
  *handle = &context;
  return Status::success;
}

Status hipblasLtMatrixLayoutCreate(blas::Layout** layout, blas::DataType type, std::uint64_t rows,
                                   std::uint64_t columns, std::int64_t leading) {
  if (leading < static_cast<std::int64_t>(rows)) return Status::invalid_value;
  return create(layout, {dtype_of(type), rows, columns, leading});
}
Status hipblasLtMatrixLayoutSetAttribute(blas::Layout* layout, blas::LayoutAttribute attribute,
                                         const void* value, std::size_t bytes) {
  return attribute == blas::LayoutAttribute::batch_count ? assign(layout->batch_count, value, bytes)
                                                         : assign(layout->batch_stride, value, bytes);
}
Status hipblasLtMatrixLayoutDestroy(blas::Layout* layout) { return destroy(layout); }

Status hipblasLtMatmulDescCreate(blas::Product** product, blas::Arithmetic arithmetic, blas::DataType scale) {
  if ((arithmetic == blas::Arithmetic::i32) != (scale == blas::DataType::i32)) return Status::invalid_value;
  return create(product, {dtype_of(scale)});
}
Status hipblasLtMatmulDescSetAttribute(blas::Product* product, blas::ProductAttribute attribute,
                                       const void* value, std::size_t bytes) {
  switch (attribute) {
    case blas::ProductAttribute::transform_a: return assign(product->transform_a, value, bytes);
    case blas::ProductAttribute::transform_b: return assign(product->transform_b, value, bytes);
    case blas::ProductAttribute::epilogue: return assign(product->epilogue, value, bytes);
    case blas::ProductAttribute::bias: return assign(product->bias, value, bytes);
    case blas::ProductAttribute::bias_type: return assign(product->bias_type, value, bytes);
  }
  return Status::invalid_value;
}
Status hipblasLtMatmulDescDestroy(blas::Product* product) { return destroy(product); }

Status hipblasLtMatmulPreferenceCreate(blas::Preference** preference) { return create(preference, {}); }
Status hipblasLtMatmulPreferenceDestroy(blas::Preference* preference) { return destroy(preference); }

Status hipblasLtMatmulAlgoGetHeuristic(void*, blas::Product*, blas::Layout*, blas::Layout*, blas::Layout*,
                                       blas::Layout*, blas::Preference*, int wanted, blas::Heuristic* found,
                                       int* count) {
  *count = std::min(wanted, 2);
  std::fill_n(found, *count, blas::Heuristic{.algo = {{1}}});
  return Status{testing::injected_failure(__func__)};
}

Status hipblasLtMatmul(void*, blas::Product* product, const void* alpha, const void* a_data,
                       blas::Layout* a_layout, const void* b_data, blas::Layout* b_layout, const void* beta,
                       const void* c_data, blas::Layout* c_layout, void* d_data, blas::Layout* d_layout,
                       const blas::Algorithm* algorithm, void*, std::size_t, ihipStream_t* stream) {
  if (const unsigned code = testing::injected_failure(__func__)) return Status{code};
  const Operand a = {*a_layout, a_data, product->transform_a};
  const Operand b = {*b_layout, b_data, product->transform_b};
  const Operand c = {*c_layout, c_data};
  const Operand d = {*d_layout, d_data};
  if (algorithm->data[0] != 1 || a.columns() != b.rows()) return Status::invalid_value;
  for (const Operand* result : {&c, &d}) {
    if (result->rows() != a.rows() || result->columns() != b.columns()) return Status::invalid_value;
  }
  for (const Operand* operand : {&a, &b, &c, &d}) {
    if (operand->layout.batch_count != d.layout.batch_count) return Status::invalid_value;
    operand->require_on_device();
  }
  testing::submit(stream,
                  [=, product = *product, alpha = read(product->scale_type, alpha),
                   beta = read(product->scale_type, beta)] { multiply(product, alpha, a, b, beta, c, d); });
  return Status::success;
}
}
