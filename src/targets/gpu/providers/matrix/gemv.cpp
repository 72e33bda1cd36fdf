#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/unit.h"

namespace ingot::gpu {
namespace {

/// With more rows, arithmetic outside the matrix unit would take longer than reading the weights.
constexpr int most_rows = 4;
constexpr int threads = 256;

/// A configuration of kernels/matrix/gemv.cuh.
struct Teams {
  int rows = 1;
  int columns = 1;
  int size = 1;
  int unroll = 1;

  int block_columns() const { return threads / size * columns; }
};

Kernel gemv_kernel(const StepRequest& request, const Gemm& product, const Teams& teams) {
  const Step& step = request.step;
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, product.wide);
  const Dim column_blocks = ceil_div(product.columns, teams.block_columns());
  const std::string shape =
      text("{{\n      .rows = int({}), .columns = {}, .depth = {}, .column_blocks = {}}}",
           writer.argument(product.rows), sizes.index(product.columns), sizes.index(product.depth),
           writer.divisor(column_blocks));
  const std::string a = source_text(product.a, step, sizes);
  const std::string b = source_text(product.b, step, sizes);
  const EpilogueCode epilogue = write_epilogue(writer, step.fused, product.axes, 1);
  const std::string config = struct_text("Config", {Setting(sizes.definition()),
                                                    {"rows", teams.rows},
                                                    {"columns", teams.columns},
                                                    {"team", teams.size},
                                                    {"threads", threads},
                                                    {"unroll", teams.unroll},
                                                    {"constant_b", product.b.constant}});
  Kernel kernel = writer.finish(
      "gemv",
      text(R"({}#include "kernels/matrix/four_bit_weights.cuh"
#include "kernels/matrix/gemv.cuh"

{}
{}{}{}
INGOT_KERNEL({}, 2) {{
  using Index = Config::Index;
  const VectorShape<Index> shape{};
  [[maybe_unused]] const int batch = shape.batch();
  const WeightColumns<AccessA, Index> a{};
  const {}<AccessB, Index> b{};
  gemv<Config, Epilogue>(args, shape, a, b);
}}
)",
           includes_for(product.a.dtype), epilogue.source, config, access_text("AccessA", product.a, step),
           access_text("AccessB", product.b, step), threads, shape, a,
           product.b.kind == Operand::Kind::four_bit ? "FourBitWeights" : "WeightColumns", b));
  kernel.grid = [blocks = product.batches * column_blocks](Bindings bindings) {
    return Grid{blocks.evaluate(bindings), 1, 1};
  };
  kernel.threads = threads;
  kernel.shared_bytes = threads / request.chip.wave_size * teams.rows * teams.columns *
                        static_cast<int>(size_of(sum_type(product.a.dtype)));
  return kernel;
}

double gemv_microseconds(const Gemm& product, const Teams& teams, const Chip& chip) {
  constexpr double load_latency = 0.6;
  constexpr double resident_blocks = 3;
  const auto blocks = static_cast<double>(product.batches.sample() *
                                          divide_up(product.columns.sample(), teams.block_columns()));
  const std::int64_t turn_depth = std::int64_t{teams.size} * teams.unroll * product.b.width;
  const auto turns = static_cast<double>(divide_up(product.depth.sample(), turn_depth));
  const double waiting = std::max(1.0, blocks / (chip.sms * resident_blocks)) * (turns + 0.5) * load_latency;
  const double weights = static_cast<double>((product.batches * product.columns * product.depth).sample());
  const bool four_bit = product.b.kind == Operand::Kind::four_bit;
  const double reading = weights * (four_bit ? 0.6 : static_cast<double>(size_of(product.b.dtype))) /
                         (chip.bytes_per_second * 1e-6);
  // Plain instructions run at about a thirtieth of the matrix unit's operations.
  const double computing =
      weights * (1.5 * teams.rows + (four_bit ? 2 : 1)) / (chip.flops_per_second * 1e-6 / 35);
  return launch_microseconds + std::max({reading, computing, waiting}) + 0.05 * waiting;
}

}  // namespace

void add_gemv_candidates(const StepRequest& request, const Gemm& whole, std::vector<Candidate>& candidates) {
  // A symbolic number of rows may grow, and then needs tiles.
  if (!whole.rows.is_constant() || whole.rows.sample() > most_rows || whole.grouped ||
      whole.a.kind != Operand::Kind::strided || !whole.b.depth_fastest) {
    return;
  }
  Gemm narrowed = whole;
  narrowed.a.width = whole.a.depth_fastest ? std::min(whole.a.width, whole.b.width) : 1;
  const auto product = std::make_shared<const Gemm>(std::move(narrowed));
  const int rows = static_cast<int>(whole.rows.sample());
  const std::int64_t vectors = divide_up(whole.depth.sample(), whole.b.width);
  const int unroll = whole.b.kind == Operand::Kind::four_bit ? 1 : 2;
  for (const int size : {16, 32, 64, 128, 256}) {
    if (size > 16 && size / 2 >= vectors) break;
    const Teams teams{.rows = rows, .columns = 4, .size = size, .unroll = unroll};
    candidates.push_back({.name = text("portable matrix-vector, teams of {}", size),
                          .microseconds = gemv_microseconds(*product, teams, request.chip),
                          .build = [request, product, teams] {
                            return std::vector<Launch>{gemv_kernel(request, *product, teams)};
                          }});
  }
}

}  // namespace ingot::gpu
