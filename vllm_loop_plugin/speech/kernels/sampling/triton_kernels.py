"""One program for each row. It finds top-k's threshold by bisection, and never sorts."""

import triton
import triton.language as tl

from vllm_loop_plugin.kernels.runtime.triton_pdl import await_inputs, start_next
from vllm_loop_plugin.speech.kernels.sampling import reference

SEEN = tl.constexpr(reference.SEEN)
BANNED = tl.constexpr(reference.BANNED)
UNDRAWN = tl.constexpr(reference.UNDRAWN)


@triton.jit
def _mix(bits):
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(seed, number, codes):
    key = _mix(_mix(seed.to(tl.uint32) + _mix(number + 1)) ^ (seed >> 32).to(tl.uint32))
    uniform = ((_mix(key ^ _mix(codes + 1)) >> 9).to(tl.float32) + 0.5) * (1.0 / (1 << 23))
    return -tl.log(-tl.log(uniform))


@triton.jit
def _keep_top_k(scores, best, top_k):
    """At least `top_k` scores reach `low`, and fewer reach `high`."""
    is_allowed = scores > float("-inf")
    low = tl.min(tl.where(is_allowed, scores, best))
    high = best + tl.abs(best) * 1e-6 + 1e-30
    count = tl.sum(is_allowed.to(tl.int32))
    middle = 0.5 * low + 0.5 * high
    while (count > top_k) & (low < middle) & (middle < high):
        reaching = tl.sum((scores >= middle).to(tl.int32))
        if reaching >= top_k:
            low = middle
            count = reaching
        else:
            high = middle
        middle = 0.5 * low + 0.5 * high
    return tl.where(scores >= low, scores, float("-inf"))


@triton.jit
def _draw_within_top_p(scores, best, noise, top_p, codes):
    """If the winner is outside top-p, so are all lower scores, and the same noise picks again."""
    code = tl.argmax(scores + noise, 0)
    if top_p < 1:
        masses = tl.exp(scores - best)
        limit = top_p * tl.sum(masses)
        is_above = scores > tl.max(tl.where(codes == code, scores, float("-inf")))
        while tl.sum(tl.where(is_above, masses, 0.0)) >= limit:
            code = tl.argmax(tl.where(is_above, scores + noise, float("-inf")), 0)
            is_above &= scores > tl.max(tl.where(codes == code, scores, float("-inf")))
    return code


@triton.jit(do_not_specialize=["codebook"])
def draw(
    logits,
    batch,
    seeds,
    settings,
    marks,
    history,
    table,
    frame_codes,
    embedded,
    codebook,
    IS_FIRST: tl.constexpr,
    VOCABULARY: tl.constexpr,
    FRAMES: tl.constexpr,
    CODEBOOKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_CODES: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    PDL: tl.constexpr,
):
    row, codes = tl.program_id(0), tl.arange(0, BLOCK_CODES)
    exists = codes < VOCABULARY
    if IS_FIRST:
        await_inputs(PDL)
    else:
        start_next(PDL)
    # A frame's first draw has waited for these inputs, so later draws read them before waiting.
    slot = tl.load(batch + row).to(tl.int64)
    frame = tl.load(batch + tl.num_programs(0) + row)
    settings += slot * 8 + (0 if IS_FIRST else 4)
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    history += (slot * FRAMES + frame) * CODEBOOKS + codebook
    code = tl.load(history).to(tl.int32)
    noise = _gumbel_noise(tl.load(seeds + slot), frame * CODEBOOKS + codebook, codes)
    if not IS_FIRST:
        await_inputs(PDL)

    scores = tl.load(logits + row * VOCABULARY + codes, exists, float("-inf")).to(tl.float32)
    if IS_FIRST:
        marks += slot * VOCABULARY
        mark, penalty = tl.load(marks + codes, exists, BANNED), tl.load(settings + 3)
        penalized = tl.where(scores > 0, scores / penalty, scores * penalty)
        scores = tl.where(mark == BANNED, float("-inf"), tl.where(mark == SEEN, penalized, scores))
    if code == UNDRAWN:
        if temperature == 0:
            code = tl.argmax(scores, 0)
        else:
            scores /= temperature
            best = tl.max(scores)
            if top_k > 0:
                scores = _keep_top_k(scores, best, top_k.to(tl.int32))
            code = _draw_within_top_p(scores, best, noise, top_p, codes)
        code = tl.minimum(code, VOCABULARY - 1)  # stays in range even if the scores are NaN

    columns = tl.arange(0, BLOCK_HIDDEN)
    values = tl.load(table + code * HIDDEN + columns, columns < HIDDEN)
    tl.store(embedded + row * HIDDEN + columns, values, columns < HIDDEN)
    tl.store(frame_codes + row * CODEBOOKS + codebook, code)
    tl.debug_barrier()  # every warp has read what is overwritten now
    tl.store(history, code)
    if IS_FIRST:
        tl.store(marks + codes, SEEN, (codes == code) & (mark != BANNED))
