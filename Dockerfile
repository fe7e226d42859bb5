# docker build -t vllm-loop .
# docker run --gpus all --ipc host -p 8000:8000 vllm-loop sensenova/SenseNova-Loop-9B
ARG VLLM_VERSION=v0.36.0
FROM vllm/vllm-openai:${VLLM_VERSION}

RUN --mount=type=bind,target=/src,rw python3 -m pip install --no-cache-dir "/src[speech]"
