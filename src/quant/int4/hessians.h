// GPTQ. A layer's Hessian is x' x over all the rows x of its input, so that errors e in an output channel's
// weights add e' H e to its squared error. Hessians stay in the target's memory.
#pragma once

#include "quant/int4/four_bit_grid.h"
#include "quant/job.h"

namespace ingot::quant {

/// Sums the Hessians of some of a model's values.
class HessianSums {
 public:
  /// `widths` gives the last axis of each value.
  HessianSums(const Model& model, const std::map<std::string, std::int64_t>& widths, const Job& job);

  /// Throws an InputError if a value is not finite. Unless the sample `counts`, it only advances the state.
  void add(const Inputs& sample, bool counts = true);
  /// Gives up one value's sum.
  Tensor take(const std::string& value);

 private:
  struct Sum {
    /// The name of the program's input that carries it.
    std::string input;
    Tensor total;
  };

  std::map<std::string, Sum> sums_;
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

  /// Nothing if the Hessian is not finite.
  std::optional<Curvature> factor(const Tensor& hessian) const;
  /// Rounds the most important input channels first, while the most others are left to make up for them.
  void round(FourBitGrid& grid, const Curvature& curvature) const;

 private:
  const Job& job_;
  Program factoring_;
  Program carrying_;
};

}  // namespace ingot::quant
