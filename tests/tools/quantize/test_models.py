"""The quantizer's own forward pass and its results, against transformers."""

import functools

import pytest
import torch
import transformers as hf

from tests.support import DEVICE, families, goldens, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.requests import FP32_LIMIT, distance
from vllm_loop_plugin.tools.folders.source import Source
from vllm_loop_plugin.tools.quantize.architecture import ORDINARY_TYPES, Architecture
from vllm_loop_plugin.tools.quantize.calibration.built_in import built_in
from vllm_loop_plugin.tools.quantize.calibration.windows import load_tokenizer, make_windows
from vllm_loop_plugin.tools.quantize.decoder import Decoder
from vllm_loop_plugin.tools.quantize.inventory import use_published_names
from vllm_loop_plugin.tools.quantize.statistics import calibrated_layers

TOKENS = torch.randint(0, 256, (3, 70), generator=torch.Generator().manual_seed(0))
SLICES = {"slices": [[0, 3], [1, 3, 0.5], [4, 6], [0, 1]]}  # layer 3 is skipped


def open_decoder(folder):
    source = Source(str(folder))
    architecture = Architecture.of(source)
    use_published_names(source, architecture)
    return Decoder(source, architecture, torch.device(DEVICE))


@torch.no_grad()
def log_probs(model, tokens=TOKENS):
    return model(tokens, use_cache=False).logits.flatten(0, 1).log_softmax(-1)


@torch.no_grad()
def layer_by_layer(folder, tokens=TOKENS):
    decoder = open_decoder(folder)
    states = decoder.embed(tokens)
    for visit in decoder.visits:
        decoder.run(decoder.layer(visit.layer), visit, states)
    return decoder.logits(decoder.outputs(states)).log_softmax(-1).cpu()


@pytest.mark.parametrize("family", ORDINARY_TYPES)
def test_a_layer_at_a_time_gives_the_whole_models_output(family, tmp_path):
    model = tools.write_model(family, tmp_path)
    # These scale their embedding in the stored dtype, as they do when served.
    limit = 0.01 if family.startswith(("gemma3", "minicpm3")) else FP32_LIMIT
    assert distance(layer_by_layer(tmp_path), log_probs(model)) < limit


def test_minicpm3_as_published_has_no_rotary_factor(tmp_path):
    model = families.write_model("minicpm3", tmp_path, num_hidden_layers=1)
    rope = {key: value for key, value in model.config.rope_parameters.items() if key != "factor"}
    q.update_config(tmp_path, rope_parameters=None, rope_scaling=rope)
    assert distance(layer_by_layer(tmp_path), log_probs(model)) < 0.01


@pytest.mark.parametrize("case", goldens.CASES)
def test_sensenova_runs_with_its_loop_and_routers(case, tmp_path):
    goldens.write_case(case, tmp_path)
    expected = log_probs(oracle.sensenova(tmp_path))
    assert distance(layer_by_layer(tmp_path), expected) < FP32_LIMIT


@torch.no_grad()
def inputs_by_visit(model, layers):
    """For each visit, each linear module's inputs [tokens, K] by name."""
    seen = [{} for _ in layers]

    def keep(visit, name, module, args):
        seen[visit][name.removeprefix("layer.")] = args[0].flatten(0, -2)

    for visit, layer in enumerate(layers):
        for name, module in layer.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(functools.partial(keep, visit, name))
    log_probs(model)
    return seen


@torch.no_grad()
def assert_statistics(folder, inputs_by_stored_layer):
    for index, _, inputs in calibrated_layers(open_decoder(folder), TOKENS, lambda: None):
        visits = inputs_by_stored_layer[index]
        assert sorted(name for each in inputs for name in each.consumers) == sorted(visits[0])
        for each in inputs:
            for name in each.consumers:
                hessians = [v[name].T @ v[name] / TOKENS.numel() for v in visits]
                mean = sum(hessians) / len(visits)
                assert (each.hessian().cpu() - mean).norm() < 1e-3 * mean.norm()
                # No one visit would pass.
                assert len(visits) == 1 or all(
                    (h - mean).norm() > 0.02 * mean.norm() for h in hessians
                )


def by_stored_layer(seen, visits):
    return {i: [s for s, layer in zip(seen, visits, strict=True) if layer == i] for i in visits}


@pytest.mark.parametrize("case", ["release", "four-streams"])
def test_every_visit_of_sensenova_feeds_the_statistics(case, tmp_path):
    model = oracle.sensenova(goldens.write_case(case, tmp_path))
    visits = oracle.visits_of(q.read_config(tmp_path)["loop_settings"], 8)
    expected = by_stored_layer(inputs_by_visit(model, model.model.language_model.layers), visits)
    assert len(expected[3]) == {"release": 2, "four-streams": 3}[case]
    assert_statistics(tmp_path, expected)


def test_slices_feed_the_statistics_and_a_skipped_layer_sees_the_plain_model(tmp_path):
    model = families.write_model("llama", tmp_path)
    q.update_config(tmp_path, loop_settings=SLICES)
    looped = oracle.copy_out(model, SLICES)
    seen = inputs_by_visit(looped, looped.model.layers)
    expected = by_stored_layer(seen, oracle.visits_of(SLICES, 6))
    expected[3] = [inputs_by_visit(model, model.model.layers)[3]]
    assert_statistics(tmp_path, expected)


_TWO = {"num_hidden_layers": 2}
_CASES = {
    "llama": _TWO | {"attention_bias": True, "mlp_bias": True, "intermediate_size": 328},
    "qwen3_5_text": _TWO | {"layer_types": ["linear_attention", "full_attention"]},
    "minicpm3": _TWO | {"num_attention_heads": 4, "num_key_value_heads": 4},
    "gemma3_text": _TWO | {"layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize(
    ("family", "format"),
    [*(("llama", f) for f in tools.FORMATS[:2]), *((f, "awq") for f in _CASES)],
)
def test_the_result_beats_plain_rounding_and_the_summary_is_true(family, format, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    model = families.write_model(family, folder, **_CASES[family])
    summary = tools.quantize(folder, out, "--format", format)
    original = oracle.read_tensors(folder)
    config = hf.AutoConfig.from_pretrained(folder)
    held_out = make_windows(built_in("held_out"), load_tokenizer(folder, config), config)
    expected = log_probs(model, held_out)
    ours, plain = (
        tools.kl(expected, log_probs(tools.with_tensors(model, twin(original, out)), held_out))
        for twin in (tools.twin_tensors, tools.plainly_rounded)
    )
    assert ours < 0.7 * plain
    assert tools.printed(summary, "KL divergence") == pytest.approx(ours, rel=0.02, abs=6e-5)
    size = (out / "model.safetensors").stat().st_size / 1e6
    assert tools.printed(summary, "Size") == pytest.approx(size, abs=0.07)
    if format == "svdquant-int4":
        shapes = [(512, 256), (256, 256), (656, 256), (256, 328)]
        bits = sum(4 * n * k + 16 * (n * -(-k // 64) + k + 32 * (n + k)) for n, k in shapes)
        weights = sum(n * k for n, k in shapes)
        assert tools.printed(summary, "Bits per weight") == round(bits / weights, 2)
