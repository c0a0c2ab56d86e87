"""The commands of `outlast`, in their groups."""

import io
import logging
import os
import sys

import typer

from outlast.cli import (
    crash_test,
    deciding,
    demo,
    doctor,
    editing,
    effects,
    exits,
    fleet,
    histories,
    proxy,
    reading,
    running,
    salvage,
    schedules,
    serve,
)
from outlast.cli.terminal import complain, safe
from outlast.errors import OutlastError

_GROUPS = {
    "Run": (running, demo),
    "Look": (reading, effects, schedules),
    "Decide and steer": (deciding,),
    "Change a session": (editing, salvage),
    "Test and mend": (crash_test, doctor, histories),
    "Serve": (serve, fleet, proxy),
}

app = typer.Typer(
    help="Run LLM agents that outlive their process. To see how, try: outlast demo",
    epilog=f"{exits.HELP} For the version: outlast --version",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for title, modules in _GROUPS.items():
    for module in modules:
        for command in (*module.app.registered_commands, *module.app.registered_groups):
            command.rich_help_panel = title
        app.add_typer(module.app)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))


def run() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # Fill a closed stream's descriptor, or a journal would be opened on it.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if logging.lastResort:
        logging.lastResort.setFormatter(_SafeFormatter())
        # A command says these in its own words.
        shown = "doubt", "resolution", "stopped"
        logging.lastResort.addFilter(lambda record: getattr(record, "outlast_event", "") not in shown)
    try:
        app(prog_name="outlast")
    except OutlastError as error:
        complain(error)
        sys.exit(exits.for_error(error))
