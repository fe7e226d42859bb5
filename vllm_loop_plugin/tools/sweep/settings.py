"""The settings of a sweep's engine, from the user's flags for vLLM."""

import dataclasses
import json
import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePath
from typing import Any, NoReturn

import vllm
from typing_extensions import override
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_loop_plugin import __version__, register
from vllm_loop_plugin.base.validation import json_object, refuse_flags
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.ordinary import OrdinaryDecoders
from vllm_loop_plugin.features import family_of
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.tools.inspect.files import check_tokenizer, read_config
from vllm_loop_plugin.tools.sweep.repeats import Repeat

WINDOW = 4096  # unless the model takes fewer tokens, or --max-model-len is given
_NEEDED = {
    "worker_extension_cls": "vllm_loop_plugin.tools.sweep.worker.SweepWorker",
    "enforce_eager": True,  # the order of layers changes with each plan
    "compilation_config": {"mode": 0},
    "enable_prefix_caching": False,  # each prompt must run whole
    "long_prefill_token_threshold": 0,
    "async_scheduling": False,
    "language_model_only": True,
    "runner": "generate",
    "use_tqdm_on_load": False,
}
# The serve command gives its own overrides, and no token is ever printed.
_NOT_REPEATED = re.compile(r"--hf[-_](overrides|token)\b")
# They change the model, but `export` takes it as it is stored.
_NOT_EXPORTED = ("hf_overrides", "hf_config_path", "tokenizer", "quantization", "kv_cache_dtype")


