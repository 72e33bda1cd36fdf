#include <unistd.h>

#include <algorithm>

#include "fixtures.h"
#include "ref/evaluate.h"
#include "targets/gpu/gpu_target.h"

namespace ingot::testing {
namespace {

/// Offers each GEMM with the next but one. It runs the first `part_count` of them with portable kernels.
class PairProvider final : public gpu::KernelProvider {
 public:
  PairProvider(double microseconds, std::size_t part_count)
      : microseconds_(microseconds), part_count_(part_count) {}

  std::vector<Region> regions(const Dataflow& flow) const override {
    std::vector<Region> all;
    for (int i = 0; i + 2 < std::ssize(flow.schedule().steps); ++i) all.push_back({{i, i + 2}});
    return all;
  }

  std::vector<gpu::Candidate> candidates(const gpu::StepRequest& request) const override {
    if (request.step.parts.empty()) return {};
    const auto build = [request, this] {
      if (part_count_ == 0) throw DeviceError("this kernel does not suit the chip after all");
      std::vector<gpu::Launch> launches;
      for (const Step& part : std::span(request.step.parts).first(part_count_)) {
        const auto own = gpu::matrix_candidates({request.schedule, part, request.chip}).front().build();
        launches.insert(launches.end(), own.begin(), own.end());
      }
      return launches;
    };
    return {{"pair", KernelFamily::native, microseconds_, build}};
  }

 private:
  double microseconds_;
  std::size_t part_count_;
};

class Regions : public ::testing::Test {
 protected:
  /// Two chains of two GEMMs, interleaved.
  Regions() {
    Builder b(*graph);
    std::vector<Value> chains = {graph->add_input({DType::f32, {20, 32}}, "x"),
                                 graph->add_input({DType::f32, {20, 32}}, "y")};
    for (int i = 0; i < 4; ++i) {
      b.set_origin(std::make_shared<const std::string>(text("layer{}", i)));
      chains[i % 2] = b.matmul(chains[i % 2], b.constant(random_tensor(DType::f32, {32, 32}, i, 0.3)));
    }
    graph->set_outputs(chains);
    graph->tidy();
  }

  /// Checks the results, and returns the choices.
  std::string run_with(const PairProvider& provider) {
    options.dump = dump;
    Counters counters;
    const std::unique_ptr<Target> target = open_gpu_target(options, counters);
    static_cast<gpu::GpuTarget&>(*target).session()->providers.push_back(
        std::make_shared<PairProvider>(provider));
    const std::vector<Tensor> inputs = {random_tensor(DType::f32, {20, 32}, 8),
                                        random_tensor(DType::f32, {20, 32}, 9)};
    const std::vector<Tensor> outputs = run_on_gpu(*target, *target->compile(graph), *graph, inputs);
    const std::vector<Tensor> expected = ref::evaluate(*graph, inputs);
    for (int i = 0; i < 2; ++i) EXPECT_LT(relative_error(outputs[i], expected[i]), 1e-5);
    return read_file(dump / "choices-0.txt");
  }

  void TearDown() override { std::filesystem::remove_all(dump); }

  static std::ptrdiff_t step_count(const std::string& choices) { return std::ranges::count(choices, '\n'); }

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Options options = options_for(first_gpu_target());
  const std::filesystem::path dump = cache_folder() / text("regions-{}", getpid());
};

TEST_F(Regions, OneThatBeatsItsStepsReplacesThem) {
  const std::string choices = run_with({0.01, 2});
  EXPECT_EQ(step_count(choices), 2) << choices;
  EXPECT_CONTAINS(choices, "in a region of 2 runs as pair");
}

TEST_F(Regions, StepsStayApartIfItIsSlowerOrRuledOutOrDoesNotBuild) {
  EXPECT_EQ(step_count(run_with({1e6, 2})), 4);
  EXPECT_EQ(step_count(run_with({0.01, 0})), 4);
  options.kernels = {KernelFamily::portable};
  EXPECT_EQ(step_count(run_with({0.01, 2})), 4);
}

TEST_F(Regions, AWrongOneLosesToItsStepsWhichAreThenTuned) {
  const EmptyCache cache;
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.time_candidates = true; });
  options.tune = Tune::quick;
  EXPECT_EQ(step_count(run_with({0.01, 1})), 4);
  const std::filesystem::directory_iterator choices(cache.folder / "choices");
  EXPECT_EQ(std::distance(begin(choices), end(choices)), 3) << "the region, its first step and its last";
}

TEST_F(Regions, TheTunerChecksOneAgainstItsStepsAndRemembers) {
  const EmptyCache cache;
  const gpu::SettingsOverride override([](gpu::Settings& settings) { settings.time_candidates = true; });
  // Quick tuning checks a contender only if it is timed fastest, which depends on the machine's load.
  options.tune = Tune::exhaustive;
  const CapturedLog log;
  const std::string choices = run_with({0.01, 1});
  EXPECT_EQ(step_count(choices), 4);
  EXPECT_CONTAINS(log.lines, "pair is dropped, since its results");

  const std::size_t logged = log.lines.size();
  EXPECT_EQ(run_with({0.01, 1}), choices);
  EXPECT_EQ(log.lines.find("pair is dropped", logged), std::string::npos);
}

}  // namespace
}  // namespace ingot::testing
