"""The published sizes of Qwen3-Omni's Talker and Code2Wav, beside a Thinker of almost none."""

from typing import Any

import torch
from transformers import Qwen3OmniMoeConfig

from tests.support import omni

END_CODE = 2150


def full_config() -> Qwen3OmniMoeConfig:
    config = omni.small_config().to_dict()
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"] |= {"vocab_size": 152064, "hidden_size": 2048}
    stack = {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128}
    talker["text_config"] |= stack | {
        "vocab_size": 3072,
        "num_hidden_layers": 20,
        "num_key_value_heads": 2,
        "intermediate_size": 2048,
        "num_local_experts": 128,
        "num_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 384,
        "shared_expert_intermediate_size": 768,
        "max_position_embeddings": 65536,
    }
    talker["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
    talker["code_predictor_config"] |= stack | {
        "vocab_size": 2048,
        "num_hidden_layers": 5,
        "num_key_value_heads": 8,
        "intermediate_size": 3072,
        "layer_types": None,
    }
    codes = ("pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id")
    talker |= {f"codec_{code}": talker[f"codec_{code}"] + 1984 for code in codes}
    talker["speaker_id"] = {"chelsie": 2301, "ethan": 2302, "aiden": 2303}
    talker["thinker_hidden_size"] = 2048
    config["code2wav_config"] = {
        "codebook_size": 2048,
        "num_quantizers": 16,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "decoder_dim": 1536,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "sliding_window": 72,
    }
    return Qwen3OmniMoeConfig.from_dict(config)


def logits_given(text: str, codes: list[list[int]], llm: Any) -> Any:
    """The `Speech`, with its trace, of an engine that is made to take `codes`."""
    from vllm_loop_plugin.serving import offline

    prompter, _ = offline.parts_of(llm)
    utterance, _ = prompter.prompt(offline.SpeechRequest(input=text))
    utterance.forced_frames = codes
    return offline.speak_prompts(llm, [(utterance, len(codes))], trace=True)[0]


@torch.no_grad()
def logits_in_transformers(model: Any, text: str, spoken: omni.Spoken) -> dict[str, torch.Tensor]:
    """Given the codes of `spoken`, in the model's dtype."""
    talker, predictor, codes = model.talker, model.talker.code_predictor, spoken.codes
    rows = torch.cat([spoken.rows.to(model.dtype), omni.fed_back(codes[:-1], text, model)])
    hidden = talker.model(inputs_embeds=rows[None]).last_hidden_state[0, -len(codes) :]
    tables = [talker.model.codec_embedding, *predictor.model.codec_embedding[:-1]]
    inputs = torch.stack([hidden, *(table(codes[:, n]) for n, table in enumerate(tables))], 1)
    outputs = predictor.model(inputs_embeds=inputs).last_hidden_state
    others = [head(outputs[:, n]) for n, head in enumerate(predictor.lm_head, 1)]
    return {"first_logits": talker.codec_head(hidden), "other_logits": torch.stack(others, 1)}
