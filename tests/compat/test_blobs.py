"""The release cannot load a blob, so it must refuse the session and not run it without the attachment."""

import json

from outlast import Agent, Attachment
from outlast.runtime.sessions import snapshots
from outlast.testing import ScriptedModel
from tests.compat.versions import python

RESUME = """
import json, sys
from outlast import Agent, OutlastError
from outlast.testing import ScriptedModel

agent = Agent(ScriptedModel(["One.", "Two.", "Three.", "Four."]))
try:
    print(json.dumps(agent.run_sync("And?", session="s", store=sys.argv[1]).output))
except OutlastError as error:
    print(json.dumps(type(error).__name__))
"""


def one_more_turn(source, store):
    with python(source, "-c", RESUME, store) as process:
        return json.loads(process.communicate(timeout=120)[0])


async def test_the_release_goes_on_past_a_snapshot_and_refuses_a_blob(released_source, store, monkeypatch):
    monkeypatch.setattr(snapshots, "TAIL_BYTES", 0)
    session = Agent(ScriptedModel(["One.", "Two.", "Three."])).session("s", store=store)
    await session.run("Go.")
    assert one_more_turn(released_source, store) == "Two."
    again = Agent(ScriptedModel(["One.", "Two.", "Three."])).session("s", store=store)
    assert (await again.run([Attachment(b"pixels", "image/png")])).output == "Three."
    assert one_more_turn(released_source, store) == "JournalDamaged"
