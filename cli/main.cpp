#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>

#include "commands.h"
#include "doctor/doctor.h"
#include "ingot/error.h"
#include "ingot/log.h"
#include "ingot/option_table.h"
#include "migraphx/driver.h"
#include "output.h"

namespace {

using namespace ingot::cli;
using ingot::OptionInfo;
using ingot::OptionText;
using Words = std::vector<std::string>;

constexpr int exit_mismatch = 1;
constexpr int exit_error = 2;

constexpr const char* compiling_group = "Compiling";
constexpr const char* driver_group = "As in migraphx-driver";

/// How --help shows an option's value, and whether its flag may be repeated.
struct Form {
  const char* text;
  bool repeats = false;
};

template <class Value>
Form form_of(Value ingot::Options::* /*member*/) {
  if constexpr (std::is_same_v<Value, bool>) return {"BOOL"};
  if constexpr (std::is_same_v<Value, std::optional<double>>) return {"TOLERANCE"};
  if constexpr (std::is_same_v<Value, std::filesystem::path>) return {"FOLDER"};
  if constexpr (std::is_same_v<Value, ingot::Extents>) return {"N", true};
  if constexpr (requires(Value list) { list.emplace_back(); }) return {"NAME", true};
  if constexpr (std::is_same_v<Value, std::map<std::string, std::string>>) return {"INPUT=OUTPUT", true};
  if constexpr (requires { typename Value::mapped_type; }) return {"NAME=TYPE", true};
  return {std::is_constructible_v<Value, int> ? "N" : "NAME"};
}

Form form_of(OptionInfo::Shapes /*member*/) { return {"NAME=SIZES", true}; }

/// Adds a command's flags, under headings.
class Flags {
 public:
  Flags(CLI::App& command, Arguments& arguments) : command_(command), arguments_(arguments) {}

  template <class T>
  CLI::Option* single(const char* flag, T& value, const char* form, const char* help) {
    return command_.add_option(flag, value, help)->type_name(form)->group(group_);
  }
  /// `read` gives the value of an OptionText. CLI11's own reading takes 010 for eight, and nothing for zero.
  template <class T, class Read>
  void number(const char* flag, T& value, Read read, const char* form, const char* help) {
    CLI::Option* option = command_.add_option(flag)->description(help)->type_name(form)->group(group_);
    option->each([&value, read, name = option->get_name()](const std::string& word) {
      value = static_cast<T>(std::invoke(read, OptionText{name, word}));
    });
  }
  CLI::Option* repeated(const char* flag, Words& values, const char* form, const char* help) {
    return single(flag, values, form, help)->allow_extra_args(false);
  }
  CLI::Option* toggle(const char* flag, bool& value, const char* help) {
    return command_.add_flag(flag, value, help)->group(group_);
  }
  void ignore(const char* flag) { command_.add_flag(flag)->group(""); }

  /// The flag for a row of the table of options. By default it is the row's name, with dashes.
  CLI::Option* option(const std::string& name, std::string flag = "") {
    const OptionInfo& info = ingot::find_option(name);
    if (flag.empty()) {
      flag = "--" + name;
      std::ranges::replace(flag, '_', '-');
    }
    const auto apply = [&arguments = arguments_, &info, flag](const std::string& word) {
      ingot::apply_flag(arguments.options, info, {flag.substr(flag.find("--")), word});
      arguments.given.insert(info.name);
    };
    const auto apply_all = [apply](const Words& words) { std::ranges::for_each(words, apply); };
    const Form form = std::visit([](auto member) { return form_of(member); }, info.member);
    added_.insert(name);
    CLI::Option* added = form.repeats ? command_.add_option_function<Words>(flag, apply_all)
                                      : command_.add_option_function<std::string>(flag, apply);
    return added->description(info.help)->type_name(form.text)->allow_extra_args(false)->group(group_);
  }

