// Times candidates as a plan would run them: replayed back to back, after the cache has been flushed, on
// noise of the step's own shapes. A candidate must also agree with a portable one, so a wrong kernel cannot
// win.

#include "targets/gpu/tuning/tuner.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "base/check.h"
#include "base/elements.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "ir/attention.h"
#include "ir/matmul.h"
#include "ir/random.h"
#include "schedule/blocked.h"
#include "schedule/epilogue_extras.h"
#include "targets/gpu/codegen/point_code.h"
#include "targets/gpu/codegen/tile.h"
#include "targets/gpu/device/staged_transfer.h"
#include "targets/gpu/tuning/ranking.h"

namespace ingot::gpu {
namespace {

/// More than one kernel can have faults and alarms, since a step holds a few dozen nodes.
constexpr std::int64_t most_fault_words = 1024;

/// A library costs time to load on every compile, so it has to win by more than the timing's noise.
constexpr double vendor_handicap = 1.03;

bool calls_library(const Contender& contender) {
  return !std::ranges::all_of(contender.launches, &ReadyLaunch::kernel);
}

/// Enough launches in one replay for its own start to matter little.
int repeats_for(double microseconds) {
  return static_cast<int>(std::clamp(200 / std::max(microseconds, 1.0), 2.0, 16.0));
}

/// How far apart two right ways of running the step can be, in the Euclidean norm.
double tolerance_for(const Step& step, bool allow_tf32) {
  double tolerance = allow_tf32 ? 5e-3 : 1e-4;
  for (const auto& views : {reads_of(step), writes_of(step)}) {
    for (const View* view : views) {
      // Tensor cores add products of 8-bit floats with about as many bits as a float16 has.
      if (view->dtype == DType::f16 || (is_float(view->dtype) && bits_of(view->dtype) == 8))
        tolerance = std::max(tolerance, 5e-3);
      if (view->dtype == DType::bf16) tolerance = std::max(tolerance, 3e-2);
    }
  }
  for (const View* view : writes_of(step)) {
    // Sums in another order may round a few of these to a neighbour that is far away.
    if (bits_of(view->dtype) <= 8) tolerance = std::max(tolerance, 5e-2);
  }
  // One way rounds attention's weights to 8 bits too.
  if (step.op && std::holds_alternative<op::Attention>(*step.op) && size_of(step.inputs[0].dtype) == 1)
    tolerance += 5e-2;
  // And one rounds the activations to fp8 by blocks.
  const WeightEncoding* encoding = step.op ? weight_encoding(*step.op) : nullptr;
  if (encoding != nullptr && encoding->rounds_activations && encoding->group_n > 1) tolerance += 5e-2;
  for (const Step& part : step.parts) tolerance = std::max(tolerance, tolerance_for(part, allow_tf32));
  return tolerance;
}

double distance(const std::vector<double>& actual, const std::vector<double>& expected) {
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isfinite(expected[i])) norm += expected[i] * expected[i];
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
  }
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace

bool can_be_timed(const Step& step) {
  if (!step.parts.empty()) return std::ranges::all_of(step.parts, can_be_timed);
  // An index that comes from noise could point anywhere.
  const std::vector<bool> is_data = following_data(step.fused);
  for (const Instruction& instruction : step.fused.instructions) {
    if (instruction.index >= 0 && is_data[instruction.index]) return false;
  }
  if (step.op && std::holds_alternative<op::Recurrent>(*step.op)) {
    // A short sample would favour the kernel that starts soonest.
    constexpr std::int64_t fewest_telling_steps = 16;
    const Dim& steps = step.inputs[0].shape[0];
    return steps.is_constant() || steps.sample() >= fewest_telling_steps;
  }
  return !step.op ||
         !(std::holds_alternative<op::EmbeddingBag>(*step.op) ||
           std::holds_alternative<op::Scatter>(*step.op) || std::holds_alternative<op::Update>(*step.op) ||
           std::holds_alternative<op::PagedAttention>(*step.op) ||
           std::holds_alternative<op::Nms>(*step.op) || blocked::takes(*step.op));
}

std::string tuning_form(const Step& step, const Schedule& schedule) {
  if (!step.parts.empty()) {
    std::string forms;
    for (const Step& part : step.parts) forms += tuning_form(part, schedule);
    return forms;
  }
  // An offset matters only through the alignment that it leaves.
  constexpr std::int64_t offset_period = 16;
  static const Origin nameless = std::make_shared<const std::string>();
  Step form = step;
  form.name.clear();
  for (Instruction& instruction : form.fused.instructions) {
    instruction.origin = nameless;
    instruction.seed = 0;
    if (is_scaling(form.fused, instruction))
      form.fused.instructions[instruction.operands[1]].value = Tensor::zeros(DType::f32, {});
  }
  std::vector<View*> views = form.fused.views();
  for (View& view : form.inputs) views.push_back(&view);
  for (View& view : form.outputs) views.push_back(&view);
  std::string kinds;
  for (View* view : views) {
    if (view->buffer >= 0) kinds += to_string(static_cast<int>(schedule.buffers[view->buffer].kind));
    if (!is_static(view->shape)) kinds += to_string(samples(view->shape));
    view->buffer = std::min(view->buffer, 0);
    view->offset = view->offset.sample() % offset_period;
  }
  return to_string(form) + kinds;
}

/// The buffers for one step's contenders.
class Tuner::Trial {
 public:
  Trial(Tuner& tuner, const Step& step) : tuner_(tuner), driver_(tuner.device_.driver()) {
    const Bindings samples = tuner.schedule_.symbols->samples();
    placement_ = {std::vector<std::uintptr_t>(tuner.schedule_.buffers.size()),
                  {samples.begin(), samples.end()},
                  address_of(tuner.state_)};
    for (const View* view : reads_of(step)) {
      if (tuner.schedule_.is_constant(*view) || memory_.contains(view->buffer)) continue;
      tuner.fill_with_noise(view->dtype, place(view->buffer));
    }
    if (step.op && std::holds_alternative<op::GroupedMatMul>(*step.op)) {
      routes_ = step.inputs.back().buffer;
      matrices_ = step.inputs[1].shape[0].sample();
      draw_routes(place(routes_), 0);
    }
    if (step.op && std::holds_alternative<op::Attention>(*step.op)) clear_block_map(step);
    for (const View* view : writes_of(step)) written_.emplace(view->buffer, view->dtype);
    // Each tiling shares a row's moments among its parts in its own way.
    if (step.extras && step.extras->row_moments) written_.erase(step.extras->row_moments->parts.buffer);
    for (const auto& [buffer, dtype] : written_) place(buffer);
  }

