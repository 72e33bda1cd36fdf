#include <gtest/gtest.h>
#include <omp.h>

#include <cstdlib>
#include <thread>

#include "base/format.h"
#include "ingot/error.h"
#include "runtime/counting_target.h"
#include "runtime/models.h"

namespace ingot::testing {
namespace {

Model negation() { return model_of({vector_input("x")}, {"y"}, {node("Neg", {"x"}, "y")}); }
Model lookup() {
  return model_of({vector_input("x"), vector_input("i", DType::i64)}, {"picked"},
                  {node("Gather", {"x", "i"}, "picked")});
}

/// Adds table[turn] to a sum, `trips` times or while the sum is below `end`, and scans the sum.
Model accumulation(bool is_counted) {
  const ModelGraph body =
      graph_of({{"turn"}, {"go"}, {"sum"}}, {is_counted ? "go" : "more", "next", "next"},
               {node("Gather", {"table", "turn"}, "term"), node("Add", {"sum", "term"}, "next"),
                node("Less", {"next", "end"}, "more")});
  Model model = model_of({vector_input("table"), scalar_input("end", DType::f32)}, {"total", "sums"},
                         {{"loop",
                           "",
                           "Loop",
                           {"trips", "", "zero"},
                           {"total", "sums"},
                           {{"body", std::make_shared<const ModelGraph>(body)}}}});
  model.graph.initializers = {{"zero", scalar(0, DType::f32)}, {"trips", scalar(200)}};
  return model;
}

template <class E>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was thrown";
}

class Runtime : public ::testing::Test {
 protected:
  Program compiled(Model model, const Options& options = {}) {
    return compile_counting(device, std::move(model), options);
  }

