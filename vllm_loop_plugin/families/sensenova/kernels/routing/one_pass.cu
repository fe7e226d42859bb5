// `route` for thousands of BF16 tokens with two streams. It reads and writes each byte once.
//
// A block takes a whole SM and keeps the router there: the first rows in registers, the
// others in shared memory. It processes its tokens two at a time, while the next two are being
// loaded. A thread owns eight columns of each stream.
//
// The launcher defines H, ROWS (8, or 4 where the streams are not mixed), ITERATIONS, and HELD: how
// many of a thread's 4 * ROWS quads of the router are in registers.
#include "kernels/include/memory.cuh"

constexpr int THREADS = H / 8, WARPS = THREADS / 32;
constexpr int AHEAD = 4;  // tokens that are prefetched into L2
constexpr float ROUTER_EPS = 1e-6f;

struct __align__(16) Eight {  // BF16 values
  u32 pairs[4];

  __device__ float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
  }
};

// Outputs should leave L2 before the tokens that were fetched ahead.
__device__ __forceinline__ void store_streaming(Eight* to, const Eight& x) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.pairs[0]),
               "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3]));
}

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }

// a * x + b * y, rounded once.
__device__ __forceinline__ Eight weighted_sum(float a, const Eight& x, float b, const Eight& y) {
  Eight sum;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    sum.pairs[i / 2] = narrow(a * x[i] + b * y[i], a * x[i + 1] + b * y[i + 1]);
  }
  return sum;
}

// kept + gate * update, with the product rounded too.
__device__ __forceinline__ Eight add_gated(Eight kept, float gate, const Eight& update) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 product = multiply(narrow(gate, gate), update.pairs[i]);
    kept.pairs[i] = multiply_add(product, ONES, kept.pairs[i]);
  }
  return kept;
}

// One half of a Sinkhorn round, on a row or a column of logarithms.
__device__ __forceinline__ void normalize(float& a, float& b) {
  const float gap = a - b, excess = __logf(1.0f + __expf(-fabsf(gap)));
  a = fminf(gap, 0.0f) - excess, b = fminf(-gap, 0.0f) - excess;
}

// The two write gates, then the mixing matrix.
__device__ Eight merge_gates(const float* logits) {
  const u32 write = narrow(2.0f * sigmoid(logits[2]), 2.0f * sigmoid(logits[3]));
  if (ROWS == 4) return {{write, narrow(1.0f, 0.0f), narrow(0.0f, 1.0f)}};
  float a = logits[4], b = logits[5], c = logits[6], d = logits[7];
  for (int round = 0; round < ITERATIONS; round++) {
    normalize(a, b), normalize(c, d);
    normalize(a, c), normalize(b, d);
  }
  return {{write, narrow(__expf(a), __expf(b)), narrow(__expf(c), __expf(d))}};
}

