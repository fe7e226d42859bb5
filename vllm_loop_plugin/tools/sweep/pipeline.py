"""Runs a sweep: each batch of the text under each plan that the journal lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from vllm.tokenizers import get_tokenizer

from vllm_loop_plugin.tools.progress import Progress
from vllm_loop_plugin.tools.sweep.engine import running_engine
from vllm_loop_plugin.tools.sweep.journal import Journal, open_journal
from vllm_loop_plugin.tools.sweep.repeats import UNLOOPED, Repeat
from vllm_loop_plugin.tools.sweep.sequences import Window, in_batches, make_windows
from vllm_loop_plugin.tools.sweep.settings import WINDOW, EngineSettings
from vllm_loop_plugin.tools.sweep.statistics import Blocks, Score
from vllm_loop_plugin.tools.text.chats import Document
from vllm_loop_plugin.tools.text.tokens import refuse_unknown_tokens


@dataclass(frozen=True)
class Report:
    model: str
    num_layers: int
    num_tokens: int  # that were scored
    baseline: float  # the unlooped model's perplexity
    scores: list[Score]  # from the lowest perplexity to the highest
    commands: dict[str, str]  # to serve and to export the best plan


def read_windows(
    settings: EngineSettings, documents: Sequence[Document], sample_size: int | None
) -> list[Window]:
    config = settings.model_config
    tokenizer = get_tokenizer(
        config.tokenizer,
        tokenizer_mode="hf" if config.tokenizer_mode == "auto" else config.tokenizer_mode,
        trust_remote_code=config.trust_remote_code,
        revision=config.tokenizer_revision,
    )
    windows = make_windows(documents, tokenizer, settings.window, sample_size)
    refuse_unknown_tokens((t for window in windows for t in window.tokens), config.get_vocab_size())
    return windows


def sweep(
    settings: EngineSettings, windows: list[Window], repeats: list[Repeat], progress: Progress
) -> Report:
    longest = max(len(window.tokens) for window in windows)
    batches = in_batches(windows, max(longest, WINDOW), settings.batch_windows)
    blocks = Blocks(sum(len(window.scored) for window in windows))
    if settings.has_plan:
        progress.say("The model's own loop_settings play no part: each plan replaces them.")
    parts = f"{len(windows):,} sequence{'s' * (len(windows) > 1)}"
    progress.say(f"Scoring {len(repeats):,} plans on {blocks.num_tokens:,} tokens, in {parts}.")
    with open_journal([settings.identity(), batches]) as journal:
        _fill(journal, settings, batches, repeats, blocks, progress)
        baseline = journal.total(UNLOOPED)
        scores = [blocks.score(r, journal.total(r), baseline, len(repeats)) for r in repeats]
    scores.sort(key=lambda score: score.perplexity)
    best = next((score for score in scores if score.is_better), scores[0]).repeat
    commands = {"serve": settings.serve_command(best), "export": settings.export_command(best)}
    sizes = settings.num_layers, blocks.num_tokens
    return Report(settings.model, *sizes, blocks.perplexity(baseline), scores, commands)


def _fill(
    journal: Journal,
    settings: EngineSettings,
    batches: list[list[Window]],
    repeats: list[Repeat],
    blocks: Blocks,
    progress: Progress,
) -> None:
    def missing(batch: int) -> list[Repeat]:
        return [repeat for repeat in (UNLOOPED, *repeats) if not journal.has(repeat, batch)]

    steps = sum(len(missing(batch)) for batch in range(len(batches)))
    if done := (len(repeats) + 1) * len(batches) - steps:
        progress.say(f"An earlier run left {done:,} of the {done + steps:,} scores.")
    if not steps:
        return
    progress.say(f"Starting vLLM on {settings.model}.")
    batch_tokens = max(sum(len(window.tokens) for window in batch) for batch in batches)
    with running_engine(settings.engine_args(batch_tokens)) as engine:
        start, end = min(r.start for r in repeats), max(r.end for r in repeats)
        engine.check([r for r in repeats if (r.start, r.end) == (start, end)])
        advance = progress.task("Scoring", steps)
        firsts = accumulate((sum(len(w.scored) for w in batch) for batch in batches), initial=0)
        for number, (batch, first_token) in enumerate(zip(batches, firsts, strict=False)):
            if waiting := missing(number):
                engine.load(batch)
            for repeat in waiting:
                journal.add(repeat, number, blocks.sums(first_token, engine.losses(repeat)))
                advance()
