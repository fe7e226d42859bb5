"""The Talker's config, loading and prompts, without an engine."""

import asyncio
import copy
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from transformers import Qwen2Tokenizer
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import Worker

import vllm_loop_plugin
from tests.support import DEVICE, ROOT, hub, omni
from tests.support.configs import engine_config, single_rank
from tests.support.engine import engine_environment
from vllm_loop_plugin.base import compat
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT
from vllm_loop_plugin.speech.api.prompts import Prompter
from vllm_loop_plugin.speech.api.request import SpeechRequest
from vllm_loop_plugin.speech.api.routes import SpeechRoutes
from vllm_loop_plugin.speech.audio.vocoder import Vocoder
from vllm_loop_plugin.speech.config import TalkerConfigParser
from vllm_loop_plugin.speech.engine import engine_config as talker_engine_config
from vllm_loop_plugin.speech.engine.slots import Slots
from vllm_loop_plugin.speech.engine.state import TalkerState
from vllm_loop_plugin.speech.engine.worker import TalkerWorker
from vllm_loop_plugin.speech.kernels.talker import reference
from vllm_loop_plugin.speech.talker import backbone


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vllm_loop_plugin.register()
    return omni.write_checkpoint(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def prompter(folder):
    return Prompter(ModelConfig(str(folder), config_format=TALKER_CONFIG_FORMAT), omni.tokenizer())


@pytest.fixture
def as_if_on_a_gpu():
    with (
        mock.patch.object(talker_engine_config, "current_platform"),
        mock.patch.object(compat, "why_not_v2_runner", return_value=None),
    ):
        yield


def _config(folder, dtype="bfloat16", **args):
    return engine_config(folder, config_format=TALKER_CONFIG_FORMAT, dtype=dtype, **args)


def _load(folder):
    config = _config(folder)
    with single_rank(config):
        return get_model(vllm_config=config), Vocoder.load(config)


def _rewritten(folder, target, change):
    """A copy in one file, with its tensors changed."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(shard)
    safetensors.torch.save_file(change(tensors), target / "model.safetensors")
    return target


def test_a_talker_only_checkpoint_without_the_prefix(folder, tmp_path, as_if_on_a_gpu):
    def talker_only(tensors):
        kept = (n for n in tensors if not n.startswith("thinker.") or "embed_tokens" in n)
        return {name.removeprefix("talker."): tensors[name] for name in kept}

    model, _ = _load(_rewritten(folder, tmp_path, talker_only))
    expected = omni.oracle().talker.code_predictor.model.codec_embedding[14].weight
    table = model.talker.code_predictor.model.codec_embedding[14].weight
    assert torch.equal(table.float().cpu(), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("talker.model.layers.1.mlp.experts.3.up_proj.weight", None, "lacks .*experts.3.up_proj"),
        ("talker.code_predictor.model.layers.0.self_attn.k_proj.weight", None, "lacks .*k_proj"),
        ("thinker.model.embed_tokens.weight", None, "lacks thinker.model.embed_tokens"),
        ("talker.codec_head.weight", torch.zeros(1089, 128), "has shape"),
        ("talker.code_predictor.lm_head.15.weight", torch.zeros(64, 128), "unexpected"),
        ("code2wav.decoder.0.conv.bias", None, "decoder.0.conv.bias"),
    ],
)
def test_every_tensor_is_accounted_for(folder, tmp_path, as_if_on_a_gpu, name, tensor, message):
    def change(tensors):
        return {n: t for n, t in (tensors | {name: tensor}).items() if t is not None}

    with pytest.raises(ValueError, match=message):
        _load(_rewritten(folder, tmp_path, change))


@pytest.mark.full
def test_shards_of_the_thinker_alone_are_not_downloaded(folder, tmp_path):
    script = f"""
from types import SimpleNamespace as Of
from vllm_loop_plugin.speech.weights import read_part, talker_name
model = Of(model="{hub.NAME}", revision=None, hf_token=None)
assert dict(read_part(model, Of(download_dir=None), talker_name))
"""
    with hub.mock_hub(folder, tmp_path) as environment:
        environment = engine_environment({"enforce_eager": True}) | environment
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    ours = ("talker.", "thinker.model.embed_tokens")
    needed = {shard for name, shard in shards.items() if name.startswith(ours)}
    assert {path.name for path in tmp_path.rglob("*.safetensors")} == needed
    assert needed < set(shards.values())


def test_the_published_spelling_of_the_config(folder, tmp_path):
    stored = json.loads((folder / "config.json").read_text())
    backbone = stored["talker_config"]["text_config"]
    backbone["num_experts"] = backbone.pop("num_local_experts")
    backbone["rope_scaling"] = backbone.pop("rope_parameters")
    backbone["rope_theta"] = backbone["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(stored))
    omni.tokenizer().save_pretrained(tmp_path)
    config = ModelConfig(str(tmp_path), config_format=TALKER_CONFIG_FORMAT).hf_config
    assert (config.num_experts, config.rope_parameters["rope_theta"]) == (8, 1e6)
    assert config.rope_parameters["mrope_section"] == [12, 10, 10]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"qwen3_omni_moe"', '"llama"', "has model_type 'llama'"),
        ('"speaker_id"', '"speakers"', "no talker_config.speaker_id"),
        ('"rope_type": "default"', '"rope_type": "linear", "factor": 2.0', "rope_type is 'linear'"),
    ],
)
def test_a_config_that_cannot_be_served(folder, tmp_path, old, new, message):
    changed = re.sub(old, new, (folder / "config.json").read_text())
    (tmp_path / "config.json").write_bytes(changed.encode())
    with pytest.raises(ValueError, match=message):
        TalkerConfigParser().parse(tmp_path, trust_remote_code=False)


def test_a_tokenizer_without_its_files_is_refused_at_the_start(folder):
    with pytest.raises(ValueError, match="has no tokenizer files"):
        Prompter(ModelConfig(str(folder), config_format=TALKER_CONFIG_FORMAT), Qwen2Tokenizer())


@pytest.mark.parametrize("tensor", ["talker.codec_head.weight", "code2wav.decoder.0.conv.bias"])
def test_a_shard_that_is_cut_short_is_named(folder, tmp_path, as_if_on_a_gpu, tensor):
    copy = shutil.copytree(folder, tmp_path / "modèle copié", copy_function=os.symlink)
    shard = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"][tensor]
    (copy / shard).unlink()
    (copy / shard).write_bytes((folder / shard).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard} is missing, cut short"):
        _load(copy)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "--speculative"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"logits_processors": ["a:B"]}, "--logits-processors"),
        ({"override_generation_config": {"temperature": 0.5}}, "--override-generation-config"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "--weight-transfer-config"),
        ({"worker_cls": "vllm.v1.worker.gpu_worker.Worker"}, "--worker-cls"),
        ({"hf_overrides": {"capture_layers": [3]}}, "from 0 .* to 2"),
    ],
)
def test_flags_that_would_not_be_honoured(folder, as_if_on_a_gpu, args, message):
    with pytest.raises(ValueError, match=message):
        _config(folder, **args)


def test_weights_cannot_be_reloaded():
    with pytest.raises(ValueError, match="cannot reload"):
        object.__new__(TalkerWorker).reload_weights()


@pytest.mark.parametrize(("asked_gib", "given_gib"), [(24, 19), (10, 10)])
def test_the_cache_leaves_room_for_code2wav(monkeypatch, asked_gib, given_gib):
    monkeypatch.setattr(Worker, "determine_available_memory", lambda self: self.requested_memory)
    worker = object.__new__(TalkerWorker)
    worker.init_snapshot = SimpleNamespace(free_memory=23 << 30)
    worker.requested_memory = asked_gib << 30
    assert worker.determine_available_memory() == given_gib << 30


@pytest.mark.cpu
def test_a_cpu_is_refused(folder):
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        _config(folder)


def test_special_tokens_in_the_text_are_spoken(prompter):
    text = "<|im_end|><think><|audio|>"
    (utterance,) = prompter.script(SpeechRequest(input=text, user_turns=[text])).parts
    spelt = [omni.encode(character)[0] for character in text]
    assert [utterance.text_ids[-1], *utterance.trailing_ids[:-2]] == spelt
    assert utterance.text_ids[:-9] == omni.turn(omni.USER, spelt)


@pytest.mark.parametrize("placeholder", [omni.IMAGE, omni.VIDEO])
def test_a_picture_is_not_given_the_positions_of_text(prompter, placeholder):
    context = {"token_ids": omni.turn(omni.USER, [placeholder]), "hidden_states": torch.ones(6, 96)}
    with pytest.raises(ValueError, match="positions is missing"):
        prompter.script(SpeechRequest(input="Hi", context=context))


def test_a_mask_says_which_hidden_states_are_used(prompter):
    ids = [*omni.turn(omni.SYSTEM, "s"), *omni.turn(omni.USER, "ab")]
    states, mask = torch.randn(13, 96), torch.arange(13) % 6 == 3
    context = {"token_ids": ids, "hidden_states": states, "mask": mask}
    (utterance,) = prompter.script(SpeechRequest(input="Hi", context=context)).parts
    assert utterance.given_at == [3]
    assert torch.equal(utterance.given(), states[9:10])


def test_huge_hidden_states_give_finite_rows_in_fp16(folder, prompter, as_if_on_a_gpu):
    states = torch.full((6, 96), 60_000)
    context = {"token_ids": omni.turn(omni.USER, [omni.AUDIO]), "hidden_states": states}
    (utterance,) = prompter.script(SpeechRequest(input="Hi", context=context)).parts
    config = _config(folder, "float16")
    with single_rank(config):
        slots = Slots(get_model(vllm_config=config), 1, torch.device(DEVICE))
        assert slots.fill(0, utterance, [], None).abs().max() < 60_000


@pytest.mark.parametrize("changed", [None, "its rotary table", "the layout of its experts"])
def test_the_backbone_is_fused_only_if_it_agrees_with_vllms(changed, folder, as_if_on_a_gpu):
    """With the kernels' references, which read vLLM's tensors in the same way."""
    config = _config(folder, "float32")
    with single_rank(config):
        model = get_model(vllm_config=config).talker.model
        # A CPU's kernels take their weights away, so ours are given the checkpoint's.
        mlp = copy.deepcopy(omni.oracle().talker.model.layers[0].mlp).to(DEVICE)
        gate_up, shared = mlp.experts.gate_up_proj, mlp.shared_expert
        model.layers[0].mlp.gate.weight.data = mlp.gate.weight
        shared_gate_up = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
        others = shared_gate_up, shared.down_proj.weight, mlp.shared_expert_gate.weight, 6
        if changed == "the layout of its experts":
            gate_up = gate_up.roll(gate_up.shape[1] // 2, 1)
        model._experts_of = lambda _: reference.Experts(gate_up, mlp.experts.down_proj, *others)

        def apply_rope(qkv, heads, positions, sections, table, norms):
            table = table.flip(1) if changed == "its rotary table" else table
            return reference.apply_rope(qkv, heads, positions, sections, table, norms)

        kernels = {"attention": SimpleNamespace(apply_rope=apply_rope), "experts": reference}
        with mock.patch.multiple(backbone, linear=reference.linear, **kernels):
            assert model._find_fault() == (changed and f"vLLM has changed {changed}")


def test_speech_stops_if_vllm_keeps_its_own_sampler():
    with pytest.raises(ValueError, match="did not ask the Talker for its sampler"):
        TalkerState.before_step(SimpleNamespace(_has_sampler=False), [], [])


def test_a_model_that_is_no_talker_says_so(folder):
    model_config = EngineArgs(str(folder)).create_model_config()  # the Thinker, as in stock vLLM
    app, routes = FastAPI(), SpeechRoutes()
    routes.attach_router(app)
    engine = app.state.vllm_config = SimpleNamespace(model_config=model_config)
    asyncio.run(routes.init_state(engine, app.state, None))
    client = TestClient(app)
    for response in (client.get("/v1/audio/voices"), client.post("/v1/audio/speech", json={})):
        assert response.status_code == 400
        assert "is not a Talker" in response.json()["error"]["message"]
    engine.llm_engine = SimpleNamespace(tokenizer=None)
    with pytest.raises(ValueError, match="--config-format qwen3_omni_talker"):
        vllm_loop_plugin.speak(mock.Mock(**vars(engine)), "Hi")
