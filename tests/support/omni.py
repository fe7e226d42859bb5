"""A small Qwen3-Omni with redrawn weights, and transformers as the oracle for its speech."""

import functools
from typing import NamedTuple
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    PreTrainedTokenizerFast,
    Qwen3OmniMoeConfig,
    Qwen3OmniMoeForConditionalGeneration,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|system|>", "<|user|>", "<|assistant|>"),
    *("<tts_pad>", "<tts_bos>", "<tts_eos>", "<|audio|>", "<|image|>", "<|video|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|audio_start|>"),
]
IM_START, IM_END, SYSTEM, USER, ASSISTANT, TTS_PAD, TTS_BOS, TTS_EOS = range(256, 264)
AUDIO, IMAGE, VIDEO, VISION_START, VISION_END, AUDIO_START = range(264, 270)
CODEBOOK, END = 64, 166
VOICES = {"chelsie": 201, "ethan": 202, "aiden": 203}


@functools.cache
def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def turn(role, content):
    ids = encode(content) if isinstance(content, str) else content
    return [IM_START, role, *encode("\n"), *ids, IM_END, *encode("\n")]


def small_config():
    rope = {"rope_type": "default", "rope_theta": 1e6}
    stack = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    stack |= {"head_dim": 64, "intermediate_size": 128}
    experts = stack | {
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "num_experts_per_tok": 6,
        "norm_topk_prob": True,
        "rope_parameters": rope | {"mrope_section": [12, 10, 10], "interleaved": True},
    }
    media = {
        "audio_token_id": AUDIO,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": VISION_START,
        "audio_start_token_id": AUDIO_START,
    }
    return Qwen3OmniMoeConfig(
        thinker_config=media
        | {
            "text_config": experts | {"vocab_size": 320, "hidden_size": 96},
            "audio_config": {
                "encoder_layers": 1,
                "encoder_attention_heads": 2,
                "d_model": 32,
                "encoder_ffn_dim": 32,
                "downsample_hidden_size": 8,
                "output_dim": 96,
            },
            "vision_config": {
                "depth": 1,
                "num_heads": 2,
                "hidden_size": 32,
                "intermediate_size": 32,
                "out_hidden_size": 96,
                "deepstack_visual_indexes": [0],
                "num_position_embeddings": 16,
                "patch_size": 4,
            },
        },
        talker_config=media
        | {
            "text_config": experts
            | {
                "vocab_size": CODEBOOK + 1024,
                "hidden_size": 128,
                "shared_expert_intermediate_size": 128,
            },
            "code_predictor_config": stack
            | {
                "vocab_size": CODEBOOK,
                "hidden_size": 128,
                "num_code_groups": 16,
                "rope_parameters": rope,
            },
            "spatial_merge_size": 2,
            "num_code_groups": 16,
            "thinker_hidden_size": 96,
            "accept_hidden_layer": 1,
            "codec_pad_id": 164,
            "codec_bos_id": 165,
            "codec_eos_token_id": END,
            "codec_nothink_id": 171,
            "codec_think_bos_id": 172,
            "codec_think_eos_id": 173,
            "speaker_id": VOICES,
        },
        code2wav_config={
            "codebook_size": CODEBOOK,
            "num_quantizers": 16,
            "hidden_size": 32,
            "intermediate_size": 32,
            "decoder_dim": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "sliding_window": 12,
        },
        im_start_token_id=IM_START,
        im_end_token_id=IM_END,
        system_token_id=SYSTEM,
        user_token_id=USER,
        assistant_token_id=ASSISTANT,
        tts_pad_token_id=TTS_PAD,
        tts_bos_token_id=TTS_BOS,
        tts_eos_token_id=TTS_EOS,
    )


@torch.no_grad()
def redraw(model, generator=None):
    """As built, the experts are uninitialized, the router is zero and the audio is silent."""
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator, device=weight.device)
        if "norm" in name and name.endswith("weight"):
            values = 1 + 0.1 * values
        elif weight.dim() == 1:
            values *= 0.1
        elif "embed" not in name or "patch" in name:
            fan_in = weight.shape[-1] if "experts" in name else weight[0].numel()
            values *= fan_in**-0.5 * (0.5 if "decoder." in name else 1)
        weight.copy_(values.bfloat16())  # so that an engine in either dtype has the same weights
    return model


@functools.cache
def oracle():
    model = Qwen3OmniMoeForConditionalGeneration(small_config()).eval()
    redraw(model, torch.Generator().manual_seed(0))
    for layer in model.talker.model.layers:  # or a wrong voice or position would pass for rounding
        layer.self_attn.q_norm.weight.data *= 2
        layer.self_attn.o_proj.weight.data *= 8
    return model


def write_checkpoint(folder):
    oracle().save_pretrained(folder, max_shard_size="1MB")
    tokenizer().save_pretrained(folder)
    return folder


