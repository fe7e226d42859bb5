// The first half of an attention decode step: the norms and RoPE of q and k, the write to the
// cache, and attention over one split of a request's keys. reference.py specifies the step.
//
// The cached keys are fetched while qkv_proj is still running. This step's own keys never come
// from the cache: a block that needs them computes them. All warps of a tile of 16 queries compute
// the same scores, and each applies them to its own slice of the values. Memory bounds the kernel,
// so that costs nothing, and it saves a sum between the warps.
//
// So no request may read keys that another one writes in the same step. vLLM's prefix cache allows
// that in a model with attention alone, but delays such a hit until DeltaNet's state is ready.
#include "families/sensenova/kernels/attention/splits.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, STAGES = 3;
constexpr int SLICES = WARPS / (ROWS <= 16 ? 1 : ROWS <= 32 ? 2 : 4), SLICE = D / SLICES;
constexpr int HALF = ROTATED / 2;
constexpr int JOBS = TOKENS * (GROUP + 2);  // each token's queries, key and value
constexpr float SCALE = 1.4426950409f / 16;  // log2(e) / sqrt(D)
constexpr float UNSEEN = -1e30f;             // finite, since a query may see no key of a split

// Both are padded against bank conflicts.
using Query = uint4[D / 8 + 1];
using KeyAndValue = uint4[2 * D / 8 + 1];

struct Shared {
  KeyAndValue cached[STAGES][TILE], fresh[TOKENS];
  Query queries[ROWS];
  u16 angles[TOKENS][ROTATED];
};

// A warp's head, of which each lane has eight values.
__device__ __forceinline__ uint4 norm_and_rotate(uint4 head, uint4 norm, float eps,
                                                 const u16* angles) {
  const int lane = threadIdx.x % 32;
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 pair = widen_pair(word_of(head, i));
    squares += pair.x * pair.x + pair.y * pair.y;
  }
  const float unit = rsqrtf(sum_lanes<32>(squares) / D + eps);
  const uint4 cosines = reinterpret_cast<const uint4*>(angles)[lane % (HALF / 8)];
  const uint4 sines = reinterpret_cast<const uint4*>(angles + HALF)[lane % (HALF / 8)];
  const float sign = lane < HALF / 8 ? -1.0f : 1.0f;
  u32 out[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 pair = widen_pair(word_of(head, i)), weight = widen_pair(word_of(norm, i));
    out[i] = narrow(pair.x * unit * (1.0f + weight.x), pair.y * unit * (1.0f + weight.y));
    const float2 own = widen_pair(out[i]);
    const float2 other = widen_pair(__shfl_xor_sync(~0u, out[i], HALF / 8));
    const float2 cos = widen_pair(word_of(cosines, i)), sin = widen_pair(word_of(sines, i));
    if (lane < ROTATED / 8) {
      out[i] = narrow(own.x * cos.x + sign * other.x * sin.x, own.y * cos.y + sign * other.y * sin.y);
    }
  }
  return {out[0], out[1], out[2], out[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_decode(Partial* partials,  // [most splits, KV_HEADS]
                     const uint4* qkv, const uint4* q_norm, const uint4* k_norm, float eps,
                     const u16* angles, const long long* positions, int axis_stride,
                     uint4* cache, int page_size, int page_stride, int head_stride, int key_stride,
                     const int* starts, const int* lengths, int requests, const int* pages,
                     int request_stride, const long long* slots) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int kv_head = blockIdx.x % KV_HEADS;
  Splits own(starts, lengths, requests, gridDim.x / KV_HEADS);
  const int request = __popc(__ballot_sync(~0u, own.first_split + own.splits <= blockIdx.x / KV_HEADS));
  // A block without work makes room at once. One stays, or this kernel could end before qkv_proj.
  if (request >= requests) return blockIdx.x == 0 ? await_inputs() : void();
  own.select(request);
  const int split = blockIdx.x / KV_HEADS - own.first_split, tiles = ceiling(own.length, TILE);
  const int first_tile = split * tiles / own.splits, end_tile = (split + 1) * tiles / own.splits;
  const int context = own.length - own.tokens;
  const auto in_cache = [&](int page, int key) {  // the strides count 16 bytes
    return cache + (size_t)page * page_stride + (size_t)kv_head * head_stride + key * key_stride;
  };

  // A warp copies eight keys of a tile, which are in one page.
  auto fetch = [&](int tile, int stage) {
    const int first = tile * TILE + 8 * warp;
    if (tile < end_tile && first < context) {
      const int page = pages[request * request_stride + first / page_size];
      const uint4* from = in_cache(page, first % page_size) + lane;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const uint4* to = shared.cached[stage][8 * warp + i / 2] + i % 2 * 32 + lane;
        copy_weights(__cvta_generic_to_shared(to), from + i / 2 * key_stride + i % 2 * 32,
                     first + i / 2 < context);
      }
    }
    asm volatile("cp.async.commit_group;");
  };
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) fetch(first_tile + stage, stage);
  for (int i = threadIdx.x; i < own.tokens * ROTATED; i += THREADS) {
    const int token = i / ROTATED, frequency = i % HALF, turn = frequency % 3;
    const int axis = frequency / 3 < (turn == 1 ? HEIGHTS : WIDTHS) ? turn : 0;
    const long long position = positions[axis * axis_stride + own.first_token + token];
    shared.angles[token][i % ROTATED] = angles[position * ROTATED + i % ROTATED];
  }
  const uint4 norms[2] = {q_norm[lane], k_norm[lane]};
  const long long own_slot = slots[own.first_token + min(lane, own.tokens - 1)];
  const int own_page = own_slot < 0 || end_tile < tiles ? -1 : own_slot / page_size;
  const int own_key = own_slot - (long long)own_page * page_size;
  __syncthreads();

  await_inputs();

  // Tokens that the request lacks repeat its last one.
  uint4 heads[ceiling(JOBS, WARPS)];
