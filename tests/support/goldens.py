"""The cases of `tests/data/goldens`."""

import json

from safetensors.torch import load_file

from tests.support import ROOT
from tests.support.requests import Request, distance
from tests.support.sensenova_checkpoint import make_checkpoint

FOLDER = ROOT / "tests/data/goldens"
CASES = ("release", "preview", "four-streams")
IMAGE_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>What is this?"


def write_case(name, folder, **config_changes):
    case = json.loads((FOLDER / f"{name}.json").read_text())
    case["config"] |= config_changes
    make_checkpoint(case, folder)
    return folder


def requests(name):
    expected = load_file(FOLDER / f"{name}.safetensors")
    steps, forced = len(expected["decode"]), int(expected["forced_token"])
    return [Request(expected["prompt"].tolist(), steps, forced), Request(IMAGE_PROMPT, steps=1)]


def errors(name, text, image, rounded_like_the_file=False):
    expected = load_file(FOLDER / f"{name}.safetensors")
    prefill = text.prefill[expected["prefill_rows"]]
    got = {"prefill": prefill, "decode": text.decode, "image": image.decode}
    if rounded_like_the_file:
        got = {part: rows.to(expected[part].dtype) for part, rows in got.items()}
    return {part: distance(rows, expected[part]) for part, rows in got.items()}
