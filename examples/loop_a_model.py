"""Run layers 15 to 17 of an ordinary model twice, with no copy of their weights."""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        model_impl="vllm",  # without the plugin, stop instead of running unlooped
        hf_overrides={
            "architectures": ["LoopedForCausalLM"],
            "loop_settings": {"start": 15, "end": 18, "eval_count": 2},
        },
        # These three save startup time and memory. Remove them to serve at full speed.
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.1,
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=32))
    print(answer.outputs[0].text)
