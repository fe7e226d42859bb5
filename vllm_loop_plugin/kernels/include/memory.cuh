// Loads, stores, and synchronization between kernels and between the blocks of a cluster.
#pragma once
#include "kernels/include/numbers.cuh"

// With programmatic dependent launch (PDL), a kernel starts before the previous one has ended. Until
// this returns, it may read only what no running kernel writes, such as weights.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if (HAS_PDL) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void start_next_kernel() {
  if (HAS_PDL) asm volatile("griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ void await_inputs() { wait_for_previous_kernel(), start_next_kernel(); }

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Copies 16 bytes, or zeros, to shared memory. Weights are read once, so L2 evicts them first.
__device__ __forceinline__ void copy_weights(u32 to, const void* from, bool valid) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(valid ? 16 : 0), "l"(policy));
}

__device__ __forceinline__ void copy_inputs(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0));
}

// Prefetches this block's share of a range into L2.
__device__ __forceinline__ void prefetch(const void* from, int bytes, int share = 0,
                                         int shares = 1) {
  const int lines = ceiling(bytes, 128);
  for (int line = share + shares * threadIdx.x; line < lines; line += shares * blockDim.x) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(from) + 128 * line));
  }
}

// One thread prefetches a whole range by Hopper's TMA. `from` and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_in_bulk(const void* from, int bytes) {
  if (!HAS_CLUSTERS) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Each lane names one row.
template <bool TRANSPOSED = false>
__device__ __forceinline__ void load_matrices(u32 (&x)[4], u32 from) {
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(from));
  }
}

__device__ __forceinline__ void accumulate(float4& total, const float4& part) {
  total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
}

// Reads the shared memory of another block of the cluster, at this block's address `own`.
__device__ __forceinline__ float4 load_from_block(const float* own, int block) {
  float4 value;
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote];}"
      : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
      : "r"((u32)__cvta_generic_to_shared(own)), "r"(block));
  return value;
}

__device__ __forceinline__ void store_eight(char* to, const float (&v)[8]) {
  *reinterpret_cast<uint4*>(to) = {narrow(v[0], v[1]), narrow(v[2], v[3]), narrow(v[4], v[5]),
                                   narrow(v[6], v[7])};
}

// Stores a token's outputs from `n` on, SPACING apart, as far as its row of WIDTH outputs goes.
template <int WIDTH, int SPACING = 1, int COUNT>
__device__ __forceinline__ void store_outputs(u16* to, int n, const float (&out)[COUNT]) {
  if constexpr (COUNT == 4 && SPACING == 1 && WIDTH % 4 == 0) {
    if (n < WIDTH) *reinterpret_cast<uint2*>(to) = {narrow(out[0], out[1]), narrow(out[2], out[3])};
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (n + i * SPACING < WIDTH) to[i * SPACING] = narrow(out[i], 0.0f);
    }
  }
}
