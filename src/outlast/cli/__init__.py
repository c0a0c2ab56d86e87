"""The `outlast` command. `commands.py` has all of it, and is loaded only when it is needed."""

import sys


def print_version() -> None:
    from importlib.metadata import version

    print(f"outlast {version('outlast')}")


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        return print_version()
    from outlast.cli.commands import run

    run()
