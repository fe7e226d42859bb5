"""What `vllm-loop quantize` writes, in a real engine with no flag."""

import pydoc_data.topics
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.families.sensenova.test_drafts import MTP, assert_head
from tests.support import SMOLLM, goldens, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.engine import run_engine
from tests.support.requests import BF16_LIMIT, assert_match, distances, unequal_prompts
from tests.test_examples import run_example

pytestmark = pytest.mark.engine
full = pytest.mark.full


def quantized_golden(tmp_path, *args):
    """The original's tensors, and the quantized folder."""
    folder, out = goldens.write_case("release", tmp_path / "model"), tmp_path / "out"
    tools.quantize(folder, out, *args)
    return oracle.read_tensors(folder), out


@pytest.mark.parametrize(
    "format",
    [tools.FORMATS[0], *(pytest.param(name, marks=full) for name in tools.ALL_FORMATS[1:])],
)
def test_a_golden_case_stays_closer_than_plain_rounding(format, tmp_path):
    original, out = quantized_golden(tmp_path, "--format", format)
    written = oracle.read_tensors(out)
    kept = [name for name in original if ".mhc_" in name or ".visual." in name]
    assert len(kept) > 40
    for name in kept:
        torch.testing.assert_close(written[name], original[name], rtol=0, atol=0)

    requests = goldens.requests("release")
    twin, plain = (
        oracle.answer(oracle.sensenova(out, tensors(original, out)), requests, out)
        for tensors in (tools.twin_tensors, tools.plainly_rounded)
    )
    served = run_engine(out, requests).answers
    assert_match(served, twin)
    ours, plain = goldens.errors("release", *served), goldens.errors("release", *plain)
    print(ours, plain)
    assert all(ours[part] < plain[part] for part in plain)


@pytest.mark.parametrize(
    "format", ["awq", *(pytest.param(name, marks=full) for name in ("svdquant-int4", "nvfp4"))]
)
def test_an_adapter_of_the_original_fits(format, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    model = tools.write_model("llama", folder, num_hidden_layers=1)
    tools.quantize(folder, out, "--format", format)
    # With the original's norms, which are what the adapter was trained behind.
    twin = tools.twin_tensors(oracle.read_tensors(folder), out)
    twin = tools.with_tensors(model, {name: t for name, t in twin.items() if "_proj" in name})
    (request,) = unequal_prompts(40)
    without = oracle.answer(twin, [request])
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(twin, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = oracle.answer(adapted, [request])
    assert min(distances(without, expected).values()) > 3 * BF16_LIMIT
    args = {"enable_lora": True, "quantization": "loop_fp4" if format == "nvfp4" else None}
    run = run_engine(out, [replace(request, adapter=str(tmp_path / "adapter"))], **args)
    assert_match(run.answers, expected)


@full
@pytest.mark.parametrize("format", ["svdquant-int4", "nvfp4"])
def test_the_mtp_head_is_kept_and_drafts(format, tmp_path):
    original, out = quantized_golden(tmp_path, "--format", format)
    twin = oracle.sensenova(out, tools.twin_tensors(original, out))
    run = run_engine(out, unequal_prompts(20, decode_only=True), **MTP)
    assert_head(run.probed, twin, load_file(tmp_path / "model/mtp.safetensors"))


@full
@pytest.mark.parametrize(
    ("family", "format", "plan"),
    [
        ("llama", "svdquant-int4", {"slices": [[0, 3], [1, 3], [4, 6]]}),
        ("minicpm3", "svdquant-int4", None),
        ("llama", "nvfp4", {"slices": [[0, 3], [1, 3, 0.5], [4, 6]]}),
        ("minicpm3", "awq", None),
        ("minicpm3", "nvfp4", None),
        ("mistral", "svdquant-nvfp4", None),
        ("qwen2", "awq", None),
        ("qwen3", "svdquant-nvfp4", None),
        ("qwen3_5", "svdquant-int4", None),
        ("qwen3_5_text", "awq", None),
        ("gemma3", "svdquant-int4", None),
        ("gemma3_text", "awq", None),
        *((family, "svdquant-int4", None) for family in tools.RELATIVES),
    ],
)
def test_each_family_matches_its_dense_twin(family, format, plan, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    # Unlooped, Qwen2 is vLLM's own class, which does not follow this model's windows.
    changes = {"layer_types": ["full_attention"] * 6, "use_sliding_window": False}
    model = tools.write_model(family, folder, **changes if family == "qwen2" else {})
    if plan:
        q.update_config(folder, loop_settings=plan)
    tools.quantize(folder, out, "--format", format)
    twin_tensors = tools.twin_tensors(oracle.read_tensors(folder), out)
    q.replace_tensors(folder, {name: t.clone() for name, t in twin_tensors.items()})
    twin = type(model).from_pretrained(folder, dtype=torch.float32)
    requests = unequal_prompts(70, 9)
    expected = oracle.answer(oracle.copy_out(twin, plan) if plan else twin, requests)
    assert_match(run_engine(out, requests).answers, expected)


@torch.no_grad()
def smollms_loss(folder):
    """The KL divergences of the folder and of plain rounding, its dense twin, and the tokens."""
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prose = " ".join(pydoc_data.topics.topics["execmodel"].split())  # from Python's manual
    tokens = hf.AutoTokenizer.from_pretrained(SMOLLM)(prose, return_tensors="pt").input_ids
    tokens = tokens[:, :1024]
    original = dict(model.named_parameters())
    twins = [twin(original, folder) for twin in (tools.twin_tensors, tools.plainly_rounded)]
    expected, ours, plain = (
        tools.with_tensors(model, tensors)(tokens).logits[0].log_softmax(-1)
        for tensors in (original, *twins)
    )
    ours, plain = tools.kl(expected, ours), tools.kl(expected, plain)
    print(ours, plain)
    return ours, plain, tools.with_tensors(model, twins[0]), tokens


@full
@pytest.mark.hub
def test_smollm_chats_and_loses_far_less_than_plain_rounding(tmp_path):
    process = run_example("quantize_a_model.py", tmp_path)
    assert "Paris" in process.stdout, process.stderr[-4000:]
    print(process.stdout[-600:])

    ours, plain, *_ = smollms_loss(tmp_path)
    assert ours < 0.3 * plain
