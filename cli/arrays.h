#pragma once

#include <filesystem>
#include <vector>

#include "ingot/program.h"

/// Files of arrays: .npy, .npz and ONNX's .pb. Failures are FileErrors and InputErrors that name the file.
namespace ingot::cli {

/// The one array of a file, or the one of this input's name.
Tensor read_array(const std::filesystem::path& file, const ValueInfo& input);

/// Arrays for some of the inputs, matched by name: those of a file, or of a folder's NAME.npy and input_N.pb.
/// A lone array needs no name if there is one input.
Inputs read_arrays(const std::filesystem::path& path, const std::vector<ValueInfo>& inputs);

/// The files that `read_arrays` reads, with those of their external data.
std::vector<std::filesystem::path> files_read(const std::filesystem::path& path,
                                              const std::vector<ValueInfo>& inputs);

/// The files and folders that each hold one or more samples of a set, in the order of their names.
std::vector<std::filesystem::path> parts_of_set(const std::filesystem::path& path,
                                                const std::vector<ValueInfo>& inputs);

/// NAME.npy, escaped as in a URL, so that every name has a file of its own inside a folder.
std::string npy_name(const std::string& name);

}  // namespace ingot::cli
