// y = x @ W^T on `wgmma`. If the layer has smoothing, the rows of `x` come from prepare.cu.
//
// The weights are decoded into the operand that can stay in registers, so a block computes a tile
// of y^T: 128 outputs for each of two warpgroups, times TOKENS tokens. A third warpgroup
// copies, 64 inputs to each of the STAGES. The SPLIT blocks of a cluster divide the inputs.
#include "kernels/include/memory.cuh"
#include "kernels/w4/decoders/fp4.cuh"
#include "kernels/w4/decoders/integer.cuh"

constexpr int COLUMNS = 256, THREADS = 256;  // not counting the warpgroup that copies
constexpr int K_STEPS = K / 64;
// A stage: inputs [TOKENS, 64] in the 128-byte swizzle, codes [4, COLUMNS / 64, 512], and scales.
constexpr int CODE_OFFSET = TOKENS * 128, SCALE_OFFSET = CODE_OFFSET + 32 * COLUMNS;
constexpr int STAGE_BYTES = SCALE_OFFSET + 1024;
// The partial sums [TOKENS, SUM_ROW] reuse the stages' memory, and the barriers follow both.
constexpr int SUM_ROW = COLUMNS + 4;
constexpr int BARRIER_OFFSET = SHARED_BYTES - 16 * STAGES;
static_assert(STAGES * STAGE_BYTES <= BARRIER_OFFSET && TOKENS * SUM_ROW * 4 <= BARRIER_OFFSET);

// The barriers of the stages, and a thread's place among them.
struct Ring {
  u32 base;
  int stage = 0, lap = 0;
  u32 left = 0;  // `empty` of the stage before

  __device__ __forceinline__ u32 data() const { return base + stage * STAGE_BYTES; }
  __device__ __forceinline__ u32 full() const { return base + BARRIER_OFFSET + 16 * stage; }
  __device__ __forceinline__ u32 empty() const { return full() + 8; }
  __device__ __forceinline__ void advance() {
    left = empty();
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

__device__ __forceinline__ void wait_for(u32 barrier, int lap) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra again;}" ::"r"(barrier), "r"(lap)
      : "memory");
}

#define FOUR(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])

// 64 outputs x 16 inputs, times the 64 tokens at `inputs`.
__device__ __forceinline__ void wgmma(float (&sum)[32], const u32 (&w)[4], u32 inputs) {
  // Eight rows are 1024 bytes, and are swizzled.
  const u64 descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (inputs & 0x3FFFF) >> 4;
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." T16 "." T16
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"
               " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
               " {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)
               : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor));
}

// A warp's 32 outputs, as two slabs of 16, for all of the block's tokens.
struct Sums {
  float values[2][TOKENS / 64][32] = {};

  // Multiplies two tiles. Returns when the previous call has ended and its operands are free.
  __device__ __forceinline__ void add(const u32 (&w)[2][2][4], u32 inputs) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
      const int tile = i / (TOKENS / 32), t = i / 2 % (TOKENS / 64);
      wgmma(values[i % 2][t], w[tile][i % 2], inputs + 32 * tile + t * 64 * 128);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  // Waits for the sums, and calls `visit(sum, token, output)` on each.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < TOKENS; i++) {
      const int slab = i / (TOKENS / 2), j = i % (TOKENS / 2);
      float& sum = values[slab][j / 32][j % 32];
      asm volatile("" : "+f"(sum)::"memory");
      visit(sum, j / 4 * 8 + j % 2, 16 * slab + j % 4 / 2 * 8);
    }
  }
};

// Calls `load(weights, tile)` for each 16 inputs of a stage, while those before are multiplied.
template <typename Load>
__device__ __forceinline__ void multiply_stage(Sums& sums, Ring& ring, Load load) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll
  for (int tile = 0; tile < 4; tile += 2) {
    u32 w[2][2][4];
    load(w[0], tile), load(w[1], tile + 1);
    sums.add(w, ring.data() + 32 * tile);
    if (tile == 0 && ring.left && threadIdx.x % 32 == 0) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(ring.left) : "memory");
    }
  }
  ring.advance();
}

