"""`effects`: searching the ledger."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from outlast.cli.options import JsonOption, StoreOption, place_of
from outlast.cli.terminal import BOLD, DIM, err, one_line, out
from outlast.core.ledger.effects import Effect
from outlast.core.text import as_json as json_text
from outlast.core.text import clip
from outlast.errors import UsageError
from outlast.journal import Store, open_store
from outlast.journal.effect_query import EffectQuery
from outlast.reports.effects import as_csv, page

app = typer.Typer()
_TIME = "A date or a time, such as 2031-05-17 or 2031-05-17T09:30. In UTC unless it has an offset."


@app.command()
def effects(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="WORDS", help="To look for in arguments, contexts and names.")
    ] = None,
    tool: Annotated[str | None, typer.Option("--tool", metavar="NAME", help="Only this tool's.")] = None,
    by: Annotated[str | None, typer.Option("--by", metavar="NAME", help="Approved or resolved by this person.")] = None,
    state: Annotated[
        str | None, typer.Option("--state", metavar="STATE", help="running, done, failed, unknown or undone.")
    ] = None,
    since: Annotated[str | None, typer.Option("--since", metavar="TIME", help=_TIME)] = None,
    until: Annotated[str | None, typer.Option("--until", metavar="TIME", help="Started before this time.")] = None,
    limit: Annotated[int, typer.Option("--limit", metavar="N", help="How many to show.")] = 100,
    after: Annotated[str, typer.Option("--after", metavar="NEXT", help="Go on from the page before.")] = "",
    store: StoreOption = None,
    as_json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """List what tools have done in all sessions, the newest first."""
    if as_json and csv:
        raise UsageError("Give --json or --csv, not both.")
    wanted: Any = state
    query = EffectQuery(words=" ".join(words or ()), tool=tool, by=by, state=wanted, limit=limit, after=after)
    asyncio.run(_effects(open_store(store), replace(query, since=_time(since), until=_time(until)), as_json, csv))


def _time(text: str | None) -> datetime | None:
    try:
        time = None if text is None else datetime.fromisoformat(text)
    except ValueError as error:
        raise UsageError(f"{text!r} is not a time. {_TIME}") from error
    return time.replace(tzinfo=UTC) if time and time.tzinfo is None else time


async def _effects(store: Store, query: EffectQuery, as_json: bool, csv: bool) -> None:
    found = await page(store, query)
    if as_json:
        return out.json(found)
    if csv:
        out.write(as_csv(found.effects))
    elif not found.effects:
        err.line(f"No such effects in {place_of(store)}.")
    for each in () if csv else found.effects:
        _draw(each)
    if found.next:
        err.line(f"There are more. For the next page, add: --after {found.next}")


def _draw(effect: Effect) -> None:
    call = f"{'undo of ' if effect.is_undo else ''}{one_line(effect.tool)} {clip(json_text(effect.arguments), 200)}"
    out.line((f"{effect.at:%Y-%m-%d %H:%M:%S}  ", DIM), (f"{effect.state:<7}", BOLD), f"  {call}")
    notes = [f"session {effect.session_id}"]
    if effect.approved_by:
        notes.append(f"approved by {', '.join(effect.approved_by)}")
    if effect.resolved_by:
        notes.append(f"resolved by {effect.resolved_by}")
    if effect.output is not None:
        notes.append(f"gave {clip(json_text(effect.output), 200)}")
    out.line(" " * 30, (one_line("; ".join(notes)), DIM))
