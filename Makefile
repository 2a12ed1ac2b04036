PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint

demo: .venv/installed
	$(BIN)/tcompile demo

test: lint
	$(BIN)/pytest -n auto

# The wide sweeps whole, where `make test` samples them.
test-long: lint
	$(BIN)/pytest -n auto --long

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
