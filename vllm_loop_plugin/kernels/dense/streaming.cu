// y = x @ W^T for 16-bit weights of any size and a few tokens, with any epilogue.
//
// A block has TILES tiles of 16 rows, and its warps split K. Each warp streams its weights through
// a ring of its own in shared memory, so no warp waits for another before the final sum. The ring
// is first filled while the kernel that computes `x` is still running. N counts outputs, so a gated
// weight has 2 * N rows: a tile is then 8 rows of the gate projection and 8 of the up projection.
#include "kernels/include/fusion.cuh"
#include "kernels/include/memory.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int CHUNKS = K / 8;  // a chunk is 16 bytes; in a step, a warp takes 8 of each row
constexpr int STEPS = ceiling(CHUNKS, 8 * WARPS);
constexpr int TILE_OUTPUTS = GATED ? 8 : 16, OUTPUTS = TILES * TILE_OUTPUTS;
constexpr int GROUPS = TOKENS / 8;
constexpr int SUM_ROW = 16 * TILES + 4;  // padded against bank conflicts
static_assert(K % 8 == 0 && N % TILE_OUTPUTS == 0 && !NORMED, "whole tiles, and no prologue");
static_assert(TOKENS * SUM_ROW * 4 <= STAGES * 16 * 128, "a warp's sums fit its ring");

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    dense_streaming(u16* y,               // [tokens, N]
                    const uint4* x,       // [tokens, K]
                    const uint4* weight,  // [N, K], or [2 * N, K] with a gate
                    int tokens, const Fusion fusion) {
  extern __shared__ uint4 shared[];  // [WARPS][STAGES][16 rows][8 chunks]
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_output = blockIdx.x * OUTPUTS;
  uint4* const ring = shared + warp * STAGES * 128;
  // A row may end within a warp's step.
  auto has_chunk = [&](int step, int chunk) {
    return 8 * (step * WARPS + warp) + (K % 64 ? chunk : 0) < CHUNKS;
  };
  // Odd rows swap their halves, against bank conflicts.
  auto place = [&](int stage, int row, int chunk) {
    return ring + stage * 128 + 8 * row + (chunk ^ row % 2 * 4);
  };

  weight += (size_t)(first_output + lane / 8) * CHUNKS + 8 * warp + lane % 8;
  // Items are a step's tiles, counted on into the later steps.
  auto fetch_weights = [&](int step, int item, int stage) {
    const int later_step = step + item / TILES, output = item % TILES * TILE_OUTPUTS;
    const bool valid = has_chunk(later_step, lane % 8) && first_output + output < N;
    const uint4* const from = weight + 8 * WARPS * step;
#pragma unroll
    for (int row = 0; later_step < STEPS && row < 16; row += 4) {
      const size_t own_row = output + row % TILE_OUTPUTS + row / TILE_OUTPUTS * N;
      copy_weights(__cvta_generic_to_shared(place(stage, lane / 8, lane % 8) + 8 * row),
                   from + own_row * CHUNKS + item / TILES * 8 * WARPS, valid);
    }
    asm volatile("cp.async.commit_group;");
  };
  // An MMA may take K in any order, so a thread takes whole chunks of both operands.
  struct Inputs {
    uint4 chunks[GROUPS][2];
  };
  auto fetch_inputs = [&](int step) {
    Inputs inputs = {};
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int token = i / 2 * 8 + lane / 4;
      const int chunk = 8 * (step * WARPS + warp) + i % 2 * 4 + lane % 4;
      if (token >= tokens || !has_chunk(step, i % 2 * 4 + lane % 4)) continue;
      inputs.chunks[i / 2][i % 2] = __ldcg(x + token * CHUNKS + chunk);
    }
    return inputs;
  };

#pragma unroll
  for (int item = 0; item < STAGES - 1; item++) fetch_weights(0, item, item);
  await_inputs();

  float sums[TILES][GROUPS][4] = {};
  Inputs now = fetch_inputs(0), next = fetch_inputs(1);
#pragma unroll 1
  for (int step = 0, stage = 0, free = STAGES - 1; step < STEPS; step++) {
    const Inputs later = fetch_inputs(step + 2);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncwarp();
      fetch_weights(step, tile + STAGES - 1, free);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint4 upper = *place(stage, lane / 4, 4 * half + lane % 4);
        const uint4 lower = *place(stage, 8 + lane / 4, 4 * half + lane % 4);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
          const uint4 in = now.chunks[group][half];
          mma(sums[tile][group], {upper.x, lower.x, upper.y, lower.y}, in.x, in.y);
          mma(sums[tile][group], {upper.z, lower.z, upper.w, lower.w}, in.z, in.w);
        }
      }
      free = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
    now = next, next = later;
  }

  // Add up the warps, always in the same order. The sums reuse the rings' memory.
  __syncthreads();
  const auto partials = reinterpret_cast<float(*)[TOKENS][SUM_ROW]>(shared);
#pragma unroll
  for (int i = 0; i < TILES * GROUPS * 4; i++) {
    const int tile = i / 4 / GROUPS, group = i / 4 % GROUPS, own = i % 4;
    const int token = 8 * group + lane % 4 * 2 + own % 2, row = 16 * tile + own / 2 * 8 + lane / 4;
    if (token < tokens) partials[warp][token][row] = sums[tile][group][own];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * OUTPUTS; i += THREADS) {
    const int token = i / OUTPUTS, output = i % OUTPUTS;
    const int row = output / TILE_OUTPUTS * 16 + output % TILE_OUTPUTS;
    if (first_output + output >= N) continue;
    float value = 0.0f, up = 0.0f;
#pragma unroll
    for (int from = 0; from < WARPS; from++) {
      value += partials[from][token][row];
      if (GATED) up += partials[from][token][row + 8];
    }
    const int at = token * N + first_output + output;
    y[at] = narrow(fusion.epilogue(value, up, ADDS_OUTPUT ? fusion.output_residual[at] : 0), 0.0f);
  }
}
