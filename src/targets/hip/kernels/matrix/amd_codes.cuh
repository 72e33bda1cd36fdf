// CDNA 4's conversions of the codes of MXFP4 and MXFP8, which also apply a block's scale.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"

namespace amd {

template <class T, class Code, int pair>
INGOT_DEVICE u32 convert_pair(u32 word, float scale) {
#if INGOT_CDNA >= 4
  if constexpr (is_same<Code, f4e2m1> && is_same<T, f16>) {
    return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(word, scale, pair));
  } else if constexpr (is_same<Code, f4e2m1>) {
    return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, pair));
  } else if constexpr (is_same<T, f16>) {
    return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, scale, pair % 2));
  } else {
    return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, scale, pair % 2));
  }
#endif
}

}  // namespace amd

template <class T, class Code>
INGOT_DEVICE u32 convert_codes(u32 word, int pair, float scale) {
  static_assert(sizeof(T) == 2 && (is_same<Code, f4e2m1> || is_same<Code, f8e4m3fn>));
  // The pair is a part of the instruction.
  return pair == 0   ? amd::convert_pair<T, Code, 0>(word, scale)
         : pair == 1 ? amd::convert_pair<T, Code, 1>(word, scale)
         : pair == 2 ? amd::convert_pair<T, Code, 2>(word, scale)
                     : amd::convert_pair<T, Code, 3>(word, scale);
}
