// What ../fp4/few_tokens.cu needs for smoothing, factors and integer codes (see layout.py).

// Divides each token's inputs for two tiles by the smoothing. The reciprocals are loaded as if all
// eight tokens had that one row, so each lane gets the values for its own inputs.
__device__ __forceinline__ void smooth(u32 (&x)[TOKENS / 8][4], u32 from) {
  u32 reciprocals[4];
  load_inputs(reciprocals, from);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    x[i / 4][i % 4] = multiply(x[i / 4][i % 4], reciprocals[i % 4]);
  }
}

// An integer code at the bottom of a 16-bit float is a subnormal number, so decoding it is one
// mask. In BF16 the next nibble needs no shift either: it counts sixteen times as much, and its
// inputs are divided by that. BF16's subnormals are so small that FP32 sums would underflow, so its
// inputs are also multiplied by 2^64. PTX does not promise that `mma` keeps subnormals, so
// `keeps_subnormals` in linear.py tries it on the card.
constexpr int ODD_BIT = BF16 ? 4 : 0;  // where an odd nibble is left
constexpr u32 EVEN_BOOST = 0x5F805F80, ODD_BOOST = 0x5D805D80;  // 2^64 and 2^60, twice each
constexpr float CODE_UNIT = BF16 ? 0x1p69f : 0x1p24f;           // undoes all of this

// Gives the sums of the warp's 64 outputs from `column` on their true size.
__device__ __forceinline__ void rescale(float (&sums)[4][TOKENS / 8][4], const float* factors,
                                        int column) {
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const int output = column + 8 * j + threadIdx.x % 32 / 4;
    const float factor = INTEGER ? CODE_UNIT : factors[output] * UNSCALE;
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) sums[j / 2][i / 2][j % 2 * 2 + i % 2] *= factor;
  }
}

#if INTEGER
// Nibbles `pair` and `pair + 4` of a word.
__device__ __forceinline__ u32 subnormal_codes(u32 word, int pair) {
  const int kept = pair % 2 * ODD_BIT;
  return word >> (4 * pair - kept) & 0x000F000Fu << kept;
}

// One warp's DEPTH tiles of a stage, which are one group. Each pointer is already the lane's own.
// Scales, offsets and the zero point act on the group's FP32 sums, not on each weight.
__device__ __forceinline__ void multiply_tiles(float (&sums)[4][TOKENS / 8][4], const char* codes,
                                               const char* scales, u32 inputs, u32 reciprocals) {
  static_assert(DEPTH == 4, "a warp takes one group of 64 inputs at a time");
  constexpr int ROW_BYTES = WARPS_K * DEPTH * 32 + 16;
  u32 x[2][TOKENS / 8][4];
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      load_inputs(x[half][t], inputs + 8 * t * ROW_BYTES + 64 * half);
    }
    if (SMOOTHS) {
      smooth(x[half], reciprocals + 64 * half);  // the reciprocals include the boosts
    } else if (BF16) {
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) {
        x[half][i / 4][i % 4] = multiply(x[half][i / 4][i % 4], i % 2 ? ODD_BOOST : EVEN_BOOST);
      }
    }
  }
  auto add_tile = [&](float (&to)[TOKENS / 8][4], const u32 (&w)[4], int tile) {
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      mma(to[t], w, x[tile / 2][t][tile % 2 * 2], x[tile / 2][t][tile % 2 * 2 + 1]);
    }
  };

  // The sum of a token's inputs: times 1 for the offsets, or times -8 for the zero point.
  constexpr u32 SIGN = HAS_OFFSETS ? 0 : 0x80008000, SIZE = HAS_OFFSETS ? 0x00010001 : 0x00080008;
  constexpr u32 EVEN_WEIGHT = SIGN | SIZE, ODD_WEIGHT = SIGN | SIZE << ODD_BIT;
  float total[TOKENS / 8][4] = {};
  uint4 packed[4];
#pragma unroll
  for (int tile = 0; tile < 4; tile++) {
    packed[tile] = *reinterpret_cast<const uint4*>(codes + tile * 512);
    add_tile(total, {EVEN_WEIGHT, EVEN_WEIGHT, ODD_WEIGHT, ODD_WEIGHT}, tile);
  }
#pragma unroll
  for (int rows = 0; rows < 4; rows++) {  // 16 outputs each
    float group[TOKENS / 8][4];
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
      group[i / 4][i % 4] = HAS_OFFSETS ? 0 : total[i / 4][i % 4];
    }
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
      auto pair = [&](int i) { return subnormal_codes(word_of(packed[tile], rows), i); };
      add_tile(group, {pair(0), pair(2), pair(1), pair(3)}, tile);
    }
    auto two_outputs = [&](int plane) {
      const uint2 four = *reinterpret_cast<const uint2*>(scales + 64 * (plane + rows / 2));
      return widen_pair(rows % 2 ? four.y : four.x);
    };
    const float2 scale = two_outputs(0), offset = HAS_OFFSETS ? two_outputs(2) : float2{};
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
      float& sum = sums[rows][i / 4][i % 4];
      sum += (i % 4 < 2 ? scale.x : scale.y) * group[i / 4][i % 4];
      if (HAS_OFFSETS) sum += (i % 4 < 2 ? offset.x : offset.y) * total[i / 4][i % 2];
    }
  }
}
#endif
