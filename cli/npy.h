#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "ingot/tensor.h"

namespace ingot::cli {

constexpr std::string_view npy_magic = "\x93NUMPY";

/// Reads NumPy's .npy format, in either byte order and either axis order. NumPy saves the types of ml_dtypes
/// as anonymous bytes, which are taken to be of the `expected` type. Throws a FileError that names `path`.
Tensor parse_npy(std::string_view contents, const std::filesystem::path& path, std::optional<DType> expected);

/// Types that NumPy lacks are widened to float32 or int8.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace ingot::cli
