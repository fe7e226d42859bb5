"""Sets up the process for a command that uses vLLM's code, but starts no engine."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def quietly_on_the_cpu() -> Iterator[None]:
    """Import vLLM only inside it, since vLLM chooses its platform once."""
    # The CPU platform works in every build of vLLM, and leaves a GPU to those who use it.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    logging.disable()  # The libraries' logs describe an engine that never starts.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)
