#include <bit>
#include <thread>

#include "fixtures.h"
#include "ref/evaluate.h"
#include "targets/gpu/execution/executable.h"
#include "targets/gpu/gpu_target.h"

namespace ingot::testing {
namespace {

Options with_replay(Replay replay) {
  Options options = options_for(first_gpu_target());
  options.replay = replay;
  return options;
}

std::vector<Tensor> input_of(std::int64_t rows, std::uint64_t seed) {
  return {random_tensor(DType::f32, {rows, 24}, seed)};
}

void expect_right(const std::vector<Tensor>& outputs, const Graph& graph, const std::vector<Tensor>& inputs,
                  Bindings bindings = {}) {
  const std::vector<Tensor> expected = ref::evaluate(graph, inputs, bindings);
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_LT(relative_error(outputs[i], expected[i]), 1e-4) << "output " << i;
}

TEST(Executable, ReplayWithMovingBuffersEqualsEagerBitForBit) {
  for (const bool isolate : {false, true}) {
    const gpu::SettingsOverride override(
        [&](gpu::Settings& settings) { settings.isolate_buffers = isolate; });
    const Compiled eager(branching_graph(false), with_replay(Replay::off));
    const Compiled replayed(eager.graph, with_replay(Replay::all));
    // These take the blocks that the last run freed, so that the next one's are elsewhere.
    std::vector<Tensor> squatters;
    for (int turn = 0; turn < 8; ++turn) {
      const std::vector<Tensor> inputs = input_of(10, turn);
      const std::vector<Tensor> outputs = replayed.run(inputs);
      EXPECT_TRUE(same_bits(outputs, eager.run(inputs))) << "turn " << turn;
      expect_right(outputs, *eager.graph, inputs);
      squatters.push_back(
          eager.target->device()->allocate(DType::f32, {turn % 2 == 0 ? 240 : 1}, Memory::device, 0));
    }
    EXPECT_EQ(replayed.counters.replays, 8);
    EXPECT_EQ(replayed.counters.launches, 0);
    EXPECT_EQ(eager.counters.replays, 0);
  }
}

TEST(Executable, TheFirstRequestEqualsLaterOnes) {
  for (const bool symbolic : {false, true}) {
    const Compiled compiled(branching_graph(symbolic), with_replay(Replay::all));
    const std::vector<Tensor> first = compiled.run(input_of(10, 1));
    for (int turn = 0; turn < 3; ++turn) EXPECT_TRUE(same_bits(compiled.run(input_of(10, 1)), first));
    expect_right(first, *compiled.graph, input_of(10, 1), compiled.graph->symbols()->samples());
  }
}

TEST(Executable, ANewShapeRunsEagerlyAndIsRecordedWhenItRecurs) {
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.isolate_buffers = false; });
  const Compiled compiled(branching_graph(true), with_replay(Replay::all));
  const auto replays_after = [&](std::int64_t rows) {
    const std::vector<std::int64_t> bindings = {rows};
    for (const Guard& guard : compiled.graph->symbols()->guards())
      EXPECT_TRUE(guard.holds(bindings)) << to_string(guard);
    expect_right(compiled.run(input_of(rows, rows), bindings), *compiled.graph, input_of(rows, rows),
                 bindings);
    return compiled.counters.replays.load();
  };
  EXPECT_EQ(replays_after(12), 0);
  EXPECT_EQ(replays_after(11), 0);
  EXPECT_EQ(replays_after(12), 1);
  EXPECT_EQ(replays_after(11), 2);
  EXPECT_EQ(replays_after(12), 3);
  EXPECT_EQ(replays_after(300), 3) << "scratch has to grow";
  EXPECT_EQ(replays_after(200), 3);
  EXPECT_EQ(replays_after(200), 4);
}

