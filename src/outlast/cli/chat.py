"""`outlast chat`."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import typer

from outlast.agent import Agent
from outlast.cli import exits
from outlast.cli.advice import choices
from outlast.cli.options import ContextOption, SessionOption, StoreOption, context_of, load_agent
from outlast.cli.terminal import DIM, complain, err
from outlast.cli.turns import TurnReporter, until
from outlast.core.values import Happened, NotHappened, Pending
from outlast.errors import ModelError, NotPending, UsageError
from outlast.session import Session

_CODING = (
    "You are a coding agent that works in one folder. Read the code before you change it, "
    "make the smallest change that does the job, and check it by running it. Answer briefly."
)


def chat(
    agent: Annotated[
        str | None,
        typer.Option("--agent", "-A", envvar="OUTLAST_AGENT", metavar="MODULE:NAME", help="The agent to run."),
    ] = None,
    workspace: Annotated[
        str | None, typer.Option(metavar="DIR", help="In place of -A: run a coding agent in this folder.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", envvar="OUTLAST_MODEL", metavar="MODEL", help="Its model, such as anthropic:NAME."),
    ] = None,
    session: SessionOption = None,
    context: ContextOption = None,
    store: StoreOption = None,
) -> None:
    """Talk to an agent, and answer its approvals and questions in place. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    loaded = _agent_of(agent, workspace, model)
    opened, talks = loaded.session(session, store=store, context=context_of(context)), loaded.talk_while_waiting
    reporter, code, line = TurnReporter(opened, store, agent or "", wait=not talks), 0, ""
    if workspace and model:
        reporter.advice = replace(reporter.advice, chat_options=("--workspace", workspace, "--model", model))
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing.)
    err.line((f"Session {opened.id}. Ctrl-C cancels a turn, and Ctrl-D leaves.", DIM))
    with asyncio.Runner() as runner:
        while True:
            summary = runner.run(opened.store.summary(opened.id))
            if line or (summary and (summary.runnable or summary.state == "waiting")):
                try:
                    result = runner.run(reporter.advance(line or None))
                    while result and result.pending and _settle(runner, reporter, result.pending[0]):
                        result = runner.run(reporter.advance())
                except ModelError as error:
                    complain(f"{error} An empty line tries again.")
                    code = exits.ERROR
                else:
                    if talks and result and result.status == "waiting" and not reporter.signal:
                        code = 0
                        err.line((f"Waiting{until(result.wake_at)}. Go on talking, or press Enter to look again.", DIM))
                    else:
                        code = reporter.report(result)
                        if not result or result.status in ("waiting", "suspended") or reporter.signal == signal.SIGTERM:
                            raise typer.Exit(code)
            if (typed := _read("> ")) is None:
                raise typer.Exit(code if code == exits.ERROR else 0)
            line = typed


def _agent_of(agent: str | None, workspace: str | None, model: str | None) -> Agent[Any]:
    if not workspace:
        if not agent:
            raise UsageError("Name an agent with --agent MODULE:NAME, or give --workspace DIR and --model MODEL.")
        return load_agent(agent)
    if agent and agent != os.environ.get("OUTLAST_AGENT"):
        raise UsageError("Give --agent or --workspace, not both. An agent of your own lists a Workspace in its tools.")
    if not model:
        raise UsageError("--workspace needs --model, such as anthropic:NAME, openai:NAME or openai-chat:NAME.")
    from outlast.tools import Workspace  # It loads pydantic, which the other commands do without.

    return Agent(model, name="coder", instructions=_CODING, tools=[Workspace(workspace)])


def _read(prompt: str) -> str | None:
    """Read a line, or return None on Ctrl-C or the end of input."""
    try:
        return input(prompt if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except (EOFError, KeyboardInterrupt):
        err.line()
        return None
    except UnicodeDecodeError as error:
        raise UsageError("Standard input is not UTF-8 text.") from error


def _settle(runner: asyncio.Runner, reporter: TurnReporter, pending: Pending) -> bool:
    """Ask one question and record the answer. Return False if the person leaves it for later."""
    session = reporter.session
    if pending.kind == "question":
        return _answer(runner, reporter, pending)
    menu = {each.key: each.meaning for each in choices(pending)} | {"l": "later"}
    reporter.advice.question(pending)
    choice: str | None = ""
    while choice not in menu:
        err.line("  ".join(f"[{key}] {meaning}" for key, meaning in menu.items()))
        if (choice := _read("? ")) is None:
            return False
        choice = {"yes": "y", "no": "n"}.get(choice.lower(), choice.lower())
    details = {"h": "Its output, if you know it: ", "n": "A reason for the model, if any: "}
    if choice == "l" or (detail := _read(details[choice]) if choice in details else "") is None:
        return False
    try:
        if choice in ("y", "n"):
            runner.run(session.approve(pending.id) if choice == "y" else session.deny(pending.id, detail))
        elif choice == "u":
            runner.run(Session(session.id, store=session.store).undo(pending.id))  # The next run carries it out.
        else:
            outcome = NotHappened() if choice == "d" else Happened(detail) if detail else Happened()
            runner.run(session.resolve(pending.id, outcome))
    except (NotPending, UsageError) as error:
        complain(error)
    return True


def _answer(runner: asyncio.Runner, reporter: TurnReporter, question: Pending) -> bool:
    """Ask a tool's question until the answer fits. Return False if the person leaves it for later."""
    reporter.advice.question(question)
    kind = (question.schema or {}).get("type")
    form = {"string": "Answer", "boolean": "Answer y or n"}.get(str(kind), "Answer in JSON")
    while True:
        err.line(f"{form}, or press Enter to leave it for later.")
        if not (typed := _read("? ")):
            return False
        value: Any = typed
        if kind == "boolean":
            value = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}.get(typed.lower())
        elif kind != "string":
            with suppress(ValueError):  # Plain text may still fit, as one of several choices.
                value = json.loads(typed)
        try:
            runner.run(reporter.session.answer(question.id, value))
        except UsageError as error:
            complain(error)
            continue
        except NotPending as error:
            complain(error)
        return True
