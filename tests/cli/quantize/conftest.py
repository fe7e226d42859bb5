"""A small model to quantize, and a check of refusals."""

import pytest

from tests.cli.quantize.support import SMALL
from tests.support import families
from tests.support import quantizer as tools
from vllm_loop_plugin.tools.quantize import pipeline


@pytest.fixture
def model(tmp_path):
    families.write_model("llama", tmp_path / "model", **SMALL)
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refused(model, out, monkeypatch):
    """Checks a refusal: before the long work, with a message, and leaving nothing."""
    monkeypatch.setattr(pipeline, "calibrated_layers", lambda *_: pytest.fail("too late"))

    def check(message, *args, source=model):
        before = sorted(out.parent.rglob("*"))
        result = tools.invoke(source, out, *args)
        assert result.exit_code == 1
        assert message in result.stderr
        assert sorted(out.parent.rglob("*")) == before

    return check
