// Convolution with a 3 x 3 window by Winograd's method, which takes 36 multiplications for a 4 x 4 tile of
// results in place of 144, or 16 for a 2 x 2 tile in place of 36.
//
// The transforms mix all the pixels of a tile, so one that is NaN, infinite or far larger than the rest
// spoils results whose windows do not hold it. A run that meets such a tile is repeated directly. Beside a
// window of zeros any pixel is far larger, but those are common, so their results are cleared instead.

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/matrix/gemm.h"

namespace ingot::cpu {
namespace {

constexpr int window_size = 3;
constexpr int widest_span = 6;
/// With fewer channels on either side, the transforms cost more than they save.
constexpr std::int64_t fewest_channels = 32;
constexpr std::int64_t widest_block = 256;
/// How many tiles of a line go through the epilogue together.
constexpr std::int64_t tiles_per_strip = 8;

/// For each point, what the three weights along an axis are multiplied by.
std::vector<std::array<double, window_size>> weight_transform(const WinogradTransforms& transforms) {
  std::vector<double> points{0};
  for (int i = 0; i < transforms.side / 2; ++i)
    points.insert(points.end(), {transforms.points[i], -transforms.points[i]});
  std::vector<std::array<double, window_size>> rows;
  for (const double p : points) {
    double divisor = 1;
    for (const double q : points) divisor *= p == q ? 1 : p - q;
    rows.push_back({1 / divisor, p / divisor, p * p / divisor});
  }
  rows.push_back({0, 0, 1});
  return rows;
}

/// [outputs, inputs, 3, 3] -> [span * span, inputs, outputs].
Tensor transform_weights(const Tensor& w, const WinogradTransforms& transforms) {
  const auto rows = weight_transform(transforms);
  const std::int64_t span = std::ssize(rows);
  const std::int64_t outputs = w.shape()[0];
  const std::int64_t inputs = w.shape()[1];
  const Tensor result = Tensor::empty(DType::f32, {span * span, outputs, inputs});
  parallel_for(outputs, 8, [&](std::int64_t begin, std::int64_t end) {
    std::vector<double> taps(window_size * window_size * inputs);
    std::vector<double> half(window_size * inputs);
    for (std::int64_t output = begin; output < end; ++output) {
      for (int y = 0; y < window_size; ++y) {
        const Matrix line{w.dtype(),
                          advance(w.data(), w.dtype(), output * w.strides()[0] + y * w.strides()[2]),
                          w.strides()[3], w.strides()[1]};
        copy_matrix(line, {DType::f64, &taps[y * window_size * inputs], inputs}, window_size, inputs);
      }
      const auto weigh = [](const auto& row, const double* in, std::int64_t count, auto* out) {
#pragma omp simd
        for (std::int64_t i = 0; i < count; ++i)
          out[i] = row[0] * in[i] + row[1] * in[count + i] + row[2] * in[2 * count + i];
      };
      for (int y = 0; y < span; ++y) {
        weigh(rows[y], taps.data(), window_size * inputs, half.data());
        for (int x = 0; x < span; ++x) {
          weigh(rows[x], half.data(), inputs,
                result.data_as<float>() + ((y * span + x) * outputs + output) * inputs);
        }
      }
    }
  });
  return result.transposed(std::array{0, 2, 1});
}

/// The largest magnitude among each input channel's transformed weights.
std::vector<float> gains_of(const Tensor& transformed) {
  const std::int64_t inputs = transformed.shape()[1];
  std::vector<float> gains(inputs);
  for (std::int64_t row = 0; row < transformed.shape()[0] * transformed.shape()[2]; ++row) {
    const float* weights = transformed.data_as<float>() + row * inputs;
#pragma omp simd
    for (std::int64_t i = 0; i < inputs; ++i) gains[i] = std::max(gains[i], std::abs(weights[i]));
  }
  return gains;
}

/// A set of a tile's results, with bit y * side + x for each.
using Results = std::uint16_t;

/// The sizes of one run.
struct Layout {
  /// The rows are the images.
  Matrix x;
  std::array<std::int64_t, 2> input;
  std::array<std::int64_t, 2> input_strides;
  std::array<std::int64_t, 2> pads;
  std::array<std::int64_t, 2> output;
  std::array<std::int64_t, 2> tiles;
};

class Winograd final : public Kernel {
 public:
  Winograd(Workshop& shop, const Step& step, const WinogradTransforms& transforms, const Tensor& transformed)
      : transforms_(transforms),
        side_(transforms.side),
        span_(side_ + window_size - 1),
        x_(step.inputs[0]),
        axes_(std::get<op::Conv>(*step.op).window),
        inputs_(step.inputs[1].shape[1].sample()),
        outputs_(step.inputs[1].shape[0].sample()),
        zeros_(inputs_),
        gains_(gains_of(transformed)),
        arithmetic_(DType::f32, shop.routines),
        weights_(make_panels(transformed, arithmetic_)),
        epilogue_(step.fused, 1, shop.routines),
        direct_(make_spare_conv(shop, step)) {}

