"""`ls`, `show` and `pending`. They take no lock, and need no agent's code."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import typer
from msgspec import Struct

from outlast import events as ev
from outlast.cli import exits
from outlast.cli.advice import Advice
from outlast.cli.diagnosis import Interruption, diagnose
from outlast.cli.live import MARKS
from outlast.cli.options import JsonOption, SessionArgument, StoreOption, place_of
from outlast.cli.terminal import BOLD, CYAN, DIM, RED, YELLOW, complain, count, err, one_line, out, plain_data
from outlast.core.text import as_json as json_text
from outlast.core.text import clip
from outlast.core.tokens import mask, mask_data
from outlast.core.tree.pending import holding_up
from outlast.errors import JournalDamaged, OutlastError, SessionNotFound
from outlast.journal import SessionQuery, SessionState, Store, Summary, codec, open_store
from outlast.reports import pending as decidable
from outlast.reports.timeline import Entry, Timeline
from outlast.reports.waits import Wait, open_waits
from outlast.reports.wording import instant
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree
from outlast.session import Session

app = typer.Typer()

_BODY_CHARS = 600
_NEWEST_EVENTS = 500
TokensOption = Annotated[bool, typer.Option("--tokens", help="Print callback tokens, which are otherwise masked.")]


@app.command()
def ls(
    state: Annotated[
        list[str] | None, typer.Option("--state", metavar="STATE", help="Only those in this state. May be repeated.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the sessions and their states, with the most recent last."""
    states: Any = state or ()
    summaries = asyncio.run(_summaries(open_store(store), states))
    if as_json:
        out.json(summaries)
    elif not summaries:
        err.line(f"No sessions in {place_of(open_store(store))}.")
    else:
        ids, agents = max(7, *(len(s.id) for s in summaries)), max(5, *(len(s.agent) for s in summaries))
        row = f"%-{ids}s  %-{agents}s  %-11s  %-19.19s  %s"
        out.line((row % ("SESSION", "AGENT", "STATE", "UPDATED (UTC)", "NOTE"), BOLD))
        out.line("\n".join([(row % (s.id, s.agent, s.state, s.updated, _note(s))).rstrip() for s in summaries]))


async def _summaries(store: Store, states: list[SessionState]) -> list[Summary]:
    listed = reversed((await store.sessions(SessionQuery(states=states))).sessions)
    return [await decidable.recounted(store, summary) for summary in listed]


def _note(summary: Summary) -> str:
    notes = ["can be resumed"] if summary.runnable else []
    if summary.wake_at and not summary.runnable:
        notes.append(f"{'due since' if summary.is_ready(clock.now()) else 'wakes at'} {instant(summary.wake_at)}")
    if summary.undecided:
        notes.append(f"{summary.undecided} to decide")
    if summary.detail and summary.detail != summary.state:
        notes.append(clip(one_line(mask(summary.detail)), 80))
    return "; ".join(notes)


class _ChildRow(Struct):
    id: str
    state: str
    children: "list[_ChildRow]"


