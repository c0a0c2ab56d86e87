"""Telling a model which calls ran in the part of its history that a rewind or a fork takes back."""

from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from outlast import events as ev
from outlast.core import ids
from outlast.core.text import as_json, clip
from outlast.core.tokens import mask
from outlast.errors import JournalDamaged
from outlast.journal import Store, codec
from outlast.messages import Call, text_of
from outlast.runtime.sessions.journal import Journal

_LISTED = 50
_HEADING = "[Outlast] A part of this conversation was taken back, but these calls in it were not undone:"


@dataclass
class _Ran:
    tool: str
    arguments: str
    outcome: str = "may have taken effect"
    role: str = ""
    """For a step or an undo: which one it is."""


async def calls_since(journal: Journal, checkpoint: int) -> str | None:
    ran, inherited = await _ran(
        journal.store, journal.id, lambda event: event.seq == checkpoint, journal.state.withheld
    )
    lines = [f"- {count} earlier calls of {tool}" for tool, count in Counter(r.tool for r in ran[:-_LISTED]).items()]
    lines += [mask(f"- {call.role}{call.tool}({call.arguments}) {call.outcome}") for call in ran[-_LISTED:]]
    return "\n".join([_HEADING, *inherited, *lines]) if inherited or lines else None


async def _ran(
    store: Store, session_id: str, begins: Callable[[ev.Event], bool], withheld: Container[int]
) -> tuple[list[_Ran], list[str]]:
    """The calls from an event on, with those of children, and what a fork was told of its source's."""
    nonce, begun = "", False
    arguments: dict[str, str] = {}
    proposals: dict[str, ev.Proposed] = {}
    ran: dict[str, _Ran] = {}
    first_requests: dict[str, str] = {}
    inherited: list[str] = []
    async for event in codec.scan(store, session_id, attachments=False):
        nonce = event.nonce if isinstance(event, ev.SessionStart) else nonce
        if not (begun := begun or begins(event)):
            continue
        hidden = event.seq in withheld
        if isinstance(event, ev.Replied) and not hidden:
            arguments |= {p.id: _short(p.arguments) for p in event.parts if isinstance(p, Call)}
        elif isinstance(event, ev.Proposed):
            proposals[event.call] = event
            if event.parent in arguments:  # The steps of a withheld call would give its arguments away.
                arguments[event.call] = _short(event.arguments)
        elif isinstance(event, ev.CallEdited) and event.call in arguments:
            arguments[event.call] = _short(event.arguments)
        elif isinstance(event, ev.CallEdited):
            arguments[event.call] = clip(mask(as_json(event.arguments)), 300)
        elif isinstance(event, ev.CallStarted | ev.ChildPrepared):
            role = f"the {step.kind} {step.name!r}, " if (step := proposals.get(event.call)) else ""
            ran[event.call] = _Ran(event.tool, arguments.get(event.call, "withheld"), role=role)
            if isinstance(event, ev.ChildPrepared):
                first_requests.setdefault(event.agent_id, ids.call_key(nonce, event.call))
        elif isinstance(event, ev.CallResult) and event.outcome == "not_started":
            ran.pop(event.call, None)
        elif isinstance(event, ev.CallResult) and event.call in ran and not event.outcome:
            step = proposals.get(event.call)
            hidden = hidden or (step is not None and event.call not in arguments)
            shown = "(withheld)" if hidden else clip(mask(text_of(event.content)), 200)
            ran[event.call].outcome = f"{'failed' if event.is_error else 'returned'}: {shown}"
            if step and step.kind == "undo" and not event.is_error:
                del ran[event.call]
                ran.pop(ids.step_id(step.parent or "", "step", step.name), None)
        elif isinstance(event, ev.Notice) and event.topic == "history" and not hidden:
            inherited.append(event.text.removeprefix(f"{_HEADING}\n"))
    found = list(ran.values())
    for child_id, request_id in first_requests.items():
        child = Journal(store, child_id)
        with suppress(JournalDamaged):  # Its delegation is listed all the same.
            await child.refresh()
            found += (await _ran(store, child_id, partial(_delivers, request_id), child.state.withheld))[0]
    return found, inherited


def _short(arguments: object) -> str:
    return clip(mask(as_json(arguments)), 300)


def _delivers(request_id: str, event: ev.Event) -> bool:
    return isinstance(event, ev.TurnStart) and event.request_id == request_id
