"""What each plug-in does in one process, with the real framework."""

import asyncio
import subprocess
import sys
import threading

import pytest

from outlast import Cap, Guard, Happened, NotHappened, OutcomeUnknown, ToolContext, UsageError, current_key, tool
from tests.integrations import apps
from tests.integrations.apps import APPS, replies

HOSTS = ["langchain", "langchain-ainvoke", "graph", "graph-ainvoke", "pydantic-ai", "openai-agents"]
A = ("charge", {"order": "A"})


@pytest.fixture(params=HOSTS)
def make(request, tmp_path):
    return lambda *args, **options: APPS[request.param](tmp_path, *args, **options)


@pytest.mark.parametrize(
    ("host", "call_id"),  # Some models use one id for every call. The Agents SDK itself refuses that.
    [(host, None) for host in APPS if "no-session" not in host]
    + [(host, "0") for host in APPS if "openai" not in host],
)
def test_with_no_fault_nothing_is_held_and_every_call_runs(tmp_path, host, charge, ledger, call_id):
    together = [A] if call_id else [A, ("charge", {"order": "B"})]
    app = APPS[host](tmp_path, replies([A], [A], together, "One.", [A], "Two."), [charge], call_id=call_id)
    assert [app.send("Go."), app.send("Again.")] == ["One.", "Two."]
    assert sorted(ledger) == sorted(["A", "A", "A", *(arguments["order"] for _, arguments in together)])
    assert len(app.results) == len(ledger) and app.pending() == []


def test_a_reply_that_asks_twice_pays_once_and_may_then_ask_again(make, charge, ledger):
    app = make(replies([A, A], "One.", [A], "Two."), [charge])
    assert app.send("Go.") == "One." and ledger == ["A"] and app.pending() == []
    assert sum("was not run" in str(result) and "charged A" in str(result) for result in app.results) == 1
    assert app.send("Again.") == "Two." and ledger == ["A", "A"]


def test_parallel_calls_run_side_by_side(make):
    both = threading.Barrier(2, timeout=60)

    def charge(order: str) -> str:
        """Charge the customer."""
        return f"charged {order} {both.wait() < 2}"

    app = make(replies([A, ("charge", {"order": "B"})]), [charge])
    assert app.send("Go.") == "Done." and app.results == ["charged A True", "charged B True"]


@pytest.mark.parametrize("where", ["host", "outlast"])
@pytest.mark.parametrize("approved", [True, False])
def test_an_approval_pauses_the_host_and_is_answered_in_either_place(make, charge, ledger, where, approved):
    app = make(replies([A]), [charge], options={"charge": {"approval": True}})
    assert app.send("Go.") is None and len(app.holds) == 1 and ledger == []
    [pending] = app.pending()
    if where == "outlast":
        app.decide("approve" if approved else "deny", pending.id)
    assert (app.answer(approved) if where == "host" else app.resume()) == "Done."
    assert ledger == ["A"] * approved and app.pending() == []
    assert ("charged A" in app.results[0]) == approved


def test_two_approvals_in_one_reply(make, charge, ledger):
    app = make(replies([A, ("charge", {"order": "B"})]), [charge], options={"charge": {"approval": True}})
    assert app.send("Go.") is None
    assert (app.answer(True) or app.answer(True)) == "Done."  # A ToolNode shows one interrupt at a time.
    assert sorted(ledger) == ["A", "B"] and app.results == ["charged A", "charged B"]


def test_an_edited_call_runs_as_edited(make, charge, ledger):
    app = make(replies([A]), [charge], options={"charge": {"approval": True}})
    app.send("Go.")
    app.decide("approve", app.pending()[0].id, arguments={"order": "Z"})
    assert app.resume() == "Done." and ledger == ["Z"]


@pytest.mark.parametrize(("found", "charges"), [(Happened("charged A"), 1), (NotHappened(), 2)])
def test_a_repeat_of_an_unknown_outcome_is_held(make, flaky, ledger, found, charges):
    app = make(replies([A], [A]), [flaky])
    assert app.send("Go.") is None and ledger == ["A"]
    [pending] = app.pending()
    assert pending.kind == "unknown_outcome"
    app.decide("resolve", pending.id, found)
    assert app.resume() == "Done." and len(ledger) == charges and app.results[-1] == "charged A"


def test_a_plain_failure_may_be_tried_again(make, ledger):
    def charge(order: int) -> str:
        """Charge the customer."""
        ledger.append(order)
        return "charged"

    app = make(replies([A], [("charge", {"order": 7})]), [charge])
    assert app.send("Go.") == "Done." and ledger == [7] and app.results[-1] == "charged"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_function_is_taken_as_it_is(make, ledger, is_async):
    def body(order, ctx):
        ledger.append((order, ctx.idempotency_key == current_key()))
        raise OutcomeUnknown

    def plain(ctx: ToolContext, order: int) -> str:
        return body(order, ctx)

    async def awaited(order: int, ctx: ToolContext) -> str:
        await asyncio.sleep(0)
        return body(order, ctx)

    options = {"approval": lambda given: given["order"] > 100, "verify": lambda ctx, given: Happened("found it")}
    charge = tool(awaited if is_async else plain, name="charge", description="Take money.", **options)
    app = make(replies([("charge", {"order": "7"})], [("charge", {"order": 700})]), [charge])
    assert app.send("Go.") is None and ledger == [(7, True)] and app.results == ["found it"]
    assert app.answer(True) == "Done." and ledger == [(7, True), (700, True)]


