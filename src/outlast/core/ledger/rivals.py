"""Which of the entries that a store has found are a claim's rivals."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from outlast.core.ledger.claims import HOLD_SECONDS, Claim, Refusal
from outlast.core.ledger.entries import OPEN, LedgerEntry, Standing

Known = Mapping[str, tuple[LedgerEntry, Standing]]


def refusal(claim: Claim, known: Known) -> Refusal | None:
    """`known` holds the claim's own entry, every possible rival, and their successors. Caps are judged apart."""
    if (own := known.get(claim.id)) and any(own[0].successors.values()):
        return Refusal(replaced=True)
    held_by = (_last_successor(id, claim, known) for id in claim.held_by)
    ids = dict.fromkeys(id for id in (*held_by, *_matching(claim, known)) if id in known and id != claim.id)
    rivals = tuple(rival for id in ids if (rival := known[id][0].as_rival(claim, known[id][1])))
    return Refusal(rivals) if any(claim.passed.get(rival.id) != rival.state for rival in rivals) else None


def _last_successor(id: str, claim: Claim, known: Known) -> str:
    passed = {claim.id, id}
    while id in known and known[id][1].state == "ruled_out":
        if not (successors := known[id][0].successors.keys() - passed):
            break
        passed.add(id := min(successors))
    return id


def _matching(claim: Claim, known: Known) -> Iterator[str]:
    successes: dict[bool, list[tuple[object, str]]] = {False: [], True: []}
    doubted_since = claim.at - timedelta(seconds=HOLD_SECONDS)
    for id, (entry, standing) in sorted(known.items()):
        subject, state, since = entry.subject, standing.state, standing.since
        if subject is None or subject.is_undo or subject.tool not in claim.tools or id == claim.id:
            continue
        if not subject.session_id and entry.retained and (entry.retained[1].until or claim.at) < claim.at:
            continue
        is_own = subject.root_id == claim.root_id
        if claim.identity is not None and subject.identity == claim.identity and (claim.own_tree or not is_own):
            is_free = state == "ruled_out" and entry.successors.keys() <= {claim.id}
            if state in ("running", "parked") or (not is_own and (state == "unknown" or is_free)):
                yield id
            is_recent = state == "done" and since and claim.done_since and since > claim.done_since
            if is_recent and not (claim.series and subject.root_id.startswith(claim.series)):
                successes[is_own].append((since, id))
        is_alike = subject.context == claim.context and not set(subject.arguments).isdisjoint(claim.arguments)
        # A parked call has a time only if its body was cut off, and a running one only if its process is silent.
        if is_alike and state in OPEN and not is_own and since and since > doubted_since:
            yield id
    yield from (max(each)[1] for each in successes.values() if each)
