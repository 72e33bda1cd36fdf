#pragma once

#include <filesystem>
#include <optional>

#include "ingot/tensor.h"

namespace ingot::cli {

/// Reads NumPy's .npy format, in either byte order and either axis order. NumPy saves the types of ml_dtypes
/// as anonymous bytes, which are taken to be of the `expected` type. Throws a FileError.
Tensor read_npy(const std::filesystem::path& path, std::optional<DType> expected);

/// Types that NumPy lacks are widened to float32 or int8.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace ingot::cli
