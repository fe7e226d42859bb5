// y = [residual +] [SwiGLU] ([RMSNorm](x) W^T), in BF16, for up to some dozens of rows of x.
//
// A block holds its share of W in registers, and fetches it while the kernels ahead still run.
// What is left to do once x arrives is one read from L2, a few MMAs and one reduction.
// The warps split K. An MMA may take K in any order, so each thread reads 16 adjacent bytes.
//
// Defined by the caller: N (outputs), K, WARPS, TILES (of 8 rows of W in a block; with GATED, the
// gate's and then as many of up's), NORMED, GATED, FP32_OUT, and HALVES (of an MMA's 16 rows:
// 1 for at most 8 rows of x).

typedef unsigned short bf16;

constexpr int STEPS = K / (32 * WARPS);
constexpr int OUT_TILES = GATED ? TILES / 2 : TILES;
constexpr int OUTPUTS = 8 * OUT_TILES;
constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = 8 * HALVES;
constexpr int ROUNDS = (ROWS * OUTPUTS + THREADS - 1) / THREADS;

// Not `.nc`, which the assembler would move past the wait.
__device__ __forceinline__ uint4 load_weights(const bf16* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}

__device__ __forceinline__ void mma(float (&sums)[4], unsigned upper0, unsigned lower0,
                                    unsigned upper1, unsigned lower1, unsigned w0, unsigned w1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper0), "r"(lower0), "r"(upper1), "r"(lower1), "r"(w0), "r"(w1));
}

// Adds a pair's squares to `squares`, and multiplies it by the norm's weights.
__device__ __forceinline__ void weigh(unsigned& pair, unsigned weights, float& squares) {
  const float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000u);
  squares += low * low + high * high;
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(weights));
}

__device__ __forceinline__ void weigh(uint4& x, const uint4& weights, float& squares) {
  weigh(x.x, weights.x, squares);
  weigh(x.y, weights.y, squares);
  weigh(x.z, weights.z, squares);
  weigh(x.w, weights.w, squares);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
talker_linear(void* y, const bf16* x, const bf16* weight, const bf16* norm, const bf16* residual,
              float eps, int rows) {
  __shared__ __align__(8) float partial[WARPS][ROWS][8 * TILES + 2];
  __shared__ float partial_squares[WARPS][ROWS];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int first_k = warp * STEPS * 32 + member * 8, first_output = blockIdx.x * OUTPUTS;

  asm volatile("griddepcontrol.launch_dependents;");
  uint4 w[TILES][STEPS], norms[STEPS];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const int row = tile / OUT_TILES * N + first_output + tile % OUT_TILES * 8 + group;
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      w[tile][step] = load_weights(weight + (size_t)row * K + first_k + step * 32);
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    if (NORMED) norms[step] = load_weights(norm + first_k + step * 32);
  asm volatile("griddepcontrol.wait;" ::: "memory");

  // One turn of 8 rows needs so few registers that the next kernels' blocks fit beside this one.
  for (int first_row = 0; first_row < (HALVES == 1 ? 1 : rows); first_row += ROWS) {
    uint4 halves[2][STEPS] = {};  // of an MMA's 16 rows
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = first_row + 8 * half + group;
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        if (row < rows) halves[half][step] = __ldcg((const uint4*)(x + row * K + first_k) + 4 * step);
    }
    bf16 added[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = round * THREADS + threadIdx.x, row = first_row + index / OUTPUTS;
      const bool is_read = residual && index < ROWS * OUTPUTS && row < rows;
      added[round] = is_read ? __ldcg(residual + row * N + first_output + index % OUTPUTS) : 0;
    }

    float sums[TILES][4] = {}, squares[2] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        if (NORMED) weigh(halves[half][step], norms[step], squares[half]);
      const uint4 upper = halves[0][step], lower = halves[1][step];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        mma(sums[tile], upper.x, lower.x, upper.y, lower.y, w[tile][step].x, w[tile][step].y);
        mma(sums[tile], upper.z, lower.z, upper.w, lower.w, w[tile][step].z, w[tile][step].w);
      }
    }

    if (first_row) __syncthreads();  // the last rows' sums have been read
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        *(float2*)&partial[warp][8 * half + group][8 * tile + 2 * member] =
            make_float2(sums[tile][2 * half], sums[tile][2 * half + 1]);
      if (NORMED) {
        squares[half] += __shfl_xor_sync(~0u, squares[half], 1);
        squares[half] += __shfl_xor_sync(~0u, squares[half], 2);
        if (member == 0) partial_squares[warp][8 * half + group] = squares[half];
      }
    }
    __syncthreads();

#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = round * THREADS + threadIdx.x;
      const int row = index / OUTPUTS, column = index % OUTPUTS;
      if (row >= ROWS || first_row + row >= rows) break;
      float value = 0, up = 0, total_squares = 0;
#pragma unroll
      for (int from = 0; from < WARPS; ++from) {
        value += partial[from][row][column];
        if (GATED) up += partial[from][row][GATED * OUTPUTS + column];
        if (NORMED) total_squares += partial_squares[from][row];
      }
      const float scale = NORMED ? rsqrtf(total_squares / K + eps) : 1.f;
      value *= scale;
      if (GATED) value = __fdividef(value, 1.f + __expf(-value)) * up * scale;
      value += __uint_as_float((unsigned)added[round] << 16);
      const int place = (first_row + row) * N + first_output + column;
      if (FP32_OUT) {
        ((float*)y)[place] = value;
      } else {
        bf16 rounded;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
        ((bf16*)y)[place] = rounded;
      }
    }
  }
}
