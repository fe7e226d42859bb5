// The prologue and the epilogue of a few-token GEMM. kernels/fusion.py specifies them, and defines
// NORMED, ADDS_INPUT, GATED, SCALED and ADDS_OUTPUT. What is not asked for compiles to nothing.
//
// The prologue only multiplies by RMSNorm's weights, and collects the squares. The division by the
// root mean square is applied to the GEMM's sums, so the GEMM does not wait for it.
#pragma once
#include "kernels/include/numbers.cuh"

// Keep this order: it leaves no cache line of a kernel's parameters unread until after the wait.
struct Fusion {
  const u16* output_residual;  // [tokens, outputs]
  float eps, scale;
  const uint4* norm;            // [K]
  const uint4* input_residual;  // [tokens, K]
  uint4* input_sum;             // [tokens, K]

  // Eight inputs of a token, with their operands. Loading is a step of its own, so that a kernel
  // can do other work while the loads are in flight.
  struct Chunk {
    uint4 x, residual, norm;
    uint4* sum;  // null in all blocks but one
  };

  __device__ __forceinline__ Chunk load(uint4 x, int token, int chunk, bool stores_sum) const {
    if (!ADDS_INPUT) return {x, {}, NORMED ? norm[chunk] : uint4{}};
    const int at = token * (K / 8) + chunk;
    return {x, input_residual[at], norm[chunk], stores_sum ? input_sum + at : nullptr};
  }

  static __device__ __forceinline__ uint4 prologue(const Chunk& chunk, float& squares) {
    if (!NORMED) return chunk.x;
    u32 sum[4], weighted[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      sum[i] = word_of(chunk.x, i);
      if (ADDS_INPUT) sum[i] = multiply_add(sum[i], ONES, word_of(chunk.residual, i));
      weighted[i] = multiply(sum[i], word_of(chunk.norm, i));
      const float2 pair = widen_pair(sum[i]);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
    if (ADDS_INPUT && chunk.sum) *chunk.sum = {sum[0], sum[1], sum[2], sum[3]};
    return {weighted[0], weighted[1], weighted[2], weighted[3]};
  }

  __device__ __forceinline__ float inverse_rms(float squares) const {
    return NORMED ? rsqrtf(squares / K + eps) : 1.0f;
  }

  // With a gate, `value` is the gate projection's output and `up` the up projection's.
  __device__ __forceinline__ float epilogue(float value, float up, u16 residual) const {
    if (GATED) value = __fdividef(value, 1.0f + __expf(-value)) * up;
    if (SCALED) value *= scale;
    return ADDS_OUTPUT ? value + widen(residual) : value;
  }
};
