"""Codes to audio with transformers' Code2Wav, in chunks that join as if decoded at once.

Its own `chunked_decode` drops 23 ms at each seam. Code2Wav is causal, so each stage here is
given all the frames that it can see, and may be padded at the end.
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

# In frames. Each takes no longer to make than the last to play, at twice real time or faster.
CHUNKS = (4, 8, 16, 32, 64)
_REMEDY = "Check that the checkpoint is intact, and use --dtype bfloat16."


def chunk_ends() -> Iterator[int]:
    """The same for every request, so that a seed fixes the audio."""
    return itertools.accumulate(itertools.chain(CHUNKS, itertools.repeat(CHUNKS[-1])))


def _convolutions_reach(config: Any) -> int:
    """The earlier frames that a chunk's first sample depends on. All kernels have 7 taps."""
    rate, frames = 1, 0.0
    for ratio in config.upsampling_ratios:
        rate *= ratio
        frames += 6 / rate
    frames += 6 / rate
    for ratio in config.upsample_rates:
        frames += 1 / rate  # a chunk ends this much early
        rate *= ratio
        frames += 6 * (1 + 3 + 9) / rate
    return math.ceil(frames + 6 / rate)


def _fuse_norms(transformer: Any) -> None:
    """PyTorch's RMSNorm is one kernel, and transformers' is eight."""
    for name, norm in list(transformer.named_modules()):
        if hasattr(norm, "variance_epsilon"):
            fused = torch.nn.RMSNorm(norm.weight.shape, norm.variance_epsilon)
            fused.weight = norm.weight
            transformer.set_submodule(name, fused)


class _Graphed:
    """A causal function of [frames, ...], as one CUDA graph for each of some lengths."""

    def __init__(
        self, stage: Callable[..., torch.Tensor], longest: torch.Tensor, lengths: Iterable[int]
    ) -> None:
        self._input, self._graphs = longest, {}
        pool = torch.cuda.graph_pool_handle()
        for length in sorted({*lengths, len(longest)}, reverse=True):
            stage(longest[:length])  # compiles, and lets cuDNN choose
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                output = stage(longest[:length])
            self._graphs[length] = graph, output

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        graph, output = self._graphs[min(n for n in self._graphs if n >= len(frames))]
        self._input[: len(frames)] = frames
        self._input[len(frames) :] = 0  # or rounding could depend on an earlier request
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
        self._conv_reach = _convolutions_reach(config)
        self._attention_reach = config.num_hidden_layers * (config.sliding_window - 1)
        most_latents = self._conv_reach + CHUNKS[-1]
        most_codes = self._attention_reach + most_latents
        like = code2wav.code_embedding.weight
        frames = torch.arange(most_codes, device=like.device)
        ages = frames[:, None] - frames
        self._visible = (ages >= 0) & (ages < config.sliding_window)

        self._decoder: Callable[..., torch.Tensor] = torch.nn.Sequential(*code2wav.decoder)
        if uses_kernels:
            self._decoder = FusedDecoder(code2wav.decoder)
            _fuse_norms(code2wav.pre_transformer)
        self._attend: Callable[..., torch.Tensor] = self._run_transformer
        self._convolve: Callable[..., torch.Tensor] = self._run_convolutions
        # The transposed convolutions wait for the next frame to finish this many samples.
        one_frame = self._convolve(like.new_zeros(1, config.hidden_size))
        self._lag = self._samples_per_frame - len(one_frame)
        if uses_graphs:
            ends = [0, *itertools.islice(chunk_ends(), len(CHUNKS))]
            codes = frames.new_zeros(most_codes, config.num_quantizers)
            lengths = (ends[2], ends[4], ends[5], 2 * ends[5] + 4, 3 * ends[5] + 8)
            self._attend = _Graphed(self._attend, codes, (n for n in lengths if n < most_codes))
            latents = like.new_zeros(most_latents, config.hidden_size)
            spans = (
                end - max(start - self._conv_reach, 0) for start, end in itertools.pairwise(ends)
            )
            self._convolve = _Graphed(self._convolve, latents, spans)

    @classmethod
    def load(cls, vllm_config: Any) -> "Vocoder":
        model_config = vllm_config.model_config
        config = Qwen3OmniMoeCode2WavConfig(**SpeechConfig.of(model_config.hf_config).code2wav)
        is_cuda = current_platform.is_cuda()
        with torch.device("cuda" if is_cuda else "cpu"):
            code2wav = Qwen3OmniMoeCode2Wav._from_config(
                config, dtype=model_config.dtype, attn_implementation="sdpa"
            )
        if vllm_config.load_config.load_format != "dummy":
            tensors = dict(read_part(model_config, vllm_config.load_config, code2wav_name))
            try:
                code2wav.load_state_dict(tensors)
            except RuntimeError as error:
                raise ValueError(
                    f"The code2wav tensors of {model_config.model} do not fit its config.json "
                    f"({one_line(error, 300)}). Download them again."
                ) from None
        uses_graphs = is_cuda and not model_config.enforce_eager
        uses_kernels = why_no_fused_code2wav(vllm_config) is None
        return cls(code2wav.eval(), uses_graphs, uses_kernels)

    @torch.no_grad()
    def chunk(self, codes: np.ndarray, start: int) -> np.ndarray:
        """The FP32 samples that the frames from `start` add. `codes` is [frames, codebooks]."""
        first_latent = max(start - self._conv_reach, 0)
        first_code = max(first_latent - self._attention_reach, 0)
        seen = codes[first_code:]
        # A code out of range would end this process's CUDA context.
        if seen.min() < 0 or seen.max() >= self._code2wav.config.codebook_size:
            raise RuntimeError(f"The Talker drew a code that Code2Wav does not have. {_REMEDY}")
        begin, end = (
            (frame - first_latent) * self._samples_per_frame - self._lag
            for frame in (start, len(codes))
        )
        with self._lock:
            latents = self._attend(torch.from_numpy(seen).to(self._visible.device))
            samples = self._convolve(latents[first_latent - first_code : len(seen)])
            audio = samples[max(begin, 0) : end].cpu().numpy()
        if np.isnan(audio).any():
            raise RuntimeError(f"Code2Wav's audio is NaN. {_REMEDY}")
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
