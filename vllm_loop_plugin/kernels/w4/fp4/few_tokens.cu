// y = x @ W^T for FP4 weights in Humming's layout and a few 16-bit tokens, on Hopper.
//
// The weights are the 16 x 16 operand of `mma` and the tokens its 16 x 8 one, so up to eight
// tokens cost the same as one. A tile is 64 outputs x 16 inputs: 512 bytes, of which lane l
// holds 16, already in fragment order (see humming_layout.py). A warp owns a column of tiles.
// The inputs are split between the WARPS_K warps of a block and the SPLIT blocks of a cluster.
//
// Besides what decode.cuh needs, the launcher defines:
//   TOKENS                     the most tokens of this variant, a multiple of 8
//   WARPS_N, WARPS_K, SPLIT    how the work is divided
//   DEPTH, STAGES              tiles per warp in a stage of the copy pipeline, and its stages
//
// SVDQuant and AWQ use this kernel too. They put their own parts from ../svdquant before it, and
// define SVDQUANT, SMOOTHS, ROW (the length of a row of x), RESIDENT (the blocks that an SM
// should have registers for) and what those parts need.

#if SVDQUANT
#define LAUNCH_BOUNDS THREADS, RESIDENT
#else
#define LAUNCH_BOUNDS THREADS
#define SMOOTHS 0
#define PRODUCERS 0
#define ROW K
#endif

constexpr int THREADS = 32 * WARPS_N * WARPS_K;
constexpr int COLUMNS = 64 * WARPS_N;
constexpr int TILES_PER_SCALE = GROUP / 16;
constexpr int STEP_TILES = WARPS_K * DEPTH;
constexpr int K_TILES = K / 16;
constexpr int STEPS = (K_TILES + STEP_TILES - 1) / STEP_TILES;
constexpr bool RAGGED = K_TILES % STEP_TILES != 0;

// A stage: each warp's codes, scales and any reciprocals of the smoothing, then the tokens' inputs,
// whose rows are padded against bank conflicts.
constexpr int WARP_CODE_BYTES = DEPTH * 512;
constexpr int WARP_SCALE_BYTES = DEPTH / TILES_PER_SCALE * 64;
constexpr int WARP_SMOOTHING_BYTES = SMOOTHS * DEPTH * 32;
constexpr int WARP_BYTES = WARP_CODE_BYTES + WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES;
constexpr int INPUT_OFFSET = WARPS_N * WARPS_K * WARP_BYTES;
constexpr int INPUT_ROW_BYTES = STEP_TILES * 32 + 16;
constexpr int STAGE_BYTES = INPUT_OFFSET + TOKENS * INPUT_ROW_BYTES;
// The partial sums [WARPS_K][TOKENS][SUM_ROW] reuse the stages' memory.
constexpr int SUM_ROW = COLUMNS + 4;

static_assert(DEPTH % 2 == 0 && WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES <= 32 * 16,
              "a lane copies 16 bytes of scales or reciprocals");

#if !INTEGER
// One warp's DEPTH tiles of a stage. Each pointer is already the lane's own.
__device__ __forceinline__ void multiply_tiles(float (&sums)[4][TOKENS / 8][4], const char* codes,
                                               const char* scales, u32 inputs, u32 reciprocals) {
#pragma unroll
  for (int first = 0; first < DEPTH; first += 2) {
    u32 x[TOKENS / 8][4];
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      load_inputs(x[t], inputs + 8 * t * INPUT_ROW_BYTES + first * 32);
    }
#if SMOOTHS
    smooth(x, reciprocals + first * 32);
#endif
#pragma unroll
    for (int second = 0; second < 2; second++) {
      const int tile = first + second;
      const uint4 packed = *reinterpret_cast<const uint4*>(codes + tile * 512);
      const uint2 bytes = *reinterpret_cast<const uint2*>(scales + tile / TILES_PER_SCALE * 64);
#pragma unroll
      for (int rows = 0; rows < 4; rows++) {  // 16 outputs each
        u32 w[4];
        decode_fragment(w, packed, bytes, rows);
#pragma unroll
        for (int t = 0; t < TOKENS / 8; t++) {
          mma(sums[rows][t], w, x[t][2 * second], x[t][2 * second + 1]);
        }
      }
    }
  }
}
#endif

