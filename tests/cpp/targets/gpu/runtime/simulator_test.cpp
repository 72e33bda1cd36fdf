// Kernels with planted mistakes, each of which the simulator must catch.
#include <gtest/gtest.h>

#include <numeric>

#include "ingot/error.h"
#include "support/targets.h"
#include "targets/gpu/gpu_target.h"

namespace ingot::gpu {
namespace {

constexpr int threads = 128;

class Simulator : public ::testing::TestWithParam<const char*> {
 protected:
  /// `body` has `int* data`, `int* shared` with a word for each thread, and `int thread`.
  ReadyLaunch build(const std::string& body) {
    const Kernel kernel = {.name = "planted",
                           .source = R"(#include "kernels/platform.cuh"
                              struct Arguments { RunState* state; char* pointers[1]; };
                              INGOT_KERNEL(128, 1) {
                                pdl_wait();
                                int* data = reinterpret_cast<int*>(args.pointers[0]);
                                int* shared = reinterpret_cast<int*>(shared_memory());
                                const int thread = thread_id();)" +
                                     body + "}",
                           .pointers = {{0, 0}},
                           .grid = [](Bindings) { return Grid{1, 1, 1}; },
                           .threads = threads,
                           .shared_bytes = threads * sizeof(int)};
    return make_ready({kernel}, session_.kernels).at(0);
  }

  Tensor counting(std::int64_t count) {
    std::vector<std::int64_t> values(count);
    std::iota(values.begin(), values.end(), 0);
    Tensor tensor = session_.device->allocate(DType::i32, {count}, Memory::device, 0);
    copy(Tensor::from_integers(DType::i32, {count}, values), tensor);
    return tensor;
  }

  static Placement placed_at(const Tensor& data) { return {{reinterpret_cast<std::uintptr_t>(data.data())}}; }

  std::vector<std::int64_t> run(const std::string& body, std::int64_t count = threads) {
    const Tensor data = counting(count);
    BoundLaunch(build(body), placed_at(data)).launch(driver(), 0, false);
    return data.to_integers();
  }

  static void expect_failure(const std::function<void()>& action, const std::string& cause) {
    try {
      action();
      ADD_FAILURE() << "no error about: " << cause;
    } catch (const DeviceError& error) {
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, cause, error.what());
    }
  }

  static std::vector<std::int64_t> reversed() {
    std::vector<std::int64_t> values(threads);
    std::iota(values.rbegin(), values.rend(), 0);
    return values;
  }

  Driver& driver() { return session_.device->driver(); }

  Counters counters_;
  std::unique_ptr<Target> target_ = testing::open_gpu_target(testing::options_for(GetParam()), counters_);
  Session& session_ = *static_cast<GpuTarget&>(*target_).session();
};

TEST_P(Simulator, CatchesOverruns) {
  expect_failure([&] { run("data[thread] = 1;", threads - 4); }, "past the end of a buffer of 496 bytes");
  expect_failure([&] { run("data[thread] = 1;", threads - 1); },
                 "0 bytes past the end of a buffer of 508 bytes");
  expect_failure([&] { run("data[thread - 1] = 1;"); }, "4 bytes before a buffer");
  expect_failure([&] { run("shared[thread + 1] = 1;"); }, "past the end of a buffer of 512 bytes");
  EXPECT_EQ(run("data[thread] = 1;"), std::vector<std::int64_t>(threads, 1));
}

TEST_P(Simulator, AMissingBarrierGivesAWrongAnswer) {
  EXPECT_EQ(run("shared[thread] = data[thread]; sync_block(); data[thread] = shared[127 - thread];"),
            reversed());
  EXPECT_NE(run("shared[thread] = data[thread]; sync_wave(); data[thread] = shared[127 - thread];"),
            reversed());
}

TEST_P(Simulator, CopiesLandOnlyAtTheirWait) {
  const std::string start = "copy_async<4>(shared + thread, data + thread, true); commit_copies();";
  const std::string use = "sync_block(); data[thread] = shared[127 - thread];";
  EXPECT_EQ(run(start + "wait_for_copies<0>();" + use), reversed());
  EXPECT_EQ(run(start + "wait_for_copies<1>();" + use), std::vector<std::int64_t>(threads, -1));
}

TEST_P(Simulator, CatchesDivergentBarriers) {
  expect_failure([&] { run("if (thread < 64) sync_block();\nelse sync_block();"); }, "diverge at a barrier");
  expect_failure([&] { run("if (thread != 5) data[thread] = shuffle_word(1, 0);"); },
                 "thread 5 has finished");
}

TEST_P(Simulator, CatchesAMisalignedVector) {
  expect_failure(
      [&] { run("struct alignas(16) V { int x[4]; }; if (thread == 1) *(V*)(data + thread) = V{};"); },
      "misaligned");
}

TEST_P(Simulator, ARecordingKeepsAStalePointerUntilItIsUpdated) {
  const ReadyLaunch ready = build("data[thread] = 1;");
  Tensor data = counting(threads);
  Placement placement = placed_at(data);
  BoundLaunch launch(ready, placement);
  const std::unique_ptr<GraphCapture> graph = driver().begin_graph_capture();
  launch.capture(*graph, {}, false);
  graph->finish();
  EXPECT_EQ(data.to_integers()[7], 7) << "graph runs nothing";

  data = counting(threads);
  placement = placed_at(data);
  launch.follow(0);
  expect_failure([&] { graph->launch(0); }, "released buffer");
  graph->update(0, launch.kernel_start());
  graph->launch(0);
  EXPECT_EQ(data.to_integers(), std::vector<std::int64_t>(threads, 1));
}

TEST_P(Simulator, LanesExchangeValues) {
  const std::vector<std::int64_t> got = run(R"(
      const int* all = reinterpret_cast<const int*>(wave_exchange(data + thread, 4));
      const int neighbour = shuffle_word_xor(thread, 1);
      data[thread] = all[(thread + 1) % wave_size] * 1000 + neighbour;)");
  const int wave = driver().chip().wave_size;
  for (int i = 0; i < threads; ++i) EXPECT_EQ(got[i], (i / wave * wave + (i + 1) % wave) * 1000 + (i ^ 1));
}

INSTANTIATE_TEST_SUITE_P(Waves, Simulator, ::testing::Values("sim", "sim:64"));

}  // namespace
}  // namespace ingot::gpu
