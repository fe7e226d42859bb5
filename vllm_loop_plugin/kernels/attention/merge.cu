// The second half of an attention decode step: merges the splits of one query. If GATED, it also
// multiplies by the sigmoid of a gate, which follows the query's head in `qkv`.
#include "kernels/attention/splits.cuh"

constexpr int TEAMS = 4;    // of threads, which divide the splits; a thread has four values
constexpr int AT_ONCE = 9;  // splits whose loads are in flight

struct Softmax {
  float highest = -1e30f, sum = 0.0f;
  float4 values = {};

  __device__ __forceinline__ void add(const Softmax& other) {
    const float top = fmaxf(highest, other.highest);
    const float a = exp2f(highest - top), b = exp2f(other.highest - top);
    const float4 &v = values, &w = other.values;
    values = {a * v.x + b * w.x, a * v.y + b * w.y, a * v.z + b * w.z, a * v.w + b * w.w};
    highest = top, sum = a * sum + b * other.sum;
  }
};

extern "C" __global__ void __launch_bounds__(TEAMS * D / 4, 3)
    attention_merge(uint2* output,  // [tokens, HEADS * D]
                    const Partial* partials, const uint2* qkv, const int* starts,
                    const int* lengths, int requests, int most_splits) {
  __shared__ float4 team_values[TEAMS][D / 4];
  __shared__ float2 team_scores[TEAMS];
  start_next_kernel();  // `o_proj` can fetch its weights during all of the attention
  const int head = blockIdx.x % HEADS, token = blockIdx.x / HEADS % TOKENS;
  const int team = threadIdx.x / (D / 4), quad = threadIdx.x % (D / 4);
  const int row = token * GROUP + head % GROUP;
  Splits own(starts, lengths, requests, most_splits);
  own.select(blockIdx.x / HEADS / TOKENS);
  wait_for_previous_kernel();
  if (token >= own.tokens) return;

  const int gate_head = (own.first_token + token) * 2 * (HEADS + KV_HEADS) + 2 * head + 1;
  const uint2 gates = GATED ? __ldcg(qkv + gate_head * (D / 4) + quad) : uint2{};
  Softmax all;
  for (int first = team; first < own.splits; first += TEAMS * AT_ONCE) {
    Softmax parts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int split = first + TEAMS * i;
      if (split >= own.splits) continue;
      const Partial& partial = partials[(own.first_split + split) * KV_HEADS + head / GROUP];
      const float2 scores = __ldcg(reinterpret_cast<const float2*>(partial.scores + row));
      parts[i] = {scores.x, scores.y, __ldcg((const float4*)partial.values[row] + quad)};
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) all.add(parts[i]);
  }
  team_scores[team] = {all.highest, all.sum}, team_values[team][quad] = all.values;
  __syncthreads();
  if (team > 0) return;
#pragma unroll
  for (int i = 1; i < TEAMS; i++) {
    all.add({team_scores[i].x, team_scores[i].y, team_values[i][quad]});
  }
  const auto gated = [&](float first, float second, u32 pair) {
    const auto open = [](float gate) { return GATED ? __fdividef(1.0f, 1.0f + __expf(-gate)) : 1.0f; };
    const float2 gate = widen_pair(pair);
    return narrow(__fdividef(first, all.sum) * open(gate.x), __fdividef(second, all.sum) * open(gate.y));
  };
  output[((own.first_token + token) * HEADS + head) * (D / 4) + quad] = {
      gated(all.values.x, all.values.y, gates.x), gated(all.values.z, all.values.w, gates.y)};
}
