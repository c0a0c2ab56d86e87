"""The replies that models are writing in this process, for readers that come late or follow no stream."""

from dataclasses import dataclass, field

from outlast import events as ev


@dataclass(slots=True)
class ReplyDraft:
    after: int
    """The `seq` that its first live event followed."""
    pieces: list[str] = field(default_factory=list)
    retry: ev.Retrying | None = None
    retries: int = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Drafts:
    """Those of one running tree of sessions."""

    def __init__(self) -> None:
        self.seqs: dict[str, int] = {}
        """The newest `seq` of each session."""
        self._drafts: dict[str, ReplyDraft] = {}

    def add(self, session_id: str, event: ev.Event) -> None:
        if event.seq:
            self.seqs[session_id] = event.seq
        match event:
            case ev.TextDelta():
                self._draft(session_id).pieces.append(event.text)
            case ev.Retrying():
                draft = self._draft(session_id)
                draft.pieces, draft.retry, draft.retries = [], event, draft.retries + 1
            case ev.Billed() if session_id in self._drafts:
                self._drafts[session_id].pieces = []
            case ev.Replied() | ev.InFlightStart() | ev.InFlightEnd() | ev.TurnEnd():
                self._drafts.pop(session_id, None)

    def _draft(self, session_id: str) -> ReplyDraft:
        if session_id not in self._drafts:
            self._drafts[session_id] = ReplyDraft(self.seqs.get(session_id, 0))
        return self._drafts[session_id]

    def of(self, session_id: str, since: int) -> ReplyDraft | None:
        """`since` is the newest reply that the reader has. A draft from before it is of a request that is over."""
        draft = self._drafts.get(session_id)
        return draft if draft and draft.after >= since else None
