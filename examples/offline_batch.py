"""Answer each line of a file: `python offline_batch.py MODEL questions.txt answers.jsonl`.

The plugin needs no import: vLLM finds it.
"""

import argparse
import json
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for LLM()")
    args = parser.parse_args()

    lines = args.questions.read_text(encoding="utf-8-sig").splitlines()
    questions = [line for line in lines if line.strip()]
    chats = [[{"role": "user", "content": question}] for question in questions]
    llm = LLM(args.model, **args.engine_args)
    outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=args.max_tokens))
    with args.answers.open("w", encoding="utf-8") as file:
        for question, output in zip(questions, outputs, strict=True):
            print(json.dumps({"question": question, "answer": output.outputs[0].text}), file=file)
