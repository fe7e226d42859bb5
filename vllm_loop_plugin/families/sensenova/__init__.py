"""SenseNova-Loop: Qwen3.5 with repeated layers and a routed residual."""
