"""Speculative decoding: what an MTP head and a DFlash draft each need from the target model."""

from typing import TYPE_CHECKING, Any

from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.sensenova import MTP
from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.families.sensenova.dflash import read_taps
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.quantization.exclusions import exclude_unquantized_layers

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def prepare_draft(vllm_config: "VllmConfig", plan: Plan) -> None:
    target, speculation = vllm_config.model_config, vllm_config.speculative_config
    draft = speculation.draft_model_config
    if speculation.method == "dflash":
        routing = RouterSettings.of(target.hf_config)
        two_stream_layers = routing.layers[:-1] if routing else ()
        taps = read_taps(draft.hf_config.to_dict(), plan.visits, two_stream_layers)
        draft.hf_config.eagle_aux_hidden_state_layer_ids = taps
    elif speculation.method == "mtp":
        _prepare_mtp(target, draft, is_dummy=vllm_config.load_config.load_format == "dummy")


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
    tensors = {} if is_dummy else find_mtp_head(Checkpoint.of(draft))
    draft.hf_config.mtp_files = sorted(set(tensors.values()))
    exclude_unquantized_layers(target.hf_config, tensors)


def find_mtp_head(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns the file of each MTP tensor, from the index, `mtp/` or a file beside the shards."""
    if head := checkpoint.mtp_head():
        return head
    raise ValueError(
        f"--speculative-config asks for MTP, but {checkpoint.name} has no mtp.* tensors: not in "
        "its index, in a file beside it, or in mtp/. Remove the flag, or download the head: "
        "vLLM fetches it by itself only when MTP is asked for online. Offline, it must be in "
        "HF_HUB_CACHE, not in --download-dir."
    )
