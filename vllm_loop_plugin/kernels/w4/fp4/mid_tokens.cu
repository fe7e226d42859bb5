// y = x @ W^T for FP4 weights and dozens or hundreds of tokens, on Hopper's `wgmma`.
//
// The weights are decoded into the operand that can stay in registers, so a block computes a tile
// of y^T. Each of its WARPGROUPS has SLABS times 64 outputs, for TOKENS tokens. One further thread
// keeps TMA filling the STAGES. The SPLIT blocks of a cluster divide the inputs.
//
//   GATED    slab 0 has rows of the gate projection, and slab 1 the same rows of the up projection
//   FP8      `x` comes from fp8/inputs.cu, and the weights are rounded to FP8 too
//   GROUPED  the weight is a stack of experts, and each TOKENS rows of `x` belong to one of them
#include "kernels/include/inbox.cuh"
#include "kernels/include/memory.cuh"
#include "kernels/include/tma.cuh"
#include "kernels/include/wgmma.cuh"
#include "kernels/w4/decoders/fp4_to_fp8.cuh"

constexpr int THREADS = 128 * WARPGROUPS;  // that multiply
constexpr int SLAB = 64 * WARPGROUPS;      // a block's outputs in one slab
constexpr int OUT_SLABS = GATED ? 1 : SLABS, WIDTH = N / (1 + GATED);
static_assert(!GATED || SLABS == 2, "a thread has both factors of its products");
static_assert(WIDTH % 8 == 0, "outputs are stored 16 bytes at a time");

// A stage holds a step: CHUNKS times 128 bytes of each token's inputs, then each slab's codes, then
// each slab's scales.
constexpr int CHUNK = FP8 ? 128 : 64, STEP = CHUNK * CHUNKS, STEPS = ceiling(K, STEP);
constexpr int PRODUCTS = 4 * CHUNKS * SLABS;  // of a warpgroup in one step
// With OVERLAPS, a batch of products is decoded while the one before it is multiplied.
constexpr int BATCH = OVERLAPS ? 2 : 1;
constexpr int CODE_OFFSET = CHUNKS * TOKENS * 128, CODE_BYTES = SLAB * STEP / 2;
constexpr int SCALE_OFFSET = CODE_OFFSET + SLABS * CODE_BYTES, SCALE_BYTES = SLAB * STEP / GROUP;
constexpr int COPIED_BYTES = SCALE_OFFSET + SLABS * SCALE_BYTES;
constexpr int STAGE_BYTES = ceiling(COPIED_BYTES, 1024) * 1024;

// Tokens are finished in octets, which the blocks of a cluster take in turn. By then the stages are
// free: they receive the other blocks' sums, and after those the outputs, to be transposed.
constexpr int OCTETS = TOKENS / 8, OWN_OCTETS = ceiling(OCTETS, SPLIT);
constexpr int OCTET_BYTES = (SPLIT - 1) * SLABS * THREADS * 16;
constexpr int OUT_ROW = 64 * OUT_SLABS + 8;  // padded against bank conflicts
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES);
static_assert(OWN_OCTETS * (OCTET_BYTES + WARPGROUPS * 8 * OUT_ROW * 2) <= SHARED_BYTES);

using Ring = StageRing<STAGES>;
using Sums = float[SLABS][TOKENS / 2];

// What a block computes.
struct Tile {
  int first_token, first_output, expert, first_step, steps;

  __device__ __forceinline__ int slab_start(int slab) const {
    return first_output + slab * (GATED ? WIDTH : SLAB);
  }
};

