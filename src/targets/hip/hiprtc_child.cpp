// A program that gives hiprtc a compiler's command line: hiprtc_child LIBRARY FLAG... SOURCE -o OUTPUT.
//
// hiprtc compiles one kernel at a time in a process, and crashes it on a chip that it does not know. This
// uses the C library alone, so that hiprtc may bring a newer C++ one.
#include <dlfcn.h>
#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>

#include "targets/hip/abi.h"

namespace {

using ingot::hip::CompileStatus;

template <class Pointer>
Pointer* require(Pointer* pointer, const char* what) {
  if (pointer != nullptr) return pointer;
  const char* reason = dlerror();
  std::fprintf(stderr, "%s: %s\n", what, reason != nullptr ? reason : "failed");
  std::exit(EXIT_FAILURE);
}

char* allocate(std::size_t bytes) {
  return require(static_cast<char*>(std::calloc(bytes + 1, 1)), "allocating");
}

}  // namespace

int main(int count, char** words) {
  if (count < 5) return EXIT_FAILURE;
  const rlimit no_core_dump = {};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  void* library = require(dlopen(words[1], RTLD_LAZY), "loading hiprtc");
#define INGOT_IMPORT_HIPRTC(name, Result, parameters) \
  const auto name = reinterpret_cast<Result(*) parameters>(require(dlsym(library, #name), #name));
  INGOT_HIPRTC_FUNCTIONS(INGOT_IMPORT_HIPRTC)

  char* source = nullptr;
  std::size_t size = 0;
  if (getdelim(&source, &size, '\0', require(std::fopen(words[count - 3], "r"), "opening the source")) < 0)
    return EXIT_FAILURE;
  _hiprtcProgram* program = nullptr;
  if (hiprtcCreateProgram(&program, source, "kernel.hip", 0, nullptr, nullptr) != CompileStatus::success)
    return EXIT_FAILURE;
  if (hiprtcCompileProgram(program, count - 5, words + 2) != CompileStatus::success) {
    if (hiprtcGetProgramLogSize(program, &size) != CompileStatus::success) return EXIT_FAILURE;
    char* log = allocate(size);
    hiprtcGetProgramLog(program, log);
    std::fputs(log, stderr);
    return EXIT_FAILURE;
  }
  if (hiprtcGetCodeSize(program, &size) != CompileStatus::success) return EXIT_FAILURE;
  char* code = allocate(size);
  std::FILE* output = require(std::fopen(words[count - 1], "w"), "opening the output");
  const bool written = hiprtcGetCode(program, code) == CompileStatus::success &&
                       std::fwrite(code, 1, size, output) == size && std::fclose(output) == 0;
  return written ? EXIT_SUCCESS : EXIT_FAILURE;
}
