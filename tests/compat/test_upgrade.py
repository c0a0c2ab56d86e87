"""Sessions that the release left crashed or waiting go on under this version, as they would have under the release."""

import shutil
from dataclasses import replace
from itertools import count

import pytest

from tests.compat.versions import KILLED
from tests.support.postgres import sql


def answer_all(version, questions):
    for question in questions:
        version("answer", question["id"], question["kind"], question["arguments"]["order"])


def crashed(moment):
    def leave(old, plan):
        assert old("run", plan, kill=moment) == KILLED

    return leave


def waiting(old, plan):
    assert old("run", plan)["status"] == "waiting"


def waiting_after_a_crash(moment):
    def leave(old, plan):
        crashed(moment)(old, plan)
        assert old("resume")["status"] == "waiting"

    return leave


def answered_but_unread(first):
    def leave(old, plan):
        first(old, plan)
        answer_all(old, old("pending"))

    return leave


def crashed_once_approved(old, plan):
    answered_but_unread(waiting)(old, plan)
    assert old("resume", kill="after") == KILLED


# The tool, how the release leaves its call, and the kinds of question that are then open.
CASES = {
    "crashed after paying": ("pay", crashed("after"), ["unknown_outcome"]),
    "crashed before paying": ("pay", crashed("before"), ["unknown_outcome"]),
    "crashed, to be retried": ("again", crashed("after"), ["unknown_outcome"]),
    "crashed, to be verified": ("checked", crashed("before"), ["unknown_outcome"]),
    "crashed once approved": ("big", crashed_once_approved, ["unknown_outcome"]),
    "approval": ("big", waiting, ["approval"]),
    "doubt": ("asks", waiting_after_a_crash("before"), ["unknown_outcome"]),
    "held call that happened": ("pay", waiting_after_a_crash("after"), ["unknown_outcome"]),
    "held call that did not": ("pay", waiting_after_a_crash("before"), ["unknown_outcome"]),
    "unread approval": ("big", answered_but_unread(waiting), []),
    "unread resolution": ("asks", answered_but_unread(waiting_after_a_crash("before")), []),
}


def copy_of(version, folder):
    """The same version, on a copy of its store and its ledger."""
    shutil.copytree(version.folder, folder, dirs_exist_ok=True)
    if "://" not in version.store:
        return replace(version, store=str(folder / "store"), folder=folder)
    server, _, database = version.store.rpartition("/")
    sql(f"{server}/postgres", f"create database {database}_copy template {database}")
    return replace(version, store=f"{version.store}_copy", folder=folder)


@pytest.mark.parametrize("where", ["", pytest.param("clerk ", marks=pytest.mark.slow)], ids=["root", "sub-agent"])
@pytest.mark.parametrize("case", CASES)
def test_a_session_keeps_its_pending_ids_and_keys(old, new, case, where, tmp_path_factory):
    name, leave, kinds = CASES[case]
    leave(old, f"<{where}{name} a>")
    questions, control = old("pending"), copy_of(old, tmp_path_factory.mktemp("control"))
    assert [question["kind"] for question in questions] == kinds

    for was, now in zip(questions, new("pending"), strict=True):
        assert all(now[field] == was[field] for field in was if field != "message"), (was, now)
    if not case.startswith("crashed"):
        answer_all(new, questions)
        answer_all(control, questions)
    assert new("finish")["output"] == control("finish")["output"] == "done:a."
    assert new.effects() == {"a": 1}
    assert new.ledger() == control.ledger()


def test_unread_messages_and_denials_arrive_once(old, new):
    answered_but_unread(waiting)(old, "<big bad>")
    old("send", "<pay b>")
    new("send", "<pay b>")
    assert new("finish")["output"] == "done:bad. done:b."
    assert new.effects() == {"b": 1}
    assert new("journals")[0].count("message") == 1


def test_a_request_id_still_returns_its_recorded_result(old, new):
    was, before = old("run", "<pay a>"), old("journals")
    now = new("run", "<pay a>")
    assert {field: now[field] for field in was} == was
    assert (new.effects(), new("journals")) == ({"a": 1}, before)


@pytest.mark.slow
def test_the_release_is_killed_after_each_append(old, new):
    plans = {}
    for n in count(1):
        plan = f"<pay a{n}> <clerk big b{n}> <again c{n}> <big bad{n}> <clerk asks d{n}> <checked e{n}>"
        plans[f"s{n}"] = plan
        if old("finish", plan, session=f"s{n}", kill=n) != KILLED:
            break
    assert len(plans) > 15
    assert new("work", plans) == []
    assert new.effects() == {f"{order}{n}": 1 for order in "abcde" for n in range(1, len(plans) + 1)}
