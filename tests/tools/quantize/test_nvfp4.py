"""`--format nvfp4` as others read it: transformers, and vLLM's own method."""

import pytest
import torch
import transformers as hf
from compressed_tensors.quantization import QuantizationConfig

from tests.support import SMOLLM, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.engine import run_engine
from tests.support.requests import FP32_LIMIT, assert_match, distance, unequal_prompts
from tests.tools.quantize.test_fine_tunes import write
from tests.tools.quantize.test_models import TOKENS, log_probs
from tests.tools.quantize.test_serving import smollms_loss

full = pytest.mark.full


def in_transformers(model_class, folder):
    """transformers dequantizes to BF16, at the first call."""
    model = model_class.from_pretrained(folder, dtype=torch.bfloat16)
    log_probs(model, TOKENS[:1, :2])
    return model


def quantized(family, tmp_path, **changes):
    """The model's class, a folder with the result's dense twin, and the result."""
    folder, out = tmp_path / "model", tmp_path / "out"
    if family in ("gemma3", "qwen3_5"):
        model = write(family, folder)
    else:
        model = tools.write_model(family, folder, num_hidden_layers=2, **changes)
    tools.quantize(folder, out, "--format", "nvfp4")
    twin = tools.twin_tensors(oracle.read_tensors(folder), out)
    q.replace_tensors(folder, {name: tensor.clone() for name, tensor in twin.items()})
    return type(model), folder, out


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # The MLP's last layer has no whole groups of 16, so it is not quantized.
        ("llama", {"attention_bias": True, "intermediate_size": 328, "tie_word_embeddings": True}),
        ("gemma3", {}),
        ("qwen3_5", {}),
        pytest.param("phi3", {}, marks=full),
    ],
)
def test_transformers_reads_exactly_the_dense_twin(family, changes, tmp_path):
    model_class, twin, out = quantized(family, tmp_path, **changes)
    got, expected = (in_transformers(model_class, folder) for folder in (out, twin))
    assert sum(hasattr(module, "quantization_scheme") for module in got.modules()) >= 8
    weights, expected_weights = got.state_dict(), expected.state_dict()
    assert [name for name, t in expected_weights.items() if not t.equal(weights[name])] == []
    assert distance(log_probs(got), log_probs(expected)) < FP32_LIMIT


@pytest.mark.engine
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    "args",
    [
        pytest.param({"quantization": "loop_fp4"}, id="loop_fp4"),
        # vLLM has no kernel for it on a CPU.
        pytest.param({"environment": {"VLLM_PLUGINS": ""}}, id="no-plugin", marks=pytest.mark.gpu),
    ],
)
@full
def test_an_ordinary_model_serves_and_matches_its_dense_twin(family, args, tmp_path):
    model_class, twin, out = quantized(family, tmp_path)
    requests = unequal_prompts(70, 9)
    expected = oracle.answer(model_class.from_pretrained(twin, dtype=torch.float32), requests)
    assert_match(run_engine(out, requests, **args).answers, expected)


def test_fused_layers_share_a_global_scale_and_the_inputs_stay_in_16_bits(tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    tools.write_model("llama", folder, num_hidden_layers=1)
    tensors = {name: t.clone() for name, t in oracle.read_tensors(folder).items()}
    for name in ("self_attn.k_proj", "mlp.up_proj"):
        tensors[f"model.layers.0.{name}.weight"] /= 16
    q.replace_tensors(folder, tensors)
    summary = tools.quantize(folder, out, "--format", "nvfp4")
    scales = {n.split(".")[-2]: t for n, t in oracle.read_tensors(out).items() if "global" in n}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"]
    assert scales["gate_proj"] == scales["up_proj"]
    assert summary.endswith(f"vllm serve {out} --quantization loop_fp4\n")
    assert tools.printed(summary, "Bits per weight") == 4.5
    config = QuantizationConfig.model_validate(q.read_config(out)["quantization_config"])
    assert [group.input_activations for group in config.config_groups.values()] == [None]


@full
@pytest.mark.hub
def test_smollm_loses_far_less_than_with_plain_nvfp4_and_transformers_agrees(tmp_path):
    assert tools.invoke(SMOLLM, tmp_path, "--format", "nvfp4").exit_code == 0
    ours, plain, twin, tokens = smollms_loss(tmp_path)
    assert ours < 0.6 * plain
    loaded = in_transformers(hf.AutoModelForCausalLM, tmp_path)
    torch.nn.Module.float(loaded)  # transformers' own method refuses a quantized model
    assert distance(log_probs(loaded, tokens), log_probs(twin, tokens)) < FP32_LIMIT