def test_a_tool_s_timeout_tells_the_model_that_the_outcome_is_unknown(make):
    @tool(timeout=0.01)
    async def charge(order: str) -> str:
        """Charge the customer."""
        await asyncio.sleep(0.3)
        raise TimeoutError

    app = make(replies([A]), [charge])
    assert app.send("Go.") == "Done." and "unknown" in app.results[0]
    assert [pending.kind for pending in app.pending()] == ["unknown_outcome"]


def test_a_missing_scope_is_an_error_before_anything_runs(make, charge, ledger):
    app = make(replies([A]), [charge])
    app.scope = "" if isinstance(app, APPS["langchain"]) else None
    with pytest.raises(UsageError, match=r"needs a (thread|conversation|group)_id"):
        app.send("Go.")
    assert ledger == []


def test_the_tool_does_not_run_if_the_store_cannot_be_written(make, charge, ledger, tmp_path):
    def script(results):
        (tmp_path / "store").write_text("A file is in the way.")
        return "Done." if results else [A]

    with pytest.raises(Exception, match="Cannot use the store"):
        make(script, [charge]).send("Go.")
    assert ledger == []


@pytest.mark.slow
def test_the_plug_ins_import_no_provider_sdk_and_name_a_missing_extra():
    program = """
import sys
import outlast.integrations.langchain, outlast.integrations.pydantic_ai
assert not {"openai", "anthropic", "google.genai"} & set(sys.modules)
sys.modules["agents"] = None
import outlast.integrations.openai_agents
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MissingExtra: This needs the 'openai-agents' extra" in done.stderr


@pytest.mark.parametrize("host", ["langchain", "pydantic-ai", "openai-agents"])
def test_on_postgresql(tmp_path, monkeypatch, postgres_url, host, flaky, ledger):
    monkeypatch.setattr(apps, "Guard", lambda folder: Guard(postgres_url))
    app = APPS[host](tmp_path, replies([A], [A]), [flaky])
    assert app.send("Go.") is None
    app.decide("resolve", app.decide("pending")[0].id, Happened("found"))
    assert app.resume() == "Done." and ledger == ["A"] and app.results[-1] == "found"


def test_a_denial_covers_only_the_call_that_was_denied(make, charge, ledger):
    app = make(replies([A], "No, then.", [A]), [charge], options={"charge": {"approval": True}})
    assert app.send("Go.") is None and app.answer(False) == "No, then."
    assert app.send("Now go.") is None and app.answer(True) == "Done." and ledger == ["A"]


@pytest.mark.parametrize(
    "options", [{"identity": ["order_id"]}, {"caps": [Cap(5, sum="order_id")]}, {"caps": [Cap(5, by=["order_id"])]}]
)
def test_options_that_name_an_argument_which_the_tool_lacks_are_refused(make, charge, ledger, options):
    app = make(replies([A]), [charge], options={"charge": options})
    try:
        app.send("Go.")
    except UsageError as error:
        app.results = [str(error)]  # A ToolNode may turn it into a message.
    assert "'order_id', but its arguments are: order" in app.results[0] and ledger == []


@pytest.mark.parametrize("approved", [True, False])
def test_a_repeat_of_a_done_action_pauses_the_host_and_shows_nothing_of_the_earlier_call(make, ledger, approved):
    def charge(order: str, memo: str) -> str:
        """Charge the customer."""
        ledger.append(memo)
        return f"receipt for {memo}"

    first, again = ([("charge", {"order": "A", "memo": memo})] for memo in ("a secret", "again"))
    app = make(replies(first, "One.", again), [charge], options={"charge": {"identity": ["order"], "once": True}})
    app.scope, scope = "another-customer", app.scope
    assert app.send("Go.") == "One."
    for saved in ("history.json", "session"):
        (app.folder / saved).unlink(missing_ok=True)
    app.scope = scope
    assert app.send("Go.") is None and ledger == ["a secret"]
    [pending] = app.pending()
    assert pending.kind == "repeat" and pending.earlier.arguments["memo"] == "a secret"
    shown = getattr(app, "paused", None) or repr(app.holds)
    if isinstance(app, APPS["langchain"]):  # It takes only yes or no.
        assert app.answer({"decision": "not_happened"}) is None and app.holds[0]["problem"] and len(ledger) == 1
        shown += repr(app.holds)
    elif isinstance(app, APPS["pydantic-ai"]):
        with pytest.raises(UsageError):
            app.answer({"decision": "not_happened"})
    assert app.answer(approved) == "Done." and ledger == ["a secret", "again"][: 1 + approved] and app.pending() == []
    assert not any(word in f"{shown} {app.results}" for word in ("a secret", "another-customer"))
