"""`vllm-loop demo`: starts a looped model in vLLM and streams one answer."""

import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_loop_plugin.cli.errors import fail
from vllm_loop_plugin.cli.plan_option import PlanOption, given_plan
from vllm_loop_plugin.cli.plan_picture import LEGEND, plan_rows

if TYPE_CHECKING:
    from vllm import LLM, CompletionOutput

    from vllm_loop_plugin.loop.plan import Plan
    from vllm_loop_plugin.tools.plans.given import GivenPlan

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The best plan of the README's sweep of that model.
_DEFAULT_PLAN = {"start": 2, "end": 5, "eval_count": 2, "scale": 0.25}
_NARROWEST_COLUMN = 30


def demo(
    model: Annotated[
        str, typer.Argument(help="A folder or Hub name: a looped model, or an ordinary one.")
    ] = DEFAULT_MODEL,
    plan: PlanOption = None,
    prompt: Annotated[str, typer.Option(help="The question.")] = "Why is the sky blue?",
    max_tokens: Annotated[int, typer.Option(min=1, help="The answer's token limit.")] = 96,
    depths: Annotated[
        bool, typer.Option("--depths", help="Answer at each number of passes, side by side.")
    ] = False,
) -> None:
    """Loop a model, show its plan of visits and stream an answer.

    Without --plan, SmolLM2 runs the best plan that `sweep` finds for it. Any other model that has
    no loop runs a tenth of its layers twice, from the middle on.
    """
    given = given_plan(plan, model)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    console = Console(highlight=False, markup=False)
    console.print(f"Starting vLLM on {model} (about a minute)...")
    try:
        llm = _start_engine(model, given)
        from vllm_loop_plugin.loop.family import plan_of

        _show_plan(console, plan_of(llm.model_config.hf_config))
        console.print(f"\n> {prompt}", style="bold")
        if depths:
            _compare_depths(console, llm, prompt, max_tokens)
            return
        for output in _stream_answer(llm, prompt, max_tokens):
            print(output.text, end="", flush=True)
        print()
    except (OSError, ValueError) as error:
        fail(error)


def _start_engine(model: str, given: "GivenPlan | None") -> "LLM":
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
    if given:
        overrides["loop_settings"] = given.loop_settings(config)
    elif "loop_settings" not in config and (family is None or "loop_settings" in family.settings):
        layers = config.get("text_config", config).get("num_hidden_layers")
        if layers is None:
            raise ValueError(f"{model}'s config.json gives no num_hidden_layers. Check the name.")
        plan = {"start": layers // 2, "end": layers // 2 + max(layers // 10, 1), "eval_count": 2}
        overrides["loop_settings"] = _DEFAULT_PLAN if model == DEFAULT_MODEL else plan
    if "loop_settings" in overrides:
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
    for row in plan_rows(plan.scaled_slices, plan.num_stored):
        console.print(f"  {row}", soft_wrap=True)
    console.print(f"  {LEGEND}", style="dim")


def _compare_depths(console: Console, llm: "LLM", prompt: str, max_tokens: int) -> None:
    from vllm_loop_plugin.loop.depth import LOOP_PASSES
    from vllm_loop_plugin.loop.depth.requests import most_passes
    from vllm_loop_plugin.loop.depth.support import why_no_depth

    if why_not := why_no_depth(llm.llm_engine.vllm_config):
        raise ValueError(f"This engine runs only one depth: {why_not}. Remove --depths.")
    depths = range(1, (most_passes(llm.model_config) or 0) + 1)
    columns = max(console.width // _NARROWEST_COLUMN, 1)
    for first in range(0, len(depths), columns):
        table, answers = Table(show_footer=True, expand=True), []
        for passes in depths[first : first + columns]:
            depth = {LOOP_PASSES: passes}
            list(_stream_answer(llm, prompt, 2, depth))  # compiles kernels, so it is not timed
            start = time.perf_counter()
            outputs = list(_stream_answer(llm, prompt, max_tokens, depth))
            seconds = time.perf_counter() - start
            tokens = sum(len(output.token_ids) for output in outputs)
            footer = f"{seconds:.2f} s, {1000 * seconds / tokens:.1f} ms a token"
            table.add_column(
                f"{passes} pass{'es' * (passes > 1)}", footer, ratio=1, overflow="fold"
            )
            answers.append(Text("".join(output.text for output in outputs)))
        table.add_row(*answers)
        console.print(table)


def _stream_answer(
    llm: "LLM", prompt: str, max_tokens: int, extra_args: dict[str, int] | None = None
) -> Iterator["CompletionOutput"]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra_args,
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
            yield output.outputs[0]