#pragma unroll
  for (int i = 0; i < ceiling(JOBS, WARPS); i++) {
    const int job = i * WARPS + warp, kind = job % (GROUP + 2);
    const int token = own.first_token + min(job / (GROUP + 2), own.tokens - 1);
    const int head = kind < GROUP ? 2 * (kv_head * GROUP + kind)
                                  : 2 * HEADS + (kind - GROUP) * KV_HEADS + kv_head;
    heads[i] = __ldcg(qkv + (token * QKV + head * D) / 8 + lane);
  }
#pragma unroll
  for (int i = 0; i < ceiling(JOBS, WARPS); i++) {
    const int job = i * WARPS + warp, kind = job % (GROUP + 2), token = job / (GROUP + 2);
    const uint4 rotated = norm_and_rotate(heads[i], kind < GROUP ? norms[0] : norms[1], eps,
                                          shared.angles[min(token, own.tokens - 1)]);
    const uint4 head = kind <= GROUP ? rotated : heads[i];
    const int page = __shfl_sync(~0u, own_page, token), key = __shfl_sync(~0u, own_key, token);
    const int chunk = (kind - GROUP) * (D / 8) + lane;
    if (job < JOBS && kind < GROUP) shared.queries[token * GROUP + kind][lane] = head;
    if (job < JOBS && kind >= GROUP) shared.fresh[token][chunk] = head;
    if (token < own.tokens && kind >= GROUP && page >= 0) in_cache(page, key)[chunk] = head;
  }
  __syncthreads();

  const int first_row = warp / SLICES * 16, first_value = warp % SLICES * SLICE;
  u32 queries[D / 16][4];
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    const uint4* from = shared.queries[min(first_row + lane % 16, ROWS - 1)] + 2 * i + lane / 16;
    load_matrices(queries[i], __cvta_generic_to_shared(from));
  }
  // A thread has two rows, eight apart.
  float highest[2] = {UNSEEN, UNSEEN}, sums[2] = {}, values[SLICE / 8][4] = {};
#pragma unroll 1
  for (int tile = first_tile, stage = 0, free = STAGES - 1; tile < end_tile; tile++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    fetch(tile + STAGES - 1, free);
    const auto address_of = [&](int key) -> u32 {
      const int token = tile * TILE + key - context;
      return __cvta_generic_to_shared(token < 0 ? shared.cached[stage][key]
                                                : shared.fresh[min(token, TOKENS - 1)]);
    };

    float scores[TILE / 8][4] = {};
#pragma unroll
    for (int i = 0; i < D / 16 * 2; i++) {
      const int half = i % 2, step = i / 2;
      u32 keys[4];
      const u32 row = address_of(16 * half + lane / 16 * 8 + lane % 8);
      load_matrices(keys, row + 32 * step + lane / 8 % 2 * 16);
      mma(scores[2 * half], queries[step], keys[0], keys[1]);
      mma(scores[2 * half + 1], queries[step], keys[2], keys[3]);
    }

    u32 weights[TILE / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int last_key = context + min((first_row + 8 * r + lane / 4) / GROUP, own.tokens - 1);
      float row[TILE / 4], top = highest[r];
#pragma unroll
      for (int i = 0; i < TILE / 4; i++) {
        const bool is_seen = tile * TILE + i / 2 * 8 + lane % 4 * 2 + i % 2 <= last_key;
        row[i] = is_seen ? scores[i / 2][2 * r + i % 2] * SCALE : 2 * UNSEEN;
        top = fmaxf(top, row[i]);
      }
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float shrink = exp2f(highest[r] - top);
      highest[r] = top, sums[r] *= shrink;
#pragma unroll
      for (int i = 0; i < SLICE / 4; i++) values[i / 2][2 * r + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < TILE / 8; i++) {
        const float low = exp2f(row[2 * i] - top), high = exp2f(row[2 * i + 1] - top);
        weights[i / 2][i % 2 * 2 + r] = narrow(low, high), sums[r] += low + high;
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * (SLICE / 16); i++) {
      const int half = i / (SLICE / 16), step = i % (SLICE / 16);
      u32 v[4];
      const u32 row = address_of(16 * half + lane % 16);
      load_matrices<true>(v, row + 2 * (D + first_value + 16 * step + lane / 16 * 8));
      mma(values[2 * step], weights[half], v[0], v[1]);
      mma(values[2 * step + 1], weights[half], v[2], v[3]);
    }
    free = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  Partial& partial = partials[blockIdx.x];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = first_row + 8 * r + lane / 4;
    const float sum = sum_lanes<4>(sums[r]);
    if (row >= own.tokens * GROUP) continue;
    if (first_value == 0 && lane % 4 == 0) partial.scores[row] = {highest[r], sum};
#pragma unroll
    for (int i = 0; i < SLICE / 8; i++) {
      float* const to = partial.values[row] + first_value + 8 * i + lane % 4 * 2;
      *reinterpret_cast<float2*>(to) = {values[i][2 * r], values[i][2 * r + 1]};
    }
  }
}
