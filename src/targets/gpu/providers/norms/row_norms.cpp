// A LayerNorm or an RMSNorm between GEMMs needs no pass of its own. With a gain g and a bias b,
//
//     (norm(x) g + b) W  ==  ((x g) W - mean (g W)) scale + b W.
//
// So the GEMM that makes x stores x g, and leaves the moments of x. The next one joins those, and its
// epilogue does the rest. A later epilogue that adds the norm's result, as a post-norm block's does, computes
// it again.
//
// x g is rounded once, where x and the norm's result were each rounded, and the difference is taken in
// float32. g is scaled to at most 1, so nothing overflows that did not. The weights stay as they are, and
// plans that keep the norm share them.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "base/elements.h"
#include "schedule/instruction_builder.h"
#include "schedule/region.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/norms/fusion.h"
#include "weights/norm_terms.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

/// A loop that does nothing but such a norm.
struct NormLoop {
  /// Matrices of one type, or else a decoder's float32 stream and its result in bfloat16, which has its
  /// range.
  View x;
  View y;
  bool is_centered = false;
  double epsilon = 0;
  std::optional<Weight> gain;
  std::optional<Weight> bias;
  std::optional<Instruction> watch;
};

/// Takes a loop apart, from its store back to its load.
class NormMatcher {
 public:
  NormMatcher(const Fused& loop, const Schedule& schedule) : loop_(loop), schedule_(schedule) {}

  std::optional<NormLoop> match() {
    if (loop_.reduced_rank != 1 || loop_.stores.size() != 1 || loop_.stores[0].per_row ||
        !loop_.shape.back().is_constant())
      return std::nullopt;
    int value = source(loop_.stores[0].value);
    value = without(Fn::add, value, found_.bias);
    value = without(Fn::mul, value, found_.gain);
    if (!is(value, Fn::mul)) return std::nullopt;
    const int deviation = operand(value, 0);
    const int scale = operand(value, 1);
    if (!is(scale, Fn::rsqrt) || !is(operand(scale, 0), Fn::add)) return std::nullopt;
    const Instruction& epsilon = at(operand(operand(scale, 0), 1));
    const int square = averaged(operand(operand(scale, 0), 0));
    if (epsilon.kind != Kind::literal || !is(square, Fn::mul) || at(square).dtype != DType::f32 ||
        at(square).operands != std::vector{deviation, deviation})
      return std::nullopt;
    found_.epsilon = epsilon.value.to_doubles()[0];
    found_.is_centered = is(deviation, Fn::sub) && averaged(operand(deviation, 1)) == operand(deviation, 0);

    const Instruction& load = at(source(found_.is_centered ? operand(deviation, 0) : deviation));
    if (!is_plain_load(load)) return std::nullopt;
    const std::optional<View> x = as_rows(load.view);
    const std::optional<View> y = as_rows(loop_.stores[0].view);
    if (!x || !y) return std::nullopt;
    const bool narrows = x->dtype == DType::f32 && y->dtype == DType::bf16 && !found_.watch;
    if (x->dtype != y->dtype && !narrows) return std::nullopt;
    found_.x = *x;
    found_.y = *y;
    return found_;
  }

 private:
  const Instruction& at(int number) const { return loop_.instructions[number]; }
  int operand(int number, int which) const { return at(number).operands[which]; }
  bool is(int number, Fn fn) const {
    return number >= 0 && at(number).kind == Kind::map && at(number).fn == fn;
  }
  static bool is_plain_load(const Instruction& load) {
    return load.kind == Kind::load && reads_of(load).empty();
  }

  static std::optional<View> as_rows(const View& view) {
    return reshaped(view, {product(std::span(view.shape).first(view.rank() - 1)), view.shape.back()});
  }

  /// Looks through one watch, and through casts that round no more than the store does.
  int source(int number) {
    const Instruction& instruction = at(number);
    if (instruction.kind == Kind::watch && !found_.watch) {
      found_.watch = instruction;
    } else if (instruction.kind != Kind::cast || instruction.saturate ||
               (instruction.dtype != DType::f32 && instruction.dtype != loop_.stores[0].view.dtype)) {
      return number;
    }
    return source(instruction.operands[0]);
  }

