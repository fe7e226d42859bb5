// Sends values to the shared memory of a block of the same cluster. Unlike a cluster barrier, this
// does not wait for the sender's stores to global memory.
#pragma once
#include "kernels/include/numbers.cuh"

// Declare it `__shared__`. It is used once. All threads of the cluster call the first two methods.
struct Inbox {
  u64 barrier;

  __device__ __forceinline__ u32 address() const { return __cvta_generic_to_shared(&barrier); }

  // `bytes` is the size of all that this block will be sent.
  __device__ __forceinline__ void open(int bytes) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address()),
          "r"(bytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ __forceinline__ void wait_until_all_are_open() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  static __device__ __forceinline__ u32 in_block(int block, u32 own) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(own), "r"(block));
    return remote;
  }

  // `to` is the address in the sender's own shared memory.
  __device__ __forceinline__ void send(int block, float* to, float value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     in_block(block, __cvta_generic_to_shared(to))),
                 "f"(value), "r"(in_block(block, address()))
                 : "memory");
  }

  __device__ __forceinline__ void send(int block, float4* to, float4 v) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
        ::"r"(in_block(block, __cvta_generic_to_shared(to))), "f"(v.x), "f"(v.y), "f"(v.z),
        "f"(v.w), "r"(in_block(block, address()))
        : "memory");
  }

  __device__ __forceinline__ void wait_until_full() const {
    asm volatile(
        "{.reg .pred full; again:"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%0], 0;"
        "@!full bra again;}" ::"r"(address())
        : "memory");
  }
};
