PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: example test lint benchmark gpu

example: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

benchmark: $(READY)
	$(BIN)/python benchmarks/step_time.py

gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmarks/step_time.py --device cuda --rounds 3

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