  /// Runs the contender once, and returns parts of each buffer that the step writes.
  std::vector<double> results(const Contender& contender) {
    for (const auto& [buffer, dtype] : written_) tuner_.fill_with_noise(dtype, memory_.at(buffer));
    run_once(contender);
    std::vector<double> values;
    for (const auto& [buffer, dtype] : written_) read_parts(dtype, memory_.at(buffer), values);
    return values;
  }

  /// Whether a NaN in the first element of `operand` reaches the same results both ways.
  bool spreads_nan_alike(const View& operand, const Contender& contender, const Contender& reference) {
    const Tensor& memory = memory_.at(operand.buffer);
    const auto size = static_cast<std::int64_t>(size_of(operand.dtype));
    driver_.fill(memory.data_as<char>() + operand.offset.sample() * size, 0xff, size, tuner_.stream_);
    const auto is_nan = [](double value) { return std::isnan(value); };
    const bool is_alike = std::ranges::equal(results(contender), results(reference), {}, is_nan, is_nan);
    tuner_.fill_with_noise(operand.dtype, memory);
    return is_alike;
  }

  double microseconds(const Contender& contender, int repeats) {
    // A library may set itself up on its first call, which it cannot do during graph capture.
    if (calls_library(contender)) run_once(contender);
    place_all(contender);
    std::vector<Placement> placements(repeats, placement_);
    std::vector<Tensor> copies =
        tuner_.weights_are_cold_ ? give_own_weights(contender, placements) : std::vector<Tensor>();
    // Each repeat reads other matrices, as each layer would.
    for (int repeat = 1; routes_ >= 0 && repeat < repeats; ++repeat) {
      draw_routes(copies.emplace_back(allocate_for(routes_)), repeat);
      placements[repeat].addresses[routes_] = reinterpret_cast<std::uintptr_t>(copies.back().data());
    }
    std::vector<BoundLaunch> launches;
    for (const Placement& placement : placements) {
      for (const ReadyLaunch& launch : contender.launches) launches.emplace_back(launch, placement);
    }
    return time_in_order(driver_, launches, tuner_.stream_, tuner_.session_.uses_pdl(),
                         [&] { tuner_.evict_cache(); }) /
           repeats;
  }

 private:
  const Buffer& buffer_at(int number) const { return tuner_.schedule_.buffers[number]; }

  /// A map of noise would not be true of the mask. Zeros tell every kernel alike to pass the mask by.
  void clear_block_map(const Step& step) {
    const AttentionExtras<View> extras = extras_of(std::get<op::Attention>(step.op.value()), step.inputs);
    if (!extras.block_map || tuner_.schedule_.is_constant(extras.mask.value())) return;
    const Tensor& map = place(extras.block_map->buffer);
    driver_.fill(map.data(), 0, map.bytes(), tuner_.stream_);
  }