  /// The file, and what changes its inputs and outputs.
  Flags& model() {
    DriverFlags& driver = arguments_.driver;
    single("model", arguments_.model, "FILE",
           "An ONNX or .pt2 file, a saved program, or OWNER/REPOSITORY/FILE.onnx")
        ->required();
    option("shapes", "--shape");
    group_ = compiling_group;
    option("io_types", "--io-type");
    option("outputs", "--output");
    option("outputs", "--output-names")->allow_extra_args()->description("The same, for several");
    option("state", "--state");
    group_ = driver_group;
    single("--input-dim", driver.input_dims, "@NAME SIZE", "Fixes inputs: @x 1 3 224 224");
    single("--dim-param", driver.dim_params, "@NAME SIZE", "Fixes symbols: @batch 8");
    const auto size = [](const OptionText& given) { return given.integer(1); };
    number("--batch", driver.batch, size, "N", "The size of every axis that is still free");
    toggle("--tf", driver.is_tensorflow, "")->group("");
    ignore("--onnx");
    ignore("--migraphx");
    return done();
  }

  Flags& target() {
    option("target", "-t,--target");
    option("device");
    return *this;
  }

  /// What decides a platform's settings.
  Flags& settings() {
    target();
    group_ = compiling_group;
    for (const char* name : {"tune", "replay", "verify_replay"}) option(name);
    return done();
  }

  Flags& compiling() {
    model().settings().requests();
    DriverFlags& driver = arguments_.driver;
    group_ = compiling_group;
    option("precision", "-p,--precision");
    for (const OptionInfo& info : ingot::option_table()) {
      if (!added_.contains(info.name)) option(info.name);
    }
    repeated("--calibration", arguments_.calibration, "PATH",
             "Samples: a .npy, .npz or .pb file, or a folder");
    number("--max-error", arguments_.max_error, &OptionText::real, "ERROR",
           "Layers return to float until the samples are within it");
    for (const char* name : {"fp16", "bf16", "int8", "fp8"})
      choice(name, name, driver.precisions, "--precision");
    choice("int4-weights", "int4", driver.precisions, "--precision");
    toggle("--exhaustive-tune", driver.exhaustive_tune, "Like --tune exhaustive");
    group_ = driver_group;
    for (const char* name : {"cpu", "ref"}) choice(name, name, driver.targets, "--target");
    command_
        .add_flag_callback(
            "--gpu", [&driver] { driver.targets.emplace_back("gpu"); }, "Needs a GPU of either make")
        ->group(group_);
    toggle("--enable-offload-copy", driver.offload_copy, "Times requests with their inputs on the host");
    ignore("--disable-fast-math");
    ignore("--binary");
    return done();
  }

  Flags& timing() {
    compiling();
    const auto runs = [](const OptionText& given) { return given.integer(1, 10'000'000); };
    number("-n,--runs,--iterations", arguments_.runs, runs, "N", "How many runs to time; by default, 100");
    ignore("-d,--detailed");
    return *this;
  }

  void tolerances() {
    DriverFlags& driver = arguments_.driver;
    const auto bound = [&](const char* flag, std::optional<double>& value, const char* help) {
      number(flag, value, &OptionText::real, "ERROR", help);
    };
    bound("--tolerance", arguments_.tolerance, "The relative error allowed; by default, the precision's");
    toggle("--no-bisect", arguments_.skips_bisecting, "Does not look for a mismatch's cause");
    group_ = driver_group;
    bound("--atol", driver.atol, "The absolute error allowed in each element");
    bound("--rtol", driver.rtol, "The relative error allowed in each element, on top of that");
    bound("--rms-tol", driver.rms_tol, "The root mean square error allowed, over the largest magnitude");
    ignore("-b,--bisect");
    ignore("--ref-use-double");
  }

 private:
  Flags& requests() {
    group_ = "Inputs";
    repeated("-i,--input", arguments_.inputs, "NAME=FILE",
             "A .npy, .npz or .pb file; other inputs are generated");
    option("seed");
    single("--fill0", arguments_.zeros, "NAME", "Inputs to fill with zeros");
    single("--fill1", arguments_.ones, "NAME", "Inputs to fill with ones");
    group_ = driver_group;
    single("--load-arg", arguments_.driver.load_args, "@NAME FILE", "Like --input");
    return done();
  }

  void choice(const std::string& flag, const std::string& name, Words& chosen, const std::string& like) {
    command_
        .add_flag_callback(
            "--" + flag, [&chosen, name] { chosen.push_back(name); }, "Like " + like + " " + name)
        ->group(group_);
  }

  Flags& done() {
    group_ = "Options";
    return *this;
  }

