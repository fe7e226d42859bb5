// Decodes rows of an FP4 weight for cuBLAS: codes times block scales, which is exact.
//
// A warp decodes 64 outputs x 64 inputs, and turns the fragments into rows in shared memory.
#include "kernels/include/memory.cuh"
#include "kernels/w4/decoders/fp4.cuh"

constexpr int ROW_BYTES = 128 + 16;  // padded against bank conflicts

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fp4_decode(char* decoded,       // [rows, PADDED_K], 16-bit
               const char* codes,   // [PADDED_K / 16, PADDED_N / 64, 512]
               const char* scales,  // [PADDED_K / GROUP, PADDED_N / 64, 64]
               int first_row) {
  __shared__ __align__(16) char shared[WARPS][64][ROW_BYTES];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int square = blockIdx.x * WARPS + warp;
  const int row = square / (PADDED_K / 64) * 64, input = square % (PADDED_K / 64) * 64;

  uint4 packed[4];
  uint2 bytes[4];
  load_tiles(packed, bytes, codes, scales, first_row + row, input, lane);
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int tile = i / 4, rows = i % 4;
    u32 w[4];
    decode_fragment(w, packed[tile], bytes[tile], rows);
#pragma unroll
    for (int j = 0; j < 4; j++) w[j] = multiply(w[j], narrow(UNSCALE, UNSCALE));
    const char* to = &shared[warp][16 * rows + lane % 16][32 * tile + lane / 16 * 16];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     (u32)__cvta_generic_to_shared(to)),
                 "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  }
  __syncwarp();

  wait_for_previous_kernel();  // the last GEMM may still be reading `decoded`
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int n = 4 * i + lane / 8, byte = lane % 8 * 16;
    *reinterpret_cast<uint4*>(decoded + ((size_t)(row + n) * PADDED_K + input) * 2 + byte) =
        *reinterpret_cast<const uint4*>(&shared[warp][n][byte]);
  }
}
