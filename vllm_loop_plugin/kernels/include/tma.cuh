// Hopper's tensor memory accelerator (TMA), and a ring of shared-memory stages that it fills.
#pragma once
#include "kernels/include/numbers.cuh"

// A matrix, and the size of the box that one copy takes from it. runtime/tensor_map.py makes it.
struct alignas(64) TensorMap {
  u64 opaque[16];

  // What lies outside the matrix arrives as zeros.
  __device__ __forceinline__ void copy(u32 to, int row, int column, u32 barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(this), "r"(column), "r"(row), "r"(barrier)
        : "memory");
  }

  // The same for data that is read once, which L2 then evicts first.
  __device__ __forceinline__ void stream(u32 to, int row, int column, u32 barrier) const {
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], policy;}" ::"r"(to), "l"(this), "r"(column), "r"(row),
        "r"(barrier)
        : "memory");
  }

  __device__ __forceinline__ void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this));
  }
};

// A thread's place in the ring. Each stage has two barriers: it is `full` once its copies have
// arrived, and `empty` once all its readers have left it.
template <int COUNT>
struct StageRing {
  u32 barriers;  // the address of 2 * COUNT words of 64 bits
  int stage = 0, lap = 0;

  __device__ __forceinline__ u32 full() const { return barriers + 16 * stage; }
  __device__ __forceinline__ u32 empty() const { return full() + 8; }

  // All threads of the block call it.
  __device__ __forceinline__ void start(int reading_warps) const {
    if (threadIdx.x < COUNT) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%0 + 8], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(barriers + 16 * threadIdx.x),
          "r"(reading_warps)
          : "memory");
    }
    __syncthreads();
  }

  __device__ __forceinline__ void advance() {
    if (++stage == COUNT) stage = 0, lap ^= 1;
  }

  __device__ __forceinline__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ void wait_until_full() const { wait_for(full(), lap); }
  __device__ __forceinline__ void wait_until_empty() const { wait_for(empty(), lap ^ 1); }

  // One thread of each reading warp calls it.
  static __device__ __forceinline__ void leave(u32 empty) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty) : "memory");
  }

  static __device__ __forceinline__ void wait_for(u32 barrier, int lap) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(barrier), "r"(lap)
        : "memory");
  }
};
