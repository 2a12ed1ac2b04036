PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint gpu-check

demo: .venv/installed
	$(BIN)/tcompile demo

test: lint
	$(BIN)/pytest -n auto

# The wide sweeps whole, where `make test` samples them.
test-long: lint
	$(BIN)/pytest -n auto --long

# On a machine with an NVIDIA GPU. It needs no network, and leaves its results in $(OUT).
OUT ?= gpu-results
gpu-check:
	PYTHON=$(PYTHON) OUT=$(OUT) sh benchmarks/gpu-check.sh

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed
