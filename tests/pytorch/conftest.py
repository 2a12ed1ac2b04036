import os
import tomllib

import pytest
import torch
from support import ROOT


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """An environment in which a new process finds this checkout, and its entry points."""
    folder = tmp_path_factory.mktemp("installed")
    record = folder / "tcompile-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: tcompile\nVersion: 0\n")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{g}]\n{name} = {to}\n" for g in groups for name, to in groups[g].items()]
    (record / "entry_points.txt").write_text("".join(lines))
    return os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder}", "OMP_NUM_THREADS": "1"}
