PYTHON ?= python3
DEVICE ?= cuda
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
READY := .venv/.ready

.PHONY: example test test-slow lint benchmark wheels gpu

example: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

benchmark: $(READY)
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/step_time.py

wheels:
	$(PYTHON) tools/gpu.py --wheels

gpu:
	$(PYTHON) tools/gpu.py --device $(DEVICE)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e ".[dev]"
	touch $@