@app.command()
def show(
    session: SessionArgument,
    full: Annotated[bool, typer.Option("--full", help="Shorten no text, and leave out no earlier event.")] = False,
    tokens: TokensOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a session's timeline. After a crash, say what was in flight and what resume will do."""
    asyncio.run(_show(session, store, full, tokens, as_json))


async def _show(id: str, location: str | None, full: bool, tokens: bool, as_json: bool) -> None:
    store = open_store(location)
    where = store.locate(id)
    if (summary := await store.summary(id)) is None:
        raise SessionNotFound(f"There is no session {id} at {where}.")
    entries: list[Entry] = []
    if not as_json:
        parent = f", sub-agent of {summary.parent}" if summary.parent else ""
        state = (summary.state, RED if summary.state in ("crashed", "failed", "damaged", "too_new") else BOLD)
        out.line((id, BOLD), f" (agent {summary.agent}{parent}): ", state)
    # Print each entry as it is read, so that a damaged journal is shown up to the damage.
    journal, whole = Journal(store, id), full or as_json
    if older := 0 if whole else await _older_events(journal):
        out.line((f"{count(older, 'earlier event')} left out, with their finished sub-agents; --full shows all", DIM))
    children = await _walk(
        journal, entries.append if as_json else lambda entry: _draw(entry, full), whole, older, tokens
    )

    findings, questions, waits, has_turn = [], [], [], False
    if not summary.parent:  # Only the root's journal records doubts and decisions.
        view = await load_tree(journal)
        questions = await decidable.with_earlier(
            store, view.state, [each.pending for each in decidable.pending(view.state)]
        )
        waits, has_turn = open_waits(view.state), view.root.state.turn is not None
        if summary.runnable:
            findings = diagnose(view, view.root.state)
    if as_json:
        report = {"timeline": entries, "children": children, "in_flight": findings, "pending": questions}
        _print_json(plain_data(await decidable.recounted(store, summary)) | report | {"waits": waits}, tokens)
        return
    if children:
        out.line("\n", ("Sub-agents", BOLD))
        _draw_tree(children, "  ")
    advice = Advice(out, id, location, tokens=tokens)
    if waits:
        _draw_waits(summary, waits, tokens)
    if findings:
        _draw_findings(summary, findings, len(await store.inbox(id)))
    # Do not ask about the calls that were just explained, since `resume` may settle them without a person.
    explained = [(finding.session_id, finding.tool, finding.arguments) for finding in findings]
    awaited = [each.pending for each in holding_up(view.state)] if questions else []
    advice.ask([q for q in questions if q in awaited or (q.session_id, q.tool, q.arguments) not in explained])
    if summary.is_ready(clock.now()) and not summary.parent:
        advice.resume("\nGo on with:")
    elif summary.state == "waiting" and has_turn:
        advice.resume("Then go on with:")


def _print_json(value: Any, tokens: bool) -> None:
    out.json(value if tokens else mask_data(plain_data(value)))


async def _older_events(journal: Journal) -> int:
    """How many come before the newest. It is 0 for a damaged journal, which is shown up to the damage."""
    try:
        await journal.refresh()
    except JournalDamaged:
        return 0
    return max(0, journal.state.seq - _NEWEST_EVENTS)


async def _walk(
    journal: Journal, on_entry: Callable[[Entry], None], whole: bool, after: int, tokens: bool = False
) -> list[_ChildRow]:
    """Read a journal past `after`, and those of the descendants that were given a task there or are still at work."""
    store, timeline = journal.store, Timeline(tokens)
    at_work = (call.child.agent_id for call in journal.state.open.values() if after and call.child)
    children = {id: _ChildRow(id, "missing", []) for id in at_work}
    async for event in codec.scan(store, journal.id, after, attachments=False, start=journal.index.before(after + 1)):
        for entry in timeline.feed(event):
            on_entry(entry)
        if isinstance(event, ev.ChildPrepared):
            children.setdefault(event.agent_id, _ChildRow(event.agent_id, "missing", []))
        elif isinstance(event, ev.Forked):
            children.clear()
    for child in children.values():
        if summary := await store.summary(child.id):
            try:
                below = Journal(store, child.id)
                older = 0 if whole else await _older_events(below)
                child.state, child.children = summary.state, await _walk(below, lambda _: None, whole, older)
            except JournalDamaged:
                child.state = "damaged"
    return list(children.values())


def _draw(entry: Entry, full: bool) -> None:
    mark, style = MARKS[entry.kind]
    head, body = f"{'  ' if entry.parent else ''}{mark} {one_line(entry.title)}", entry.body.strip()
    if not full and len(body) > _BODY_CHARS:
        body = f"{body[:_BODY_CHARS]}… ({len(body):,} characters; --full shows all)"
    if entry.until:
        body = f"{body} until {instant(entry.until)}".lstrip()
    costs = [f"{entry.seconds:.1f} s"] if entry.seconds and entry.seconds >= 0.1 else []
    if entry.usage and entry.usage.total_tokens:
        costs.append(count(entry.usage.total_tokens, "token"))
    cost, margin = f"  ({', '.join(costs)})" if costs else "", f"{entry.seq:>4}  {entry.ts:%H:%M:%S}  "
    inline = "\n" not in body and len(margin + head + body + cost) + 2 <= out.width
    out.line((margin, DIM), (head, style), f"  {body}" if inline and body else "", (cost, DIM))
    if not inline:
        out.prose(body, indent=len(margin) + 2)


def _draw_tree(children: list[_ChildRow], prefix: str) -> None:
    for child in children:
        last = child is children[-1]
        out.line((f"{prefix}{'└─' if last else '├─'} ", DIM), f"{child.id}: {child.state}")
        _draw_tree(child.children, prefix + ("   " if last else "│  "))


def _draw_waits(summary: Summary, waits: list[Wait], tokens: bool) -> None:
    out.line("\n", ("Waiting, with no need of a person:", BOLD))
    for wait in waits:
        place = "" if wait.session_id == summary.id else f" in {wait.session_id}"
        until = f", until {instant(wait.until)}" if wait.until else ""
        out.line("  ", (wait.title, CYAN), f" of {wait.tool}{place}{until}")
        if wait.signal is not None:
            out.line(
                f"    For {clip(mask(json_text(wait.arguments)), 200)}. To signal it alone: --wait {wait.operation}"
            )
        if wait.token:
            out.line(f"    Its token: {wait.token}" if tokens else "    --tokens prints its token.")


def _draw_findings(summary: Summary, findings: list[Interruption], mail: int) -> None:
    title = "Its process died. In flight:" if summary.state == "crashed" else "Work is left:"
    out.line("\n", (title, BOLD))
    for finding in findings:
        subject = f"{finding.tool} {clip(mask(json_text(finding.arguments)), 200)}" if finding.tool else "The turn"
        out.line(
            "  ", (subject, YELLOW), ("" if finding.session_id == summary.id else f" in {finding.session_id}", DIM)
        )
        out.prose(f"{finding.known}\nResume {finding.on_resume}", indent=4)
    if mail:
        out.line(f"  First, resume reads {count(mail, 'item')} from the inbox, which may change this.")


@app.command()
def pending(
    session: Annotated[str | None, typer.Argument(metavar="SESSION", help="Default: all in the store.")] = None,
    tokens: TokensOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the approvals, questions and unknown outcomes that a person can decide."""
    raise typer.Exit(asyncio.run(_pending(session, store, tokens, as_json)))


async def _pending(session: str | None, location: str | None, tokens: bool, as_json: bool) -> int:
    store, code, found = open_store(location), 0, []
    unsettled = SessionQuery(unsettled=True, order="id")
    ids = [summary.id for summary in (await store.sessions(unsettled)).sessions] if session is None else [session]
    for id in ids:
        try:
            questions = await Session(id, store=store).pending()
        except OutlastError as error:
            complain(error)
            code = exits.for_error(error)
            continue
        found += [{"root": id} | plain_data(question) for question in questions]
        if questions and not as_json:
            out.write("\n" if len(found) > len(questions) else "")
            out.line((f"Session {id}", BOLD))
            Advice(out, id, location, tokens=tokens).ask(questions)
    if as_json:
        _print_json(found, tokens)
    elif not found and not code:
        err.line("Nothing is pending.")
    return code
