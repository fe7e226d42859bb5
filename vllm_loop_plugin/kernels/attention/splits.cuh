// How the two attention kernels divide the requests' keys, and what one hands to the other.
// splits.py explains the constants.
#pragma once
#include "kernels/include/memory.cuh"

constexpr int D = SIZE, TILE = 32;  // a head's size, and the keys that a block takes at a time
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int ROWS = TOKENS * GROUP;  // the queries of one request for one KV head, token by token

// The result for one split of the keys, before the softmax is divided by its sum.
struct Partial {
  float values[ROWS][D];
  float4 scores[ROWS];  // the highest score, as a power of two, and the sum
};

// Each KV head has `most_splits` blocks, and a request gets them in proportion to its length.
// A lane holds the figures of one request.
struct Splits {
  int first_token, tokens, length;
  int first_split, splits;

  __device__ __forceinline__ Splits(const int* starts, const int* lengths, int requests,
                                    int most_splits) {
    const int lane = threadIdx.x % 32, request = min(lane, requests - 1);
    first_token = starts[request], length = lengths[request];
    tokens = lane < requests ? min(min(starts[request + 1] - first_token, length), TOKENS) : 0;
    const int tiles = tokens > 0 ? ceiling(length, TILE) : 0;
    // Rounding up wastes less than one split for each request.
    const int most_tiles = ceiling(__reduce_add_sync(~0u, tiles), most_splits - requests + 1);
    int end = splits = ceiling(tiles, max(most_tiles, 1));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += before;
    }
    first_split = end - splits;
  }

  // Gives all lanes the figures of one request.
  __device__ __forceinline__ void select(int request) {
    const auto take = [&](int& figure) { figure = __shfl_sync(~0u, figure, request); };
    take(first_token), take(tokens), take(length), take(first_split), take(splits);
  }
};
