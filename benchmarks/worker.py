"""One engine of the engine benchmark, in a process of its own."""

import contextlib
import importlib.util
import itertools
import json
import os
import random
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.configs import Config

PREFILL_TOKENS = 8192
DECODE_PROMPT_TOKENS = 128


def _draw_int4_codes(model: torch.nn.Module) -> None:
    """vLLM's random weights leave integers as they were allocated."""
    for name, parameter in model.named_parameters():
        if name.endswith("qweight"):
            parameter.data.random_(-(2**31), 2**31)


def _reuse_weights(copies: int) -> None:
    """From now on, large parameters of one shape take turns on the memory of the first `copies`."""
    kept: dict[torch.Size, deque[torch.Tensor]] = defaultdict(deque)

    def reuse(_: object, __: str, parameter: Any) -> None:
        if parameter is not None and parameter.is_cuda and parameter.nbytes > 32 << 20:
            same = kept[parameter.shape]
            if all(parameter.data_ptr() != other.data_ptr() for other in same):
                same.append(parameter.data if len(same) < copies else same.popleft())
                parameter.data = same[-1]

    torch.nn.modules.module.register_module_parameter_registration_hook(reuse)


class Engine:
    def __init__(self, config: Config, folder: Path, changes: Config) -> None:
        from vllm import LLM

        (folder / "config.json").write_text(json.dumps(config))
        options: dict[str, Any] = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": PREFILL_TOKENS + 128,
            "max_num_seqs": 64,
            "max_num_batched_tokens": PREFILL_TOKENS,
            "max_logprobs": -1,
            "enable_prefix_caching": False,
            "kv_cache_memory_bytes": (9 if "vision_config" in config else 4) << 30,
            "gpu_memory_utilization": 0.05,
        }
        if draft := changes.get("speculative_config", {}).pop("config", None):
            (folder / "draft").mkdir()
            (folder / "draft/config.json").write_text(json.dumps(draft))
            changes["speculative_config"]["model"] = str(folder / "draft")
        if "vision_config" in config:
            options["language_model_only"] = True
            if importlib.util.find_spec("flashinfer") is None:
                options["gdn_prefill_backend"] = "triton"
        if copies := changes.pop("distinct_layers", None):
            _reuse_weights(copies)
        if changes.pop("without_boundaries", False):
            from vllm_loop_plugin.loop import model

            model.why_no_depth = lambda _: "it is the baseline"
        start = time.perf_counter()
        self.llm = LLM(str(folder), **(options | changes))
        self._start_seconds = time.perf_counter() - start
        self.llm.apply_model(_draw_int4_codes)
        self.random = random.Random(0)
        self._depths: list[int] = []

    def set_depths(self, *depths: int) -> None:
        """The requests of later `step_ms` calls take turns on them."""
        self._depths = list(depths)

    def start_seconds(self) -> float:
        return self._start_seconds

    def loaded_bytes(self) -> int:
        return self.llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]

    def _prompt(self, length: int) -> list[int]:
        return [self.random.randrange(1000) for _ in range(length)]

    def _generate(self, prompts: list[list[int]], new_tokens: int, **sampling: Any) -> list[Any]:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **sampling)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = [o.outputs[0] for o in self.llm.generate(requests, params, use_tqdm=False)]
        assert all(len(output.token_ids) == new_tokens for output in outputs)
        return outputs

    def _seconds(self, batch: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [self._prompt(prompt_tokens) for _ in range(batch)]
        start = time.perf_counter()
        self._generate(prompts, new_tokens)
        return time.perf_counter() - start

    def decode_error(self) -> float:
        """How far a decode step's log-probabilities are from a prefill's over the same tokens."""
        prompt, vocabulary = self._prompt(200), self.llm.model_config.get_vocab_size()
        (decoded,) = self._generate([prompt], 3, logprobs=-1)
        (prefilled,) = self._generate([prompt + list(decoded.token_ids[:-1])], 1, logprobs=-1)
        got, expected = (
            torch.tensor([output.logprobs[-1][token].logprob for token in range(vocabulary)])
            for output in (decoded, prefilled)
        )
        return float((got - expected).std() / expected.std())

    def decode_ms(self, batch: int) -> float:
        tokens = 100
        long, short = (self._seconds(batch, DECODE_PROMPT_TOKENS, 5 + n) for n in (tokens, 0))
        return 1000 * (long - short) / tokens

    def tokens_per_draft(self) -> float:
        """The tokens that a step with drafts has given so far, on average."""
        values = {metric.name: getattr(metric, "value", None) for metric in self.llm.get_metrics()}
        accepted = values["vllm:spec_decode_num_accepted_tokens"]
        return 1 + accepted / values["vllm:spec_decode_num_drafts"]

    def generate_ms(self, batch: int, prompt_tokens: int, new_tokens: int) -> float:
        return 1000 * self._seconds(batch, prompt_tokens, new_tokens)

    def prefill_ms(self) -> float:
        return self.generate_ms(1, PREFILL_TOKENS, 1)

    def cache_tokens(self) -> int:
        cache = self.llm.llm_engine.vllm_config.cache_config
        return cache.num_gpu_blocks * cache.block_size

    def bytes_read_per_token(self) -> int:
        """The weights of every visit, and the head. Of experts, only those that a token uses."""
        config = self.llm.model_config.hf_text_config
        share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)

        def count(model: Any) -> int:
            model = getattr(model, "language_model", model)
            decoder = getattr(model, "transformer", None) or model.model
            adapters = (
                [decoder.adapter] * config.mean_recurrence if hasattr(decoder, "adapter") else []
            )
            parts = [*decoder.layers, *adapters, model.lm_head]
            tensors = (item for part in parts for item in part.named_parameters())
            return int(sum(t.nbytes * (share if ".experts." in name else 1) for name, t in tensors))

        return self.llm.apply_model(count)[0]

    def bytes_moved_per_step(self, batch: int, context: int) -> int:
        """Of a Qwen3.5-like model: the weights, the caches, and with MTP the draft for each token.

        A DeltaNet state is read once, and written once for each token that the step verifies.
        """
        config = self.llm.llm_engine.vllm_config
        text, drafts = config.model_config.hf_text_config, config.num_speculative_tokens
        state = 4 * text.linear_num_value_heads * text.linear_key_head_dim**2
        keys_and_values = 4 * text.num_key_value_heads * text.head_dim * context
        caches = {"linear_attention": (2 + drafts) * state, "full_attention": keys_and_values}

        def count(worker: Any) -> int:
            visits = worker.get_model().language_model.model.layers
            total = batch * sum(caches[visit.layer_type] for visit in visits)
            if drafts:
                draft = worker.get_draft_model()
                parts = (draft.model.layers, draft.model.fc, draft.lm_head)
                weights = sum(p.nbytes for part in parts for p in part.parameters())
                total += drafts * (weights + batch * keys_and_values)
            return total

        return self.bytes_read_per_token() + self.llm.collective_rpc(count)[0]

    @contextlib.contextmanager
    def _decoding(self, batch: int, prompt_tokens: int) -> Iterator[Callable[[int], None]]:
        """Yields a function that runs steps, once all requests are decoding."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, names = self.llm.llm_engine, [str(self.random.random()) for _ in range(batch)]
        endless = {"max_tokens": None, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA}
        depths = itertools.cycle([{"loop_passes": n} for n in self._depths] or [None])
        for name, depth in zip(names, depths, strict=False):
            prompt = {"type": "token", "prompt_token_ids": self._prompt(prompt_tokens)}
            params = SamplingParams(temperature=0, extra_args=depth, **endless)
            engine.add_request(name, prompt, params)

        def run(steps: int) -> None:
            for _ in range(steps + 100):  # the first steps prefill
                if not (steps := steps - (len(engine.step()) == batch)):
                    return
            raise RuntimeError(f"The KV cache does not hold {batch} requests at once.")

        run(5)
        yield run
        engine.abort_request(names)

    def step_ms(
        self, batch: int, prompt_tokens: int = DECODE_PROMPT_TOKENS, steps: int = 100
    ) -> float:
        with self._decoding(batch, prompt_tokens) as run:
            start = time.perf_counter()
            run(steps)
            return 1000 * (time.perf_counter() - start) / steps

    def profile_steps(self, batch: int, prompt_tokens: int = DECODE_PROMPT_TOKENS) -> str:
        with self._decoding(batch, prompt_tokens) as run:
            return _profile(lambda: run(20), 20)

    def profile_prefill(self) -> str:
        return _profile(self.prefill_ms, 1)


def _profile(work: Callable[[], object], steps: int) -> str:
    """GPU time by kernel. A kernel that starts early counts from the end of the one before."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    if not kernels:
        return "The profiler saw no kernel: CUPTI does not work here."
    times, calls, busy_until = Counter(), Counter(), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        times[kernel.name] += kernel.time_range.end - max(kernel.time_range.start, busy_until)
        calls[kernel.name] += 1
        busy_until = kernel.time_range.end
    return (
        f"{times.total() / steps:9.0f} us a step in {calls.total() / steps:.0f} kernels\n"
        + "\n".join(
            f"{total / steps:9.0f} us = {calls[name] / steps:6.1f} x "
            f"{total / calls[name]:7.1f}  {name[:80]}"
            for name, total in times.most_common(18)
        )
    )


def serve(config: Config, with_plugin: bool, options: Config, pipe: Connection) -> None:
    """Answers (method, arguments) messages until the pipe closes."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_PLUGINS"] = "vllm_loop_plugin" if with_plugin else ""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(config, Path(folder), options)
        with contextlib.suppress(EOFError):
            for method, arguments in iter(pipe.recv, None):
                pipe.send(getattr(engine, method)(*arguments))
