"""A program that was written against the release keeps working."""

import json

import pytest

from tests.compat.versions import KILLED, ROOT, python


@pytest.fixture(scope="module")
def surfaces(released_source, tmp_path_factory):
    def surface(source):
        with python(source, "-m", "tests.compat.surface", tmp_path_factory.mktemp("store")) as process:
            return json.load(process.stdout)

    return surface(released_source), surface(ROOT / "src")


def test_every_name_parameter_field_flag_and_route_is_still_there(surfaces):
    was, now = (set(surface["offers"]) for surface in surfaces)
    assert was >= {
        "outlast.Session.run takes request_id in place 2",
        "outlast.Session.store exists",
        "outlast.Result has pending as field 4",
        "outlast.Usage takes output_tokens in place 1",
        "outlast.UsageError is a ValueError",
        "the options of @tool has the key verify",
        "`outlast resume`: --all is a flag",
        "POST /sessions/{id}/messages application/json body.text may be a string",
        "GET /openapi.json is served",
    }, "the description has gone blind to a kind of thing"
    lost = sorted(was - now)
    assert not lost, "No longer true:\n" + "\n".join(lost)


def test_nothing_more_is_demanded_of_callers_or_of_their_classes(surfaces):
    was, now = (surface["demands"] for surface in surfaces)
    assert "acquire" in was["a class that implements outlast.Store"]
    assert was["a class that implements outlast.Model"] == ["reply"]
    assert {name: more for name in was if (more := set(now.get(name, ())) - set(was[name]))} == {}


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
