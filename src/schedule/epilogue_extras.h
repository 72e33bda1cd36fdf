#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "schedule/fused.h"
#include "schedule/view.h"

/// Work on the results of a GEMM or a convolution that spans several of them, so that no epilogue can say it.
/// The results are taken as a matrix: a convolution's pixels are its rows.
namespace ingot {

/// A row's moments are kept for each run of so many columns.
constexpr int moment_columns = 32;

/// The producer's half of a LayerNorm or an RMSNorm.
struct RowMoments {
  /// The instruction of the epilogue whose moments are taken.
  int value = 0;
  /// float32 [rows, runs, 2]: a mean, and a sum of squared deviations from it. Several runs may each get the
  /// mean of them all, and an equal share of their sum.
  View parts;
};

/// The consumer's half. It joins the `parts` of each row, and its epilogue then has the results.
struct RowNorm {
  View parts;
  bool is_centered = true;
  double epsilon = 0;
  /// One float32, which multiplies every row's scale.
  std::optional<View> gain;
  /// The loads of the epilogue that get the mean, or else -1, and the scale. They read no memory.
  int mean = -1;
  int scale = 0;
  /// float32 [rows, 2], where those two are stored if later steps need them.
  std::optional<View> statistics;
};

/// A GroupNorm or an InstanceNorm of a channels-last tensor: a loop whose only reductions are the sum of
/// `value`, and that of its squared distances from the mean.
struct GroupNorm {
  /// Over [images, groups, pixels, channels of a group].
  Fused loop;
  int value = 0;
  int sum = 0;
  int squares = 0;

  const Dim& pixels() const { return loop.shape[2]; }
  std::int64_t group_size() const { return loop.shape[3].sample(); }
};

/// The producer's half of such a norm. An elementwise loop is the other.
struct GroupMoments {
  /// The store of the epilogue that the norm reads.
  int store = 0;
  GroupNorm norm;
  /// Instructions of the norm, each with its place: [images, groups, copies].
  std::vector<Store> statistics;
  /// One candidate's own: float32 [2, images, slots, runs of channels], for sums and for sums of squares.
  View sums;
};

/// A loop over some of the heads in each row, such as RoPE, a norm of each head or a copy.
struct HeadLoop {
  /// Its reduced axes are a head. The others run over the rows and then over its heads.
  Fused loop;
  std::int64_t first_column = 0;
  std::int64_t heads = 0;
  /// The loads that get the results in the order of their memory, and those that get the head's other half.
  std::vector<int> own;
  std::vector<int> opposite;
};

/// A step has at most one of `row_moments`, `group_moments` and `head_loops`.
struct EpilogueExtras {
  std::optional<RowNorm> norm;
  std::optional<RowMoments> row_moments;
  std::optional<GroupMoments> group_moments;
  /// These take the place of the epilogue's only store, for the columns that they cover.
  std::vector<HeadLoop> head_loops;
  int head_size = 0;

  /// Whether the epilogue's results are spoken for.
  bool takes_results() const { return row_moments || group_moments || !head_loops.empty(); }
};

std::vector<const View*> reads_of(const EpilogueExtras& extras);
std::vector<const View*> writes_of(const EpilogueExtras& extras);

/// Lines that name no buffer, so that equal work gives equal text.
std::string to_string(const EpilogueExtras& extras);

}  // namespace ingot
