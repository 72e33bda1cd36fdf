// Whole Programs on a GPU, or else on the simulator.
#include <gtest/gtest.h>
#include <malloc.h>

#include <cstdlib>
#include <list>
#include <set>
#include <thread>
#include <utility>

#include "ingot/error.h"
#include "runtime/models.h"
#include "runtime/saved_program.h"
#include "support/targets.h"
#include "targets/gpu/device/gpu_device.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

class Serving : public ::testing::Test {
 protected:
  Options options = options_for(available_gpu_targets().front());
  const std::shared_ptr<Device> device = open_device(options.target);
  gpu::GpuDevice& gpu = static_cast<gpu::GpuDevice&>(*device);
};

/// Adds its largest running sum to x, in steps that need scratch.
Model plus_total() {
  Model model = model_of({vector_input("x")}, {"y"},
                         {node("CumSum", {"x", "axis"}, "sums"), node("ReduceMax", {"sums"}, "total"),
                          node("Add", {"x", "total"}, "y")});
  model.graph.initializers["axis"] = scalar(0);
  return model;
}

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

TEST_F(Serving, EightThreadsGetRightAnswersInFlatMemory) {
  constexpr int threads = 8;
  const bool is_slow = std::getenv("INGOT_TEST_SLOW") != nullptr;
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.isolate_buffers = false; });
  const Program program = compile(plus_total(), options);
  // Host inputs, device inputs, and device inputs on a stream of the caller's take turns.
  const auto serve = [&](int thread, int requests, Stream own) {
    for (int request = 0; request < requests; ++request) {
      const int length = 1 + (thread + request) % 7;
      const double value = thread * 1000 + request % 1000;
      Tensor x = row(Doubles(length, value));
      RunOptions run;
      if (request % 3 == 2) run.stream = own;
      if (request % 3 > 0) {
        const Tensor placed = device->allocate(x.dtype(), x.shape(), Memory::device, own);
        device->copy(std::exchange(x, placed), placed, own);
        device->synchronize(own);
      }
      const Outputs outputs = program.run({{"x", x}}, run);
      device->synchronize(own);
      ASSERT_EQ(output(outputs).to_doubles(), Doubles(length, value * (length + 1)));
    }
  };
  std::list<gpu::OwnedStream> streams;
  while (streams.size() < threads) streams.emplace_back(gpu.driver());
  const auto serve_all = [&](int requests) {
    std::vector<std::jthread> clients;
    for (const Stream own : streams) clients.emplace_back(serve, clients.size(), requests, own);
  };
  serve_all(is_slow ? 2500 : 60);
  EXPECT_LE(program.stats().at("lowerings"), 2);
  if (!is_slow) return;
  const std::int64_t before = heap_bytes();
  serve_all(12500);
  EXPECT_LT(heap_bytes() - before, 2 << 20) << "the smallest leak in each request would be 3 MB";
}

TEST_F(Serving, EightStatesOnEightThreadsEachKeepTheirOwnSums) {
  // `sums` is updated in place, and `count` is replaced whole.
  const auto fixed = [](std::string name, DType dtype, const Extents& shape) {
    ValueInfo info = {std::move(name), dtype, std::vector<DeclaredDim>()};
    for (const std::int64_t size : shape) info.shape->push_back({size});
    return info;
  };
  const Model model =
      model_of({fixed("row", DType::i64, {1, 1}), fixed("x", DType::f32, {1}), fixed("sums", DType::f32, {3}),
                fixed("count", DType::f32, {1})},
               {"y", "new_sums", "new_count"},
               {node("GatherND", {"sums", "row"}, "old"), node("Add", {"old", "x"}, "total"),
                node("ScatterND", {"sums", "row", "total"}, "new_sums"),
                node("Add", {"count", "x"}, "new_count"), node("Add", {"new_sums", "count"}, "y")});
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.isolate_buffers = false; });
  options.state = {{"sums", "new_sums"}};
  const Program in_place = compile(model, options);
  options.state["count"] = "new_count";
  const Program swapping = compile(model, options);
  const int steps = std::getenv("INGOT_TEST_SLOW") != nullptr ? 3000 : 40;
  const auto placed = [&](const Tensor& tensor) {
    Tensor there = device->allocate(tensor.dtype(), tensor.shape(), Memory::device, 0);
    copy(tensor, there);
    return there;
  };

  // Prepared submits, queued runs, runs that wait and faults take turns.
  const auto serve = [&](int thread) {
    const bool swaps = thread % 2 == 0;
    const Program& program = swaps ? swapping : in_place;
    const gpu::OwnedStream stream(gpu.driver());
    const State state = program.new_state();
    const double x = thread + 1;
    Inputs good = {{"row", placed(scalar(1).reshaped({1, 1}))}, {"x", placed(row({x}))}};
    if (!swaps) good["count"] = placed(row({0}));
    Inputs bad = good;
    bad["row"] = placed(scalar(7).reshaped({1, 1}));
    const Request request = program.prepare(good, {}, state);
    for (int step = 0; step < steps; ++step) {
      if (step % 10 == 9) {
        EXPECT_THROW(program.prepare(bad, {}, state).submit(stream).wait(), InputError);
      }
      Outputs outputs;
      if (step % 5 < 3) {
        request.submit(stream);
        outputs = request.outputs();
      } else {
        outputs = program.run(
            good, {.stream = step % 5 == 3 ? std::optional<Stream>(stream) : std::nullopt, .state = state});
      }
      const double count = swaps ? step * x : 0;
      ASSERT_EQ(output(outputs).to_doubles(), (Doubles{count, count + (step + 1) * x, count}));
    }
  };
  std::vector<std::jthread> clients;
  for (int thread = 0; thread < 8; ++thread) clients.emplace_back(serve, thread);
}

