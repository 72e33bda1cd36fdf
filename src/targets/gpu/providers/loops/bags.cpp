// Launches kernels/loops/bags.cuh. What the tables have in common is written into the kernel, and the rest
// are arrays among its arguments, so one launch takes as many tables as those have room for.
#include "targets/gpu/providers/loops/bags.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

using Bag = op::EmbeddingBag;

constexpr int threads = 256;
constexpr int most_unrolled = 8;
/// Every platform takes 4 KiB of arguments.
constexpr std::size_t most_argument_words = 500;

/// One table as the kernel's BagTable has it.
struct Table {
  /// `others` is how many tables share the launch.
  Table(const Step& bag, std::size_t others, const Chip& chip);

  const Step* step;
  /// A null pointer for what the step lacks.
  std::vector<const View*> views;
  std::vector<Dim> sizes;
  Dim blocks;
  /// The rows of a bag that one group can expect.
  std::int64_t rows_per_group;
};

int width_of(const View& view) { return vector_width(view, 1, full_width(view.dtype)); }

Table::Table(const Step& bag, std::size_t others, const Chip& chip) : step(&bag) {
  const Bag& op = std::get<Bag>(*bag.op);
  const View& table = bag.inputs[0];
  const View& indices = bag.inputs[1];
  const View& out = bag.outputs[0];
  const View* offsets = op.offsets != Bag::Offsets::none ? &bag.inputs[2] : nullptr;
  const View* weights = op.has_weights ? &bag.inputs.back() : nullptr;
  views = {&table, &indices, offsets, weights, &out};

  const auto vectors = static_cast<std::uint64_t>(table.shape[1].sample() / width_of(table));
  const int lane_bits = std::countr_zero(std::bit_ceil(std::min<std::uint64_t>(vectors, threads)));
  const std::int64_t bags = out.shape[0].sample();
  const std::int64_t length = divide_up(product(indices.shape).sample(), bags);
  // A bag is shared until the chip is full. One whose length is data is shared sooner, as it may be far above
  // the mean.
  const std::int64_t filling_threads = std::int64_t{chip.sms} * (offsets != nullptr ? 8192 : 2048);
  int share_bits = 0;
  while ((2 << lane_bits << share_bits) <= threads && (length >> share_bits) >= 2 * most_unrolled &&
         (bags * static_cast<std::int64_t>(others) << lane_bits << share_bits) < filling_threads)
    ++share_bits;
  blocks = ceil_div(out.shape[0], threads >> lane_bits >> share_bits);
  rows_per_group = indices.shape.back().is_constant() && offsets == nullptr
                       ? divide_up(length, 1 << share_bits)
                       : most_unrolled;

  const auto pitch = [](const View* view) {
    return view != nullptr && view->rank() == 2 ? view->strides[0] : 0;
  };
  const auto stride = [](const View* view) { return view != nullptr ? view->strides.back() : 0; };
  sizes = {table.shape[0],       table.shape[1],  pitch(&table),    pitch(&out),    out.shape[0],
           indices.shape.back(), pitch(&indices), stride(&indices), pitch(weights), stride(weights),
           stride(offsets),      op.padding,      lane_bits,        share_bits};
}

bool is_common(std::span<const Table> tables, std::size_t size) {
  return std::ranges::all_of(tables,
                             [&](const Table& table) { return table.sizes[size] == tables[0].sizes[size]; });
}

/// The initializers of a BagTable, for the table numbered `number`.
std::string members_text(KernelWriter& writer, std::span<const Table> tables) {
  std::vector<std::string> members;
  std::size_t pointers = 0;
  for (std::size_t i = 0; i < tables[0].views.size(); ++i) {
    const View* first = tables[0].views[i];
    members.push_back(first == nullptr ? "nullptr"
                                       : text("reinterpret_cast<{}*>(args.pointers[{} + number])",
                                              storage_type(first->dtype), pointers));
    if (first == nullptr) continue;
    for (const Table& table : tables) writer.pointer(*table.views[i]);
    pointers += tables.size();
  }
  for (std::size_t i = 0; i < tables[0].sizes.size(); ++i) {
    if (is_common(tables, i)) {
      members.push_back(writer.size(tables[0].sizes[i]));
      continue;
    }
    members.push_back(text("(&{})[number]", writer.argument(tables[0].sizes[i])));
    for (const Table& table : tables.subspan(1)) writer.argument(table.sizes[i]);
  }
  return join(members, ",\n      ");
}

