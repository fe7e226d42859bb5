"""What `register()` adds to a process that has imported vLLM: `python -m benchmarks.register`."""

import time

from vllm import LLM  # noqa: F401

from vllm_loop_plugin import register

if __name__ == "__main__":
    start = time.perf_counter()
    register()
    print(f"register() took {1000 * (time.perf_counter() - start):.0f} ms")
