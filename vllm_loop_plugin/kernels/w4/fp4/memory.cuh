// How the kernels for linear layers fetch their operands, and add up and store their sums.

// 16 bytes to shared memory, or zeros. Weights are read once, so they should leave L2 first.
__device__ __forceinline__ void copy_weights(u32 to, const void* from, bool valid) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(valid ? 16 : 0), "l"(policy));
}

__device__ __forceinline__ void copy_inputs(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0));
}

__device__ __forceinline__ void accumulate(float4& total, const float4& part) {
  total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
}

__device__ __forceinline__ float4 load_from_block(const float* own, int block) {
  float4 value;
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote];}"
      : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
      : "r"((u32)__cvta_generic_to_shared(own)), "r"(block));
  return value;
}

// Outputs n to n + 3 of a token, or as many of them as the layer has.
__device__ __forceinline__ void store_outputs(unsigned short* to, int n, const float (&out)[4]) {
  if (N % 4 == 0) {
    if (n < N) *reinterpret_cast<uint2*>(to) = {narrow(out[0], out[1]), narrow(out[2], out[3])};
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (n + i < N) to[i] = narrow(out[i], 0.0f);
    }
  }
}

