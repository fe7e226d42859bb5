// y = x @ W^T for 4-bit weights and a few 16-bit tokens.
//
// The weights are the 16 x 16 operand of `mma` and the tokens its 16 x 8 one, so up to eight
// tokens cost the same as one. A tile is 64 outputs x 16 inputs: 512 bytes, of which each lane
// holds 16, already in fragment order (see fp4/humming_layout.py). A warp owns a column of tiles.
// The inputs are split between the WARPS_K warps of a block and the SPLIT blocks of a cluster.
// With ROW_MAJOR, a warp has the same weights in another order (see fp4/blackwell_layout.py).
// schedule.py and few_tokens.py explain the other constants.
//
// Weight decoders: `multiply_tiles` adds the products of one warp's tiles of a pipeline stage to
// its sums, from pointers to the lane's own codes and scales. `factor` gives a sum its true size.
#include "kernels/w4/decoders/fp4_rows.cuh"
#include "kernels/w4/decoders/integer.cuh"
#include "kernels/w4/sums.cuh"
#include "kernels/w4/svdquant/low_rank.cuh"

using Decoder = DECODER;

constexpr int TILES_PER_SCALE = GROUP / 16;
constexpr int STEP_TILES = WARPS_K * DEPTH;
constexpr int K_TILES = K / 16;
constexpr int STEPS = (K_TILES + STEP_TILES - 1) / STEP_TILES;
constexpr bool RAGGED = K_TILES % STEP_TILES != 0;

// A stage: each warp's codes, scales and any reciprocals of the smoothing, then the tokens' inputs,
// whose rows are padded against bank conflicts.
constexpr int WARP_CODE_BYTES = DEPTH * 512;
constexpr int WARP_SCALE_BYTES = ROW_MAJOR ? 512 : DEPTH / TILES_PER_SCALE * 64;
constexpr int WARP_SMOOTHING_BYTES = SMOOTHS * DEPTH * 32;
constexpr int WARP_BYTES = WARP_CODE_BYTES + WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES;
constexpr int INPUT_OFFSET = WARPS_N * WARPS_K * WARP_BYTES;
constexpr int INPUT_ROW_BYTES = STEP_TILES * 32 + 16;
constexpr int STAGE_BYTES = INPUT_OFFSET + TOKENS * INPUT_ROW_BYTES;

static_assert(DEPTH % 2 == 0 && WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES <= 32 * 16,
              "a lane copies 16 bytes of scales or reciprocals");
static_assert(!ROW_MAJOR || STEP_TILES % (4 * TILES_PER_SCALE) == 0, "a step has whole scale blocks");

// A warp's inputs in one stage, by their addresses in shared memory.
struct Inputs {
  static constexpr int TILES = DEPTH, IS_SMOOTHED = SMOOTHS;
  u32 values, reciprocals;

