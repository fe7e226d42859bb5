// SVDQuant's low-rank correction, x @ down^T @ up^T, inside few_tokens.cu. With a RANK of 0 it
// compiles to nothing.
//
// The first PRODUCERS blocks run on SMs that the GEMM leaves idle. Each projects one of SLICES
// ranges of the inputs down, and writes the result to a mailbox in global memory. The other blocks
// multiply it by their rows of `up`. A message is two values and the number of the launch in one
// word, so the mailbox needs neither a fence nor clearing. Producers start first and never wait.
//
// With no producers, prepare.cu has appended the projections to each token's inputs.
#pragma once
#include "kernels/include/fusion.cuh"
#include "kernels/include/memory.cuh"
#include "kernels/w4/svdquant/projection.cuh"

struct LowRank {
  static constexpr int HEADER_WORDS = 16;

  const char* x;     // [tokens, ROW]
  const char* down;  // [RANK, K]
  const char* up;    // [PADDED_N, RANK]
  u64* mailbox;      // a header that counts launches, then [SLICES, TOKENS, RANK / 2]
  int tokens;
  u32 launch;

  __device__ __forceinline__ u64* messages(int slice, int token, int rank) const {
    return mailbox + HEADER_WORDS + ((slice * TOKENS + token) * RANK + rank) / 2;
  }

  // Numbers this launch. Its blocks add 2^16 to a counter in all, before the next launch can start.
  __device__ __forceinline__ void count_launch() {
    if (PRODUCERS == 0) return;
    __shared__ u32 number;
    if (threadIdx.x == 0) {
      number = (atomicAdd(mailbox, blockIdx.x ? 1ull : 65537ull - gridDim.x) >> 16) + 1;
    }
    __syncthreads();
    launch = number;
  }

  __device__ __forceinline__ void project_down(char* shared, const Fusion& fusion) {
    using Sums = Projection<WARPS_N * WARPS_K, TOKENS>;
    constexpr int CHUNKS = ceiling(K, 32), WARPS = WARPS_N * WARPS_K;
    // As many loads in flight as leave room for the next kernel's registers.
    constexpr int FIT = (WARPS > 8 ? 15 : 24) / (RANK_BLOCK / 8 + TOKENS / 8);
    constexpr int AT_ONCE = clamp(FIT, ceiling(ceiling(CHUNKS, SLICES), WARPS));
    const int lane = threadIdx.x % 32, slice = blockIdx.x, end = (slice + 1) * CHUNKS / SLICES;
    prefetch(down, RANK * K * 2, slice, SLICES);
    count_launch();
    await_inputs();
#pragma unroll 1
    for (int rank = 0; rank < RANK; rank += RANK_BLOCK) {
      Sums sums;
#pragma unroll 1
      for (int first = slice * CHUNKS / SLICES + threadIdx.x / 32; first < end;
           first += AT_ONCE * WARPS) {
        uint4 weights[AT_ONCE][RANK_BLOCK / 8], inputs[AT_ONCE][TOKENS / 8];
#pragma unroll
        for (int step = 0; step < AT_ONCE; step++) {
          const int chunk = first + step * WARPS, byte = 64 * chunk + lane % 4 * 16;
          load_rows(weights[step], down + rank * K * 2 + byte, K, chunk < end ? RANK_BLOCK : 0);
          load_rows(inputs[step], x + byte, ROW, chunk < end ? tokens : 0);
#pragma unroll
          for (int t = 0; NORMED && t < TOKENS / 8; t++) {
            const int token = 8 * t + lane / 4;
            if (chunk >= end || token >= tokens) break;
            float squares = 0.0f;  // unused: the other blocks have their own
            const auto loaded = fusion.load(inputs[step][t], token, byte / 16, false);
            inputs[step][t] = fusion.prologue(loaded, squares);
          }
        }
#pragma unroll
        for (int step = 0; step < AT_ONCE; step++) sums.add(weights[step], inputs[step]);
      }
      sums.finish(shared, tokens, [&](int token, int own_rank, u32 pair) {
        asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(
                         messages(slice, token, rank + own_rank)),
                     "l"((u64)launch << 32 | pair)
                     : "memory");
      });
    }
  }

  // Reads four ranks of a token. Returns whether their producer has written them yet.
  __device__ __forceinline__ bool read(uint2& ranks, int slice, int token, int rank) const {
    if (PRODUCERS == 0) {
      ranks = __ldcg((const uint2*)(x + (token * ROW + K + slice * RANK + rank) * 2));
      return true;
    }
    u64 low, high;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(messages(slice, token, rank))
                 : "memory");
    ranks = {(u32)low, (u32)high};
    return low >> 32 == launch && high >> 32 == launch;
  }

  // The warps that share the 64 outputs from `column` on are numbered by `worker`. They divide
  // the tiles of 16 ranks between them, and if there are enough of them, the slices too.
  __device__ __forceinline__ void project_up(float (&sums)[4][TOKENS / 8][4], int column,
                                             int worker) const {
    constexpr int TILES = clamp(RANK / 16, RANK + 1), WORKERS = WARPS_K * SPLIT, T = TOKENS / 8;
    constexpr int SHARES = clamp(WORKERS / TILES, SLICES);
    constexpr int AT_ONCE = clamp(8 / T, ceiling(SLICES, SHARES));
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int job = worker; RANK > 0 && job < TILES * SHARES; job += WORKERS) {
      const int rank = job % TILES * 16 + lane % 4 * 4;
      uint2 w[8];
#pragma unroll
      for (int j = 0; j < 8; j++) {
        w[j] = __ldcg((const uint2*)(up + ((size_t)(column + 8 * j + lane / 4) * RANK + rank) * 2));
      }
#pragma unroll 1
      for (int first = job / TILES; first < SLICES; first += AT_ONCE * SHARES) {
        uint2 ranks[AT_ONCE * T] = {};
        for (int attempt = 0;; attempt++) {
          bool has_all = true;
#pragma unroll
          for (int i = 0; i < AT_ONCE * T; i++) {
            const int slice = first + i / T * SHARES, token = i % T * 8 + lane / 4;
            if (slice < SLICES && token < tokens) has_all &= read(ranks[i], slice, token, rank);
          }
          if (PRODUCERS == 0 || __all_sync(0xFFFFFFFF, has_all)) break;
          if (attempt == 1 << 24) __trap();  // after seconds: an error is better than a hang
        }
#pragma unroll
        for (int i = 0; i < 4 * AT_ONCE * T; i++) {
          const uint2 a = w[i % 4 * 2], b = w[i % 4 * 2 + 1];
          mma(sums[i % 4][i / 4 % T], {a.x, b.x, a.y, b.y}, ranks[i / 4].x, ranks[i / 4].y);
        }
      }
    }
  }
};
