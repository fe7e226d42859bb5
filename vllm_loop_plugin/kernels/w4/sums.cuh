// The shape of a block of few_tokens.cu, and two ways to add up the sums of a cluster's warps.
// Both always add in the same order. A thread then finishes the same four outputs, a quad, of every
// token that it is given.
#pragma once
#include "kernels/include/inbox.cuh"
#include "kernels/include/memory.cuh"

constexpr int THREADS = 32 * WARPS_N * WARPS_K, COLUMNS = 64 * WARPS_N;
// With a gate, half of a block's warps take rows of the gate projection, and the others the same
// rows of the up projection.
constexpr int PARTS = 1 + GATED, WIDTH = N / PARTS, OUTPUTS = COLUMNS / PARTS;
constexpr int QUADS = OUTPUTS / SPLIT / 4;  // that a block finishes
// A thread copies 16 bytes of every ROWS_AT_ONCE-th token's inputs, and sums their squares.
constexpr int ROW_COPIES = 2 * WARPS_K * DEPTH, ROWS_AT_ONCE = THREADS / ROW_COPIES;

static_assert(!GATED || (WARPS_N % 2 == 0 && WIDTH % 64 == 0), "a warp has only one kind of row");
static_assert(THREADS % ROW_COPIES == 0, "threads take whole rows of the input");
static_assert(OUTPUTS % (4 * SPLIT) == 0 && THREADS % QUADS == 0, "and whole rows of the output");

using WarpSums = float[4][TOKENS / 8][4];  // as `mma` leaves them
using Squares = float[ceiling(TOKENS, ROWS_AT_ONCE)];

#if !PUSHES

// Each block adds up its warps in the memory of its stages, and then reads the other blocks' sums.
struct Sums {
  static constexpr int SPACING = 1;            // between the outputs of a quad
  static constexpr int SUM_ROW = COLUMNS + 4;  // the padding holds the norm's sum of squares
  float* partials;                             // [WARPS_K][TOKENS][SUM_ROW]
  int part, tokens;

  __device__ __forceinline__ Sums(char* shared, int, int part, int tokens)
      : partials(reinterpret_cast<float*>(shared)), part(part), tokens(tokens) {}

  __device__ __forceinline__ int own_output() const {
    return (part * QUADS + threadIdx.x % QUADS) * 4;
  }

  __device__ __forceinline__ void get_ready() const {}

  __device__ __forceinline__ void add(const WarpSums& sums, const Squares& squares, int warp_n,
                                      int warp_k) const {
    const int lane = threadIdx.x % 32;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * (TOKENS / 8); i++) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      if (token < tokens) {
        float* row = partials + (warp_k * TOKENS + token) * SUM_ROW + 64 * warp_n + lane / 4;
#pragma unroll
        for (int j = 0; j < 8; j++) row[8 * j] = sums[j / 2][i / 2][j % 2 * 2 + i % 2];
      }
    }
#pragma unroll
    for (int i = 0; NORMED && i * ROWS_AT_ONCE < TOKENS; i++) {
      const int token = threadIdx.x / ROW_COPIES + i * ROWS_AT_ONCE;
      const int k = threadIdx.x % ROW_COPIES / (2 * DEPTH);  // the warp_k that these lanes fetch for
      const float sum = sum_lanes<2 * DEPTH>(squares[i]);
      if (token < tokens) partials[(k * TOKENS + token) * SUM_ROW + COLUMNS] = sum;
    }
    if (SPLIT == 1 || WARPS_K > 1) __syncthreads();
    if (SPLIT == 1) return;
    constexpr int ROW_QUADS = COLUMNS / 4 + NORMED;
    for (int i = threadIdx.x; WARPS_K > 1 && i < tokens * ROW_QUADS; i += THREADS) {
      float* first = partials + i / ROW_QUADS * SUM_ROW + i % ROW_QUADS * 4;
      *reinterpret_cast<float4*>(first) = sum_warps(first);
    }
    sync_cluster();
  }

  __device__ __forceinline__ float4 own_quad(int token, bool is_up) const {
    return sum_all(partials + token * SUM_ROW + is_up * OUTPUTS + own_output());
  }

  __device__ __forceinline__ float squares_of(int token) const {
    return sum_all(partials + token * SUM_ROW + COLUMNS).x;
  }

  // A block's shared memory must outlive the others' reads of it.
  __device__ __forceinline__ void leave() const {
    if (SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  static __device__ __forceinline__ float4 sum_warps(const float* first) {
    float4 total = *reinterpret_cast<const float4*>(first);
#pragma unroll
    for (int k = 1; k < WARPS_K; k++) {
      accumulate(total, *reinterpret_cast<const float4*>(first + k * TOKENS * SUM_ROW));
    }
    return total;
  }

  static __device__ __forceinline__ float4 sum_all(const float* first) {
    float4 total = SPLIT == 1 ? sum_warps(first) : load_from_block(first, 0);
#pragma unroll
    for (int block = 1; block < SPLIT; block++) accumulate(total, load_from_block(first, block));
    return total;
  }
};

#else

static_assert(TOKENS == 8 && SPLIT > 1 && !NORMED, "see `Schedule.pushes`");
__shared__ Inbox inbox;

// Each warp sends its sums straight to the block that finishes them, and waits at no barrier.
struct Sums {
  static constexpr int SPACING = 8;
  using OneWarp = float4[PARTS][TOKENS][QUADS + 1];  // padded against bank conflicts
  OneWarp* received;                                 // [SPLIT * WARPS_K], after the stages
  int part, tokens;

  __device__ __forceinline__ Sums(char* shared, int stages_bytes, int part, int tokens)
      : received(reinterpret_cast<OneWarp*>(shared + stages_bytes)), part(part), tokens(tokens) {
    inbox.open(SPLIT * WARPS_K * PARTS * tokens * QUADS * 16);
  }

  __device__ __forceinline__ int own_output() const {
    const int quad = part * QUADS + threadIdx.x % QUADS;
    return quad / 8 * 32 + quad % 8;
  }

  __device__ __forceinline__ void get_ready() const { inbox.wait_until_all_are_open(); }

  __device__ __forceinline__ void add(const WarpSums& sums, const Squares&, int warp_n,
                                      int warp_k) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int half = i / 2, odd = i % 2, token = lane % 4 * 2 + odd;
      const int quad = (64 * warp_n % OUTPUTS / 32 + half) * 8 + lane / 4;
      const float *low = sums[2 * half][0] + odd, *high = sums[2 * half + 1][0] + odd;
      float4* const to = received[part * WARPS_K + warp_k][64 * warp_n / OUTPUTS][token];
      if (token >= tokens) continue;
      inbox.send(quad / QUADS, to + quad % QUADS, {low[0], low[2], high[0], high[2]});
    }
    inbox.wait_until_full();
  }

  __device__ __forceinline__ float4 own_quad(int token, bool is_up) const {
    float4 total = {};
#pragma unroll
    for (int from = 0; from < SPLIT * WARPS_K; from++) {
      accumulate(total, received[from][is_up][token][threadIdx.x % QUADS]);
    }
    return total;
  }

  __device__ __forceinline__ float squares_of(int) const { return 0.0f; }

  __device__ __forceinline__ void leave() const {}
};

#endif
