// The primitives that visit their elements in order. All their operands and results are dense.

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_set>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/loops/maps.h"
#include "targets/cpu/loops/sorting.h"

namespace ingot::cpu {
namespace {

constexpr std::int64_t elements_per_task = 1 << 14;

std::int64_t elements_of(const Frame& frame, const View& view) {
  std::int64_t count = 1;
  for (const Dim& size : view.shape) count *= frame(size);
  return count;
}

void convert_in_parallel(DType from, const void* source, DType to, void* destination, std::int64_t count) {
  parallel_for(count, 4 * elements_per_task, [&](std::int64_t begin, std::int64_t end) {
    convert(from, advance(source, from, begin), to, advance(destination, to, begin), end - begin);
  });
}

struct Box {
  explicit Box(const float* corners)
      : low{std::min(corners[0], corners[2]), std::min(corners[1], corners[3])},
        high{std::max(corners[2], corners[0]), std::max(corners[3], corners[1])},
        area((high[0] - low[0]) * (high[1] - low[1])) {}

  float overlap(const Box& other) const {
    const auto side = [&](int axis) {
      return std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    };
    const float common = side(0) * side(1);
    return common > 0 ? common / (area + other.area - common) : 0;
  }

  std::array<float, 2> low;
  std::array<float, 2> high;
  float area;
};

class Ordered final : public Kernel {
 public:
  Ordered(Workshop& shop, Step& step)
      : routines_(shop.routines), op_(*step.op), in_(step.inputs), out_(step.outputs) {
    const auto* scatter = std::get_if<op::Scatter>(&op_);
    const DType held = held_type(in_[0].dtype);
    if (scatter != nullptr && scatter->combine && held != in_[0].dtype) {
      held_data_ = shop.add_temporary(step, {held, in_[0].shape});
      held_updates_ = shop.add_temporary(step, {held, in_[2].shape});
    }
  }

  std::string name() const override { return name_of(op_); }

  void run(const Frame& frame) const override {
    if (const auto* op = std::get_if<op::Scatter>(&op_)) return scatter(frame, op->combine);
    if (std::holds_alternative<op::Update>(op_)) return update(frame);
    if (const auto* op = std::get_if<op::Scan>(&op_)) return scan(frame, op->combine);
    if (const auto* op = std::get_if<op::Sort>(&op_)) return sort(frame, op->descending);
    return std::holds_alternative<op::Compact>(op_) ? compact(frame) : suppress(frame);
  }

 private:
  /// Threads take columns, so that each applies every update in order.
  void scatter(const Frame& frame, std::optional<Combine> combine) const {
    const View& data = held_data_ ? *held_data_ : out_[0];
    const View& updates = held_updates_ ? *held_updates_ : in_[2];
    const DType type = data.dtype;
    const std::int64_t width = frame(data.shape[1]);
    const std::int64_t count = frame(updates.shape[0]);
    void* const rows = frame.data(data);
    void* const new_rows = frame.data(updates);
    convert_in_parallel(in_[0].dtype, frame.data(in_[0]), type, rows, elements_of(frame, data));
    if (held_updates_) convert_in_parallel(in_[2].dtype, frame.data(in_[2]), type, new_rows, count * width);

    const Map map = combine ? find_map(routines_, function_of(*combine), type) : nullptr;
    const auto* indices = frame.data<std::int64_t>(in_[1]);
    constexpr std::int64_t fewest_columns = 256;
    parallel_for(width, std::max(fewest_columns, elements_per_task / count),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t i = 0; i < count; ++i) {
                     if (indices[i] < 0) continue;
                     void* row = advance(rows, type, indices[i] * width + begin);
                     void* update = advance(new_rows, type, i * width + begin);
                     if (combine) {
                       map({.in = {{row}, {update}}, .out = {row}, .columns = end - begin});
                     } else {
                       std::memcpy(row, update, (end - begin) * size_of(type));
                     }
                   }
                 });
    if (held_data_)
      convert_in_parallel(type, rows, out_[0].dtype, frame.data(out_[0]), elements_of(frame, data));
  }

