import pytest

import tcompile


@pytest.fixture(autouse=True)
def libraries_on(monkeypatch):
    monkeypatch.setattr(tcompile.config, "libraries", True)


@pytest.fixture
def own_verdicts(monkeypatch, tmp_path):
    """No other test's verdicts are found, and no other test finds these."""
    folder = tcompile.runtime.cache.folder
    kept = tmp_path / "v1" / "verdicts"
    monkeypatch.setattr(
        tcompile.runtime.cache, "folder", lambda name: kept if name == "verdicts" else folder(name)
    )
