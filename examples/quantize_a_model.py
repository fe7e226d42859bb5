"""Quantize SmolLM2 with the defaults, then chat with the result.

python examples/quantize_a_model.py OUT_DIR
"""

import subprocess
import sys

from vllm import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Why do leaves change colour in autumn?"]

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = sys.argv[1]
    command = ["vllm-loop", "quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", folder]
    subprocess.run(command, check=True)

    # The checkpoint needs no option. These three only save startup time and memory.
    llm = LLM(folder, enforce_eager=True, kv_cache_memory_bytes=1 << 30, gpu_memory_utilization=0.1)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for answer in llm.chat(chats, SamplingParams(temperature=0, max_tokens=48)):
        print(answer.outputs[0].text)
