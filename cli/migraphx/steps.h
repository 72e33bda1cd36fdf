// What the driver's commands are made of.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "flags.h"
#include "program/program.h"

namespace ingot::driver {

/// Refuses an --output or a --log-file that is one of `read`, or that a flag names for reading.
void protect_files(const Flags& flags, std::vector<std::filesystem::path> read);
/// Reads the file, and makes the changes that the flags ask for.
mgx::Program read_program(const Flags& flags, bool will_compile);
/// To --output, or else to standard output.
void write_program(const mgx::Program& program, const Flags& flags);

/// The model's inputs, on the host. Generated integers are 0 or 1, so that they can be indices.
mgx::Arguments make_inputs(const mgx::Program& program, const Flags& flags);
/// Quantizes, with `inputs` as the sample, and compiles.
void compile_program(mgx::Program& program, const Flags& flags, const mgx::Arguments& inputs);
/// Without offload_copy, moves the inputs to the device and adds buffers for the outputs.
mgx::Arguments placed(const mgx::Program& compiled, mgx::Arguments inputs);

/// Returns whether the target agrees with ref.
bool verify(const Flags& flags);

}  // namespace ingot::driver
