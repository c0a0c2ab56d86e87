"""Which exceptions leave a call in doubt, judged by whether the effect is repeated."""

import http.client
import smtplib
import subprocess
from contextlib import suppress

import pytest

from outlast import Agent, Guard, Held, OutcomeUnknown, StepFailed, ToolContext, tool
from outlast.errors import ToolError
from outlast.mcp import ErrorResult, NotSent
from tests.support.agents import Watched, call

PAY = [call("pay")]


def after(first, then):
    """`then`, raised `from None` while `first` is being handled."""
    then.__context__, then.__suppress_context__ = first, True
    return then


def paying(error, ledger, **options):
    async def pay() -> str:
        ledger.append("paid")
        if len(ledger) == 1:
            raise error
        return "Paid."

    return tool(pay, **options)


async def as_a_call(pay, store):
    await Agent(Watched(PAY, PAY, "Done."), tools=[pay]).run("Pay.", store=store)


async def as_a_step(pay, store):
    @tool(resumable=True)
    async def order(ctx: ToolContext):
        for name in ("first", "second"):
            with suppress(StepFailed):
                await ctx.step(name, pay)

    await Agent(Watched([call("order")], "Done."), tools=[order]).run("Pay.", store=store)


async def as_a_guarded_call(pay, store):
    with pytest.raises(Exception):  # noqa: B017
        await Guard(store).call(pay, scope="s")
    with suppress(Held):
        await Guard(store).call(pay, scope="s")


FAILED, IN_DOUBT = 2, 1  # How often the tool runs when it is asked for twice.
LOST = [
    TimeoutError(),
    BrokenPipeError(),
    subprocess.TimeoutExpired("pay", 1),
    http.client.IncompleteRead(b""),
    smtplib.SMTPServerDisconnected(),
    OutcomeUnknown(),
]
ROWS = [
    (TimeoutError(), {"read_only": True}, FAILED),
    *[(after(lost, ToolError()), {}, IN_DOUBT) for lost in LOST],
    (after(KeyError(), ToolError()), {"unknown_on": [LookupError]}, IN_DOUBT),
    (ExceptionGroup("", [ValueError(), TimeoutError()]), {"unknown_on": []}, IN_DOUBT),
    (TimeoutError(), {"fails_on": [OSError]}, IN_DOUBT),
    (ToolError(), {}, FAILED),
    (after(KeyError(), ToolError()), {"fails_on": [OSError]}, FAILED),
    (after(ConnectionRefusedError(), ToolError()), {}, FAILED),
    (after(ToolError(), KeyError()), {}, IN_DOUBT),
    (ExceptionGroup("", [ToolError(), ToolError()]), {}, FAILED),
    (ExceptionGroup("", [ToolError(), KeyError()]), {}, IN_DOUBT),
    (KeyError(), {"fails_on": [LookupError]}, FAILED),
    (ValueError(), {"fails_on": [LookupError], "unknown_on": [OSError]}, IN_DOUBT),
    (ErrorResult("No."), {"fails_on": [NotSent]}, IN_DOUBT),
    (ErrorResult("No."), {}, FAILED),
    (after(TimeoutError(), NotSent("It took too long to connect.")), {}, FAILED),
    (ValueError(), {"unknown_on": [LookupError]}, FAILED),
    (KeyError(), {}, IN_DOUBT),
    (ConnectionRefusedError(), {}, IN_DOUBT),  # An earlier request of the same tool may have got through.
]


@pytest.mark.parametrize("run", [as_a_call, as_a_step, as_a_guarded_call])
@pytest.mark.parametrize(("error", "options", "runs"), ROWS)
async def test_the_first_row_that_fits_decides(tmp_path, run, error, options, runs):
    await run(paying(error, ledger := [], **options), tmp_path)
    assert len(ledger) == runs


async def test_an_unexpected_exception_is_shown_and_logged_with_advice(tmp_path, caplog):
    model = Watched(PAY, "Done.")
    result = await Agent(model, tools=[paying(KeyError("receipt"), [])]).run("Pay.", store=tmp_path)
    assert "KeyError: 'receipt'" in model.results[0] and "KeyError: 'receipt'" in result.unknown[0].message
    assert all(word in caplog.text for word in ("Traceback", "ToolError", "fails_on", "read_only"))


async def test_the_model_reads_a_tool_error_and_nothing_is_logged(tmp_path, caplog):
    model = Watched(PAY, "Done.")
    result = await Agent(model, tools=[paying(ToolError("No such order."), [])]).run("Pay.", store=tmp_path)
    assert (model.results, result.unknown, caplog.text) == (["The call failed: No such order."], [], "")
