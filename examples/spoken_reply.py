"""A spoken reply about an image: the Thinker writes it, and a Talker's server says it.

    VLLM_PLUGINS=vllm_loop_plugin vllm serve MODEL --config-format qwen3_omni_talker
    CUDA_VISIBLE_DEVICES=1 python examples/spoken_reply.py MODEL photo.jpg

The Thinker runs here, in transformers, and needs about 63 GB on a GPU of its own.
"""

import argparse
import base64
from typing import Any

import openai
import safetensors.torch
import torch
from transformers import AutoConfig, AutoProcessor, Qwen3OmniMoeThinkerForConditionalGeneration


def think(thinker: Any, inputs: Any, layer: int, **options: Any) -> tuple[torch.Tensor, str]:
    """Returns the reply's tokens, and a `context` with the Thinker's hidden states."""
    result = thinker.generate(
        **inputs, output_hidden_states=True, return_dict_in_generate=True, **options
    )
    prompt = inputs["input_ids"]
    positions, _ = thinker.get_rope_index(
        prompt, inputs["image_grid_thw"], attention_mask=inputs["attention_mask"]
    )
    tensors = {
        "token_ids": prompt[0],
        "hidden_states": result.hidden_states[0][layer][0],  # step 0 is the prefill
        "mask": prompt[0] == thinker.config.image_token_id,
        "positions": positions[:, 0],
    }
    file = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
    return result.sequences[0, prompt.shape[1] :], base64.b64encode(file).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--question", default="What is in this picture? Answer in one sentence.")
    parser.add_argument("--url", default="http://localhost:8000/v1")
    parser.add_argument("--output", default="reply.wav")
    args = parser.parse_args()

    config, processor = (c.from_pretrained(args.model) for c in (AutoConfig, AutoProcessor))
    thinker = Qwen3OmniMoeThinkerForConditionalGeneration.from_pretrained(args.model)
    thinker.to("cuda" if torch.cuda.is_available() else "cpu")
    content = [{"type": "image", "image": args.image}, {"type": "text", "text": args.question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(thinker.device, thinker.dtype)
    layer, end = config.talker_config.accept_hidden_layer, config.im_end_token_id
    tokens, context = think(thinker, inputs, layer, eos_token_id=end, max_new_tokens=256)
    reply = processor.decode(tokens, skip_special_tokens=True)
    print(reply)
    if tokens[-1] != end:
        raise SystemExit("The Thinker's reply was cut off. Ask for a shorter one with --question.")

    speech = openai.OpenAI(base_url=args.url, api_key="none").audio.speech.create(
        model=args.model,
        input=reply,
        voice="chelsie",
        response_format="wav",
        extra_body={"context": context},
    )
    speech.write_to_file(args.output)


if __name__ == "__main__":
    main()