  // All tokens' inputs for `tile` and the next one, divided by the smoothing if there is any.
  __device__ __forceinline__ void load(u32 (&x)[TOKENS / 8][4], int tile) const {
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      load_matrices(x[t], values + 8 * t * INPUT_ROW_BYTES + 32 * tile);
    }
    if (!SMOOTHS) return;
    u32 own[4];  // loaded as eight equal rows, so that each lane gets those of its own inputs
    load_matrices(own, reciprocals + 32 * tile);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) x[i / 4][i % 4] = multiply(x[i / 4][i % 4], own[i % 4]);
  }

  // With ROW_MAJOR: a half of the lane's 16 inputs, of its token in one of the octets.
  __device__ __forceinline__ uint4 load_eight(int octet, int half) const {
    return *(const uint4*)__cvta_shared_to_generic(values + 8 * octet * INPUT_ROW_BYTES + 16 * half);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
    w4_few_tokens(u16* y,                // [tokens, N], or [tokens, N / 2] with a gate
                  const char* x,         // [tokens, ROW]
                  const char* codes,     // [K / 16, PADDED_N / 64, 512]
                  const char* scales,    // [K / GROUP, PADDED_N / 64, 64]
                  const float* factors,  // [N], or [1]
                  const u16* bias,       // [N], or null
                  int tokens,
                  const char* reciprocals,  // [K], of the smoothing
                  const char* down, const char* up, u64* mailbox, const Fusion fusion) {
  extern __shared__ __align__(128) char shared[];
  const u32 stages = __cvta_generic_to_shared(shared);
  // Do not make `warp` a uniform value. NVRTC 13.0 may then add it to the address of a copy with a
  // cache hint, and encodes that as an illegal instruction.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_n = warp % WARPS_N, warp_k = warp / WARPS_N;
  LowRank low_rank{x, down, up, mailbox, tokens};
  if (PRODUCERS && (int)blockIdx.x < PRODUCERS) return low_rank.project_down(shared, fusion);
  const int part = blockIdx.x % SPLIT, first_column = (blockIdx.x - PRODUCERS) / SPLIT * OUTPUTS;
  const Sums all_sums(shared, STAGES * STAGE_BYTES, part, tokens);
  const int first_step = part * STEPS / SPLIT;
  const int steps = (part + 1) * STEPS / SPLIT - first_step;

  // Each fetch advances its source pointer by one step.
  int weight_tile = first_step * STEP_TILES + warp_k * DEPTH;
  // A warp past the last output repeats the last column of tiles, and stores nothing.
  const int column = min(first_column + 64 * warp_n % OUTPUTS + 64 * warp_n / OUTPUTS * WIDTH,
                         PADDED_N - 64);
  constexpr size_t COPY_STRIDE = ROW_MAJOR ? K * 8 : PADDED_N * 8;
  constexpr size_t CODE_STRIDE = STEP_TILES * (ROW_MAJOR ? 8 : COPY_STRIDE);
  int scale_stride = STEP_TILES / TILES_PER_SCALE * (ROW_MAJOR ? 128 : PADDED_N);
  int scale_tile = ROW_MAJOR ? 0 : lane / 4 * TILES_PER_SCALE;
  const int first_scale = weight_tile / TILES_PER_SCALE;
  if (ROW_MAJOR) {
    codes += (size_t)(column + lane / 2) * (K / 2) + 8 * weight_tile + lane % 2 * 16;
    scales += (size_t)(column / 128 * (K / GROUP / 4) + first_scale / 4) * 512 + 16 * lane;
  } else {
    codes += ((size_t)weight_tile * PADDED_N + column) * 8 + 16 * lane;
    scales += (size_t)(first_scale + lane / 4) * PADDED_N + column + lane % 4 * 16;
  }
  // The loop is bound by its count of instructions, so the reciprocals get no copy of their own:
  // lanes that have no scales to fetch take them.
  if (const int byte = 16 * lane - WARP_SCALE_BYTES; SMOOTHS && byte >= 0) {
    scales = reciprocals + 32 * weight_tile + byte;
    scale_stride = 32 * STEP_TILES, scale_tile = byte / 32;
  }
  auto fetch_weights = [&](int stage) {
    const u32 to = stages + stage * STAGE_BYTES + warp * WARP_BYTES + 16 * lane;
#pragma unroll
    for (int tile = 0; tile < DEPTH; tile++) {
      copy_weights(to + 512 * tile, codes + tile * COPY_STRIDE,
                   !RAGGED || weight_tile + tile < K_TILES);
    }
    if (16 * lane < WARP_SCALE_BYTES + WARP_SMOOTHING_BYTES) {
      copy_weights(to + WARP_CODE_BYTES, scales, !RAGGED || weight_tile + scale_tile < K_TILES);
    }
    weight_tile += STEP_TILES;
    codes += CODE_STRIDE;
    scales += scale_stride;
  };

  const int input_row = threadIdx.x / ROW_COPIES, input_byte = threadIdx.x % ROW_COPIES * 16;
  int input_offset = first_step * STEP_TILES * 32 + input_byte;
  x += (size_t)input_row * ROW * 2 + input_offset;
  // Inputs are copied straight to shared memory. With a prologue they pass through registers
  // instead: `fetch_inputs` starts the loads, and `finish_inputs` stores the prologue's results.
  Fusion::Chunk chunks[ceiling(TOKENS, ROWS_AT_ONCE)];
  float squares[ceiling(TOKENS, ROWS_AT_ONCE)] = {};
  auto fetch_inputs = [&](int stage) {
    const u32 to = stages + stage * STAGE_BYTES + INPUT_OFFSET + input_row * INPUT_ROW_BYTES;
#pragma unroll
    for (int row = 0; row < TOKENS; row += ROWS_AT_ONCE) {
      // Rows past the last token keep what they hold: no other token's sums see them.
      if (input_row + row >= tokens) continue;
      const char* from = x + row * ROW * 2;
      const bool valid = !RAGGED || input_offset < K * 2;
      if (!NORMED) copy_inputs(to + row * INPUT_ROW_BYTES + input_byte, from, valid);
      Fusion::Chunk& chunk = chunks[row / ROWS_AT_ONCE] = {};
      if (NORMED && valid) {
        chunk = fusion.load(*(const uint4*)from, input_row + row, input_offset / 16, !first_column);
      }
    }
    input_offset += STEP_TILES * 32, x += STEP_TILES * 32;
  };
  auto finish_inputs = [&](int stage) {
#pragma unroll
    for (int i = 0; NORMED && i * ROWS_AT_ONCE < TOKENS; i++) {
      const int row = input_row + i * ROWS_AT_ONCE;
      char* to = shared + stage * STAGE_BYTES + INPUT_OFFSET + row * INPUT_ROW_BYTES + input_byte;
      if (row < tokens) *(uint4*)to = fusion.prologue(chunks[i], squares[i]);
    }
  };

  // The weights are fetched while the kernel that computes `x` is still running.
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    if (step < steps) fetch_weights(step);
  }
  const int n = first_column + all_sums.own_output();
  float factor[4 * PARTS], offset[4 * PARTS];
#pragma unroll
  for (int i = 0; i < 4 * PARTS; i++) {
    const int row = min(n + i % 4 * Sums::SPACING + i / 4 * WIDTH, N - 1);
    factor[i] = EARLY_FACTORS ? 1 / UNSCALE : factors[ONE_FACTOR ? 0 : row];
    offset[i] = bias ? widen(bias[row]) : 0.0f;
  }
#pragma unroll
  for (int i = 0; i < PARTS; i++) {
    const int first = first_column + i * WIDTH, columns = min(OUTPUTS, PADDED_N - first);
    if (EARLY_FACTORS && !INTEGER) prefetch(factors + first, columns * 4);
    if (RANK) prefetch(up + (size_t)first * RANK * 2, columns * RANK * 2, part, SPLIT);
  }
  if (SMOOTHS) prefetch(reciprocals, K * 2, blockIdx.x - PRODUCERS, gridDim.x - PRODUCERS);
  low_rank.count_launch();
  all_sums.get_ready();
  await_inputs();
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    if (step < steps) fetch_inputs(step), finish_inputs(step);
    asm volatile("cp.async.commit_group;");
  }

  float sums[4][TOKENS / 8][4] = {};
  const char* own_weights = shared + warp * WARP_BYTES;
  const int own_codes = (ROW_MAJOR ? 8 : 16) * lane;
  const int own_group = first_scale % 4 + lane % 4 / TILES_PER_SCALE;
  const int own_scales = ROW_MAJOR ? lane / 4 * 16 + column % 128 / 8 + own_group : lane / 4 * 8;
  const u32 own_inputs = stages + INPUT_OFFSET + warp_k * DEPTH * 32 +
                         (ROW_MAJOR ? lane / 4 * INPUT_ROW_BYTES + lane % 4 * 32
                                    : lane % 8 * INPUT_ROW_BYTES + lane / 8 * 16);
  const u32 own_reciprocals =
      stages + warp * WARP_BYTES + WARP_CODE_BYTES + WARP_SCALE_BYTES + lane / 8 * 16;