  /// The operand of a row's mean, or else -1.
  int averaged(int mean) const {
    if (!is(mean, Fn::div)) return -1;
    const Instruction& sum = at(operand(mean, 0));
    const Instruction& count = at(operand(mean, 1));
    const bool is_mean = sum.kind == Kind::reduce && sum.combine == Combine::sum &&
                         count.kind == Kind::literal &&
                         count.value.to_doubles()[0] == static_cast<double>(loop_.shape.back().sample());
    return is_mean ? sum.operands[0] : -1;
  }

  /// Takes off a function of a constant for each column, if the value is one.
  int without(Fn fn, int value, std::optional<Weight>& constant) {
    for (int side = 0; side < 2 && is(value, fn); ++side) {
      const Instruction& load = at(operand(value, side));
      if (!is_plain_load(load) || !schedule_.is_constant(load.view) || !load.view.offset.is_constant())
        continue;
      const View& view = load.view;
      if (std::ranges::count(view.strides, 0) != view.rank() - 1 || view.strides.back() == 0) continue;
      constant = schedule_.weight(
          {view.buffer, view.dtype, {view.shape.back()}, {view.strides.back()}, view.offset});
      return source(operand(value, 1 - side));
    }
    return value;
  }

  const Fused& loop_;
  const Schedule& schedule_;
  NormLoop found_;
};

/// Writes a step's epilogue again. `replace` may add instructions for one, and then gives the last's number.
void rewrite(Step& step, const std::function<std::optional<int>(const Instruction&)>& replace) {
  std::vector<int> numbers;
  for (Instruction& instruction : std::exchange(step.fused.instructions, {})) {
    renumber_reads(instruction, numbers);
    const std::optional<int> replacement = replace(instruction);
    numbers.push_back(replacement ? *replacement : InstructionBuilder(step.fused).append(instruction));
  }
  for (Store& store : step.fused.stores) store.value = numbers[store.value];
  if (!step.extras) return;
  EpilogueExtras extras = *step.extras;
  if (extras.row_moments) extras.row_moments->value = numbers[extras.row_moments->value];
  if (extras.norm) extras.norm->scale = numbers[extras.norm->scale];
  if (extras.norm && extras.norm->mean >= 0) extras.norm->mean = numbers[extras.norm->mean];
  step.extras = std::make_shared<const EpilogueExtras>(std::move(extras));
}

/// The changes to the steps around one norm.
class Folding {
 public:
  Folding(Schedule& schedule, NormLoop norm)
      : schedule_(schedule),
        norm_(std::move(norm)),
        parts_(schedule.add_scratch({DType::f32, {rows(), floor_div(norm_.x.shape[1], moment_columns), 2}},
                                    row_major_order(3))),
        statistics_(schedule.add_scratch({DType::f32, {rows(), 2}}, row_major_order(2))) {
    if (norm_.gain) gain_ = as_unit_gain(*norm_.gain);
  }

  void produce(Step& step, int store, bool keeps_x) {
    InstructionBuilder code(step.fused);
    int x = step.fused.stores[store].value;
    if (norm_.watch) {
      // The norm would have turned an overflow of x into NaN.
      Instruction watch = *norm_.watch;
      watch.dtype = norm_.x.dtype;
      watch.operands = {x, code.literal(DType::f32, largest_value(norm_.x.dtype))};
      watch.nan_counts = true;
      x = step.fused.stores[store].value = code.append(std::move(watch));
    }
    if (stored() == norm_.y) {
      const int wide = code.cast(x, DType::f32);
      const int scaled =
          code.cast(gain_ ? code.map(Fn::mul, {wide, by_column(step, gain_->unit)}) : wide, norm_.y.dtype);
      if (!keeps_x) step.fused.stores.erase(step.fused.stores.begin() + store);
      step.fused.stores.push_back({scaled, as_epilogue_view(step, norm_.y)});
    }
    EpilogueExtras extras = extras_of(step);
    extras.row_moments = {x, parts_};
    step.extras = std::make_shared<const EpilogueExtras>(std::move(extras));
  }

