#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "llm/architecture/decoder.h"

namespace ingot::llm {

/// The LoRA adapters of a model, each as a row of the decoder's `adapter_weights`. Slot 0 is no adapter.
struct Adapters {
  std::map<std::string, int> slots;
  /// From slot 1 on.
  std::vector<Tensor> rows;

  /// Throws an OptionError for an unknown name, and gives 0 for none.
  int slot_of(const std::string& name) const;
  /// Lays the rows out for a decoder of the same or a higher rank.
  void move_rows(const Decoder& from, const Decoder& to);
};

/// Settings with room for `count` adapters of this rank, and some to spare if the given ones have none.
DecoderSettings with_room_for(DecoderSettings settings, int count, int rank);

}  // namespace ingot::llm
