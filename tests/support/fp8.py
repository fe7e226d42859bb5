"""The oracle for products in FP8. It rounds by looking up the nearest number, in FP64."""

import torch

_E4M3 = torch.tensor(
    [(8 * (e > 0) + m) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:-1],
    dtype=torch.float64,
)
_E8M0 = torch.tensor([2.0 ** (e - 127) for e in range(255)], dtype=torch.float64)


def nearest_e4m3(values):
    """A tie goes to the even code."""
    grid = _E4M3.to(values.device)
    middles, sizes = (grid[1:] + grid[:-1]) / 2, values.double().abs().contiguous()
    below, above = (torch.bucketize(sizes, middles, right=right) for right in (False, True))
    return grid[torch.where(below % 2 == 0, below, above)] * values.sign()


def rounded_inputs(x):
    """Each token's largest input becomes 448. The scaling is in FP32."""
    peaks = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return nearest_e4m3(x * (448 / peaks.double()).float()) * peaks / 448


def rounded_weight(weight, dense):
    """`dense` has the values of the `Fp4Weight`. Each row's largest scale in use becomes 2 to 4."""
    bits = weight.scales
    is_nvfp4 = dense.shape[1] == 16 * bits.shape[1]
    scales = (_E4M3 if is_nvfp4 else _E8M0).to(bits.device)[
        bits.long() % (128 if is_nvfp4 else 256)
    ]
    is_used = dense.unflatten(1, (bits.shape[1], -1)).any(2)
    largest = (scales * is_used).amax(1).clamp(min=1e-30)
    units = (weight.factors * (largest / largest.frexp().mantissa / 4))[:, None]
    return nearest_e4m3((dense / units).float()) * units
