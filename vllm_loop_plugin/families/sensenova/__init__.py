"""SenseNova-Loop: Qwen3.5 with repeated layers and a routed residual."""

ARCHITECTURES = ("SenseNovaLoopForConditionalGeneration", "Qwen3_5LoopForConditionalGeneration")
UPSTREAM = "Qwen3_5ForConditionalGeneration"
MTP, UPSTREAM_MTP = "SenseNovaLoopMTP", "Qwen3_5MTP"
