// Plans the launches of kernels/loops/sort.cuh: one that sorts pieces or selects their top k, and then levels
// of multiway merges. The number of levels is fixed at compile time, so a symbolic length changes only their
// width.
#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

/// The entries that a block sorts: 32 KiB of the larger kind.
constexpr int capacity = 2048;
constexpr int piece_threads = 512;
constexpr int merge_threads = 128;
constexpr int select_threads = 128;
/// How many runs a merge joins at the sample sizes. Longer rows get wider merges, not more of them.
constexpr int usual_ways = 4;

std::int64_t power(std::int64_t base, int exponent) {
  std::int64_t result = 1;
  for (int i = 0; i < exponent; ++i) result = checked_mul(result, base);
  return result;
}

std::int64_t ways_for(std::int64_t length, int merges) {
  std::int64_t ways = 1;
  while (power(ways, merges) * capacity < length) ++ways;
  return ways;
}

std::int64_t span_bits_for(std::int64_t length) {
  return std::bit_width<std::uint64_t>(std::min<std::int64_t>(length, capacity) - 1);
}

class SortWriter {
 public:
  SortWriter(const StepRequest& request, const View& input, const View& values, const View& indices,
             bool descending)
      : schedule_(request.schedule),
        wave_size_(request.chip.wave_size),
        input_(input),
        values_(values),
        indices_(indices),
        descending_(descending),
        rows_(product(std::span(input.shape).first(input.rank() - 1))),
        length_(input.shape.back()),
        number_type_(size_of(input.dtype) == 8 || !fits_32_bits(length_) ? DType::u64 : DType::u32) {}

  std::vector<Launch> launches() {
    if (!decide_less(capacity, length_)) return {start_runs(nullptr)};
    int merges = length_.is_constant() ? 1 : 2;
    while (power(usual_ways, merges) * capacity < length_.sample()) ++merges;
    const Dim pitch = ceil_div(length_, capacity) * decide_min(values_.shape.back(), capacity);
    const TensorType runs_type{number_type_, {rows_ * pitch * 2}};
    View runs = schedule_.add_scratch(runs_type, {0});
    View spare = merges > 1 ? schedule_.add_scratch(runs_type, {0}) : runs;
    std::vector<Launch> launches{start_runs(&runs)};
    for (int level = 0; level < merges; ++level) {
      launches.emplace_back(merge_runs(runs, spare, pitch, level, merges));
      std::swap(runs, spare);
    }
    return launches;
  }

 private:
  Kernel finish(KernelWriter& writer, std::string members, int threads, std::string_view function) const {
    members += accessor("rows", writer.argument(rows_));
    members += accessor("length", writer.argument(length_));
    members += accessor("keep", writer.argument(values_.shape.back()));
    members += accessor("input", writer.pointer(input_));
    members += accessor("values", writer.pointer(values_));
    members += accessor("indices", writer.pointer(indices_));
    Kernel kernel =
        writer.finish(std::string(function),
                      text(R"({}#include "kernels/loops/sort.cuh"

struct Sort {{
  using Number = {};
  static constexpr int threads = {}, capacity = {};
  static constexpr bool descending = {};
{}}};
{})",
                           include_for(input_.dtype), storage_type(number_type_), threads, capacity,
                           descending_, members, entry_point(threads, text("Sorter<Sort>::{}", function))));
    kernel.threads = threads;
    return kernel;
  }

  /// Without `runs`, each row is one piece.
  Kernel start_runs(const View* runs) const {
    KernelWriter writer(schedule_);
    const std::string members =
        accessor("runs_out", runs != nullptr ? writer.pointer(*runs) : "static_cast<Number*>(nullptr)");
    constexpr std::int64_t longest_counted = 256;
    constexpr std::int64_t most_counted_rows = 4096;
    if (length_.is_constant() && length_.sample() <= longest_counted && rows_.sample() <= most_counted_rows &&
        fits_32_bits(rows_)) {
      const auto threads = static_cast<int>(round_up(length_.sample(), wave_size_));
      Kernel kernel = with_grid(finish(writer, members, threads, "rank_by_counting"), threads, rows_);
      kernel.shared_bytes = threads * 2 * static_cast<int>(size_of(number_type_));
      return kernel;
    }
    const Dim& keep = values_.shape.back();
    // Each lane holds one of the picked entries, and should have several of its own to offer.
    const bool picks_few = keep.is_constant() && keep.sample() <= 32 && length_.sample() >= 4 * wave_size_;
    if (!picks_few) return sort_pieces(writer, members);
    return with_grid(finish(writer, members, select_threads, "select_from_pieces"), select_threads,
                     ceil_div(rows_ * ceil_div(length_, capacity), select_threads / wave_size_));
  }

  Kernel sort_pieces(KernelWriter& writer, std::string members) const {
    const LateSize span_bits = [length = length_](Bindings bindings) {
      return span_bits_for(length.evaluate(bindings));
    };
    members += accessor("span_bits", writer.argument(span_bits));
    Kernel kernel = finish(writer, members, piece_threads, "sort_pieces");
    kernel.shared_bytes = capacity * 2 * static_cast<int>(size_of(number_type_));
    kernel.grid = [rows = rows_, length = length_, span_bits](Bindings bindings) {
      const std::int64_t row_groups = divide_up(rows.evaluate(bindings), capacity >> span_bits(bindings));
      return Grid{row_groups * divide_up(length.evaluate(bindings), capacity), 1, 1};
    };
    return kernel;
  }

  Kernel merge_runs(const View& from, const View& to, const Dim& pitch, int level, int merges) const {
    KernelWriter writer(schedule_);
    const LateSize ways = [length = length_, merges](Bindings bindings) {
      return ways_for(length.evaluate(bindings), merges);
    };
    const LateSize covered = [ways, level](Bindings bindings) {
      return capacity * power(ways(bindings), level);
    };
    std::string members = accessor("ways", writer.argument(ways));
    members += accessor("covered", writer.argument(covered));
    members += accessor("pitch", writer.argument(pitch));
    members += accessor("is_last", writer.argument(Dim(level + 1 == merges ? 1 : 0)));
    members += accessor("runs_in", writer.pointer(from));
    members += accessor("runs_out", writer.pointer(to));
    return with_grid(finish(writer, members, merge_threads, "merge_runs"), merge_threads,
                     ceil_div(rows_ * pitch, merge_threads));
  }

  Schedule& schedule_;
  int wave_size_;
  const View& input_;
  const View& values_;
  const View& indices_;
  bool descending_;
  Dim rows_;
  Dim length_;
  /// Holds a key, and a position.
  DType number_type_;
};

}  // namespace

std::vector<Launch> sort_launches(const StepRequest& request, const View& input, const View& values,
                                  const View& indices, bool descending) {
  return SortWriter(request, input, values, indices, descending).launches();
}

}  // namespace ingot::gpu
