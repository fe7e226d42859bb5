// From Humming's layout (see humming_layout.py) to 16-bit weights, two to a register.
//
// Every kernel's source starts with this file. The launcher defines:
//   N, K, PADDED_N   the layer's size, and its outputs in memory
//   GROUP            inputs per block scale: 16 (NVFP4) or 32 (MXFP4)
//   BF16             1, or 0 for FP16
//   PORTABLE         optional: 1 to use only what cards from Ampere on have

using u32 = unsigned;

#if BF16
#define T16 "bf16"
#else
#define T16 "f16"
#endif

// A kernel may start before the one ahead of it has ended, and until here touches only weights.
__device__ __forceinline__ void await_inputs() {
#if !PORTABLE
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn." T16 "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float widen(unsigned short bits) {
  float value;
  asm("cvt.f32." T16 " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ void mma(float (&sum)[4], const u32 (&w)[4], u32 x0, u32 x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." T16 "." T16 ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x0), "r"(x1));
}

__device__ __forceinline__ u32 multiply(u32 a, u32 b) {
  u32 product;
#if PORTABLE
  asm("fma.rn." T16 "x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#else
  asm("mul.rn." T16 "x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#endif
  return product;
}

// Eight tokens' inputs for two tiles, from shared memory, as second operands of `mma`.
__device__ __forceinline__ void load_inputs(u32 (&x)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(from));
}

// `a` times the low or the high half of `b`.
__device__ __forceinline__ u32 multiply_by_half(u32 a, u32 b, int high) {
  u32 both;
  if (high) {
    asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {hi, hi};}" : "=r"(both) : "r"(b));
  } else {
    asm("{.reg .b16 lo, hi; mov.b32 {lo, hi}, %1; mov.b32 %0, {lo, lo};}" : "=r"(both) : "r"(b));
  }
  return multiply(a, both);
}

// Nibbles `pair` and `pair + 4` of a word. Their bits, moved to the sign and to the bottom of
// the exponent, are the values times 2^-126 in BF16 and 2^-14 in FP16.
__device__ __forceinline__ u32 decode_codes(u32 word, int pair) {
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

// Bytes 2 * half and 2 * half + 1 of a word. Code times scale is exact, and is the weight
// divided by UNSCALE.
constexpr float UNSCALE = GROUP == 16 ? 128.0f : BF16 ? 1.0f : 4.0f;

__device__ __forceinline__ u32 decode_scales(u32 word, int half) {
#if GROUP == 16
  u32 halves;
#if PORTABLE
  const u32 bits = __byte_perm(word, 0, half ? 0x4342 : 0x4140) << 7;  // the scales times 2^-8
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(bits), "r"(0x5C005C00));
#else
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)(word >> 16 * half)));
#endif
  // E4M3 is normal in FP16, so BF16 times 2^119 is a shift and a new bias. That fails for a
  // scale of zero, whose codes are zero as well.
  return BF16 ? (halves >> 3) + 231 * 0x00800080u : multiply(halves, 0x58005800);
#else
  // In BF16 no byte is above 127. In FP16 a byte is already the exponent field, times 8.
  return __byte_perm(word, 0, half ? 0x4342 : 0x4140) * 128 + (BF16 ? 126 * 0x00800080u : 0);
#endif
}

// A lane's part of outputs 16 * rows and on of a tile, as the first operand of `mma`.
__device__ __forceinline__ void decode_fragment(u32 (&w)[4], uint4 codes, uint2 scales, int rows) {
  const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
  const u32 scale = decode_scales(rows < 2 ? scales.x : scales.y, rows % 2);
#pragma unroll
  for (int i = 0; i < 4; i++) {  // `mma` takes the halves of the outputs first, then of the inputs
    w[i] = multiply_by_half(decode_codes(words[rows], i % 2 * 2 + i / 2), scale, i % 2);
  }
}
