"""Ordinary PyTorch scripts, run by PyTorch and then compiled by tcompile with only the import changed.

Each has `main(data)`, which returns what to compare. `data` stands in for a seeded generator,
since the two libraries draw different random numbers.
"""

import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, counted, sampled

import tcompile

PROGRAMS = sorted(path for path in Path(__file__).parent.glob("*.py") if path != Path(__file__))


class Data:
    def __init__(self, library, folder):
        self.library, self.folder, self.rng = library, folder, np.random.default_rng(0)

    def randn(self, *shape):
        return self.library.tensor(self.rng.standard_normal(shape, np.float32))

    def randint(self, high, *shape):
        return self.library.tensor(self.rng.integers(0, high, shape))

    def initialise(self, model):
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and "running" not in name and tensor.ndim:
                scale = 0.3 if tensor.ndim == 1 else tensor[0].numel() ** -0.5
                tensor.copy_(
                    self.randn(*tensor.shape) * scale + ("weight" in name and tensor.ndim == 1)
                )
        return model


def run(path, library, folder):
    source = re.sub(r"^from torch\b", f"from {library.__name__}", path.read_text(), flags=re.M)
    source = re.sub(r"^import torch$", f"import {library.__name__} as torch", source, flags=re.M)
    source = re.sub(r"^import torch\.", f"import {library.__name__}.", source, flags=re.M)
    program = types.ModuleType(path.stem)
    exec(compile(source, path, "exec"), vars(program))
    return program.main(Data(library, folder))


def check(path, backend, folder, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setenv("TCOMPILE_BACKEND", backend)
    with counted() as rise:
        got = run(path, tcompile, folder)
    assert_same(got, run(path, torch, folder), 1e-3)
    assert rise["graphs_compiled"] > 0
    return rise


@pytest.mark.one_in(3)
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_graphs(path, tmp_path, monkeypatch):
    check(path, "numpy", tmp_path, monkeypatch)


@pytest.mark.parametrize("path", sampled(PROGRAMS, 10, lambda path: path.stem))
def test_kernels(path, tmp_path, monkeypatch):
    assert check(path, "c", tmp_path, monkeypatch)["fallbacks"] == 0
