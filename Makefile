VENV ?= .venv
BIN := $(VENV)/bin
# vLLM and its kernels' compilers look for their tools on the path.
export PATH := $(abspath $(BIN)):$(PATH)
# Without cached bytecode, each engine takes half a minute longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chart demo dist lint test test-all

chart: $(VENV)/.installed
	$(BIN)/uv run -q --system-certs --no-project --with matplotlib python scripts/draw_speed.py

demo: $(VENV)/.installed
	$(BIN)/vllm-loop demo $(if $(MODEL),"$(MODEL)")

dist: $(VENV)/.installed
	$(BIN)/uv build --system-certs --python $(BIN)/python

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup -m "not full"

test-all: lint
	$(BIN)/uv pip install -q --system-certs --python $(BIN)/python lm-eval $(if $(shell command -v nvidia-smi),ray)
	$(BIN)/pytest -n 2 --dist loadgroup

$(VENV)/.installed: pyproject.toml scripts/install.sh
	@echo "Installing vLLM and the plugin into $(VENV) (about 6 GB)..."
	bash scripts/install.sh $(VENV)
	touch $@
