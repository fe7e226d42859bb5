// Rounds each token's inputs to FP8 (E4M3), with a scale for the token. reference.py specifies it.
//
// A block has one row, and a thread CHUNKS times 16 inputs. It stores each 16 in the order in which
// `decode_to_fp8` leaves the weights.
#include "kernels/include/memory.cuh"

constexpr int CHUNKS = ceiling(K / 16, THREADS);
constexpr float LARGEST = 448.0f, SMALLEST_PEAK = 0x1p-100f;

extern "C" __global__ void __launch_bounds__(THREADS)
    fp8_inputs(uint4* rounded,      // [rows, K]
               float* scales,       // [rows]
               const uint4* x,      // [tokens, K]
               const int* pairs,    // [rows], or null. Row i is then token pairs[i] / top_k
               int pair_count, int top_k) {
  __shared__ u32 peaks[32];
  await_inputs();
  const size_t row = blockIdx.x;
  if (pairs && (u32)pairs[row] >= pair_count) return;  // padding, whose products are not stored
  x += (pairs ? pairs[row] / top_k : row) * (K / 8);

  u32 values[CHUNKS][8], peak = 0;  // as integers, sizes compare the same way
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; i++) {
    const int at = 2 * min(i / 2 * THREADS + (int)threadIdx.x, K / 16 - 1) + i % 2;
    const uint4 eight = x[at];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const u32 pair = values[i / 2][2 * j + i % 2] = word_of(eight, j);
      peak = max(peak, max(pair & 0x7FFF, pair >> 16 & 0x7FFF));
    }
  }
  const int lane = threadIdx.x % 32;
  peaks[threadIdx.x / 32] = __reduce_max_sync(~0u, peak);
  __syncthreads();
  peak = __reduce_max_sync(~0u, lane < THREADS / 32 ? peaks[lane] : 0);
  const float largest = fmaxf(widen(peak), SMALLEST_PEAK), gain = LARGEST / largest;
  if (threadIdx.x == 0) scales[row] = largest / LARGEST;

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 a = widen_pair(values[chunk][2 * i]), b = widen_pair(values[chunk][2 * i + 1]);
      asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
          "cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b};}"
          : "=r"(words[i])
          : "f"(a.x * gain), "f"(a.y * gain), "f"(b.x * gain), "f"(b.y * gain));
    }
    const int at = chunk * THREADS + threadIdx.x;
    if (at < K / 16) rounded[row * (K / 16) + at] = {words[0], words[1], words[2], words[3]};
  }
}
