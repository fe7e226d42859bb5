// y = x @ W^T for BF16 weights and a few tokens, with any prologue and epilogue.
//
// A block loads its share of W into registers while the kernels before it are still running. Once
// x is ready, what remains is one read from L2, a few MMAs and one reduction. The warps split K in
// steps of 32 inputs. An MMA may take K in any order, so each thread reads 16 adjacent bytes, a
// chunk. `Schedule` in few_tokens.py explains the constants.
#include "kernels/include/fusion.cuh"
#include "kernels/include/memory.cuh"

constexpr int THREADS = 32 * WARPS, CHUNKS = K / 8, STEPS = ceiling(K / 32, WARPS);
constexpr int OUTPUTS = 8 * TILES;                 // of a block
constexpr int WEIGHT_TILES = (1 + GATED) * TILES;  // the gate's, then the up projection's
constexpr int HALVES = ceiling(TOKENS, 8);         // of an MMA's 16 rows
constexpr int ROUNDS = ceiling(TOKENS * OUTPUTS, THREADS);
constexpr int STAGED_ROW = CHUNKS + 4;  // padded against bank conflicts

// Not `.nc`, which the assembler would move past the wait for the previous kernel.
__device__ __forceinline__ uint4 load_weights(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1 + STAGED)
    dense_few_tokens(void* y,              // [tokens, N]
                     const uint4* x,       // [tokens, K], with rows X_STRIDE chunks apart
                     const uint4* weight,  // [N, K], or [2 * N, K] with a gate
                     int tokens, const Fusion fusion) {
  extern __shared__ uint4 staged[];  // [TOKENS][STAGED_ROW]
  __shared__ __align__(8) float partials[WARPS][8 * HALVES][8 * WEIGHT_TILES + 2];
  __shared__ float partial_squares[WARPS][TOKENS];
  __shared__ __align__(16) u16 residuals[MOST_TOKENS * OUTPUTS];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int first_output = blockIdx.x * OUTPUTS;
  // A thread's chunk of a row is `own_chunk + STRIDE * step`.
  constexpr int STRIDE = STAGED ? 4 * WARPS : 4;
  const int own_chunk = 4 * (STAGED ? warp : warp * STEPS) + member;
  auto has_step = [&](int step) { return K / 32 % WARPS == 0 || step * WARPS + warp < K / 32; };

  start_next_kernel();
  uint4 w[WEIGHT_TILES][STEPS], norms[STEPS];
#pragma unroll
  for (int i = 0; i < WEIGHT_TILES * STEPS; i++) {
    const int tile = i / STEPS, step = i % STEPS;
    const size_t row = tile / TILES * N + first_output + tile % TILES * 8 + group;
    const uint4* from = weight + row * CHUNKS + own_chunk;
    if (has_step(step)) w[tile][step] = load_weights(from + STRIDE * step);
  }
#pragma unroll
  for (int step = 0; NORMED && !STAGED && step < STEPS; step++) {
    norms[step] = load_weights(fusion.norm + own_chunk + STRIDE * step);
  }
  if (NORMED && STAGED) norms[0] = fusion.norm[min(threadIdx.x, CHUNKS - 1)];
  wait_for_previous_kernel();

  // The assembler would move a plain load down to the epilogue, which would then wait for it.
#pragma unroll
  for (int first = 0; ADDS_OUTPUT && first < MOST_TOKENS * TILES; first += THREADS) {
    const int i = first + threadIdx.x;
    const u16* from = fusion.output_residual + i / TILES * N + first_output + i % TILES * 8;
    if (i < tokens * TILES) copy_inputs(__cvta_generic_to_shared(residuals + 8 * i), from, true);
  }

#pragma unroll 1
  for (int token = 0; STAGED && token < tokens; token++) {
    float squares = 0.0f;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += THREADS) {
      const int chunk = first + threadIdx.x;
      if (chunk >= CHUNKS) break;
      const uint4* from = x + token * X_STRIDE + chunk;
      uint4* to = staged + token * STAGED_ROW + chunk;
      if (NORMED) {
        Fusion::Chunk loaded = fusion.load(*from, token, chunk, blockIdx.x == 0);
        if (first == 0) loaded.norm = norms[0];
        *to = fusion.prologue(loaded, squares);
      } else {
        copy_inputs(__cvta_generic_to_shared(to), from, true);
      }
    }
    if (NORMED) partial_squares[warp][token] = sum_lanes<32>(squares);
  }
  if (STAGED && !NORMED) asm volatile("cp.async.wait_all;" ::: "memory");
  if (STAGED) __syncthreads();

  // Up to 8 tokens need no loop, and so few registers that the next kernel fits beside this one.
  for (int first = 0; first < (HALVES == 1 ? 1 : tokens); first += TOKENS) {
    Fusion::Chunk chunks[HALVES][STEPS] = {};
#pragma unroll
    for (int half = 0; !STAGED && half < HALVES; half++) {
      const int token = first + 8 * half + group;
      const uint4* from = x + token * X_STRIDE + own_chunk;
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        const uint4 values = token < tokens ? __ldcg(from + STRIDE * step) : uint4{};
        const bool stores_sum = blockIdx.x == 0 && token < tokens;
        Fusion::Chunk& chunk = chunks[half][step];
        chunk = fusion.load(values, min(token, tokens - 1), own_chunk + STRIDE * step, stores_sum);
        chunk.norm = norms[step];
      }
    }

    const uint4* own_staged = staged + min(group, tokens - 1) * STAGED_ROW + own_chunk;
    float sums[WEIGHT_TILES][4] = {}, squares[HALVES] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (!has_step(step)) break;
      uint4 in[2] = {};
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        in[half] = STAGED ? own_staged[STRIDE * step]
                          : fusion.prologue(chunks[half][step], squares[half]);
      }
#pragma unroll
      for (int tile = 0; tile < WEIGHT_TILES; tile++) {
        mma(sums[tile], {in[0].x, in[1].x, in[0].y, in[1].y}, w[tile][step].x, w[tile][step].y);
        mma(sums[tile], {in[0].z, in[1].z, in[0].w, in[1].w}, w[tile][step].z, w[tile][step].w);
      }
    }

    if (first) __syncthreads();  // until the previous tokens' sums have been read
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
#pragma unroll
      for (int tile = 0; tile < WEIGHT_TILES; tile++) {
        const float2 pair = {sums[tile][2 * half], sums[tile][2 * half + 1]};
        *(float2*)&partials[warp][8 * half + group][8 * tile + 2 * member] = pair;
      }
      if (NORMED && !STAGED) partial_squares[warp][8 * half + group] = sum_lanes<4>(squares[half]);
    }
    if (ADDS_OUTPUT) asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int index = round * THREADS + threadIdx.x;
      const int row = index / OUTPUTS, column = index % OUTPUTS;
      if (row >= TOKENS || first + row >= tokens) break;
      float value = 0.0f, up = 0.0f, all_squares = 0.0f;
#pragma unroll
      for (int from = 0; from < WARPS; from++) {
        value += partials[from][row][column];
        if (GATED) up += partials[from][row][GATED * OUTPUTS + column];
        if (NORMED) all_squares += partial_squares[from][row];
      }
      const float unit = fusion.inverse_rms(all_squares);
      value = fusion.epilogue(value * unit, up * unit, residuals[first * OUTPUTS + index]);
      const int at = (first + row) * N + first_output + column;
      if (FP32_OUT) ((float*)y)[at] = value;
      if (!FP32_OUT) ((u16*)y)[at] = narrow(value, 0.0f);
    }
  }
}
