// `scaled_linear` and `normed_linear` for a few BF16 tokens, on Hopper.
//
// A block makes eight outputs, and its warps take turns of 32 inputs. All of its weights are on
// their way to registers before the kernel that makes `x` has ended. The norm's divisor is applied
// to the sums, so nothing waits for it.
//
// The launcher defines N (outputs), K, TOKENS (at most 8), WARPS, NORMED and GATED.

using u32 = unsigned;

constexpr int THREADS = 32 * WARPS, CHUNKS = K / 8;  // a chunk is 16 bytes
constexpr int TURNS = (K / 32 + WARPS - 1) / WARPS, PARTS = GATED ? 2 : 1;
constexpr int ROW = CHUNKS + 4;  // padded against bank conflicts

struct __align__(16) Chunk {
  u32 pairs[4];
};

// Not `.nc`, which the assembler would move past the wait.
__device__ __forceinline__ Chunk load_once(const Chunk* from) {
  Chunk c;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.pairs[0]), "=r"(c.pairs[1]), "=r"(c.pairs[2]), "=r"(c.pairs[3])
               : "l"(from));
  return c;
}

// The inputs' order does not matter while both sides share it. Tokens 8 to 15 are zeros.
__device__ __forceinline__ void multiply(float (&sums)[4], const Chunk& x, const Chunk& w) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(x.pairs[i]), "r"(x.pairs[i + 1]), "r"(w.pairs[i]), "r"(w.pairs[i + 1]), "r"(0));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    dense_few_tokens(u32* y,                 // [tokens, N]
                     Chunk* total,           // [tokens, K], if NORMED
                     const Chunk* x,         // [tokens, K], with rows `x_stride` chunks apart
                     const Chunk* residual,  // [tokens, K], or null
                     const Chunk* norm,      // [K], if NORMED
                     const Chunk* weight,    // [PARTS * N, K]
                     int tokens, int x_stride,
                     float number) {  // the norm's epsilon, or else the scale
  extern __shared__ Chunk inputs[];  // [TOKENS][ROW]
  __shared__ float squares[TOKENS][WARPS];
  __shared__ float2 partials[PARTS][WARPS][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int own_chunk = 4 * warp + lane % 4;
  auto has_turn = [&](int turn) { return K / 32 % WARPS == 0 || turn * WARPS + warp < K / 32; };

  asm volatile("griddepcontrol.launch_dependents;");
  Chunk w[PARTS][TURNS];
#pragma unroll
  for (int i = 0; i < PARTS * TURNS; i++) {
    const size_t part = i / TURNS, turn = i % TURNS, row = part * N + 8 * blockIdx.x + lane / 4;
    const Chunk* from = weight + row * CHUNKS + turn * 4 * WARPS + own_chunk;
    if (has_turn(turn)) w[part][turn] = load_once(from);
  }
  const Chunk first_scales = NORMED ? norm[min(threadIdx.x, CHUNKS - 1)] : Chunk{};
  asm volatile("griddepcontrol.wait;" ::: "memory");

#pragma unroll 1
  for (int token = 0; token < tokens; token++) {
    float square = 0.0f;
#pragma unroll
    for (int first = 0; first < CHUNKS; first += THREADS) {
      const int chunk = first + threadIdx.x;
      if (chunk >= CHUNKS) break;
      const Chunk* from = x + token * x_stride + chunk;
      if (!NORMED) {
        const u32 to = __cvta_generic_to_shared(inputs + token * ROW + chunk);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
        continue;
      }
      Chunk sum = *from, scaled = first ? norm[chunk] : first_scales;
      const Chunk added = residual ? residual[token * CHUNKS + chunk] : Chunk{};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(sum.pairs[i]) : "r"(added.pairs[i]));
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(scaled.pairs[i]) : "r"(sum.pairs[i]));
        const float low = __uint_as_float(sum.pairs[i] << 16);
        const float high = __uint_as_float(sum.pairs[i] & 0xFFFF0000);
        square += low * low + high * high;
      }
      if (blockIdx.x == 0) total[token * CHUNKS + chunk] = sum;
      inputs[token * ROW + chunk] = scaled;
    }
    if (NORMED) {
#pragma unroll
      for (int mask = 16; mask; mask /= 2) square += __shfl_xor_sync(~0u, square, mask);
      squares[token][warp] = square;
    }
  }
  if (!NORMED) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  // Lanes past the last token repeat it, and store nothing.
  const int token = min(lane / 4, tokens - 1);
  float sums[PARTS][4] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    if (!has_turn(turn)) break;
    const Chunk own = inputs[token * ROW + turn * 4 * WARPS + own_chunk];
#pragma unroll
    for (int part = 0; part < PARTS; part++) multiply(sums[part], own, w[part][turn]);
  }
#pragma unroll
  for (int i = 0; i < PARTS; i++) partials[i][warp][lane] = {sums[i][0], sums[i][1]};
  __syncthreads();
  if (threadIdx.x >= 4 * tokens) return;

  float square = 0.0f, out[PARTS][2] = {};
#pragma unroll
  for (int other = 0; other < WARPS; other++) {
    if (NORMED) square += squares[token][other];
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      out[part][0] += partials[part][other][lane].x, out[part][1] += partials[part][other][lane].y;
    }
  }
  const float scale = NORMED ? rsqrtf(square / K + number) : number;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    out[0][i] *= scale;
    if (GATED) out[0][i] *= scale * out[PARTS - 1][i] / (1.0f + __expf(-out[0][i]));
  }
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
      : "=r"(y[token * (N / 2) + 4 * blockIdx.x + lane % 4])
      : "f"(out[0][1]), "f"(out[0][0]));
}
