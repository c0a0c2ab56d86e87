"""`outlast schedules`."""

import asyncio
from typing import Annotated

import typer

from outlast.cli.options import JsonOption, StoreOption, load_agent
from outlast.cli.terminal import BOLD, err, one_line, out
from outlast.reports.wording import instant
from outlast.service.firings import list_schedules

app = typer.Typer()


@app.command()
def schedules(
    agents: Annotated[
        list[str] | None,
        typer.Option("--agent", "-A", metavar="MODULE:NAME", help="Also list this agent's. May be repeated."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the schedules, each with its next firing and its latest ones."""
    found = asyncio.run(list_schedules(store, [load_agent(agent) for agent in agents or ()]))
    if as_json:
        out.json(found)
        return
    if not found:
        err.line("No schedules.")
    for schedule in found:
        upcoming = f"next at {instant(schedule.next)}" if schedule.next else "no next firing"
        out.line((f"{schedule.agent}/{schedule.name}", BOLD), f"  {schedule.cron} {schedule.zone}, {upcoming}")
        for firing in schedule.recent:
            ending = f"skipped: {one_line(firing.skipped)}" if firing.skipped else firing.summary.state
            undecided = f", {firing.summary.undecided} to decide" if firing.summary.undecided else ""
            out.line(f"  {instant(firing.at)}  {firing.summary.id}  {ending}{undecided}")
