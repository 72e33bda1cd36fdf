// A program that gives hiprtc or NVRTC a compiler's command line:
//
//   rtc_child hiprtc|nvrtc LIBRARY... FLAG... SOURCE -o OUTPUT
//
// The last library is the compiler, and any before it are what it would fail to find. This uses the C library
// alone, so that hiprtc may bring a newer C++ one.
#include <dlfcn.h>
#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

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

/// The two compilers have the same functions, but for a prefix and their word for the result.
struct Compiler {
  const char* prefix;
  void* library = nullptr;

  /// Whether the function succeeded.
  template <class... Arguments>
  bool call(const char* function, Arguments... arguments) const {
    char name[64];
    std::snprintf(name, sizeof name, "%s%s", prefix, function);
    return reinterpret_cast<int (*)(Arguments...)>(require(dlsym(library, name), name))(arguments...) == 0;
  }
};

}  // namespace

int main(int count, char** words) {
  if (count < 6) return EXIT_FAILURE;
  const rlimit no_core_dump = {};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  Compiler compiler = {words[1]};
  const bool is_nvrtc = std::strcmp(compiler.prefix, "nvrtc") == 0;
  char** const source_name = words + count - 3;
  char** flags = words + 2;
  for (; flags < source_name && **flags != '-'; ++flags)
    compiler.library = require(dlopen(*flags, RTLD_LAZY), "loading the compiler");

  char* source = nullptr;
  std::size_t size = 0;
  if (getdelim(&source, &size, '\0', require(std::fopen(*source_name, "r"), "opening the source")) < 0)
    return EXIT_FAILURE;
  void* program = nullptr;
  if (!compiler.call("CreateProgram", &program, source, is_nvrtc ? "kernel.cu" : "kernel.hip", 0, nullptr,
                     nullptr))
    return EXIT_FAILURE;
  if (!compiler.call("CompileProgram", program, static_cast<int>(source_name - flags), flags)) {
    if (!compiler.call("GetProgramLogSize", program, &size)) return EXIT_FAILURE;
    char* log = allocate(size);
    compiler.call("GetProgramLog", program, log);
    std::fputs(log, stderr);
    return EXIT_FAILURE;
  }
  if (!compiler.call(is_nvrtc ? "GetCUBINSize" : "GetCodeSize", program, &size)) return EXIT_FAILURE;
  char* code = allocate(size);
  std::FILE* output = require(std::fopen(words[count - 1], "w"), "opening the output");
  const bool written = compiler.call(is_nvrtc ? "GetCUBIN" : "GetCode", program, code) &&
                       std::fwrite(code, 1, size, output) == size && std::fclose(output) == 0;
  return written ? EXIT_SUCCESS : EXIT_FAILURE;
}
