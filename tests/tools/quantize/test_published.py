"""Quantizing Ouro, Nanbeige4.2, Huginn and the retrofits."""

import collections
import functools

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.support import family_goldens as goldens
from tests.support import looped_llama, oracle, raven
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.configs import load_model
from tests.support.engine import TWO_RANKS, run_engine
from tests.support.requests import (
    FP32_LIMIT,
    assert_match,
    distance,
    distances,
    unequal_prompts,
)
from tests.tools.quantize.test_models import TOKENS, layer_by_layer, open_decoder
from vllm_loop_plugin.families.raven.initial_state import initial_state
from vllm_loop_plugin.tools.quantize import statistics
from vllm_loop_plugin.tools.quantize.calibration.built_in import built_in
from vllm_loop_plugin.tools.quantize.calibration.windows import make_windows

engine, full = pytest.mark.engine, pytest.mark.full
VARIANTS = [(name, each) for name in goldens.CASES for each in goldens.read_case(name)["variants"]]
# Like Huginn's 5280, the hidden size is a multiple of 32 and not of 64.
HUGINNS_SHAPE = {"n_embd": 288, "n_heads": 3, "num_key_value_heads": 3, "head_dim": 96}
SHORT = {"max_model_len": 256}


def oracle_of(name):
    return raven if name in goldens.RAVENS else looped_llama


def write(name, folder, **changes):
    """Returns the tensors, and the oracle as a function of tensors and tokens."""
    folder.mkdir(exist_ok=True)
    goldens.write_case(name, folder, **changes)
    log_probs = functools.partial(oracle_of(name).log_probs, name, q.read_config(folder))
    return oracle.read_tensors(folder), log_probs


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_a_layer_at_a_time_gives_the_publishers_output(name, variant, tmp_path):
    tensors, log_probs = write(name, tmp_path, **goldens.read_case(name)["variants"][variant])
    stored = load_file(goldens.FOLDER / f"{name}.safetensors")
    tokens = stored["tokens"].long()
    assert distance(layer_by_layer(tmp_path, tokens[None]), stored[variant]) < goldens.FP32_LIMIT
    if variant == "default":  # the oracle of the tests below
        assert distance(log_probs(tensors, tokens), stored[variant]) < goldens.FP32_LIMIT


@pytest.mark.parametrize(("prelude", "coda"), [(2, 2), (0, 1), (1, 0)])
def test_huginn_with_its_random_state_and_other_parts(prelude, coda, tmp_path):
    changes = HUGINNS_SHAPE | {"n_layers_in_prelude": prelude, "n_layers_in_coda": coda}
    start = {"std": 0.08, "embed_scale": 8.0}
    tensors, log_probs = write("huginn", tmp_path, **changes, init_values=start)
    states = (initial_state(row, torch.arange(len(row)), 288, 0.64) for row in TOKENS)
    expected = torch.cat([log_probs(tensors, *each) for each in zip(TOKENS, states, strict=True)])
    assert distance(layer_by_layer(tmp_path), expected) < FP32_LIMIT


@torch.no_grad()
@pytest.mark.parametrize("name", goldens.CASES)
@pytest.mark.parametrize("walk", ["_keeping_hessians", "_keeping_states"])
def test_every_visit_feeds_the_statistics(name, walk, tmp_path, monkeypatch):
    tensors, log_probs = write(name, tmp_path)
    for either in ("_keeping_hessians", "_keeping_states"):
        monkeypatch.setattr(statistics, either, getattr(statistics, walk))
    seen = collections.defaultdict(list)
    for row in TOKENS:
        log_probs(tensors, row, on_linear=lambda path, x: seen[path].append(x))
    decoder, checked = open_decoder(tmp_path), set()
    for index, _, inputs in statistics.calibrated_layers(decoder, TOKENS, lambda: None):
        for module, each in {name: one for one in inputs for name in one.consumers}.items():
            path = decoder.layer_prefix(index).partition(".")[2] + module
            x = torch.cat(seen[path])
            assert each.tokens == len(x) == TOKENS.numel() * decoder.plan.visits.count(index)
            expected = x.T @ x / len(x)
            assert (each.hessian().cpu() - expected).norm() < 1e-4 * expected.norm()
            checked.add(path)
    assert checked == seen.keys() - {"lm_head", "adapter"}