// Sums each of N values over the warp. Lane l gets the sum of value l * N / 32.
template <int N, int LANES = 16>
__device__ __forceinline__ float fold(float* values) {
  if constexpr (N == 1) {
    return sum_lanes<2 * LANES>(values[0]);
  } else {
    const bool is_upper = threadIdx.x & LANES;
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      const float low = values[i], high = values[i + N / 2];
      values[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, LANES);
    }
    return fold<N / 2, LANES / 2>(values);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route_one_pass(const Eight* update,       // [tokens, H]
                   const Eight* residual,     // [tokens, 2, H]
                   const float* logits,       // [tokens, ROWS]
                   const float4* weight,      // [ROWS, 2, H]
                   const float* bias,         // [ROWS]
                   const Eight* norm_weight,  // [H]
                   Eight* normed_out, Eight* streams_out, float* logits_out,
                   int tokens,  // at most THREADS for each block
                   float norm_eps, float pre_scale) {
  extern __shared__ float4 other_rows[];  // [row, stream, half of the eight, THREADS], less HELD
  __shared__ Eight gates[THREADS];
  __shared__ float2 router_sums[WARPS][32];
  __shared__ float read_sums[WARPS][32];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int first = (size_t)blockIdx.x * tokens / gridDim.x;
  const int count = (size_t)(blockIdx.x + 1) * tokens / gridDim.x - first;

  // An odd count repeats the last token, and stores the same values again.
  auto token = [&](int index) { return (size_t)(first + min(index, count - 1)); };
  auto fetch_ahead = [&](int index) {
    if (index >= count) return;
    prefetch_in_bulk(residual + token(index) * 2 * THREADS, 4 * H);
    prefetch_in_bulk(update + token(index) * THREADS, 2 * H);
  };
  if (thread < AHEAD) fetch_ahead(thread);  // safe before the wait, since writes go through L2

  float4 held[HELD];
#pragma unroll
  for (int i = 0; i < 4 * ROWS; i++) {
    const float4* from = weight + (i / 2 * THREADS + thread) * 2 + i % 2;
    if (i < HELD) {
      held[i] = *from;
    } else {
      const u32 to = __cvta_generic_to_shared(other_rows + (i - HELD) * THREADS + thread);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
    }
  }
  // After `fold`, a lane has this row of the first token (lanes 0 to 15) or of the second.
  constexpr int ROW_LANES = 16 / ROWS;
  const int own_row = lane % 16 / ROW_LANES;
  __shared__ float biases[ROWS];
  if (thread < ROWS) biases[thread] = bias[thread];
  await_inputs();

  Eight next[2][3];
  auto fetch = [&](int index) {
#pragma unroll
    for (int t = 0; t < 2; t++) {
      next[t][0] = residual[token(index + t) * 2 * THREADS + thread];
      next[t][1] = residual[(token(index + t) * 2 + 1) * THREADS + thread];
      next[t][2] = update[token(index + t) * THREADS + thread];
    }
  };
  fetch(0);
  if (thread < count) gates[thread] = merge_gates(logits + token(thread) * ROWS);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  for (int index = 0; index < count; index += 2) {
    Eight streams[2][2];
#pragma unroll
    for (int t = 0; t < 2; t++) {
      const Eight gate = gates[min(index + t, count - 1)];
#pragma unroll
      for (int s = 0; s < 2; s++) {
        const Eight kept = weighted_sum(gate[2 + 2 * s], next[t][0], gate[3 + 2 * s], next[t][1]);
        streams[t][s] = add_gated(kept, gate[s], next[t][2]);
        store_streaming(streams_out + (token(index + t) * 2 + s) * THREADS + thread, streams[t][s]);
      }
    }
    if (index + 2 < count) fetch(index + 2);
    if (thread < 2) fetch_ahead(index + AHEAD + thread);

    float dots[2 * ROWS] = {}, squares[2] = {};
#pragma unroll
    for (int quad = 0; quad < 4; quad++) {  // of a thread's sixteen values
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        const int i = 4 * row + quad;
        const float4 loaded = i < HELD ? held[i] : other_rows[(i - HELD) * THREADS + thread];
        const float w[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int j = 0; j < 8; j++) {
          const float x = streams[j / 4][quad / 2][quad % 2 * 4 + j % 4];
          dots[j / 4 * ROWS + row] += x * w[j % 4];
          if (row == 0) squares[j / 4] += x * x;
        }
      }
    }
    router_sums[warp][lane] = {fold<2 * ROWS>(dots), fold<2>(squares)};
    __syncthreads();
    float dot = 0.0f, square = 0.0f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) dot += router_sums[w][lane].x, square += router_sums[w][lane].y;
    const float logit = dot * rsqrtf(square / (2 * H) + ROUTER_EPS) + biases[own_row];
    if (warp == 0) logits_out[token(index + lane / 16) * ROWS + own_row] = logit;
    const float read_gate = __uint_as_float(narrow(0.0f, sigmoid(logit)));

    Eight reads[2];
#pragma unroll
    for (int t = 0; t < 2; t++) {
      reads[t] = weighted_sum(__shfl_sync(~0u, read_gate, 16 * t), streams[t][0],
                              __shfl_sync(~0u, read_gate, 16 * t + ROW_LANES), streams[t][1]);
      if (pre_scale != 1.0f) reads[t] = weighted_sum(pre_scale, reads[t], 0.0f, {});
      squares[t] = 0.0f;
#pragma unroll
      for (int i = 0; i < 8; i++) squares[t] += reads[t][i] * reads[t][i];
    }
    read_sums[warp][lane] = fold<2>(squares);
    const Eight scale = norm_weight[thread];
    __syncthreads();
    square = 0.0f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) square += read_sums[w][lane];
#pragma unroll
    for (int t = 0; t < 2; t++) {
      const float unit = __shfl_sync(~0u, rsqrtf(square / H + norm_eps), 16 * t);
      Eight normed;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        normed.pairs[i / 2] = narrow(reads[t][i] * unit * (1.0f + scale[i]),
                                     reads[t][i + 1] * unit * (1.0f + scale[i + 1]));
      }
      store_streaming(normed_out + token(index + t) * THREADS + thread, normed);
    }
  }
}
