// Decodes FP4 weights to FP8 (E4M3), as fp8/reference.py specifies: a code times its block scale is
// exact in FP16, and is then rounded once.
#pragma once
#include "kernels/w4/decoders/fp4.cuh"

// For the two outputs that share a word of codes. Each one's largest scale is moved to 2^15, FP16's
// highest power of two, because `spread_codes` gives the codes times 2^-14.
struct Fp8Rows {
  u32 shifts;  // for the exponent fields of both

  __device__ __forceinline__ Fp8Rows() {}

  // The arguments are the exponents of the two outputs' largest scales.
  __device__ __forceinline__ Fp8Rows(int first, int second) {
    auto shift = [](int exponent) {
      if (GROUP == 16) return (15 - exponent) << 10;
      const int added = BF16 ? 30 - (exponent + 127) : 8 * (15 - exponent);  // to a stored byte
      return added < 0 ? 0x8000 - added : added;  // as a subnormal FP16 number
    };
    shifts = shift(first) | shift(second) << 16;
  }

  // What a sum of this output's products must be multiplied by.
  static __device__ __forceinline__ float unit(int exponent) {
    return __int_as_float((exponent - 1 + 127) << 23);
  }

  // Two stored bytes, as FP16.
  __device__ __forceinline__ u32 scales(u16 bytes) const {
    u32 halves;
    if (GROUP == 16) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
      return halves + shifts;
    }
    // Subnormal numbers add up as integers do. `relu` zeroes a scale that is too small for FP16,
    // and `min` keeps that of a block of zeros finite.
    asm("fma.rn.relu.f16x2 %0, %1, %2, %3; min.f16x2 %0, %0, %4;"
        : "=r"(halves)
        : "r"(__byte_perm(bytes, 0, 0x4140)), "r"(0x3C003C00), "r"(shifts),
          "r"((BF16 ? 30 : 8 * 30) * 0x00010001));
    return halves << (BF16 ? 10 : 7);
  }
};

// The four pairs of `decode_codes`, always in FP16. A code's bits fit the upper byte of a half.
__device__ __forceinline__ void spread_codes(u32 (&pairs)[4], u32 word) {
  if (NATIVE_ORDER) word = interleaved(word);
#pragma unroll
  for (int odd = 0; odd < 2; odd++) {
    const u32 signs = odd ? word : word << 4, sizes = odd ? word >> 3 : word << 1;
    u32 bytes;  // bit 7 of each from `signs`, and the others from `sizes`
    asm("lop3.b32 %0, %1, %2, 0x80808080, 0xE4;" : "=r"(bytes) : "r"(signs), "r"(sizes));
    pairs[odd] = bytes << 8 & 0x8E008E00, pairs[2 + odd] = bytes & 0x8E008E00;
  }
}

// A lane's four inputs of a tile, for each of a word's two outputs. They are inputs 2t, 2t + 1,
// 2t + 8 and 2t + 9, which fp8/inputs.cu puts side by side too.
__device__ __forceinline__ void decode_to_fp8(u32& first, u32& second, u32 word, u32 scales) {
  u32 pairs[4], bytes[2];
  spread_codes(pairs, word);
#pragma unroll
  for (int row = 0; row < 2; row++) {
    asm("{.reg .b32 low, high; .reg .b16 a, b;"
        "mul.rn.f16x2 low, %1, %3; mul.rn.f16x2 high, %2, %3;"
        "cvt.rn.satfinite.e4m3x2.f16x2 a, low; cvt.rn.satfinite.e4m3x2.f16x2 b, high;"
        "mov.b32 %0, {a, b};}"
        : "=r"(bytes[row])
        : "r"(pairs[2 * row]), "r"(pairs[2 * row + 1]), "r"(half_twice(scales, row)));
  }
  first = bytes[0], second = bytes[1];
}