// Runs in one thread. The weights of EARLY_STAGES are fetched while the previous kernel still runs.
__device__ __forceinline__ void fill_stages(const Tile& tile, Ring ring, u32 stages,
                                            const TensorMap& x, const TensorMap& codes,
                                            const TensorMap& scales, bool is_read_once) {
  auto fetch_weights = [&](const Ring& at, int step) {
    const int input = tile.expert * PADDED_K + (tile.first_step + step) * STEP;
    const u32 to = stages + at.stage * STAGE_BYTES;
    auto fetch = [&](const TensorMap& map, int offset, int row, int column) {
      is_read_once ? map.stream(to + offset, row, column, at.full())
                   : map.copy(to + offset, row, column, at.full());
    };
    at.expect(COPIED_BYTES);
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      fetch(codes, CODE_OFFSET + slab * CODE_BYTES, input / 16, tile.slab_start(slab));
      fetch(scales, SCALE_OFFSET + slab * SCALE_BYTES, input / GROUP, tile.slab_start(slab));
    }
  };
  x.prefetch();
#pragma unroll 1
  for (Ring early = ring; !early.lap && early.stage < min(EARLY_STAGES, tile.steps); early.advance()) {
    fetch_weights(early, early.stage);
  }
  await_inputs();
#pragma unroll 1
  for (int step = 0; step < tile.steps; step++, ring.advance()) {
    if (step >= STAGES) ring.wait_until_empty();
    if (step >= EARLY_STAGES) fetch_weights(ring, step);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      x.copy(stages + ring.stage * STAGE_BYTES + chunk * TOKENS * 128, tile.first_token,
             (tile.first_step + step) * STEP + chunk * CHUNK, ring.full());
    }
  }
}

// `word` says which of its four words of each tile this lane decodes.
__device__ __forceinline__ void multiply_stages(Sums& sums, int steps, Ring ring, const char* shared,
                                                int word, const Fp8Rows (&rows)[SLABS]) {
  const int lane = threadIdx.x % 32, warpgroup = threadIdx.x / 128;
  u32 codes = CODE_OFFSET + 512 * warpgroup + 16 * lane + 4 * word;
  u32 scales = SCALE_OFFSET + 64 * warpgroup + lane / 4 * 8 + 2 * word;
  pin(codes), pin(scales);
  const u32 inputs = (__cvta_generic_to_shared(shared) & 0x3FFFF) / 16;
  u32 left = 0;  // the barrier of the stage before
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    ring.wait_until_full();
    const int at = ring.stage * STAGE_BYTES;
    u32 words[SLABS][STEP / 16];
    u16 bytes[SLABS][STEP / GROUP];
    auto load = [&](int product) {
      const int slab = product % SLABS, first = product / SLABS * (1 + FP8);
#pragma unroll
      for (int k = first; product < PRODUCTS && k <= first + FP8; k++) {
        words[slab][k] = *(const u32*)(shared + at + codes + slab * CODE_BYTES + k * SLAB * 8);
        if (const int group = k * 16 / GROUP; k * 16 % GROUP == 0) {
          bytes[slab][group] = *(const u16*)(shared + at + scales + slab * SCALE_BYTES + group * SLAB);
        }
      }
    };
#pragma unroll
    for (int product = 0; product < BATCH; product++) load(product);
#pragma unroll
    for (int batch = 0; batch < PRODUCTS / BATCH; batch++) {
      u32 w[BATCH][4];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int slab = (batch * BATCH + i) % SLABS, k = (batch * BATCH + i) / SLABS;
        load((batch + 1) * BATCH + i);
#if FP8
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const u32 two = rows[slab].scales(bytes[slab][(2 * k + half) * 16 / GROUP]);
          decode_to_fp8(w[i][2 * half], w[i][2 * half + 1], words[slab][2 * k + half], two);
        }
#else
        decode_word(w[i], words[slab][k], decode_scales(bytes[slab][k * 16 / GROUP], 0));
#endif
      }
#pragma unroll
      for (int i = 0; i < 4 * BATCH; i++) pin(w[i / 4][i % 4]);
      begin_products();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int slab = (batch * BATCH + i) % SLABS, k = (batch * BATCH + i) / SLABS;
        wgmma(sums[slab], w[i], inputs + ring.stage * (STAGE_BYTES / 16) + k / 4 * TOKENS * 8 + k % 4 * 2);
      }
      end_products();
      wait_for_products<OVERLAPS>();
      if (OVERLAPS && batch == 0 && step && lane == 0) Ring::leave(left);
    }
    left = ring.empty();
    if (!OVERLAPS && lane == 0) Ring::leave(left);
    ring.advance();
  }
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < SLABS * TOKENS / 2; i++) pin(sums[i / (TOKENS / 2)][i % (TOKENS / 2)]);
}

