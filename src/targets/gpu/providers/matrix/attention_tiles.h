#pragma once

#include <optional>
#include <string>
#include <vector>

#include "targets/gpu/providers/matrix/attention_rules.h"
#include "targets/gpu/providers/matrix/mma.h"

/// Fitting kernels/matrix/attention.cuh to a chip, and writing its Config.
namespace ingot::gpu {

constexpr std::int64_t most_kv_splits = 64;

/// A configuration of kernels/matrix/attention.cuh.
struct AttentionTile {
  int rows = 0;
  int keys = 0;
  int waves = 0;
  /// How much of a key and of a value it holds.
  int qk_dim = 0;
  int v_dim = 0;
  /// Whether the queries stay in registers, and the results leave from there. It rules out split-KV.
  bool in_registers = false;
};

/// What the kernel needs to know of a step.
struct AttentionProblem {
  AttentionProblem(const op::Attention& op, View queries, View keys, View values, View results);
  explicit AttentionProblem(const Step& step);

  Dim rows() const { return q.shape[2] * group; }
  const Dim& keys() const { return k.shape[2]; }
  const Dim& head_dim() const { return q.shape[3]; }
  const Dim& value_dim() const { return v.shape[3]; }
  int element_bytes() const { return static_cast<int>(size_of(q.dtype)); }
  int real_bytes() const { return std::max(element_bytes(), 4); }

  op::Attention op;
  View q, k, v, out;
  ScoreRules rules;
  int group = 1;
  int width = 1;
  bool mask_per_key = false;
};

/// Gives the tile as much of each key and value as the chip has room for.
std::optional<AttentionTile> fitted(AttentionTile tile, const AttentionProblem& problem, const Mma& mma,
                                    const Chip& chip, bool last_resort);
int shared_bytes(const AttentionTile& tile, const AttentionProblem& problem, const Mma& mma);
int blocks_per_sm(const AttentionTile& tile, const AttentionProblem& problem, const Mma& mma,
                  const Chip& chip);

std::vector<Setting> attention_settings(const AttentionProblem& problem, const Mma& mma,
                                        const AttentionTile& tile, bool may_split, const IndexWriter& sizes);
/// A `Heads` of the kernel's.
std::string heads_text(const View& view, const IndexWriter& sizes);

}  // namespace ingot::gpu
