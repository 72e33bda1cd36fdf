#pragma once

#include "quant/layers.h"

namespace ingot::quant {

/// A calibrated way to lower a model's precision, in which each layer can be spared.
class Scheme {
 public:
  virtual ~Scheme() = default;

  /// The layers that it can lower, as positions in the list that it was made from.
  virtual std::vector<int> candidates() const = 0;
  /// The result with only these candidates lowered.
  virtual Quantized apply(const std::set<int>& chosen) const = 0;

  /// The samples that calibration kept aside.
  std::vector<Inputs> kept;
};

/// These run the samples. The arguments must outlive the scheme.
std::unique_ptr<Scheme> eight_bit_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                         const Job& job);
std::unique_ptr<Scheme> four_bit_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                        const Job& job);
std::unique_ptr<Scheme> half_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                    const Job& job);
/// fp8 for projections, which runs no sample.
std::unique_ptr<Scheme> row_scaled_scheme(const Model& model, const Links& links, std::vector<Layer> layers,
                                          const Job& job);

using MakeScheme = decltype(&eight_bit_scheme);

/// One of those for the outermost graph, and one for each If, Loop and Scan body that has layers.
std::unique_ptr<Scheme> nested_scheme(const Model& model, const Links& links, const Job& job,
                                      MakeScheme make);

/// The largest, among the outputs, of |actual - reference| / |reference|. Infinite if a size differs.
double relative_error(const Outputs& reference, const Outputs& actual);

/// Spares the fewest of the most harmful layers that bring the error within the job's budget.
Quantized fit_budget(const Model& model, const Scheme& scheme, const Job& job);

}  // namespace ingot::quant