  std::string name() const override { return text("winograd {0}x{0}", side_); }

  void run(const Frame& frame) const override {
    Layout layout{{x_.dtype, frame.data(x_), frame(x_.strides[0])}};
    for (int axis = 0; axis < 2; ++axis) {
      layout.input[axis] = frame(x_.shape[axis + 2]);
      layout.input_strides[axis] = frame(x_.strides[axis + 2]);
      layout.pads[axis] = frame(axes_[axis].pad);
      layout.output[axis] = frame(axes_[axis].output);
      layout.tiles[axis] = divide_up(layout.output[axis], side_);
    }
    const std::int64_t tiles = frame(x_.shape[0]) * layout.tiles[0] * layout.tiles[1];
    const std::int64_t height = block_height(tiles);
    const std::int64_t width = block_width(divide_up(tiles, height));
    const std::int64_t column_blocks = divide_up(outputs_, width);
    const Placement placement = epilogue_.place(frame);
    std::atomic<bool> is_spoilt = false;

    parallel_for(divide_up(tiles, height) * column_blocks, 1, [&](std::int64_t begin, std::int64_t end) {
      const Stack factors = stack(Purpose::rows, height, inputs_);
      const Stack products = stack(Purpose::accumulators, height, width);
      std::vector<Results> blanks(height);
      Epilogue::Runner runner(epilogue_, placement, width);
      for (std::int64_t task = begin; task < end && !is_spoilt; ++task) {
        const std::int64_t tile = task / column_blocks * height;
        const std::int64_t column = task % column_blocks * width;
        const Submatrix block{tile, std::min(height, tiles - tile), column,
                              std::min(width, outputs_ - column)};
        if ((task == begin || column == 0) && !transform_pixels(layout, block, factors, blanks)) {
          is_spoilt = true;
          break;
        }
        multiply(frame, block, factors, products);
        if (!finish(layout, block, products, blanks, runner)) is_spoilt = true;
      }
    });
    if (is_spoilt) direct_->run(frame);
  }

 private:
  /// A matrix for each of a tile's GEMMs, with a row for each tile.
  struct Stack {
    float* data;
    std::int64_t row_stride;
    std::int64_t matrix_stride;
  };

  Stack stack(Purpose purpose, std::int64_t rows, std::int64_t columns) const {
    // An odd number of cache lines keeps the matrices out of each other's cache sets.
    constexpr std::int64_t line = 16;
    const std::int64_t row_stride = round_up(columns, line);
    const std::int64_t matrix_stride = (rows * row_stride / line | 1) * line;
    return {reinterpret_cast<float*>(working_memory(purpose, span_ * span_ * matrix_stride * sizeof(float))),
            row_stride, matrix_stride};
  }

  /// How many tiles a thread takes at a time.
  std::int64_t block_height(std::int64_t tiles) const {
    // Each block streams all its weights, which takes 24 tiles to pay for, and more if they come from memory.
    const std::int64_t weight_bytes = span_ * span_ * inputs_ * outputs_ * std::int64_t{sizeof(float)};
    const std::int64_t tallest = weight_bytes > (2 << 20) ? 54 : 24;
    return round_up(divide_up(tiles, divide_up(tiles, tallest)), arithmetic_.panel_rows);
  }

  /// How many output channels it takes: fewer if there are too few blocks of tiles to share.
  std::int64_t block_width(std::int64_t row_blocks) const {
    const std::int64_t threads = omp_get_max_threads();
    const std::int64_t shares = row_blocks >= 4 * threads ? 1 : threads / std::gcd(threads, row_blocks);
    const std::int64_t column_blocks = std::max(shares, divide_up(outputs_, widest_block));
    return round_up(divide_up(outputs_, column_blocks), arithmetic_.panel_width);
  }

