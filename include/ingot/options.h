#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/tensor.h"

namespace ingot {

enum class Precision : std::uint8_t { fp32, tf32, fp16, bf16, int8, fp8, int4 };
enum class Tune : std::uint8_t { none, quick, exhaustive };
/// Ingot's kernels for any GPU, its kernels for one architecture, and the vendor's libraries.
enum class KernelFamily : std::uint8_t { portable, native, vendor };
/// `straight` replays everything but loops.
enum class Replay : std::uint8_t { off, straight, all };

struct Quantization;

struct Options {
  /// "auto", "ref", "cpu", "cuda" or "hip". With a chip, as in "cuda:sm_90", it compiles for a device that is
  /// absent.
  std::string target = "auto";
  int device = 0;
  /// For CPU work. By default, one for each processor that the process may use.
  std::optional<int> threads;
  Precision precision = Precision::fp32;
  /// For int8 and fp8: the samples and the error budget. See ingot/quantize.h.
  std::shared_ptr<const Quantization> quantization;
  /// Shell patterns for the names of nodes that keep their precision.
  std::vector<std::string> keep_float;
  /// Inputs and outputs keep the model's types unless named here.
  std::map<std::string, DType> io_types;
  /// Values of the model to return instead of its own outputs.
  std::vector<std::string> outputs;
  /// For each input that a State supplies, the output that replaces it after a request. An initializer may
  /// stand for the input, and is then its first value.
  std::map<std::string, std::string> state;
  /// Fixes the shapes of inputs, by input name.
  std::map<std::string, Extents> input_shapes;
  /// Fixes symbolic sizes, by symbol name.
  std::map<std::string, std::int64_t> symbol_sizes;
  /// Sizes that a request's batch is padded up to, where rows are shown not to affect each other.
  std::vector<std::int64_t> batch_buckets;
  Tune tune = Tune::quick;
  /// Limits the candidates for matmul, convolution and attention. Empty allows all.
  std::vector<KernelFamily> kernels;
  /// By default, the platform's choice.
  std::optional<Replay> replay;
  /// If set, each newly captured graph is checked against an eager run, within this absolute tolerance.
  std::optional<double> verify_replay;
  /// Small host inputs go to the device in one transfer, and small outputs come back in one.
  bool coalesce_io = true;
  /// Bytes of working memory that the requests in flight may hold together. Past it, they wait their turn.
  std::optional<std::int64_t> memory_limit;
  /// For the random operators that have no seed of their own. By default, each Program draws one.
  std::optional<std::uint64_t> seed;
  /// A folder for the IR after each pass, kernel sources and code objects.
  std::filesystem::path dump;
  /// For finding a faulty rewrite: the optimiser describes each one to this, and leaves it out on false.
  std::function<bool(const std::string& rewrite)> allow_rewrite;
};

std::string to_string(Precision precision);
std::string to_string(Tune tune);
std::string to_string(KernelFamily family);
std::string to_string(Replay replay);

/// Each throws an OptionError that lists the valid names.
Precision parse_precision(std::string_view name);
Tune parse_tune(std::string_view name);
KernelFamily parse_kernel_family(std::string_view name);
Replay parse_replay(std::string_view name);

}  // namespace ingot
