"""Commands that change a session. Each takes its lock and appends to its journal, and none erases anything."""

import asyncio
from typing import Annotated

import typer

from outlast.cli.options import SessionArgument, StoreOption, load_agent
from outlast.cli.terminal import out
from outlast.errors import UsageError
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
def rewind(session: SessionArgument, checkpoint: Checkpoint, store: StoreOption = None) -> None:
    """Go back to a checkpoint. No effect is undone."""
    asyncio.run(Session(session, store=store).rewind(checkpoint))
    out.line(f"Rewound to checkpoint {checkpoint}. What the calls since then did is not undone.")


@app.command()
def end(session: SessionArgument, store: StoreOption = None) -> None:
    """End a session and its sub-agents. They can still be read and forked."""
    asyncio.run(Session(session, store=store).end())
    out.line("Ended.")
