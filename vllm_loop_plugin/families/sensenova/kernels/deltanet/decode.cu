// A DeltaNet decode step: in_proj_ba, the convolution, the recurrence and the gated RMSNorm.
// reference.py specifies it, and decode.py explains the constants.
//
// SHARES blocks have one value head of one request, and keep its state in registers. They load the
// state and their weights while in_proj_qkvz is still running, since only this kernel writes them.
//
// The blocks of one key head read the same past inputs of the convolution, and one of them then
// overwrites those. With several SHARES they form a cluster and meet at its barrier. Otherwise each
// draws a ticket once it has read, and the last one writes.
#include "families/sensenova/kernels/deltanet/ring.cuh"
#include "kernels/include/inbox.cuh"

constexpr int WIDTH = 4, THREADS = 8 * D / ROWS / SHARES, WARPS = THREADS / 32;
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * D, QKVZ = CHANNELS + VALUE_HEADS * D;
constexpr int CHUNKS = ceiling(HIDDEN / 8, THREADS);  // of eight inputs, per thread
// Eight lanes share ROWS rows of the state. Each has four columns out of every 32.
constexpr int PIECES = 4;
constexpr int OWN = 4 * D / THREADS;  // a thread's channels of q, k, v and z, before the recurrence
// Where registers are short, the convolution's operands wait until in_proj_ba's weights are done.
constexpr bool IS_SHORT_OF_REGISTERS = SHARES == 1 && (TOKENS > 1 || RING);
// In a crowded grid most blocks start after in_proj_qkvz has ended, and can load all at once.
constexpr bool FETCHES_EARLY = CROWDED && !IS_SHORT_OF_REGISTERS;
enum Part { QUERY, KEY, VALUE, GATE };

// Each launch leaves them at zero. They are no tensor, since vLLM's sleep may discard those.
__device__ u32 tickets[MOST_REQUESTS * KEY_HEADS];

__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

__device__ __forceinline__ float dot(const float4& a, const float4& b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ __forceinline__ float dot(const uint4& a, const uint4& b, float sum) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 left = widen_pair(word_of(a, i)), right = widen_pair(word_of(b, i));
    sum = fmaf(left.y, right.y, fmaf(left.x, right.x, sum));
  }
  return sum;
}

template <int COUNT>
__device__ __forceinline__ float total(const float* parts) {
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++) accumulate(sum, reinterpret_cast<const float4*>(parts)[i]);
  return (sum.x + sum.y) + (sum.z + sum.w);
}

