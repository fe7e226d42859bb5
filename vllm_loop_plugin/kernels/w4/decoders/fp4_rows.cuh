// Decodes FP4 weights in the layout of Blackwell's FP4 tensor cores (see fp4/blackwell_layout.py).
// The launcher defines ROW_MAJOR to choose it.
#pragma once
#include "kernels/w4/decoders/fp4.cuh"

// See "Weight decoders" in few_tokens.cu. A warp has 64 outputs x 64 inputs. Of an output's inputs,
// a lane takes 16 in a row, which share a scale. `mma` does not mind, if the tokens' agree.
struct Fp4RowsDecoder : Fp4Decoder {
  template <int T, typename Inputs>
  static __device__ __forceinline__ void multiply_tiles(float (&sums)[4][T][4], const char* codes,
                                                        const char* scales, Inputs inputs) {
    static_assert(Inputs::TILES == 4);
    u32 x[T][8];  // pairs of the inputs that `decode_codes` pairs
#pragma unroll
    for (int i = 0; i < 2 * T; i++) {
      const uint4 eight = inputs.load_eight(i / 2, i % 2);
      u32* const pairs = x[i / 2] + i % 2 * 4;
      pairs[0] = __byte_perm(eight.x, eight.z, 0x5410), pairs[1] = __byte_perm(eight.x, eight.z, 0x7632);
      pairs[2] = __byte_perm(eight.y, eight.w, 0x5410), pairs[3] = __byte_perm(eight.y, eight.w, 0x7632);
    }
#pragma unroll
    for (int rows = 0; rows < 4; rows++) {  // 16 outputs each, of which a lane has two
      const uint2 packed[2] = {*reinterpret_cast<const uint2*>(codes + 512 * rows),
                               *reinterpret_cast<const uint2*>(codes + 512 * rows + 256)};
      const auto* bytes = reinterpret_cast<const unsigned char*>(scales) + rows % 2 * 256 + rows / 2 * 4;
      const u32 scale = decode_scales(bytes[0] | bytes[128] << 8, 0);
#pragma unroll
      for (int quad = 0; quad < 4; quad++) {
        u32 w[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const u32 word = quad < 2 ? packed[i % 2].x : packed[i % 2].y;
          w[i] = multiply_by_half(decode_codes(word, quad % 2 * 2 + i / 2), scale, i % 2);
        }
#pragma unroll
        for (int t = 0; t < T; t++) mma(sums[rows][t], w, x[t][2 * quad], x[t][2 * quad + 1]);
      }
    }
  }
};
