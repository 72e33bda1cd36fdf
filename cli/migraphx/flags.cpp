#include "flags.h"

#include <algorithm>
#include <cctype>

#include "data/text.h"

namespace ingot::driver {
namespace {

using mgx::fail;
using mgx::is_among;

constexpr const char* all = "read params compile run time perf roctx verify op onnx tf";
constexpr const char* reading = "read params compile run time perf roctx verify";
constexpr const char* compiling = "compile run time perf roctx verify";

struct Flag {
  const char* commands;
  /// The long name first.
  std::string_view names;
  /// Empty for a switch. A list's ends in dots.
  std::string_view form;
  const char* help;

  std::string name() const { return std::string(names.substr(0, names.find(' '))); }
};

constexpr Flag table[] = {
    {all, "--help -h", "", "Shows this"},
    {reading, "--onnx", "", "Reads the file as ONNX, whatever its ending"},
    {reading, "--migraphx", "", "Reads the file as a saved program"},
    {reading, "--migraphx-json", "", "The same"},
    {reading, "--tf", "", "Refused: convert the graph to ONNX"},
    {reading, "--test", "", "Takes a small matrix product in place of a file"},
    {reading, "--batch", "N",
     "The size of each axis that is left free, and of a dynamic one in a run; by default, 1"},
    {reading, "--input-dim", "@NAME SIZE...", "Fixes inputs: @x 1 3 224 224"},
    {reading, "--dyn-input-dim", "@NAME AXES...", "Makes inputs dynamic: @x \"[{min:1,max:4},3]\""},
    {reading, "--dim-param", "@NAME AXIS...", "Gives symbols a size or a range: @batch 8"},
    {reading, "--default-dyn-dim", "AXIS", "The range of each axis that is left free: \"{min:1,max:4}\""},
    {reading, "--output-names", "NAME...", "Values to return in place of the model's outputs"},
    {reading, "--trim -t", "N", "Drops the last N instructions, counting the return"},
    {reading, "--trim-size -s", "N", "Then keeps only the last N"},
    {reading, "--optimize -O", "",
     "Folds constants and drops copies and dead code in what is shown; compiling always does"},
    {reading, "--apply-pass -p", "NAME", "dead_code_elimination, eliminate_identity or propagate_constant"},
    {reading, "--replace-literals", "", "Makes the weights parameters"},
    {reading, "--strip-context", "", "Makes a compiled program an uncompiled one"},
    {reading, "--mlir", "", "Refused: Ingot has no MLIR"},
    {reading, "--skip-unknown-operators", "", "No effect: only compiling refuses them"},
    {reading, "--debug-symbols", "", "No effect: errors and reports always name the model's nodes"},
    {reading, "--nhwc", "", "No effect: it is for TensorFlow"},
    {reading, "--nchw", "", "No effect: it is for TensorFlow"},
    {reading, "--output -o", "FILE", "Where to write the program, by default as --binary"},
    {reading, "--binary", "", "Writes the program as Ingot saves one"},
    {reading, "--json", "", "Writes its instructions and the saved program as JSON"},
    {reading, "--text", "", "Writes its instructions"},
    {reading, "--graphviz -g", "", "Writes its graph for Graphviz"},
    {reading, "--brief", "", "Leaves attributes and shapes out of that graph"},
    {reading, "--python --py", "", "Writes Python that builds it"},
    {reading, "--cpp", "", "Writes C++ that builds it"},
    {reading, "--netron", "", "Writes it as ONNX"},
    {compiling, "--gpu", "", "Compiles for the GPU, which is the default"},
    {compiling, "--cpu", "", "Compiles for the CPU"},
    {compiling, "--ref", "", "Compiles for the plain evaluator"},
    {compiling, "--fp16", "", "Computes in float16"},
    {compiling, "--bf16", "", "Computes in bfloat16"},
    {compiling, "--int8", "", "Quantizes to int8, calibrating on the inputs"},
    {compiling, "--fp8", "", "Quantizes to fp8, calibrating on the inputs"},
    {compiling, "--int4-weights", "", "Rounds the weights to 4 bits"},
    {compiling, "--exhaustive-tune", "", "Times every candidate kernel"},
    {compiling, "--enable-offload-copy", "", "Takes inputs from the host, and returns outputs there"},
    {compiling, "--disable-fast-math", "", "No effect: Ingot has no such mode"},
    {compiling, "--fill0", "NAME...", "Inputs to fill with zeros"},
    {compiling, "--fill1", "NAME...", "Inputs to fill with ones"},
    {compiling, "--load-arg", "@NAME FILE...",
     "Inputs from saved arguments, or from .npy, .npz or .pb files"},
    {"time perf", "--iterations -n", "N", "How many runs to time; by default, 100"},
    {"perf", "--detailed -d", "", "Sums the times by node as well as by kernel"},
    {"verify", "--rms-tol", "ERROR", "The root mean square error allowed, over the largest magnitude"},
    {"verify", "--atol", "ERROR", "The absolute error allowed in each element"},
    {"verify", "--rtol", "ERROR", "The relative error allowed in each element, on top of that"},
    {"verify", "--per-instruction -i", "",
     "Verifies each instruction alone, on the operands that it has on ref"},
    {"verify", "--reduce -r", "", "Verifies ever shorter starts of the program"},
    {"verify", "--bisect -b", "", "Finds the shortest start that fails"},
    {"verify", "--compiled-model -c", "FILE", "Verifies this saved program against the model"},
    {"verify", "--ref-use-double", "", "No effect: ref computes each operator in double"},
    {"op onnx tf", "--list -l", "", "Lists the operators"},
    {all, "--log-level", "LEVEL", "none, error, warn, info, debug or trace, or 0 to 5"},
    {all, "--log-file", "FILE...", "Logs to these files too"},
};

bool is_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0;
}

}  // namespace

