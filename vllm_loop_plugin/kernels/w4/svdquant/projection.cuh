// x @ down^T, the first half of the low-rank correction. The launcher defines RANK, which is a
// multiple of 16, or 0.
#pragma once
#include "kernels/include/numbers.cuh"

constexpr int RANK_BLOCK = RANK % 32 ? 16 : 32;

// Loads 16 bytes of each of the rows lane / 4 + 8 * i. Rows from `rows` on give zeros.
template <int COUNT>
__device__ __forceinline__ void load_rows(uint4 (&to)[COUNT], const char* from, int length,
                                          int rows) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const int row = 8 * i + threadIdx.x % 32 / 4;
    to[i] = row < rows ? *reinterpret_cast<const uint4*>(from + row * length * 2) : uint4{};
  }
}

// RANK_BLOCK ranks of some tokens, whose inputs are divided between the warps of a block.
template <int WORKERS, int COUNT>
struct Projection {
  static constexpr int SUM_ROW = RANK_BLOCK + 4;  // padded against bank conflicts
  static constexpr int BYTES = WORKERS * COUNT * SUM_ROW * 4;

  float sums[RANK_BLOCK / 16][COUNT / 8][4] = {};

  // Adds 32 inputs from `load_rows`, which permutes them in the same way in both operands.
  __device__ __forceinline__ void add(const uint4 (&down)[RANK_BLOCK / 8],
                                      const uint4 (&x)[COUNT / 8]) {
#pragma unroll
    for (int i = 0; i < RANK_BLOCK / 16 * (COUNT / 8); i++) {
      const int r = i / (COUNT / 8), t = i % (COUNT / 8);
      const uint4 a = down[2 * r], b = down[2 * r + 1];
      mma(sums[r][t], {a.x, b.x, a.y, b.y}, x[t].x, x[t].y);
      mma(sums[r][t], {a.z, b.z, a.w, b.w}, x[t].z, x[t].w);
    }
  }

  // Adds up the warps, and calls `store(token, rank, the values of that rank and the next)`.
  template <typename Store>
  __device__ __forceinline__ void finish(char* shared, int tokens, Store store) const {
    float* partials = reinterpret_cast<float*>(shared);  // [WORKERS, COUNT, SUM_ROW]
    const int lane = threadIdx.x % 32;
    float* own = partials + (threadIdx.x / 32 * COUNT + lane % 4 * 2) * SUM_ROW + lane / 4;
#pragma unroll
    for (int i = 0; i < RANK_BLOCK / 16 * (COUNT / 2); i++) {
      const int r = i / (COUNT / 2), t = i / 4 % (COUNT / 8);
      own[(8 * t + i % 2) * SUM_ROW + 16 * r + i % 4 / 2 * 8] = sums[r][t][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tokens * RANK_BLOCK / 2; i += 32 * WORKERS) {
      const int token = i / (RANK_BLOCK / 2), rank = i % (RANK_BLOCK / 2) * 2;
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WORKERS; warp++) {
        const float2 part = *(const float2*)(partials + (warp * COUNT + token) * SUM_ROW + rank);
        total.x += part.x, total.y += part.y;
      }
      store(token, rank, narrow(total.x, total.y));
    }
    if (RANK > RANK_BLOCK) __syncthreads();  // the memory is used again
  }
};
