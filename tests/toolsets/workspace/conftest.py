import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty workspace, with the default store inside it."""
    (made := tmp_path / "repo").mkdir()
    monkeypatch.chdir(made)
    monkeypatch.delenv("OUTLAST_STORE", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return made
