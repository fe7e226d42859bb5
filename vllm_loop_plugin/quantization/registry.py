"""The quantization methods that vLLM is given, by the name that selects each."""

from vllm_loop_plugin.quantization import LOOP_FP4, NUNCHAKU
from vllm_loop_plugin.quantization.fp4.config import LoopFp4Config
from vllm_loop_plugin.quantization.svdquant.config import NunchakuConfig

METHODS: dict[str, type] = {LOOP_FP4: LoopFp4Config, NUNCHAKU: NunchakuConfig}