#pragma unroll 1
  for (int step = 0, stage = 0, free = STAGES - 1; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    if (step + STAGES - 1 < steps) fetch_weights(free), fetch_inputs(free);
    asm volatile("cp.async.commit_group;");
    const char* weights = own_weights + stage * STAGE_BYTES;
    const Inputs inputs{own_inputs + stage * STAGE_BYTES, own_reciprocals + stage * STAGE_BYTES};
    Decoder::multiply_tiles(sums, weights + own_codes, weights + WARP_CODE_BYTES + own_scales,
                            inputs);
    if (step + STAGES - 1 < steps) finish_inputs(free);
    free = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

#pragma unroll
  for (int j = 0; EARLY_FACTORS && j < 8; j++) {
    const float factor = Decoder::factor(factors, column + 8 * j + threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) sums[j / 2][i / 2][j % 2 * 2 + i % 2] *= factor;
  }
  low_rank.project_up(sums, column, part * WARPS_K + warp_k);

  all_sums.add(sums, squares, warp_n, warp_k);
  for (int token = threadIdx.x / QUADS; token < tokens; token += THREADS / QUADS) {
    const float4 total = all_sums.own_quad(token, 0);
    const float4 ups = GATED ? all_sums.own_quad(token, 1) : float4{};
    const float unit = NORMED ? fusion.inverse_rms(all_sums.squares_of(token)) : 1.0f;
    float values[8] = {total.x, total.y, total.z, total.w, ups.x, ups.y, ups.z, ups.w}, out[4];
#pragma unroll
    for (int i = 0; i < 4 * PARTS; i++) {
      values[i] = values[i] * UNSCALE * unit * factor[i] + offset[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int at = token * WIDTH + min(n + i * Sums::SPACING, WIDTH - 1);
      const u16 added = ADDS_OUTPUT ? fusion.output_residual[at] : 0;
      out[i] = fusion.epilogue(values[i], values[4 + i], added);
    }
    store_outputs<WIDTH, Sums::SPACING>(y + (size_t)token * WIDTH + n, n, out);
  }
  all_sums.leave();
}
