VENV ?= .venv
BIN := $(VENV)/bin
BUILD := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),cuda,cpu)
# The contract tests need the official wheel, which without a GPU gets an environment of its own.
CUDA_VENV := $(if $(filter cuda,$(BUILD)),$(VENV),$(VENV)-cuda)
# vLLM and its kernels' compilers look for their tools on the path.
export PATH := $(abspath $(BIN)):$(PATH)
# Without cached bytecode, each engine takes half a minute longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chart demo dist lint lock test test-all test-contracts test-quick test-gpu

chart: $(VENV)/.installed
	$(BIN)/python scripts/draw_speed.py

demo: $(VENV)/.installed
	$(BIN)/vllm-loop demo $(if $(MODEL),"$(MODEL)")

dist: $(VENV)/.installed
	$(BIN)/uv build --system-certs --python $(BIN)/python

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

lock: $(VENV)/.installed
	bash scripts/lock.sh

test: lint test-contracts test-quick

test-quick: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not full"

test-all: lint test-contracts
	$(BIN)/uv pip install -q --system-certs --python $(BIN)/python -c requirements/$(BUILD).txt \
		lm-eval $(if $(filter cuda,$(BUILD)),ray)
	$(BIN)/pytest -n 2 --dist loadgroup

test-contracts: $(CUDA_VENV)/.installed
	CUDA_VISIBLE_DEVICES= $(CUDA_VENV)/bin/pytest -n 2 tests/contracts

test-gpu: $(VENV)/.installed
	@test $(BUILD) = cuda || { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi lists none."; exit 1; }
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup -m smoke

$(VENV)/.installed: pyproject.toml scripts/install.sh requirements/$(BUILD).txt
	@echo "Installing vLLM and the plugin into $(VENV) (about 6 GB)..."
	bash scripts/install.sh $(VENV) $(BUILD)
	touch $@

$(VENV)-cuda/.installed: pyproject.toml scripts/install.sh requirements/cuda.txt
	@echo "Installing the official vLLM into $(VENV)-cuda, for the contract tests..."
	bash scripts/install.sh $(VENV)-cuda cuda
	touch $@
