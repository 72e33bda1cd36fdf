#include "llm/generation/adapters.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "base/check.h"

namespace ingot::llm {
namespace {

constexpr unsigned least_slots = 4;
constexpr unsigned least_rank = 16;

}  // namespace

int Adapters::slot_of(const std::string& name) const {
  if (name.empty()) return 0;
  if (!slots.contains(name)) {
    fail<OptionError>("there is no adapter '{}': add_adapter has been given {}", name,
                      slots.empty() ? "none" : join(slots | std::views::keys));
  }
  return slots.at(name);
}

void Adapters::move_rows(const Decoder& from, const Decoder& to) {
  for (Tensor& row : rows) {
    const Tensor moved = Tensor::zeros(row.dtype(), {to.adapter_elements});
    for (std::size_t i = 0; i < from.adapter_places.size(); ++i) {
      const AdapterPlace& old = from.adapter_places[i];
      const AdapterPlace& next = to.adapter_places[i];
      const Extents a = {from.adapter_rank * old.inputs};
      const Extents b = {old.outputs, from.adapter_rank};
      copy(row.strided(a, {1}, old.a_offset), moved.strided(a, {1}, next.a_offset));
      copy(row.strided(b, {from.adapter_rank, 1}, old.b_offset),
           moved.strided(b, {to.adapter_rank, 1}, next.b_offset));
    }
    row = moved;
  }
}

DecoderSettings with_room_for(DecoderSettings settings, int count, int rank) {
  const auto grow = [](int& room, unsigned needed, unsigned least) {
    room = std::max(room, static_cast<int>(std::bit_ceil(std::max(needed, least))));
  };
  grow(settings.adapter_slots, count, least_slots);
  grow(settings.adapter_rank, rank, least_rank);
  return settings;
}

}  // namespace ingot::llm
