"""The oracle: transformers in FP32, with a plan's layers copied out. It uses no plugin code."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from tests.support import HAS_GPU
from tests.support.requests import LogProbs, sample_image


def visits_of(settings, num_layers):
    if "slices" in settings:
        return [layer for start, end, *_ in settings["slices"] for layer in range(start, end)]
    layers, start, end = list(range(num_layers)), settings["start"], settings["end"]
    return layers[:start] + layers[start:end] * settings["eval_count"] + layers[end:]


def scales_of(settings, num_layers):
    """One for each visit."""
    if "slices" in settings:
        return [(*s, 1)[2] for s in settings["slices"] for _ in range(s[0], s[1])]
    repeats = (settings["end"] - settings["start"]) * (settings["eval_count"] - 1)
    return (
        [1] * settings["end"]
        + [settings.get("scale", 1)] * repeats
        + [1] * (num_layers - settings["end"])
    )


_LAST_PRODUCTS = "o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|output_linear"


def scale_weights(layer, scale):
    """As mergekit does, but in a layer with norms after its projections, on those norms."""
    names = dict(layer.named_parameters())
    last = rf"({_LAST_PRODUCTS})(\.weight|\.bias|_bias)?$"
    if "post_feedforward_layernorm.weight" in names:
        last = "post_(attention|feedforward)_layernorm"
    elif "post_mlp_layernorm.weight" in names:
        last = "post_(self_attn|mlp)_layernorm"
    offset = int("Gemma" in type(layer).__name__)  # its norms multiply by 1 + weight
    for name in filter(re.compile(last).search, names):
        names[name].data = (names[name].data + offset) * scale - offset


def copy_out_config(config, visits):
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if text.model_type == "minicpm3":  # its residuals are divided by the root of the depth
        text.scale_depth *= (len(visits) / text.num_hidden_layers) ** 0.5
    for key in ("layer_types", "layers_block_type", "no_rope_layers"):
        if kinds := vars(text).get(key):
            setattr(text, key, [kinds[layer] for layer in visits])
    if text.num_hidden_layers != len(visits):  # Nemotron-H counts its list
        text.num_hidden_layers = len(visits)
    return config


def copy_out_tensors(tensors, visits):
    copied = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(
            r"((?:.*model|.*decoder|gpt_neox)\.layers\.|transformer\.h\.)(\d+)(\..*)", name
        )
        if match is None:
            copied[name] = tensor
            continue
        for visit, layer in enumerate(visits):
            if layer == int(match[2]):
                copied[f"{match[1]}{visit}{match[3]}"] = tensor.clone()
    return copied


def copy_out(model, settings):
    """What merging a model with itself gives."""
    num_layers = model.config.get_text_config().num_hidden_layers
    visits = visits_of(settings, num_layers)
    twin = type(model)(copy_out_config(model.config, visits))
    if hasattr(model.config, "first_k_dense_replace"):  # no config puts a dense layer after experts
        twin.model.layers = nn.ModuleList(copy.deepcopy(model.model.layers[i]) for i in visits)
    twin.load_state_dict(copy_out_tensors(model.state_dict(), visits))
    for visit, scale in enumerate(scales_of(settings, num_layers)):
        if scale != 1:
            name = rf"((.*model|.*decoder|gpt_neox)\.layers|transformer\.h)\.{visit}"
            (layer,) = (m for path, m in twin.named_modules() if re.fullmatch(name, path))
            scale_weights(layer, scale)
    return twin.float().eval()


class _RoutedVisit(nn.Module):
    """The routed residual, straight from its formulas."""

    def __init__(self, layer, routers, mhc, collapses):
        super().__init__()
        self.layer, self.mhc, self.collapses = layer, mhc, collapses
        for name in ("mhc_attn.weight", "mhc_attn.bias", "mhc_ffn.weight", "mhc_ffn.bias"):
            self.register_buffer(name.replace(".", "_"), routers[name], persistent=False)

    def forward(self, state, position_embeddings, attention_mask=None, **_):
        def mixer(x):
            if hasattr(self.layer, "linear_attn"):
                return self.layer.linear_attn(x)
            return self.layer.self_attn(x, position_embeddings, attention_mask)[0]

        if state.dim() == 3:
            state = torch.stack([state] * self.mhc["streams"], dim=2)
        state = self.sublayer(state, "mhc_attn", self.layer.input_layernorm, mixer)
        state = self.sublayer(state, "mhc_ffn", self.layer.post_attention_layernorm, self.layer.mlp)
        return state.mean(2) if self.collapses else state

    def sublayer(self, state, router, norm, function):
        s = self.mhc["streams"]
        x = nn.functional.rms_norm(state.flatten(2), [state.shape[3] * s], eps=1e-6)
        z = x @ self.get_buffer(f"{router}_weight").T + self.get_buffer(f"{router}_bias")
        read = torch.einsum("btj,btjh->bth", z[..., :s].sigmoid(), state)
        update = function(norm(read * self.mhc.get("pre_scale", 1.0)))
        if not self.mhc["fixed_identity"]:
            mix = z[..., 2 * s :].unflatten(-1, (s, s)).double().exp()
            for _ in range(self.mhc["iterations"]):
                mix = mix / mix.sum(-1, keepdim=True)
                mix = mix / mix.sum(-2, keepdim=True)
            state = torch.einsum("btij,btjh->btih", mix.float(), state)
        return state + torch.einsum("bti,bth->btih", 2 * z[..., s : 2 * s].sigmoid(), update)


def read_tensors(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def sensenova(folder, tensors=None, **overrides):
    config = json.loads((folder / "config.json").read_text()) | overrides
    tensors = {name: t.float() for name, t in (tensors or read_tensors(folder)).items()}
    plain = {key: value for key, value in config.items() if key.endswith(("_config", "_id"))}
    plain.pop("quantization_config", None)
    plain["text_config"] = plain["text_config"] | {"dtype": "float32"}
    model = transformers.Qwen3_5ForConditionalGeneration(transformers.Qwen3_5Config(**plain))
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    twin = copy_out(model, config["loop_settings"])
    layers, mhc = twin.model.language_model.layers, config.get("mhc")
    visits = visits_of(config["loop_settings"], config["text_config"]["num_hidden_layers"])
    for visit, layer in enumerate(visits):
        if mhc and mhc["start"] <= layer < mhc["end"]:
            prefix = f"model.language_model.layers.{layer}."
            routers = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
            layers[visit] = _RoutedVisit(layers[visit], routers, mhc, layer == mhc["end"] - 1)
    return twin


def _ending_with(model, tokens):
    """Only the embedding sees them, since a drafted image token stands for no image."""

    def replace_last(_, arguments):
        ids = arguments[0].clone()
        ids[0, ids.shape[1] - len(tokens) :] = ids.new_tensor(tokens)
        return ids

    return model.get_input_embeddings().register_forward_pre_hook(replace_last)


@torch.no_grad()
def answer(model, requests, folder=None, tokens=None):
    """Each request in one uncached pass. `folder` has the processor, for images.

    `tokens` are those that each request got, where not all were its forced one.
    """
    answers = []
    for index, request in enumerate(requests):
        if request.has_image:
            processor = _processor(model, folder)
            inputs = dict(
                processor(text=request.prompt, images=sample_image(), return_tensors="pt")
            )
            del inputs["attention_mask"]
            if not HAS_GPU:  # vLLM's CPU attention is causal even within Gemma's images
                inputs.pop("token_type_ids", None)
        else:
            inputs = {"input_ids": torch.tensor([request.prompt])}
        for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            filler = request.forced_token or 0 if key == "input_ids" else 0
            inputs[key] = nn.functional.pad(inputs[key], (0, request.steps - 1), value=filler)
        with _ending_with(model, tokens[index][:-1] if tokens else []):
            rows = model(**inputs, use_cache=False).logits[0].log_softmax(-1)
        prefill, decode = rows[: -request.steps], rows[-request.steps :]
        answers.append(LogProbs(prefill if request.has_prefill else None, decode))
    return answers


@torch.no_grad()
def features(model, prompt, visits):
    """The outputs of these visits and of the final norm, side by side."""
    decoder, outputs = model.model.language_model, []
    modules = [*(decoder.layers[visit] for visit in visits), decoder.norm]
    hooks = [m.register_forward_hook(lambda *call: outputs.append(call[2][0])) for m in modules]
    model(torch.tensor([prompt]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat(outputs, dim=1)


@torch.no_grad()
def mtp_logits(model, tensors, tokens):
    """Row t is the head's guess at token t + 2, from the state at t and token t + 1."""
    head = {n.removeprefix("mtp."): t.float() for n, t in tensors.items() if n.startswith("mtp.")}
    decoder = model.model.language_model

    def norm(name, x):
        return nn.functional.rms_norm(x, x.shape[-1:], 1 + head.pop(f"{name}.weight"), 1e-6)

    embeddings = norm("pre_fc_norm_embedding", decoder.embed_tokens(torch.tensor(tokens[1:])))
    states = norm("pre_fc_norm_hidden", features(model, tokens[:-1], []))
    x = torch.cat([embeddings, states], dim=1) @ head.pop("fc.weight").T
    config = copy.deepcopy(decoder.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    one_layer = type(decoder)(config).eval()
    one_layer.load_state_dict(head | {"embed_tokens.weight": decoder.embed_tokens.weight})
    return model.lm_head(one_layer(inputs_embeds=x[None], use_cache=False).last_hidden_state[0])


def with_fp8_noise(model, inputs_of="", outputs_of=""):
    """A copy that rounds to FP8 the inputs and outputs of the modules that these regexes find."""

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if inputs_of and re.search(inputs_of, name) and isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        if outputs_of and re.search(outputs_of, name):
            module.register_forward_hook(lambda *call: rounded(call[2]))
    return model


def _processor(model, folder):
    # Its own config would send transformers to the checkpoint's remote code.
    name = "Gemma3Processor" if model.config.model_type == "gemma3" else "Qwen3VLProcessor"
    return getattr(transformers, name).from_pretrained(folder, trust_remote_code=False)
