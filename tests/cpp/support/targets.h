#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "compiler/target.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::testing {

/// "cuda" on a machine with such a GPU, and otherwise "sim" and "sim:64". The environment variable
/// INGOT_TEST_TARGETS overrides that with a list such as "sim,cuda".
std::vector<std::string> available_gpu_targets();

/// The default options for a target, without timing.
Options options_for(const std::string& target);

/// Opens "sim", "sim:64", "cuda" or a chip such as "cuda:sm_90".
std::unique_ptr<Target> open_gpu_target(const Options& options, Counters& counters);

/// Runs an executable of `graph` on host tensors, into poisoned outputs, and returns those on the host. Empty
/// `bindings` stand for the samples.
std::vector<Tensor> run_on_gpu(Target& target, Executable& executable, const Graph& graph,
                               const std::vector<Tensor>& inputs, Bindings bindings = {});

struct CheckSettings {
  /// Runs the graph once for each candidate of its steps, and not only with the target's own choice.
  bool every_candidate = false;
  /// If set, only the candidates that it accepts are tried. A step with none runs as the cost model likes.
  std::function<bool(const gpu::Candidate&)> filter;
  /// Gives each buffer a poisoned allocation of its own, on a real GPU too. Otherwise scratch is packed.
  bool isolate_buffers = true;
  /// If set, it receives the name of each candidate that was asked for.
  std::vector<std::string>* tried = nullptr;
};

/// Compiles a tidy graph as it is, without the optimiser, and checks that each output is within `tolerance`
/// of ref's by `relative_error`; outputs that are not floats must be equal. For EXPECT_TRUE: a failure names
/// the target, the steps, their candidates and the first wrong elements. Empty `bindings` stand for the
/// samples.
::testing::AssertionResult check_against_ref(const std::shared_ptr<const Graph>& graph,
                                             const Options& options, const std::vector<Tensor>& inputs,
                                             Bindings bindings, double tolerance,
                                             const CheckSettings& settings = {});

/// The same, against outputs that the caller has.
::testing::AssertionResult check_against(const std::vector<Tensor>& expected,
                                         const std::shared_ptr<const Graph>& graph, const Options& options,
                                         const std::vector<Tensor>& inputs, Bindings bindings,
                                         double tolerance, const CheckSettings& settings = {});

}  // namespace ingot::testing
