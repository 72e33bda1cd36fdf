// The C library's functions of float and double, from AMD's device library. hiprtc's header has them too.
#pragma once

#if defined(__HIP__) && !defined(__HIPCC_RTC__)

#define INGOT_FUNCTION(name, definition)                         \
  template <class... Reals>                                      \
  __attribute__((device, always_inline)) auto name(Reals... x) { \
    return definition;                                           \
  }
#define INGOT_BUILT_IN(name)                                        \
  INGOT_FUNCTION(name, __builtin_##name(static_cast<double>(x)...)) \
  INGOT_FUNCTION(name##f, __builtin_##name##f(static_cast<float>(x)...))
#define INGOT_LINKED(name, doubles, floats)                                     \
  extern "C" __attribute__((device, const)) double __ocml_##name##_f64 doubles; \
  extern "C" __attribute__((device, const)) float __ocml_##name##_f32 floats;   \
  INGOT_FUNCTION(name, __ocml_##name##_f64(x...))                               \
  INGOT_FUNCTION(name##f, __ocml_##name##_f32(x...))
#define INGOT_OF_ONE(name) INGOT_LINKED(name, (double), (float))
#define INGOT_OF_TWO(name) INGOT_LINKED(name, (double, double), (float, float))

// clang-format off
INGOT_BUILT_IN(ceil) INGOT_BUILT_IN(copysign) INGOT_BUILT_IN(fabs) INGOT_BUILT_IN(floor) INGOT_BUILT_IN(fma)
INGOT_BUILT_IN(fmax) INGOT_BUILT_IN(fmin) INGOT_BUILT_IN(rint) INGOT_BUILT_IN(sqrt) INGOT_BUILT_IN(trunc)
INGOT_OF_ONE(acos) INGOT_OF_ONE(acosh) INGOT_OF_ONE(asin) INGOT_OF_ONE(asinh) INGOT_OF_ONE(atan)
INGOT_OF_ONE(atanh) INGOT_OF_ONE(cos) INGOT_OF_ONE(cosh) INGOT_OF_ONE(erf) INGOT_OF_ONE(erfc) INGOT_OF_ONE(exp)
INGOT_OF_ONE(exp2) INGOT_OF_ONE(expm1) INGOT_OF_ONE(log) INGOT_OF_ONE(log1p) INGOT_OF_ONE(log2)
INGOT_OF_ONE(rsqrt) INGOT_OF_ONE(sin) INGOT_OF_ONE(sinh) INGOT_OF_ONE(tan) INGOT_OF_ONE(tanh)
INGOT_OF_TWO(fmod) INGOT_OF_TWO(pow)
// clang-format on

#endif
