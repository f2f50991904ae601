PYTHON ?= python3
DEVICE ?= cuda
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
READY := .venv/.ready
OTHERS := .venv/projects

.PHONY: example test test-slow lint projects benchmark wheels gpu

example: .venv/.example
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(OTHERS)/.ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

projects: $(OTHERS)/.ready
	$(OTHERS)/bin/python -m pip install --quiet chemprop==2.3.1 replay-rec==0.22.0 rl4co==0.7.0 scvi-tools==1.4.2
	$(OTHERS)/bin/python tools/projects.py

benchmark: $(READY)
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/step_time.py

wheels:
	$(PYTHON) tools/gpu.py --wheels

gpu:
	$(PYTHON) tools/gpu.py --device $(DEVICE)

.venv/.example: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e . scikit-learn
	touch $@

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e ".[dev]"
	touch $@ .venv/.example

# Public projects need an older pandas. They get an environment that sees ours, and whose packages come first.
$(OTHERS)/.ready: $(READY)
	$(PYTHON) -m venv $(OTHERS)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> $$(echo $(OTHERS)/lib/*/site-packages)/ours.pth
	$(OTHERS)/bin/python -m pip install --quiet gluonts==0.17.0 pytorch-forecasting==1.8.0
	touch $@
