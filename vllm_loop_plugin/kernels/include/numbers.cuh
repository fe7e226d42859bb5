// Arithmetic on 16-bit floats, two to a register. The launcher defines BF16: 1, or 0 for FP16.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#if BF16
#define T16 "bf16"
#else
#define T16 "f16"
#endif
constexpr u32 ONES = BF16 ? 0x3F803F80 : 0x3C003C00;

__host__ __device__ constexpr int ceiling(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int clamp(int a, int highest) {
  return a < 1 ? 1 : a < highest ? a : highest;
}

__device__ __forceinline__ u32 word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

__device__ __forceinline__ u32 narrow(float low, float high) {
  u32 pair;
  asm("cvt.rn." T16 "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float widen(u16 bits) {
  float value;
  asm("cvt.f32." T16 " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float2 widen_pair(u32 pair) {
  if (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {widen(pair), widen(pair >> 16)};
}

__device__ __forceinline__ u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." T16 "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ u32 multiply(u32 a, u32 b) {
  if (!HAS_BF16_MULTIPLY) return multiply_add(a, b, 0x80008000);
  u32 product;
  asm("mul.rn." T16 "x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// sum += a [16, 16] @ b [16, 8], on tensor cores.
__device__ __forceinline__ void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." T16 "." T16 ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The sum over each group of LANES adjacent lanes, which all lanes of the group get.
template <int LANES>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}
