// Decodes rows of a weight for cuBLAS. With FOLDS, the smoothing and the low-rank correction are
// folded into them, in FP32.
//
// A warp takes 64 outputs x 64 inputs, and lane (i, q) inputs 8 * q + 32 * half and on of outputs
// 8 * j + i. The columns of `mma` are numbered so that its sums land there too.
#include "kernels/include/memory.cuh"
#include "kernels/w4/decoders/fp4.cuh"
#include "kernels/w4/decoders/integer.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    decode(char* __restrict__ decoded,  // [rows, row]
           const char* __restrict__ codes, const char* __restrict__ scales,
           const float* __restrict__ factors, const char* __restrict__ smoothing,
           const char* __restrict__ down, const char* __restrict__ up, int first_output, int rows,
           int row) {
  const int i = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int square = blockIdx.x * WARPS + threadIdx.x / 32;
  const int n = first_output + square / (K / 64) * 64, k = square % (K / 64) * 64;
  if (n >= first_output + rows) return;

  uint4 packed[2][4];
  uint2 scale_bits[4];  // the planes of integer codes, or each half's bytes
  float inverses[2][8];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const size_t tile = (size_t)(k / 16 + 2 * half + q / 2) * PADDED_N + n;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      packed[half][j] = *(const uint4*)(codes + 8 * tile + 64 * i + 16 * j);
    }
    if (!INTEGER) scale_bits[half] = *(const uint2*)(scales + tile + 8 * i);
    if (FOLDS && SMOOTHS) {
      const uint4 divisors = *(const uint4*)(smoothing + (k + 32 * half + 8 * q) * 2);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float2 pair = widen_pair(word_of(divisors, j));
        inverses[half][2 * j] = __fdividef(1, pair.x);
        inverses[half][2 * j + 1] = __fdividef(1, pair.y);
      }
    }
  }
#pragma unroll
  for (int plane = 0; INTEGER && plane < 64 / GROUP; plane++) {
    const size_t tile = (size_t)(k / GROUP + plane) * PADDED_N + n;
    scale_bits[plane] = *(const uint2*)(scales + tile + 8 * i);
  }
  await_inputs();  // the last GEMM may still be reading `decoded`

#pragma unroll
  for (int slab = 0; slab < 4; slab++) {  // 16 outputs each
    auto two_outputs = [&](int plane) {
      return widen_pair(slab % 2 ? scale_bits[plane + slab / 2].y : scale_bits[plane + slab / 2].x);
    };
    const int output = n + 16 * slab + i;
    const float2 scale = INTEGER ? two_outputs(0)
                                 : float2{factors[output] * UNSCALE, factors[output + 8] * UNSCALE};
    const float2 offset = HAS_OFFSETS ? two_outputs(2) : float2{};
    float w[8][4];  // [input, 2 * (output / 8) + half]
#pragma unroll
    for (int c = 0; c < 16; c++) {
      const int j = c / 4, lower = c / 2 % 2, half = c % 2;
      const u32 word = word_of(packed[half][j], slab) >> q % 2 * 4;
      u32 pair = INTEGER ? decode_integers(word, 2 * lower) : decode_codes(word, 2 * lower);
      if (!INTEGER) {
        const u32 bytes = slab < 2 ? scale_bits[half].x : scale_bits[half].y;
        pair = multiply_by_half(pair, decode_scales(bytes, slab % 2), lower);
      }
      const float2 values = widen_pair(pair);
#pragma unroll
      for (int b = 0; b < 2; b++) {
        float value = (b ? values.y : values.x) * (lower ? scale.y : scale.x);
        if (HAS_OFFSETS) value += lower ? offset.y : offset.x;
        w[2 * j + b][c % 4] = FOLDS && SMOOTHS ? value * inverses[half][2 * j + b] : value;
      }
    }
#pragma unroll 2
    for (int rank = 4 * q; FOLDS && rank - 4 * q < RANK; rank += 16) {
      const uint2 a = *(const uint2*)(up + ((size_t)output * RANK + rank) * 2);
      const uint2 b = *(const uint2*)(up + ((size_t)(output + 8) * RANK + rank) * 2);
      uint4 d[4];
#pragma unroll
      for (int r = 0; r < 4; r++) {
        d[r] = *(const uint4*)(down + ((rank + r) * K + k + i % 2 * 32 + i / 2 * 8) * 2);
      }
#pragma unroll
      for (int e = 0; e < 8; e++) {
        auto two_ranks = [&](int r) {
          const u32 halves = e % 2 ? 0x7632 : 0x5410;
          return __byte_perm(word_of(d[r], e / 2), word_of(d[r + 1], e / 2), halves);
        };
        mma(w[e], {a.x, b.x, a.y, b.y}, two_ranks(0), two_ranks(2));
      }
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      const size_t at = (size_t)(output - first_output + c / 2 * 8) * row + k + c % 2 * 32 + 8 * q;
      store_eight(decoded + 2 * at,
                  {w[0][c], w[1][c], w[2][c], w[3][c], w[4][c], w[5][c], w[6][c], w[7][c]});
    }
  }
}
