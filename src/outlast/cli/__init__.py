"""The `outlast` command. `commands.py` has all of it, and is loaded only when it is needed."""

import sys


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        from importlib.metadata import version

        return print(f"outlast {version('outlast')}")
    from outlast.cli.commands import run

    run()
