// Attention of one request's queries for one KV head, over one split of its keys.
//
// All warps of a tile of 16 queries compute the same scores, and each applies them to its own slice
// of the values. Memory bounds the kernel, so that costs nothing, and it saves a sum between warps.
#pragma once
#include "kernels/attention/splits.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int SLICES = WARPS / (ROWS <= 16 ? 1 : ROWS <= 32 ? 2 : 4);
constexpr int SLICE = 16 * ceiling(D, 16 * SLICES);  // the last two slices may overlap
constexpr float UNSEEN = -1e30f;                     // finite, since a query may see no key of a split

// Both are padded against bank conflicts.
using Query = uint4[D / 8 + 1];
using KeyAndValue = uint4[2 * D / 8 + 1];
using Stages = KeyAndValue[STAGES][TILE];

// [pages, KV_HEADS, page size, 2 * D]. The strides count 16 bytes.
struct Cache {
  uint4* data;
  int page_size, page_stride, head_stride, key_stride;

  __device__ __forceinline__ uint4* at(int page, int kv_head, int key) const {
    return data + (size_t)page * page_stride + (size_t)kv_head * head_stride + key * key_stride;
  }
};

// This block's share of the step.
struct Work {
  Splits own;
  int request, kv_head, first_tile, end_tile;
  bool is_last;  // of the request's splits
  int context;   // the request's keys before this step's
  int cached;    // those that the block reads from the cache

  // Returns false for a block without work.
  __device__ __forceinline__ bool find(int requests, bool reads_own_keys) {
    const int place = blockIdx.x / KV_HEADS;
    request = __popc(__ballot_sync(~0u, own.first_split + own.splits <= place));
    if (request >= requests) return false;
    own.select(request);
    const int split = place - own.first_split, tiles = ceiling(own.length, TILE);
    kv_head = blockIdx.x % KV_HEADS;
    first_tile = split * tiles / own.splits, end_tile = (split + 1) * tiles / own.splits;
    is_last = end_tile == tiles, context = own.length - own.tokens;
    cached = reads_own_keys ? own.length : context;
    return true;
  }

  // A warp takes eight keys of a tile, which are in one page. `copy` gets each 16 bytes of them.
  template <typename Copy>
  __device__ __forceinline__ void for_keys(const Cache& cache, const int* pages, int tile,
                                           Copy copy) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = tile * TILE + 8 * warp;
    if (tile >= end_tile || first >= cached) return;
    const uint4* from = cache.at(pages[first / cache.page_size], kv_head, first % cache.page_size);
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const int key = (32u * i + lane) / (D / 4), chunk = (32u * i + lane) % (D / 4);
      copy(8 * warp + key, chunk, from + key * cache.key_stride + chunk, first + key < cached);
    }
  }

  __device__ __forceinline__ void fetch(const Cache& cache, const int* pages, int tile,
                                        KeyAndValue* stage) const {
    for_keys(cache, pages, tile, [&](int key, int chunk, const uint4* from, bool valid) {
      copy_weights(__cvta_generic_to_shared(stage[key] + chunk), from, valid);
    });
    asm volatile("cp.async.commit_group;");
  }

  __device__ __forceinline__ void fetch_first(const Cache& cache, const int* pages,
                                              Stages& stages) const {
#pragma unroll
    for (int i = 0; i < STAGES - 1; i++) fetch(cache, pages, first_tile + i, stages[i]);
  }

  // Call it after `fetch_first`. `uncached(stage, beyond)` is the place in shared memory of a
  // key that lies `beyond` the cached ones. It must be finite even if no query sees it.
  template <typename Uncached>
  __device__ __forceinline__ void attend(const Cache& cache, const int* pages, Stages& stages,
                                         const Query* rows, Partial& partial,
                                         Uncached uncached) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first_row = warp / SLICES * 16, first_value = min(warp % SLICES * SLICE, D - SLICE);
    const float scale = 1.4426950409f / sqrtf(D);  // log2(e), since scores are powers of two
    u32 queries[D / 16][4];
#pragma unroll
    for (int i = 0; i < D / 16; i++) {
      const uint4* from = rows[min(first_row + lane % 16, ROWS - 1)] + 2 * i + lane / 16;
      load_matrices(queries[i], __cvta_generic_to_shared(from));
    }
    // A thread has two rows, eight apart.
    float highest[2] = {UNSEEN, UNSEEN}, sums[2] = {}, values[SLICE / 8][4] = {};
#pragma unroll 1
    for (int tile = first_tile, stage = 0, free = STAGES - 1; tile < end_tile; tile++) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
      fetch(cache, pages, tile + STAGES - 1, stages[free]);
      const auto address_of = [&](int key) -> u32 {
        const int beyond = tile * TILE + key - cached;
        return __cvta_generic_to_shared(beyond < 0 ? stages[stage][key] : uncached(stage, beyond));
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
          row[i] = is_seen ? scores[i / 2][2 * r + i % 2] * scale : 2 * UNSEEN;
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
};