extern "C" __global__ void __launch_bounds__(LAUNCH_BOUNDS)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
    fp4_few_tokens(unsigned short* y,           // [tokens, N]
                   const char* x,               // [tokens, K]
                   const char* codes,           // [K / 16, PADDED_N / 64, 512]
                   const char* scales,          // [K / GROUP, PADDED_N / 64, 64]
                   const float* factors,        // [N]
                   const unsigned short* bias,  // [N], or null
#if SVDQUANT
                   const char* reciprocals,  // [K], of the smoothing
                   const char* down, const char* up, u64* mailbox,
#endif
                   int tokens) {
  extern __shared__ __align__(128) char shared[];
  const u32 stages = __cvta_generic_to_shared(shared);
  // Do not make `warp` a uniform value. NVRTC 13.0 may then add it to the address of a copy with a
  // cache hint, and encodes that as an illegal instruction.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_n = warp % WARPS_N, warp_k = warp / WARPS_N;
#if SVDQUANT
  Branch branch{x, down, up, mailbox, tokens};
  if ((int)blockIdx.x < PRODUCERS) return branch.project_down(shared);
#endif
  const int part = blockIdx.x % SPLIT, first_column = (blockIdx.x - PRODUCERS) / SPLIT * COLUMNS;
  const int first_step = part * STEPS / SPLIT;
  const int steps = (part + 1) * STEPS / SPLIT - first_step;

  // Each fetch moves its source on by one step.
  int weight_tile = first_step * STEP_TILES + warp_k * DEPTH;
  // A warp past the last output repeats the last column of tiles, and stores nothing.
  const int column = min(first_column + 64 * warp_n, PADDED_N - 64);
  codes += ((size_t)weight_tile * PADDED_N + column) * 8 + 16 * lane;
  scales += (size_t)(weight_tile / TILES_PER_SCALE + lane / 4) * PADDED_N + column + lane % 4 * 16;
  int scale_stride = STEP_TILES / TILES_PER_SCALE * PADDED_N;
  int scale_tile = lane / 4 * TILES_PER_SCALE;
#if SMOOTHS
  // The loop is bound by its count of instructions, so the reciprocals get no copy of their own:
  // lanes that have no scales to fetch take them.
  if (const int byte = 16 * lane - WARP_SCALE_BYTES; byte >= 0) {
    scales = reciprocals + 32 * weight_tile + byte;
    scale_stride = 32 * STEP_TILES, scale_tile = byte / 32;
  }
#endif
  auto fetch_weights = [&](int stage) {
    const u32 to = stages + stage * STAGE_BYTES + warp * WARP_BYTES + 16 * lane;
#pragma unroll
    for (int tile = 0; tile < DEPTH; tile++) {
      copy_weights(to + 512 * tile, codes + (size_t)tile * PADDED_N * 8,
                   !RAGGED || weight_tile + tile < K_TILES);
    }
    if (16 * lane < WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES) {
      copy_weights(to + WARP_CODE_BYTES, scales, !RAGGED || weight_tile + scale_tile < K_TILES);
    }
    weight_tile += STEP_TILES;
    codes += (size_t)STEP_TILES * PADDED_N * 8;
    scales += scale_stride;
  };

  constexpr int ROW_COPIES = 2 * STEP_TILES, ROWS_AT_ONCE = THREADS / ROW_COPIES;
  static_assert(THREADS % ROW_COPIES == 0, "threads take whole rows of the input");
  const int input_row = threadIdx.x / ROW_COPIES, input_byte = threadIdx.x % ROW_COPIES * 16;
  int input_offset = first_step * STEP_TILES * 32 + input_byte;
  x += (size_t)input_row * ROW * 2 + input_offset;
  auto fetch_inputs = [&](int stage) {
    const u32 to = stages + stage * STAGE_BYTES + INPUT_OFFSET + input_row * INPUT_ROW_BYTES;
#pragma unroll
    for (int row = 0; row < TOKENS; row += ROWS_AT_ONCE) {
      // Rows past the last token keep what they hold: no other token's sums see them.
      if (input_row + row < tokens) {
        copy_inputs(to + row * INPUT_ROW_BYTES + input_byte, x + row * ROW * 2,
                    !RAGGED || input_offset < K * 2);
      }
    }
    input_offset += STEP_TILES * 32, x += STEP_TILES * 32;
  };

  // The weights start on their way while the kernel that makes `x` is still running.
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    if (step < steps) fetch_weights(step);
  }
  // A thread finishes the same four outputs of every token that it is given.
  constexpr int QUADS = COLUMNS / SPLIT / 4;
  static_assert(COLUMNS % (4 * SPLIT) == 0 && THREADS % QUADS == 0, "and of the output");
  const int own_column = (part * QUADS + threadIdx.x % QUADS) * 4, n = first_column + own_column;
  float factor[4], offset[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
#if SVDQUANT
    factor[i] = 1 / UNSCALE;  // factors act before the branch is added
#else
    factor[i] = factors[min(n + i, N - 1)];
#endif
    offset[i] = bias ? widen(bias[min(n + i, N - 1)]) : 0.0f;
  }