class Spoken(NamedTuple):
    rows: torch.Tensor  # the prompt's
    codes: torch.Tensor  # [frames, 16]
    audio: torch.Tensor
    first_logits: torch.Tensor  # [frames, vocabulary]
    other_logits: torch.Tensor  # [frames, 15, vocabulary]
    states: torch.Tensor  # [rows, hidden] after the backbone's first layer
    has_ended: bool
    context: dict  # what the Thinker hands over
    arguments: dict  # of `talker.generate`


def image_prompt():
    """Ids and inputs of a chat with an image of 2 x 3 tokens, between turns that are dropped."""
    image = [VISION_START, *[IMAGE] * 6, VISION_END, *encode("What?")]
    ids = [*turn(SYSTEM, "Be brief."), *turn(USER, image), *turn(ASSISTANT, "A cat.")]
    pixels = torch.randn(24, 3 * 2 * 4 * 4, generator=torch.Generator().manual_seed(1))
    inputs = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return [*ids, *turn(USER, "Sure?")], inputs


@torch.no_grad()
def say(text, turns, frames, voice="ethan", model=None, **options):
    """Has the Thinker reply to the ids in `turns` with `text`, and the Talker speak greedily."""
    model = model or oracle()
    talker, predictor = model.talker, model.talker.code_predictor
    prompt = torch.tensor([[*turns, IM_START, ASSISTANT, *encode("\n")]], device=model.device)
    reply = [*encode(text), IM_END]
    seen = {"first": [], "other": [], "states": [], "thinker": [], "positions": []}

    def keep(name, pick):
        return lambda module, inputs, output: seen[name].append(pick(inputs, output))

    thinker = model.thinker.get_decoder()
    hooks = [
        talker.codec_head.register_forward_hook(keep("first", lambda _, out: out[0, -1])),
        talker.model.layers[0].register_forward_hook(keep("states", lambda _, out: out[0])),
        thinker.layers[0].register_forward_hook(keep("thinker", lambda _, out: out[0].clone())),
        thinker.rotary_emb.register_forward_hook(keep("positions", lambda given, _: given[1])),
        *(h.register_forward_hook(keep("other", lambda _, o: o[0, -1])) for h in predictor.lm_head),
    ]
    with (
        mock.patch.object(talker, "generate", wraps=talker.generate) as generate,
        mock.patch.object(model.code2wav, "forward", wraps=model.code2wav.forward) as decode,
    ):
        _, audio = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            speaker=voice,
            thinker_do_sample=False,
            thinker_eos_token_id=IM_END,
            thinker_prefix_allowed_tokens_fn=lambda _, ids: [reply[len(ids) - prompt.shape[1]]],
            talker_do_sample=False,
            talker_max_new_tokens=frames + 1,  # it never completes its last frame
            **options,
        )
    for hook in hooks:
        hook.remove()
    rows, codes = generate.call_args.kwargs["inputs_embeds"][0], decode.call_args.args[0][0].T
    return Spoken(
        rows,
        codes,
        audio.view(-1),
        torch.stack(seen["first"][: len(codes)]),
        torch.stack(seen["other"]).view(len(codes), 15, -1),
        torch.cat(seen["states"])[: len(rows) + len(codes) - 1],
        len(codes) < frames,
        {
            "token_ids": prompt[0],
            "hidden_states": seen["thinker"][0],
            "positions": seen["positions"][0][-3:, 0],
        },
        generate.call_args.kwargs,
    )


def kept_scores(logits, seen, is_banned, temperature, top_k, top_p, penalty):
    """One row after transformers' processors, with -inf for the codes that cannot be drawn."""
    scores = RepetitionPenaltyLogitsProcessor(float(penalty))(seen[None], logits[None].float())
    if is_banned is not None:
        scores = scores.masked_fill(is_banned, -torch.inf)
    if not temperature:
        return torch.full_like(scores[0], -torch.inf).index_fill(0, scores.argmax(), 0)
    scores = TemperatureLogitsWarper(float(temperature))(seen, scores)
    scores = TopKLogitsWarper(top_k or len(logits))(seen, scores)
    lowest = scores[TopPLogitsWarper(top_p)(seen, scores).isfinite()].min()
    return scores.masked_fill(scores < lowest, -torch.inf)[0]  # it would split equal scores


@torch.no_grad()
def fed_back(codes, text, model=None):
    """The backbone's input after each frame."""
    model = model or oracle()
    talker, codes = model.talker, torch.as_tensor(codes)
    ids = [*encode(text)[1:], TTS_EOS, *[TTS_PAD] * len(codes)][: len(codes)]
    rows = talker.text_projection(model.thinker.get_input_embeddings()(codes.new_tensor(ids)))
    tables = [talker.model.codec_embedding, *talker.code_predictor.model.codec_embedding]
    return rows + sum(table(column) for table, column in zip(tables, codes.T, strict=True))
