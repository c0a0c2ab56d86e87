"""`outlast demo`: the real commands, in real processes, two of which are killed."""

import signal
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from outlast.cli import exits
from outlast.cli.demo import building, guarding
from outlast.cli.demo.stage import Stage
from outlast.cli.terminal import BOLD, GREEN, out
from outlast.errors import OutlastError

app = typer.Typer()

OWED = ["refund 1001 $25", "refund 1002 $40", "pickup 1003", "refund 1003 $480"]
_WAITING = exits.BY_STATUS["waiting"]


class DemoKind(StrEnum):
    agent = "agent"
    build = "build"
    langgraph = "langgraph"


@app.command()
def demo(
    kind: Annotated[
        DemoKind, typer.Argument(help="Refunds, a coding agent, or the guard in LangGraph.")
    ] = DemoKind.agent,
) -> None:
    """Watch an agent survive kill -9. It needs no key and no network."""
    if kind is DemoKind.langgraph:
        guarding.check_installed()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up on SIGTERM as on Ctrl-C.
    out.line(("Outlast: agents that outlive their process", BOLD))
    out.prose(
        "The model in this demo is scripted: it needs no key and no network. All else is real: each $ line is a "
        "process of its own, the bank is a file, and the kills are SIGKILL."
    )
    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as folder:
        if kind is DemoKind.langgraph:
            guarding.tell(Stage(Path(folder), "checkout.py"))
            return
        if kind is DemoKind.build:
            building.tell(Path(folder))
            return
        stage = Stage(Path(folder), "shop.py")
        _a_refund_in_doubt(stage)
        _a_second_chat(stage)
        _a_sub_agent_and_an_approval(stage)
        stage.scene("What was paid", "Two processes were killed in mid-call, and two refunds were asked for twice.")
        check_bank(stage.cat())


def _a_refund_in_doubt(stage: Stage) -> None:
    stage.agent = agent = "shop:refunds"
    stage.scene("Kill it in mid-call", "The worst moment: the second refund is paid, and its tool has not returned.")
    stage.kill("refund 1002", "outlast", "run", "Refund orders 1001 and 1002", "-A", agent, "-s", "ticket-1")

    stage.scene("See what is known", "The journal recorded each call before it began.")
    stage.run("outlast", "show", "ticket-1")

    stage.scene("Resume", "The model asks for the refund again, as models do. Outlast holds that call.")
    stage.run("outlast", "resume", "ticket-1", "-A", agent, expect=_WAITING)

    stage.scene("Settle the doubt", "A person finds the refund at the bank. (A tool's verify function can do this.)")
    stage.cat()
    stage.run("outlast", "resolve", "ticket-1", stage.question("ticket-1"), "--happened", "--output", "Refunded $40.")
    stage.run("outlast", "resume", "ticket-1", "-A", agent)


def _a_second_chat(stage: Stage) -> None:
    stage.agent = agent = "shop:second_chat"
    stage.scene(
        "Ask again in a new chat", "Its model knows nothing of the first one. The store does, and holds the call."
    )
    stage.run("outlast", "run", "Where is my refund for 1001?", "-A", agent, "-s", "ticket-2", expect=_WAITING)
    stage.run("outlast", "deny", "ticket-2", stage.question("ticket-2"))


def _a_sub_agent_and_an_approval(stage: Stage) -> None:
    stage.agent = agent = "shop:returns"
    stage.scene("Kill a sub-agent in mid-work", "It has booked a courier, and is looking up the order.")
    stage.kill("look_up 1003", "outlast", "run", "Order 1003 arrived broken", "-A", agent, "-s", "ticket-3")

    stage.scene(
        "Resume the whole tree",
        "The same sub-agent goes on, and books no second courier. Only its look-up, marked safe to retry, runs again. "
        "Then a refund above $100 needs approval.",
    )
    stage.run("outlast", "resume", "ticket-3", "-A", agent, expect=_WAITING)

    stage.scene("Approve from another process", "Nothing is running now. This could be next week, after a deploy.")
    stage.run("outlast", "approve", "ticket-3", stage.question("ticket-3"))
    stage.run("outlast", "resume", "ticket-3", "-A", agent)


def check_bank(entries: list[str]) -> None:
    if entries != OWED:
        raise OutlastError(f"The bank file is wrong. It should hold exactly: {'; '.join(OWED)}.")
    out.line("\n", ("✓ Checked: each refund was paid once, and one courier was booked.", f"{BOLD};{GREEN}"))
