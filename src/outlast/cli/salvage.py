"""`outlast salvage`."""

import asyncio
from typing import Annotated

import typer

from outlast.admin.salvage import command as salvaging
from outlast.cli.options import JsonOption, StoreOption
from outlast.cli.terminal import out, plain_data
from outlast.core.operations.doubts import ANY_TOOL, signature
from outlast.core.tokens import mask_data
from outlast.journal import open_store

app = typer.Typer()

_LISTED = 20


@app.command()
def salvage(
    id: Annotated[str, typer.Argument(metavar="ID", help="The damaged session.")],
    new_id: Annotated[str | None, typer.Option("--to", help="The new session's id. Default: ID-salvaged.")] = None,
    agent: Annotated[str | None, typer.Option("--agent-name", help="The agent's name, if it cannot be read.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a new, working session from a damaged journal, which is not changed. Or repair a guard's scope."""
    report = asyncio.run(salvaging.salvage(open_store(store), id, new_id, agent))
    if as_json:
        unknown = [
            {"tool": doubt.tool, "arguments": doubt.arguments, "session_id": doubt.session_id, "cause": doubt.cause}
            for doubt in report.doubts
        ]
        out.json(mask_data(plain_data(report) | {"doubts": unknown}))
        return
    lines = [f"Made session {report.session_id} from the {report.events_read} readable events of {id}."]
    if report.original:
        lines = [f"Repaired the scope {id} from its {report.events_read} readable events."]
    lines += [
        f"  {loss.session_id}{f', line {loss.line}' if loss.line else ''}: {loss.problem}."
        for loss in report.losses[:_LISTED]
    ] or ["  No damaged line was found."]
    if len(report.losses) > _LISTED:
        lines.append(f"  And {len(report.losses) - _LISTED} more, which --json lists.")
    if report.original:
        lines.append(f"The damaged journal is kept, gzipped, as its blob {report.original}.")
    if report.left_out:
        lines.append(f"Read, but not copied: {', '.join(f'{n} {type}' for type, n in report.left_out.items())}.")
    for doubt in report.doubts:
        what = "Every tool is held" if doubt.tool == ANY_TOOL else f"{signature(doubt)} may have taken effect"
        lines.append(f"{what}: {doubt.cause}.")
    if report.doubts:
        lines.append("Find out what happened, and record it with `outlast resolve`. `outlast pending` gives the ids.")
    if report.runnable:
        lines.append(f"To go on: outlast resume {report.session_id} -A MODULE:NAME")
    for line in lines:
        out.line(line)
