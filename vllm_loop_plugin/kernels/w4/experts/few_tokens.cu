// A layer of FP4 experts for a few tokens, in two launches, on weights in Humming's layout.
//
// A block computes 64 outputs for one token, and its warps split the inputs. A weight is used once,
// so it goes straight to registers, DEPTH tiles ahead of the GEMM.
//
//   IS_DOWN 0   gate and up, with the activation. A block has one of the token's experts.
//   IS_DOWN 1   down, with the weighted sum. SPLIT blocks share the experts: a cluster, or
//               where there is none, blocks of which the last to finish adds up.
#include "kernels/include/memory.cuh"
#include "kernels/w4/decoders/fp4.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int TILES = K / 16, WARP_TILES = (TILES + WARPS - 1) / WARPS;
constexpr int DEPTH = WARP_TILES < 8 ? WARP_TILES : 8;
constexpr int BLOCKS_N = (N + 63) / 64;

#if IS_DOWN && !HAS_CLUSTERS
__device__ float totals[MOST_TOKENS * BLOCKS_N * SPLIT][64];
__device__ u32 tickets[MOST_TOKENS * BLOCKS_N];  // each launch leaves them at zero
#endif

struct Tile {
  uint4 codes;
  uint2 scales;
};

// A warp's part of one expert's 64 outputs: tile `warp`, and every WARPS-th after it.
struct Column {
  const char *codes, *scales;
  Tile ahead[DEPTH];

  __device__ void start(const char* all_codes, const char* all_scales, size_t expert, int first) {
    const int lane = threadIdx.x % 32;
    codes = all_codes + (expert * (PADDED_K / 16) * PADDED_N + first) * 8 + 16 * lane;
    scales = all_scales + expert * (PADDED_K / GROUP) * PADDED_N + first + lane / 4 * 8;
#pragma unroll
    for (int step = 0; step < DEPTH; step++) fetch(step);
  }

  // Past the last tile, a warp takes that one again, with inputs of zero.
  __device__ void fetch(int step) {
    const int tile = min(step * WARPS + threadIdx.x / 32, TILES - 1);
    Tile& to = ahead[step % DEPTH];
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.codes.x), "=r"(to.codes.y), "=r"(to.codes.z), "=r"(to.codes.w)
                 : "l"(codes + tile * (PADDED_N * 8)));
    asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];"
                 : "=r"(to.scales.x), "=r"(to.scales.y)
                 : "l"(scales + tile / (GROUP / 16) * PADDED_N));
  }

  // The sum of output `threadIdx.x`, for the first 64 threads. All threads must call it.
  __device__ float multiply(const u32* x) {
    __shared__ u32 inputs[WARP_TILES * WARPS * 8];
    __shared__ float partials[WARPS][64];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int i = threadIdx.x; i < WARP_TILES * WARPS * 8; i += THREADS) {
      inputs[i] = i < K / 2 ? x[i] : 0;
    }
    __syncthreads();

    float sums[4][4] = {};
#pragma unroll
    for (int step = 0; step < WARP_TILES; step++) {
      const Tile tile = ahead[step % DEPTH];
      if (step + DEPTH < WARP_TILES) fetch(step + DEPTH);
      // All eight columns of `mma` get the same token.
      const u32* own = inputs + (step * WARPS + warp) * 8 + lane % 4;
#pragma unroll
      for (int rows = 0; rows < 4; rows++) {
        u32 w[4];
        decode_fragment(w, tile.codes, tile.scales, rows);
        mma(sums[rows], w, own[0], own[4]);
      }
    }
    if (lane % 4 == 0) {
#pragma unroll
      for (int j = 0; j < 8; j++) partials[warp][8 * j + lane / 4] = sums[j / 2][j % 2 * 2];
    }
    __syncthreads();
    float total = 0.0f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) total += partials[w][threadIdx.x % 64];
    return total * UNSCALE;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
#if SPLIT > 1 && HAS_CLUSTERS
    __cluster_dims__(SPLIT, 1, 1)