// Sums `first` into the lower half of each group of LANES lanes, and `second` into the upper half.
template <int LANES>
__device__ __forceinline__ float sum_two(float first, float second) {
  const bool is_upper = threadIdx.x & (LANES / 2);
  const float other = __shfl_xor_sync(~0u, is_upper ? first : second, LANES / 2);
  return sum_lanes<LANES / 2>((is_upper ? second : first) + other);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
#if SHARES > 1
    __cluster_dims__(GROUP * SHARES)
#endif
    deltanet_decode(const u16* x, const u16* qkvz, u16* output, const uint4* ba, const uint2* conv,
                    const float* a_log, const float* dt_bias, const u16* norm, float eps,
                    u16* conv_states, int conv_slot_stride, int position_stride, int channel_stride,
                    float* states, int slot_stride, const int* slots, int request_stride,
                    const int* starts, const int* accepted, int x_is_ready,
                    const char* next_weights, int next_bytes, const RingTensors rings) {
  extern __shared__ __align__(16) float updates[];   // the ring's
  __shared__ alignas(16) float parts[TOKENS][4][D];  // q, k and v after the convolution; the gate
  __shared__ alignas(16) float squares[TOKENS][2][4], ba_sums[TOKENS][2][WARPS];
  __shared__ alignas(16) float results[TOKENS][D];
  __shared__ u16 history[WIDTH - 2 + TOKENS][4][D];  // the convolution's inputs for the next step
  __shared__ Inbox inbox;                            // for the results of all shares
  __shared__ bool has_last_ticket;

  const int share = blockIdx.x % SHARES, head = blockIdx.x / SHARES % VALUE_HEADS;
  const int request = blockIdx.x / SHARES / VALUE_HEADS;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first = starts ? starts[request] : request;
  const int given = starts ? starts[request + 1] - first : 1;
  const int count = TOKENS == 1 ? 1 : given;  // as a constant, it keeps the state from spilling
  const int kept = accepted ? min(max(accepted[request], 1), TOKENS) - 1 : 0;
  const int own_slot = lane < (RING ? 1 : TOKENS) ? slots[request * request_stride + lane] : 0;
  const int conv_slot = __shfl_sync(~0u, own_slot, 0);
  if (given <= 0 || conv_slot <= 0) return await_inputs();
  if (SHARES > 1) inbox.open(count * D * 4);

  const int row = share * (D / SHARES) + threadIdx.x / 8 * ROWS, column = lane % 8 * 4;
  const auto piece_of = [&](int slot, int r, int piece) {
    float* const own = states + (size_t)slot * slot_stride + (head * D + row + r) * D;
    return reinterpret_cast<float4*>(own + column + 32 * piece);
  };
  float4 state[ROWS][PIECES];
  const int source = __shfl_sync(~0u, own_slot, RING ? 0 : kept);
#pragma unroll
  for (int i = 0; i < ROWS * PIECES; i++) {
    state[i / PIECES][i % PIECES] = __ldcs(piece_of(source, i / PIECES, i % PIECES));
  }

  const int element = threadIdx.x % D;
  const auto part_of = [&](int i) { return i * (THREADS / D) + threadIdx.x % THREADS / D; };
  const auto channel_of = [&](int part) {
    return element + D * (part < VALUE ? part * KEY_HEADS + head / GROUP
                                       : 2 * KEY_HEADS + (part - VALUE) * VALUE_HEADS + head);
  };
  const auto past = [&](int part, int position) {
    return conv_states + (size_t)conv_slot * conv_slot_stride + channel_of(part) * channel_stride +
           position * position_stride;
  };
  u16 inputs[OWN][WIDTH - 1 + TOKENS] = {};
  uint2 taps[OWN] = {};  // for the gate, the norm's weight
  const auto fetch_past = [&] {
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (part_of(i) == GATE) {
        taps[i].x = norm[element];
        continue;
      }
      taps[i] = conv[channel_of(part_of(i))];
#pragma unroll
      for (int j = 0; j < WIDTH - 1; j++) inputs[i][j] = __ldcg(past(part_of(i), kept + j));
    }
  };
  if (!IS_SHORT_OF_REGISTERS) fetch_past();
  uint4 ba_weights[2][CHUNKS + !HIDDEN];
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; i++) {
    const int chunk = i / 2 * THREADS + threadIdx.x, ba_row = i % 2 * VALUE_HEADS + head;
    ba_weights[i % 2][i / 2] = chunk < HIDDEN / 8 ? ba[ba_row * (HIDDEN / 8) + chunk] : uint4{};
  }
  const float rate = -__expf(a_log[head]), bias = dt_bias[head];

  const auto fetch_inputs = [&] {
    await_inputs();
#pragma unroll
    for (int i = 0; i < OWN * TOKENS; i++) {
      const int own = i / TOKENS, t = i % TOKENS, token = first + min(t, count - 1);
      inputs[own][WIDTH - 1 + t] = __ldcg(qkvz + token * QKVZ + channel_of(part_of(own)));
    }
  };
  if (FETCHES_EARLY) fetch_inputs();
  if (!FETCHES_EARLY && !x_is_ready) wait_for_previous_kernel();
  Ring ring;
  if (RING) ring.fetch(rings, request, conv_slot, head, count, updates);
#pragma unroll 1
  for (int t = 0; HIDDEN && t < count; t++) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      const int chunk = min(i * THREADS + (int)threadIdx.x, HIDDEN / 8 - 1);
      const uint4 in = __ldcg(reinterpret_cast<const uint4*>(x + (first + t) * HIDDEN) + chunk);
      sums[0] = dot(in, ba_weights[0][i], sums[0]), sums[1] = dot(in, ba_weights[1][i], sums[1]);
    }
    ba_sums[t][lane / 16][warp] = sum_two<32>(sums[0], sums[1]);
  }
  if (IS_SHORT_OF_REGISTERS) fetch_past();
  if (RING) ring.wait();
  __syncthreads();
  if (RING) ring.replay(state, row, column, updates);
  const int own_token = min(lane, count - 1);  // each lane finds one token's scalars
  const auto projected = [&](int i) {
    if (HIDDEN) return total<WARPS>(ba_sums[own_token][i]);
    return widen(__ldcg(x + (2 * (first + own_token) + i) * VALUE_HEADS + head));
  };
  const float a = projected(1) + bias;
  const float own_gate = rate * (a > 20.0f ? a : log1pf(__expf(a)));
  const float own_beta = __fdividef(1.0f, 1.0f + __expf(-projected(0)));
  if (SHARES > 1) inbox.wait_until_all_are_open();

  if (!FETCHES_EARLY) fetch_inputs();
  if (RING && VERIFIES && ring.flushes) {
#pragma unroll
    for (int i = 0; i < ROWS * PIECES; i++) {
      __stcs(piece_of(conv_slot, i / PIECES, i % PIECES), state[i / PIECES][i % PIECES]);
    }
    ring.all_gates = 0.0f;
  }
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int part = part_of(i);
    const float2 early = widen_pair(taps[i].x), late = widen_pair(taps[i].y);
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
      const u16* const in = inputs[i] + t;
      const float4 window = {widen(in[0]), widen(in[1]), widen(in[2]), widen(in[3])};
      const float mixed = dot(window, {early.x, early.y, late.x, late.y}, 0);
      const float value = silu(part == GATE ? window.w : mixed) * (part == GATE ? early.x : 1.0f);
      parts[t][part][element] = value;
      if (part < VALUE) squares[t][part][warp % 4] = sum_lanes<32>(value * value);
    }