// The weights of a warp for 16 inputs.
__device__ __forceinline__ void decode_slabs(u32 (&w)[2][4], uint2 codes, const u32 (&scales)[4],
                                             int tile) {
#pragma unroll
  for (int i = 0; i < 8; i++) {  // `mma` takes the halves of the outputs first, then of the inputs
    const int slab = i / 4, lower = i % 2, pair = 2 * lower + i % 4 / 2;
    const u32 word = slab ? codes.y : codes.x;
    auto twice = [&](int first) {
      return __byte_perm(scales[first + slab], 0, lower ? 0x3232 : 0x1010);
    };
    if (HAS_OFFSETS) {
      w[slab][i % 4] = multiply_add(decode_integers(word, pair), twice(0), twice(2));
    } else if (INTEGER) {
      w[slab][i % 4] = multiply(decode_integers(word, pair), twice(0));
    } else {
      const u32 two = decode_scales(scales[tile], slab);
      w[slab][i % 4] = multiply_by_half(decode_codes(word, pair), two, lower);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
    many_tokens(u16* y,             // [tokens, N]
                const char* x,      // [tokens, row]
                const char* codes, const char* scales, const float* __restrict__ factors,
                const u16* bias, const char* __restrict__ up, int tokens, int row) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring{(u32)__cvta_generic_to_shared(shared)};
  const int part = blockIdx.x % SPLIT, token_blocks = ceiling(tokens, TOKENS);
  const int first_token = blockIdx.x / SPLIT % token_blocks * TOKENS;
  const int first_column = blockIdx.x / SPLIT / token_blocks * COLUMNS;
  const int count = min(tokens - first_token, TOKENS);
  const int columns = min(COLUMNS, PADDED_N - first_column);
  // A block's steps are a range of the K inputs, then every SPLIT-th of those behind them.
  const int first_step = part * K_STEPS / SPLIT, steps = (part + 1) * K_STEPS / SPLIT - first_step;
  const int low_rank_steps = RANK ? ceiling(ceiling(row - K, 64) - part, SPLIT) : 0;

  if (threadIdx.x < STAGES) {
    asm volatile("mbarrier.init.shared.b64 [%0], 128; mbarrier.init.shared.b64 [%0 + 8], %1;" ::"r"(
                     ring.full() + 16 * threadIdx.x),
                 "n"(THREADS / 32));
  }
  if (first_token == 0) {
    prefetch(up + (size_t)first_column * RANK * 2, columns * RANK * 2, part, SPLIT);
    if (!INTEGER) prefetch(factors + first_column, columns * 4);
  }
  __syncthreads();

  if (threadIdx.x >= THREADS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    const int own = threadIdx.x - THREADS;
    const int code_byte = 16 * own, scale_byte = own % (COLUMNS / 16) * 16;
    codes += ((size_t)4 * first_step * PADDED_N + first_column) * 8;
    scales += (size_t)(first_step * 64 / GROUP + own / (COLUMNS / 16)) * PADDED_N + first_column;
    auto fetch_weights = [&](u32 stage) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        copy_inputs(stage + CODE_OFFSET + 2048 * i + 16 * own,
                    codes + (size_t)i * PADDED_N * 8 + code_byte, code_byte < 8 * columns);
      }
      if (own < 64 / GROUP * COLUMNS / 16) {
        copy_inputs(stage + SCALE_OFFSET + 16 * own, scales + scale_byte, scale_byte < columns);
      }
      codes += (size_t)32 * PADDED_N, scales += (size_t)64 / GROUP * PADDED_N;
    };
    for (int step = 0; step < min(steps, STAGES); step++) {
      fetch_weights(ring.base + step * STAGE_BYTES);
    }
    await_inputs();
    x += (size_t)(first_token + own / 8) * row * 2;
    const int place = own / 8 * 128 + (own % 8 ^ own / 8 % 8) * 16;
#pragma unroll 1
    for (int step = 0; step < steps + low_rank_steps; step++, ring.advance()) {
      if (step >= STAGES) wait_for(ring.empty(), ring.lap ^ 1);
      if (step >= STAGES && step < steps) fetch_weights(ring.data());
      const int source = step < steps ? first_step + step : K_STEPS + part + (step - steps) * SPLIT;
      const int input = 64 * source + own % 8 * 8;
#pragma unroll
      for (int token = 0; token < TOKENS; token += 16) {
        copy_inputs(ring.data() + place + 128 * token, x + (token * row + input) * 2,
                    token + own / 8 < count && input < row);
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(ring.full()) : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (SPLIT > 1) sync_cluster(), sync_cluster();
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
  await_inputs();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int output = min(first_column + 32 * warp, PADDED_N - 32) + lane / 4;
  Sums sums;

  const char* own_codes = shared + CODE_OFFSET + warp / 2 * 512 + 16 * lane + warp % 2 * 8;
  const char* own_scales =
      shared + SCALE_OFFSET + warp / 2 * 64 + lane / 4 * 8 + warp % 2 * (INTEGER ? COLUMNS : 4);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    wait_for(ring.full(), ring.lap);
    const int at = ring.stage * STAGE_BYTES;
    uint2 words[4];
    u32 scale_words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      words[i] = *reinterpret_cast<const uint2*>(own_codes + at + i * 8 * COLUMNS);
      // Both slabs' scales, then their offsets; or each tile's four bytes.
      const int byte = INTEGER ? i / 2 * 2 * COLUMNS + i % 2 * 4 : i * COLUMNS;
      if (i < 64 / GROUP) scale_words[i] = *reinterpret_cast<const u32*>(own_scales + at + byte);
    }
    multiply_stage(sums, ring, [&](u32 (&w)[2][4], int tile) {
      decode_slabs(w, words[tile], scale_words, tile);
    });
  }
  if (!INTEGER) {
    float factor[4];
#pragma unroll
    for (int i = 0; i < 4; i++) factor[i] = factors[output + 8 * i] * UNSCALE;
    sums.for_each([&](float& sum, int, int own) { sum *= factor[own / 8]; });
  }
#pragma unroll 1
  for (int step = 0; step < low_rank_steps; step++) {
    u32 ups[4][8];
#pragma unroll
    for (int i = 0; i < 32; i++) {
      const int rank = (64u * (part + step * SPLIT) + i / 8 * 16) % clamp(RANK, RANK + 1);
      const size_t n = output + i / 4 % 2 * 16 + i % 2 * 8;
      ups[i / 8][i % 8] = *(const u32*)(up + (n * RANK + rank + i % 4 / 2 * 8 + lane % 4 * 2) * 2);
    }
    wait_for(ring.full(), ring.lap);
    multiply_stage(sums, ring, [&](u32 (&w)[2][4], int tile) {
#pragma unroll
      for (int i = 0; i < 8; i++) w[i / 4][i % 4] = ups[tile][i];
    });
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");  // before `ups` changes
  }

  // Transpose the tile, and add up the blocks, always in the same order.
  auto sync_block = [] { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); };
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  sync_block();
  float* partials = reinterpret_cast<float*>(shared);
  float* own_sums = partials + lane % 4 * 2 * SUM_ROW + 32 * warp + lane / 4;
  sums.for_each([&](float& sum, int token, int own) { own_sums[token * SUM_ROW + own] = sum; });
  const int own_column = threadIdx.x % (COLUMNS / 4) * 4, n = first_column + own_column;
  float4 offset = {};
  if (bias) {
    auto at = [&](int i) { return widen(bias[min(n + i, N - 1)]); };
    offset = {at(0), at(1), at(2), at(3)};
  }
  SPLIT > 1 ? sync_cluster() : sync_block();
#pragma unroll 4
  for (int token = 4 * part + threadIdx.x / (COLUMNS / 4); token < count; token += 4 * SPLIT) {
    const float* first = partials + token * SUM_ROW + own_column;
    float4 total = offset;
#pragma unroll
    for (int block = 0; block < SPLIT; block++) {
      accumulate(total, SPLIT == 1 ? *(const float4*)first : load_from_block(first, block));
    }
    u16* to = y + (size_t)(first_token + token) * N + n;
    store_outputs<N>(to, n, {total.x, total.y, total.z, total.w});
  }
  if (SPLIT > 1) sync_cluster();  // a block's shared memory must outlive the others' reads of it
}
