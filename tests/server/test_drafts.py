"""The text that the page and the chat show of a reply that is being written."""

from outlast import events as ev
from outlast.server.drafts import Drafts


def test_a_draft_lasts_through_other_events_until_its_request_is_over():
    drafts = Drafts()
    for event in (ev.TurnStart(seq=4), ev.TextDelta("Hel"), ev.MessageQueued("And?", seq=5), ev.TextDelta("lo")):
        drafts.add("s", event)
    drafts.add("child", ev.TextDelta("Other"))
    assert (drafts.of("s", 4).text, drafts.of("child", 0).text, drafts.of("s", 6)) == ("Hello", "Other", None)
    for event in (ev.Retrying("Overloaded.", 1), ev.TextDelta("Hi")):
        drafts.add("s", event)
    assert (drafts.of("s", 4).text, drafts.of("s", 4).retries) == ("Hi", 1)
    drafts.add("s", ev.Replied((), seq=6))
    assert drafts.of("s", 0) is None