  /// Among a tile's first `rows` by `columns` results, those whose windows hold only zeros. Nothing if
  /// another's window is too small beside the tile's largest pixel.
  std::optional<Results> find_blanks(const float* const* pixels, std::int64_t rows,
                                     std::int64_t columns) const {
    std::array<float, widest_span * widest_span> sizes{};
    transforms_.measure(pixels, gains_.data(), inputs_, sizes.data());
    const float least = std::ranges::max(sizes) / winograd_range;
    Results blanks = 0;
    for (std::int64_t y = 0; y < std::min(rows, side_); ++y) {
      for (std::int64_t x = 0; x < std::min(columns, side_); ++x) {
        float size = 0;
        for (int line = 0; line < window_size; ++line) {
          const float* taps = &sizes[(y + line) * span_ + x];
          size = std::max({size, taps[0], taps[1], taps[2]});
        }
        if (size == 0) {
          blanks |= 1U << (y * side_ + x);
        } else if (size < least) {
          return std::nullopt;
        }
      }
    }
    return blanks;
  }

  /// Stops and returns false at a tile whose pixels span too wide a range.
  bool transform_pixels(const Layout& layout, const Submatrix& block, const Stack& factors,
                        std::span<Results> blanks) const {
    const bool converts = x_.dtype != DType::f32;
    auto* room = reinterpret_cast<float*>(
        working_memory(Purpose::panel, converts ? span_ * span_ * inputs_ * sizeof(float) : 0));
    for (std::int64_t i = 0; i < block.rows; ++i) {
      const std::int64_t line = (block.row + i) / layout.tiles[1];
      const std::int64_t top = line % layout.tiles[0] * side_ - layout.pads[0];
      const std::int64_t left = (block.row + i) % layout.tiles[1] * side_ - layout.pads[1];
      const void* image = layout.x.from(line / layout.tiles[0], 0).data;
      std::array<const float*, widest_span * widest_span> pixels;
      int count = 0;
      for (std::int64_t y = top; y < top + span_; ++y) {
        for (std::int64_t x = left; x < left + span_; ++x, ++count) {
          const std::int64_t offset = y * layout.input_strides[0] + x * layout.input_strides[1];
          if (y < 0 || y >= layout.input[0] || x < 0 || x >= layout.input[1]) {
            pixels[count] = zeros_.data();
          } else if (converts) {
            convert(x_.dtype, advance(image, x_.dtype, offset), DType::f32, room + count * inputs_, inputs_);
            pixels[count] = room + count * inputs_;
          } else {
            pixels[count] = static_cast<const float*>(image) + offset;
          }
        }
      }
      const bool is_even =
          transforms_.from_pixels(pixels.data(), gains_.data(), inputs_,
                                  factors.data + i * factors.row_stride, factors.matrix_stride);
      const std::optional<Results> found =
          is_even ? Results{0}
                  : find_blanks(pixels.data(), layout.output[0] - top - layout.pads[0],
                                layout.output[1] - left - layout.pads[1]);
      if (!found) return false;
      blanks[i] = *found;
    }
    return true;
  }

  void multiply(const Frame& frame, const Submatrix& block, const Stack& factors,
                const Stack& products) const {
    const std::int64_t width = arithmetic_.panel_width;
    const std::int64_t count = span_ * span_;
    const auto panel = [&](std::int64_t product, std::int64_t done) {
      return weights_->read(frame, product % count, block.column + done, 0, inputs_, nullptr);
    };
    const void* upcoming = panel(0, 0);
    for (std::int64_t product = 0; product < count; ++product) {
      for (std::int64_t done = 0; done < block.columns; done += width) {
        const void* present = std::exchange(
            upcoming, done + width < block.columns ? panel(product, done + width) : panel(product + 1, 0));
        arithmetic_.multiply({.a = factors.data + product * factors.matrix_stride,
                              .a_stride = factors.row_stride,
                              .b = present,
                              .out = products.data + product * products.matrix_stride + done,
                              .out_stride = products.row_stride,
                              .m = block.rows,
                              .n = std::min(width, round_up(block.columns - done, arithmetic_.lanes)),
                              .k = inputs_,
                              .upcoming = upcoming});
      }
    }
  }

