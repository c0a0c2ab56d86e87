"""The fold of what is sent to a session: the messages that wait, and the request ids that make each count once."""

from bisect import bisect_left

from msgspec import Struct, field
from msgspec.structs import replace

from outlast import events as ev
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.archive import Archive
from outlast.core.state.turn import Turn, TurnRecord
from outlast.core.text import digest
from outlast.messages import Content

ANY_TEXT = ""
"""In place of the digest of an input that a hook replaced or refused. A retry then matches by its id alone."""


def fingerprint(content: Content, hook: ev.HookAnswer | None) -> str:
    return ANY_TEXT if hook == "replaced" else digest(content)


class SeenRequest(Struct, frozen=True, array_like=True):
    fingerprint: str
    record: TurnRecord | None = None
    """Of the turn that took it, once that has ended."""


class UnansweredMessage(Struct, frozen=True, array_like=True):
    request_id: str | None
    digest: str


class Inputs(Struct):
    queue: list[ev.MessageQueued] = []
    requests: Archive[SeenRequest] = field(default_factory=lambda: Archive(SeenRequest))
    refusals: dict[str, ev.InputRefused] = {}
    """By request id."""
    unanswered: UnansweredMessage | None = None
    """The newest interactive message, until the model has answered it or its turn is to end."""

    @property
    def unchecked(self) -> list[ev.MessageQueued]:
        """The queued messages that no `input` hook has seen."""
        return [message for message in self.queue if message.hook is None]

    def note_request(self, request_id: str | None, content: Content, hook: ev.HookAnswer | None) -> None:
        if request_id is not None:
            self.requests[request_id] = SeenRequest(fingerprint(content, hook))

    def queued(self, event: ev.MessageQueued) -> None:
        self.queue.append(event)
        self.note_request(event.request_id, event.content, event.hook)
        if event.interactive:
            self.unanswered = UnansweredMessage(event.request_id, digest(event.content))

    @property
    def has_interactive(self) -> bool:
        return any(message.interactive for message in self.queue)

    def answered(self) -> None:
        """The messages that the model has been given get no further answer."""
        if self.unanswered and not self.has_interactive:
            self.unanswered = None

    def checked(self, event: ev.InputChecked) -> None:
        message = self.queue[at := self._place_of(event.target)]
        hook = "replaced" if event.content else "passed"
        self.queue[at] = replace(message, content=event.content or message.content, hook=hook)

    def refused(self, event: ev.InputRefused) -> None:
        if event.target:
            del self.queue[self._place_of(event.target)]
            if self.unanswered and self.unanswered.request_id == event.request_id:
                self.unanswered = None
        if event.request_id is not None:
            self.requests[event.request_id] = SeenRequest(ANY_TEXT, TurnRecord.refused(event))
            self.refusals[event.request_id] = event

    def turn_ended(self, turn: Turn) -> None:
        self.answered()
        for id in sorted(turn.request_ids):
            self.requests[id] = SeenRequest(self.requests[id].fingerprint, turn.record)

    def _place_of(self, seq: int) -> int:
        at = bisect_left(self.queue, seq, key=lambda message: message.seq)
        if at == len(self.queue) or self.queue[at].seq != seq:
            raise Inconsistent(f"event {seq} is no queued message")
        return at
