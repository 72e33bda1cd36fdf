#pragma once

#include <functional>
#include <random>

#include "ir/builder.h"
#include "support/targets.h"

namespace ingot::testing {

/// A graph under construction, with inputs for it and a seeded source of choices.
class Case {
 public:
  explicit Case(std::uint64_t seed) : random_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  /// A symbol that is compiled for `sample`, and run at `actual`.
  Dim size(std::int64_t sample, std::int64_t actual);
  Value input(Tensor value, const Shape& shape);
  Value input(DType dtype, const Shape& shape, double spread = 1);
  Value constant(DType dtype, const Shape& shape, double spread = 1);
  /// An input whose axes lie in memory in `order`, slowest first, with `margin` other elements at each end of
  /// the fastest.
  Value laid_out(DType dtype, const Shape& shape, const std::vector<int>& order, std::int64_t margin = 0,
                 double spread = 1);
  Value channels_last(DType dtype, const Shape& shape, std::int64_t margin = 0);
  /// A matrix, or a batch of them, that may be transposed, misaligned, reversed or strided.
  Value awkward_matrix(DType dtype, const Shape& shape);

  /// Values that vary along one axis of `like`.
  Value along(Value like, int axis);
  /// Follows a GEMM with a random epilogue. `column` is the axis of its channels.
  Value random_epilogue(Value product, int column);
  /// Ends the graph. A convolution's result is stored channels last, as it is inside a network.
  void finish(Value result, int column = -1);

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Builder b{*graph};
  std::vector<Tensor> inputs;
  std::vector<std::int64_t> bindings;
  Precision precision = Precision::fp32;
  /// By default, ref's outputs.
  std::vector<Tensor> expected;

 private:
  std::mt19937_64 random_;
};

using Recipe = std::function<void(Case&)>;

bool has_real_gpu();

/// Builds `quick` seeded cases, or `slow` ones with INGOT_TEST_SLOW and a quarter of those on a GPU, and
/// checks each against ref with one of its portable candidates, chosen at random. The cases take turns on the
/// available targets.
void check_random_cases(int quick, int slow, const Recipe& recipe);

/// Checks one case on each target, with the candidates whose names contain `part`: every one if
/// on a GPU or with INGOT_TEST_SLOW, and otherwise the first. There must be some.
void check_candidates(std::string_view part, const Recipe& recipe);

/// The same, on these targets.
void check_candidates_on(const std::vector<std::string>& targets, std::string_view part,
                         const Recipe& recipe);

/// The same, on the targets that have tensor cores.
void check_tensor_core_candidates(std::string_view part, const Recipe& recipe);

/// On Hopper, checks one case with each native candidate whose name contains `part`. Elsewhere the first of
/// those must compile.
void check_hopper_candidates(std::string_view part, const Recipe& recipe);

/// Checks one case on each target, with the cost model's choice.
void check_best(const Recipe& recipe);

/// Runs a candidate with split-K or split-KV several times, with blocks arriving in whatever order, and
/// expects the same bits each time.
void check_split_repeats(const Recipe& recipe);

}  // namespace ingot::testing