  /// Stops and returns false at a tile that is not finite.
  bool finish(const Layout& layout, const Submatrix& block, const Stack& products,
              std::span<const Results> blanks, Epilogue::Runner& runner) const {
    const std::int64_t channels = round_up(block.columns, arithmetic_.lanes);
    const std::int64_t line_stride = tiles_per_strip * side_ * channels + arithmetic_.lanes;
    auto* pixels =
        reinterpret_cast<float*>(working_memory(Purpose::scores, side_ * line_stride * sizeof(float)));
    for (std::int64_t done = 0; done < block.rows;) {
      const std::int64_t line = (block.row + done) / layout.tiles[1];
      const std::int64_t first = (block.row + done) % layout.tiles[1];
      const std::int64_t count = std::min({tiles_per_strip, block.rows - done, layout.tiles[1] - first});
      for (std::int64_t i = 0; i < count; ++i) {
        if (!transforms_.to_pixels(products.data + (done + i) * products.row_stride, products.matrix_stride,
                                   channels, pixels + i * side_ * channels, line_stride, channels)) {
          return false;
        }
        for (unsigned rest = blanks[done + i]; rest != 0; rest &= rest - 1) {
          const int place = std::countr_zero(rest);
          std::fill_n(pixels + place / side_ * line_stride + (i * side_ + place % side_) * channels, channels,
                      0.0F);
        }
      }
      const std::int64_t top = line % layout.tiles[0] * side_;
      const std::int64_t left = first * side_;
      for (std::int64_t y = top; y < std::min(top + side_, layout.output[0]); ++y) {
        const std::int64_t pixel = (line / layout.tiles[0] * layout.output[0] + y) * layout.output[1] + left;
        runner.run({DType::f32, pixels + (y - top) * line_stride, channels}, pixel,
                   std::min(count * side_, layout.output[1] - left), block.column, block.columns);
      }
      done += count;
    }
    return true;
  }

  const WinogradTransforms& transforms_;
  std::int64_t side_;
  std::int64_t span_;
  View x_;
  std::vector<WindowAxis> axes_;
  std::int64_t inputs_;
  std::int64_t outputs_;
  std::vector<float> zeros_;
  std::vector<float> gains_;
  Arithmetic arithmetic_;
  std::unique_ptr<Panels> weights_;
  Epilogue epilogue_;
  std::unique_ptr<Kernel> direct_;
};

}  // namespace

std::unique_ptr<Kernel> make_winograd(Workshop& shop, Step& step) {
  const auto* conv = std::get_if<op::Conv>(&*step.op);
  if (conv == nullptr || conv->transposed || conv->groups != 1 || conv->window.size() != 2) return nullptr;
  const View& w = step.inputs[1];
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.size == window_size && axis.stride == 1 && axis.dilation == 1;
  };
  if (!std::ranges::all_of(conv->window, is_plain) || held_type(w.dtype) != DType::f32 || !shop.is_known(w) ||
      std::min(w.shape[0].sample(), w.shape[1].sample()) < fewest_channels) {
    return nullptr;
  }

  // In multiplications for each pair of channels. Holding a weight, and reading it from memory, is charged as
  // this many.
  constexpr std::int64_t weight_cost = 48;
  const auto cost = [&](std::int64_t side, std::int64_t products) {
    const std::int64_t tiles = step.inputs[0].shape[0].sample() *
                               divide_up(conv->window[0].output.sample(), side) *
                               divide_up(conv->window[1].output.sample(), side);
    return products * (tiles + weight_cost);
  };
  const WinogradTransforms* best = nullptr;
  std::int64_t least = cost(1, window_size * window_size);
  for (const WinogradTransforms& transforms : shop.routines.winograd) {
    const std::int64_t span = transforms.side + window_size - 1;
    if (cost(transforms.side, span * span) >= least) continue;
    least = cost(transforms.side, span * span);
    best = &transforms;
  }
  if (best == nullptr) return nullptr;
  return std::make_unique<Winograd>(shop, step, *best, transform_weights(shop.schedule.constant(w), *best));
}

}  // namespace ingot::cpu
