// A step is a chain of latencies: the exchange, the product and the gates. More blocks shorten the product
// and lengthen the exchange, and more rows in a team leave fewer teams to fit on the chip. The clocks below
// were measured on an H200.
#include "targets/gpu/providers/recurrent/teams.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/check.h"
#include "ingot/dtype.h"
#include "ir/dim.h"
#include "ir/ops.h"
#include "targets/gpu/device/chip.h"

namespace ingot::gpu {
namespace {

constexpr double clocks_per_microsecond = 1750;
constexpr int most_threads = 512;
constexpr int most_rows = 64;
/// Every chip has a wave scheduler for each quarter of an SM.
constexpr int schedulers = 4;
/// A cluster lies within one GPC, of which a whole Hopper chip has seven with 16 SMs or more.
constexpr int gpc_sms = 16;
constexpr int sms_per_whole_gpc = 18;

int ceiling(std::int64_t a, std::int64_t b) { return static_cast<int>(divide_up(a, b)); }

/// The least number from `least` on that is `residue` more than a multiple of `period`.
int padded_to(int least, int residue, int period) {
  return least + (residue - least % period + period) % period;
}

class Planner {
 public:
  Planner(const RecurrentProblem& problem, Exchange exchange, const Chip& chip)
      : p_(problem),
        exchange_(exchange),
        chip_(chip),
        uses_mma_(chip.tensor_cores == TensorCores::mma_sync && size_of(problem.dtype) == 2),
        held_bytes_(uses_mma_ ? 2 : 4) {}

  std::vector<Team> all() const {
    std::vector<Team> teams;
    for (const int units : unit_counts()) {
      for (int rows = 1; rows <= most_rows && rows < 2 * p_.batch; rows *= 2) {
        std::optional<Team> best;
        for (Team team : divisions(units, rows)) {
          if (!fits(team)) continue;
          add_times(team);
          if (!best || team.step_microseconds < best->step_microseconds) best = team;
        }
        if (best) teams.push_back(*best);
      }
    }
    return teams;
  }

 private:
  int most_blocks() const {
    if (exchange_ == Exchange::block) return 1;
    if (exchange_ == Exchange::grid) return chip_.cooperative_launch ? chip_.sms : 0;
    // A part of a chip may have no GPC that is whole.
    return chip_.sms >= 6 * sms_per_whole_gpc ? gpc_sms : gpc_sms / 2;
  }

  /// The fewest units that give each number of blocks. They come in whole vectors of the state.
  std::vector<int> unit_counts() const {
    std::vector<int> counts;
    int last_blocks = most_blocks() + 1;
    for (int units = 16 / held_bytes_; units <= most_threads; units += 16 / held_bytes_) {
      const bool suits_waves = uses_mma_ || chip_.wave_size % units == 0 || units % chip_.wave_size == 0;
      const int blocks = ceiling(std::min<std::int64_t>(p_.hidden, 1 << 20), units);
      if (!suits_waves || blocks >= last_blocks || (blocks == 1) != (exchange_ == Exchange::block)) continue;
      counts.push_back(units);
      last_blocks = blocks;
    }
    return counts;
  }

  /// The ways to divide a block's weights among its threads.
  std::vector<Team> divisions(int units, int rows) const {
    std::vector<Team> teams;
    const int wave = chip_.wave_size;
    Team team = {exchange_, uses_mma_, ceiling(p_.hidden, units), units, rows};
    for (team.threads = round_up(units, wave); team.threads <= most_threads; team.threads += wave) {
      const int waves = team.threads / wave;
      if (!uses_mma_ && team.threads % units == 0) {
        team.parts = team.threads / std::max(units, wave);
        team.chunks = ceiling(p_.hidden, 4 * (team.threads / units));
        team.pitch = std::max(4 * team.chunks * (team.threads / units), team.blocks * units);
        team.sums_pitch = padded_to(p_.gates * units, units % 32, 32);
        teams.push_back(team);
      }
      for (team.parts = 1; uses_mma_ && team.parts <= waves; ++team.parts) {
        if (waves % team.parts != 0) continue;
        team.tiles = ceiling(p_.gates * units, 16 * (waves / team.parts));
        team.chunks = ceiling(p_.hidden, 32 * team.parts);
        // With these pitches, neither the loads of B nor the stores of the sums meet in a bank.
        team.pitch = padded_to(std::max(32 * team.chunks * team.parts, team.blocks * units), 32, 64);
        team.sums_pitch = 16 * team.tiles * (waves / team.parts) + 4;
        teams.push_back(team);
      }
    }
    return teams;
  }

  int cells_of(const Team& team) const { return ceiling(team.rows, team.threads / team.units); }
  int state_bytes(const Team& team) const { return team.rows * team.blocks * team.units * held_bytes_; }

