// Decodes rows of an FP4 weight to FP8, for a library's GEMM. Inputs are in the order of inputs.cu.
//
// A warp decodes 64 outputs x 128 inputs, and turns the fragments into rows in shared memory.
#include "kernels/include/memory.cuh"
#include "kernels/w4/decoders/fp4_to_fp8.cuh"

constexpr int ROW_BYTES = 128 + 16;  // padded against bank conflicts

extern "C" __global__ void __launch_bounds__(32)
    fp8_weights(char* decoded,                 // [rows, K]
                float* row_scales,             // [rows]
                const char* codes,             // [PADDED_K / 16, PADDED_N / 64, 512]
                const char* scales,            // [PADDED_K / GROUP, PADDED_N / 64, 64]
                const float* factors,          // [N]
                const signed char* exponents,  // [N]
                int first_row) {
  __shared__ __align__(16) char shared[64][ROW_BYTES];
  const int lane = threadIdx.x;
  const int row = blockIdx.x / (PADDED_K / 128) * 64, input = blockIdx.x % (PADDED_K / 128) * 128;
  auto output = [&](int i) { return min(first_row + row + i, N - 1); };

  uint4 packed[8];
  uint2 bytes[8];
  load_tiles(packed, bytes, codes, scales, first_row + row, input, lane);
#pragma unroll
  for (int word = 0; word < 4; word++) {
    const int own = 16 * word + lane / 4;
    const Fp8Rows two(exponents[output(own)], exponents[output(own + 8)]);
#pragma unroll
    for (int tile = 0; tile < 8; tile++) {
      auto place = [&](int n) -> u32& { return *(u32*)&shared[n][16 * tile + lane % 4 * 4]; };
      const u16 stored = (word < 2 ? bytes[tile].x : bytes[tile].y) >> word % 2 * 16;
      decode_to_fp8(place(own), place(own + 8), word_of(packed[tile], word), two.scales(stored));
    }
  }
  __syncwarp();

  wait_for_previous_kernel();  // the last GEMM may still be reading `decoded`
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int n = 4 * i + lane / 8, byte = lane % 8 * 16;
    if (input + byte >= K) continue;
    *reinterpret_cast<uint4*>(decoded + (size_t)(row + n) * K + input + byte) =
        *reinterpret_cast<const uint4*>(&shared[n][byte]);
  }
  for (int n = lane; input == 0 && n < 64; n += 32) {
    row_scales[row + n] = factors[output(n)] * Fp8Rows::unit(exponents[output(n)]);
  }
}
