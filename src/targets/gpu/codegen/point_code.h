#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "schedule/fused.h"
#include "targets/gpu/codegen/indexing.h"

namespace ingot::gpu {

/// Writes a loop's instructions as statements for one point of a tile, whose number is the variable `e`.
///
/// The statements find loads and positions where `set_source` says, an
/// operator's results in `results`, and a finished reduction in `totals`.
class PointCode {
 public:
  /// `row_points` is how many consecutive points of a tile share a row.
  PointCode(const Fused& fused, const Indexing& indexing, int row_points);

  /// Says that the expression `source` gives a load's element, or a position's value, at the point `e`.
  void set_source(int instruction, std::string source) { sources_[instruction] = std::move(source); }

  /// The statements that compute `targets`, and all that they need short of loads and reductions.
  std::string statements(const std::vector<int>& targets);
  /// Puts around a loop over those statements what their watches need: each gathers its verdicts in a
  /// predicate, so that a point costs one comparison and no branch.
  std::string with_alarms(const std::vector<int>& targets, const std::string& loop);
  /// After those, an instruction's value, and its element as it would be stored.
  std::string value(int instruction) const;
  std::string element(int instruction) const;
  /// Whether `element` moves bits without converting them.
  bool is_stored_form(int instruction) const { return stored_form_[instruction]; }

 private:
  std::string definition(int number);
  std::string map_definition(int number);
  std::string fault_if(int number, const std::string& condition, const std::string& cause);

  const Fused& fused_;
  KernelWriter& writer_;
  /// Where sizes are arguments so are scales, since each quantized layer has its own.
  bool scales_are_arguments_;
  int row_points_;
  std::vector<bool> stored_form_;
  std::vector<bool> must_be_accurate_;
  std::vector<bool> feeds_edge_;
  std::vector<bool> bound_for_16_bits_;
  std::vector<bool> bound_for_codes_;
  std::map<int, std::string> sources_;
  std::map<int, std::string> definitions_;
  std::map<int, std::string> alarms_;
};

/// Whether the instruction applies a float32 literal as a scale, or as the zero point beside one.
bool is_scaling(const Fused& fused, const Instruction& instruction);

/// The name of an instruction's variable, or of its member in a structure.
std::string variable(int instruction);

/// Which instructions `targets` need, themselves included. The search stops at reductions, and at loads
/// unless `through_loads`.
std::vector<bool> needed_by(const Fused& fused, const std::vector<int>& targets, bool through_loads);

}  // namespace ingot::gpu
