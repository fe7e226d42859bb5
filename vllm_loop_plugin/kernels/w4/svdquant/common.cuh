// What the kernels of this folder share. It follows ../fp4/decode.cuh and memory.cuh.
//
// The launcher also defines INTEGER (0 for FP4 codes) and RANK (a multiple of 16, or 0). With
// integer codes, GROUP only says how many bytes of scales there are: 32, or with offsets 16.

using u64 = unsigned long long;

__host__ __device__ constexpr int ceiling(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int clamp(int a, int highest) {
  return a < 1 ? 1 : a < highest ? a : highest;
}

__device__ __forceinline__ u32 word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

__device__ __forceinline__ float2 widen_pair(u32 pair) {
  if (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {widen(pair), widen(pair >> 16)};
}

__device__ __forceinline__ void store_eight(char* to, const float (&v)[8]) {
  *reinterpret_cast<uint4*>(to) = {narrow(v[0], v[1]), narrow(v[2], v[3]), narrow(v[4], v[5]),
                                   narrow(v[6], v[7])};
}

// Sends this block's share of a range on its way to L2.
__device__ __forceinline__ void prefetch(const void* from, int bytes, int share = 0,
                                         int shares = 1) {
  const int lines = ceiling(bytes, 128);
  for (int line = share + shares * threadIdx.x; line < lines; line += shares * blockDim.x) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(from) + 128 * line));
  }
}

// ---- Integer codes

// In the low bits of LIFT's mantissa, a code is the number LIFT + code.
constexpr bool HAS_OFFSETS = INTEGER && GROUP == 16;
constexpr u32 LIFT = BF16 ? 0x43004300 : 0x64006400;
// The negative of the lifted code that means zero, twice.
constexpr u32 MINUS_ZERO = (LIFT + (HAS_OFFSETS ? 0 : 0x00080008)) | 0x80008000;

// Nibbles `pair` and `pair + 4` of a word.
__device__ __forceinline__ u32 lift_codes(u32 word, int pair) {
  u32 lifted;  // (a & b) | c
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(lifted) : "r"(word >> 4 * pair), "n"(LIFT));
  return lifted;
}

__device__ __forceinline__ u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." T16 "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ u32 decode_integers(u32 word, int pair) {
  return multiply_add(lift_codes(word, pair), BF16 ? 0x3F803F80 : 0x3C003C00, MINUS_ZERO);
}

// ---- x @ down^T

constexpr int RANK_BLOCK = RANK % 32 ? 16 : 32;

// 16 bytes of rows lane / 4, that plus 8 and so on, or zeros from row `rows` on.
template <int COUNT>
__device__ __forceinline__ void load_rows(uint4 (&to)[COUNT], const char* from, int length,
                                          int rows) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const int row = 8 * i + threadIdx.x % 32 / 4;
    to[i] = row < rows ? *reinterpret_cast<const uint4*>(from + row * length * 2) : uint4{};
  }
}

// RANK_BLOCK ranks of some tokens, whose inputs are divided between the warps of a block.
template <int WORKERS, int COUNT>
struct Projection {
  static constexpr int SUM_ROW = RANK_BLOCK + 4;  // padded against bank conflicts
  static constexpr int BYTES = WORKERS * COUNT * SUM_ROW * 4;

  float sums[RANK_BLOCK / 16][COUNT / 8][4] = {};

  // 32 inputs, from `load_rows`. Eight in a row for each lane reorders both operands alike.
  __device__ __forceinline__ void add(const uint4 (&down)[RANK_BLOCK / 8],
                                      const uint4 (&x)[COUNT / 8]) {
#pragma unroll
    for (int i = 0; i < RANK_BLOCK / 16 * (COUNT / 8); i++) {
      const int r = i / (COUNT / 8), t = i % (COUNT / 8);
      const uint4 a = down[2 * r], b = down[2 * r + 1];
      mma(sums[r][t], {a.x, b.x, a.y, b.y}, x[t].x, x[t].y);
      mma(sums[r][t], {a.z, b.z, a.w, b.w}, x[t].z, x[t].w);
    }
  }

  // Adds up the warps, and calls `store(token, rank, the values of that rank and the next)`.
  template <typename Store>
  __device__ __forceinline__ void finish(char* shared, int tokens, Store store) const {
    float* partials = reinterpret_cast<float*>(shared);  // [WORKERS, COUNT, SUM_ROW]
    const int lane = threadIdx.x % 32;
    float* own = partials + (threadIdx.x / 32 * COUNT + lane % 4 * 2) * SUM_ROW + lane / 4;
#pragma unroll
    for (int i = 0; i < RANK_BLOCK / 16 * (COUNT / 2); i++) {
      const int r = i / (COUNT / 2), t = i / 4 % (COUNT / 8);
      own[(8 * t + i % 2) * SUM_ROW + 16 * r + i % 4 / 2 * 8] = sums[r][t][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tokens * RANK_BLOCK / 2; i += 32 * WORKERS) {
      const int token = i / (RANK_BLOCK / 2), rank = i % (RANK_BLOCK / 2) * 2;
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WORKERS; warp++) {
        const float2 part = *(const float2*)(partials + (warp * COUNT + token) * SUM_ROW + rank);
        total.x += part.x, total.y += part.y;
      }
      store(token, rank, narrow(total.x, total.y));
    }
    if (RANK > RANK_BLOCK) __syncthreads();  // the memory is used again
  }
};

