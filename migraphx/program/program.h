#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "dialect/dialect.h"
#include "ingot/options.h"
#include "modules/module.h"
#include "program/executable.h"

namespace ingot::mgx {

struct CompileOptions {
  bool offload_copy = false;
  Tune tune = Tune::quick;
};

/// A model on its way from parsing or building, through quantizing, to running. A call that fails changes
/// nothing.
struct Program {
  Module main{"main"};
  Precision precision = Precision::fp32;
  std::vector<std::string> keep_float;
  /// Null until it is compiled.
  std::shared_ptr<const Executable> executable;

  /// Throws if it is compiled. `action` is what needs the model.
  Model uncompiled(const char* action) const;
  /// Throws unless it is compiled.
  const Executable& compiled() const;

  /// Leaves this program as it is, so that it may be given a copy while the original is in use.
  std::shared_ptr<const Executable> make_executable(const Target& target,
                                                    const CompileOptions& options) const;
  void become(std::shared_ptr<const Executable> made);
  void compile(const Target& target, const CompileOptions& options) {
    become(make_executable(target, options));
  }

  /// After compiling without `offload_copy`, those for the outputs follow.
  Parameters parameters() const;
  std::vector<Shape> output_shapes() const;
  std::string text() const;

  /// Calls back with the position, the operator and the result, on the host, of each instruction that
  /// computes.
  using Observer = std::function<void(std::size_t, const Instruction&, const Tensor&)>;
  std::vector<Tensor> trace(const Arguments& arguments, const Observer& observe) const;

  /// For fp16 and bf16. `names` are operators, or "all" for every one.
  void halve(Precision half, const std::set<std::string>& names);
  /// The patterns for `keep_float` that leave only these of "dot" and "convolution" to be quantized.
  std::vector<std::string> layers_other_than(const std::set<std::string>& names) const;
  /// Takes the result of `ingot::quantize`.
  void adopt(Model quantized, Precision narrow, std::vector<std::string> kept);
  /// For int8 and fp8. In place of samples there may be one table of the values' largest magnitudes, as
  /// scalars, which is how ONNX Runtime passes its own.
  void quantize(Precision narrow, const Target& target, const std::vector<Arguments>& samples,
                const std::set<std::string>& names);
  void autocast_fp8();
};

/// Whether two programs compute the same outputs by the same operators, whatever their order and names.
bool are_equal(const Program& a, const Program& b);

struct ParseOptions {
  /// For the axes that nothing else sizes. Without either, they stay symbolic.
  std::int64_t default_size = 0;
  std::optional<Range> default_range;
  std::map<std::string, Range> by_symbol;
  /// By input. A name that the model lacks is passed over.
  std::map<std::string, Extents> sizes;
  std::map<std::string, std::vector<Range>> ranges;
  LoopLimits loops;
  std::filesystem::path data_folder;
};
Program parse_file(const std::filesystem::path& file, const ParseOptions& options);
Program parse_bytes(std::span<const std::byte> bytes, const ParseOptions& options);
[[noreturn]] void refuse_tensorflow();

}  // namespace ingot::mgx
