// A program's file is one of Ingot's saved programs, with its Description as the name of its graph.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "program/program.h"

namespace ingot::mgx {

Model described(Model model, const Description& description);

void save(const Program& program, const std::filesystem::path& file);
std::string save_bytes(const Program& program);
/// The instructions, for other tools to read, and then the saved program in hexadecimal.
std::string save_json(const Program& program);

/// Reads any of those, or what `ingot::Program::save` wrote.
Program load(const std::filesystem::path& file, Gpu which);
/// `description` stands in for the one that the bytes lack.
Program load_bytes(std::string_view bytes, Gpu which, const Description* description = nullptr);

/// In MIGraphX's own format, which is MessagePack.
void save_argument(const Tensor& tensor, const std::filesystem::path& file);
Tensor load_argument(const std::filesystem::path& file);

}  // namespace ingot::mgx