  CLI::App& command_;
  Arguments& arguments_;
  const char* group_ = "Options";
  std::set<std::string> added_;
};

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", INGOT_VERSION);
    Arguments& given = arguments_;
    add("read", "Show a model's inputs, outputs, operators and nodes", read_command)
        .model()
        .toggle("--brief", given.is_brief, "Leaves out the nodes");
    add("params", "Show a model's inputs and outputs", params_command).model();
    Flags compile = add("compile", "Compile a model, and save the program", compile_command);
    compile.compiling().single("-o", given.program_file, "FILE", "Where to save the program");
    compile.single("--export", given.export_file, "FILE", "Writes the model as ONNX, after quantization");
    add("run", "Run a model once, and show its outputs", run_command)
        .compiling()
        .single("--save", given.save_folder, "FOLDER", "Writes each output there as NAME.npy");
    add("time", "Time a model", time_command).timing();
    add("perf", "Time a model, and each of its steps", perf_command)
        .timing()
        .single("--report", given.report_file, "FILE", "Writes an HTML page");
    add("verify", "Compare a target's outputs with the reference's, and find why they differ", verify_command)
        .compiling()
        .tolerances();
    add("onnx", "List the supported operators", onnx_command).ignore("-l,--list");
    add("info", "Show each target's device, and its settings with their reasons", info_command).settings();
    const auto examine = [this](const Arguments& arguments) {
      const ingot::Options options = options_for(arguments, {});
      return part_.empty() ? doctor(options, speed_, INGOT_VERSION) : Result{{}, doctor_part(options, part_)};
    };
    Flags examining = add("doctor", "Test a GPU's kernels and replay, and print a report", examine).target();
    examining.toggle("--speed", speed_, "Also times the main kernels, against the chip's peak");
    examining.option("tune");
    examining.single("--part", part_, "", "")->group("");
    // Last, or each command would inherit it.
    app_.footer(
        "The Python package adds `ingot serve`, and for language models `ingot generate` and `ingot chat`.");
  }

  int run(int argc, char** argv) {
    if (argc > 1 && argv[1][0] != '-') require_command(argv[1]);
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : exit_error;
    }
    const CLI::App* command = app_.get_subcommands().front();
    for (const CLI::Option* flag : command->get_options()) {
      if (flag->count() > 0 && flag->get_group() == compiling_group)
        arguments_.compile_flags.push_back(flag->get_name());
    }
    if (prints_json_) keep_standard_output_for_json();
    const Result result = commands_.at(command)(arguments_);
    if (prints_json_) std::puts(to_string(result.fields).c_str());
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      throw ingot::FileError("cannot write to standard output");
    return result.passed ? 0 : exit_mismatch;
  }

 private:
  using Command = std::function<Result(const Arguments&)>;

  void require_command(const std::string& word) const {
    if (word == "generate" || word == "chat" || word == "serve")
      throw ingot::OptionError(fmt::format("'{0}' comes with the Python package: python -m ingot {0}", word));
    Words names;
    for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
    if (std::ranges::count(names, word) == 0)
      throw ingot::OptionError(fmt::format("'{}' is no command: choose from {}", word, joined(names)));
  }

  Flags add(const char* name, const char* description, const Command& action) {
    CLI::App* command = app_.add_subcommand(name, description);
    commands_[command] = action;
    Flags flags(*command, arguments_);
    flags.toggle("--json", prints_json_, "Prints JSON, and sends the usual lines to standard error");
    return flags;
  }

  CLI::App app_{"Compiles an ONNX model, and runs it on a GPU or the CPU.", "ingot"};
  std::map<const CLI::App*, Command> commands_;
  Arguments arguments_;
  bool prints_json_ = false;
  std::string part_;
  bool speed_ = false;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 0 && std::filesystem::path(argv[0]).filename() == "migraphx-driver")
    return ingot::driver::run({argv + 1, argv + argc});
  ingot::set_log_sink([](ingot::LogLevel level, const std::string& message) {
    constexpr std::array names = {"debug", "info", "warning", "error"};
    write_error_line(fmt::format("ingot {}: {}", names[static_cast<int>(level)], message));
  });
  return CommandLine().run(argc, argv);
} catch (const std::bad_alloc&) {
  write_error_line("ingot: there is not enough memory");
  return exit_error;
} catch (const std::exception& error) {
  write_error_line(std::string("ingot: ") + error.what());
  return exit_error;
}
