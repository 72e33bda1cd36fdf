// The part of hiprtc's interface that rtc_child.cpp calls.
#pragma once

#include <cstddef>

struct _hiprtcProgram;

namespace ingot::hip {

enum class CompileStatus : unsigned { success = 0 };

#define INGOT_HIPRTC_FUNCTIONS(X)                                                              \
  X(hiprtcCreateProgram, CompileStatus,                                                        \
    (_hiprtcProgram**, const char*, const char*, int, const char* const*, const char* const*)) \
  X(hiprtcCompileProgram, CompileStatus, (_hiprtcProgram*, int, const char* const*))           \
  X(hiprtcGetProgramLogSize, CompileStatus, (_hiprtcProgram*, std::size_t*))                   \
  X(hiprtcGetProgramLog, CompileStatus, (_hiprtcProgram*, char*))                              \
  X(hiprtcGetCodeSize, CompileStatus, (_hiprtcProgram*, std::size_t*))                         \
  X(hiprtcGetCode, CompileStatus, (_hiprtcProgram*, char*))

}  // namespace ingot::hip
