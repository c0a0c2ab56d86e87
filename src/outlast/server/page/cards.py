"""A card is one thing that needs a person, with all that the decision needs. Afterwards it shows what was decided."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from markupsafe import Markup

from outlast.core.ids import step_id
from outlast.core.tree.pending import PendingItem
from outlast.core.tree.state import TreeState
from outlast.errors import JournalDamaged
from outlast.journal import Summary
from outlast.reports.calls import CallRecord
from outlast.reports.pending import pending, with_earlier
from outlast.runtime import clock
from outlast.runtime.sessions.journal import Journal
from outlast.runtime.sessions.tree import load_tree
from outlast.server.api import damaged, may_ask
from outlast.server.page import choices, subagents
from outlast.server.page.render import call_text, literal, render
from outlast.server.page.transcript import Line, Transcripts, echoes, only_whole

Kind = Literal["failure", "unknown_outcome", "question", "approval", "repeat"]
KINDS: dict[Kind, str] = {
    "failure": "Failures", "unknown_outcome": "Unknown outcomes", "question": "Questions", "approval": "Approvals",
    "repeat": "Possible repeats",
}  # fmt: skip
"""In the order in which they are listed."""
TROUBLE = ("crashed", "failed", "damaged", "too_new")


@dataclass(frozen=True)
class Card:
    key: str
    kind: Kind
    agent: str
    since: datetime
    words: str
    """What a search looks through."""
    html: Markup
    owner: str = ""
    """The session whose call waits, which may be a sub-agent's."""

    @property
    def root_id(self) -> str:
        return self.key.partition("/")[0]

    @property
    def place(self) -> str:
        """Sorts as the list does: by kind, and then the oldest first."""
        return f"{list(KINDS).index(self.kind)}.{self.since.timestamp():018.6f}.{self.key}"


class CardReference(NamedTuple):
    """What a browser keeps about a card, so that any server can later say what became of it."""

    session: str
    pending: str = "failure"
    seq: int = 0
    """How long the root's journal was while the card was still open."""
    owner: str = ""
    """The session that made the call, which may be a sub-agent's."""
    owner_seq: int = 0
    calls: str = ""
    """The ids of the operations that an answer may name, joined by commas. The one that waits is last."""

    @property
    def key(self) -> str:
        return f"{self.session}/{self.pending}"

    def __str__(self) -> str:
        return "/".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "CardReference":
        session, pending_id, seq, owner, owner_seq, calls = text.split("/")
        return cls(session, pending_id, int(seq), owner, int(owner_seq), calls)


async def cards_of(transcripts: Transcripts, journal: Journal, summary: Summary, can_resume: bool) -> list[Card]:
    cards = []
    try:
        if may_ask(summary):
            view = await load_tree(journal)
            questions = pending(view.state)
            cards = [await _question_card(transcripts, summary, view.state, each, questions) for each in questions]
    except JournalDamaged as error:
        summary = damaged(summary, error)
    if summary.state in TROUBLE and not summary.parent:
        watch, turn = CardReference(summary.id), journal.state.turn
        html = render("failure", summary=summary, watch=watch, can_resume=can_resume, turn=turn and turn.seq)
        words = f"{summary.id} {summary.agent} {summary.state} {summary.detail or ''}"
        cards.insert(0, Card(watch.key, "failure", summary.agent, summary.updated, words, html))
    return cards


