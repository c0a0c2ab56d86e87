"""Both versions on one store, as in a rolling deploy. The release may refuse a session, but does nothing wrong."""

import random
from itertools import count

import pytest

from tests.compat.test_upgrade import answer_all
from tests.compat.versions import KILLED, Refused, outcome

TOO_NEW = {"JournalDamaged", "StoreError"}
"""How the release refuses a journal, or a database, of a later format."""
LOST_A_RACE = {"SessionBusy", "NotPending"}


def plan_of(chance, prefix=""):
    """A prompt, and the orders that it must pay. Its approvals come late, since the release may refuse what follows."""
    names = [*chance.sample(["pay", "again", "asks", "checked"], 3), "big", "big", "pay"]
    orders = [f"{prefix}o{n}" for n in range(len(names))]
    orders[chance.choice([3, 4])] = f"bad{prefix}"
    steps = (f"<{chance.choice(['', 'clerk '])}{name} {order}>" for name, order in zip(names, orders, strict=True))
    return " ".join(steps), [order for order in orders if not order.startswith("bad")]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_turn_and_turn_about(old, new, seed):
    chance = random.Random(seed)
    plan, orders = plan_of(chance)
    assert old("run", plan, kill="after") == KILLED
    for step in range(16):
        version = (new, old)[step % 2]
        try:
            if chance.random() < 0.2:
                version("send", f"<pay m{step}>")
                orders.append(f"m{step}")
            answer_all(version, [question for question in version("pending") if chance.random() < 0.7])
            version("resume", kill=chance.choice([None, "before", "after", "after", 1, 2, 3, 5]))
        except Refused as refusal:
            assert version is old and refusal.kinds & TOO_NEW, refusal
        assert set(new.effects().values()) == {1}
    assert new("finish")["status"] == "completed"
    assert new.effects() == dict.fromkeys(orders, 1)
    assert "turn_end" in new("journals")[0]


@pytest.mark.parametrize("where", ["", "clerk "], ids=["root", "sub-agent"])
@pytest.mark.parametrize("order", ["a", "bad"])
def test_the_release_never_overrides_a_question_that_this_version_asked(old, new, where, order):
    [question] = new("run", f"<{where}big {order}>")["pending"]

    def old_tries():
        for action in [("resume",), ("run", f"<{where}big {order}>")]:
            try:
                old(*action)
            except Refused as refusal:
                assert refusal.kinds & TOO_NEW, refusal

    old_tries()
    assert new.effects() == {} and new("pending") == [question]
    answer_all(new, [question])
    old_tries()
    assert new("resume")["output"] == f"done:{order}."
    assert new.effects() == ({"a": 1} if order == "a" else {})


@pytest.mark.slow
def test_the_release_takes_over_after_each_append_of_this_version(old, new):
    plans = {}
    for n in count(1):
        plans[f"s{n}"] = f"<pay a{n}> <clerk again b{n}> <asks c{n}> <clerk big d{n}> <big bad{n}> <checked e{n}>"
        if new("finish", plans[f"s{n}"], session=f"s{n}", kill=n) != KILLED:
            break
    before = new.effects()
    assert all(TOO_NEW & set(error["kinds"]) for error in old("work", plans))
    assert new.effects() != before, "the release refused even the sessions that use nothing new"
    assert new("work", plans) == []
    assert new.effects() == {f"{order}{n}": 1 for order in "abcde" for n in range(1, len(plans) + 1)}


@pytest.mark.slow
def test_both_at_once(old, new):
    chance = random.Random(0)
    plans = {f"s{n}": plan_of(chance, f"s{n}") for n in range(12)}
    prompts = {id: prompt for id, (prompt, _) in plans.items()}
    assert old("work", prompts, kill="after") == KILLED
    for kills in (["after", 9, 14, "before"], [25, "after", 31, 18], [None] * 4):
        workers = [
            (version, version.start("work", dict(chance.sample(list(prompts.items()), len(prompts))), kill=kill))
            for version, kill in zip([old, old, new, new], kills, strict=True)
        ]
        for version, met in [(version, outcome(process)) for version, process in workers]:
            allowed = LOST_A_RACE | (TOO_NEW if version is old else set())
            assert met == KILLED or all(allowed & set(error["kinds"]) for error in met), met
    assert new("work", prompts) == []
    assert new.effects() == {order: 1 for _, orders in plans.values() for order in orders}
    assert all("turn_end" in new("journals", session=id)[0] for id in prompts)