  std::shared_ptr<CountingDevice> device = std::make_shared<CountingDevice>();
};

TEST_F(Runtime, SmallHostTensorsShareOneTransferEachWay) {
  constexpr int count = 32;
  Model model = model_of({}, {}, {});
  Inputs inputs;
  for (int i = 0; i < count; ++i) {
    model.graph.inputs.push_back(vector_input(text("x{}", i)));
    model.graph.nodes.push_back(node("Neg", {text("x{}", i)}, text("y{}", i)));
    model.graph.outputs.push_back({text("y{}", i)});
    inputs[text("x{}", i)] = row(Doubles(i + 1, i));
  }
  for (const bool coalesce : {true, false}) {
    const Program program = compiled(model, {.coalesce_io = coalesce});
    device->downloads = 0;
    const Outputs outputs = program.run(inputs);
    EXPECT_EQ(program.stats().at("uploads"), coalesce ? 1 : count);
    EXPECT_EQ(device->downloads, coalesce ? 1 : count);
    for (int i = 0; i < count; ++i) {
      EXPECT_EQ(output(outputs, i).memory(), Memory::host);
      EXPECT_EQ(output(outputs, i).to_doubles(), Doubles(i + 1, -i));
    }
  }
}

TEST_F(Runtime, DeviceTensorsAreUsedInPlaceOrStaged) {
  const Program program = compiled(negation());
  const Tensor x = device->upload(row({1, 2, 3, 4}));
  EXPECT_FALSE(output(program.run({{"x", x}})).on_host());
  EXPECT_EQ(output(program.run({{"x", x.strided({2}, {1}, 1)}})).to_doubles(), (Doubles{-2, -3}));
  EXPECT_EQ(output(program.run({{"x", x.strided({2}, {-3}, 3)}})).to_doubles(), (Doubles{-4, -1}));
  EXPECT_EQ(program.stats().at("uploads"), 0);
}

TEST_F(Runtime, AHostTargetGivesResultsBackToTheInputsDevice) {
  const Tensor y = output(compile(negation(), {.target = "ref"}).run({{"x", device->upload(row({1, 2}))}}));
  EXPECT_EQ(y.device(), device);
  EXPECT_EQ(y.to_doubles(), (Doubles{-1, -2}));
}

TEST_F(Runtime, BuffersMayOverlapInputsAndOutputsShareNothing) {
  const Program program = compiled(
      model_of({vector_input("x")}, {"y", "same", "again"},
               {node("Neg", {"x"}, "y"), node("Identity", {"x"}, "same"), node("Identity", {"y"}, "again")}));
  for (const bool on_device : {false, true}) {
    const auto placed = [&](const Doubles& values) {
      return on_device ? device->upload(row(values)) : row(values);
    };
    const Tensor x = placed({1, 2});
    const Outputs fresh = program.run({{"x", x}});
    EXPECT_NE(output(fresh, 1).data(), x.data());
    EXPECT_NE(output(fresh, 2).data(), output(fresh, 0).data());

    const Tensor wide = placed({9, 9, 9, 9});
    const Outputs outputs = program.run({{"x", x}}, {.out = {{"y", x}, {"same", wide.strided({2}, {2})}}});
    EXPECT_EQ(x.to_doubles(), (Doubles{-1, -2}));
    EXPECT_EQ(wide.to_doubles(), (Doubles{1, 9, 2, 9}));
    EXPECT_EQ(output(outputs, 2).to_doubles(), (Doubles{-1, -2}));
  }
}

TEST_F(Runtime, ErrorsSayWhatWasExpectedAndWhatCame) {
  const Program program = compiled(negation(), {.input_shapes = {{"x", {2}}}});
  const auto error = [&](const Inputs& inputs, const RunOptions& options = {}) {
    return message_of<InputError>([&] { program.run(inputs, options); });
  };
  const Inputs good = {{"x", row({1, 2})}};
  EXPECT_EQ(error({}), "input 'x' must be float32[2], but is missing");
  EXPECT_EQ(error({{"z", row({1, 2})}}), "the model has no input 'z'; its inputs are 'x'");
  EXPECT_EQ(error({{"x", row({1})}}),
            "input 'x' must be float32[2], but is float32[1]: axis 0 has size 1, not 2");
  EXPECT_EQ(error({{"x", std::vector<Tensor>()}}), "input 'x' must be float32[2], but is a sequence");
  EXPECT_EQ(error(good, {.out = {{"y", row({1})}}}),
            "output 'y' is float32[2], but its buffer is float32[1]");
  EXPECT_EQ(error(good, {.out = {{"y", row({1}).strided({2}, {0})}}}),
            "the buffer for output 'y' repeats or interleaves its elements along axis 0");
  EXPECT_EQ(message_of<OptionError>([&] { compiled(negation(), {.symbol_sizes = {{"n", 2}}}); }),
            "the inputs have no symbolic size 'n'; they have none");
}

TEST_F(Runtime, AStreamIsNotWaitedForAndItsFaultSurfacesLater) {
  const Program program = compiled(lookup());
  const Inputs good = {{"x", device->upload(row({5, 6}))}, {"i", row({1}, DType::i64)}};
  Inputs bad = good;
  bad["i"] = row({2}, DType::i64);
  device->waits = 0;
  program.run(bad, {.stream = 7});
  EXPECT_EQ(device->waits, 0);
  std::thread([&] { EXPECT_NO_THROW(program.run(good)); }).join();
  EXPECT_EQ(message_of<InputError>([&] { program.run(good); }),
            "in an earlier request, node 'picked': the index 2 is out of range for an axis of size 2");
  EXPECT_EQ(output(program.run(good)).to_doubles(), Doubles{6});
}

TEST_F(Runtime, ARequestThatFailsLeavesNoFaultForTheNext) {
  const Program program = compiled(lookup());
  EXPECT_THROW(
      program.run({{"x", row({5})}, {"i", row({1}, DType::i64)}}, {.out = {{"picked", row({0, 0})}}}),
      InputError);
  EXPECT_EQ(output(program.run({{"x", row({5})}, {"i", row({0}, DType::i64)}})).to_doubles(), Doubles{5});
}

TEST_F(Runtime, AShapeInAHostInputIsReadWithoutTheDevice) {
  const Program program =
      compiled(model_of({vector_input("x"), {"shape", DType::i64, {{DeclaredDim{2}}}}}, {"y"},
                        {node("Reshape", {"x", "shape"}, "r"), node("Neg", {"r"}, "y")}));
  const Inputs inputs = {{"x", device->upload(row({1, 2, 3, 4, 5, 6}))}, {"shape", row({3, 2}, DType::i64)}};
  device->waits = 0;
  EXPECT_EQ(output(program.run(inputs, {.stream = 7})).shape(), (Extents{3, 2}));
  EXPECT_EQ(device->waits, 0);
  EXPECT_EQ(device->stages_run, 1);
}

TEST_F(Runtime, ACountedLoopNeverWaitsAndRunsManyTurnsAtOnce) {
  const Program program = compiled(accumulation(/*is_counted=*/true));
  const Inputs inputs = {{"table", device->upload(row(Doubles(200, 2)))}, {"end", scalar(0, DType::f32)}};
  device->waits = 0;
  const Outputs outputs = program.run(inputs, {.stream = 7});
  EXPECT_EQ(device->waits, 0);
  EXPECT_LT(device->stages_run, 30);
  Doubles sums;
  for (int turn = 1; turn <= 200; ++turn) sums.push_back(2 * turn);
  EXPECT_EQ(output(outputs, 1).to_doubles(), sums);
}

TEST_F(Runtime, GuardedTurnsStopWhereSingleOnesWouldAndMeetNoFault) {
  const Program program = compiled(accumulation(/*is_counted=*/false));
  for (const int turns : {1, 2, 63, 64, 65, 128, 150, 195, 200}) {
    // The table ends with the last turn, so any later one that did anything would be out of range.
    const Inputs inputs = {{"table", row(Doubles(turns, 1))},
                           {"end", scalar(turns == 200 ? 1000 : turns, DType::f32)}};
    program.run(inputs);
    device->waits = 0;
    const Outputs outputs = program.run(inputs);
    EXPECT_LT(device->waits, 20) << turns;
    Doubles sums;
    for (int turn = 1; turn <= turns; ++turn) sums.push_back(turn);
    EXPECT_EQ(output(outputs, 0).to_doubles(), Doubles{sums.back()});
    EXPECT_EQ(output(outputs, 1).to_doubles(), sums);
  }
  EXPECT_THROW(program.run({{"table", row({1, 1})}, {"end", scalar(3, DType::f32)}}), InputError);
}

TEST_F(Runtime, ASmallBranchNeedsNoVisitToTheHost) {
  const auto side = [](const char* op_type) {
    return std::make_shared<const ModelGraph>(graph_of({}, {op_type}, {node(op_type, {"x"}, op_type)}));
  };
  const Program program = compiled(model_of(
      {vector_input("x"), scalar_input("c", DType::boolean)}, {"y"},
      {{"if", "", "If", {"c"}, {"y"}, {{"then_branch", side("Neg")}, {"else_branch", side("Relu")}}}}));
  for (const bool c : {true, false}) {
    const Inputs inputs = {{"x", row({-1, 2})}, {"c", device->upload(scalar(c ? 1 : 0, DType::boolean))}};
    device->waits = 0;
    const Outputs outputs = program.run(inputs, {.stream = 7});
    EXPECT_EQ(device->waits, 0);
    EXPECT_EQ(output(outputs).to_doubles(), (c ? Doubles{1, -2} : Doubles{0, 2}));
  }
}

TEST_F(Runtime, EachRangeOfSizesHasItsOwnPlanOnAGpu) {
  Model model = model_of({{"x", DType::f32, {{DeclaredDim(), DeclaredDim{1}}}}}, {"y"},
                         {node("MatMul", {"x", "w"}, "y")});
  model.graph.initializers["w"] = Tensor::zeros(DType::f32, {1, 1024});
  const Program program = compiled(model);
  for (const auto& [rows, plans] :
       {std::pair(511, 1), {512, 2}, {2047, 2}, {2048, 3}, {1 << 20, 3}, {1, 3}}) {
    program.warmup({{"x", {rows, 1}}});
    EXPECT_EQ(program.stats().at("plans"), plans) << rows;
  }
}

TEST_F(Runtime, AProfileCountsEveryRunOfAStage) {
  const Program program = compiled(accumulation(/*is_counted=*/true));
  const Inputs inputs = {{"table", row(Doubles(200, 2))}, {"end", scalar(0, DType::f32)}};
  program.run(inputs);
  const int runs = device->stages_run;
  double milliseconds = 0;
  for (const StepProfile& step : program.profile(inputs)) milliseconds += step.milliseconds;
  EXPECT_EQ(milliseconds, runs);
}

TEST_F(Runtime, RunningOutOfMemoryLeavesTheProgramUsable) {
  const Program program = compiled(negation(), {.memory_limit = 1});
  device->is_full = true;
  EXPECT_THROW(program.run({{"x", row({1})}}), OutOfMemoryError);
  device->is_full = false;
  EXPECT_EQ(output(program.run({{"x", row({1})}})).to_doubles(), Doubles{-1});
}

TEST_F(Runtime, RequestsPastTheMemoryLimitWaitTheirTurn) {
  constexpr int threads = 5;
  const Program program = compiled(negation(), {.memory_limit = 2500});
  const Inputs inputs = {{"x", row({1})}};
  program.run(inputs);
  // Two requests fit. They hold their shares until all the others have had to wait.
  std::atomic<int> running = 0;
  device->on_run = [&] {
    EXPECT_LE(++running, 2);
    while (program.stats().at("waits") < threads - 2 && !HasFailure()) std::this_thread::yield();
    --running;
  };
  std::vector<std::jthread> clients;
  for (int i = 0; i < threads; ++i) clients.emplace_back([&] { program.run(inputs); });
  clients.clear();
  EXPECT_EQ(device->stages_run, threads + 1);
}

TEST_F(Runtime, AnInterruptedRequestGivesUpItsPlaceInLine) {
  const Program program = compiled(negation(), {.memory_limit = 1});
  const Inputs inputs = {{"x", row({1})}};
  std::atomic<bool> holds_memory = false;
  std::atomic<bool> may_finish = false;
  device->on_run = [&] {
    holds_memory = true;
    while (!may_finish) std::this_thread::yield();
  };
  const std::jthread first([&] { program.run(inputs); });
  while (!holds_memory) std::this_thread::yield();
  struct Stop {};
  EXPECT_THROW(program.run(inputs, {.check_interrupt = [] { throw Stop(); }}), Stop);
  may_finish = true;
  EXPECT_EQ(output(program.run(inputs)).to_doubles(), Doubles{-1});
}

TEST_F(Runtime, TheThreadCountHoldsOnlyDuringTheCall) {
  const int before = omp_get_max_threads();
  int during = 0;
  device->on_run = [&] { during = omp_get_max_threads(); };
  compiled(negation(), {.threads = before + 2}).run({{"x", row({1})}});
  EXPECT_EQ(during, before + 2);
  EXPECT_EQ(omp_get_max_threads(), before);
}

TEST_F(Runtime, ManyThreadsShareAProgram) {
  constexpr int threads = 8;
  const int requests = std::getenv("INGOT_TEST_SLOW") != nullptr ? 12500 : 100;
  const Program program = compiled(model_of({vector_input("x")}, {"y"}, {node("NonZero", {"x"}, "y")}));
  std::vector<std::jthread> clients;
  for (int thread = 0; thread < threads; ++thread) {
    clients.emplace_back([&program, requests, thread] {
      for (int request = 0; request < requests; ++request) {
        Doubles x(1 + (thread + request) % 7);
        Doubles places;
        for (int i = request % 3; i < std::ssize(x); i += 2) {
          x[i] = 1;
          places.push_back(i);
        }
        ASSERT_EQ(output(program.run({{"x", row(x)}})).to_doubles(), places);
      }
    });
  }
  clients.clear();
  EXPECT_LE(program.stats().at("plans"), 6);
}

}  // namespace
}  // namespace ingot::testing
