"""Decodes audio codes with transformers' Code2Wav, in chunks that match decoding all at once.

Code2Wav's own `chunked_decode` drops 23 ms at each chunk boundary. The model is causal, so each
stage here gets its whole receptive field as left context, and padding on the right is harmless.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import (
    Qwen3OmniMoeCode2WavConfig,
)
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeCode2Wav
from vllm.platforms import current_platform

from vllm_loop_plugin.base.validation import one_line
from vllm_loop_plugin.speech.audio.fused_decoder import FusedDecoder
from vllm_loop_plugin.speech.config import SpeechConfig
from vllm_loop_plugin.speech.talker.fusing import why_no_fused_code2wav
from vllm_loop_plugin.speech.weights import code2wav_name, read_part

# Chunk sizes in frames. At twice real time, each chunk is ready before the previous one has played.
CHUNKS = (4, 8, 16, 32, 64)
_BAD_AUDIO_REMEDY = "Check that the checkpoint is intact, and use --dtype bfloat16."


def chunk_ends() -> Iterator[int]:
    """The frames at which chunks end. They are fixed, so that a seed determines the audio."""
    return itertools.accumulate(itertools.chain(CHUNKS, itertools.repeat(CHUNKS[-1])))


def _conv_receptive_field(config: Any) -> int:
    """How many earlier frames a chunk's first sample depends on. All filters have 7 taps."""
    rate, frames = 1, 0.0
    for ratio in config.upsampling_ratios:
        rate *= ratio
        frames += 6 / rate
    frames += 6 / rate
    for ratio in config.upsample_rates:
        frames += 1 / rate  # a transposed convolution delays its output by one input step
        rate *= ratio
        frames += 6 * (1 + 3 + 9) / rate
    return math.ceil(frames + 6 / rate)


def _fuse_norms(transformer: Any) -> None:
    """Replaces transformers' RMSNorm, which launches eight kernels, with PyTorch's single one."""
    for name, norm in list(transformer.named_modules()):
        if hasattr(norm, "variance_epsilon"):
            fused = torch.nn.RMSNorm(norm.weight.shape, norm.variance_epsilon)
            fused.weight = norm.weight
            transformer.set_submodule(name, fused)


def build_code2wav(model_config: Any, device: str, tensors: dict[str, Any] | None) -> Any:
    """Without `tensors`, its weights are random."""
    config = Qwen3OmniMoeCode2WavConfig(**SpeechConfig.of(model_config.hf_config).code2wav)
    with torch.device(device):
        code2wav = Qwen3OmniMoeCode2Wav._from_config(
            config, dtype=model_config.dtype, attn_implementation="sdpa"
        )
    try:
        if tensors is not None:
            code2wav.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(
            f"The code2wav tensors of {model_config.model} do not fit its config.json "
            f"({one_line(error, 300)}). Download them again."
        ) from None
    return code2wav


class _CudaGraphs:
    """Runs a causal function of [frames, ...] in the smallest captured CUDA graph that fits."""

    def __init__(
        self, stage: Callable[..., torch.Tensor], longest: torch.Tensor, lengths: Iterable[int]
    ) -> None:
        self._input, self._graphs = longest, {}
        pool = torch.cuda.graph_pool_handle()
        for length in sorted({*lengths, len(longest)}, reverse=True):
            stage(longest[:length])  # warm-up: compiles kernels and lets cuDNN pick algorithms
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                output = stage(longest[:length])
            self._graphs[length] = graph, output

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        graph, output = self._graphs[min(n for n in self._graphs if n >= len(frames))]
        self._input[: len(frames)] = frames
        self._input[len(frames) :] = 0  # stale padding could affect the rounding
        graph.replay()
        return output


