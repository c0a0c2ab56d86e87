"""Users who write while a turn waits, click twice, regenerate and edit, with the real `ai` package."""

import pytest

from tests.server.chat.tabs import Tab, post
from tests.support.served import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def id(request):
    """A chat's id, and the word that marks its effects."""
    return "".join(filter(str.isalnum, request.node.name))[-60:]


@pytest.fixture
def tab(node, server, id):
    return Tab(node, server, id, "maria", "?until=wait", automatic=False)


def effects(server, id):
    return [line.split()[0] for line in server.effects if line.endswith(id)]


def pending(server, id):
    response = server.client.get(f"sessions/{id}/pending", headers={"Authorization": "Bearer maria"})
    return [each["kind"] for each in response.json()["pending"]]


# A message while the turn waits


@pytest.mark.parametrize("request_", ["refund", "clerk refund"])
def test_a_message_withdraws_what_is_asked_and_gets_a_reply(server, tab, id, request_):
    tab.say(f"{request_} {id}").say("never mind")
    assert (tab.error, tab.shown[2:]) == (None, [["never mind"], ["Heard: never mind"]])
    assert (pending(server, id), effects(server, id)) == ([], [])
    assert tab.do("resumeStream").shown[1][0][1] == "output-error"
    tab.check_reload()


@pytest.mark.parametrize("request_", ["ask", "clerk ask"])
def test_a_message_gets_a_reply_and_leaves_the_question_of_a_resumable_call_open(server, tab, id, request_):
    tab.say(f"{request_} {id}").say("any news?")
    assert (tab.error, [parts[0] for parts in tab.shown[2:]]) == (None, ["any news?", "Heard: any news?"])
    assert (pending(server, id), effects(server, id)) == (["question"], [])
    assert [part[0] for parts in tab.shown for part in parts].count("tool-question") == 1
    tab.check_reload()
    question = next(part for part in tab.messages[1]["parts"] if part["type"] == "tool-question")
    tab.do("addToolOutput", {"tool": "question", "toolCallId": question["toolCallId"], "output": 3}).do("sendMessage")
    assert (tab.error, pending(server, id)) == (None, [])


@pytest.mark.parametrize("request_", ["refund", "clerk refund"])
def test_a_click_on_a_withdrawn_approval_runs_nothing_and_shows_that(server, tab, id, request_):
    approval = tab.say(f"{request_} {id}").last_part
    tab.say("never mind").decide(approval)
    assert (tab.error, {part[1] for part in tab.shown[1]}) == (None, {"output-error"})
    assert (tab.shown[2:], effects(server, id)) == ([["never mind"], ["Heard: never mind"]], [])


def test_a_message_that_is_refused_withdraws_nothing(server, tab, id):
    approval = tab.say(f"refund {id}").last_part
    assert "Mind your language." in tab.say("darn").error
    assert (tab.decide(approval).error, effects(server, id)) == (None, ["refund"])


def test_a_partly_done_call_keeps_its_approval_and_a_later_click_counts(server, tab, id):
    approval = tab.say("deliver later").last_part
    assert (tab.say("any news?").shown[-1], pending(server, id)) == (["Heard: any news?"], ["approval"])
    assert tab.decide(approval).shown[1][1][:2] == ["tool-book", "output-available"]
    server.client.post(f"callbacks/{approval['input']['notify']}", json=3).raise_for_status()
    eventually(lambda: tab.do("resumeStream").messages[-1]["metadata"]["status"] == "completed")
    assert tab.shown[1][0][3] == {"got": 3}
    tab.check_reload()


def test_an_answer_in_an_earlier_message_counts(server, tab, id):
    tab.say("listen bell")
    question = tab.say("ask How many?").last_part
    assert (tab.say("a moment").shown[-1], pending(server, id)) == (["Heard: a moment"], ["question"])
    tab.do("addToolOutput", {"tool": "question", "toolCallId": question["toolCallId"], "output": 3}).do("sendMessage")
    assert (tab.error, pending(server, id)) == (None, [])
    assert tab.do("resumeStream").shown[3][0][3] == "answered 3"


def test_a_message_gets_a_reply_while_a_signal_is_awaited(node, server, tab, id):
    assert (
        tab.say("listen bell").say("any news?").say("any news?").shown[2:] == [["any news?"], ["Heard: any news?"]] * 2
    )
    watching = Tab(node, server, id, "maria")
    watching.start("resumeStream")
    eventually(lambda: watching.status == "streaming")
    post(server, "maria", f"sessions/{id}/signals/bell", value="rung")
    assert watching.rested().shown[1][0][3] == "signalled rung"
    watching.check_reload()


# Double clicks


def test_a_double_click_makes_one_turn_and_one_approval(server, tab, id):
    tab.double_click(f"refund {id}")
    eventually(lambda: "approval-requested" in str(tab.rested().shown))
    approval = tab.last_part
    assert (tab.error, [message["role"] for message in tab.messages]) == (None, ["user", "user", "assistant"])
    assert (tab.say(f"refund {id}").error, pending(server, id)) == (None, ["approval"])
    assert (tab.decide(approval).error, effects(server, id)) == (None, ["refund"])
    assert tab.reloaded().shown == [tab.shown[0], tab.shown[2]]
    assert tab.do("regenerate").error is None and effects(server, id) == ["refund"]


def test_the_same_text_counts_again_once_it_is_answered_or_cancelled(server, tab, id):
    assert tab.say("hello").say("hello").shown == [["hello"], ["Heard: hello"]] * 2
    tab.say(f"refund {id}")
    post(server, "maria", f"sessions/{id}/cancel")
    assert (len(tab.say(f"refund {id}").reloaded().messages), pending(server, id)) == (8, ["approval"])


# Regenerating and editing


@pytest.mark.parametrize("at", [0, 1])
def test_an_older_message_is_not_regenerated(tab, at):
    before = tab.say("one").say("two").shown
    assert "newest message" in tab.do("regenerate", {"messageId": tab.messages[at]["id"]}).error
    assert "newest message" in tab.do("regenerate").error
    assert tab.reloaded().shown == before


def test_an_older_message_is_not_sent_again_as_an_edit_that_changes_nothing(tab):
    assert "newest message" in tab.say("one").say("two").say("one", messageId=tab.messages[0]["id"]).error


@pytest.mark.parametrize("retry", ["regenerate", "sendMessage"])
@pytest.mark.parametrize("change", ["text", "file"])
def test_a_refused_edit_stays_refused(tab, change, retry):
    def picture(data):
        return [{"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{data}"}]

    before = tab.say("one", files=picture("AAAA")).shown
    assert tab.do("regenerate").shown == before
    text, data = ("two", "AAAA") if change == "text" else ("one", "BBBB")
    assert "cannot be edited" in tab.say(text, files=picture(data), messageId=tab.messages[0]["id"]).error
    assert "cannot be edited" in tab.do(retry).error
    assert (len(tab.messages), tab.reloaded().shown) == (1, before)


def test_a_message_that_the_hook_rewrote_can_be_regenerated(tab):
    for each in (tab.say("my pin is 1234"), tab.reloaded()):
        assert (each.do("regenerate").error, each.shown[1]) == (None, ["Heard: my pin is [hidden]"])
