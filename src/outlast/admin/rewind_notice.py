"""Telling a model which calls ran in the part of its history that a rewind or a fork takes back."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial

from outlast import events as ev
from outlast.core import ids
from outlast.core.text import as_json, clip
from outlast.core.tokens import mask
from outlast.errors import JournalDamaged
from outlast.journal import Store, codec
from outlast.messages import text_of
from outlast.reports.calls import NOTHING_WITHHELD, CallHistory, CallRecord, Withholding
from outlast.runtime.sessions.journal import Journal

_LISTED = 50
_HEADING = "[Outlast] A part of this conversation was taken back, but these calls in it were not undone:"


async def calls_since(journal: Journal, checkpoint: int, restored: Container[str] = ()) -> str | None:
    """It leaves out the calls whose files are `restored` now, or have been before."""
    history, notices = await _read(journal.store, journal.id, lambda event: event.seq == checkpoint)
    ran = [
        (call.tool, _describe(call, withheld))
        for call, withheld in await _ran(journal.store, history)
        if call.id not in restored and call.id not in journal.state.matches.restored
    ]
    # A fork has been told of its source's calls, and that notice is taken back too.
    lines = [each.text.removeprefix(f"{_HEADING}\n") for each in notices if each.seq not in history.withheld]
    lines += [f"- {count} earlier calls of {tool}" for tool, count in Counter(t for t, _ in ran[:-_LISTED]).items()]
    lines += [line for _, line in ran[-_LISTED:]]
    return "\n".join([_HEADING, *lines]) if lines else None


async def all_calls_since(journal: Journal, checkpoint: int) -> list[CallRecord]:
    """Those that may have left an effect, with the calls of its sub-agents, in the order in which they started."""
    history, _ = await _read(journal.store, journal.id, lambda event: event.seq == checkpoint)
    calls = (call for call, _ in await _ran(journal.store, history) if call.attempts)
    return sorted(calls, key=lambda call: call.attempts[-1].ts)


async def _read(
    store: Store, session_id: str, begins: Callable[[ev.Event], bool]
) -> tuple[CallHistory, list[ev.Notice]]:
    """The calls, and the notices about history, from an event on."""
    history, notices, begun = CallHistory(), [], False
    async for event in codec.scan(store, session_id, attachments=False):
        if (begun := begun or begins(event)) or isinstance(event, ev.SessionStart):
            history.add(event)
        if begun and isinstance(event, ev.Notice) and event.topic == "history":
            notices.append(event)
    return history, notices


async def _ran(
    store: Store, history: CallHistory, inherited: Withholding = NOTHING_WITHHELD
) -> list[tuple[CallRecord, Withholding]]:
    """A session's calls, and then those of its sub-agents, each with what a model must not be told of it."""
    found = [(call, history.withholding(call, inherited)) for call in _not_undone(history)]
    delegations: dict[str, list[CallRecord]] = {}
    for call in history.calls.values():
        if call.child:
            delegations.setdefault(call.child.agent_id, []).append(call)
    for child_id, calls in delegations.items():
        with suppress(JournalDamaged):  # Its delegation is listed all the same.
            of_child, _ = await _read(store, child_id, partial(_delivers, {call.key for call in calls}))
            # A sub-agent remembers its earlier tasks, so the strictest of its delegations covers all its calls.
            found += await _ran(store, of_child, max(history.withholding(call, inherited) for call in calls))
    return found


def _delivers(request_ids: set[str], event: ev.Event) -> bool:
    return isinstance(event, ev.TurnStart) and event.request_id in request_ids


def _not_undone(history: CallHistory) -> Iterator[CallRecord]:
    """The calls that may have left an effect. A step and the undo that reversed it are both left out."""
    undone = set()
    for call in history.calls.values():
        result, undo = call.result, call.proposal
        if undo and undo.kind == "undo" and result and not (result.is_error or result.synthetic):
            undone |= {call.id, ids.step_id(call.parent.id if call.parent else "", "step", undo.name)}
    for call in history.calls.values():
        had_no_effect = call.result and call.result.outcome in ("not_started", "undone")
        if call.started_at and call.id not in undone and not had_no_effect:
            yield call


def _describe(call: CallRecord, withheld: Withholding) -> str:
    arguments = "withheld" if withheld.arguments else clip(mask(as_json(call.arguments)), 300)
    role, outcome = "", "may have taken effect"
    if step := call.proposal:  # A body may make a step's name from its arguments.
        role = f"the {step.kind} " if withheld.arguments else f"the {step.kind} {step.name!r}, "
    if (result := call.result) and not result.synthetic:
        shown = "(withheld)" if withheld.result else clip(mask(text_of(result.content)), 200)
        outcome = f"{'failed' if result.is_error else 'returned'}: {shown}"
    return mask(f"- {role}{call.tool}({arguments}) {outcome}")
