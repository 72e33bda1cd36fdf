#pragma once

#include <cstdlib>
#include <filesystem>

#include "base/check.h"
#include "base/files.h"
#include "ir/builder.h"
#include "support/targets.h"
#include "support/tensors.h"

namespace ingot::testing {

/// A GPU where there is one, and otherwise the simulator.
inline std::string first_gpu_target() { return available_gpu_targets().front(); }

/// Two reductions of x [rows, 24] that do not depend on each other, then steps that read both and a constant.
std::shared_ptr<Graph> branching_graph(bool symbolic_rows);

/// Whether the tensors have the same bits.
bool same_bits(const std::vector<Tensor>& a, const std::vector<Tensor>& b);

/// A graph compiled for a target of its own.
struct Compiled {
  Compiled(std::shared_ptr<const Graph> its_graph, const Options& options)
      : graph(std::move(its_graph)),
        target(open_gpu_target(options, counters)),
        executable(target->compile(graph)) {}

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, Bindings bindings = {}) const {
    return run_on_gpu(*target, *executable, *graph, inputs, bindings);
  }

  std::shared_ptr<const Graph> graph;
  Counters counters;
  std::unique_ptr<Target> target;
  std::unique_ptr<Executable> executable;
};

/// Moves the cache to an empty folder for as long as it lives.
class EmptyCache {
 public:
  EmptyCache();
  EmptyCache(const EmptyCache&) = delete;
  EmptyCache& operator=(const EmptyCache&) = delete;
  ~EmptyCache();

  const std::filesystem::path folder;

 private:
  const std::filesystem::path usual_ = cache_folder();
};

/// Collects the log for as long as it lives.
class CapturedLog {
 public:
  CapturedLog();
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog();

  std::string lines;
};

/// The message of the E that `action` throws, or "nothing thrown".
template <class E>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing thrown";
}

#define EXPECT_CONTAINS(whole, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, whole)

}  // namespace ingot::testing