async def _question_card(
    transcripts: Transcripts, summary: Summary, tree_state: TreeState, question: PendingItem, others: list[PendingItem]
) -> Card:
    [asked] = await with_earlier(transcripts.store, tree_state, [question.pending])
    operation, doubt = question.operation, question.doubt
    states = (tree_state.root, *tree_state.children.values())
    owner = next((state for state in states if operation and operation.id in state.open), None)
    owner_id = owner.id if owner else asked.session_id
    ids = ([doubt.call] if doubt else []) + ([operation.id] if operation else [])
    find = _late_call if doubt and doubt.kind == "conflict" else _call
    call = await find(transcripts, asked.session_id, ids[0])
    held = await _call(transcripts, owner_id, ids[-1]) if asked.held else None
    root, of_owner = await transcripts.of(summary), await transcripts.named(owner_id)
    known = next((state for state in states if state.id == owner_id), None)
    owner_seq = known.seq if known else of_owner.tally.seq if of_owner else 0
    watch = CardReference(summary.id, asked.id, tree_state.root.seq, owner_id, owner_seq, ",".join(ids))
    waiting_since = question.wait.ts if question.wait and question.wait.seq else None
    since = waiting_since or (call and (call.started_at or call.asked.ts)) or summary.updated
    freed = [other.pending.held for other in others if other.pending.held and doubt and other.doubt is doubt]
    # The user's own words are in the root. A sub-agent's prompt was written by a model.
    delegation = next((each for each in root.history.open.values() if each.child), None)
    request = await _prompt(transcripts, root.id, delegation) if owner_id != root.id else None
    prompt, held_prompt = await _prompt(transcripts, asked.session_id, call), await _prompt(transcripts, owner_id, held)
    shown = (held_prompt if held else prompt) if owner_id == root.id else request
    root = await transcripts.of(summary, lambda read: not shown or read.first <= shown.entry.seq)
    said_since = [line for line in root.messages if shown and line.entry.seq > shown.entry.seq]
    case = choices.Situation(
        pending=asked,
        session_id=summary.id,
        is_scope=summary.is_scope,
        trouble=doubt.kind if doubt else None,
        runs_again=bool(doubt) and _runs_again(tree_state, ids[0]),
        freed=freed,
        is_idle=tree_state.root.turn is None,
        said_since=said_since[-1].entry.body if said_since else None,
    )
    is_question = asked.kind == "question"
    editable = operation and question.wait and question.wait.kind == "approval" and not operation.started
    html = render(
        "card",
        case=case,
        summary=summary,
        watch=watch,
        pending=asked,
        doubt=doubt,
        call=call,
        held=held,
        prompt=prompt,
        held_prompt=held_prompt,
        since=since,
        context=root.context,
        request=request,
        said_since=said_since,
        choices=[] if is_question else choices.choices(case),
        approve_edited=choices.approve_edited(case) if editable else None,
        answer=choices.answer(case) if is_question else None,
    )
    calls = [
        call_text(asked.tool, asked.arguments),
        call_text(asked.held.name, asked.held.arguments) if asked.held else "",
    ]
    about = [asked.idempotency_key or "", asked.message, literal(root.context, None) if root.context else ""]
    words = " ".join([summary.id, summary.agent, *calls, *about, *asked.approved_by])
    return Card(watch.key, asked.kind, summary.agent, since, words, html, owner_id)


async def _call(transcripts: Transcripts, session_id: str, id: str) -> CallRecord | None:
    transcript = await transcripts.named(session_id, lambda read: read.knows(id))
    return transcript.history.calls.get(id) if transcript else None


async def _prompt(transcripts: Transcripts, session_id: str, call: CallRecord | None) -> Line | None:
    if not call:
        return None
    transcript = await transcripts.named(session_id, lambda read: read.prompt_of(call) or not read.tally.turns)
    return transcript.prompt_of(call) if transcript else None


async def _late_call(transcripts: Transcripts, session_id: str, id: str) -> CallRecord | None:
    """The call behind a conflict, whose id is made from that call's and from the attempt that returned late."""
    transcript = await transcripts.named(session_id, only_whole)
    for call in reversed(transcript.history.calls.values()) if transcript else ():
        if any(step_id(call.id, "conflict", str(attempt + 1)) == id for attempt in range(len(call.attempts))):
            return call
    return None


def _runs_again(tree_state: TreeState, id: str) -> bool:
    """Whether a call starts again once it is said not to have happened. One whose result has been given does not."""
    operation, turn = tree_state.find(id), tree_state.root.turn
    return operation is not None and (operation.kind == "undo" or not (turn and turn.stopping))


async def outcome(
    transcripts: Transcripts, summary: Summary | None, watch: CardReference, open_keys: Iterable[str]
) -> Markup:
    """What takes the place of a card's buttons once it is no longer open."""
    entries, final, stopping, deadline, call = [], True, None, None, None
    if summary and summary.state != "deleted" and watch.calls:
        ids = watch.calls.split(",")
        owner = await transcripts.named(watch.owner, lambda read: all(map(read.knows, ids)))
        waited = owner.history.calls.get(ids[-1]) if owner else None
        root = await transcripts.of(summary, lambda read: waited and read.reaches(waited.asked.ts))
        lines = [line for id in ids[:-1] for line in root.about.get(id, ())]
        lines += subagents.in_context(root, waited) if waited else root.about.get(ids[-1], ())
        entries = [line.entry for line in lines if line.entry.seq > watch.seq]
        if owner and owner.id != root.id:
            entries += [line.entry for line in owner.about.get(ids[-1], ()) if line.entry.seq > watch.owner_seq]
        entries.sort(key=lambda entry: entry.ts)
        final = not (owner and ids[-1] in owner.history.open)
        stopping = root.stopping if root.stopping and root.stopping.seq > watch.seq else None
        if owner:
            deadline, call = owner.deadline(ids[-1]), owner.history.open.get(ids[-1])
    is_approved = call and call.decisions and call.decisions[-1].approved
    decision = next((entry for entry in entries if entry.kind == "decision"), None)
    later = [entry for entry in entries if entry is not decision and not echoes(entry, decision)]
    # The id of a hold begins with that of the unknown outcome which causes it.
    superseded = any(key.startswith(f"{watch.key}-") for key in open_keys)
    return render(
        "outcome",
        summary=summary,
        watch=watch,
        decision=decision,
        later=later[-2:],
        stopping=stopping,
        expired_at=deadline if deadline and deadline <= (stopping.ts if stopping else clock.now()) else None,
        awaits_caller=bool(is_approved and call and call.kind == "guarded" and not call.attempts),
        superseded=superseded,
        final=final,
    )
