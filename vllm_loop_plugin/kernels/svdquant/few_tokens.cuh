// What ../fp4/few_tokens.cu needs for smoothing, factors and integer codes (see layout.py).

// Divides each token's inputs for two tiles by the smoothing, whose reciprocals follow the last
// token's row. All lanes name that one row, so each gets the values for its own inputs.
__device__ __forceinline__ void smooth(u32 (&x)[TOKENS / 8][4], u32 inputs, int row_bytes) {
  u32 reciprocals[4];
  load_inputs(reciprocals, inputs + (TOKENS - threadIdx.x % 8) * row_bytes);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    x[i / 4][i % 4] = multiply(x[i / 4][i % 4], reciprocals[i % 4]);
  }
}

// `factors` are those of the warp's 64 outputs.
__device__ __forceinline__ void apply_factors(float (&sums)[4][TOKENS / 8][4],
                                              const float* factors) {
#pragma unroll
  for (int j = 0; j < 8; j++) {
    const float factor = factors[8 * j + threadIdx.x % 32 / 4] * UNSCALE;
#pragma unroll
    for (int i = 0; i < TOKENS / 4; i++) sums[j / 2][i / 2][j % 2 * 2 + i % 2] *= factor;
  }
}

#if INTEGER
// One warp's DEPTH tiles of a stage, which are one group. Each pointer is already the lane's own.
// Codes stay lifted: the lift comes off with the sum of the inputs, and the scales act on each
// group's FP32 sum. That is exact, and half the work of decoding the weights.
__device__ __forceinline__ void multiply_tiles(float (&sums)[4][TOKENS / 8][4], const char* codes,
                                               const char* scales, u32 inputs) {
  static_assert(DEPTH == 4, "a warp takes one group of 64 inputs at a time");
  constexpr int ROW_BYTES = WARPS_K * DEPTH * 32 + 16;
  u32 x[2][TOKENS / 8][4];
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      load_inputs(x[half][t], inputs + 8 * t * ROW_BYTES + 64 * half);
    }
    if (SMOOTHS) smooth(x[half], inputs + 64 * half, ROW_BYTES);
  }
  auto add_tile = [&](float (&to)[TOKENS / 8][4], const u32 (&w)[4], int tile) {
#pragma unroll
    for (int t = 0; t < TOKENS / 8; t++) {
      mma(to[t], w, x[tile / 2][t][tile % 2 * 2], x[tile / 2][t][tile % 2 * 2 + 1]);
    }
  };

  float lift[TOKENS / 8][4] = {};  // -ZERO times the sum of a token's inputs
  uint4 packed[4];
#pragma unroll
  for (int tile = 0; tile < 4; tile++) {
    packed[tile] = *reinterpret_cast<const uint4*>(codes + tile * 512);
    add_tile(lift, {MINUS_ZERO, MINUS_ZERO, MINUS_ZERO, MINUS_ZERO}, tile);
  }
#pragma unroll
  for (int rows = 0; rows < 4; rows++) {  // 16 outputs each
    float group[TOKENS / 8][4];
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) group[i / 4][i % 4] = lift[i / 4][i % 4];
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
      const u32 word = word_of(packed[tile], rows);
      add_tile(group,
               {lift_codes(word, 0), lift_codes(word, 2), lift_codes(word, 1), lift_codes(word, 3)},
               tile);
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
      if (HAS_OFFSETS) sum -= (i % 4 < 2 ? offset.x : offset.y) * (lift[i / 4][i % 2] / ZERO);
    }
  }
}
#endif
