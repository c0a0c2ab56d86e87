"""Redraw the manual's diagram of an operation from the table of transitions in the code."""

from pathlib import Path

from outlast.core.operations.operation import TRANSITIONS, Phase

PAGE = Path(__file__).parent.parent / "docs" / "concepts" / "operations.md"
OPENING, CLOSING = "<!-- drawn by scripts/draw_operations.py -->", "<!-- end of drawing -->"


def moves() -> dict[tuple[Phase, Phase], list[str]]:
    """The triggers that lead from each phase to each other."""
    found: dict[tuple[Phase, Phase], list[str]] = {}
    for source, targets in TRANSITIONS.items():
        for trigger, target in targets.items():
            found.setdefault((source, target), []).append(trigger.value)
    return found


def drawing() -> str:
    """A diagram of the moves between phases, and a table that also has those that stay in one phase."""
    lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {Phase.PROPOSED.name}"]
    lines += [f"    {phase.name}: {phase.value}" for phase in Phase]
    for (source, target), triggers in moves().items():
        if source is not target:
            lines.append(f"    {source.name} --> {target.name}: {' / '.join(triggers)}")
    lines += ["```", "", "| From | When | To |", "|---|---|---|"]
    lines += [f"| {source.value} | {' / '.join(why)} | {target.value} |" for (source, target), why in moves().items()]
    return "\n".join(lines)


def redrawn(page: str) -> str:
    before, after = page[: page.index(OPENING)], page[page.index(CLOSING) :]
    return f"{before}{OPENING}\n\n{drawing()}\n\n{after}"


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