  /// For a step that multiplies the norm's result.
  void multiply(Step& step, bool stores_statistics) {
    step.inputs[0] = reshaped(stored(), step.inputs[0].shape).value();
    const Weight weights = schedule_.weight(transposed(step.inputs[1], std::vector{1, 0}));
    const Weight gains = norm_.is_centered
                             ? times_vector(weights, gain_ ? std::optional(gain_->unit) : std::nullopt)
                             : Weight();
    const Weight biases = norm_.bias ? times_vector(weights, norm_.bias) : Weight();
    RowNorm joined = {
        .parts = parts_, .is_centered = norm_.is_centered, .epsilon = norm_.epsilon, .scale = -1};
    if (gain_) joined.gain = schedule_.add_constant(gain_->factor);
    if (stores_statistics) joined.statistics = statistics_;

    rewrite(step, [&](const Instruction& instruction) -> std::optional<int> {
      if (instruction.kind != Kind::result) return std::nullopt;
      if (joined.scale < 0) std::tie(joined.mean, joined.scale) = statistics(step);
      const auto of_lane = [&](const Weight& all) {
        const bool is_paired = step.fused.is_paired && all.defined();
        return is_paired ? all.strided({all.elements() / 2}, {2}, instruction.lane) : all;
      };
      return applied(step, instruction, {joined.mean, joined.scale}, of_lane(gains), of_lane(biases));
    });
    EpilogueExtras extras = extras_of(step);
    extras.norm = std::move(joined);
    step.extras = std::make_shared<const EpilogueExtras>(std::move(extras));
  }

  /// For a step whose epilogue loads the norm's result.
  void recompute(Step& step) {
    rewrite(step, [&](Instruction load) -> std::optional<int> {
      if (load.kind != Kind::load || load.view.buffer != norm_.y.buffer) return std::nullopt;
      load.view = as_epilogue_view(step, stored());
      return applied(step, load, statistics(step), gain_ ? gain_->unit : Weight(),
                     norm_.bias.value_or(Weight()));
    });
  }

 private:
  const Dim& rows() const { return norm_.x.shape[0]; }
  /// x g.
  const View& stored() const { return gain_ || norm_.x.dtype != norm_.y.dtype ? norm_.y : norm_.x; }

  static int load(Step& step, const View& matrix) {
    InstructionBuilder code(step.fused);
    return code.cast(
        code.append({.kind = Kind::load, .dtype = matrix.dtype, .view = as_epilogue_view(step, matrix)}),
        DType::f32);
  }

  int by_column(Step& step, const Weight& values) {
    return load(
        step, {.buffer = schedule_.add_constant(values).buffer, .dtype = values.dtype(), .strides = {0, 1}});
  }

  /// The mean, or else -1, and the scale.
  std::pair<int, int> statistics(Step& step) const {
    const auto by_row = [&](int which) {
      return load(step, {.buffer = statistics_.buffer, .strides = {2, 0}, .offset = which});
    };
    return {norm_.is_centered ? by_row(0) : -1, by_row(1)};
  }

  /// (first - mean gains) scale + biases, where an undefined weight is left out.
  int applied(Step& step, const Instruction& first, std::pair<int, int> statistics, const Weight& gains,
              const Weight& biases) {
    InstructionBuilder code(step.fused);
    const auto [mean, scale] = statistics;
    int value = code.append(first);
    if (mean >= 0)
      value = code.map(Fn::sub,
                       {value, gains.defined() ? code.map(Fn::mul, {mean, by_column(step, gains)}) : mean});
    value = code.map(Fn::mul, {value, scale});
    if (biases.defined()) value = code.map(Fn::add, {value, by_column(step, biases)});
    // It is held as a float32 whatever its type.
    step.fused.instructions[value].dtype = first.dtype;
    return value;
  }

  Schedule& schedule_;
  NormLoop norm_;
  View parts_;
  View statistics_;
  std::optional<UnitGain> gain_;
};

bool has_fixed_weights(const Step& matmul, const Schedule& schedule) {
  const View& weights = matmul.inputs[1];
  return schedule.is_constant(weights) && is_static(weights.shape) && is_static(weights.strides) &&
         weights.offset.is_constant();
}

/// Whether `y` is the matmul's left operand, and that has no norm yet.
bool has_rows_of(const Step& matmul, const View& y) {
  return !extras_of(matmul).norm && matmul.inputs[0].buffer == y.buffer &&
         as_matrix(matmul, matmul.inputs[0]) == y;
}

bool multiplies(const Step& step, const View& y, const Schedule& schedule) {
  return has_matrix_of_results(step) && std::holds_alternative<op::MatMul>(step.op.value()) &&
         has_fixed_weights(step, schedule) && has_rows_of(step, y);
}