TEST(Executable, ScratchThatDoesNotFitIsAnErrorForThatRequestAlone) {
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.isolate_buffers = false; });
  const Compiled compiled(branching_graph(true), with_replay(Replay::all));
  const Tensor untouched = compiled.target->device()->allocate(DType::f32, {1}, Memory::device, 0);
  const std::vector<Tensor> tensors(2, untouched);
  const std::vector<std::int64_t> rows = {std::int64_t{1} << 40};
  EXPECT_THROW(compiled.executable->run({std::span(tensors).first(1), tensors, rows}), OutOfMemoryError);
  expect_right(compiled.run(input_of(10, 1)), *compiled.graph, input_of(10, 1),
               compiled.graph->symbols()->samples());
}

TEST(Executable, AFaultNamesItsNodeAndIsThenForgotten) {
  auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  const Value indices = graph->add_input({DType::i64, {2}}, "indices");
  b.set_origin(std::make_shared<const std::string>("lookup"));
  graph->set_outputs(
      {b.gather(b.constant(random_tensor(DType::f32, {5, 3}, 1)), b.checked_index(indices, 5), 0)});
  graph->tidy();
  const Compiled compiled(graph, with_replay(Replay::all));
  const auto pair = [](std::int64_t second) {
    return std::vector{Tensor::from_integers(DType::i64, {2}, std::array<std::int64_t, 2>{0, second})};
  };
  EXPECT_CONTAINS(message_of<InputError>([&] { compiled.run(pair(5)); }), "lookup");
  expect_right(compiled.run(pair(4)), *graph, pair(4));
}

TEST(Executable, RandomNumbersAdvanceWithEachReplay) {
  auto graph = std::make_shared<Graph>();
  graph->set_outputs({Builder(*graph).emit(op::Random{{50}, 7}, {})});
  graph->tidy();
  const Compiled compiled(graph, with_replay(Replay::all));
  for (int run = 0; run < 3; ++run)
    EXPECT_TRUE(same_bits(compiled.run({}), ref::evaluate(*graph, {}, {}, run))) << "run " << run;
}

TEST(Executable, ThreadsOnTheirOwnStreamsOrOnOneGetRightAnswers) {
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.isolate_buffers = false; });
  const Compiled compiled(branching_graph(false), with_replay(Replay::all));
  auto& device = static_cast<gpu::GpuDevice&>(*compiled.target->device());
  const auto serve = [&](int thread) {
    const gpu::OwnedStream own(device.driver());
    const Stream stream = thread % 2 == 0 ? Stream{own} : 0;
    const auto allocate = [&](const Extents& shape) {
      return device.allocate(DType::f32, shape, Memory::device, stream);
    };
    for (int turn = 0; turn < 20; ++turn) {
      const std::vector<Tensor> inputs = {allocate({10, 24})};
      const std::vector<Tensor> outputs = {allocate({10, 24}), allocate({1, 1})};
      const std::vector<Tensor> given = input_of(10, thread * 100 + turn);
      device.copy(given[0], inputs[0], stream);
      compiled.executable->run({inputs, outputs, {}, stream});
      EXPECT_LT(relative_error(outputs[0].to_host(), ref::evaluate(*compiled.graph, given)[0]), 1e-5);
    }
  };
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 6; ++thread) threads.emplace_back(serve, thread);
}

TEST(Executable, ProfileTimesEachStepAndComputesTheOutputs) {
  const Compiled compiled(branching_graph(false), with_replay(Replay::all));
  const auto allocate = [&](const Extents& shape) {
    return compiled.target->device()->allocate(DType::f32, shape, Memory::device, 0);
  };
  const std::vector<Tensor> inputs = {allocate({10, 24})};
  const std::vector<Tensor> outputs = {allocate({10, 24}), allocate({1, 1})};
  copy(input_of(10, 1)[0], inputs[0]);
  const std::vector<StepProfile> steps = compiled.executable->profile({inputs, outputs});
  EXPECT_EQ(steps.size(), make_schedule(*compiled.graph).steps.size());
  for (const StepProfile& step : steps) EXPECT_GT(step.milliseconds, 0) << step.kernel;
  expect_right({outputs[0].to_host(), outputs[1].to_host()}, *compiled.graph, input_of(10, 1));
}

