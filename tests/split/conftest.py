from dataclasses import replace

import pytest
import torch

from tcompile.machine.backends import TRAITS, ChunkSizes


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture
def small_chunks(monkeypatch):
    """Lets tiny logits be chunked."""
    for name, traits in TRAITS.items():
        monkeypatch.setitem(TRAITS, name, replace(traits, logits=ChunkSizes(64, 6, 0)))
