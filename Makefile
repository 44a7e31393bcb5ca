PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -n 2 --durations=25 -ra

.PHONY: install reference demo pool test test-operations test-vllm test-long lint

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
	$(PYTEST)

# Real servers and real kills
test-operations: $(READY)
	$(PYTEST) -m 'operations and not long'

# Against a real vLLM 0.33.0: make test-vllm FUNNEL_ROUTER_VLLM=path/to/bin/vllm
test-vllm: $(READY)
	$(PYTEST) -m 'vllm and not long'

# The exhaustive forms of all three. vLLM's need FUNNEL_ROUTER_VLLM, and FUNNEL_ROUTER_KILLS=20 gives more kills.
test-long: $(READY)
	$(PYTEST) -m 'long$(if $(FUNNEL_ROUTER_VLLM),, and not vllm)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
