"""Commands that change a session. Only `delete` and `prune` erase anything: the others append to its journal."""

import asyncio
import re
from datetime import datetime, timedelta
from typing import Annotated

import typer

from outlast.admin import deletion
from outlast.cli.options import SessionArgument, StoreOption, load_agent
from outlast.cli.terminal import out
from outlast.errors import UsageError
from outlast.journal import FileStore, SessionQuery, Store, open_store
from outlast.runtime import clock
from outlast.session import Session

app = typer.Typer()

Checkpoint = Annotated[int, typer.Argument(metavar="CHECKPOINT", help="Its number, from `outlast show`.")]


@app.command()
def compact(
    session: SessionArgument,
    agent: Annotated[
        str | None,
        typer.Option("--agent", "-A", envvar="OUTLAST_AGENT", metavar="MODULE:NAME", help="The agent to summarise."),
    ] = None,
    excerpts: Annotated[bool, typer.Option("--excerpts", help="Keep excerpts, and call no model.")] = False,
    store: StoreOption = None,
) -> None:
    """Replace the older history by a summary."""
    if excerpts:
        opened = Session(session, store=store)
    elif agent:
        opened = load_agent(agent).session(session, store=store)
    else:
        raise UsageError("Name the agent that is to summarise with -A, or give --excerpts.")
    out.line("Compacted." if asyncio.run(opened.compact(summarize=not excerpts)) else "There is nothing to compact.")


@app.command()
def withhold(
    session: SessionArgument,
    seq: Annotated[int, typer.Argument(metavar="SEQ", help="The event's number, from `outlast show`.")],
    store: StoreOption = None,
) -> None:
    """Hide one prompt, reply or result from the model. It stays in the journal."""
    asyncio.run(Session(session, store=store).withhold(seq))
    out.line(f"Event {seq} is withheld from the model. It stays in the journal.")


@app.command()
def fork(
    session: SessionArgument,
    checkpoint: Checkpoint,
    new_id: Annotated[str, typer.Argument(metavar="NEW_ID", help="The id for the copy.")],
    store: StoreOption = None,
) -> None:
    """Copy the history up to a checkpoint into a new session."""
    asyncio.run(Session(session, store=store).fork(checkpoint, new_id))
    out.line(f"Forked {session} at checkpoint {checkpoint} as {new_id}.")


@app.command()
def rewind(
    session: SessionArgument,
    checkpoint: Checkpoint,
    files: Annotated[bool, typer.Option("--files", help="Also restore what a workspace's file tools changed.")] = False,
    store: StoreOption = None,
) -> None:
    """Go back to a checkpoint. No effect is undone, unless you give --files."""
    if restored := asyncio.run(Session(session, store=store).rewind(checkpoint, files=files)):
        for file in restored.files:
            out.line(f"Restored {file}")
        for command in restored.commands:
            out.line(f"Not taken back: {command}")
    out.line(
        f"Rewound to checkpoint {checkpoint}. What {'other' if files else 'the'} calls since then did is not undone."
    )


@app.command()
def end(session: SessionArgument, store: StoreOption = None) -> None:
    """End a session and its sub-agents. They can still be read and forked."""
    asyncio.run(Session(session, store=store).end())
    out.line("Ended.")


@app.command()
def delete(
    session: SessionArgument,
    force: Annotated[bool, typer.Option("--force", help="Also with an open turn or an unknown outcome.")] = False,
    store: StoreOption = None,
) -> None:
    """Erase a session with its sub-agents, mail and attachments. This cannot be undone."""
    asyncio.run(Session(session, store=store).delete(force=force))
    out.line(f"Deleted {session}. Its id takes no more requests.")


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="How long unused, such as 90d, 12h, 30m or 45s.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and delete nothing.")] = False,
    store: StoreOption = None,
) -> None:
    """Delete old sessions, except guard scopes and those that are open, waiting or in doubt."""
    if not (age := re.fullmatch(r"([0-9]{1,5})([dhms])", older_than)):
        raise UsageError(f"An age is up to five digits and d, h, m or s, such as 90d, not {older_than!r}.")
    seconds = int(age[1]) * {"d": 86_400, "h": 3_600, "m": 60, "s": 1}[age[2]]
    asyncio.run(_prune(open_store(store), clock.now() - timedelta(seconds=seconds), dry_run))


@app.command()
def reindex(store: StoreOption = None) -> None:
    """Build a folder's index again from its journals, after you copied some in or changed one by hand."""
    if not isinstance(opened := open_store(store), FileStore):
        raise UsageError("Only a folder has an index to build again. `outlast copy` brings sessions into a database.")
    asyncio.run(opened.reindex())
    counts = asyncio.run(opened.sessions(SessionQuery(limit=1, counts=True))).counts
    out.line(f"Sessions in the index of {opened.folder}: {sum(counts.values()):,}.")


async def _prune(store: Store, before: datetime, dry_run: bool) -> None:
    verb, deleted, kept = "Would delete" if dry_run else "Deleted", 0, 0
    async for id, reason in deletion.prune(store, before, dry_run):
        out.line(f"Kept {id}: {reason}." if reason else f"{verb} {id}.")
        deleted, kept = deleted + (not reason), kept + bool(reason)
    out.line(f"{verb} {deleted:,} of the {deleted + kept:,} sessions last used before {before:%Y-%m-%d %H:%M %Z}.")
