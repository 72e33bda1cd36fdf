// GPTQ. A layer's Hessian is x' x over all the rows x of its input, so that errors e in an output channel's
// weights add e' H e to its squared error. Hessians stay in the target's memory.
#pragma once

#include <cstddef>
#include <span>
#include <thread>
#include <utility>

#include "quant/feedback/grid.h"
#include "quant/job.h"

namespace ingot::quant {

/// Which rows of a value a Hessian is summed over.
struct HessianRows {
  std::string value;
  /// That of a row: the value's last axis, or a convolution's channels times its taps.
  std::int64_t width = 0;
  /// If set, the rows are what this convolution reads, at every `spacing`th position of each axis.
  const ModelNode* convolution = nullptr;
  Extents kernel;
  std::int64_t spacing = 1;
  /// For each channel, if not empty: a row is (x - center) * gain.
  std::vector<double> centers;
  std::vector<double> gains;
};

/// Cuts a list into runs whose Hessians fit in the job's memory together. There is at least one.
std::vector<std::vector<HessianRows>> in_passes(std::vector<HessianRows> all, const Job& job);

/// Sums the Hessians of some of a model's values.
class HessianSums {
 public:
  HessianSums(const Model& model, const std::vector<HessianRows>& wanted, const Job& job);

  /// Throws an InputError if a value is not finite. Unless the sample `counts`, it only advances the state.
  void add(const Inputs& sample, bool counts = true);
  /// Gives up one sum, by its place among those wanted.
  Tensor take(std::size_t number) { return std::move(sums_[number].total); }
  std::int64_t rows(std::size_t number) const { return sums_[number].rows; }

 private:
  struct Sum {
    /// The name of the program's input that carries it.
    std::string input;
    Tensor total;
    std::string value;
    std::int64_t rows = 0;
  };

  std::vector<Sum> sums_;
  std::optional<SampleRunner> runner_;
};

/// A Hessian, ready for rounding against.
struct Curvature {
  std::vector<float> diagonal;
  /// The input channels, from the least important.
  std::vector<std::int64_t> order;
  /// The lower Cholesky factor of the damped Hessian, in that order.
  Tensor factor;
};

/// The programs that factor Hessians and carry errors forward, which serve all of a job's layers.
class ErrorFeedback {
 public:
  explicit ErrorFeedback(const Job& job);

  /// Compiles for these Hessians' widths on another thread, while they are summed. The samples must have been
  /// copied by then: unlike a progress callback, their source may well fork or capture a stream.
  void compile_ahead(std::span<const HessianRows> expected);
  /// Nothing if the Hessian is not finite. At least this share of its diagonal's mean is added to the
  /// diagonal.
  std::optional<Curvature> factor(const Tensor& hessian, double least_damping = 0) const;
  /// Rounds the most important input channels first, while the most others are left to make up for them.
  void round(Grid& grid, const Curvature& curvature) const;

 private:
  const Job& job_;
  Program factoring_;
  Program carrying_;
  std::jthread compiling_;
};

}  // namespace ingot::quant
