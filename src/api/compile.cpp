#include "api/targets.h"
#include "runtime/program_impl.h"

namespace ingot {

Program compile(Model model, const Options& options) {
  auto impl = std::make_shared<Program::Impl>(std::move(model), options, open_target);
  impl->prepare_likely_plan();
  return Program(std::move(impl));
}

Program compile(const std::filesystem::path& onnx_file, const Options& options) {
  return compile(read_onnx(onnx_file), options);
}

}  // namespace ingot
