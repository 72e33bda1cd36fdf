#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "llm/checkpoint/parameters.h"
#include "model/json.h"

namespace ingot::llm {

/// What a decoder was built from.
struct DecoderSource {
  std::filesystem::path folder;
  Json config;
  /// Closed.
  Checkpoint checkpoint;
  Parameters parameters;
  /// That of the embeddings, which stands for the checkpoint's.
  DType dtype = DType::f32;
  /// The tokenizer and the generation settings, by file name. The folder need not outlast the decoder.
  std::map<std::string, std::string> companions;
};

std::map<std::string, std::string> read_companions(const std::filesystem::path& folder);

/// Writes a checkpoint that transformers loads, with the source folder's tokenizer and generation settings.
/// Quantized matrices are in the format of compressed-tensors. Any that it cannot describe are written as the
/// floats that their codes stand for. No file is replaced until all are written.
void save_checkpoint(const DecoderSource& source, const std::filesystem::path& folder);

}  // namespace ingot::llm