/// Leaves NaNs in the blocks that the next request's small tensors and staging will be given.
void poison_idle_blocks(gpu::GpuDevice& device) {
  std::vector<Tensor> blocks;
  for (int i = 0; i < 16; ++i) {
    const Tensor& block = blocks.emplace_back(
        device.allocate(DType::u8, {512}, i % 2 == 0 ? Memory::device : Memory::pinned, 0));
    device.driver().fill(block.data(), 0xff, block.bytes(), 0);
  }
  device.synchronize(0);
}

TEST_F(Serving, FromPoisonedMemoryEveryRequestHasTheSameBitsHoweverItTravels) {
  const gpu::SettingsOverride poisons_scratch(
      [](gpu::Settings& settings) { settings.isolate_buffers = true; });
  const std::vector<DeclaredDim> rows = {{{}, "batch"}, {2}};
  Model model = model_of({{"x", DType::f32, rows}, {"z", DType::f32, rows}}, {"y", "sum"},
                         {node("Add", {"x", "z"}, "sum"), node("CumSum", {"sum", "axis"}, "running"),
                          node("Mul", {"running", "z"}, "y")});
  model.graph.initializers["axis"] = scalar(1);
  const Tensor x = row({1, 2, 3, 4, 5, 6}).reshaped({3, 2});
  const Tensor z = row({1, -1, 2, -2, 3, -3}).reshaped({3, 2});
  const auto placed = [&](const Tensor& tensor, bool on_device) {
    const Tensor there = on_device ? device->allocate(DType::f32, {3, 2}, Memory::device, 0) : tensor;
    if (on_device) copy(tensor, there);
    return there;
  };
  for (int way = 0; way < 2 * 2 * 2 * 3; ++way) {
    options.coalesce_io = way % 2 == 1;
    options.batch_buckets.assign(way / 2 % 2, 4);
    options.replay = way / 4 % 2 == 1 ? Replay::all : Replay::off;
    const Inputs inputs = {{"x", placed(x, way / 8 > 0)}, {"z", placed(z, way / 8 > 1)}};
    const Program program = compile(model, options);
    for (int request = 0; request < 3; ++request) {
      poison_idle_blocks(gpu);
      const Outputs outputs = program.run(inputs);
      EXPECT_EQ(output(outputs, 0).to_doubles(), (Doubles{2, -3, 10, -14, 24, -33})) << way;
      EXPECT_EQ(output(outputs, 1).to_doubles(), (Doubles{2, 1, 5, 2, 8, 3})) << way;
    }
    EXPECT_EQ(program.stats().at("padded"), 3 * std::ssize(options.batch_buckets));
    EXPECT_EQ(program.stats().at("replays"), options.replay == Replay::all ? 2 : 0);
  }
}

TEST_F(Serving, RequestsInFlightTogetherGetStreamsOfTheirOwn) {
  const gpu::StreamPool::Loan alone(gpu.streams());
  const gpu::StreamPool::Loan second(gpu.streams());
  const Stream third = gpu::StreamPool::Loan(gpu.streams()).stream();
  EXPECT_EQ(alone.stream(), 0);
  EXPECT_EQ(std::set({alone.stream(), second.stream(), third}).size(), 3);
  EXPECT_EQ(gpu::StreamPool::Loan(gpu.streams()).stream(), third);
}

TEST_F(Serving, RunningOutOfDeviceMemoryLeavesTheProgramUsable) {
  Model model = model_of({vector_input("x"), {"shape", DType::i64, {{DeclaredDim{2}}}}}, {"y"},
                         {node("Expand", {"x", "shape"}, "y")});
  const Program program = compile(model, options);
  const auto repeated = [&](double rows) {
    return output(program.run({{"x", row({1, 2})}, {"shape", row({rows, 2}, DType::i64)}})).to_doubles();
  };
  for (int round = 0; round < 2; ++round) {
    EXPECT_THROW(repeated(1e11), OutOfMemoryError);
    EXPECT_EQ(repeated(2), (Doubles{1, 2, 1, 2}));
  }
}

TEST_F(Serving, ASavedDefaultIsResolvedAfreshAndASavedOptionIsKept) {
  const Model model = model_of({{"x", DType::f32, {{DeclaredDim{1}}}}}, {"y"}, {node("Neg", {"x"}, "y")});
  for (const std::optional<Replay> replay : {std::optional<Replay>(), std::optional(Replay::all)}) {
    const std::string saved = compile(model, {.target = "cuda:sm_90", .replay = replay}).serialize();
    Options elsewhere = runtime::decode(saved, "the data").options;
    elsewhere.target = "hip";
    EXPECT_EQ(describe_settings(elsewhere).at(0).value, replay ? "all" : "off");

    const gpu::SettingsOverride as_on_rocm([](gpu::Settings& settings) { settings.replay = Replay::off; });
    const Program loaded = deserialize(saved, options.target);
    EXPECT_EQ(output(loaded.run({{"x", row({3})}})).to_doubles(), Doubles{-3});
    EXPECT_EQ(loaded.stats().at("replays"), replay ? 1 : 0);
  }
}

}  // namespace
}  // namespace ingot::testing
