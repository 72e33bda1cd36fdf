// What every attention kernel does with a mask's element, and with a row that has no softmax.
//
// Config gives these, as ir/ops.h defines them: zero_masked_rows, zero_nan_rows, and replacing_limit if it
// `replaces`.
#pragma once

#include "kernels/prelude.cuh"

template <class Config, class Real, class Mask>
INGOT_DEVICE Real masked_score(Real product, Real scale, Mask element) {
  if constexpr (is_same<Mask, boolean>) {
    if constexpr (Config::replaces) return decode(element) ? product * scale : -infinity;
    return product * scale + (decode(element) ? 0 : -infinity);
  } else {
    const Real term = decode(element);
    const Real sum = product * scale + term;
    return Config::replaces && term <= static_cast<Real>(Config::replacing_limit) ? term : sum;
  }
}

/// Whether a row whose weights add up to `total` gives zeros.
template <class Config, class Real>
INGOT_DEVICE bool gives_zeros(Real total) {
  return Config::zero_nan_rows ? !(total > 0) : Config::zero_masked_rows && total == 0;
}
