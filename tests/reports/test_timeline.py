"""A journal in words."""

import inspect
import re
from typing import get_args

import pytest

from outlast import events as ev
from outlast.reports import timeline, wording
from outlast.testing import Clock
from tests.support.agents import Crash, events_of
from tests.support.depot import Depot

LEFT_OUT = {
    "session_start",
    "claimed",
    "seen",
    "format",
    "configured",
    "steered",
    "child_confirmed",
    "body_entered",
    "abandoned",
    "token_issued",
    "repeated",
    "call_checked",
    "turn_prepared",
    "notified",
    "retained",
}


@pytest.mark.parametrize("kind", get_args(ev.Stored), ids=lambda kind: kind.__name__)
def test_each_type_of_event_is_worded_or_deliberately_left_out(kind):
    worded = re.findall(r"case ev\.(\w+)\(", inspect.getsource(wording))
    is_worded = kind.__name__ in worded or kind is ev.Replied
    assert is_worded != (kind.__struct_config__.tag in LEFT_OUT), "Add it to reports/wording.py."


async def entries_of(session, **options):
    words = timeline.Timeline(**options)
    return [entry for event in await events_of(session) for entry in words.feed(event)]


async def test_results_pair_with_their_calls_and_a_crash_bears_its_own_time(tmp_path):
    async def body(ctx):
        pickup = await ctx.callback("pickup")
        await ctx.step("book", depot.effect("book", undo=True, verify=True), note=pickup.token)
        await ctx.sleep("rest", 60)
        await pickup.wait(timeout=60)

    depot = Depot(tmp_path, book=[Crash()])
    session = depot.deploy(body)
    with Clock() as clock:
        died = clock.now()
        with pytest.raises(Crash):
            await session.run("Go")
        for _ in range(3):
            clock.advance(60)
            await session.resume()
    entries = await entries_of(session)
    assert [entry.ts for entry in entries if entry.kind == "crash"] == [died]
    ship = next(entry.operation for entry in entries if entry.title == "ship")
    own = [entry for entry in entries if entry.parent == ship and entry.kind in ("call", "wait", "result")]
    assert [entry.title for entry in own] == [
        *("Step book", "Step book", "Sleep rest", "Sleep rest is over"),
        *("Callback pickup is awaited", "Callback pickup timed out", "Undo book", "Undo book"),
    ]
    assert [entry.operation for entry in own[::2]] == [entry.operation for entry in own[1::2]]
    assert (own[3].seconds, len({entry.operation for entry in own})) == (60, 4)
    assert [entry.title for entry in entries if entry.kind == "waiting"] == ["Step book may have taken effect"]
    [issued] = await events_of(session, "token_issued")
    assert issued.token not in str(entries) and issued.token in str(await entries_of(session, tokens=True))