// Sends each octet's sums to the block that finishes it, and waits for those of this block.
__device__ __forceinline__ void exchange(const Sums& sums, float4* received, int part) {
  __shared__ Inbox inbox;
  inbox.open(ceiling(OCTETS - part, SPLIT) * OCTET_BYTES);
  inbox.wait_until_all_are_open();
#pragma unroll
  for (int i = 0; i < OCTETS * SLABS; i++) {
    const int octet = i / SLABS, slab = i % SLABS, owner = octet % SPLIT;
    const int sender = octet / SPLIT * (SPLIT - 1) + part - (part > owner);
    const float* own = sums[slab] + 4 * octet;
    if (owner == part) continue;
    inbox.send(owner, received + (sender * SLABS + slab) * THREADS, {own[0], own[1], own[2], own[3]});
  }
  inbox.wait_until_full();
}

extern "C" __global__ void __launch_bounds__(THREADS + (REGISTERS ? 128 : 32), 1)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
    fp4_mid_tokens(const __grid_constant__ TensorMap x,       // [tokens, K]
                   const __grid_constant__ TensorMap codes,   // [K / 16, PADDED_N], of 8 bytes
                   const __grid_constant__ TensorMap scales,  // [K / GROUP, PADDED_N]
                   u16* y,                                    // [tokens, WIDTH]
                   const float* factors,                      // [N], or GROUPED [experts]
                   const u16* bias,                           // [N], or null
                   int tokens,
                   const float* input_scales,     // FP8 [tokens]
                   const signed char* exponents,  // FP8 [N], or GROUPED [experts, N]
                   const int* y_rows,             // GROUPED [rows of x]: `tokens` for padding
                   const int* experts,            // GROUPED [rows of x / TOKENS]
                   const int* used_rows) {        // GROUPED [1]
  extern __shared__ __align__(1024) char shared[];
  __shared__ u64 barriers[2 * STAGES];
  // Blocks that run at the same time share their weights, or if GROUPED their tokens.
  constexpr int COLUMN_BLOCKS = ceiling(WIDTH, SLAB * OUT_SLABS);
  const int part = blockIdx.x % SPLIT, index = blockIdx.x / SPLIT;
  const int token_blocks = gridDim.x / (SPLIT * COLUMN_BLOCKS);
  const int token_block = GROUPED ? index / COLUMN_BLOCKS : index % token_blocks;
  Tile tile = {token_block * TOKENS};
  tile.first_output = (GROUPED ? index % COLUMN_BLOCKS : index / token_blocks) * SLAB * OUT_SLABS;
  tile.first_step = part * STEPS / SPLIT, tile.steps = (part + 1) * STEPS / SPLIT - tile.first_step;
  if (GROUPED) {
    await_inputs();
    if (tile.first_token >= *used_rows) return;
    tile.expert = experts[token_block];
  }
  const Ring ring{(u32)__cvta_generic_to_shared(barriers)};
  ring.start(THREADS / 32);

  if (threadIdx.x >= THREADS) {
#if REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 3 ? 32 : 24));
#endif
    if (threadIdx.x == THREADS) {
      const bool is_read_once = token_blocks == 1;
      fill_stages(tile, ring, __cvta_generic_to_shared(shared), x, codes, scales, is_read_once);
    }
    __syncwarp();
    if (SPLIT > 1) sync_cluster();  // the one in `exchange`
    return;
  }
#if REGISTERS
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif

  // A word has outputs `own` and `own + 8` of a tile. If all lanes of a warp took the same word,
  // they would use only a quarter of the shared memory's banks.
  const int lane = threadIdx.x % 32, warpgroup = threadIdx.x / 128;
  const int word = (threadIdx.x / 32 + lane / 8) % 4, own = 16 * word + lane / 4;
  auto output = [&](int slab, int column) { return min(tile.slab_start(slab) + column, N - 1); };
  auto exponent = [&](int n) { return exponents[tile.expert * N + n]; };
  Fp8Rows rows[SLABS];
#pragma unroll
  for (int slab = 0; FP8 && slab < SLABS; slab++) {
    const int column = 64 * warpgroup + own;
    rows[slab] = Fp8Rows(exponent(output(slab, column)), exponent(output(slab, column + 8)));
  }
  __shared__ float2 factors_and_offsets[SLABS * SLAB];
  if (threadIdx.x < SLABS * SLAB) {
    const int n = output(threadIdx.x / SLAB, threadIdx.x % SLAB);
    const float unit = FP8 ? Fp8Rows::unit(exponent(n)) : UNSCALE;
    factors_and_offsets[threadIdx.x] = {factors[GROUPED ? tile.expert : n] * unit,
                                        bias ? widen(bias[n]) : 0.0f};
  }
  await_inputs();
  __shared__ float token_scales[FP8 ? TOKENS : 1];
  for (int token = threadIdx.x; FP8 && token < TOKENS; token += THREADS) {
    token_scales[token] = input_scales[min(tile.first_token + token, GROUPED ? 1 << 30 : tokens - 1)];
  }

  Sums sums = {};
  multiply_stages(sums, tile.steps, ring, shared, word, rows);

  float4* const received = reinterpret_cast<float4*>(shared) + threadIdx.x;
  if (SPLIT > 1) exchange(sums, received, part);
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
  float2 affine[SLABS][2];
#pragma unroll
  for (int i = 0; i < 2 * SLABS; i++) {
    affine[i / 2][i % 2] = factors_and_offsets[i / 2 * SLAB + 64 * warpgroup + own + i % 2 * 8];
  }
  u16* const finished = reinterpret_cast<u16*>(shared + OWN_OCTETS * OCTET_BYTES) +
                        warpgroup * OWN_OCTETS * 8 * OUT_ROW;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    if (octet % SPLIT != part) continue;
    float4 totals[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      const float* sum = sums[slab] + 4 * octet;
      totals[slab] = {sum[0], sum[1], sum[2], sum[3]};
#pragma unroll
      for (int other = 0; other < SPLIT - 1; other++) {
        const int sender = octet / SPLIT * (SPLIT - 1) + other;
        accumulate(totals[slab], received[(sender * SLABS + slab) * THREADS]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * OUT_SLABS; i++) {
      const int second = i % 4 / 2, token = lane % 4 * 2 + i % 2;
      auto value = [&](int slab) {
        const float4& total = totals[slab];
        const float sum = second ? (i % 2 ? total.w : total.z) : (i % 2 ? total.y : total.x);
        return (FP8 ? sum * token_scales[8 * octet + token] : sum) * affine[slab][second].x +
               affine[slab][second].y;
      };
      float out = value(i / 4);
      if (GATED) out = __fdividef(out, 1.0f + __expf(-out)) * value(SLABS - 1);
      finished[(octet / SPLIT * 8 + token) * OUT_ROW + i / 4 * 64 + own + 8 * second] = narrow(out, 0);
    }
  }
  asm volatile("bar.sync %0, 128;" ::"r"(2 + warpgroup) : "memory");

#pragma unroll 4
  for (int i = threadIdx.x % 128; i < OWN_OCTETS * 64 * OUT_SLABS; i += 128) {
    const int at = i / (8 * OUT_SLABS), piece = i % (8 * OUT_SLABS);
    const int token = (at / 8 * SPLIT + part) * 8 + at % 8;
    const int n = tile.slab_start(piece / 8) + 64 * warpgroup + piece % 8 * 8;
    if (token >= TOKENS || n >= WIDTH) continue;
    const int row = GROUPED ? y_rows[tile.first_token + token] : tile.first_token + token;
    const uint4 eight = *reinterpret_cast<const uint4*>(finished + at * OUT_ROW + 8 * piece);
    if (row < tokens) *reinterpret_cast<uint4*>(y + (size_t)row * WIDTH + n) = eight;
  }
}
