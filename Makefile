PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: train test test-quick lint benchmark gpu-check install install-dev

train: install  ## make train ARGS="--config lenet epochs=1"
	$(BIN)/accelerate launch train.py $(ARGS)

test: install-dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-quick: install-dev  ## The tests that are not marked slow, in about two minutes.
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	shellcheck -x .ci/* slurm/* tests/cluster.sh

benchmark: install-dev
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: install-dev  ## The GPU tests and benchmarks, and a table of them for the docs.
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

install: .venv/installed

install-dev: .venv/installed-dev

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable '.[dev]'
	touch $@
