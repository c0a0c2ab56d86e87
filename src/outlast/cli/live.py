"""Show a turn's progress: the model's text as it arrives, and a line for each call, result and child."""

from collections import defaultdict

from msgspec.structs import replace

from outlast import events as ev
from outlast.cli.terminal import BOLD, CYAN, DIM, GREEN, MAGENTA, RED, YELLOW, Screen, one_line
from outlast.core.text import clip
from outlast.messages import Call, text_of
from outlast.reports.timeline import Entry, Timeline
from outlast.reports.wording import Kind

MARKS: dict[Kind, tuple[str, str]] = {
    "user": (">", BOLD),
    "assistant": ("<", BOLD),
    "call": ("→", CYAN),
    "result": ("✓", GREEN),
    "error": ("✗", RED),
    "synthetic": ("?", YELLOW),
    "waiting": ("!", YELLOW),
    "wait": ("…", CYAN),
    "decision": ("✓", MAGENTA),
    "child": ("↳", MAGENTA),
    "crash": ("✗", RED),
    "turn": ("─", DIM),
    "note": ("·", DIM),
}
# These would only repeat the user's prompt, the final report, or the lines already shown for a call.
_UNSHOWN = ev.TurnStart | ev.InFlightEnd | ev.Doubted | ev.Notice


class Live:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._timelines: defaultdict[str | None, Timeline] = defaultdict(Timeline)
        self._announced: set[str] = set()
        self._streamed = self._in_line = False
        self.answer_shown = False

    def feed(self, event: ev.Event) -> None:
        if isinstance(event, ev.TextDelta):
            if not event.origin:  # Parallel children's text would interleave, so only their results are shown.
                self._text(event.text)
            return
        if isinstance(event, ev.Retrying):
            self._streamed &= bool(event.origin)
            title = f"Dropping that reply, and asking again in {event.delay:.1f} s"
            self._entry(Entry(0, event.ts, "waiting", title, f"({event.error})"), event.origin)
        elif isinstance(event, ev.Replied):
            self._reply(event)
        elif isinstance(event, ev.Proposed):
            self._announced.add(event.call)
        elif isinstance(event, ev.CallStarted) and event.attempt == 1 and event.call not in self._announced:
            self._entry(Entry(0, event.ts, "call", event.tool), event.origin)
        if isinstance(event, ev.InFlightEnd):
            self._timelines.pop(event.origin, None)
        if isinstance(event, _UNSHOWN) or (isinstance(event, ev.Resolved) and event.by == "retry"):
            return
        for entry in self._timelines[event.origin].feed(event):
            if entry.kind not in ("assistant", "turn"):
                # Drop the first line of a delegation's result: it holds the child's id, which was already shown.
                answer = isinstance(event, ev.CallResult) and event.child and entry.body.partition("\n")[2]
                self._entry(replace(entry, body=answer or entry.body), event.origin)

    def end_line(self) -> None:
        if self._in_line:
            self._screen.line()
        self._in_line = False

    def _reply(self, event: ev.Replied) -> None:
        calls = {part.id for part in event.parts if isinstance(part, Call)}
        self._announced |= calls
        if not event.origin:
            if not self._streamed:
                self._text(text_of(event.parts))
            self.end_line()
            self._streamed, self.answer_shown = False, not calls

    def _text(self, text: str) -> None:
        if text:
            self._screen.write(text)
            self._streamed, self._in_line = True, not text.endswith("\n")

    def _entry(self, entry: Entry, origin: str | None) -> None:
        self.end_line()
        mark, style = MARKS[entry.kind]
        indent = f"    [{origin[:-12]}] " if origin else "  "  # A child's name, and enough of its id to tell it apart.
        head = f"{mark} {one_line(entry.title)}"
        body = clip(one_line(entry.body[:1000]), max(20, self._screen.width - len(indent + head) - 2))
        self._screen.line((indent, DIM), (head, style), (f"  {body}".rstrip(), DIM))
