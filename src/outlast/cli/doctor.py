"""`outlast doctor`: a few short turns that show what works with a real model, key and endpoint.

Each check runs a real agent, so it uses the same requests, replay of signatures and parsing as a user's sessions do.
"""

import asyncio
import secrets
import struct
import tempfile
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import typer

from outlast import events as ev
from outlast.agent import Agent
from outlast.cli.options import JsonOption, load_agent
from outlast.cli.terminal import DIM, GREEN, RED, YELLOW, count, one_line, out
from outlast.core.text import clip
from outlast.core.values import Limits
from outlast.errors import ModelError, UsageError
from outlast.messages import NO_USAGE, Attachment, Call, Usage
from outlast.models import Model, resolve_model
from outlast.models.wire import Json
from outlast.session import Prompt

app = typer.Typer()

Status = Literal["ok", "warning", "failed", "skipped"]
Verdict = tuple[Status, str]

MAX_REPLIES = 4
_COLOURS = {"ok": GREEN, "warning": YELLOW, "failed": RED, "skipped": DIM}


class _NoAnswer(Exception):
    """A check's turn ended without an answer."""


@dataclass
class _CheckRun:
    """Runs one check's turn in a session of its own, and notes what the model did."""

    model: Model
    timeout: float
    store: str
    calls: list[int] = field(default_factory=list)
    """How many calls each reply held."""
    streamed: bool = False
    usage: Usage = NO_USAGE

    async def run(self, prompt: Prompt, history: list[Json] | None = None, **options: Any) -> Any:
        agent: Agent[Any] = Agent(self.model, limits=Limits(steps=MAX_REPLIES), on_event=self._note, **options)
        session = agent.session(store=self.store)
        if history:
            await session.import_history(history, format="openai-chat")
        try:
            async with asyncio.timeout(self.timeout):
                result = await session.run(prompt)
        except TimeoutError:
            raise _NoAnswer(f"No answer came in {self.timeout:g} seconds. For a slow model, raise --timeout.") from None
        if result.status != "completed":
            raise _NoAnswer(f"The turn ended without an answer: it is {result.status} ({result.reason}).")
        return result.output

    def _note(self, event: ev.Event) -> None:
        if isinstance(event, ev.TextDelta):
            self.streamed = True
        elif isinstance(event, ev.Replied):
            self.calls.append(sum(isinstance(part, Call) for part in event.parts))
            self.usage += event.usage


async def _text(trial: _CheckRun) -> Verdict:
    answer = await trial.run("Say hello in one word.")
    if not answer.strip():
        return "failed", "The answer is empty."
    if not trial.usage.total_tokens:
        return "warning", "The server reports no token usage, so limits on tokens and dollars cannot work."
    if not trial.streamed:
        return "warning", "The answer was not streamed."
    return "ok", f"The model said {_quoted(answer)}."


async def _parallel_calls(trial: _CheckRun) -> Verdict:
    codes: dict[str, str] = {}

    def door_code(door: Literal["front", "back"]) -> str:
        """Get the code of one door."""
        return codes.setdefault(door, str(100_000 + secrets.randbelow(900_000)))

    prompt = "Get the codes of the front door and of the back door, with two calls at once. Then tell me both codes."
    answer = await trial.run(prompt, tools=[door_code])
    if not any(trial.calls):
        return "failed", f"The model called no tool, and said {_quoted(answer)}. Does the server have tool calls on?"
    if not codes:
        return "failed", "The model's calls all had a wrong name or wrong arguments."
    if any(code not in answer for code in codes.values()):
        return "failed", f"The answer lacks a tool's result, so the server may drop results: {_quoted(answer)}."
    if max(trial.calls) < 2 or len(codes) < 2:
        return "warning", "Tool calls work, but the model did not make both calls in one reply."
    return "ok", "Two calls came in one reply, and the answer has both results."


async def _interrupted_call(trial: _CheckRun) -> Verdict:
    """The history is one that a crash leaves: a call, a result that says it may have run, and then the user."""

    def refund(order: int) -> str:
        """Refund an order."""
        return "Refunded."

    call = {"id": "call_1", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}
    history: list[Json] = [{"role": "user", "content": "Refund order 7."}, {"role": "assistant", "tool_calls": [call]}]
    try:
        answer = await trial.run("Call no tool. In one sentence: is the refund certain?", history, tools=[refund])
    except _NoAnswer:
        if not any(trial.calls):
            raise
    if any(trial.calls):
        return "warning", "The provider took the history, but the model tried to repeat a call that may have run."
    return "ok", f"The provider took the history. The model said {_quoted(answer)}."