#endif
    fp4_experts(u16* y,                      // [tokens, TOP_K, N / 2], or for down [tokens, N]
                const u32* x,                // [tokens, K], or for down [tokens, TOP_K, K]
                const char* codes,           // [E, PADDED_K / 16, PADDED_N / 64, 512]
                const char* scales,          // [E, PADDED_K / GROUP, PADDED_N / 64, 64]
                const float* factors,        // [E, 2], or for down [E, 1]
                const u16* bias,             // [E, N], or null
                const float* common,         // [E], a further factor
                const int* ids,              // [tokens, TOP_K]
                const float* weights,        // [tokens, TOP_K]
                const int* local_ids,        // [all experts], or null
                float slope, float cubic, float offset, float limit) {
  const int first = blockIdx.x / SPLIT % BLOCKS_N * 64, n = first + threadIdx.x % 64;
  const size_t row = blockIdx.x / SPLIT / BLOCKS_N;
  auto expert_of = [&](size_t pair) {
    const int id = ids[pair];
    return local_ids && id >= 0 ? local_ids[id] : id;
  };
  auto bias_of = [&](size_t expert) { return bias && n < N ? widen(bias[expert * N + n]) : 0.0f; };
  Column column;

#if !IS_DOWN
  await_inputs();
  const int expert = expert_of(row);
  if (expert < 0) return;
  column.start(codes, scales, expert, first);
  const float factor = factors[2 * expert + n % 2] * common[expert], shift = bias_of(expert);
  const float own = column.multiply(x + row / TOP_K * (K / 2)) * factor + shift;
  const float gate = fminf(own, limit);
  const float up = fminf(fmaxf(__shfl_xor_sync(~0u, own, 1), -limit), limit);
  const float inner = gate / (1.0f + __expf(-gate * (slope + cubic * gate * gate))) * (up + offset);
  if (threadIdx.x < 64 && n % 2 == 0 && n < N) y[row * (N / 2) + n / 2] = narrow(inner, 0.0f);
#else
  // The routing may be read before the wait: the first launch has already waited for it.
  const int part = blockIdx.x % SPLIT;
  float total = 0.0f;
#pragma unroll 1
  for (size_t pair = row * TOP_K + part; pair < (row + 1) * TOP_K; pair += SPLIT) {
    const int expert = expert_of(pair);
    if (expert < 0) continue;
    column.start(codes, scales, expert, first);
    const float factor = factors[expert] * common[expert];
    const float weight = weights[pair], shift = bias_of(expert);
    wait_for_previous_kernel();
    total += weight * (column.multiply(x + pair * (K / 2)) * factor + shift);
  }
  await_inputs();

#if !HAS_CLUSTERS
  __shared__ bool is_last;
  if (threadIdx.x < 64) __stcg(&totals[blockIdx.x][threadIdx.x], total);
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(tickets + blockIdx.x / SPLIT, SPLIT - 1) == SPLIT - 1;
  __syncthreads();
  if (!is_last || threadIdx.x >= 64 || n >= N) return;
  __threadfence();
  total = 0.0f;
#pragma unroll
  for (int block = 0; block < SPLIT; block++) {
    total += __ldcg(&totals[blockIdx.x - part + block][threadIdx.x]);
  }
  y[row * N + n] = narrow(total, 0.0f);
#else
  __shared__ float totals[64];
  if (threadIdx.x < 64) totals[threadIdx.x] = total;
  sync_cluster();
  if (part == 0 && threadIdx.x < 64 && n < N) {
#pragma unroll
    for (int block = 1; block < SPLIT; block++) {
      float other;
      asm volatile(
          "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2;"
          "ld.shared::cluster.f32 %0, [remote];}"
          : "=f"(other)
          : "r"((u32)__cvta_generic_to_shared(totals + threadIdx.x)), "r"(block));
      total += other;
    }
    y[row * N + n] = narrow(total, 0.0f);
  }
  // A block's shared memory must outlive the first one's reads of it.
  sync_cluster();
#endif
#endif
}
