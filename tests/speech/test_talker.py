"""The Talker in an engine against transformers: FP32 on a CPU, BF16 on a GPU."""

import functools
import random

import numpy as np
import pytest
import torch

import vllm_loop_plugin
from tests.support import HAS_GPU, omni
from tests.support.engine import metric
from tests.support.requests import BF16_LIMIT, FP32_LIMIT, assert_within, distance
from tests.support.talker_engine import on_talker
from vllm_loop_plugin.speech.kernels.sampling.reference import gumbel_noise

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("talker")]

LIMIT = BF16_LIMIT if HAS_GPU else FP32_LIMIT
# Prefills are split, and 12 requests do not fit the cache.
TIGHT = {
    "max_model_len": 128,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 32,
    "block_size": 32,
    "num_gpu_blocks_override": 13,
    "hf_overrides": {"capture_layers": [0, 1]},
}
REFERENCE = {"additional_config": {"vllm_loop_plugin": {"kernels": "reference"}}}
MODES = {
    "default": {},
    "eager": {"enforce_eager": True},
    "reference": REFERENCE,  # and compiled
    "tp2": {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"},
}
PAST_THE_END = [omni.END]


@functools.cache
def _cases():
    """Each name's request, and what transformers makes of it."""
    read = omni.turn(omni.USER, "Read this aloud.")
    two_turns = [*omni.turn(omni.USER, "Hi"), *omni.turn(omni.USER, "Où?")]
    ids, inputs = omni.image_prompt()
    text = omni.say("Hello there.", read, 18)
    image = omni.say("Yes.", ids, 8, "aiden", **inputs)
    projected = {"rows": text.rows[: len(read)]}
    unbanned = range(1, omni.CODEBOOK, 2)
    banned = [code for code in range(omni.CODEBOOK + 1024) if code not in [*unbanned[:3], omni.END]]
    ending = omni.say("Bye.", read, 30, talker_suppress_tokens=banned)
    assert ending.has_ended
    assert not text.has_ended
    return {
        "text": ({"input": "Hello there.", "max_frames": 18}, text),
        "projected": ({"input": "Hello there.", "max_frames": 18, "context": projected}, text),
        "image": (
            {"input": "Yes.", "voice": "Aiden", "max_frames": 8, "context": image.context},
            image,
        ),
        "one token": (
            {"input": "A", "voice": "nova", "user_turns": ["Hi", "Où?"], "max_frames": 4},
            omni.say("A", two_turns, 4, "chelsie"),
        ),
        "ending": ({"input": "Bye.", "banned_codes": banned[: omni.CODEBOOK - 3]}, ending),
    }


def _crowd():
    pick, generator = random.Random(0), torch.Generator().manual_seed(0)
    crowd = [
        {
            "input": "".join(pick.choices("abc def", k=pick.randint(0, 9))) + ".",
            "voice": pick.choice(list(omni.VOICES)),
            "user_turns": ["x" * pick.randint(7, 16)],
            "temperature": pick.choice([0.5, 0.9, 1.3]),
            "top_k": pick.choice([0, 5, 50]),
            "top_p": pick.choice([0.7, 1.0]),
            "repetition_penalty": pick.choice([1.0, 1.05, 2.0]),
            "banned_codes": [*pick.sample(range(omni.CODEBOOK), 20), omni.END],
            "greedy_predictor": pick.random() < 0.3,
            "seed": pick.getrandbits(64) - (1 << 63),
            "max_frames": pick.randint(8, 14),
        }
        for _ in range(24)
    ]
    for fields in crowd[1::3]:  # as after a picture, whose rows share few positions
        rows = len(omni.turn(omni.USER, *fields.pop("user_turns")))
        fields["context"] = {
            "rows": torch.randn(rows, 128, generator=generator),
            "positions": torch.randint(5, (3, rows), generator=generator),
        }
    return crowd


def staggered(llm, requests, forced=None):
    """One more request joins at each step."""
    from vllm.sampling_params import RequestOutputKind

    from vllm_loop_plugin.speech.api import offline

    engine, (prompter, _) = llm.llm_engine, offline.front_end_of(llm)
    scripts, outputs = [], []
    for index, fields in enumerate(requests):
        script = prompter.script(offline.SpeechRequest.parse(fields))
        (utterance,), frames = script.parts, script.frames_allowed(0)
        utterance.trace = str(index)
        utterance.forced_frames = forced[index].tolist() if forced else []
        request = utterance.as_request(prompter.speech, frames, RequestOutputKind.FINAL_ONLY)
        engine.add_request(str(index), *request)
        scripts.append(script)
        outputs += engine.step()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    outputs.sort(key=lambda output: int(output.request_id))
    return [offline.speech_of(llm, s, [output]) for s, output in zip(scripts, outputs, strict=True)]


def _preemptions(llm):
    return metric(llm, "num_preemptions")


def _work(requests, oracle_codes, llm):
    speak = functools.partial(vllm_loop_plugin.speak, llm, trace=True)
    greedy = [fields | {"temperature": 0} for fields in requests]
    ended = [torch.cat([codes, torch.full((1, 16), 0)]) for codes in oracle_codes]
    for codes in ended:
        codes[-1, 0] = omni.END
    results = {"free": speak(greedy), "forced": staggered(llm, greedy, ended)}
    results["silent"] = speak("Hm", banned_codes=list(range(omni.CODEBOOK)))
    results["parts"] = speak("One. Two. Three. Four.", banned_codes=list(range(omni.CODEBOOK)))
    results["nothing"] = speak([])
    with pytest.raises(Exception, match="writes speech") as refusal:
        llm.generate("Hi")
    results["refusal"] = str(refusal.value)
    results["unseeded"] = speak(["Hm"] * 2, max_frames=2, banned_codes=PAST_THE_END)
    solo = results["solo"] = [speak(fields)[0] for fields in _crowd()]
    for name, forced in [("crowd", None), ("forced crowd", [each.codes for each in solo])]:
        before = _preemptions(llm)
        results[name] = staggered(llm, _crowd(), forced)
        results[f"{name} preemptions"] = _preemptions(llm) - before
    return results


@pytest.fixture(
    scope="module",
    params=[
        "default",
        pytest.param("eager", marks=pytest.mark.gpu),
        pytest.param("reference", marks=[pytest.mark.gpu, pytest.mark.full]),
        pytest.param("tp2", marks=[pytest.mark.cpu, pytest.mark.full]),
    ],
)
def run(request, tmp_path_factory):
    folder = omni.write_checkpoint(tmp_path_factory.mktemp("omni"))
    requests, spoken = zip(*_cases().values(), strict=True)
    work = functools.partial(_work, requests, [each.codes for each in spoken])
    return on_talker(folder, work, **TIGHT, **MODES[request.param])


def _with_oracle(speeches):
    for (name, (_, spoken)), speech in zip(_cases().items(), speeches, strict=True):
        yield name, speech, spoken


def test_rows_states_logits_and_audio_given_the_oracles_codes(run):
    errors = {}
    for name, speech, spoken in _with_oracle(run["forced"]):
        assert np.array_equal(speech.codes, spoken.codes)
        for part, got, expected in [
            ("rows", speech.trace["layers.0"], spoken.rows),
            ("states", speech.trace["layers.1"], spoken.states),
            ("first logits", speech.trace["first_logits"], spoken.first_logits),
            ("other logits", speech.trace["other_logits"], spoken.other_logits),
        ]:
            errors[f"{name}: {part}"] = distance(got[: len(expected)], expected)
        errors[f"{name}: audio"] = distance(torch.tensor(speech.audio), spoken.audio)
    assert_within(errors, LIMIT)


@pytest.mark.cpu
def test_greedy_codes_equal_the_oracles(run):
    for _, speech, spoken in _with_oracle(run["free"]):
        assert np.array_equal(speech.codes, spoken.codes)
        assert speech.finish_reason == ("stop" if spoken.has_ended else "length")


def test_an_end_code_at_the_first_step_gives_no_audio(run):
    (speech,) = run["silent"]
    assert (speech.codes.shape, len(speech.audio), speech.finish_reason) == ((0, 16), 0, "stop")


def test_the_trace_of_a_split_text_has_every_part(run):
    (whole,), (split,) = run["silent"], run["parts"]
    lengths = {name: 2 * len(rows) for name, rows in whole.trace.items()}
    assert {name: len(rows) for name, rows in split.trace.items()} == lengths


def test_no_texts_give_no_speech_and_generate_says_where_to_go(run):
    assert run["nothing"] == []
    assert "vllm_loop_plugin.speak" in run["refusal"]


def test_requests_without_a_seed_differ(run):
    assert not np.array_equal(*(speech.codes for speech in run["unseeded"]))


def _redrawn(fields, speech):
    """The codes that transformers' processors and the seed's noise give for the run's logits."""
    marks = torch.zeros(omni.CODEBOOK + 1024, dtype=torch.bool)
    marks[omni.CODEBOOK :] = marks[fields["banned_codes"]] = True
    first = [fields[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")]
    rest = (0, 0, 1, 1) if fields["greedy_predictor"] else (1, 50, 0.8, 1)
    codes, nothing = np.zeros_like(speech.codes), torch.tensor([], dtype=torch.int64)
    for frame, codebook in np.ndindex(codes.shape):
        if codebook == 0:
            seen = torch.tensor(speech.codes[:frame, 0])
            scores = omni.kept_scores(speech.trace["first_logits"][frame], seen, marks, *first)
        else:
            logits = speech.trace["other_logits"][frame, codebook - 1]
            scores = omni.kept_scores(logits, nothing, None, *rest)
        number = torch.tensor([16 * frame + codebook])
        noise = gumbel_noise(torch.tensor([fields["seed"]]), number, len(scores))
        codes[frame, codebook] = (scores + noise[0]).argmax()
    return codes


def test_each_request_has_its_own_noise_and_settings_alone_and_in_a_crowd(run):
    assert run["crowd preemptions"] >= 3
    for fields, *speeches in zip(_crowd(), run["solo"], run["crowd"], strict=True):
        for speech in speeches:
            assert len(speech.codes) == fields["max_frames"]
            assert np.array_equal(speech.codes, _redrawn(fields, speech)), fields


def test_each_request_has_its_solo_logits_in_a_crowd(run):
    assert run["forced crowd preemptions"] >= 3
    errors = {
        f"{name} {index}": distance(crowded.trace[name], solo.trace[name])
        for index, (solo, crowded) in enumerate(zip(run["solo"], run["forced crowd"], strict=True))
        for name in ("first_logits", "other_logits")
    }
    assert_within(errors, LIMIT)


def test_a_preempted_request_gets_its_drawn_frames_back(run):
    """Forced frames come back with the request. Drawn ones must have been kept for it."""
    errors = {}
    for index, speech in enumerate(run["crowd"]):
        rows = speech.trace["layers.0"][1 - len(speech.codes) :]
        errors[index] = distance(rows, omni.fed_back(speech.codes[:-1], _crowd()[index]["input"]))
    assert_within(errors, LIMIT)


@pytest.mark.gpu
@pytest.mark.full
def test_fp8_moves_the_logits_by_about_a_tenth(tmp_path):
    fields, spoken = _cases()["text"]
    work = functools.partial(staggered, requests=[fields], forced=[spoken.codes])
    (speech,) = on_talker(omni.write_checkpoint(tmp_path), work, quantization="fp8")
    assert LIMIT < distance(speech.trace["other_logits"], spoken.other_logits) <= 0.2


@pytest.mark.gpu
@pytest.mark.full
def test_an_engine_that_vllm_sizes_by_itself(tmp_path):
    """As `vllm serve` starts it: with other warm-ups, and frame graphs for hundreds of requests."""
    sizes = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
    fields, spoken = _cases()["text"]
    work = functools.partial(staggered, requests=[fields], forced=[spoken.codes])
    folder = omni.write_checkpoint(tmp_path)
    (speech,) = on_talker(folder, work, **dict.fromkeys(sizes), gpu_memory_utilization=0.3)
    assert distance(speech.trace["other_logits"], spoken.other_logits) <= LIMIT
    assert distance(torch.tensor(speech.audio), spoken.audio) <= LIMIT