@torch.no_grad()
@pytest.mark.parametrize(("passes", "keeps_states"), [(2, True), (32, False)])
def test_a_deep_loop_keeps_no_states_for_each_pass(passes, keeps_states, tmp_path):
    """Huginn's would take 43 GB. To make them, the loop runs before any layer is ready."""
    write("huginn", tmp_path, mean_recurrence=passes)
    visits_run = []
    layers = statistics.calibrated_layers(
        open_decoder(tmp_path), TOKENS, lambda: visits_run.append(1)
    )
    next(layers)
    assert len(visits_run) == (2 * passes - 1 if keeps_states else 1)


def quantized(name, format, tmp_path, **changes):
    """The oracle, the original's tensors, the quantized folder and the command's summary."""
    original, log_probs = write(name, tmp_path / "model", **changes)
    original.pop("freqs_cis", None)
    summary = tools.quantize(tmp_path / "model", tmp_path / "out", "--format", format)
    return log_probs, original, tmp_path / "out", summary


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[full] * n.startswith("retrofit")) for n in goldens.CASES]
)
def test_nvfp4_beats_plain_rounding_and_loads_on_loop_fp4(name, tmp_path):
    log_probs, original, out, summary = quantized(name, "nvfp4", tmp_path)
    config = open_decoder(tmp_path / "model").architecture.text
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(out)
    held_out = make_windows(built_in("held_out"), tokenizer, config)
    twins = (tools.twin_tensors(original, out), tools.plainly_rounded(original, out))
    expected, *others = (
        torch.cat([log_probs(tensors, row) for row in held_out]) for tensors in (original, *twins)
    )
    ours, plain = (tools.kl(expected, other) for other in others)
    assert ours < 0.8 * plain
    assert summary.endswith(f"vllm serve {out}\n")
    assert tools.printed(summary, "KL divergence") == pytest.approx(ours, rel=0.02, abs=6e-5)
    methods = [getattr(m, "quant_method", None) for m in load_model(out, **SHORT).modules()]
    layers = sum(type(method).__name__ == "Fp4LinearMethod" for method in set(methods))
    assert layers == 4 * config.num_hidden_layers


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("huginn", HUGINNS_SHAPE, "288 is no multiple of 64. Use --format nvfp4 or svdquant-int4."),
        ("huginn", {"injection_type": "add"}, "injection_type is 'add'"),
        ("nanbeige", {"loop_share_kv": True}, "loop_share_kv is True"),
        ("ouro", {"loop_settings": {"slices": [[0, 1]]}}, "Ouro has a loop of its own"),
    ],
)
def test_what_could_not_be_served_is_refused_before_the_work(name, changes, message, tmp_path):
    write(name, tmp_path / "model", **changes)
    result = tools.invoke(tmp_path / "model", tmp_path / "out", "--format", "awq")
    assert message in result.stderr
    assert "Calibrating" not in result.stderr
    assert not (tmp_path / "out").exists()


@engine
@pytest.mark.parametrize(
    ("name", "format", "changes", "args"),
    [
        pytest.param("huginn", "nvfp4", HUGINNS_SHAPE, {}, marks=pytest.mark.smoke),
        *(
            pytest.param(*case, marks=full)
            for case in [
                *((name, "nvfp4", {}, {}) for name in goldens.CASES if name != "huginn"),
                *(("huginn", format, HUGINNS_SHAPE, {}) for format in tools.FORMATS[:2]),
                ("ouro", "svdquant-int4", {}, {}),
                ("ouro", "awq", {}, {"hf_overrides": {"total_ut_steps": 2}}),
                ("nanbeige", "svdquant-int4", {}, {}),
                ("retrofit-llama", "awq", {}, {}),
                ("retrofit-olmo", "svdquant-int4", {}, {}),
                ("retrofit-llama", "nvfp4", {}, TWO_RANKS),
                ("retrofit-llama", "svdquant-int4", {}, TWO_RANKS),
            ]
        ),
    ],
)
def test_the_result_serves_and_matches_its_dense_twin(name, format, changes, args, tmp_path):
    _, original, out, _ = quantized(name, format, tmp_path, **changes)
    requests, config = unequal_prompts(50, 9), q.read_config(out) | args.get("hf_overrides", {})
    twin, unquantized = (
        oracle_of(name).answer(name, config, tensors, requests)
        for tensors in (tools.twin_tensors(original, out), original)
    )
    assert_match(run_engine(out, requests, **SHORT, **args).answers, twin)
    assert min(distances(unquantized, twin).values()) > 0.05  # so the original would not pass