Kernel kernel_for(const Schedule& schedule, std::span<const Table> tables) {
  constexpr const char* modes[] = {"sum", "mean", "max"};
  constexpr const char* offsets[] = {"none", "starts", "bounds"};
  const Step& first = *tables[0].step;
  const Bag& op = std::get<Bag>(*first.op);
  const DType dtype = first.inputs[0].dtype;
  const int width = width_of(first.inputs[0]);
  int store_width = width;
  std::int64_t unrolled = 1;
  std::vector<Dim> blocks;
  KernelWriter writer(schedule);
  const std::string members = members_text(writer, tables);
  std::string faults;
  for (const Table& table : tables) {
    store_width = std::min(store_width, width_of(table.step->outputs[0]));
    unrolled = std::max(unrolled, std::min<std::int64_t>(table.rows_per_group, most_unrolled));
    const std::string of_indices =
        writer.fault(text("node '{}': an index is out of range", table.step->name));
    const std::string of_offsets =
        writer.fault(text("node '{}': the offsets do not divide the indices into bags", table.step->name));
    faults += text("    if (number == {}) {{ if (is_of_offsets) {} else {} }}\n", blocks.size(), of_offsets,
                   of_indices);
    blocks.push_back(table.blocks);
  }
  const std::string config = struct_text(
      "Config",
      {{"T", dtype},
       {"Index", first.inputs[1].dtype},
       {"Offset", first.inputs[op.offsets != Bag::Offsets::none ? 2 : 1].dtype},
       Setting(text("static constexpr auto mode = loops::BagMode::{};", modes[static_cast<int>(op.mode)])),
       Setting(text("static constexpr auto offsets = loops::BagOffsets::{};",
                    offsets[static_cast<int>(op.offsets)])),
       {"has_weights", op.has_weights},
       {"wraps", op.wraps},
       {"threads", threads},
       {"width", width},
       {"store_width", store_width},
       {"unrolled", static_cast<int>(unrolled)}});
  Kernel kernel = writer.finish("embedding_bags", text(R"(#include "kernels/loops/bags.cuh"

{}
INGOT_KERNEL({}, 2) {{
  const int number = block_id(1);
  const loops::BagTable<Config> table = {{
      {}}};
  loops::pool_bags(table, [&](bool is_of_offsets) {{
{}  }});
}}
)",
                                                       config, threads, members, faults));
  kernel.threads = threads;
  // A total is a vector of float32 or float64, and a count.
  kernel.shared_bytes = threads * (width * std::max(4, static_cast<int>(size_of(dtype))) + 12);
  kernel.grid = [blocks](Bindings bindings) {
    return Grid{std::ranges::max(evaluate(blocks, bindings)), std::ssize(blocks), 1};
  };
  return kernel;
}

std::vector<Launch> launches_for(const StepRequest& request) {
  const std::span<const Step> bags =
      request.step.parts.empty() ? std::span(&request.step, 1) : std::span(request.step.parts);
  std::vector<Table> tables;
  for (const Step& bag : bags) tables.emplace_back(bag, bags.size(), request.chip);
  std::size_t words = bags[0].inputs.size() + 1;
  for (std::size_t i = 0; i < tables[0].sizes.size(); ++i) words += is_common(tables, i) ? 0 : 1;
  const std::size_t most = (most_argument_words - tables[0].sizes.size()) / words;
  std::vector<Launch> launches;
  for (std::size_t first = 0; first < tables.size(); first += most)
    launches.emplace_back(kernel_for(
        request.schedule, std::span(tables).subspan(first, std::min(most, tables.size() - first))));
  return launches;
}

}  // namespace

std::vector<Candidate> bag_candidates(const StepRequest& request) {
  const Bindings samples = request.schedule.symbols ? request.schedule.symbols->samples() : Bindings();
  const double seconds =
      static_cast<double>(work_of(request.step, samples).bytes) / request.chip.bytes_per_second;
  return {{.name = "embedding bags", .microseconds = launch_microseconds + seconds * 1e6, .build = [request] {
             return launches_for(request);
           }}};
}

}  // namespace ingot::gpu
