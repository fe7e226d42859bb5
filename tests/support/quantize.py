"""Quantized checkpoints and their dense twins, from the formats' definitions. No plugin code.

A quantizer maps a weight to (the tensors on disk by suffix, the dense values that they mean).
"""

import json
import re

import torch
from safetensors.torch import save_file

from tests.support import oracle

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn


def e2m1(values):
    """[N, blocks, group] -> (bytes [N, K / 2], the values that they stand for)."""
    grid = E2M1.to(values.device)
    magnitudes = torch.bucketize(values.abs().nan_to_num(), (grid[1:] + grid[:-1]) / 2)
    codes = (magnitudes + 8 * (values < 0)).flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, grid[magnitudes] * values.nan_to_num().sign()


def nvfp4_tensors(codes, scales, global_scale, dialect, input_scale=True):
    global_scale, for_inputs = torch.tensor(global_scale), torch.tensor(0.01)
    if dialect == "modelopt":
        tensors = {"weight": codes, "weight_scale_2": global_scale, "input_scale": for_inputs}
    else:
        tensors = {
            "weight_packed": codes,
            "weight_global_scale": 1 / global_scale[None],
            "input_global_scale": 1 / for_inputs[None],
        }
    kept = {name: t for name, t in tensors.items() if input_scale or "input" not in name}
    return kept | {"weight_scale": scales}


def nvfp4(dialect, global_scale=3e-4, input_scale=True):
    def quantize(weight):
        blocks = weight.float().unflatten(1, (-1, 16))
        scales = (blocks.abs().amax(2) / 6 / global_scale).clamp(max=448).to(E4M3)
        unit = scales.float()[..., None] * global_scale
        codes, values = e2m1(blocks / unit)
        tensors = nvfp4_tensors(codes, scales, global_scale, dialect, input_scale)
        return tensors, (values * unit).flatten(1)

    return quantize


def mxfp4(weight):
    blocks = weight.float().unflatten(1, (-1, 32))
    exponents = blocks.abs().amax(2).log2().floor() - 2
    codes, values = e2m1(blocks / exponents.exp2()[..., None])
    tensors = {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}
    return tensors, (values * exponents.exp2()[..., None]).flatten(1)


def fp8(**more_tensors):
    def quantize(weight):
        # A power of two, since vLLM rounds fused layers again to their largest scale.
        scale = (weight.float().abs().max() / 448).log2().ceil().exp2()
        codes = (weight / scale).to(E4M3)
        more = {name: torch.tensor(value) for name, value in more_tensors.items()}
        return {"weight": codes, "weight_scale": scale} | more, codes.float() * scale

    return quantize


def fp8_blocks(weight):
    rows, inputs = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -inputs % 128, 0, -rows % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    unit = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :inputs]
    codes = (weight / unit).to(E4M3)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * unit


def pack_nibbles(values, order=range(8)):
    """[..., 8 * words] -> int32 [..., words], with element `order[k]` of a word in nibble k."""
    values = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % 8))
    nibbles = values.unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << 4 * torch.arange(8, device=values.device)).sum(-1).to(torch.int32)


def int4(weight):
    """Codes [N, K], zero points and FP16 scales [N, K / 128], and the values."""
    groups = weight.float().unflatten(1, (-1, 128))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return codes.flatten(1), zeros[..., 0], scales[..., 0], ((codes - zeros) * scales).flatten(1)


def awq(weight):
    codes, zeros, scales, values = int4(weight)
    qweight, qzeros = (pack_nibbles(t.T, (0, 2, 4, 6, 1, 3, 5, 7)) for t in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def awq_embedding(weight):
    codes, zeros, scales, values = int4(weight)
    return {"qweight": pack_nibbles(codes), "qzeros": pack_nibbles(zeros), "scales": scales}, values


def gptq(weight):
    """Symmetric, in groups of 128. A zero point of 8 is stored as 7."""
    groups = weight.float().unflatten(1, (-1, 128))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16().half()
    codes = (groups / scales).round()
    tensors = {
        "qweight": pack_nibbles(codes.flatten(1) + 8).T,
        "qzeros": pack_nibbles(torch.full_like(scales[..., 0].T, 7)),
        "scales": scales[..., 0].T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // 128,
    }
    return tensors, (codes * scales).flatten(1)


def int8(weight):
    scale = weight.float().abs().amax(1, keepdim=True) / 63  # AVX2's products saturate beyond
    codes = (weight / scale).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scale}, codes * scale


def quantize_tensors(tensors, rules):
    """`rules` maps a regex on module names to a quantizer or None. The first match counts."""
    stored, dense = {}, dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        quantizer = next((q for regex, q in rules.items() if re.search(regex, module)), None)
        if quantizer is None or module == name or tensor.dim() != 2:
            stored[name] = tensor
            continue
        on_disk, dense[name] = quantizer(tensor)
        stored |= {f"{module}.{suffix}": value.clone() for suffix, value in on_disk.items()}
    return stored, dense


def replace_tensors(folder, tensors):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def update_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


def quantize_folder(folder, rules, quantization_config):
    """Quantizes a checkpoint in place, and returns its twin's tensors."""
    stored, dense = quantize_tensors(oracle.read_tensors(folder), rules)
    replace_tensors(folder, stored)
    update_config(folder, quantization_config=quantization_config)
    return dense


def modelopt_config(algorithm="NVFP4", ignore=("lm_head",), **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": list(ignore)} | more


def compressed_group(kind, targets=("Linear",), inputs=True):
    number = {"num_bits": int(kind[-1]), "type": "int" if kind == "int8" else "float"}
    weights, activations = {
        "nvfp4": ({"strategy": "tensor_group", "group_size": 16}, {"dynamic": "local"}),
        "mxfp4": ({"strategy": "group", "group_size": 32}, {"dynamic": True}),
        "int8": ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    }[kind]
    return {
        "format": "int-quantized" if kind == "int8" else f"{kind}-pack-quantized",
        "targets": list(targets),
        "weights": number | weights,
        "input_activations": number | weights | activations if inputs else None,
    }


def compressed_config(*groups, ignore=("lm_head",), **more):
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    } | more