class _Parser(FlexibleArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See --help, or for vLLM's flags `vllm serve --help=all`.")


class EngineSettings:
    def __init__(self, model: str, flags: Sequence[str]) -> None:
        register()
        self.model, self.flags = model, list(flags)
        parser = EngineArgs.add_cli_args(_Parser(allow_abbrev=False))
        if current_platform.is_cpu():  # there vLLM would claim nearly all of the memory
            parser.set_defaults(gpu_memory_utilization=0.05)
        given = parser.parse_args(self.flags)
        # The parsed values, and not the words: --config reads more flags from a file.
        self._changed = {k: repr(v) for k, v in vars(given).items() if v != parser.get_default(k)}
        if "model" in self._changed:
            raise ValueError("--model names a second model. Remove the flag.")
        given.model = model
        args = self.args = EngineArgs.from_cli_args(given)
        _refuse_unsupported(args)
        self._own_overrides = json_object("--hf-overrides", args.hf_overrides)
        self.checkpoint = Checkpoint(model, args.revision, args.download_dir)
        self.num_layers, self.has_plan = self._read_config()
        # A plan that repeats nothing: the start then checks that the model can be looped.
        args.hf_overrides = self._overrides({"slices": [[0, self.num_layers]]})
        vars(args).update(_NEEDED)
        self.model_config = args.create_model_config()
        longest = self.model_config.max_model_len
        self.window = longest if args.max_model_len else min(longest, WINDOW)
        if self.window < 3:
            raise ValueError(f"--max-model-len is {self.window}. Set it to at least 3.")
        self.batch_windows = args.max_num_seqs or (16 if current_platform.is_cpu() else 128)

    def _read_config(self) -> tuple[int, bool]:
        """The number of layers, and whether the model or the flags have a plan."""
        args = self.args
        read_config(self.checkpoint)  # unlike vLLM, it says what is wrong with a file
        is_own = self.checkpoint.is_local and not args.tokenizer
        if is_own and (no_tokenizer := check_tokenizer(self.checkpoint, args.trust_remote_code)):
            raise ValueError(no_tokenizer)
        config = get_config(self.model, args.trust_remote_code, args.revision, token=args.hf_token)
        config.update({k: v for k, v in self._own_overrides.items() if k != "text_config"})
        family = family_of(config)
        if family and not isinstance(family, OrdinaryDecoders):
            raise ValueError(
                f"{family.title} was trained with a loop of its own, and takes no other ranges. "
                "Sweep an ordinary model."
            )
        if not (num_layers := getattr(config.get_text_config(), "num_hidden_layers", None)):
            raise ValueError(f"{self.model}'s config gives no num_hidden_layers. Check the name.")
        return num_layers, family is not None

    def _overrides(self, loop_settings: dict[str, Any]) -> dict[str, Any]:
        named = [name for name in self._own_overrides.get("architectures", ()) if name != LOOPED]
        loop = {"architectures": [LOOPED, *named], "loop_settings": loop_settings}
        return self._own_overrides | loop

    def engine_args(self, batch_tokens: int) -> EngineArgs:
        """For batches of up to so many tokens."""
        args = dataclasses.replace(
            self.args,
            max_model_len=self.window,
            max_num_seqs=self.batch_windows,
            max_num_batched_tokens=max(batch_tokens, self.batch_windows, self.window),
        )
        if current_platform.is_cpu() and args.kv_cache_memory_bytes is None:
            config = self.model_config
            heads = self.num_layers * config.get_total_num_kv_heads()
            token_bytes = 2 * heads * config.get_head_size() * config.dtype.itemsize
            # Twice the batch, in blocks of 128 tokens, leaves room for a hybrid model's states.
            tokens = 2 * (args.max_num_batched_tokens + 128 * self.batch_windows)
            args.kv_cache_memory_bytes = max(tokens * token_bytes, 1 << 30)
        return args

    def identity(self) -> list[Any]:
        """All that a score depends on, besides the text and the plan."""
        stored = self.checkpoint
        weights: Any = stored.name, getattr(stored.revision, "resolved", stored.revision)
        if stored.is_local:
            others = (file for file in stored.files if fnmatch(file, "*quant*") or ".py" in file)
            paths = (stored.path(file).resolve() for file in (*stored.weight_files(), *others))
            weights = [
                (str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.exists()
            ]
        software = __version__, vllm.__version__, current_platform.get_device_name()
        return [software, weights, self.model_config.hf_config.to_json_string(), self._changed]

    def serve_command(self, repeat: Repeat) -> str:
        words, is_kept = ["vllm", "serve", self.model], True
        for word in self.flags:
            is_kept = not _NOT_REPEATED.match(word) if word.startswith("-") else is_kept
            words += [word] * is_kept
        # With the flag, vLLM without the plugin fails to start, rather than run the model unlooped.
        # But it forbids the fallback that a model needs if vLLM does not list it.
        config = self.model_config
        if self.args.model_impl == "auto" and config.architecture in config.architectures:
            words += ["--model-impl", "vllm"]
        return shlex.join([*words, "--hf-overrides", json.dumps(self._overrides(repeat._asdict()))])

    def export_command(self, repeat: Repeat) -> str:
        args, folder = self.args, f"{PurePath(self.model).name or 'model'}-looped"
        words = ["export", self.model, folder, "--plan", repeat.short_form(self.num_layers)]
        words += ["--revision", args.revision] if args.revision else []
        words += ["--trust-remote-code"] * args.trust_remote_code
        flags = ", ".join(f"--{k.replace('_', '-')}" for k in _NOT_EXPORTED if k in self._changed)
        note = f"  # serve it with the same {flags}, which an export does not store" * bool(flags)
        return f"vllm-loop {shlex.join(words)}{note}"


def _refuse_unsupported(args: EngineArgs) -> None:
    other_way, unused = "Use --tensor-parallel-size.", "it only scores prompts. Remove the flag."
    one_engine = f"each layer must see all of a batch. {other_way}"
    flags = [
        (
            args.pipeline_parallel_size > 1,
            "--pipeline-parallel-size",
            f"a repeat cannot go back to an earlier stage. {other_way}",
        ),
        (args.data_parallel_size > 1, "--data-parallel-size", one_engine),
        (args.prefill_context_parallel_size > 1, "--prefill-context-parallel-size", one_engine),
        (args.speculative_config, "--speculative-config", unused),
        (args.kv_transfer_config, "--kv-transfer-config", unused),
        (args.kv_offloading_size, "--kv-offloading-size", unused),
        (args.enable_lora, "--enable-lora", "it scores the base model. Merge the adapter first."),
    ]
    refuse_flags("a sweep", flags)