#if SVDQUANT
  const int columns = min(COLUMNS, PADDED_N - first_column);
  if (!INTEGER) prefetch(factors + first_column, columns * 4);
  if (SMOOTHS) prefetch(reciprocals, K * 2, blockIdx.x - PRODUCERS, gridDim.x - PRODUCERS);
  prefetch(up + (size_t)first_column * RANK * 2, columns * RANK * 2, part, SPLIT);
  branch.count_launch();
#endif
  await_inputs();
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    if (step < steps) fetch_inputs(step);
    asm volatile("cp.async.commit_group;");
  }

  float sums[4][TOKENS / 8][4] = {};
  const char* own_weights = shared + warp * WARP_BYTES;
  const u32 own_inputs =
      stages + INPUT_OFFSET + lane % 8 * INPUT_ROW_BYTES + warp_k * DEPTH * 32 + lane / 8 * 16;
  const u32 own_reciprocals =
      stages + warp * WARP_BYTES + WARP_CODE_BYTES + WARP_SCALE_BYTES + lane / 8 * 16;
#pragma unroll 1
  for (int step = 0, stage = 0, free = STAGES - 1; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    if (step + STAGES - 1 < steps) fetch_weights(free), fetch_inputs(free);
    asm volatile("cp.async.commit_group;");
    const char* weights = own_weights + stage * STAGE_BYTES;
    multiply_tiles(sums, weights + 16 * lane, weights + WARP_CODE_BYTES + lane / 4 * 8,
                   own_inputs + stage * STAGE_BYTES, own_reciprocals + stage * STAGE_BYTES);
    free = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

#if SVDQUANT
  rescale(sums, factors, column);
  branch.project_up(sums, column, part * WARPS_K + warp_k);
#endif

  // Add up the warps, then the blocks, always in the same order.
  __syncthreads();
  float* partials = reinterpret_cast<float*>(shared);
#pragma unroll
  for (int i = 0; i < 2 * (TOKENS / 8); i++) {
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token < tokens) {
      float* row = partials + (warp_k * TOKENS + token) * SUM_ROW + 64 * warp_n + lane / 4;
#pragma unroll
      for (int j = 0; j < 8; j++) row[8 * j] = sums[j / 2][i / 2][j % 2 * 2 + i % 2];
    }
  }
  auto sum_warps = [&](const float* first) {
    float4 total = *reinterpret_cast<const float4*>(first);
#pragma unroll
    for (int k = 1; k < WARPS_K; k++) {
      accumulate(total, *reinterpret_cast<const float4*>(first + k * TOKENS * SUM_ROW));
    }
    return total;
  };
  if (SPLIT == 1 || WARPS_K > 1) __syncthreads();
  if (SPLIT > 1) {
    for (int i = threadIdx.x; WARPS_K > 1 && i < tokens * (COLUMNS / 4); i += THREADS) {
      float* first = partials + i / (COLUMNS / 4) * SUM_ROW + i % (COLUMNS / 4) * 4;
      *reinterpret_cast<float4*>(first) = sum_warps(first);
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
  for (int token = threadIdx.x / QUADS; token < tokens; token += THREADS / QUADS) {
    const float* first = partials + token * SUM_ROW + own_column;
    float4 total = SPLIT == 1 ? sum_warps(first) : load_from_block(first, 0);
#pragma unroll
    for (int block = 1; block < SPLIT; block++) accumulate(total, load_from_block(first, block));
    float out[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; i++) out[i] = out[i] * UNSCALE * factor[i] + offset[i];
    store_outputs(y + (size_t)token * N + n, n, out);
  }
  // A block's shared memory must outlive the others' reads of it.
  if (SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
