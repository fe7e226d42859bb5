// Smooths the inputs, rounds them to 4 bits if asked, and projects them down, in one pass.
//
// A prepared row is a token's K inputs, then its projection over each of `slices` ranges of them,
// so that the GEMM can treat the low-rank correction as more inputs. A block takes TOKENS tokens
// and one range, and a warp 64 inputs at a time.
#include "kernels/include/memory.cuh"
#include "kernels/w4/svdquant/projection.cuh"

constexpr float SHIFT = 0.171875f;
constexpr float HIGHEST = !INTEGER ? 6 : UNSIGNED ? 15 : 7;

// Adding a large number makes FP32 drop all but `bits` bits of mantissa, with ties to even.
__device__ __forceinline__ float round_mantissa(float value, float smallest_normal, int bits) {
  const u32 power = __float_as_uint(fmaxf(fabsf(value), smallest_normal)) & 0x7F800000;
  const float large = __uint_as_float(power) * (3 << (22 - bits));
  return __fadd_rn(value, large) - large;
}

// `round_activations` of reference.py, for a lane's inputs 8 * (lane % 4) + 32 * half and on.
__device__ __forceinline__ void round_inputs(float (&z)[2][8]) {
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < 16; i++) {
    float& own = largest[INTEGER ? 0 : i / 8];
    own = fmaxf(own, fabsf(z[i / 8][i % 8]));
  }
  largest[0] = fmaxf(largest[0], __shfl_xor_sync(0xFFFFFFFF, largest[0], 1));
  const float other = largest[INTEGER ? 0 : 1];
  largest[1] = fmaxf(other, __shfl_xor_sync(0xFFFFFFFF, other, INTEGER ? 2 : 1));
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float scale = largest[INTEGER ? 1 : half] * (1 / HIGHEST);
    if (!INTEGER) scale = fminf(scale, 448);
    const float inverse = __frcp_rn(fmaxf(scale, 1e-37f));
    scale = INTEGER ? widen_pair(narrow(scale, 0)).x : round_mantissa(scale, 0x1p-6f, 3);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float ratio = __fmul_rn(z[half][i], inverse);
      const float whole = __fadd_rn(UNSIGNED ? fmaxf(ratio, 0) : ratio, 0x1.8p23f) - 0x1.8p23f;
      z[half][i] = scale * (INTEGER ? whole : round_mantissa(fminf(fmaxf(ratio, -6), 6), 1, 1));
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    prepare(char* prepared,         // [tokens, K + slices * RANK]
            const char* x,          // [tokens, K]
            const char* smoothing,  // [K]
            const char* down,       // [RANK, K]
            int tokens, int slices) {
  using Sums = Projection<WARPS, TOKENS>;
  __shared__ __align__(16) char shared[Sums::BYTES];
  const int lane = threadIdx.x % 32, slice = blockIdx.x % slices, row = K + slices * RANK;
  const int first_token = blockIdx.x / slices * TOKENS, count = min(tokens - first_token, TOKENS);
  const int first = slice * (K / 64) / slices, end = (slice + 1) * (K / 64) / slices;
  x += (size_t)first_token * K * 2;
  prepared += (size_t)first_token * row * 2;
  prefetch(smoothing, K * 2, blockIdx.x, gridDim.x);
  prefetch(down, RANK * K * 2, blockIdx.x, gridDim.x);
  await_inputs();

#pragma unroll 1
  for (int rank = 0; rank == 0 || rank < RANK; rank += RANK_BLOCK) {
    Sums sums;
#pragma unroll 1
    for (int group = first + threadIdx.x / 32; group < end; group += WARPS) {
      const int byte = 128 * group + lane % 4 * 16;
      uint4 inputs[2][TOKENS / 8], weights[2][RANK_BLOCK / 8], divisors[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        load_rows(inputs[half], x + byte + 64 * half, K, count);
        if (RANK) load_rows(weights[half], down + rank * K * 2 + byte + 64 * half, K, RANK_BLOCK);
        divisors[half] = *reinterpret_cast<const uint4*>(smoothing + byte + 64 * half);
      }
      if (RANK) sums.add(weights[0], inputs[0]), sums.add(weights[1], inputs[1]);
      if (rank > 0) continue;

      float2 inverses[8];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float2 pair = widen_pair(word_of(divisors[i / 4], i % 4));
        inverses[i] = {__fdividef(1, pair.x), __fdividef(1, pair.y)};
      }
#pragma unroll
      for (int t = 0; t < TOKENS / 8; t++) {
        if (8 * t >= count) break;
        float z[2][8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
          float2 pair = widen_pair(word_of(inputs[i / 4][t], i % 4));
          if (UNSIGNED) pair = widen_pair(narrow(pair.x + SHIFT, pair.y + SHIFT));
          pair = {pair.x * inverses[i].x, pair.y * inverses[i].y};
          if (ROUNDS) pair = widen_pair(narrow(pair.x, pair.y));
          z[i / 4][i % 4 * 2] = pair.x, z[i / 4][i % 4 * 2 + 1] = pair.y;
        }
        if (ROUNDS) round_inputs(z);
        const int token = 8 * t + lane / 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
          if (token < count) store_eight(prepared + token * row * 2 + byte + 64 * half, z[half]);
        }
      }
    }
    if (RANK == 0) return;
    sums.finish(shared, count, [&](int token, int own_rank, u32 pair) {
      *(u32*)(prepared + (token * row + K + slice * RANK + rank + own_rank) * 2) = pair;
    });
  }
}
