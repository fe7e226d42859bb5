"""The published sizes of Qwen3-Omni's Talker and Code2Wav, beside a Thinker of almost none."""

from transformers import Qwen3OmniMoeConfig

from tests.support import omni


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