  /// Noise would name matrices that do not exist.
  void draw_routes(const Tensor& bytes, int draw) const {
    std::vector<std::int64_t> indices(bytes.bytes() / sizeof(std::int64_t));
    for (std::int64_t i = 0; i < std::ssize(indices); ++i)
      indices[i] = static_cast<std::int64_t>(random_unit(2, draw, i) * static_cast<double>(matrices_));
    driver_.copy(indices.data(), bytes.data(), bytes.bytes(), CopyDirection::to_device, tuner_.stream_);
  }

  void run_once(const Contender& contender) {
    place_all(contender);
    for (const ReadyLaunch& launch : contender.launches)
      BoundLaunch(launch, placement_).launch(driver_, tuner_.stream_, false);
  }

  Tensor allocate_for(int buffer) const {
    return tuner_.device_.allocate(DType::u8, {buffer_at(buffer).bytes.sample()}, Memory::device,
                                   tuner_.stream_);
  }

  const Tensor& place(int buffer) {
    Tensor& memory = memory_[buffer];
    if (!memory.defined()) memory = allocate_for(buffer);
    placement_.addresses[buffer] = reinterpret_cast<std::uintptr_t>(memory.data());
    return memory;
  }

  /// Constants are the real ones, since a candidate's own may hold offsets.
  void place_all(const Contender& contender) {
    for (const ReadyLaunch& launch : contender.launches) {
      for (const int buffer : launch.buffers()) {
        if (memory_.contains(buffer)) continue;
        const Tensor& memory = place(buffer);
        if (buffer_at(buffer).kind == Buffer::Kind::counters)
          driver_.fill(memory.data(), 0, memory.bytes(), tuner_.stream_);
        if (buffer_at(buffer).kind == Buffer::Kind::constant)
          send_staged(tuner_.device_, {{buffer_at(buffer).value.read(), memory.data_as<char>()}},
                      tuner_.stream_);
      }
    }
  }

  /// Points each placement at a copy of the constants, so that no repeat finds them in the cache. Those too
  /// large for it need no copy.
  std::vector<Tensor> give_own_weights(const Contender& contender, std::vector<Placement>& placements) {
    std::set<int> constants;
    for (const ReadyLaunch& launch : contender.launches) {
      for (const int buffer : launch.buffers()) {
        const bool fits_cache = buffer_at(buffer).bytes.sample() < driver_.cache_bytes();
        if (buffer_at(buffer).kind == Buffer::Kind::constant && fits_cache) constants.insert(buffer);
      }
    }
    std::vector<Tensor> copies;
    for (Placement& placement : std::span(placements).subspan(1)) {
      for (const int buffer : constants) {
        const Tensor& copy = copies.emplace_back(allocate_for(buffer));
        tuner_.device_.copy(memory_.at(buffer), copy, tuner_.stream_);
        placement.addresses[buffer] = reinterpret_cast<std::uintptr_t>(copy.data());
      }
    }
    return copies;
  }

  /// A small buffer is read whole, and a large one in windows from its first element to its last.
  void read_parts(DType dtype, const Tensor& memory, std::vector<double>& values) {
    constexpr std::int64_t most_windows = 13;
    constexpr std::int64_t window_elements = 4096;
    const auto element = static_cast<std::int64_t>(size_of(dtype));
    const std::int64_t count = memory.bytes() / element;
    const std::int64_t windows = count > most_windows * window_elements ? most_windows : 1;
    const std::int64_t length = windows > 1 ? window_elements : count;
    const Tensor parts = Tensor::empty(dtype, {windows, length});
    for (std::int64_t i = 0; i < windows; ++i) {
      const std::int64_t first = (count - length) * i / (most_windows - 1);
      driver_.copy(memory.data_as<char>() + first * element, parts.data_as<char>() + i * length * element,
                   length * element, CopyDirection::to_host, tuner_.stream_);
    }
    const std::vector<double> converted = parts.to_doubles();
    values.insert(values.end(), converted.begin(), converted.end());
  }

