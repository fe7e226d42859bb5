"""`vllm-loop demo`: starts a looped model in vLLM and streams one answer."""

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from vllm_loop_plugin.cli.errors import fail
from vllm_loop_plugin.cli.plan_picture import LEGEND, plan_rows

if TYPE_CHECKING:
    from vllm import LLM

    from vllm_loop_plugin.loop.plan import Plan

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[
        str, typer.Argument(help="A folder or Hub name: a looped model, or an ordinary one.")
    ] = DEFAULT_MODEL,
    prompt: Annotated[str, typer.Option(help="The question.")] = "Why is the sky blue?",
    max_tokens: Annotated[int, typer.Option(min=1, help="The answer's token limit.")] = 96,
) -> None:
    """Loop a model, show its plan of visits and stream an answer.

    A model that has no loop of its own runs a tenth of its layers twice, starting at the middle.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    console = Console(highlight=False, markup=False)
    console.print(f"Starting vLLM on {model} (about a minute)...")
    try:
        llm = _start_engine(model)
        from vllm_loop_plugin.loop.family import plan_of

        _show_plan(console, plan_of(llm.model_config.hf_config))
        console.print(f"\n> {prompt}", style="bold")
        for text in _stream_answer(llm, prompt, max_tokens):
            print(text, end="", flush=True)
        print()
    except (OSError, ValueError) as error:
        fail(error)


def _start_engine(model: str) -> "LLM":
    from vllm import LLM, ModelRegistry
    from vllm.platforms import current_platform

    from vllm_loop_plugin import register
    from vllm_loop_plugin.checkpoint.reader import Checkpoint
    from vllm_loop_plugin.features import families
    from vllm_loop_plugin.loop import LOOPED
    from vllm_loop_plugin.tools.inspect.files import check_tokenizer, read_config

    register()  # the tokenizer reads the config, whose class may be the plugin's
    stored = Checkpoint(model)  # unlike transformers, it says what is wrong with a file
    no_tokenizer = stored.is_local and check_tokenizer(stored)
    config = read_config(stored)
    if no_tokenizer:
        raise ValueError(no_tokenizer)
    # With `architectures` and `model_impl` set, a vLLM without the plugin fails to start, rather
    # than run the model unlooped. But `model_impl` forbids the fallback that unlisted models need.
    names = set(config.get("architectures") or ())
    family = next((each for each in families() if names & each.architectures.keys()), None)
    overrides: dict[str, Any] = {} if family else {"architectures": [LOOPED]}
    impl = "vllm" if names & set(ModelRegistry.get_supported_archs()) else "auto"
    options: dict[str, Any] = {"model_impl": impl, "hf_overrides": overrides}
    if "loop_settings" not in config and (family is None or "loop_settings" in family.settings):
        layers = config.get("text_config", config).get("num_hidden_layers")
        if layers is None:
            raise ValueError(f"{model}'s config.json gives no num_hidden_layers. Check the name.")
        plan = {"start": layers // 2, "end": layers // 2 + max(layers // 10, 1), "eval_count": 2}
        overrides["loop_settings"] = plan
        print(f"with --model-impl {impl} --hf-overrides '{json.dumps(overrides)}'")
    if current_platform.is_cpu():
        options |= {"distributed_executor_backend": "uni", "gpu_memory_utilization": 0.1}
    return LLM(
        model,
        max_model_len=-1,  # what the cache holds: under 400 tokens for Huginn
        max_num_seqs=1,
        kv_cache_memory_bytes=1 << 30,
        enforce_eager=True,  # starts sooner
        use_tqdm_on_load=False,
        **options,
    )


def _show_plan(console: Console, plan: "Plan") -> None:
    console.print(f"\nPlan: {plan}", style="bold")
    for row in plan_rows(plan.slices, plan.num_stored):
        console.print(f"  {row}", soft_wrap=True)
    console.print(f"  {LEGEND}", style="dim")


def _stream_answer(llm: "LLM", prompt: str, max_tokens: int) -> Iterator[str]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
    )
    tokenizer, messages = llm.get_tokenizer(), [{"role": "user", "content": prompt}]
    if tokenizer.chat_template:
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
        tokens = tokenizer.apply_chat_template(messages, **options)
    else:
        tokens = tokenizer.encode(prompt)
    engine = llm.llm_engine
    engine.add_request("demo", {"type": "token", "prompt_token_ids": tokens}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            yield output.outputs[0].text
