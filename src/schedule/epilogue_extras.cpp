#include "schedule/epilogue_extras.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <vector>

#include "base/format.h"

namespace ingot {

std::vector<const View*> reads_of(const EpilogueExtras& extras) {
  std::vector<const View*> views;
  if (extras.norm) views.push_back(&extras.norm->parts);
  if (extras.norm && extras.norm->gain) views.push_back(&*extras.norm->gain);
  for (const HeadLoop& heads : extras.head_loops) {
    for (int i = 0; i < std::ssize(heads.loop.instructions); ++i) {
      const Instruction& instruction = heads.loop.instructions[i];
      const bool is_given = std::ranges::count(heads.own, i) + std::ranges::count(heads.opposite, i) > 0;
      if (instruction.kind == Instruction::Kind::load && !is_given) views.push_back(&instruction.view);
    }
  }
  return views;
}

std::vector<const View*> writes_of(const EpilogueExtras& extras) {
  std::vector<const View*> views;
  const auto add = [&](const std::vector<Store>& stores) {
    for (const Store& store : stores) views.push_back(&store.view);
  };
  if (extras.norm && extras.norm->statistics) views.push_back(&*extras.norm->statistics);
  if (extras.row_moments) views.push_back(&extras.row_moments->parts);
  if (extras.group_moments) add(extras.group_moments->statistics);
  for (const HeadLoop& heads : extras.head_loops) add(heads.loop.stores);
  return views;
}

std::string to_string(const EpilogueExtras& extras) {
  std::string out;
  if (extras.norm) {
    out += text("  joins each row's moments for v{}{}\n", extras.norm->scale,
                extras.norm->statistics ? ", and stores them" : "");
  }
  if (extras.row_moments) out += text("  leaves each row's moments of v{}\n", extras.row_moments->value);
  if (extras.group_moments)
    out += text("  leaves the statistics of a norm over {}\n", extras.group_moments->norm.loop.shape);
  for (const HeadLoop& heads : extras.head_loops) {
    out += text("  runs {} instructions over {}, from column {}\n", heads.loop.instructions.size(),
                heads.loop.shape, heads.first_column);
  }
  return out;
}

}  // namespace ingot