class Vocoder:
    @torch.no_grad()
    def __init__(
        self, code2wav: Any, uses_graphs: bool = False, uses_kernels: bool = False
    ) -> None:
        self._code2wav, config = code2wav, code2wav.config
        self._lock = threading.Lock()
        self._samples_per_frame = int(code2wav.total_upsample)
        self._conv_context = _conv_receptive_field(config)
        self._attention_context = config.num_hidden_layers * (config.sliding_window - 1)
        max_latents = self._conv_context + CHUNKS[-1]
        max_codes = self._attention_context + max_latents
        like = code2wav.code_embedding.weight
        frames = torch.arange(max_codes, device=like.device)
        ages = frames[:, None] - frames
        self._visible = (ages >= 0) & (ages < config.sliding_window)

        self._decoder: Callable[..., torch.Tensor] = torch.nn.Sequential(*code2wav.decoder)
        if uses_kernels:
            self._decoder = FusedDecoder(code2wav.decoder)
            _fuse_norms(code2wav.pre_transformer)
        self._attend: Callable[..., torch.Tensor] = self._run_transformer
        self._convolve: Callable[..., torch.Tensor] = self._run_convolutions
        # The transposed convolutions emit a frame's last `_lag` samples only with the next frame.
        one_frame = self._convolve(like.new_zeros(1, config.hidden_size))
        self._lag = self._samples_per_frame - len(one_frame)
        if uses_graphs:
            ends = [0, *itertools.islice(chunk_ends(), len(CHUNKS))]
            codes = frames.new_zeros(max_codes, config.num_quantizers)
            lengths = (ends[2], ends[4], ends[5], 2 * ends[5] + 4, 3 * ends[5] + 8)
            self._attend = _CudaGraphs(self._attend, codes, (n for n in lengths if n < max_codes))
            latents = like.new_zeros(max_latents, config.hidden_size)
            spans = (
                end - max(start - self._conv_context, 0) for start, end in itertools.pairwise(ends)
            )
            self._convolve = _CudaGraphs(self._convolve, latents, spans)

    @classmethod
    def load(cls, vllm_config: Any) -> "Vocoder":
        model_config = vllm_config.model_config
        is_cuda, tensors = current_platform.is_cuda(), None
        if vllm_config.load_config.load_format != "dummy":
            tensors = dict(read_part(model_config, vllm_config.load_config, code2wav_name))
        code2wav = build_code2wav(model_config, "cuda" if is_cuda else "cpu", tensors)
        uses_graphs = is_cuda and not model_config.enforce_eager
        uses_kernels = why_no_fused_code2wav(vllm_config) is None
        return cls(code2wav.eval(), uses_graphs, uses_kernels)

    @torch.no_grad()
    def chunk(self, codes: np.ndarray, start: int) -> np.ndarray:
        """Decodes `codes[start:]` to FP32 samples. `codes` is [frames, codebooks], from frame 0."""
        first_latent = max(start - self._conv_context, 0)
        first_code = max(first_latent - self._attention_context, 0)
        seen = codes[first_code:]
        # An out-of-range code would trigger a device-side assert, which breaks the CUDA context.
        if seen.min() < 0 or seen.max() >= self._code2wav.config.codebook_size:
            raise RuntimeError(
                f"The Talker sampled a code that Code2Wav lacks. {_BAD_AUDIO_REMEDY}"
            )
        begin, end = (
            (frame - first_latent) * self._samples_per_frame - self._lag
            for frame in (start, len(codes))
        )
        with self._lock:
            latents = self._attend(torch.from_numpy(seen).to(self._visible.device))
            samples = self._convolve(latents[first_latent - first_code : len(seen)])
            audio = samples[max(begin, 0) : end].cpu().numpy()
        if np.isnan(audio).any():
            raise RuntimeError(f"Code2Wav's audio is NaN. {_BAD_AUDIO_REMEDY}")
        return audio

    def decode(self, codes: np.ndarray) -> np.ndarray:
        chunks, start = [np.zeros(0, np.float32)], 0
        for end in chunk_ends():
            if start >= len(codes):
                break
            chunks.append(self.chunk(codes[:end], start))
            start = end
        return np.concatenate(chunks)

    def _run_transformer(self, codes: torch.Tensor) -> torch.Tensor:
        model, frames = self._code2wav, len(codes)
        embedded = model.code_embedding(codes + model.code_offset.view(-1)).mean(1)
        mask = {"sliding_attention": self._visible[None, None, :frames, :frames]}
        return model.pre_transformer(
            inputs_embeds=embedded[None], attention_mask=mask, use_cache=False
        ).last_hidden_state[0]

    def _run_convolutions(self, latents: torch.Tensor) -> torch.Tensor:
        signal = latents.T[None]
        for block in itertools.chain(*self._code2wav.upsample):
            signal = block(signal)
        return self._decoder(signal).view(-1).float().clamp(-1, 1)