Flags::Flags(const std::string& command, const Words& words) {
  for (auto word = words.begin(); word != words.end();) {
    if (!is_flag(*word)) {
      if (!subject_.empty())
        fail<OptionError>("'{}' follows no flag, and '{}' is already given", *word, subject_);
      subject_ = *word++;
      continue;
    }
    const auto is_it = [&](const Flag& flag) {
      return is_among(command, flag.commands) && is_among(*word, flag.names);
    };
    const Flag* flag = std::ranges::find_if(table, is_it);
    if (flag == std::end(table))
      fail<OptionError>("{0} has no flag '{1}': see migraphx-driver {0} --help", command, *word);
    const auto first = ++word;
    word = flag->form.empty() ? first : std::find_if(first, words.end(), is_flag);
    if (!flag->form.empty() && word == first) fail<OptionError>("{} needs {}", flag->name(), flag->form);
    if (!flag->form.empty() && !flag->form.ends_with("...")) word = first + 1;
    given_.emplace_back(flag->name(), Words(first, word));
  }
}

std::string Flags::last_of(std::initializer_list<std::string_view> flags) const {
  std::string last;
  for (const auto& each : given_) {
    if (std::ranges::count(flags, each.first) > 0) last = each.first;
  }
  return last;
}

Words Flags::list(std::string_view flag) const {
  Words words;
  for (const auto& [name, values] : given_) {
    if (name == flag) words.insert(words.end(), values.begin(), values.end());
  }
  return words;
}

std::optional<OptionText> Flags::value(std::string_view flag) const {
  return has(flag) ? std::optional(OptionText{std::string(flag), list(flag).back()}) : std::nullopt;
}

std::int64_t Flags::integer(std::string_view flag, std::int64_t fallback, std::int64_t least) const {
  return has(flag) ? value(flag)->integer(least, INT32_MAX) : fallback;
}

std::map<std::string, Words> Flags::by_name(std::string_view flag) const {
  std::map<std::string, Words> named;
  Words* current = nullptr;
  for (const std::string& word : list(flag)) {
    if (word.starts_with('@')) {
      current = &(named[word.substr(1)] = {});
    } else if (current != nullptr) {
      current->push_back(word);
    } else {
      fail<OptionError>("{} starts with '{}', but must start with @ and a name", flag, word);
    }
  }
  return named;
}

std::string help_for(const std::string& command) {
  const char* subject = is_among(command, reading) ? " FILE" : command == "op" ? " [NAME]" : "";
  std::string text = fmt::format("Usage: migraphx-driver {}{} [FLAG...]\n\n", command, subject);
  for (const Flag& flag : table) {
    if (is_among(command, flag.commands))
      text += fmt::format("  {:<36}{}\n", fmt::format("{} {}", flag.names, flag.form), flag.help);
  }
  return text;
}

}  // namespace ingot::driver