/// Runs y = -x twice, on an x that a library call fills with bytes of 0x3f when it runs eagerly, and that
/// `recorded` is left to fill otherwise. Expects the right answer both times, and returns how often a
/// recording was launched.
std::int64_t replays_with(std::optional<double> tolerance,
                          const std::function<void(gpu::Driver&, void*, Stream)>& recorded) {
  const gpu::SettingsOverride override([&](gpu::Settings& settings) { settings.verify_replay = tolerance; });
  Counters counters;
  const std::unique_ptr<Target> target = open_gpu_target(with_replay(Replay::all), counters);
  const std::shared_ptr<gpu::Session>& session = static_cast<gpu::GpuTarget&>(*target).session();
  gpu::Driver& driver = session->device->driver();
  Graph graph;
  graph.set_outputs({Builder(graph).map(Fn::neg, graph.add_input({DType::f32, {4}}, "x"))});
  graph.tidy();
  auto schedule = std::make_unique<Schedule>(make_schedule(graph));
  const int x = reads_of(schedule->steps.at(0)).at(0)->buffer;
  schedule->buffers[x].kind = Buffer::Kind::scratch;
  std::vector<gpu::Launch> launches =
      gpu::loop_launches(schedule->steps[0].fused, *schedule, session->chip());
  launches.insert(launches.begin(),
                  gpu::LibraryCall{"planted", {x}, [&](gpu::Addresses addresses, Bindings, Stream stream) {
                                     void* data = gpu::at_address(addresses[x]);
                                     stream == 0 ? driver.fill(data, 0x3f, 16, stream)
                                                 : recorded(driver, data, stream);
                                   }});
  const auto executable = gpu::make_executable(session, std::move(schedule),
                                               {{"planted", gpu::make_ready(launches, session->kernels)}});
  for (int turn = 0; turn < 2; ++turn) {
    const Tensor y = run_on_gpu(*target, *executable, graph, {Tensor::zeros(DType::f32, {4})}).at(0);
    for (const double value : y.to_doubles())
      EXPECT_NEAR(value, -std::bit_cast<float>(0x3f3f3f3f), tolerance.value_or(0));
  }
  return counters.replays;
}

TEST(Executable, VerifyingCatchesAFaultInARecordingAndStillGivesTheRightAnswer) {
  const auto slightly_off = [](gpu::Driver& driver, void* data, Stream stream) {
    driver.fill(data, 0x3f, 16, stream);
    driver.fill(static_cast<char*>(data) + 8, 0x40, 1, stream);
  };
  const CapturedLog log;
  EXPECT_EQ(replays_with(1e-3, slightly_off), 3);
  EXPECT_EQ(log.lines.find("replay has failed"), std::string::npos);
  EXPECT_EQ(replays_with(0, slightly_off), 1);
  EXPECT_CONTAINS(log.lines, "output 0, float32[4], element 2");
  EXPECT_EQ(replays_with(1e-3, [](gpu::Driver&, void*, Stream) {}), 1)
      << "a recording that leaves scratch unwritten";
}

TEST(Executable, AFailedRecordingFallsBackToEagerRuns) {
  const CapturedLog log;
  EXPECT_EQ(replays_with(std::nullopt,
                         [](gpu::Driver&, void*, Stream) { throw DeviceError("not while recording"); }),
            0);
  EXPECT_CONTAINS(log.lines, "launched one by one: not while recording");
}

TEST(Executable, DefaultsComeFromThePlatformUnlessTheOptionsSay) {
  EXPECT_EQ(gpu::resolve_settings("cuda", {}).replay, Replay::all);
  EXPECT_EQ(gpu::resolve_settings("hip", {}).replay, Replay::off);
  EXPECT_EQ(gpu::resolve_settings("cuda", with_replay(Replay::off)).replay, Replay::off);
  EXPECT_EQ(gpu::resolve_settings("hip", with_replay(Replay::all)).replay, Replay::all);
}

}  // namespace
}  // namespace ingot::testing
