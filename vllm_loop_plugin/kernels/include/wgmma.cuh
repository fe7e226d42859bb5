// Hopper's asynchronous matrix product, which a warpgroup of four warps issues together.
// The launcher defines TOKENS, and FP8 for 8-bit operands.
#pragma once
#include "kernels/include/numbers.cuh"

// The instruction names each of its TOKENS / 2 sums.
#define EIGHT(i)                                                                      \
  "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), "+f"(sum[i + 4]), \
      "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define SUMS_16 EIGHT(0)
#define SUMS_32 SUMS_16, EIGHT(8)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_96 SUMS_64, EIGHT(32), EIGHT(40)
#define SUMS_128 SUMS_96, EIGHT(48), EIGHT(56)
#define SUMS_160 SUMS_128, EIGHT(64), EIGHT(72)
#define SUMS_192 SUMS_160, EIGHT(80), EIGHT(88)
#define SUMS_256 SUMS_192, EIGHT(96), EIGHT(104), EIGHT(112), EIGHT(120)
#define NAMES_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define NAMES_32 NAMES_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define NAMES_48 NAMES_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define NAMES_64 NAMES_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define NAMES_96 NAMES_64 ",%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52"
#define NAMES_128 NAMES_96 ",%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68"
#define NAMES_160 NAMES_128 ",%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84"
#define NAMES_192 NAMES_160 ",%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100"
#define NAMES_256 NAMES_192 \
  ",%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116" \
  ",%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132"
#define JOIN(a, b) a##b
#define FOR_TOKENS(prefix, tokens) JOIN(prefix, tokens)
#define QUOTE(a) #a
#define TEXT(a) QUOTE(a)

// sum [64, TOKENS] += a @ b^T, over 32 bytes of inputs. `a` is in registers, as for `mma`. `b` is
// in shared memory, in rows of 128 bytes with TMA's swizzle, and is given by its address / 16.
__device__ __forceinline__ void wgmma(float (&sum)[TOKENS / 2], u32 (&a)[4], u32 b) {
  u64 descriptor = 1ull << 62 | 64ull << 32 | b;  // the swizzle, and 1024 bytes for eight rows
  // The operands are listed as outputs, so that their numbers do not depend on TOKENS.
  asm volatile("wgmma.mma_async.sync.aligned.m64n" TEXT(TOKENS)
#if FP8
               "k32.f32.e4m3.e4m3 {" FOR_TOKENS(NAMES_, TOKENS) "}, {%0, %1, %2, %3}, %4, 1, 1, 1;"
#else
               "k16.f32." T16 "." T16 " {" FOR_TOKENS(NAMES_, TOKENS) "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"
#endif
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(descriptor),
                 FOR_TOKENS(SUMS_, TOKENS));
}

// Call it after writing the registers of the next products.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes the products since `begin_products` a batch.
__device__ __forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most RUNNING batches are still running.
template <int RUNNING>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// Keeps the compiler from moving work on a register across the calls above.
__device__ __forceinline__ void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
