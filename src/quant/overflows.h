#pragma once

#include "quant/calibration.h"

namespace ingot::quant {

/// The nodes that make or read a value too large for float16, each with a description of that value.
using Overflows = std::map<const ModelNode*, std::string>;

/// `probes`, and more for the magnitude of every value that might be stored in float16.
std::vector<Probe> with_overflow_probes(const ModelGraph& graph, const Links& links,
                                        std::vector<Probe> probes = {});

/// From a calibration that had those probes.
Overflows find_overflows(const ModelGraph& graph, const Links& links, const Calibration& calibration);

/// Names in `keep_float` each of the nodes that is still in the result's model.
void keep_wide(const Overflows& overflows, Quantized& result);

}  // namespace ingot::quant
