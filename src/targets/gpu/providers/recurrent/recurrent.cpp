// Launches kernels/recurrent/recurrent.cuh with the teams that teams.h rates best.
#include "targets/gpu/providers/recurrent/recurrent.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/loops/families.h"
#include "targets/gpu/providers/recurrent/teams.h"

namespace ingot::gpu {
namespace {

using Cell = op::Recurrent::Cell;

constexpr const char* exchange_names[] = {"block", "cluster", "grid"};

/// A `Strided` over three of the view's axes. -1 stands for one that it repeats.
std::string strided(KernelWriter& writer, const View& view, std::initializer_list<int> axes) {
  const std::string pointer = writer.pointer(view);
  std::vector<std::string> strides;
  for (const int axis : axes) strides.push_back(writer.size(axis < 0 ? 0 : view.strides[axis]));
  return text("{{{}, {{{}}}}}", pointer, join(strides));
}

std::string operands_text(KernelWriter& writer, const Step& step) {
  const auto& layer = std::get<op::Recurrent>(*step.op);
  const std::vector<View>& in = step.inputs;
  std::vector<std::string> members = {writer.argument(in[0].shape[0]), writer.argument(in[0].shape[1]),
                                      strided(writer, in[0], {0, 1, 2}), strided(writer, in[1], {0, 1, -1}),
                                      strided(writer, in[2], {0, 1, 2})};
  members.push_back(layer.cell == Cell::lstm  ? strided(writer, in[3], {0, 1, 2})
                    : layer.cell == Cell::gru ? strided(writer, in[3], {0, -1, 1})
                                              : "{}");
  members.push_back(layer.has_lengths ? strided(writer, in.back(), {-1, 0, -1}) : "{}");
  for (const View& output : step.outputs) members.push_back(strided(writer, output, {0, 1, 2}));
  return join(members, ",\n      ");
}

std::string config_text(const Step& step, const RecurrentProblem& problem, const Team& team) {
  constexpr const char* cells[] = {"lstm", "gru", "tanh", "relu"};
  const auto& layer = std::get<op::Recurrent>(*step.op);
  return struct_text("Config", {{"T", problem.dtype},
                                {"Result", layer.result},
                                {"Held", team.uses_mma ? problem.dtype : DType::f32},
                                Setting(text("static constexpr auto cell = recurrent::Cell::{};",
                                             cells[static_cast<int>(layer.cell)])),
                                {"gates", problem.gates},
                                {"hidden", static_cast<int>(problem.hidden)},
                                {"directions", static_cast<int>(problem.directions)},
                                {"is_reversed", layer.is_reversed},
                                {"has_lengths", layer.has_lengths},
                                {"weight_width", vector_width(step.inputs[1], 2, full_width(problem.dtype))},
                                {"blocks", team.blocks},
                                {"units", team.units},
                                {"rows", team.rows},
                                {"threads", team.threads},
                                {"parts", team.parts},
                                {"tiles", team.tiles},
                                {"chunks", team.chunks},
                                {"polled", team.polled},
                                {"pitch", team.pitch},
                                {"sums_pitch", team.sums_pitch}});
}

/// Sets every bit of a vector of words.
std::vector<Launch> fill_launches(const StepRequest& request, const View& words) {
  const std::int64_t ones = -1;
  Fused fill = {
      .shape = words.shape,
      .instructions = {{.dtype = DType::i32, .value = Tensor::from_integers(DType::i32, {}, {&ones, 1})}},
      .stores = {{.view = words}}};
  canonicalize(fill);
  return loop_launches(fill, request.schedule, request.chip);
}

std::vector<Launch> launches_for(const StepRequest& request, const RecurrentProblem& problem,
                                 const Team& team) {
  const Shape& x = request.step.inputs[0].shape;
  const Dim jobs = ceil_div(x[1], team.rows) * problem.directions;
  KernelWriter writer(request.schedule);
  std::vector<Launch> launches;
  std::string includes =
      text("#include \"kernels/recurrent/{}_product.cuh\"\n", team.uses_mma ? "mma" : "simt");
  std::string exchange = "BlockExchange<Config>()";
  if (team.exchange == Exchange::cluster) {
    includes += "#include \"kernels/recurrent/cluster_exchange.cuh\"\n";
    exchange = "ClusterExchange<Config>()";
  } else if (team.exchange == Exchange::grid) {
    const int mailbox_words = team.rows * team.blocks * team.units / (team.uses_mma ? 2 : 1);
    const View mail = request.schedule.add_scratch({DType::i32, {jobs * x[0] * mailbox_words}}, {0});
    launches = fill_launches(request, mail);
    includes += "#include \"kernels/recurrent/grid_exchange.cuh\"\n";
    exchange = text("GridExchange<Config>({}, in.steps)", writer.pointer(mail));
  }
  const std::string operands = operands_text(writer, request.step);
  Kernel kernel =
      writer.finish("recurrent", text(R"({}
{}
INGOT_KERNEL({}, 1) {{
  const recurrent::Operands<Config> in = {{
      {}}};
  recurrent::run<Config, recurrent::{}Product<Config>>(in, recurrent::{});
}}
)",
                                      includes, config_text(request.step, problem, team), team.threads,
                                      operands, team.uses_mma ? "Mma" : "Simt", exchange));
  kernel.threads = team.threads;
  kernel.shared_bytes = team.shared_bytes;
  kernel.cluster = team.exchange == Exchange::cluster ? team.blocks : 1;
  kernel.is_cooperative = team.exchange == Exchange::grid;
  const int resident = kernel.is_cooperative ? request.chip.sms / team.blocks : 0;
  kernel.grid = [jobs, resident, blocks = team.blocks](Bindings bindings) {
    const std::int64_t teams = jobs.evaluate(bindings);
    return Grid{(resident > 0 ? std::min<std::int64_t>(teams, resident) : teams) * blocks, 1, 1};
  };
  launches.emplace_back(std::move(kernel));
  return launches;
}

/// Adds the best few with one kind of exchange.
void add_candidates(const StepRequest& request, Exchange exchange, std::vector<Candidate>& candidates) {
  constexpr std::size_t most = 4;
  constexpr std::int64_t likely_steps = 64;
  const Step& step = request.step;
  const RecurrentProblem problem(std::get<op::Recurrent>(*step.op),
                                 {step.inputs[2].dtype, step.inputs[2].shape});
  const auto steps = static_cast<double>(planned_length(step.inputs[0].shape[0], likely_steps));
  const auto time_of = [&](const Team& team) {
    return team.start_microseconds + steps * team.step_microseconds;
  };
  std::vector<Team> teams = teams_for(problem, exchange, request.chip);
  std::ranges::stable_sort(teams, {}, time_of);
  teams.resize(std::min(teams.size(), most));
  for (const Team& team : teams) {
    candidates.push_back(
        {.name = text("persistent {} of {}x{} units by {} rows on {} threads",
                      exchange_names[static_cast<int>(exchange)], team.blocks, team.units, team.rows,
                      team.threads),
         .family = exchange == Exchange::cluster ? KernelFamily::native : KernelFamily::portable,
         .microseconds = time_of(team),
         .build = [request, problem, team] { return launches_for(request, problem, team); }});
  }
}

}  // namespace

bool has_recurrent_kernel(const op::Recurrent& layer, const TensorType& state, const Chip& chip) {
  const RecurrentProblem problem(layer, state);
  const double looped = looped_step_microseconds(problem, chip);
  return std::ranges::any_of(std::vector{Exchange::block, Exchange::grid}, [&](Exchange exchange) {
    return std::ranges::any_of(teams_for(problem, exchange, chip),
                               [&](const Team& team) { return team.step_microseconds < looped; });
  });
}

std::vector<Candidate> recurrent_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  add_candidates(request, Exchange::block, candidates);
  add_candidates(request, Exchange::grid, candidates);
  return candidates;
}

std::vector<Candidate> clustered_recurrent_candidates(const StepRequest& request) {
  std::vector<Candidate> candidates;
  add_candidates(request, Exchange::cluster, candidates);
  return candidates;
}

}  // namespace ingot::gpu
