#include "ingot/error.h"
#include "ingot/model.h"

/// Any bytes give a model or an error about the model. With no folder, external data opens no file.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    ingot::parse_onnx(std::as_bytes(std::span(data, size)));
  } catch (const ingot::ModelError&) {
  } catch (const ingot::FileError&) {
  }
  return 0;
}