async def _image(trial: _CheckRun) -> Verdict:
    answer = await trial.run(["What colour is this image? Answer in one word.", Attachment(_green_png(), "image/png")])
    if "green" not in answer.lower():
        return "failed", f"The image is green, but the model said {_quoted(answer)}. It may not see images."
    return "ok", "The model named the image's colour."


@dataclass
class Capital:
    city: str
    in_europe: bool


async def _typed_output(trial: _CheckRun) -> Verdict:
    def clock() -> str:
        """Get the time."""
        return "12:00"

    # A tool is offered because some servers take a schema or tools, but not both in one request.
    answer = await trial.run("What is the capital of France? Call no tool.", output_type=Capital, tools=[clock])
    if (tries := trial.calls.count(0)) > 1:
        return "warning", f"The model needed {tries} tries to give a valid answer."
    return "ok", f"The answer parsed as {clip(repr(answer), 100)}."


CHECKS: dict[str, Callable[[_CheckRun], Awaitable[Verdict]]] = {
    "text": _text,
    "parallel calls": _parallel_calls,
    "interrupted call": _interrupted_call,
    "image": _image,
    "typed output": _typed_output,
}


@dataclass
class _CheckResult:
    check: str
    status: Status
    detail: str
    seconds: float = 0
    tokens: int = 0


@app.command()
def doctor(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="Such as anthropic:NAME or google:NAME.")] = None,
    agent: Annotated[
        str | None,
        typer.Option("--agent", "-A", metavar="MODULE:NAME", help="Check this agent's models, without its tools."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The longest wait for each check.")] = 120,
    as_json: JsonOption = False,
) -> None:
    """Prove a model, key and endpoint with a few small, billed requests. Exits with 1 if a check fails.

    A warning means that the feature works, but not well. If the first check fails, the others are skipped.
    """
    if (model is None) == (agent is None):
        raise UsageError("Name either a model, as in `outlast doctor anthropic:NAME`, or an agent with --agent.")
    if agent is not None:
        subjects = load_agent(agent).models
    else:
        subjects = (resolve_model(model or ""),)
        subjects[0].retries = 1  # A dead endpoint should be named in a second, not after half a minute of retries.
    # Each model is checked alone, since a broken fallback would otherwise show only on the day that it is needed.
    with asyncio.Runner() as runner:
        found = [(subject.name, runner.run(_examine(subject, timeout, quiet=as_json))) for subject in subjects]
    checks = [asdict(finding) | {"model": name} for name, findings in found for finding in findings]
    ok = all(check["status"] != "failed" for check in checks)
    if as_json:
        out.json({"model": ", ".join(subject.name for subject in subjects), "ok": ok, "checks": checks})
    if not ok:
        raise typer.Exit(1)


async def _examine(model: Model, timeout: float, quiet: bool) -> list[_CheckResult]:
    findings: list[_CheckResult] = []
    with tempfile.TemporaryDirectory(prefix="outlast-doctor-") as store:
        for name, check in CHECKS.items():
            if findings and findings[0].status == "failed":
                findings.append(_CheckResult(name, "skipped", "Plain text must work first."))
            else:
                findings.append(await _run_check(name, check, _CheckRun(model, timeout, store)))
            if not quiet:
                _show(findings[-1])
    if not quiet:
        failed = [finding.check for finding in findings if finding.status == "failed"]
        verdict = f"failed: {', '.join(failed)}" if failed else "no check failed"
        out.line(f"{model.name}: {verdict}. Used {count(sum(finding.tokens for finding in findings), 'token')}.")
    return findings


async def _run_check(name: str, check: Callable[[_CheckRun], Awaitable[Verdict]], trial: _CheckRun) -> _CheckResult:
    started = time.monotonic()
    try:
        status, detail = await check(trial)
    except _NoAnswer as error:
        status, detail = "failed", str(error)
    except ModelError as error:
        # The runtime adds advice on how to repair the session, which is of no use for one that is thrown away.
        status, detail = "failed", str(error.__cause__ if isinstance(error.__cause__, ModelError) else error)
    return _CheckResult(name, status, detail, round(time.monotonic() - started, 1), trial.usage.total_tokens)


def _show(finding: _CheckResult) -> None:
    status = (f"{finding.status:<8}", _COLOURS[finding.status])
    out.line(status, f"{finding.check:<17}{finding.seconds:5.1f}s  {one_line(finding.detail)}")


def _quoted(answer: str) -> str:
    return repr(clip(one_line(answer), 100))


def _green_png() -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    side = 64
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)  # Eight bits for each of red, green and blue.
    rows = (b"\0" + b"\x00\xa0\x00" * side) * side
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
