// The low-rank branch, x @ down^T @ up^T, inside ../fp4/few_tokens.cu.
//
// The first PRODUCERS blocks project x down while their first weights arrive, eight ranks of one
// of SLICES ranges of inputs at a time, and post the results in global memory. Every warp ends by
// multiplying some of them by its rows of `up`. A letter is two values and the number of the
// launch, written as one word, so the mailbox needs neither a fence nor clearing.
//
// The launcher defines RANK (a multiple of 16, or 0), SLICES and PRODUCERS. With no producers, an
// earlier kernel has put the projections behind each token's inputs.

using u64 = unsigned long long;

// The calling threads' part of `shares` equal parts of a range, on its way to L2.
__device__ __forceinline__ void prefetch_share(const void* from, int bytes, int share, int shares,
                                               int thread = threadIdx.x) {
  const int lines = (bytes + 127) / 128;
  for (int line = share + shares * thread; line < lines; line += shares * blockDim.x) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(from) + 128 * line));
  }
}

__host__ __device__ constexpr int ceiling(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int clamp(int a, int highest) {
  return a < 1 ? 1 : a < highest ? a : highest;
}

struct Branch {
  static constexpr int WARPS = WARPS_N * WARPS_K;
  static constexpr int HEADER_WORDS = 16;

  const char* x;     // [tokens, ROW]
  const char* down;  // [RANK, K]
  const char* up;    // [PADDED_N, RANK]
  u64* mailbox;      // a header that counts launches, then [SLICES, TOKENS, RANK / 2]
  int tokens;
  u32 launch;

  __device__ __forceinline__ u64* letters(int slice, int token, int rank) const {
    return mailbox + HEADER_WORDS + ((slice * TOKENS + token) * RANK + rank) / 2;
  }

  // Runs before `x` is ready.
  __device__ __forceinline__ void begin(int first_column) {
    const int columns = min(64 * WARPS_N, PADDED_N - first_column);
    prefetch_share(up + (size_t)first_column * RANK * 2, columns * RANK * 2, blockIdx.x % SPLIT, SPLIT);
    if (PRODUCERS == 0) return;
    prefetch_share(down, RANK * K * 2, blockIdx.x, gridDim.x);
    // The blocks of a launch add 2^16 in all, and each does so before the next launch can start.
    __shared__ u32 number;
    if (threadIdx.x == 0) {
      number = (atomicAdd(mailbox, blockIdx.x ? 1ull : 65537ull - gridDim.x) >> 16) + 1;
    }
    __syncthreads();
    launch = number;
  }

  // Tokens are the 16 rows of `mma` here. A lane takes 8 inputs in a row, which reorders the
  // inputs of both operands alike.
  __device__ __forceinline__ void project_down(char* scratch) const {
    constexpr int CHUNKS = K / 32, TURNS = ceiling(ceiling(CHUNKS, SLICES), WARPS);
    constexpr int AT_ONCE = clamp(16 / (1 + TOKENS / 8), TURNS), TILES = ceiling(TOKENS, 16);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if ((int)blockIdx.x >= PRODUCERS) return;
#pragma unroll 1
    for (int unit = blockIdx.x; unit < SLICES * RANK / 8; unit += PRODUCERS) {
      const int slice = unit % SLICES, rank = unit / SLICES * 8, end = (slice + 1) * CHUNKS / SLICES;
      float sums[TILES][4] = {};
#pragma unroll 1
      for (int first = slice * CHUNKS / SLICES + warp; first < end; first += AT_ONCE * WARPS) {
        uint4 weights[AT_ONCE] = {}, inputs[AT_ONCE][2 * TILES] = {};
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; turn++) {
          const int chunk = first + turn * WARPS, byte = 64 * chunk + lane % 4 * 16;
          if (chunk < end) {
            weights[turn] = __ldcg((const uint4*)(down + (rank + lane / 4) * K * 2 + byte));
          }
#pragma unroll
          for (int t = 0; t < TOKENS / 8; t++) {
            if (chunk < end && 8 * t + lane / 4 < tokens) {
              inputs[turn][t] = __ldcg((const uint4*)(x + (8 * t + lane / 4) * ROW * 2 + byte));
            }
          }
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * TILES; i++) {
          const uint4 w = weights[i / TILES];
          const uint4 a = inputs[i / TILES][i % TILES * 2], b = inputs[i / TILES][i % TILES * 2 + 1];
          mma(sums[i % TILES], {a.x, b.x, a.y, b.y}, w.x, w.y);
          mma(sums[i % TILES], {a.z, b.z, a.w, b.w}, w.z, w.w);
        }
      }

      float2* partials = reinterpret_cast<float2*>(scratch);  // [WARPS, TOKENS, 4]
      if (unit != blockIdx.x) __syncthreads();
#pragma unroll
      for (int t = 0; t < TOKENS / 8; t++) {
        const float* pair = sums[t / 2] + t % 2 * 2;
        partials[warp * TOKENS * 4 + 32 * t + lane] = {pair[0], pair[1]};
      }
      __syncthreads();
      static_assert(32 * WARPS >= 4 * TOKENS, "a thread posts one letter");
      if (threadIdx.x < 4 * tokens) {
        float2 total = {};
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
          const float2 part = partials[w * TOKENS * 4 + threadIdx.x];
          total.x += part.x, total.y += part.y;
        }
        const u64 letter = (u64)launch << 32 | narrow(total.x, total.y);
        u64* to = letters(slice, threadIdx.x / 4, rank) + threadIdx.x % 4;
        asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(letter) : "memory");
      }
    }
  }

  // Four ranks of a token. Returns whether they have been posted.
  __device__ __forceinline__ bool read(uint2& ranks, int slice, int token, int rank) const {
    if (PRODUCERS == 0) {
      ranks = __ldcg((const uint2*)(x + (token * ROW + K + slice * RANK + rank) * 2));
      return true;
    }
    u64 low, high;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(letters(slice, token, rank))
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

