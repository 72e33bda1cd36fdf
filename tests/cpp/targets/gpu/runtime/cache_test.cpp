#include "api/targets.h"
#include "fixtures.h"
#include "targets/cuda/cuda_target.h"
#include "targets/gpu/codegen/kernel_cache.h"

namespace ingot::testing {
namespace {

std::shared_ptr<Graph> negation() {
  auto graph = std::make_shared<Graph>();
  graph->set_outputs({Builder(*graph).map(Fn::neg, graph->add_input({DType::f32, {2}}, "x"))});
  graph->tidy();
  return graph;
}

/// Compiles and checks the negation, and returns how many kernels that took compiling.
std::int64_t kernels_compiled() {
  const Compiled compiled(negation(), options_for(first_gpu_target()));
  EXPECT_EQ(compiled.run({Tensor::from_doubles(DType::f32, {2}, std::array{1.0, -2.0})})[0].to_doubles(),
            (std::vector{-1.0, 2.0}));
  return compiled.counters.kernels_compiled;
}

TEST(KernelCache, ADamagedEntryIsRebuilt) {
  const EmptyCache cache;
  EXPECT_EQ(kernels_compiled(), 1);
  EXPECT_EQ(kernels_compiled(), 0);
  const std::filesystem::path entry = std::filesystem::directory_iterator(cache.folder / "kernels")->path();
  std::string flipped = read_file(entry);
  flipped[flipped.size() / 2] ^= 1;
  for (const std::string& damaged : {flipped, flipped.substr(0, 9)}) {
    write_file(entry, damaged);
    EXPECT_EQ(kernels_compiled(), 1);
    EXPECT_EQ(kernels_compiled(), 0);
  }
}

TEST(KernelCache, AnUnwritableCacheCostsOnlyTime) {
  const EmptyCache cache;
  const CapturedLog log;
  write_file(cache.folder / "kernels", "a file where the folder belongs");
  EXPECT_EQ(kernels_compiled(), 1);
  EXPECT_CONTAINS(log.lines, "INGOT_CACHE_DIR");
}

TEST(KernelCache, OnlyIncludedHeadersBelongToAKernel) {
  std::set<std::string> names;
  for (const auto& header : gpu::headers_of("#include \"kernels/shortcuts.cuh\"\n"))
    names.insert(header.name);
  EXPECT_TRUE(names.contains("kernels/shortcuts.cuh") && names.contains("kernels/platform.cuh"));
  EXPECT_FALSE(names.contains("kernels/prelude.cuh"));
}

TEST(Cuda, CompilesForEachChipWithoutADevice) {
  const EmptyCache cache;
  for (const std::string chip :
       {"sm_80", "sm_87", "sm_89", "sm_90", "sm_103", "sm_110", "sm_120", "sm_121"}) {
    Options options = options_for("cuda:" + chip);
    options.dump = cache.folder / chip;
    const Compiled compiled(negation(), options);
    EXPECT_EQ(compiled.counters.kernels_compiled, 1);
    EXPECT_EQ(compiled.target->device(), nullptr);
    EXPECT_CONTAINS(message_of<DeviceError>([&] { compiled.executable->run({}); }), "without a device");
    std::map<std::string, std::string> dumped;
    for (const auto& file : std::filesystem::directory_iterator(options.dump)) {
      if (file.is_regular_file()) dumped[file.path().extension()] += read_file(file.path());
    }
    EXPECT_TRUE(dumped[".cubin"].starts_with("\177ELF"));
    EXPECT_CONTAINS(dumped[".cu"], "INGOT_KERNEL");
    EXPECT_CONTAINS(dumped[".txt"], "neg");
  }
}

TEST(Cuda, SaysWhatIsMissing) {
  Counters counters;
  Options options = options_for("cuda:sm_50");
  EXPECT_CONTAINS(message_of<OptionError>([&] { make_cuda_target(options, counters); }), "sm_80, sm_86");
  options = options_for("cuda");
  options.device = 99;
  EXPECT_CONTAINS(message_of<DeviceError>([&] { make_cuda_target(options, counters); }),
                  resolved_target("auto") == "cuda" ? "no GPU number 99" : "needs an NVIDIA GPU");
}

}  // namespace
}  // namespace ingot::testing
