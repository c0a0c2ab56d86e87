"""`outlast demo langgraph`: the same kill, first without the guard and then with it."""

from importlib.metadata import PackageNotFoundError, version

from outlast.cli.demo.stage import Stage
from outlast.cli.terminal import BOLD, GREEN, RED, out
from outlast.errors import MissingExtra, OutlastError

CHARGE = "charge 1001 $25"


def check_installed() -> None:
    try:
        for package in ("langchain", "langgraph", "langgraph-checkpoint-sqlite"):
            version(package)
    except PackageNotFoundError as error:
        raise MissingExtra("langchain") from error


def tell(stage: Stage) -> None:
    stage.scene(
        "Stock LangGraph",
        'create_agent, a SQLite checkpointer and durability="sync". The kill comes when the card has been charged, '
        "and the tool has not returned.",
    )
    stage.kill("charge", "python", "checkout.py", "start")
    stage.run("python", "checkout.py", "resume")
    check_bank(stage.cat(), 2)
    out.line(("✗ LangGraph ran the call again. The customer has paid twice.", f"{BOLD};{RED}"))
    stage.clear("bank.txt", "checkpoints.db*")

    stage.scene("Add one line", "The same agent and the same kill, with an empty bank.")
    out.line("\n", ("+    middleware=[GuardMiddleware()],", f"{BOLD};{GREEN}"))
    stage.kill("charge", "python", "checkout.py", "start", "--guard")
    stage.run("python", "checkout.py", "resume", "--guard")

    stage.scene("Settle the doubt", "A person finds the charge in the bank. (A tool's verify function can do this.)")
    stage.cat()
    session = stage.session()
    stage.run("outlast", "resolve", session, stage.question(session), "--happened", "--output", "Charged $25.")
    stage.run("python", "checkout.py", "resume", "--guard")
    check_bank(stage.cat(), 1)
    out.line("\n", ("✓ Checked: two charges without the guard, and one with it.", f"{BOLD};{GREEN}"))


def check_bank(entries: list[str], charges: int) -> None:
    if entries != [CHARGE] * charges:
        raise OutlastError(f"The demo expected {charges} of the entry {CHARGE!r} in the bank, and nothing else.")
