// Decodes 4-bit integer weights (see svdquant/layout.py) to 16-bit floats. The launcher defines
// INTEGER. GROUP then only gives the inputs per byte of scales: 32, or 16 with offsets.
#pragma once
#include "kernels/include/numbers.cuh"

constexpr bool HAS_OFFSETS = INTEGER && GROUP == 16;

// Nibbles `pair` and `pair + 4` of a word, minus the zero point. In the low bits of LIFT's
// mantissa, a code is the number LIFT + code.
__device__ __forceinline__ u32 decode_integers(u32 word, int pair) {
  constexpr u32 LIFT = BF16 ? 0x43004300 : 0x64006400;
  constexpr u32 MINUS_ZERO_POINT = (LIFT + (HAS_OFFSETS ? 0 : 0x00080008)) | 0x80008000;
  u32 lifted;  // (a & b) | c
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(lifted) : "r"(word >> 4 * pair), "n"(LIFT));
  return multiply_add(lifted, ONES, MINUS_ZERO_POINT);
}

// See "Weight decoders" in few_tokens.cu. This one is cheaper than `decode_integers`.
//
// An integer code at the bottom of a 16-bit float is a subnormal number, so decoding it is one
// mask. In BF16 the next nibble needs no shift either: it counts sixteen times as much, and its
// inputs are divided by that. BF16's subnormals are so small that FP32 sums would underflow, so its
// inputs are also multiplied by 2^64. PTX does not promise that `mma` keeps subnormals, so
// `keeps_subnormals` in svdquant/linear.py checks it on the GPU.
struct IntegerDecoder {
  static constexpr int ODD_BIT = BF16 ? 4 : 0;  // where an odd nibble is left
  static constexpr u32 EVEN_BOOST = 0x5F805F80, ODD_BOOST = 0x5D805D80;  // pairs of 2^64 and 2^60

  static __device__ __forceinline__ float factor(const float*, int) {
    return BF16 ? 0x1p69f : 0x1p24f;  // undoes the subnormals' scale and the boost
  }

  // A warp's tiles are one group. Scales, offsets and the zero point are applied to the group's
  // FP32 sums, not to each weight.
  template <int T, typename Inputs>
  static __device__ __forceinline__ void multiply_tiles(float (&sums)[4][T][4], const char* codes,
                                                        const char* scales, Inputs inputs) {
    static_assert(Inputs::TILES == 4, "a warp takes one group of 64 inputs at a time");
    u32 x[2][T][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      inputs.load(x[half], 2 * half);
#pragma unroll
      for (int i = 0; BF16 && !Inputs::IS_SMOOTHED && i < 4 * T; i++) {  // smoothing boosts too
        x[half][i / 4][i % 4] = multiply(x[half][i / 4][i % 4], i % 2 ? ODD_BOOST : EVEN_BOOST);
      }
    }
    auto add_tile = [&](float (&to)[T][4], const u32 (&w)[4], int tile) {
#pragma unroll
      for (int t = 0; t < T; t++) {
        mma(to[t], w, x[tile / 2][t][tile % 2 * 2], x[tile / 2][t][tile % 2 * 2 + 1]);
      }
    };

    // The sum of a token's inputs: times 1 for the offsets, or times -8 for the zero point.
    constexpr u32 SIGN = HAS_OFFSETS ? 0 : 0x80008000, SIZE = HAS_OFFSETS ? 0x00010001 : 0x00080008;
    constexpr u32 EVEN_WEIGHT = SIGN | SIZE, ODD_WEIGHT = SIGN | SIZE << ODD_BIT;
    float total[T][4] = {};
    uint4 packed[4];
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
      packed[tile] = *reinterpret_cast<const uint4*>(codes + tile * 512);
      add_tile(total, {EVEN_WEIGHT, EVEN_WEIGHT, ODD_WEIGHT, ODD_WEIGHT}, tile);
    }
#pragma unroll
    for (int rows = 0; rows < 4; rows++) {  // 16 outputs each
      float group[T][4];
#pragma unroll
      for (int i = 0; i < 4 * T; i++) group[i / 4][i % 4] = HAS_OFFSETS ? 0 : total[i / 4][i % 4];
#pragma unroll
      for (int tile = 0; tile < 4; tile++) {
        auto pair = [&](int i) {  // nibbles i and i + 4, as subnormal numbers
          const int kept = i % 2 * ODD_BIT;
          return word_of(packed[tile], rows) >> (4 * i - kept) & 0x000F000Fu << kept;
        };
        add_tile(group, {pair(0), pair(2), pair(1), pair(3)}, tile);
      }
      auto two_outputs = [&](int plane) {
        const uint2 four = *reinterpret_cast<const uint2*>(scales + 64 * (plane + rows / 2));
        return widen_pair(rows % 2 ? four.y : four.x);
      };
      const float2 scale = two_outputs(0), offset = HAS_OFFSETS ? two_outputs(2) : float2{};
#pragma unroll
      for (int i = 0; i < 4 * T; i++) {
        float& sum = sums[rows][i / 4][i % 4];
        sum += (i % 4 < 2 ? scale.x : scale.y) * group[i / 4][i % 4];
        if (HAS_OFFSETS) sum += (i % 4 < 2 ? offset.x : offset.y) * total[i / 4][i % 2];
      }
    }
  }
};
