"""Deciding many pending items at once: find them, show them, ask, and decide exactly those."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from outlast.cli import exits
from outlast.cli.advice import Advice
from outlast.cli.terminal import BOLD, complain, err, out
from outlast.core.values import Pending
from outlast.errors import OutlastError, UsageError
from outlast.journal import SessionQuery, open_store
from outlast.session import Session

Kind = Literal["approval", "repeat", "unknown_outcome"]
SessionArgument = Annotated[str | None, typer.Argument(metavar="SESSION", help="Leave it out to filter all sessions.")]
IdArgument = Annotated[
    str | None, typer.Argument(metavar="ID", help="From `outlast pending`. Leave it out to use filters.")
]
AgentFilter = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="All that this agent's sessions ask.")]
ToolFilter = Annotated[str | None, typer.Option("--tool", metavar="NAME", help="All that is about this tool.")]
KindFilter = Annotated[Kind | None, typer.Option("--kind", help="All of this kind.")]
YesOption = Annotated[bool, typer.Option("--yes", help="Decide all that the filters find, without asking.")]


@dataclass(frozen=True)
class Selection:
    session: str | None
    id: str | None
    agent: str | None
    tool: str | None
    kind: Kind | None
    yes: bool

    def __post_init__(self) -> None:
        if bool(self.id) == bool(self.agent or self.tool or self.kind):
            raise UsageError("Give either a session and an id, or at least one of --agent, --tool and --kind.")


def decide_all(
    store: str | None,
    chosen: Selection,
    verb: str,
    kinds: Collection[Kind],
    decide: Callable[[Session[str], str], Awaitable[None]],
) -> None:
    """`kinds` are those that count when no `--kind` is given."""
    found, failed = asyncio.run(_find(store, chosen, verb, [chosen.kind] if chosen.kind else kinds))
    if not found:
        err.line("Nothing that is pending fits.")
        raise typer.Exit(failed)
    for session, pending in found:
        out.line((f"Session {session.id}", BOLD))
        Advice(out, session.id, store).question(pending)
    if not (chosen.yes or typer.confirm(f"{verb.capitalize()} these {len(found)}?", err=True)):
        raise typer.Abort

    async def each() -> int:
        decided = 0
        for session, pending in found:
            try:
                await decide(session, pending.id)
                decided += 1
            except OutlastError as error:
                complain(error)
        return decided

    decided = asyncio.run(each())
    out.line(f"Decided {decided} of {len(found)}. A runner, or `outlast resume --all`, goes on with them.")
    raise typer.Exit(failed or int(decided < len(found)))


async def _find(
    location: str | None, chosen: Selection, verb: str, kinds: Collection[Kind]
) -> tuple[list[tuple[Session[str], Pending]], int]:
    store, failed = open_store(location), 0
    query = SessionQuery(
        unsettled=True, agents=[chosen.agent] if chosen.agent else (), id_prefix=chosen.session or "", order="id"
    )
    found: dict[tuple[str, str], tuple[Session[str], Pending]] = {}
    for summary in (await store.sessions(query)).sessions:
        session = Session[str](summary.id, store=store)
        try:
            items = await session.pending() if chosen.session in (None, summary.id) else []
        except OutlastError as error:
            complain(error)
            items, failed = [], exits.for_error(error)
        for item in items:
            is_unknown = item.kind == "unknown_outcome"
            takes_verb = is_unknown if verb == "resolve" else bool(item.held or not is_unknown)
            tool = item.held.name if item.held and verb != "resolve" else item.tool
            if item.kind in kinds and takes_verb and chosen.tool in (None, tool):
                # An unknown call is listed once for each call that it holds, and is resolved once.
                found.setdefault((summary.id, item.id.split("-")[0] if verb == "resolve" else item.id), (session, item))
    return list(found.values()), failed
