#include "targets/gpu/gpu_target.h"

#include <algorithm>
#include <chrono>
#include <sstream>
#include <utility>

#include "base/files.h"
#include "base/log.h"
#include "schedule/bags.h"
#include "targets/gpu/execution/executable.h"
#include "targets/gpu/providers/matrix/gemm.h"
#include "targets/gpu/providers/norms/fusion.h"
#include "targets/gpu/providers/recurrent/recurrent.h"
#include "targets/gpu/tuning/directions.h"
#include "targets/gpu/tuning/prefetches.h"
#include "targets/gpu/tuning/select_kernels.h"

namespace ingot::gpu {
namespace {

constexpr std::string_view kernel_prefix = "kernels/";
constexpr std::string_view choice_prefix = "choices/";

std::string figures_key(const Chip& chip) { return "chips/" + chip.architecture; }

bool allows_native_kernels(const Options& options) {
  return options.kernels.empty() || std::ranges::count(options.kernels, KernelFamily::native) > 0;
}

std::string list_choices(const Schedule& schedule, const std::vector<StepPlan>& plans) {
  std::string lines;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    lines += text("{}: {} runs as {}\n", i, describe(schedule.steps[i]), plans[i].candidate);
  }
  return lines;
}

}  // namespace

GpuTarget::GpuTarget(const std::shared_ptr<GpuDevice>& device, const Options& options, Counters& counters)
    : session_(std::make_shared<Session>(device->platform(), device->driver().toolchain(), device, options,
                                         counters)) {}

GpuTarget::GpuTarget(std::string platform, std::shared_ptr<const Toolchain> toolchain, const Options& options,
                     Counters& counters)
    : session_(
          std::make_shared<Session>(std::move(platform), std::move(toolchain), nullptr, options, counters)) {}

std::string GpuTarget::description() const {
  if (session_->device) return session_->device->driver().device_name();
  return text("{} (no device)", session_->chip().architecture);
}

std::optional<OptimizeGoals> GpuTarget::goals() const {
  OptimizeGoals goals;
  goals.matrix_alignment = 16;
  goals.fp8_products = session_->chip().fp8_tensor_cores;
  goals.fp8_is_fnuz = session_->chip().fp8_tensor_cores && session_->chip().fp8_is_fnuz;
  goals.fp8_attention = session_->chip().fp8_attention && allows_native_kernels(session_->options);
  goals.split_masks = true;
  goals.paired_columns = true;
  goals.mirrored_loads = true;
  goals.joins_bags = true;
  goals.border_tables = true;
  goals.beside_eight_bits = DType::f16;
  return goals;
}

bool GpuTarget::takes_recurrent(const op::Recurrent& layer, const TensorType& state) const {
  return has_recurrent_kernel(layer, state, session_->chip());
}

std::unique_ptr<Executable> GpuTarget::compile(std::shared_ptr<const Graph> graph) {
  auto last = std::chrono::steady_clock::now();
  const auto lap = [&] {
    const auto start = std::exchange(last, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last - start).count();
  };
  auto schedule = std::make_unique<Schedule>(make_schedule(*graph, /*pairs_columns=*/true));
  put_bags_together(*schedule);
  if (session_->chip().interleaves_codes) interleave_codes(*schedule);
  fuse_norms({*schedule, session_->chip(), session_->options, session_->providers});
  const std::vector<Weight> weights = weights_of(*graph);
  graph.reset();
  const double scheduling = lap();

  const std::filesystem::path& dump = session_->options.dump;
  const int number = schedules_dumped_++;
  if (!dump.empty()) write_file(dump / text("schedule-{}.txt", number), to_string(*schedule));
  std::vector<StepPlan> plans = select_kernels(*schedule, *session_);
  alternate_directions(*schedule, plans);
  prefetch_later_weights(*schedule, plans);
  if (!dump.empty()) write_file(dump / text("choices-{}.txt", number), list_choices(*schedule, plans));
  const double choosing = lap();

  const std::size_t steps = plans.size();
  auto executable = make_executable(session_, std::move(schedule), std::move(plans), weights);
  log_at(LogLevel::info,
         "{} steps: scheduled in {:.3f} s, kernels chosen and built in {:.3f} s, weights sent in {:.3f} s",
         steps, scheduling, choosing, lap());
  return executable;
}

CacheEntries GpuTarget::cache_entries() const {
  CacheEntries entries;
  for (auto& [key, code] : session_->kernels.codes())
    entries[text("{}{}", kernel_prefix, key)] = std::move(code);
  for (const auto& [key, winner] : session_->winners) entries[text("{}{}", choice_prefix, key)] = winner;
  const Chip& chip = session_->chip();
  entries[figures_key(chip)] = text("{} {} {}", chip.sms, chip.flops_per_second, chip.bytes_per_second);
  return entries;
}

void GpuTarget::preload(const CacheEntries& entries) {
  for (const auto& [key, contents] : entries) {
    if (key.starts_with(kernel_prefix))
      session_->kernels.keep_code(key.substr(kernel_prefix.size()), contents);
    if (key.starts_with(choice_prefix)) session_->winners[key.substr(choice_prefix.size())] = contents;
  }
  Chip saved = session_->chip();
  if (!entries.contains(figures_key(saved)) || session_->kernels.toolchain().can_compile()) return;
  std::istringstream figures(entries.at(figures_key(saved)));
  if (figures >> saved.sms >> saved.flops_per_second >> saved.bytes_per_second && saved.sms > 0)
    session_->planned_chip = saved;
}

}  // namespace ingot::gpu