#pragma unroll
    for (int j = 0; j < WIDTH - 2 + TOKENS; j++) history[j][part][element] = inputs[i][j + 1];
  }
  __syncthreads();
  u32 ticket;
  if (SHARES > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  if (SHARES == 1 && threadIdx.x == 0) {
    ticket = atomicInc(tickets + request * KEY_HEADS + head / GROUP, GROUP - 1);
  }
  // With one block for each head, the SMs are too full for the next kernel to start early.
  if (const int share_bytes = next_bytes / gridDim.x / 16 * 16; SHARES == 1 && threadIdx.x == 0) {
    if (share_bytes) prefetch_in_bulk(next_weights + blockIdx.x * share_bytes, share_bytes);
  }
  const float own_key_scale = rsqrtf(total<4>(squares[own_token][KEY]) + 1e-6f);

#pragma unroll 1
  for (int t = 0; t < count; t++) {
    const float gate = __shfl_sync(~0u, own_gate, t), decay = __expf(gate);
    const float beta = __shfl_sync(~0u, own_beta, t);
    const float key_scale = __shfl_sync(~0u, own_key_scale, t);
    const bool appends = RING && (VERIFIES || !ring.flushes);
    const int slot = appends ? 0 : __shfl_sync(~0u, own_slot, t);
    const int place = appends ? ring.place(ring.count + t) : 0;
    const auto piece = [&](Part of, int i) {
      return *reinterpret_cast<const float4*>(&parts[t][of][column + 32 * i]);
    };
    float recalled[ROWS] = {}, step[ROWS], read[ROWS] = {};
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      const float4 key = piece(KEY, i);
#pragma unroll
      for (int r = 0; r < ROWS; r++) recalled[r] = dot(state[r][i], key, recalled[r]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const float error = parts[t][VALUE][row + r] - decay * key_scale * sum_lanes<8>(recalled[r]);
      step[r] = beta * error * key_scale;
      if (appends && lane % 8 == r) ring.deltas[place * D + row + r] = beta * error;
    }
    if (appends && share == 0 && threadIdx.x < D) {
      if (head % GROUP == 0) ring.keys[place * D + element] = key_scale * parts[t][KEY][element];
      if (threadIdx.x == 0) ring.gates[place] = VERIFIES ? ring.all_gates += gate : gate;
    }
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      const float4 key = piece(KEY, i), query = piece(QUERY, i);
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        float4& s = state[r][i];
        s = {fmaf(step[r], key.x, decay * s.x), fmaf(step[r], key.y, decay * s.y),
             fmaf(step[r], key.z, decay * s.z), fmaf(step[r], key.w, decay * s.w)};
        if (slot > 0) __stcs(piece_of(slot, r, i), s);
        read[r] = dot(s, query, read[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r += 2) {
      float* const result = &results[t][row + r + lane % 8 / 4];
      const float sum = sum_two<8>(read[r], read[r + 1]);
      if (SHARES == 1) *result = sum;
      if (SHARES > 1 && lane % 4 == 0) inbox.send(head % GROUP * SHARES, result, sum);
    }
  }

  if (SHARES == 1 && threadIdx.x == 0) has_last_ticket = ticket == GROUP - 1;
  if (SHARES == 1) __syncthreads();
  if (SHARES > 1 && share == 0) inbox.wait_until_full();
  for (int t = warp; share == 0 && t < count; t += WARPS) {
    const float4 o = reinterpret_cast<const float4*>(results[t])[lane];
    const float4 gate = reinterpret_cast<const float4*>(parts[t][GATE])[lane];
    const float query_scale = rsqrtf((total<4>(squares[t][QUERY]) + 1e-6f) * D);
    const float mean_square = sum_lanes<32>(dot(o, o, 0)) * query_scale * query_scale / D;
    const float scale = query_scale * rsqrtf(mean_square + eps);
    uint2* const to = reinterpret_cast<uint2*>(output + ((first + t) * VALUE_HEADS + head) * D);
    to[lane] = {narrow(scale * o.x * gate.x, scale * o.y * gate.y),
                narrow(scale * o.z * gate.z, scale * o.w * gate.w)};
  }
  if (SHARES > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
  const bool has_keys = SHARES == 1 ? has_last_ticket : head % GROUP == 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int part = part_of(i);
    const bool writes = share == SHARES - 1 && (part == VALUE || (part < VALUE && has_keys));
#pragma unroll
    for (int j = 0; j < WIDTH - 2 + TOKENS; j++) {
      if (writes && j < WIDTH - 2 + count) *past(part, j) = history[j][part][element];
    }
  }
}
