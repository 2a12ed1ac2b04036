PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-oldest-triton lint gpu-check

demo: .venv/installed
	$(BIN)/tcompile demo

test: lint
	$(BIN)/pytest -n auto --dist worksteal

# The wide sweeps whole, where `make test` samples them.
test-long: lint
	$(BIN)/pytest -n auto --dist worksteal --long

# The venv has the newest Triton that is supported.
test-oldest-triton: .venv/triton-3.6
	PYTHONPATH=$< $(BIN)/pytest -n auto tests/triton/test_bundles.py tests/triton/test_cuda_runtime.py \
		tests/triton/test_descriptors.py tests/triton/test_kernels.py -k "not interpreter or bundles"

.venv/triton-3.6: | .venv/installed-for-tests
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

# On a machine with an NVIDIA GPU. It needs no network, and leaves its results in $(OUT).
OUT ?= gpu-results
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out "$(OUT)"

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
