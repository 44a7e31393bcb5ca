PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-vllm lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/funnel-router demo

test: $(READY)
	$(BIN)/pytest -n 2

# Against a real vLLM 0.33.0: make test-vllm FUNNEL_ROUTER_VLLM=path/to/bin/vllm
test-vllm: $(READY)
	$(BIN)/pytest -m vllm

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
