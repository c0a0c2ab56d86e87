"""The `outlast_store` fixture. pytest loads this module at every start, so it imports nothing of Outlast."""

from pathlib import Path

import pytest


@pytest.fixture
def outlast_store(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty store's folder. It is also the default for this test and the processes that it starts."""
    folder = tmp_path_factory.mktemp("outlast-store")
    monkeypatch.setenv("OUTLAST_STORE", str(folder))
    return folder
