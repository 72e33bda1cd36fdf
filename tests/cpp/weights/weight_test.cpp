#include "weights/weight.h"

#include <gtest/gtest.h>

#include <array>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/process.h"
#include "ir/builder.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "weights/derivation.h"
#include "weights/spool.h"
#include "weights/statistics.h"
#include "weights/transforms.h"

namespace ingot::testing {
namespace {

constexpr std::array swapped = {1, 0};

Tensor matrix(std::uint64_t seed) { return random_tensor(DType::f32, {150, 130}, seed); }

/// A copy that counts how often it is made.
Weight counted(const Weight& weight, int& count) {
  return {"counted", {weight}, weight.dtype(), weight.shape(), [&count](std::span<const Tensor> operands) {
            ++count;
            return operands[0].dense();
          }};
}

TEST(Weight, IsMadeOnlyWhenItIsRead) {
  int count = 0;
  const Weight weight =
      converted(counted(matrix(1), count).transposed(swapped), DType::f16).reshaped({19500});
  EXPECT_FALSE(weight.key().empty());
  EXPECT_EQ(count, 0);
  EXPECT_EQ(weight.to_doubles(), matrix(1).transposed(swapped).cast(DType::f16).to_doubles());
  weight.read();
  EXPECT_EQ(count, 1);
}

TEST(Weight, KeysAgreeOnlyForTheSameBytes) {
  const Weight weight = matrix(1);
  EXPECT_EQ(weight.key(), Weight(matrix(1)).transposed(swapped).transposed(swapped).reshaped({19500}).key());
  const std::array<Weight, 2> parts = {weight, matrix(2)};
  const std::vector<Weight> distinct = {weight,
                                        matrix(2),
                                        weight.transposed(swapped),
                                        weight.strided({149, 130}, {}),
                                        weight.strided({149, 130}, {}, 130),
                                        converted(weight, DType::f16),
                                        converted(weight, DType::bf16),
                                        clamped_to(weight, DType::f16),
                                        concatenated(parts, 0),
                                        concatenated(parts, 1),
                                        zero_padded(weight, {150, 150}),
                                        zero_padded(weight.reshaped({130, 150}), {150, 150}),
                                        scaled(weight, 0, std::vector<double>(150, 2)).value(),
                                        scaled(weight, 0, std::vector<double>(150, 3)).value()};
  std::set<std::string> keys;
  for (const Weight& each : distinct) keys.insert(each.key());
  EXPECT_EQ(keys.size(), distinct.size());
}

TEST(Weight, ScalesAlongAnyAxisInAnyOrderOfMemory) {
  for (const Tensor& source : {matrix(1), matrix(1).transposed(swapped)}) {
    for (const int axis : {0, 1}) {
      std::vector<double> factors = random_tensor(DType::f64, {source.shape()[axis]}, 2).to_doubles();
      std::vector<double> expected = source.to_doubles();
      for (std::size_t i = 0; i < expected.size(); ++i) {
        const std::size_t position = axis == 0 ? i / source.shape()[1] : i % source.shape()[1];
        expected[i] = static_cast<float>(expected[i] * factors[position]);
      }
      EXPECT_EQ(scaled(source, axis, factors).value().to_doubles(), expected);
      factors.back() = 1e39;
      for (int again = 0; again < 2; ++again) EXPECT_FALSE(scaled(source, axis, factors));
    }
  }
}

TEST(Weight, StatisticsAreNotGatheredAgainForALaterPlan) {
  int count = 0;
  const double first = extremes_of(counted(matrix(3), count)).high;
  EXPECT_EQ(extremes_of(counted(matrix(3), count)).high, first);
  EXPECT_EQ(count, 1);
  EXPECT_NE(extremes_of(counted(matrix(4), count)).high, first);
}

TEST(Derivation, RepeatsTransformsOnOtherWeightsAndHoldsNone) {
  std::weak_ptr<void> memory;
  std::optional<Derivation> derivation;
  {
    const std::vector<Weight> origins = {matrix(1)};
    memory = origins[0].read().owner();
    const std::vector results = {converted(origins[0].transposed(swapped), DType::f16)};
    derivation = Derivation::of(results, origins);
    EXPECT_FALSE(Derivation::of(results, std::vector<Weight>{matrix(1)}));
  }
  EXPECT_TRUE(memory.expired());
  EXPECT_EQ(derivation.value().applied_to(std::vector<Weight>{matrix(2)}).value().at(0).to_doubles(),
            matrix(2).transposed(swapped).cast(DType::f16).to_doubles());
  const Tensor by_columns = random_tensor(DType::f32, {130, 150}, 2).transposed(swapped);
  EXPECT_FALSE(derivation.value().applied_to(std::vector<Weight>{by_columns}));
}

TEST(Derivation, RefusesTwoWeightsWhereItHadOne) {
  const std::vector<Weight> origins(2, matrix(1));
  EXPECT_FALSE(
      Derivation::of(origins, origins).value().applied_to(std::vector<Weight>{matrix(1), matrix(2)}));
}

TEST(Spool, HoldsEqualBytesOnceAndOutlivesTheirFile) {
  // Several stripes, and a last page that is not full.
  const Tensor original = random_tensor(DType::u8, {(5 << 20) + 3}, 1, 50);
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path / "weights";
  write_file(path, "head" + std::string(original.data_as<char>(), original.bytes()));
  std::vector<Tensor> copies;
  Tensor shorter;
  {
    Spool spool;
    for (int i = 0; i < 2; ++i) copies.push_back(spool.read(DType::u8, original.shape(), InputFile(path), 4));
    shorter = spool.read(DType::u8, {3 << 20}, InputFile(path), 5);
    spool.take(copies.emplace_back(original));
  }
  std::filesystem::resize_file(path, 0);
  for (const Tensor& each : copies) {
    EXPECT_EQ(each.data(), copies[0].data());
    EXPECT_EQ(Weight(each).key(), Weight(original).key());
  }
  EXPECT_FALSE(Weight(copies[0]).is_same(copies[1]));
  EXPECT_EQ(relative_error(copies[0], original), 0);
  EXPECT_EQ(relative_error(shorter, original.strided({3 << 20}, {}, 1)), 0);
}

TEST(Spool, CopiesMemoryThatTheCallerMayStillWrite) {
  const Tensor callers = matrix(5);
  Tensor kept = callers;
  Spool().take(kept);
  copy(matrix(6), callers);
  EXPECT_EQ(kept.to_doubles(), matrix(5).to_doubles());
}

TEST(WeightStore, PlansForAnySizeInAnyProgramShareOneCopyOnTheDevice) {
  const Options options = options_for(available_gpu_targets().at(0));
  const Tensor source = random_tensor(DType::f16, {2048, 2048}, 1);
  int count = 0;
  Counters counters;
  std::vector<std::unique_ptr<Target>> targets;
  std::vector<std::unique_ptr<Executable>> executables;
  const auto link = [&](std::int64_t rows) {
    const auto graph = std::make_shared<Graph>();
    Builder b(*graph);
    const Value x = graph->add_input({DType::f16, {rows, 2048}}, "x");
    graph->set_outputs({b.matmul(x, b.constant(counted(source, count)))});
    graph->tidy();
    executables.push_back(targets.emplace_back(open_gpu_target(options, counters))->compile(graph));
  };
  link(1);
  link(512);
  EXPECT_EQ(count, 1);
  executables.clear();
  link(1);
  EXPECT_EQ(count, 2);
}

}  // namespace
}  // namespace ingot::testing