bool loads_in_epilogue(const Step& step, const View& y) {
  return has_matrix_of_results(step) &&
         std::ranges::any_of(step.fused.instructions, [&](const Instruction& load) {
           return load.kind == Kind::load && load.view.buffer == y.buffer && reads_of(load).empty() &&
                  as_matrix(step, load.view) == y;
         });
}

/// The microseconds that the pass takes, less those that the epilogues grow by. Each instruction in an
/// epilogue is paid for, so only a norm of up to a few million elements gains.
double saving(const NormLoop& norm, bool stores_twice, std::span<const Step* const> multipliers) {
  const auto millions = [&](const Dim& columns) {
    return static_cast<double>((norm.x.shape[0] * columns).sample()) / 1e6;
  };
  const double size = millions(norm.x.shape[1]);
  double saved = 1.6 + (stores_twice ? 0.18 : 0.48) * size - std::min(0.3 + 0.7 * size, 1.0);
  for (const Step* step : multipliers) {
    // An epilogue with an activation is no longer hidden under the next tile's mainloop.
    const bool is_long = cost_of(step->fused).instructions_per_point > 8;
    saved -= 0.2 + (is_long ? 0.3 : 0.13) * (norm.is_centered ? 1 : 0.6) * millions(step->inputs[1].shape[1]);
  }
  return saved;
}

/// Whether x times the gain keeps its digits. One huge gain would push the others' products towards float16's
/// subnormals. Ask this last, since a plan that has read its weights serves no others.
bool has_even_gain(const NormLoop& norm, const Schedule& schedule) {
  constexpr double widest_spread = 64;
  if (!norm.gain || norm.y.dtype != DType::f16) return true;
  schedule.has_read_weights = true;
  std::vector<double> sizes = norm.gain->read().to_doubles();
  for (double& size : sizes) size = std::isfinite(size) ? std::abs(size) : 0;
  std::ranges::sort(sizes);
  return sizes.back() <= widest_spread * sizes[sizes.size() / 2];
}

/// As `folded`, for an RMSNorm of the few rows of a decoding step, whose weights may be encoded. There a
/// pass costs only its launch.
std::map<int, Step> folded_in_decoding(const NormLoop& norm, const NormFusion& fusion, const Dataflow& flow) {
  constexpr std::int64_t most_rows = 32;
  constexpr std::int64_t longest_row = 8192;
  // Products by smaller weights keep one plan for any number of rows.
  constexpr std::int64_t fewest_weights = 4 << 20;
  constexpr double saved_microseconds = 1;
  Schedule& schedule = fusion.schedule;
  const std::int64_t length = norm.x.shape[1].sample();
  const std::vector<int>& writers = flow.writers(norm.x.buffer);
  const std::vector<int>& readers = flow.readers(norm.y.buffer);
  if (norm.x.shape[0].sample() > most_rows || norm.is_centered || norm.bias || length > longest_row ||
      length % (2 * moment_columns) != 0 || writers.size() != 1 || readers.size() != 1 ||
      schedule.buffers[norm.y.buffer].kind != Buffer::Kind::scratch ||
      flow.writers(norm.y.buffer).size() != 1)
    return {};
  Step first = schedule.steps[writers[0]];
  Step second = schedule.steps[readers[0]];
  const auto is_large_product = [&](const Step& step) {
    return step.op && std::holds_alternative<op::MatMul>(*step.op) && has_fixed_weights(step, schedule) &&
           step.inputs[1].rank() == 2 &&
           (result_shape(step.fused).back() * step.inputs[0].shape.back()).sample() >= fewest_weights;
  };
  if (!is_large_product(first) || !is_large_product(second) || extras_of(first).takes_results() ||
      !has_rows_of(second, norm.y))
    return {};
  const std::optional<int> store = whole_store_of(first, norm.x);
  if (!store || decide_less(most_rows, norm.x.shape[0])) return {};

  Folding folding(schedule, norm);
  folding.produce(first, *store, /*keeps_x=*/true);
  folding.multiply(second, /*stores_statistics=*/false);
  const auto keeps_pace = [&](const Step& step) {
    return runs_within(fusion, step, modelled_microseconds(fusion, step) + saved_microseconds);
  };
  if (!keeps_pace(first) || !keeps_pace(second) || !has_even_gain(norm, schedule)) return {};
  return {{writers[0], std::move(first)}, {readers[0], std::move(second)}};
}

