"""The real `ai` package against a real server."""

import base64

import pytest

from tests.server.chat.desk import PICTURE
from tests.server.chat.tabs import DESK, Tab, post
from tests.support.served import Served, eventually

PICTURE_URL = "data:image/png;base64," + base64.b64encode(PICTURE.data).decode()

pytestmark = pytest.mark.slow


def test_text_reasoning_calls_and_attachments(node, server):
    file = {"type": "file", "mediaType": "image/png", "url": PICTURE_URL, "filename": "box.png"}
    tab = Tab(node, server, "all").say("hello", files=[file]).say("think hard").say("photo please").say("stumble on")
    assert tab.shown == [
        [PICTURE_URL, "hello"],
        ["Heard: hello"],
        ["think hard"],
        ["(Hmm.)", "Heard: think hard"],
        ["photo please"],
        [["tool-photo", "output-available", {"what": "please"}, "a box"], PICTURE_URL, "Heard: a box"],
        ["stumble on"],
        ["Heard: stumble on"],
    ]
    assert tab.messages[-1]["metadata"]["status"] == "completed"
    tab.check_reload()


@pytest.mark.parametrize("prefix", ["", "clerk "])
def test_only_an_operator_approves(node, server, prefix):
    id = f"approve{prefix.strip()}"
    customer = Tab(node, server, id).say(f"{prefix}refund {id}")
    assert customer.last_part["state"] == "approval-requested"
    customer.check_reload()
    approval = {"id": customer.last_part["approval"]["id"], "approved": True}
    assert "Only an operator" in customer.do("addToolApprovalResponse", approval).error
    assert f"refund {id}" not in server.effects

    manager = Tab(node, server, id, "maria").do("addToolApprovalResponse", approval)
    assert manager.error is None and f"refunded {id}" in manager.last_part["text"]
    assert {part["state"] for part in manager.messages[-1]["parts"] if "toolCallId" in part} == {"output-available"}
    assert server.effects.count(f"refund {id}") == 1
    customer.do("resumeStream").check_reload()


def test_a_denial_and_a_steps_approval(node, server):
    tab = Tab(node, server, "deny", "maria", "?until=wait").say("refund never")
    tab.do("addToolApprovalResponse", {"id": tab.last_part["approval"]["id"], "approved": False, "reason": "Too old."})
    assert tab.shown[1][0] == ["tool-refund", "output-denied", {"what": "never"}, None]
    assert "Too old." in tab.shown[1][1] and "refund never" not in server.effects
    tab.check_reload()

    token = tab.say("deliver later").last_part["input"]["notify"]
    tab.do("addToolApprovalResponse", {"id": tab.last_part["approval"]["id"], "approved": True})
    assert [part[:2] for part in tab.shown[-1]] == [
        ["tool-deliver", "input-available"],
        ["tool-book", "output-available"],
    ]
    server.client.post(f"callbacks/{token}", json={"kg": 3})
    assert tab.do("resumeStream").shown[-1][0][3] == {"got": {"kg": 3}}
    tab.check_reload()


def test_a_customer_watches_a_manager_lower_the_refund(node, server):
    tab = Tab(node, server, "watch", query="?until=end")
    tab.start("sendMessage", {"text": "refund all"})
    eventually(lambda: tab.shown[1:] and tab.shown[1] and tab.last_part["state"] == "approval-requested")
    post(
        server, "maria", f"sessions/watch/pending/{tab.last_part['approval']['id']}/approve", arguments={"what": "half"}
    )
    assert tab.rested().shown[1][0] == ["tool-refund", "output-available", {"what": "half"}, "refunded half"]
    tab.check_reload()


@pytest.mark.parametrize("prefix", ["", "clerk "])
def test_a_question_is_answered_as_a_tools_output(node, server, prefix):
    tab = Tab(node, server, f"ask{prefix.strip()}").say(f"{prefix}ask How many?")
    assert tab.last_part["input"] == {"question": "How many?", "schema": {"type": "integer"}}
    tab.check_reload()
    answer = {"tool": "question", "toolCallId": tab.last_part["toolCallId"]}
    assert "does not fit" in tab.do("addToolOutput", answer | {"output": "many"}).error
    tab.do("addToolOutput", answer | {"output": 3})
    assert tab.error is None and "answered 3" in tab.last_part["text"]
    assert [part[1] for part in tab.shown[1][:2]] == ["output-available"] * 2 and len(tab.shown[1]) == 3


def test_a_stream_stays_through_a_timer_and_regenerate_repeats_nothing(node, server):
    tab = Tab(node, server, "nap").say("nap 0.3")
    assert tab.shown[1][-1] == "Heard: rested"
    before = tab.shown
    assert tab.do("regenerate").shown == before
    tab.check_reload()
    assert "cannot be edited" in tab.say("nap 0.1", messageId=tab.messages[0]["id"]).error


def test_stop_only_disconnects_and_cancel_ends_the_turn(node, tmp_path):
    with Served(tmp_path, command=DESK) as server:
        kept, cancelled = tabs = [Tab(node, server, id) for id in ("kept", "cancelled")]
        for tab in tabs:
            tab.start("sendMessage", {"text": "hold on"})
        eventually(lambda: len(server.effects) == 2 and all("tool-hold" in str(tab.shown) for tab in tabs))
        for tab in tabs:
            tab.do("stop")
        post(server, "ann", "sessions/cancelled/cancel")
        assert cancelled.do("resumeStream").messages[-1]["metadata"]["status"] == "cancelled"
        assert cancelled.last_part["state"] == "output-error"
        cancelled.check_reload()
        kept.start("sendMessage", {"text": "and hurry"})
        eventually(lambda: len(Tab(node, server, "kept").messages) == 3)
        server.release()
        assert kept.rested().shown[2:] == [["and hurry"], ["Heard: and hurry"]]
        assert kept.do("resumeStream").shown[1] == [["tool-hold", "output-available", {"what": "on"}, "held on"]]
        kept.check_reload()


def test_after_a_kill_a_reload_shows_everything_once_and_goes_on(node, tmp_path):
    with Served(tmp_path, command=DESK) as server:
        writing, calling = Tab(node, server, "writing").say("hello"), Tab(node, server, "calling")
        writing.start("sendMessage", {"text": "ponder this"})
        calling.start("sendMessage", {"text": "hold it"})
        eventually(lambda: server.effects and "Heard: ..." in str(writing.shown))
        server.kill()
        assert writing.rested().error and calling.rested().error
        server.start()

        reloaded = Tab(node, server, "writing")
        assert reloaded.shown == [["hello"], ["Heard: hello"], ["ponder this"], []]
        for tab in (reloaded, writing):
            tab.start("resumeStream")
        eventually(lambda: "Heard: ..." in str(reloaded.shown))
        assert reloaded.last_part["state"] == "streaming"
        server.release()
        expected = [["hello"], ["Heard: hello"], ["ponder this"], ["Heard: ponder this"]]
        assert reloaded.rested().shown == writing.rested().shown == expected
        reloaded.check_reload()

        [call, text] = calling.do("resumeStream").shown[1]
        assert call[:2] == ["tool-hold", "output-error"] and "unknown" in text and server.effects == ["hold it"]
        calling.check_reload()
