"""Speculative decoding: what an MTP head and a DFlash draft each need from the target model."""

from collections.abc import Collection, Sequence
from typing import Any

from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.validation import invalid, is_integer, json_object
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.sensenova import MTP
from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.quantization.exclusions import exclude_unquantized_layers

FINAL_NORM = "final_postnorm"
# Where a DFlash config may list the hidden states it reads, best first. vLLM knows only the last.
_PLACES = (
    (None, "target_feature_sources"),
    ("dflash_config", "target_feature_sources"),
    ("loop_teacher", "feature_sources"),
    ("dflash_config", "target_layer_ids"),
)


def prepare_draft(vllm_config: VllmConfig, plan: Plan) -> None:
    target, speculation = vllm_config.model_config, vllm_config.speculative_config
    draft = speculation.draft_model_config
    if speculation.method == "dflash":
        routing = RouterSettings.of(target.hf_config)
        two_stream_layers = routing.layers[:-1] if routing else ()
        taps = _read_taps(draft.hf_config.to_dict(), plan.visits, two_stream_layers)
        draft.hf_config.eagle_aux_hidden_state_layer_ids = taps
    elif speculation.method == "mtp":
        _prepare_mtp(target, draft, is_dummy=vllm_config.load_config.load_format == "dummy")


def _read_taps(
    config: dict[str, Any], visits: Sequence[int], routed_outputs: Collection[int]
) -> list[int]:
    """Returns the number of visits before each hidden state. The final norm counts as one more.

    `routed_outputs` are the stored layers whose output is still several streams.
    """
    for parent, key in _PLACES:
        owner = f"The draft's {parent or 'config'}"
        values = json_object(owner, (config.get(parent) or {}) if parent else config)
        if values.get(key) is not None:
            break
    features: Any = values.get(key)
    has_final_norm = isinstance(features, list) and features[-1:] == [FINAL_NORM]
    read = features[:-1] if has_final_norm else features
    is_valid = isinstance(read, list) and all(is_integer(v) and 0 <= v < len(visits) for v in read)
    remedy = "Use a draft that was trained for this model and plan."
    if not (is_valid and read and read == sorted(set(read))):
        rule = f"It must list visits from 0 to {len(visits) - 1} in rising order, and may end in"
        raise invalid(f"{owner}.{key}", features, f"{rule} {FINAL_NORM!r}. {remedy}")
    for visit in read:
        if visits[visit] in routed_outputs:
            cause = f"The output of visit {visit} is several streams wide, which no draft can read."
            raise invalid(f"{owner}.{key}", features, f"{cause} {remedy}")
    return [visit + 1 for visit in read] + [len(visits) + 1] * has_final_norm


def _prepare_mtp(target: Any, draft: Any, is_dummy: bool) -> None:
    if draft.architecture != MTP:
        raise ValueError(
            f"The MTP draft is {draft.model}, which is no SenseNova-Loop checkpoint. "
            'Remove "model" from --speculative-config.'
        )
    # vLLM builds the head from the target's config, and the AWQ checkpoint's declares none.
    target.hf_text_config.mtp_num_hidden_layers = 1
    if draft.model == target.model:
        draft.revision = target.revision
    tensors = {} if is_dummy else Checkpoint.of(draft).mtp_head()
    if not (tensors or is_dummy):
        raise ValueError(
            f"--speculative-config asks for MTP, but {draft.model} has no mtp.* tensors: not in "
            "its index, in a file beside it, or in mtp/. Remove the flag, or download the head: "
            "vLLM fetches it by itself only when MTP is asked for online. Offline, it must be in "
            "HF_HUB_CACHE, not in --download-dir."
        )
    draft.hf_config.mtp_files = sorted(set(tensors.values()))
    exclude_unquantized_layers(target.hf_config, tensors)