/// The steps that change, by their positions. Empty if the norm is to stay.
std::map<int, Step> folded(const NormLoop& norm, const NormFusion& fusion, const Dataflow& flow) {
  Schedule& schedule = fusion.schedule;
  // With fewer rows, the GEMMs are bound by their weights and have other kernels.
  constexpr std::int64_t fewest_rows = 64;
  // A thread joins a row's parts from its registers.
  constexpr std::int64_t longest_row = 2048;
  const auto is_scratch = [&](const View& view) {
    return schedule.buffers[view.buffer].kind == Buffer::Kind::scratch;
  };
  const std::int64_t length = norm.x.shape[1].sample();
  if (norm.x.shape[0].sample() < fewest_rows) return folded_in_decoding(norm, fusion, flow);
  if (length % (2 * moment_columns) != 0 || length > longest_row || !is_scratch(norm.y) ||
      flow.writers(norm.y.buffer).size() != 1)
    return {};
  const std::vector<int>& writers = flow.writers(norm.x.buffer);
  const auto producer = std::ranges::find_if(writers, [&](int writer) {
    return store_of(schedule.steps[writer], norm.x) && !extras_of(schedule.steps[writer]).takes_results();
  });
  if (producer == writers.end()) return {};

  // A step that reads the result twice is listed twice, and keeps the norm.
  const std::vector<int>& readers = flow.readers(norm.y.buffer);
  if (readers.empty() || std::ranges::adjacent_find(readers) != readers.end()) return {};
  std::vector<const Step*> multipliers;
  std::set<int> adders;
  for (const int reader : readers) {
    const Step& step = schedule.steps[reader];
    if (multiplies(step, norm.y, schedule)) {
      multipliers.push_back(&step);
    } else if (reader != readers[0] && loads_in_epilogue(step, norm.y)) {
      adders.insert(reader);
    } else {
      return {};
    }
  }
  const bool keeps_x = !is_scratch(norm.x) || flow.readers(norm.x.buffer).size() > 1;
  double saved = saving(norm, norm.gain && keeps_x, multipliers);
  if (saved <= 0) return {};

  Folding folding(schedule, norm);
  std::map<int, Step> changed;
  Step& first = changed[*producer] = schedule.steps[*producer];
  folding.produce(first, store_of(first, norm.x).value(), keeps_x);
  for (const int reader : readers) {
    Step& step = changed[reader] = schedule.steps[reader];
    if (adders.contains(reader)) {
      folding.recompute(step);
    } else {
      folding.multiply(step, reader == readers[0] && !adders.empty());
    }
  }
  // No library does extras, and one wins a step now and then.
  constexpr double lost_share = 0.025;
  for (const auto& [position, step] : changed) {
    const double microseconds = modelled_microseconds(fusion, step);
    if (!runs_within(fusion, step, microseconds + saved)) return {};
    if (step.extras && !schedule.steps[position].extras && fusion.has_library(step))
      saved -= lost_share * microseconds;
  }
  return saved > 0 && has_even_gain(norm, schedule) ? changed : std::map<int, Step>();
}

}  // namespace

void fold_row_norms(const NormFusion& fusion) {
  Schedule& schedule = fusion.schedule;
  // What is asked of it stays true as the norms are folded in their order.
  const Dataflow flow(schedule);
  const ReservedSteps reserved(fusion);
  std::set<int> gone;
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    const std::optional<NormLoop> norm = step.op ? std::nullopt : NormMatcher(step.fused, schedule).match();
    if (!norm || reserved.contains(i)) continue;
    std::map<int, Step> changed = folded(*norm, fusion, flow);
    const auto is_reserved = [&](const auto& entry) { return reserved.contains(entry.first); };
    if (changed.empty() || std::ranges::any_of(changed, is_reserved)) continue;
    changed.at(flow.readers(norm->y.buffer)[0]).name += ", " + step.name;
    for (auto& [position, replacement] : changed) schedule.steps[position] = std::move(replacement);
    gone.insert(i);
  }
  erase_steps(schedule, gone);
}

}  // namespace ingot::gpu
