import pytest
import torch
from launches import interpret_pytorchs_launches


@pytest.fixture
def pytorch_launches(monkeypatch):
    yield interpret_pytorchs_launches(monkeypatch)
    torch.compiler.reset()
