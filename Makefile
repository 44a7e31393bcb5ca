PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install reference demo pool test test-operations test-vllm lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

reference: $(READY)
	$(BIN)/python docs/reference.py

demo: $(READY)
	$(BIN)/funnel-router demo

pool: $(READY)
	$(BIN)/python -m flows.pool

test: $(READY)
	$(BIN)/pytest -n 2

# Real servers and real kills: make test-operations FUNNEL_ROUTER_KILLS=20 for the long form
test-operations: $(READY)
	$(BIN)/pytest -m operations -n 2

# Against a real vLLM 0.33.0: make test-vllm FUNNEL_ROUTER_VLLM=path/to/bin/vllm
test-vllm: $(READY)
	$(BIN)/pytest -m vllm -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