  Tuner& tuner_;
  Driver& driver_;
  Placement placement_;
  std::map<int, Tensor> memory_;
  std::map<int, DType> written_;
  /// The buffer of a GroupedMatMul's indices, and its number of matrices.
  int routes_ = -1;
  std::int64_t matrices_ = 0;
};

Tuner::Tuner(Session& session, const Schedule& schedule)
    : session_(session),
      schedule_(schedule),
      device_(*session.device),
      stream_(device_.driver()),
      evictor_(device_.reserve(2 * device_.driver().cache_bytes())),
      fault_(device_.reserve(most_fault_words * sizeof(int))),
      state_(device_.reserve(sizeof(RunState))) {
  std::int64_t weight_bytes = 0;
  for (const Step& step : schedule.steps) {
    for (const View* view : reads_of(step)) {
      if (schedule.is_constant(*view)) weight_bytes += schedule.buffers[view->buffer].bytes.sample();
    }
  }
  weights_are_cold_ = weight_bytes > device_.driver().cache_bytes() / 4;
  const RunState state = {.fault = static_cast<int*>(fault_.get())};
  device_.driver().copy(&state, state_.get(), sizeof state, CopyDirection::to_device, stream_);
}

Tuner::~Tuner() {
  noise_.clear();
  device_.release_idle_blocks();
}

void Tuner::fill_with_noise(DType dtype, const Tensor& bytes) {
  // A prime, so that no tile meets the same values as another.
  constexpr std::int64_t period = 32749;
  Tensor& noise = noise_[dtype];
  if (!noise.defined()) {
    // Floats get a deviation of 1.
    const double reach = is_float(dtype) ? std::sqrt(3.0) : 4;
    std::vector<double> values(period);
    for (std::int64_t i = 0; i < period; ++i) values[i] = (2 * random_unit(1, 0, i) - 1) * reach;
    noise = device_.allocate(dtype, {period}, Memory::device, stream_);
    device_.copy(Tensor::from_doubles(dtype, {period}, values), noise, stream_);
  }
  char* first = bytes.data_as<char>();
  for (std::int64_t done = 0; done < bytes.bytes();) {
    const std::int64_t count = std::min(done == 0 ? noise.bytes() : done, bytes.bytes() - done);
    device_.driver().copy(done == 0 ? noise.data() : first, first + done, count, CopyDirection::on_device,
                          stream_);
    done += count;
  }
}

void Tuner::evict_cache() {
  // This also keeps the device busy while the host queues what is to be timed.
  device_.driver().fill(evictor_.get(), 0, 2 * device_.driver().cache_bytes(), stream_);
}

const Contender* Tuner::fastest(const Step& step, std::span<const Contender> contenders,
                                const Contender& reference) {
  poll_interrupt();
  Trial trial(*this, step);
  const std::vector<double> expected = trial.results(reference);
  const double tolerance = tolerance_for(step, session_.options.precision == Precision::tf32);
  // A library's activation may drop a NaN, and with it the sign of an overflow. Its engines differ in that.
  const bool tries_nan = step.op && !std::holds_alternative<op::Attention>(*step.op) &&
                         is_float(step.inputs[0].dtype) && !schedule_.is_constant(step.inputs[0]);
  const auto is_right = [&](const Contender& contender) {
    if (tries_nan && contender.family == KernelFamily::vendor &&
        !trial.spreads_nan_alike(step.inputs[0], contender, reference)) {
      log_at(LogLevel::info, "{}: {} is dropped, since it loses or spreads a NaN", describe(step),
             contender.name);
      return false;
    }
    const double error = &contender == &reference ? 0 : distance(trial.results(contender), expected);
    if (error <= tolerance) return true;
    log_at(LogLevel::warning, "{}: {} is dropped, since its results are {:.2g} away from those of {}",
           describe(step), contender.name, error, reference.name);
    return false;
  };

  // Checking takes longer than timing, so quick tuning checks only those that would win.
  const bool checks_all = session_.options.tune == Tune::exhaustive;
  const int repeats = repeats_for(reference.microseconds);
  std::set<std::size_t> checked;
  const auto score = [&](std::size_t position) -> std::optional<double> {
    const Contender& contender = contenders[position];
    try {
      if (checks_all && checked.insert(position).second && !is_right(contender)) return std::nullopt;
      const double microseconds = trial.microseconds(contender, repeats);
      log_at(LogLevel::debug, "tuning {}: {}: {:.2f} us (modelled {:.2f})", describe(step), contender.name,
             microseconds, contender.microseconds);
      return microseconds * (calls_library(contender) ? vendor_handicap : 1);
    } catch (const Error& error) {
      log_at(LogLevel::warning, "{}: {} is dropped: {}", describe(step), contender.name, error.what());
      // Throws if the failure has left the device unusable.
      device_.synchronize(stream_);
      return std::nullopt;
    }
  };
  for (const std::size_t position : rank_by_timing(contenders.size(), score)) {
    if (checks_all || is_right(contenders[position])) return &contenders[position];
  }
  return nullptr;
}

}  // namespace ingot::gpu
