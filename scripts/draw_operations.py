"""Redraw the manual's diagram of an operation from the table of transitions in the code."""

from pathlib import Path

from outlast.core.operations.phases import TRANSITIONS

PAGE = Path(__file__).parent.parent / "docs" / "internals" / "architecture.md"
OPENING, CLOSING = "<!-- drawn by scripts/draw_operations.py -->", "<!-- end of drawing -->"


def moves() -> dict[tuple[str, str], list[str]]:
    """The triggers that lead from each phase to each other."""
    found: dict[tuple[str, str], list[str]] = {}
    for source, targets in TRANSITIONS.items():
        for trigger, target in targets.items():
            found.setdefault((source.__name__.lower(), target.__name__.lower()), []).append(trigger.value)
    return found


def drawing() -> str:
    """A diagram of the moves between phases."""
    lines = ["```mermaid", "stateDiagram-v2", "    [*] --> idle"]
    for (source, target), triggers in moves().items():
        if source != target:
            lines.append(f"    {source} --> {target}: {' / '.join(triggers)}")
    return "\n".join([*lines, "```"])


def redrawn(page: str) -> str:
    before, after = page[: page.index(OPENING)], page[page.index(CLOSING) :]
    return f"{before}{OPENING}\n\n{drawing()}\n\n{after}"


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
