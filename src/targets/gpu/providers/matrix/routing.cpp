// Runs a GroupedMatMul as a tiled GEMM. Which matrices have rows is known only on the device, so the grid has
// room for the worst case, in which every matrix leaves a tile partly empty, and spare blocks end at once.
#include "targets/gpu/providers/matrix/routing.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>

#include "base/check.h"

namespace ingot::gpu {
namespace {

Dim most_tiles(const Dim& rows, const Dim& matrices, int tile_m) {
  // Both bounds hold for any sizes. The second does not grow with a huge table, and the first hardly with
  // rows.
  constexpr std::int64_t many_matrices = 1024;
  const Dim with_remainders = floor_div(rows, tile_m) + matrices;
  const bool is_settled = rows.is_constant() || matrices.sample() > many_matrices;
  return is_settled && rows.sample() < with_remainders.sample() ? rows : with_remainders;
}

Gemm over_tiles(Gemm gemm, const Dim& places) {
  gemm.batches = 1;
  gemm.m = places;
  gemm.a.kind = Operand::Kind::gathered;
  gemm.axes = {{}, {0, 1}, 2};
  return gemm;
}

}  // namespace

Routing::Routing(const StepRequest& request, int tile_m)
    : request_(request),
      tile_m_(tile_m),
      tile_count_(
          most_tiles(product(request.step.inputs.back().shape), request.step.inputs[1].shape[0], tile_m)),
      tiles_(request.schedule.add_scratch({DType::i32, {2 * tile_count_}}, {0})),
      order_(request.schedule.add_scratch({DType::i32, {tile_count_ * tile_m}}, {0})) {
  constexpr std::int64_t most_places = std::int64_t{1} << 30;
  if (!decide_less(tile_count_ * tile_m + request.step.inputs[1].shape[0], most_places))
    fail<UnsupportedError>("a GPU cannot sort {} rows by their matrices", order_.shape[0].sample());
}

Gemm Routing::sorted(const Gemm& by_rows) const {
  Gemm gemm = over_tiles(by_rows, order_.shape[0]);
  gemm.a.order = order_;
  return gemm;
}

std::string Routing::routes_text(KernelWriter& writer) const {
  const std::string tiles = writer.pointer(tiles_);
  return text("Routes{{{}, {}}}", tiles, writer.pointer(order_));
}

Kernel Routing::sorting_kernel() const {
  constexpr int threads = 256;
  const View& indices = request_.step.inputs.back();
  const Dim& matrices = request_.step.inputs[1].shape[0];
  KernelWriter writer(request_.schedule);
  const std::vector<std::string> arguments = {
      writer.pointer(indices),
      writer.narrow_argument(product(indices.shape)),
      writer.narrow_argument(matrices),
      writer.narrow_argument(tile_m_),
      writer.narrow_argument(tile_count_),
      writer.pointer(request_.schedule.add_scratch({DType::i32, {matrices}}, {0})),
      routes_text(writer)};
  Kernel kernel = writer.finish("sort_rows", text(R"(#include "kernels/matrix/routing.cuh"

INGOT_KERNEL({}, 1) {{
  sort_rows<{}>({});
}}
)",
                                                  threads, threads, join(arguments, ",\n      ")));
  kernel.grid = [](Bindings) { return Grid{1, 1, 1}; };
  kernel.threads = threads;
  kernel.shared_bytes = threads * sizeof(int);
  return kernel;
}

std::string Routing::epilogue_text(KernelWriter& writer) const {
  return text(R"(struct RoutedEpilogue : Epilogue {{
  static INGOT_DEVICE Row row(const Arguments& args, Index, Index place) {{
    return Epilogue::row(args, 0, {}[place]);
  }}
}};
)",
              writer.pointer(order_));
}

std::string Routing::tile_text(KernelWriter& writer) const {
  return text(R"(
  const auto [matrix, rows] = {}.tile(shape.m_tile());
  if (rows == 0) return;
  shape.m = shape.m_tile() * Config::tile_m + rows;)",
              routes_text(writer));
}

Gemm typical_sorted_gemm(const Gemm& by_rows, int tile_m) {
  const auto rows = static_cast<double>(by_rows.batches.sample());
  const auto matrices = static_cast<double>(by_rows.b.view.shape[0].sample());
  const double chosen = std::max(1.0, std::round(matrices * (1 - std::pow(1 - 1 / matrices, rows))));
  // The rows of a matrix vary by about the root of their number.
  const double each = rows / chosen;
  const double tiles = chosen * (std::ceil(each / tile_m) + std::ceil((each + std::sqrt(each)) / tile_m)) / 2;
  Gemm gemm = over_tiles(by_rows, std::llround(tiles) * tile_m);
  gemm.b.view.shape[0] = std::llround(chosen);
  return gemm;
}

}  // namespace ingot::gpu
