"""What a journal adds up to, for a reader."""

from dataclasses import dataclass

from outlast import events as ev
from outlast.core.prompt.answers import answer_text
from outlast.messages import NO_USAGE, Usage


@dataclass
class Tally:
    seq: int = 0
    usage: Usage = NO_USAGE
    """With that of each child, once it has answered."""
    turns: int = 0
    replies: int = 0
    calls: int = 0
    """The calls, steps and undos that have started."""
    output: str | None = None
    """The answer of the newest turn, if that completed."""
    _text: str = ""

    def add(self, event: ev.Event) -> None:
        self.seq = event.seq
        if isinstance(event, ev.Replied):
            self.replies, self.usage, self._text = self.replies + 1, self.usage + event.usage, answer_text(event.parts)
        elif (isinstance(event, ev.CallStarted) and event.attempt == 1) or isinstance(event, ev.ChildPrepared):
            self.calls += 1
        elif isinstance(event, ev.CallResult) and event.child:
            self.usage += event.child.usage
        elif isinstance(event, ev.Compacted | ev.Billed):
            self.usage += event.usage
        elif isinstance(event, ev.TurnStart):
            self.turns, self.output = self.turns + 1, None
        elif isinstance(event, ev.TurnEnd) and event.status == "completed":
            self.output = self._text
