#pragma once

#include <filesystem>

#include "llm/checkpoint/parameters.h"
#include "model/json.h"

namespace ingot::llm {

/// What a decoder was built from.
struct DecoderSource {
  std::filesystem::path folder;
  Json config;
  Parameters parameters;
};

}  // namespace ingot::llm
