// The first half of an attention decode step: the norms and RoPE of q and k, the write to the
// cache, and attention over one split of a request's keys. reference.py specifies the step.
//
// The cached keys are fetched while qkv_proj is still running. This step's own keys never come
// from the cache: a block that needs them computes them.
//
// So no request may read keys that another one writes in the same step. vLLM's prefix cache allows
// that in a model with attention alone, but delays such a hit until DeltaNet's state is ready.
#include "kernels/attention/attend.cuh"

constexpr int HALF = ROTATED / 2, QKV = 2 * (HEADS + KV_HEADS) * D;
constexpr int JOBS = TOKENS * (GROUP + 2);  // each token's queries, key and value

struct Shared {
  Stages stages;
  KeyAndValue fresh[TOKENS];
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
                     const Cache cache, const int* starts, const int* lengths, int requests,
                     const int* pages, int request_stride, const long long* slots) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Work work = {Splits(starts, lengths, requests, gridDim.x / KV_HEADS)};
  // A block without work makes room at once. One stays, or this kernel could end before qkv_proj.
  if (!work.find(requests, false)) return blockIdx.x == 0 ? await_inputs() : void();
  const Splits& own = work.own;
  const int kv_head = work.kv_head;
  pages += work.request * request_stride;

  work.fetch_first(cache, pages, shared.stages);
  for (int i = threadIdx.x; i < own.tokens * ROTATED; i += THREADS) {
    const int token = i / ROTATED, frequency = i % HALF, turn = frequency % 3;
    const int axis = frequency / 3 < (turn == 1 ? HEIGHTS : WIDTHS) ? turn : 0;
    const long long position = positions[axis * axis_stride + own.first_token + token];
    shared.angles[token][i % ROTATED] = angles[position * ROTATED + i % ROTATED];
  }
  const uint4 norms[2] = {q_norm[lane], k_norm[lane]};
  const long long own_slot = slots[own.first_token + min(lane, own.tokens - 1)];
  const int own_page = own_slot < 0 || !work.is_last ? -1 : own_slot / cache.page_size;
  const int own_key = own_slot - (long long)own_page * cache.page_size;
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
    if (token < own.tokens && kind >= GROUP && page >= 0) cache.at(page, kv_head, key)[chunk] = head;
  }
  __syncthreads();
  work.attend(cache, pages, shared.stages, shared.queries, partials[blockIdx.x],
              [&](int, int token) { return shared.fresh[min(token, TOKENS - 1)]; });
}
