// Writes the window arithmetic of kernels/loops/pool.cuh, with static sizes compiled in, and gives it the
// same generated epilogue as a GEMM's.
#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/codegen/indexing.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

constexpr int threads = 128;
constexpr int channel_axis = 1;
constexpr int first_spatial_axis = 2;

bool windows_fit_32_bits(const op::Pool& pool) {
  Dim taps = 1;
  for (const WindowAxis& axis : pool.window) {
    taps *= axis.size;
    if (!fits_32_bits(axis.output * axis.stride + checked_mul(axis.size, axis.dilation)) ||
        !fits_32_bits(axis.pad)) {
      return false;
    }
  }
  return fits_32_bits(taps);
}

/// The function that finds a thread's row and column in the epilogue, and where its window starts.
std::string place_function(Indexing& indexing, const op::Pool& pool, const View& x, int width) {
  // The epilogue's row has no axis of its own, so it borrows the number past the last.
  const int row = x.rank();
  std::vector<Indexing::Digit> digits{{0, x.shape[0]}};
  std::vector<std::string> starts;
  for (const WindowAxis& window : pool.window) {
    const int axis = first_spatial_axis + static_cast<int>(starts.size());
    digits.push_back({axis, window.output});
    const std::string scaled = indexing.times(coordinate(axis), window.stride);
    starts.push_back(text("{} - {}", scaled, indexing.index(window.pad)));
  }
  const std::vector<Indexing::Digit> row_and_column{{row, 1},
                                                    {channel_axis, floor_div(x.shape[1], width), width}};
  std::string body = indexing.split("number", row_and_column);
  body += text("    Index position = {};\n", coordinate(row));
  body += indexing.split("position", digits);
  return text(R"(  struct Place {{ Index row, column, image, starts[{}]; }};
  static INGOT_DEVICE Place place(const Arguments& args, Index number) {{
{}    return {{{}, {}, {}, {{{}}}}};
  }}
)",
              std::max<std::size_t>(starts.size(), 1), body, coordinate(row), coordinate(channel_axis),
              coordinate(0), join(starts));
}

/// The function that gives the address of one of a window's elements, unless it lies outside the input.
std::string tap_function(Indexing& indexing, const op::Pool& pool, const View& x) {
  std::vector<Indexing::Digit> digits;
  std::string checks;
  std::vector<std::string> terms{indexing.times("place.image", x.strides[0]), "place.column"};
  for (const WindowAxis& window : pool.window) {
    const int axis = first_spatial_axis + static_cast<int>(digits.size());
    checks += text(
        "    {0} += place.starts[{1}];\n    inside &= static_cast<Natural>({0}) < "
        "static_cast<Natural>({2});\n",
        coordinate(axis), digits.size(), indexing.index(x.shape[axis]));
    digits.push_back({axis, window.size, window.dilation});
    terms.push_back(indexing.times(coordinate(axis), x.strides[axis]));
  }
  const std::string coordinates = indexing.split("tap", digits);
  return text(
      R"(  static INGOT_DEVICE bool find_tap(const Arguments& args, const Place& place, Index tap, const Type*& address) {{
    using Natural = Unsigned<sizeof(Index)>;
    bool inside = true;
{}{}    if (inside) address = {} + ({});
    return inside;
  }}
)",
      coordinates, checks, indexing.writer().pointer(x), sum_of(terms));
}

}  // namespace

std::vector<Launch> pool_launches(const StepRequest& request) {
  const auto& pool = std::get<op::Pool>(request.step.op.value());
  const View& x = request.step.inputs[0];
  const Fused& epilogue = request.step.fused;
  MatrixAxes axes{.rows = {0}, .column = channel_axis};
  std::int64_t taps = 1;
  for (const WindowAxis& window : pool.window) {
    axes.rows.push_back(static_cast<int>(axes.rows.size()) + 1);
    taps = checked_mul(taps, window.size);
  }
  // A window's loads are started together, in as few equal batches as registers allow.
  const std::int64_t unroll = divide_up(taps, divide_up(taps, taps <= 27 ? 27 : 8));

  KernelWriter writer(request.schedule);
  // Only maxima of bytes are combined quickly enough for 16 to a thread, and only many fill the chip so.
  const bool is_light =
      pool.combine == Combine::max && product(epilogue.shape).sample() >= request.chip.sms * 16 * 1024;
  const int widest =
      vector_width(x, channel_axis, std::min(16 / static_cast<int>(size_of(x.dtype)), is_light ? 16 : 8));
  const EpilogueCode code = write_epilogue(writer, epilogue, axes, widest);
  const Dim count = floor_div(product(epilogue.shape), code.width);
  Indexing indexing(writer, Indexing::Sizes::literal,
                    fits_32_bits(x) && fits_32_bits(product(epilogue.shape)) && windows_fit_32_bits(pool));
  std::string body = text(R"(#include "kernels/loops/pool.cuh"
{}
struct Pool {{
  {}
  using Type = {};
  using Combine = {};
  static constexpr int threads = {}, unroll = {};
  static constexpr Index taps = {};
  static INGOT_DEVICE Index count(const Arguments& args) {{ return {}; }}
)",
                          code.source, indexing.alias(), storage_type(x.dtype), combine_type(pool.combine),
                          threads, unroll, taps, indexing.index(count));
  body += place_function(indexing, pool, x, code.width);
  body += tap_function(indexing, pool, x);
  body += "};\n" + entry_point(threads, "run_pool<Pool, Epilogue>");
  return {with_grid(writer.finish("pool", body), threads, ceil_div(count, threads))};
}

}  // namespace ingot::gpu
