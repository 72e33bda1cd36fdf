#include "targets/gpu/tuning/tuner.h"

#include "fixtures.h"
#include "ref/evaluate.h"
#include "targets/gpu/gpu_target.h"

namespace ingot::testing {
namespace {

/// A chain of products with weights of one shape, whose middle layers are equal steps.
std::shared_ptr<Graph> layers(int count) {
  auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  Value x = graph->add_input({DType::f32, {20, 32}}, "x");
  for (int i = 0; i < count; ++i) {
    b.set_origin(std::make_shared<const std::string>(text("layer{}", i)));
    x = b.max(b.matmul(x, b.constant(random_tensor(DType::f32, {32, 32}, i, 0.3))), 0.0);
  }
  graph->set_outputs({x});
  graph->tidy();
  return graph;
}

TEST(Tuner, EqualStepsAreTunedOnceAndRemembered) {
  const EmptyCache cache;
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.time_candidates = true; });
  Options options = options_for(first_gpu_target());
  options.tune = Tune::quick;
  const Compiled cold(layers(6), options);
  const std::filesystem::directory_iterator choices(cache.folder / "choices");
  EXPECT_EQ(std::distance(begin(choices), end(choices)), 3) << "the first layer, the last, and those between";
  const std::vector<Tensor> inputs = {random_tensor(DType::f32, {20, 32}, 9)};
  EXPECT_LT(relative_error(cold.run(inputs)[0], ref::evaluate(*cold.graph, inputs)[0]), 1e-5);

  std::filesystem::remove_all(cache.folder / "kernels");
  const Compiled warm(layers(6), options);
  EXPECT_LT(warm.counters.kernels_compiled, cold.counters.kernels_compiled) << "only the winners are built";
  EXPECT_TRUE(same_bits(warm.run(inputs), cold.run(inputs)));
}

TEST(Tuner, AContenderWithWrongResultsIsDropped) {
  const auto schedule_of = [](Fn fn) {
    Graph graph;
    graph.set_outputs({Builder(graph).map(fn, graph.add_input({DType::f32, {300}}, "x"))});
    graph.tidy();
    return make_schedule(graph);
  };
  Counters counters;
  const std::unique_ptr<Target> target = open_gpu_target(options_for(first_gpu_target()), counters);
  gpu::Session& session = *static_cast<gpu::GpuTarget&>(*target).session();
  Schedule schedule = schedule_of(Fn::neg);
  const auto contender = [&](const std::string& name, Fn fn) {
    const std::vector<gpu::Launch> launches =
        gpu::loop_launches(schedule_of(fn).steps.at(0).fused, schedule, session.chip());
    return gpu::Contender{
        .name = name, .microseconds = 100, .launches = gpu::make_ready(launches, session.kernels)};
  };
  const gpu::Contender reference = contender("reference", Fn::neg);
  const std::vector<gpu::Contender> contenders = {contender("wrong", Fn::abs), contender("right", Fn::neg)};
  const CapturedLog log;
  gpu::Tuner tuner(session, schedule);
  EXPECT_EQ(tuner.fastest(schedule.steps[0], contenders, reference), &contenders[1]);
  EXPECT_EQ(tuner.fastest(schedule.steps[0], std::span(contenders).first(1), reference), nullptr);
  EXPECT_CONTAINS(log.lines, "wrong is dropped");
}

}  // namespace
}  // namespace ingot::testing
