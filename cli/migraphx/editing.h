// The driver's changes to a program that it has read.
#pragma once

#include <cstddef>
#include <string>

#include "program/program.h"

namespace ingot::driver {

/// The same program as a view of its model, so that each instruction stands for named values.
mgx::Program as_parsed(const mgx::Program& program);

/// Returns what the instruction before number `end` gives. It computes that from number `first` on, and
/// earlier results become parameters. Arithmetic on sizes stays, since no generated value could stand in for
/// it.
mgx::Program excerpt(const mgx::Program& parsed, std::size_t first, std::size_t end);
mgx::Program with_outputs(const mgx::Program& program, const mgx::Names& values);
mgx::Program with_literals_as_parameters(const mgx::Program& program);
/// One of the passes that have a meaning outside MIGraphX's compiler.
mgx::Program after_pass(const mgx::Program& program, const std::string& pass);

}  // namespace ingot::driver