  void update(const Frame& frame) const {
    const std::int64_t count = frame(in_[1].shape[0]);
    const auto bytes = static_cast<std::int64_t>(frame(in_[2].shape[1]) * size_of(in_[2].dtype));
    const auto* indices = frame.data<std::int64_t>(in_[1]);
    auto* logged = frame.data<std::int64_t>(out_[1]);
    const bool distinct = std::get<op::Update>(op_).distinct;
    std::unordered_set<std::int64_t> written;
    for (std::int64_t i = count - 1; i >= 0; --i) {
      logged[i] = distinct || written.insert(indices[i]).second ? indices[i] : -1;
      if (logged[i] < 0) continue;
      char* row = frame.data<char>(out_[0]) + indices[i] * bytes;
      std::memcpy(frame.data<char>(out_[2]) + i * bytes, row, bytes);
      std::memcpy(row, frame.data<char>(in_[2]) + i * bytes, bytes);
    }
  }

  /// Gives each thread a range of the first input's rows.
  void share_rows(const Frame& frame, const std::function<void(std::int64_t, std::int64_t)>& body) const {
    const std::int64_t length = frame(in_[0].shape.back());
    parallel_for(elements_of(frame, in_[0]) / length, divide_up(elements_per_task, length), body);
  }

  void scan(const Frame& frame, Combine combine) const {
    const DType type = in_[0].dtype;
    const DType wide = wide_type(type);
    const std::int64_t length = frame(in_[0].shape.back());
    share_rows(frame, [&](std::int64_t begin, std::int64_t end) {
      std::vector<std::uint64_t> values(length);
      for (std::int64_t row = begin; row < end; ++row) {
        convert(type, advance(frame.data(in_[0]), type, row * length), wide, values.data(), length);
        scan_run(combine, wide, values.data(), length);
        convert(wide, values.data(), type, advance(frame.data(out_[0]), type, row * length), length);
      }
    });
  }

  void sort(const Frame& frame, bool descending) const {
    const DType type = in_[0].dtype;
    const std::size_t size = size_of(type);
    const std::int64_t length = frame(in_[0].shape.back());
    const std::int64_t keep = frame(out_[0].shape.back());
    share_rows(frame, [&](std::int64_t begin, std::int64_t end) {
      RowSorter sorter(routines_, type, descending);
      for (std::int64_t row = begin; row < end; ++row) {
        const std::byte* source = advance(frame.data(in_[0]), type, row * length);
        std::byte* sorted = advance(frame.data(out_[0]), type, row * keep);
        const std::span positions(frame.data<std::int64_t>(out_[1]) + row * keep, keep);
        sorter.sort(source, length, positions);
        for (std::int64_t i = 0; i < keep; ++i)
          std::memcpy(sorted + i * size, source + positions[i] * size, size);
      }
    });
  }

  void compact(const Frame& frame) const {
    const auto* mask = frame.data<std::uint8_t>(in_[0]);
    auto* positions = frame.data<std::int64_t>(out_[0]);
    const std::int64_t length = frame(in_[0].shape[0]);
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < length; ++i) {
      positions[count] = i;
      count += mask[i] != 0 ? 1 : 0;
    }
    std::fill(positions + count, positions + length, 0);
    *frame.data<std::int64_t>(out_[1]) = count;
  }

  void suppress(const Frame& frame) const {
    const std::int64_t classes = frame(out_[0].shape[1]);
    const std::int64_t length = frame(out_[0].shape[2]);
    const std::int64_t limit = *frame.data<std::int64_t>(in_[3]);
    const float threshold = *frame.data<float>(in_[4]);
    parallel_for(
        frame(out_[0].shape[0]) * classes, divide_up(1024, length),
        [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t row = begin; row < end; ++row) {
            const float* boxes = frame.data<float>(in_[0]) + row / classes * length * 4;
            const std::int64_t* order = frame.data<std::int64_t>(in_[1]) + row * length;
            const std::int64_t eligible = std::min(length, frame.data<std::int64_t>(in_[2])[row]);
            std::uint8_t* is_kept = frame.data<std::uint8_t>(out_[0]) + row * length;
            std::fill_n(is_kept, length, 0);
            std::vector<Box> kept;
            for (std::int64_t i = 0; i < eligible && std::ssize(kept) < limit; ++i) {
              const Box box(boxes + 4 * order[i]);
              if (std::ranges::any_of(kept, [&](const Box& other) { return box.overlap(other) > threshold; }))
                continue;
              kept.push_back(box);
              is_kept[i] = 1;
            }
          }
        });
  }

  const Routines& routines_;
  Op op_;
  std::vector<View> in_;
  std::vector<View> out_;
  /// For a scatter that combines a type narrower than the held one.
  std::optional<View> held_data_;
  std::optional<View> held_updates_;
};

}  // namespace

std::unique_ptr<Kernel> make_ordered(Workshop& shop, Step& step) {
  return std::make_unique<Ordered>(shop, step);
}

}  // namespace ingot::cpu
