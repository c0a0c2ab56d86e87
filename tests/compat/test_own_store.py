"""A user's own `Store` and `Model` need only the required methods."""

import pytest

from tests.compat.versions import KILLED, ROOT, Version


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def new(request, tmp_path):
    store = str(tmp_path / "store") if request.param == "files" else request.getfixturevalue("postgres_url")
    return Version(ROOT / "src", store, tmp_path)


def test_a_store_and_a_model_with_only_the_released_methods(new):
    plan = "<pay a> <clerk big b> <clerk again c> <big bad>"
    assert new("run", plan, own_store=True, kill="after") == KILLED
    new("send", "<checked d>", own_store=True)
    result = new("finish", own_store=True)
    assert result["output"] == "done:a. done:b. done:c. done:bad. done:d."
    assert result["usage"]["input_tokens"] == 2 * result["usage"]["output_tokens"] > 0
    assert new.effects() == dict.fromkeys("abcd", 1)
    assert len(new("journals", own_store=True)) == 3
    assert new("maintain", own_store=True) == {"fork": "idle", "s": "ended"}
