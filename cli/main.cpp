#include <CLI/CLI.hpp>

#include "commands.h"
#include "doctor.h"
#include "output.h"

namespace {

using ingot::cli::Arguments;

constexpr int exit_mismatch = 1;
constexpr int exit_error = 2;

template <class T>
CLI::Option* add_single(CLI::App& command, const char* flag, T& value, const char* form, const char* help) {
  return command.add_option(flag, value, help)->type_name(form)->capture_default_str();
}

/// The flags that decide a platform's settings.
void add_target_flags(CLI::App& command, Arguments& arguments) {
  ingot::Options& options = arguments.options;
  add_single(command, "-t,--target", options.target, "NAME", "auto, ref, cpu, cuda or hip");
  add_single(command, "--device", options.device, "N", "Which GPU");
  add_single(command, "--tune", arguments.tune, "NAME", "none, quick or exhaustive");
  add_single(command, "--replay", arguments.replay, "NAME",
             "off, straight or all; by default, the platform's choice");
  add_single(command, "--verify-replay", options.verify_replay, "TOLERANCE",
             "Checks each recording against an eager run");
}

CLI::App& add_command(CLI::App& app, const char* name, const char* description, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, description);
  const auto single = [&](const char* flag, auto& value, const char* form, const char* help) {
    return add_single(command, flag, value, form, help);
  };
  const auto repeated = [&](const char* flag, std::vector<std::string>& values, const char* form,
                            const char* help) {
    return command.add_option(flag, values, help)->type_name(form)->allow_extra_args(false);
  };
  ingot::Options& options = arguments.options;
  single("model", arguments.model, "FILE", "An ONNX file")->required();
  repeated("-i,--input", arguments.inputs, "NAME=FILE", "A .npy file for an input; the others are generated");
  single("--seed", arguments.seed, "N", "For generated inputs");
  repeated("--shape", arguments.shapes, "NAME=SIZES", "Fixes an input or a symbol: x=1x3x224x224, batch=8");
  add_target_flags(command, arguments);
  single("--threads", options.threads, "N", "For CPU work; by default, one for each processor");
  single("-p,--precision", arguments.precision, "NAME", "fp32, tf32, fp16 or bf16");
  repeated("--keep-float", options.keep_float, "PATTERN", "Nodes that keep their precision: '/head/*'");
  repeated("--io-type", arguments.io_types, "NAME=TYPE", "A new type for an input or an output: x=float16");
  repeated("--output", options.outputs, "NAME", "A value of the model to return instead of its own outputs");
  repeated("--kernels", arguments.kernels, "NAMES", "Any of portable, native and vendor")->delimiter(',');
  single("--dump", arguments.dump_folder, "FOLDER", "Keeps the IR after each pass, and the kernels");
  return command;
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  CLI::App app("Compiles an ONNX model, and runs it on a GPU or the CPU.", "ingot");
  app.require_subcommand(1);
  app.set_version_flag("--version", INGOT_VERSION);
  CLI::App& run = add_command(app, "run", "Run a model once, and show its outputs", arguments);
  run.add_option("--save", arguments.save_folder, "Writes each output there as NAME.npy")
      ->type_name("FOLDER");
  CLI::App& perf = add_command(app, "perf", "Time a model, and each of its steps", arguments);
  perf.add_option("--runs", arguments.runs, "How many runs to time")->check(CLI::Range(1, 10'000'000));
  CLI::App& verify = add_command(app, "verify", "Compare a target's outputs with the reference's", arguments);
  verify.add_option("--tolerance", arguments.tolerance,
                    "The relative error allowed; by default, the precision's");
  CLI::App& info =
      *app.add_subcommand("info", "Show each target's device, and its settings with their reasons");
  add_target_flags(info, arguments);
  CLI::App& doctor = *app.add_subcommand("doctor", "Test a GPU's kernels and replay, and print a report");
  add_single(doctor, "-t,--target", arguments.options.target, "NAME", "cuda or hip; auto tries both");
  add_single(doctor, "--device", arguments.options.device, "N", "Which GPU");
  std::string part;
  doctor.add_option("--part", part)->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : exit_error;
  }

  ingot::cli::add_installed_library_folders();
  if (doctor.parsed()) {
    const bool passed = part.empty() ? ingot::cli::doctor(arguments.options, INGOT_VERSION)
                                     : ingot::cli::doctor_part(arguments.options, part);
    return passed ? 0 : exit_mismatch;
  }
  if (info.parsed()) ingot::cli::info(arguments);
  if (run.parsed()) ingot::cli::run(arguments);
  if (perf.parsed()) ingot::cli::perf(arguments);
  if (verify.parsed() && !ingot::cli::verify(arguments)) return exit_mismatch;
  return 0;
} catch (const std::exception& error) {
  ingot::cli::write_line(stderr, std::string("ingot: ") + error.what());
  return exit_error;
}