  /// Sets what the team needs of shared memory, and gives the loads of an exchange the registers that are
  /// left.
  bool fits(Team& team) const {
    constexpr int addressing = 36;
    constexpr int most_polled = 8;
    const int waves_per_scheduler = ceiling(team.threads / chip_.wave_size, schedulers);
    const int available = std::min(512 / waves_per_scheduler / 8 * 8, 255);
    const int weights = team.chunks * (uses_mma_ ? 8 * team.tiles : 4 * p_.gates);
    const int product = uses_mma_ ? 4 * team.tiles * (team.tiles < 4 ? 2 : 1) + 8 : 2 * p_.gates + 8;
    const int spare = available - weights - cells_of(team) * (p_.gates + 3) - addressing;
    if (spare < product) return false;
    team.polled = std::min({ceiling(state_bytes(team), 16 * team.threads), spare / 4 - 1, most_polled});
    const int buffer = team.rows * team.pitch * held_bytes_;
    team.shared_bytes = (exchange_ == Exchange::cluster ? 2 * buffer + 16 : buffer) +
                        team.parts * team.rows * team.sums_pitch * static_cast<int>(sizeof(float));
    return team.shared_bytes <= chip_.shared_bytes_per_block;
  }

  double product_clocks(const Team& team) const {
    const int waves = team.threads / chip_.wave_size;
    const int turns = ceiling(waves, schedulers);
    if (uses_mma_) {
      const int issue = 2 * team.tiles * turns * 8;
      const int latency = team.tiles < 4 ? 24 : 48;
      return ceiling(team.rows, 8) *
             (team.chunks * std::max({issue, latency, 4 * waves}) + 4 * team.tiles * waves + 60);
    }
    const int shuffles =
        p_.gates *
        std::max(std::countr_zero<unsigned>(chip_.wave_size) - std::countr_zero<unsigned>(team.units), 0);
    const int issue =
        turns * (team.chunks * (4 * p_.gates + 1) + 2 * shuffles + p_.gates) * chip_.wave_size / 32;
    return team.rows * std::max(issue, waves * (2 * team.chunks + shuffles)) +
           ceiling(team.rows, 2) * (60 + 6 * shuffles);
  }

  double gate_clocks(const Team& team) const {
    const bool is_narrow = size_of(p_.dtype) == 2;
    const int waves = ceiling(team.rows * team.units, chip_.wave_size);
    const int instructions = 30 + p_.gates * (2 * team.parts + (is_narrow ? 14 : 28));
    return (is_narrow ? 200 : 350) + ceiling(waves, schedulers) * instructions +
           waves * p_.gates * team.parts / 2.0;
  }

  double exchange_clocks(const Team& team) const {
    if (exchange_ == Exchange::block) return 40;
    if (exchange_ == Exchange::cluster) return 260 + state_bytes(team) / 13.0;
    return 800 + 4 * team.blocks + 150 * ceiling(state_bytes(team), 16 * team.threads * team.polled) +
           state_bytes(team) / 22.0;
  }

  void add_times(Team& team) const {
    const int at_once = exchange_ == Exchange::cluster && team.blocks > 2
                            ? std::max(chip_.sms / sms_per_whole_gpc, 1) * (gpc_sms / team.blocks)
                            : chip_.sms / team.blocks;
    const auto rounds =
        static_cast<double>(divide_up(p_.directions * divide_up(p_.batch, team.rows), at_once));
    team.step_microseconds =
        rounds * (product_clocks(team) + gate_clocks(team) + exchange_clocks(team)) / clocks_per_microsecond;
    constexpr double weight_bytes_per_microsecond = 50e3;
    const auto weight_bytes = static_cast<double>(p_.hidden * p_.gates * team.units * held_bytes_);
    team.start_microseconds =
        (exchange_ == Exchange::grid ? 8 : 2) + rounds * (2 + weight_bytes / weight_bytes_per_microsecond);
  }

  const RecurrentProblem& p_;
  Exchange exchange_;
  const Chip& chip_;
  bool uses_mma_;
  int held_bytes_;
};

/// The top of the range, of 8, 32, 128 and so on, that holds a symbolic batch.
std::int64_t planned_batch(const Dim& batch) {
  if (batch.is_constant()) return batch.sample();
  std::int64_t most = 8;
  while (decide_less(most, batch)) most = checked_mul(most, 4);
  return most;
}

}  // namespace

RecurrentProblem::RecurrentProblem(const op::Recurrent& layer, const TensorType& state)
    : dtype(state.dtype),
      gates(layer.gates()),
      directions(state.shape[0].fix()),
      batch(planned_batch(state.shape[1])),
      hidden(state.shape[2].fix()) {}

std::vector<Team> teams_for(const RecurrentProblem& problem, Exchange exchange, const Chip& chip) {
  if (problem.dtype != DType::f32 && problem.dtype != DType::f16 && problem.dtype != DType::bf16) return {};
  return Planner(problem, exchange, chip).all();
}

double looped_step_microseconds(const RecurrentProblem& problem, const Chip& chip) {
  constexpr double launches = 6;
  const auto size = static_cast<double>(size_of(problem.dtype));
  const auto sums = static_cast<double>(problem.directions * problem.hidden * problem.gates) *
                    static_cast<double>(problem.batch);
  const double rate = chip.flops_per_second / (size == 2 ? 2 : 20);
  return launches + 1e6 * (2 * sums * static_cast<double>(problem.hidden) / rate +
                           8 * sums * size / chip.bytes_per_second);
}

}  // namespace ingot::gpu
