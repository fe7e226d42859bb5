"""How `mid_tokens.cu` divides a layer between the SMs."""

import functools
import itertools
import math
from typing import NamedTuple

from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.w4.schedule import usable_sms
from vllm_loop_plugin.kernels.w4.shape import Shape


class Product(NamedTuple):
    """What a launch computes. The flags are explained in `mid_tokens.cu`."""

    shape: Shape
    gated: bool = False
    fp8: bool = False
    grouped: bool = False


class Tiling(NamedTuple):
    tokens: int  # of a block
    warpgroups: int
    slabs: int  # of 64 outputs, for each warpgroup
    split: int  # the blocks of a cluster, which divide the inputs
    chunks: int = 1  # of 128 bytes of a token's inputs, in one stage
    stages: int = 4
    early_stages: int = 1  # whose weights are fetched before the inputs exist

    @property
    def overlaps(self) -> bool:
        """Whether a warpgroup has the registers to decode while it multiplies."""
        return (self.warpgroups, self.slabs) != (3, 2) or self.tokens < 128

    @property
    def registers(self) -> int:
        """For each multiplying thread, if it needs those of the copying warpgroup, and else 0."""
        sums = self.slabs * self.tokens // 2
        room, most = {2: (168, 240), 3: (128, 160)}[self.warpgroups]
        return most if sums + 48 > room else 0

    @property
    def fits_registers(self) -> bool:
        return self.slabs * self.tokens <= 384 if self.warpgroups == 2 else self.tokens <= 128

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + (128 if self.registers else 32)

    def step(self, product: Product) -> int:
        """The inputs of one stage."""
        return self.chunks * (128 if product.fp8 else 64)

    def weight_bytes(self, product: Product) -> int:
        weights = 64 * self.warpgroups * self.slabs * self.step(product)
        return weights // 2 + weights // product.shape.group

    def stage_bytes(self, product: Product) -> int:
        copied = self.chunks * self.tokens * 128 + self.weight_bytes(product)
        return copied + -copied % 1024

    def shared_bytes(self, product: Product) -> int:
        received = (self.split - 1) * self.slabs * 2048
        finished = 16 * (64 * (1 if product.gated else self.slabs) + 8)
        epilogue = -(-self.tokens // 8 // self.split) * self.warpgroups * (received + finished)
        return max(self.stages * self.stage_bytes(product), epilogue)

    def blocks(self, product: Product, tokens: int) -> int:
        columns = -(-product.shape.n // (64 * self.warpgroups * self.slabs))
        return columns * -(-tokens // self.tokens) * self.split


# A launch uses the tiling for the smallest of these that holds its tokens, or else the largest.
SIZES = (32, 48, 64, 96, 128, 160, 192, 256, 384, 512, 768, 1024, 2048)
_BLOCK_TOKENS = (32, 48, 64, 96, 128, 160, 192, 256)
_BLOCKS = ((2, 1), (3, 1), (2, 2), (3, 2))  # warpgroups and slabs
_STATIC_BYTES = 6 << 10  # of the kernel's shared memory
_EARLY_BYTES = 48 << 10  # the first inputs wait behind these weights
_MEGAHERTZ = 1750
EXPERT_TOKENS = (64, 128)  # of a block


def size_for(tokens: int) -> int:
    return next((size for size in SIZES if size >= tokens), SIZES[-1])


def _microseconds(product: Product, tiling: Tiling, size: int, card: Card) -> float:
    """Fitted to a sweep over the tilings of SenseNova-Loop's layers on an H100."""
    waves = -(-tiling.blocks(product, size) // usable_sms(card, tiling.split))
    slabs = tiling.warpgroups * tiling.slabs
    # The cycles of one product of 64 outputs x 16 inputs. The two overlap only in part.
    multiplying, decoding = tiling.tokens / (4 if product.fp8 else 2), 38.8 + 29.5 / slabs
    cycles = (multiplying**2.31 + decoding**2.31) ** (1 / 2.31)
    products = slabs * product.shape.k / 16 / tiling.split
    launch, exchange, stores = 1.06, 0.68 * math.log2(tiling.split), slabs * tiling.tokens / 100
    return waves * (launch + products * cycles / _MEGAHERTZ + exchange + stores)


def _with_stages(tiling: Tiling, product: Product, card: Card) -> Tiling:
    room, longer = card.shared_bytes - _STATIC_BYTES, tiling._replace(chunks=2)
    if not product.fp8 and 3 * longer.stage_bytes(product) <= room:
        tiling = longer
    stages = min(room // tiling.stage_bytes(product), 12)
    early = min(_EARLY_BYTES // tiling.weight_bytes(product), stages)
    return tiling._replace(stages=stages, early_stages=early)


def _possible_tilings(product: Product, size: int, card: Card) -> list[Tiling]:
    options = itertools.product(_BLOCK_TOKENS, _BLOCKS, range(1, 7))  # larger clusters idle SMs
    tilings = (Tiling(tokens, *block, split, stages=2) for tokens, block, split in options)
    return [
        _with_stages(each, product, card)
        for each in tilings
        if each.fits_registers
        and (each.overlaps or size <= 512)  # over many waves, the overlap is worth more
        and (each.slabs == 2 or not product.gated)
        and each.split <= max(product.shape.k // 256, 1)
        and each.shared_bytes(product) <= card.shared_bytes - _STATIC_BYTES
    ]


@functools.cache
def choose_tiling(product: Product, size: int, card: Card) -> Tiling:
    size = size_for(size)
    possible = _possible_tilings(product, size, card)
    return min(possible, key=lambda each: _microseconds(product, each, size, card))


@functools.cache
def expert_tiling(product: Product, tokens: int, card: Card) -> Tiling:
    return _with_stages(Tiling(tokens, warpgroups=2, slabs=2, split=1), product, card)
