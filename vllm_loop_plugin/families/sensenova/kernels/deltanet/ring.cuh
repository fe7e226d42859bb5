// ReplaySSM's ring of updates. reference.py specifies it, and `Ring` there describes the tensors.
//
// The launcher defines RING, the ring's length, or 0 without ReplaySSM, and WINDOW, the most updates
// that it holds between two steps. Both are at most 32, so a lane can have one update.
#pragma once
#include "kernels/include/memory.cuh"

constexpr int D = 128, GROUP = VALUE_HEADS / KEY_HEADS;
constexpr bool VERIFIES = TOKENS > 1;

struct RingTensors {
  float *deltas, *keys, *gates;
  const int* positions;  // [requests], or if VERIFIES [slots, 2]
  const char* flushes;   // [requests], unless VERIFIES
  int strides[4];        // of the first dimension of the first four
};

// One head of one request. All threads of the block call each method.
struct Ring {
  float *deltas, *keys, *gates;
  int start, count;
  bool flushes;
  float own_gate, all_gates;  // the logarithm of the decay, up to this lane's update and up to now

  __device__ __forceinline__ int place(int update) const { return (start + update) % max(RING, 1); }

  // Starts to copy the updates to `shared`, which is [2][WINDOW][D].
  __device__ __forceinline__ void fetch(const RingTensors& all, int request, size_t slot, int head,
                                        int tokens, float* shared) {
    deltas = all.deltas + slot * all.strides[0] + head * RING * D;
    keys = all.keys + slot * all.strides[1] + head / GROUP * RING * D;
    gates = all.gates + slot * all.strides[2] + head * RING;
    // vLLM's warm-up runs on caches that may hold anything, so the positions are bounded.
    const int* position = all.positions + (VERIFIES ? slot : request) * all.strides[3];
    start = VERIFIES ? (u32)__ldcg(position) % max(RING, 1) : 0;
    count = min((u32)__ldcg(position + VERIFIES), WINDOW);
    flushes = VERIFIES ? count + tokens > WINDOW : __ldcg(all.flushes + request);
    const int lane = threadIdx.x % 32;
    for (int update = threadIdx.x / 32; update < count; update += blockDim.x / 32) {
      const u32 to = __cvta_generic_to_shared(shared + update * D + 4 * lane);
      copy_inputs(to, deltas + place(update) * D + 4 * lane, true);
      copy_inputs(to + WINDOW * D * 4, keys + place(update) * D + 4 * lane, true);
    }
    own_gate = lane < count ? __ldcg(gates + place(lane)) : 0.0f;
  }

  // Call it before the barrier that precedes `replay`.
  __device__ __forceinline__ void wait() {
#pragma unroll
    for (int back = 1; !VERIFIES && back < WINDOW; back *= 2) {
      const float earlier = __shfl_up_sync(~0u, own_gate, back);
      if (threadIdx.x % 32 >= back) own_gate += earlier;
    }
    all_gates = __shfl_sync(~0u, own_gate, max(count - 1, 0));
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Turns a thread's part of the stored state into the current one: rows from `row` on, and four
  // columns out of every 32 from `column` on.
  __device__ __forceinline__ void replay(float4 (&state)[ROWS][4], int row, int column,
                                         const float* shared) const {
    const float decay = __expf(all_gates), own_decay = __expf(all_gates - own_gate);
#pragma unroll
    for (int i = 0; i < 4 * ROWS; i++) {
      float4& s = state[i / 4][i % 4];
      s = {decay * s.x, decay * s.y, decay * s.z, decay * s.w};
    }
#pragma unroll 1
    for (int update = 0; update < count; update++, shared += D) {
      const float weight = __shfl_sync(~0u, own_decay, update);
#pragma unroll
      for (int i = 0; i < 4 * ROWS; i++) {
        const float4 key = *(const float4*)(shared + WINDOW * D + column + i / ROWS * 32);
        const float delta = weight * shared[row + i % ROWS];
        float4& s = state[i % ROWS][i / ROWS];
        s = {fmaf(delta, key.x, s.x), fmaf(delta, key.y, s.y), fmaf(delta, key.z, s.z),
             fmaf(delta, key.w, s.w)};
      }
    }
  }
};
