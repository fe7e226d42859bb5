// The first half of an attention decode step, once the step's own keys are in the cache.
// reference.py specifies the step.
#include "kernels/attention/attend.cuh"

struct Shared {
  Stages stages;
  Query queries[ROWS];
};

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    attention_decode(Partial* partials,  // [most splits, KV_HEADS]
                     const uint4* queries,  // [tokens, HEADS * D]
                     const Cache cache, const int* starts, const int* lengths, int requests,
                     const int* pages, int request_stride) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Work work = {Splits(starts, lengths, requests, gridDim.x / KV_HEADS)};
  // A block without work makes room at once. One stays, or this kernel could end before its inputs.
  if (!work.find(requests, true)) return blockIdx.x == 0 ? await_inputs() : void();
  pages += work.request * request_stride;

  // After a prefix hit, even an old key may be one that another request writes in this step. So
  // before the wait, keys go no further than L2, which sees that write.
#pragma unroll
  for (int i = 0; i < STAGES - 1; i++) {
    work.for_keys(cache, pages, work.first_tile + i, [](int, int chunk, const uint4* from, bool valid) {
      if (valid && chunk % 2 == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
    });
  }

  await_inputs();

  work.fetch_first(cache, pages, shared.stages);
  for (int i = threadIdx.x; i < ROWS * D / 8; i += THREADS) {
    // Tokens that the request lacks repeat its last one.
    const int row = i / (D / 8), token = work.own.first_token + min(row / GROUP, work.own.tokens - 1);
    const int head = token * HEADS + work.kv_head * GROUP + row % GROUP;
    shared.queries[row][i % (D / 8)] = __ldcg(queries + head * (D / 8) + i % (D / 8));
  }
  __syncthreads();
  work.attend(cache, pages, shared.stages, shared.queries, partials[blockIdx.x],
              [&](int stage, int) { return shared.stages[stage][0]; });
}
