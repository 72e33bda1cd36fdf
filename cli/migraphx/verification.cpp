// Compares a target with ref: on the whole program, on each instruction, or on its starts.
#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "../compare.h"
#include "../output.h"
#include "data/text.h"
#include "editing.h"
#include "modules/printing.h"
#include "program/files.h"
#include "steps.h"

namespace ingot::driver {
namespace {

using cli::print;

/// MIGraphX's own defaults, which are wider with any float of fewer than 32 bits.
cli::Tolerance tolerance_for(const mgx::Program& program, const Flags& flags) {
  const auto is_narrow = [](const mgx::Shape& shape) {
    return is_float(shape.type()) && bits_of(shape.type()) < 32;
  };
  const bool is_coarse = !flags.last_of({"--fp16", "--bf16", "--int8", "--fp8", "--int4-weights"}).empty() ||
                         program.precision != Precision::fp32 ||
                         std::ranges::any_of(program.main.body(), [&](const auto& each) {
                           return std::ranges::any_of(each->shapes, is_narrow);
                         });
  const auto bound = [&](const char* flag, double coarse) {
    return flags.has(flag) ? flags.value(flag)->real() : is_coarse ? coarse : 1e-3;
  };
  cli::Tolerance tolerance = {.rms = bound("--rms-tol", 8e-2)};
  // As there, single elements decide only if a bound on them is asked for.
  if (flags.has("--atol") || flags.has("--rtol"))
    tolerance.elementwise = {bound("--atol", 4e-2), bound("--rtol", 4e-2)};
  return tolerance;
}

mgx::Program on_ref(const mgx::Program& program) {
  mgx::Program plain = {program.main};
  plain.compile(get_target("ref", mgx::Gpu::first), {});
  return plain;
}

class Verifier {
 public:
  explicit Verifier(const Flags& flags)
      : flags_(flags),
        whole_(as_parsed(read_program(flags, true))),
        inputs_(make_inputs(whole_, flags)),
        tolerance_(tolerance_for(whole_, flags)) {
    if (whole_.executable)
      mgx::fail<OptionError>(
          "the program is compiled: name the model that it came from, and give this one to --compiled-model");
    write_program(whole_, flags);
    print("Tolerance: {}", to_string(tolerance_));
  }

  bool whole() const {
    const auto saved = flags_.value("--compiled-model");
    return agrees(flags_.subject(), whole_, saved ? mgx::load(saved->value, mgx::Gpu::first) : whole_,
                  inputs_);
  }

  bool each_instruction() const {
    mgx::Arguments values = inputs_;
    on_ref(whole_).trace(inputs_, [&](std::size_t, const mgx::Instruction& each, const Tensor& result) {
      values[each.values[0]] = result;
    });
    bool passed = true;
    for (const std::size_t position : computing()) passed = part(position, position, values) && passed;
    return passed;
  }

  bool each_start() const {
    const std::vector<std::size_t> positions = computing();
    bool passed = true;
    for (auto last = positions.rbegin(); last != positions.rend(); ++last)
      passed = part(0, *last, inputs_) && passed;
    return passed;
  }

  /// It looks only along the longest chain that ends in a result, where an error is handed on.
  bool first_failure() const {
    if (agrees(flags_.subject(), whole_, whole_, inputs_)) return true;
    const std::vector<std::size_t> positions = longest_chain();
    const auto failing =
        std::ranges::partition_point(positions, [&](std::size_t last) { return part(0, last, inputs_); });
    if (failing != positions.end())
      print("Failure starts at: {} (--trim {} ends with it)", label(*failing),
            whole_.main.body().size() - *failing);
    return false;
  }

 private:
  static bool computes(const mgx::Instruction& each) {
    return !each.op.name.starts_with('@') && !each.is("undefined") && !each.is("get_tuple_elem");
  }

  std::vector<std::size_t> computing() const {
    std::vector<std::size_t> positions;
    for (std::size_t i = 0; i < whole_.main.body().size(); ++i) {
      if (computes(*whole_.main.body()[i])) positions.push_back(i);
    }
    return positions;
  }

  std::vector<std::size_t> longest_chain() const {
    std::map<const mgx::Instruction*, std::pair<int, std::size_t>> depths;
    const auto depth_of = [&](const mgx::InstructionRef& each) { return depths.at(each.get()).first; };
    const mgx::Instructions all = whole_.main.instructions();
    for (std::size_t i = 0; i < all.size(); ++i)
      depths[all[i].get()] = {
          all[i]->inputs.empty() ? 0 : 1 + depth_of(std::ranges::max(all[i]->inputs, {}, depth_of)), i};
    std::vector<std::size_t> positions;
    for (mgx::InstructionRef each = all.back(); !each->inputs.empty();
         each = std::ranges::max(each->inputs, {}, depth_of)) {
      if (computes(*each)) positions.insert(positions.begin(), depths.at(each.get()).second);
    }
    return positions;
  }

  std::string label(std::size_t position) const {
    return fmt::format("@{} = {}", position, whole_.main.body()[position]->op.name);
  }

  bool part(std::size_t first, std::size_t last, const mgx::Arguments& values) const {
    const mgx::Program program = excerpt(whole_, first, last + 1);
    mgx::Arguments inputs;
    for (const auto& each : program.main.parameters()) inputs[each.first] = values.at(each.first);
    return agrees(label(last), program, program, inputs);
  }

  bool agrees(const std::string& name, const mgx::Program& model, mgx::Program tested,
              const mgx::Arguments& inputs) const {
    if (!tested.executable) compile_program(tested, flags_, inputs);
    const std::vector<Tensor> expected = on_ref(model).compiled().run(inputs);
    const std::vector<Tensor> got = tested.compiled().run(placed(tested, inputs));
    bool passed = got.size() == expected.size();
    Words findings;
    for (std::size_t i = 0; i < std::min(got.size(), expected.size()); ++i) {
      const cli::Comparison comparison = cli::compare(got[i].to_host(), expected[i], tolerance_);
      passed = passed && comparison.agrees;
      findings.push_back(comparison.finding);
    }
    if (got.size() != expected.size())
      findings.push_back(fmt::format("{} outputs, not {}", got.size(), expected.size()));
    print("{}: {}: {}", passed ? "Passed" : "FAILED", name, mgx::joined(findings, "; "));
    return passed;
  }

  const Flags& flags_;
  mgx::Program whole_;
  mgx::Arguments inputs_;
  cli::Tolerance tolerance_;
};

}  // namespace

bool verify(const Flags& flags) {
  const std::string way = flags.last_of({"--per-instruction", "--reduce", "--bisect"});
  if (!way.empty() && flags.has("--compiled-model"))
    mgx::fail<OptionError>("{} compiles parts, so it cannot use --compiled-model", way);
  const Verifier verifier(flags);
  const bool passed = way.empty()         ? verifier.whole()
                      : way == "--reduce" ? verifier.each_start()
                      : way == "--bisect" ? verifier.first_failure()
                                          : verifier.each_instruction();
  if (passed) print("MIGraphX verification passed successfully.");
  return passed;
}

}  // namespace ingot::driver
