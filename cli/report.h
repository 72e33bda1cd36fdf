#pragma once

#include <string>
#include <vector>

#include "session.h"

namespace ingot::cli {

/// The wall clock of whole requests, in milliseconds.
struct Latency {
  double median = 0;
  double fastest = 0;
  double slowest = 0;
  int runs = 0;
};

/// The total of the times and of the floors.
StepProfile sum_of(const std::vector<StepProfile>& steps);
inline double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

/// An HTML page that has no script and loads nothing.
std::string report_page(const std::string& model, const Session& session, const Inputs& request,
                        const Latency& latency, const std::vector<StepProfile>& steps);

}  // namespace ingot::cli
