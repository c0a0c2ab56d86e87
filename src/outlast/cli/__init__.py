"""The `outlast` command."""

import sys

import typer

from outlast.cli import crash_test, fleet, histories, salvage, serve
from outlast.errors import OutlastError, UsageError

app = typer.Typer(help="Run LLM agents that outlive their process.", no_args_is_help=True, add_completion=False)
app.command()(histories.check)
app.command()(histories.repair)
for module in (salvage, crash_test, serve, fleet):
    app.add_typer(module.app)


def main() -> None:
    try:
        app()
    except OutlastError as error:
        print(f"outlast: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
