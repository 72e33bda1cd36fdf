#pragma once

#include "ingot/model.h"
#include "weights/spool.h"

namespace ingot {

/// Hands each initializer to the spool, if there is one, as soon as it has been read.
Model read_onnx(const std::filesystem::path& file, Spool* spool);

}  // namespace ingot
