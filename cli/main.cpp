#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>

#include "api/named_options.h"
#include "base/check.h"
#include "commands.h"
#include "doctor.h"
#include "ingot/log.h"
#include "output.h"

namespace {

using namespace ingot::cli;
using ingot::GivenValue;
using Words = std::vector<std::string>;

constexpr int exit_mismatch = 1;
constexpr int exit_error = 2;

constexpr const char* compiling_group = "Compiling";
constexpr const char* driver_group = "As in migraphx-driver";

/// Adds a command's flags, under headings.
class Flags {
 public:
  Flags(CLI::App& command, Arguments& arguments) : command_(command), arguments_(arguments) {}

  template <class T>
  CLI::Option* single(const char* flag, T& value, const char* form, const char* help) {
    return command_.add_option(flag, value, help)->type_name(form)->group(group_);
  }
  /// `read` gives the value of a GivenValue. CLI11's own reading takes 010 for eight, and nothing for zero.
  template <class T, class Read>
  void number(const char* flag, T& value, Read read, const char* form, const char* help) {
    CLI::Option* option = command_.add_option(flag)->description(help)->type_name(form)->group(group_);
    option->each([&value, read, name = option->get_name()](const std::string& word) {
      value = static_cast<T>(std::invoke(read, GivenValue{name, word}));
    });
  }
  CLI::Option* repeated(const char* flag, Words& values, const char* form, const char* help) {
    return single(flag, values, form, help)->allow_extra_args(false);
  }
  CLI::Option* toggle(const char* flag, bool& value, const char* help) {
    return command_.add_flag(flag, value, help)->group(group_);
  }
  void ignore(const char* flag) { command_.add_flag(flag)->group(""); }

  /// The file, and what changes its inputs and outputs.
  Flags& model() {
    DriverFlags& driver = arguments_.driver;
    single("model", arguments_.model, "FILE", "An ONNX file or a saved program")->required();
    repeated("--shape", arguments_.shapes, "NAME=SIZES",
             "Fixes an input or a symbol: x=1x3x224x224, batch=8");
    group_ = compiling_group;
    repeated("--io-type", arguments_.io_types, "NAME=TYPE",
             "A new type for an input or an output: x=float16");
    repeated("--output", arguments_.options.outputs, "NAME",
             "A value to return instead of the model's outputs");
    single("--output-names", arguments_.options.outputs, "NAME", "The same, for several");
    group_ = driver_group;
    single("--input-dim", driver.input_dims, "@NAME SIZE", "Fixes inputs: @x 1 3 224 224");
    single("--dim-param", driver.dim_params, "@NAME SIZE", "Fixes symbols: @batch 8");
    const auto size = [](const GivenValue& given) { return given.count(1); };
    number("--batch", driver.batch, size, "N", "The size of every axis that is still free");
    toggle("--tf", driver.is_tensorflow, "")->group("");
    ignore("--onnx");
    ignore("--migraphx");
    return done();
  }

  Flags& target() {
    single("-t,--target", arguments_.target, "NAME", "auto (the default), ref, cpu, cuda or hip");
    number("--device", arguments_.device, &GivenValue::small_count, "N", "Which GPU");
    return *this;
  }

  /// What decides a platform's settings.
  Flags& settings() {
    target();
    group_ = compiling_group;
    single("--tune", arguments_.tune, "NAME", "none, quick (the default) or exhaustive");
    single("--replay", arguments_.replay, "NAME", "off, straight or all; by default, the platform's choice");
    number("--verify-replay", arguments_.options.verify_replay, &GivenValue::real, "TOLERANCE",
           "Checks each recording against an eager run");
    return done();
  }

  Flags& compiling() {
    model().settings().requests();
    ingot::Options& options = arguments_.options;
    DriverFlags& driver = arguments_.driver;
    group_ = compiling_group;
    number("--threads", options.threads, &GivenValue::small_count, "N",
           "For CPU work; by default, one for each processor");
    single("-p,--precision", arguments_.precision, "NAME",
           "fp32 (the default), tf32, fp16, bf16, int8, fp8 or int4");
    repeated("--calibration", arguments_.calibration, "PATH",
             "Samples: a .npy, .npz or .pb file, or a folder");
    number("--max-error", arguments_.max_error, &GivenValue::real, "ERROR",
           "Layers return to float until the samples are within it");
    repeated("--keep-float", options.keep_float, "PATTERN", "Nodes that keep their precision: '/head/*'");
    repeated("--kernels", arguments_.kernels, "NAMES", "Any of portable, native and vendor")->delimiter(',');
    single("--dump", arguments_.dump_folder, "FOLDER", "Keeps the IR after each pass, and the kernels");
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
    const auto runs = [](const GivenValue& given) { return given.count(1, 10'000'000); };
    number("-n,--runs,--iterations", arguments_.runs, runs, "N", "How many runs to time; by default, 100");
    ignore("-d,--detailed");
    return *this;
  }

  void tolerances() {
    DriverFlags& driver = arguments_.driver;
    const auto bound = [&](const char* flag, std::optional<double>& value, const char* help) {
      number(flag, value, &GivenValue::real, "ERROR", help);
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
    number("--seed", arguments_.options.seed, &GivenValue::seed, "N",
           "For generated inputs and random operators");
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
      return part_.empty() ? doctor(options, INGOT_VERSION) : Result{{}, doctor_part(options, part_)};
    };
    add("doctor", "Test a GPU's kernels and replay, and print a report", examine)
        .target()
        .single("--part", part_, "", "")
        ->group("");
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
      ingot::fail<ingot::FileError>("cannot write to standard output");
    return result.passed ? 0 : exit_mismatch;
  }

 private:
  using Command = std::function<Result(const Arguments&)>;

  void require_command(const std::string& word) const {
    Words names;
    for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
    if (std::ranges::count(names, word) == 0)
      ingot::fail<ingot::OptionError>("'{}' is no command: choose from {}", word, ingot::join(names));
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
};

}  // namespace

int main(int argc, char** argv) try {
  ingot::set_log_sink([](ingot::LogLevel level, const std::string& message) {
    constexpr std::array names = {"debug", "info", "warning", "error"};
    write_error_line(ingot::text("ingot {}: {}", names[static_cast<int>(level)], message));
  });
  return CommandLine().run(argc, argv);
} catch (const std::bad_alloc&) {
  write_error_line("ingot: there is not enough memory");
  return exit_error;
} catch (const std::exception& error) {
  write_error_line(std::string("ingot: ") + error.what());
  return exit_error;
}
