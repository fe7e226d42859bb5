// Decodes FP4 weights in Humming's layout (see fp4/humming_layout.py) to 16-bit floats.
// The launcher defines GROUP, the inputs per block scale: 16 for NVFP4, or 32 for MXFP4. With
// NATIVE_ORDER, a word has its nibbles in the order that Humming uses on Blackwell.
#pragma once
#include "kernels/include/numbers.cuh"

// The low or the high half of a word, in both halves.
__device__ __forceinline__ u32 half_twice(u32 word, int high) {
  u32 both;
  if (high) {
    asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi};}" : "=r"(both) : "r"(word));
  } else {
    asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo};}" : "=r"(both) : "r"(word));
  }
  return both;
}

__device__ __forceinline__ u32 multiply_by_half(u32 a, u32 b, int high) {
  return multiply(a, half_twice(b, high));
}

// Moves nibble 2 * p + b of a word in the native order to nibble p + 4 * b.
__device__ __forceinline__ u32 interleaved(u32 word) {
  const u32 swapped = (word ^ word >> 4) & 0x00F000F0;  // the middle nibbles of each half
  return __byte_perm(word ^ swapped ^ swapped << 4, 0, 0x3120);
}

// Nibbles `pair` and `pair + 4` of a word. Their bits, moved to the sign and to the bottom of
// the exponent, are the values times 2^-126 in BF16 and 2^-14 in FP16.
__device__ __forceinline__ u32 decode_codes(u32 word, int pair) {
  if (NATIVE_ORDER) word = interleaved(word);
#if BF16
  // One multiplication makes both shifts.
  const u32 nibbles = (pair < 2 ? word : word >> 8) & (pair % 2 ? 0x00F000F0 : 0x000F000F);
  return nibbles * (pair % 2 ? 0x0104 : 0x1040) & 0x81C081C0;
#else
  const u32 top = word << (12 - 4 * pair);
  const u32 values = (top & 0x80008000) | (top >> 3 & 0x0E000E00);
  return GROUP == 32 ? multiply(values, 0x6C006C00) : values;  // 2^12, or small scales underflow
#endif
}

// A decoded code times its decoded scale is exact, and equals the weight divided by UNSCALE.
constexpr float UNSCALE = GROUP == 16 ? 128.0f : BF16 ? 1.0f : 4.0f;

// The scales in bytes 2 * half and 2 * half + 1 of a word.
__device__ __forceinline__ u32 decode_scales(u32 word, int half) {
#if GROUP == 16
  u32 halves;
#if HAS_FP8
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)(word >> 16 * half)));
#else
  const u32 bits = __byte_perm(word, 0, half ? 0x4342 : 0x4140) << 7;  // the scales times 2^-8
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(bits), "r"(0x5C005C00));
#endif
  // E4M3 is normal in FP16, so BF16 times 2^119 is a shift and a new bias. That fails for a
  // scale of zero, whose codes are zero as well.
  return BF16 ? (halves >> 3) + 231 * 0x00800080u : multiply(halves, 0x58005800);
#else
  // In BF16 no byte is above 127. In FP16 a byte is already the exponent field, times 8.
  return __byte_perm(word, 0, half ? 0x4342 : 0x4140) * 128 + (BF16 ? 126 * 0x00800080u : 0);
#endif
}

// A lane's part of 16 outputs x 16 inputs, as the first operand of `mma`.
__device__ __forceinline__ void decode_word(u32 (&w)[4], u32 word, u32 two_scales) {
#pragma unroll
  for (int i = 0; i < 4; i++) {  // `mma` takes the halves of the outputs first, then of the inputs
    w[i] = multiply_by_half(decode_codes(word, i % 2 * 2 + i / 2), two_scales, i % 2);
  }
}

// The same for a tile's 16 outputs from 16 * rows on.
__device__ __forceinline__ void decode_fragment(u32 (&w)[4], uint4 codes, uint2 scales, int rows) {
  decode_word(w, word_of(codes, rows), decode_scales(rows < 2 ? scales.x : scales.y, rows % 2));
}

// A lane's codes and scales of the TILES tiles that start at output `row` and at `input`.
template <int TILES>
__device__ __forceinline__ void load_tiles(uint4 (&packed)[TILES], uint2 (&bytes)[TILES],
                                           const char* codes, const char* scales, int row,
                                           int input, int lane) {
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    const size_t k = input + 16 * tile, n = row;
    packed[tile] = *reinterpret_cast<const uint4*>(codes + (k / 16 * PADDED_N + n) * 8 + 16 * lane);
    bytes[tile] = *reinterpret_cast<const uint2*>(scales + k / GROUP * PADDED_N + n + lane / 4 * 8);
  }
}

// See "Weight decoders" in few_tokens.cu.
struct Fp4Decoder {
  static __device__ __forceinline__ float factor(const float* factors, int output) {
    return factors[output] * UNSCALE;
  }

  template <int T, typename Inputs>
  static __device__ __forceinline__ void multiply_tiles(float (&sums)[4][T][4], const char* codes,
                                                        const char* scales, Inputs inputs) {
#pragma unroll
    for (int first = 0; first < Inputs::TILES; first += 2) {
      u32 x[T][4];
      inputs.load(x, first);
#pragma unroll
      for (int second = 0; second < 2; second++) {
        const int tile = first + second;
        const uint4 packed = *reinterpret_cast<const uint4*>(codes + tile * 512);
        const uint2 bytes = *reinterpret_cast<const uint2*>(scales + tile / (GROUP / 16) * 64);
#pragma unroll
        for (int rows = 0; rows < 4; rows++) {  // 16 outputs each
          u32 w[4];
          decode_fragment(w, packed, bytes, rows);
#pragma unroll
          for (int t = 0; t < T; t++) mma(sums[rows][t], w, x[t][2 * second], x[t][2 * second + 1]);
        }
      }
    }
  }
};
