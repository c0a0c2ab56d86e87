"""Values on their way through the journal: in steps, edits, answers, resolutions and the guard."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, Base64Bytes, BaseModel, Field, Secret, SecretStr

from outlast import (
    Agent,
    CallRefused,
    Happened,
    Hooks,
    OutcomeUnknown,
    Replace,
    Session,
    ToolCall,
    ToolContext,
    UsageError,
    WaitExpired,
    tool,
)
from outlast.guard import Guard, Held
from outlast.testing import Clock, ScriptedModel


class Receipt(BaseModel):
    id: str = Field(alias="receiptId")
    amount: Decimal = Decimal(0)
    scan: Base64Bytes = b""


RECEIPT = Receipt(receiptId="R-77", amount=Decimal("45.50"), scan="/wA=")


def session_of(function, store, hooks=None, **arguments):
    script = [ToolCall("1", function.name, arguments), lambda request: str(request.messages[-1].content)]
    return Agent(ScriptedModel(script), tools=[function], hooks=hooks).session("s", store=store)


def resumable(body):
    return tool(body, name="job", resumable=True)


def stored_text(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


async def test_a_step_and_its_undo_get_what_was_given_on_every_run(tmp_path):
    got = []

    @tool(undo=lambda ctx, arguments, output: got.append(("undo", arguments["receipt"], output)))
    def file(receipt: Receipt, limit: float) -> list[Receipt]:
        got.append(("step", receipt, limit))
        return [receipt]

    async def body(ctx: ToolContext):
        got.append(("body", await ctx.step("file", file, receipt=RECEIPT, limit=float("inf"))))
        await ctx.wait("go")
        raise ValueError("No.")

    session = session_of(resumable(body), tmp_path)
    await session.run("Go.")
    await session.signal("go")
    await session.resume()
    assert got == [("step", RECEIPT, float("inf")), *[("body", [RECEIPT])] * 2, ("undo", RECEIPT, [RECEIPT])]


async def test_a_replay_that_gives_other_arguments_is_stopped(tmp_path):
    items = [1]

    def pack(items: list[int], day: date) -> None: ...

    async def body(ctx: ToolContext):
        await ctx.step("pack", pack, items=items, day=date(2027, 1, 2))
        await ctx.wait("go")

    session = session_of(resumable(body), tmp_path)
    await session.run("Go.")
    items[0] = 2
    await session.signal("go")
    assert "now gives the step 'pack'" in (await session.resume()).pending[0].message


@pytest.mark.parametrize("where", ["argument", "text", "result", "question"])
async def test_a_body_stores_no_secret(tmp_path, where):
    def sign_in(password: SecretStr) -> None:
        raise AssertionError

    async def body(ctx: ToolContext):
        if where == "question":
            await ctx.ask("password", "Which?", SecretStr)
        elif where == "result":
            await ctx.step("fetch", lambda: {"password": SecretStr("dummy-value")})
        else:
            await ctx.step("in", sign_in, password="dummy-value" if where == "text" else SecretStr("dummy-value"))

    told = (await session_of(resumable(body), tmp_path).run("Go.")).output
    assert "password" in told and "a secret is never stored" in told
    assert "dummy-value" not in stored_text(tmp_path)


async def test_an_answer_arrives_as_its_type_and_a_signal_refuses_what_has_none(tmp_path):
    got = []

    async def body(ctx: ToolContext):
        got[:] = [await ctx.ask("which", "Which?", tuple[Receipt, bytes, float, datetime])]

    session, answer = session_of(resumable(body), tmp_path), (RECEIPT, b"id", float("inf"), datetime(2027, 1, 2))
    [question] = (await session.run("Go.")).pending
    for value, words in ({"key": SecretStr("dummy-value")}, "key is a secret"), ([b"ab"], "0 is bytes"):
        with pytest.raises(UsageError, match=words):
            await session.signal("news", value)
    await session.answer(question.id, answer)
    await session.resume()
    assert got == [answer]


def payer(paid, **options):
    @tool(**options)
    def pay(
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)],
        pin: Secret[str],
        note: bytes,
        copies: int = 1,
        salt: bytes = b"\xff",
    ):
        paid.append((cents, pin.get_secret_value(), note, copies, salt))

    return pay


async def test_an_edit_is_checked_at_once_and_changes_only_what_it_changes(tmp_path):
    paid = []
    session = session_of(payer(paid, approval=True), tmp_path, cents=5, pin="1234", note="hi")
    await session.run("Go.")
    operator = Session("s", store=tmp_path)
    [pending] = await operator.pending()
    assert pending.schema["properties"]["copies"]["type"] == "integer"
    assert (pending.arguments["note"], pending.arguments["pin"]) == ("hi", "**********")
    for change, words in (
        ({"copies": 45.5}, "copies: 45.5 is not"),
        ({"pin": "dummy-value"}, "secret"),
        ({"x": 1}, "'x'"),
    ):
        with pytest.raises(UsageError, match=words):
            await operator.approve(pending.id, arguments=pending.arguments | change)
    assert await operator.pending() == [pending] and "dummy-value" not in stored_text(tmp_path)
    await operator.approve(pending.id, arguments=pending.arguments | {"copies": 2})
    await session.resume()
    assert paid == [(500, "1234", b"hi", 2, b"\xff")]


async def test_an_argument_that_an_edit_left_alone_runs_only_as_it_was_shown(tmp_path):
    rate, paid = [100], []

    @tool(approval=True)
    def pay(cents: Annotated[int, AfterValidator(lambda dollars: dollars * rate[0])], to: str):
        paid.append(cents)

    session = session_of(pay, tmp_path, cents=5, to="a")
    [pending] = (await session.run("Go.")).pending
    await session.approve(pending.id, arguments=pending.arguments | {"to": "b"})
    rate[0] = 200
    assert ((await session.resume()).pending[0].arguments, paid) == ({"cents": 1_000, "to": "b"}, [])


async def test_a_hook_changes_only_what_it_changes(tmp_path):
    paid, hooks = [], Hooks(call=lambda ctx, call: Replace(call.arguments | {"copies": 2}))
    await session_of(payer(paid), tmp_path, hooks, cents=5, pin="1234", note="hi").run("Go.")
    assert paid == [(500, "1234", b"hi", 2, b"\xff")]


def lost(hint, **options):
    def refund():
        raise OutcomeUnknown("The bank did not answer.")

    refund.__annotations__["return"] = hint
    return tool(refund, **options)


@pytest.mark.parametrize(
    ("hint", "output", "value"),
    [(dict, '{"id": "R-77"}', {"id": "R-77"}), (int, "5", 5), (Receipt, RECEIPT, RECEIPT)],
)
async def test_a_resolution_gives_a_step_and_a_guarded_call_their_return_type(tmp_path, hint, output, value):
    got, refund = [], lost(hint, verify=lambda ctx, arguments: Happened("Refunded."))

    async def body(ctx: ToolContext):
        got.append(await ctx.step("refund", refund))

    session, guard = session_of(resumable(body), tmp_path), Guard(tmp_path / "other")
    await session.run("Go.")
    with pytest.raises(OutcomeUnknown):
        await guard.call(refund, scope="job")
    for each in session, guard.session("job"):
        [pending] = await each.pending()
        assert pending.schema["type"] in ("object", "integer")
        for unfit in Happened(), Happened([1]):
            with pytest.raises(UsageError, match="must be what refund returns"):
                await each.resolve(pending.id, unfit)
        await each.resolve(pending.id, Happened(output))
    await session.resume()
    assert [*got, await guard.call(refund, scope="job")] == [value, value]


async def test_an_output_that_only_the_code_can_refuse_reaches_no_body_and_no_undo(tmp_path):
    def known(id):
        if not id.startswith("R-"):
            raise ValueError("no such refund")
        return id

    got, guard = [], Guard(tmp_path)
    refund = lost(Annotated[str, AfterValidator(known)], undo=lambda ctx, arguments, output: got.append(output))

    async def body(ctx: ToolContext):
        got.append(await ctx.step("refund", refund))

    session = session_of(resumable(body), tmp_path)
    await session.resolve((await session.run("Go.")).pending[0].id, Happened("77"))
    assert "no such refund" in (await session.resume()).pending[0].message
    await session.cancel()
    assert got == [] and any("undo" in each.message for each in await session.pending())

    with pytest.raises(Held) as held:
        await guard.call(refund := lost(Annotated[str, AfterValidator(known)], if_interrupted="ask"), scope="job")
    await guard.session("job").resolve(held.value.pending.id, Happened("77"))
    with pytest.raises(CallRefused, match=r"already taken effect.*no such refund"):
        await guard.call(refund, scope="job")


async def test_a_models_call_takes_its_return_type_or_text(tmp_path):
    session = session_of(lost(dict, if_interrupted="ask"), tmp_path)
    [pending] = (await session.run("Go.")).pending
    with pytest.raises(UsageError, match="is not of type 'object'"):
        await session.resolve(pending.id, Happened([1]))
    await session.resolve(pending.id, Happened("Refunded."))
    assert (await session.resume()).output == "Refunded."


async def test_the_guard_passes_values_as_they_are_and_stores_no_secret(tmp_path):
    got, guard = [], Guard(tmp_path)

    def file(receipt: Receipt, note: bytes) -> Receipt:
        got.append((receipt, note))
        return receipt

    def issue(hint: SecretStr | None = None) -> SecretStr:
        return SecretStr("dummy-value")

    for _ in range(2):
        assert await guard.call(file, {"receipt": RECEIPT, "note": b"hi"}, scope="s", call_id="1") == RECEIPT
    assert got == [(RECEIPT, b"hi")]
    with pytest.raises(UsageError, match="hint is a secret"):
        await guard.call(issue, {"hint": "dummy-value"}, scope="s")
    assert await guard.call(issue, scope="s", call_id="2") == SecretStr("dummy-value")
    with pytest.raises(CallRefused, match=r"It ran, but .* is a secret"):
        await guard.call(issue, scope="s", call_id="2")
    assert "dummy-value" not in stored_text(tmp_path)


WAITS = {
    "sleep": lambda ctx, left: ctx.sleep("due", left),
    "signal": lambda ctx, left: ctx.wait("due", left),
    "question": lambda ctx, left: ctx.ask("due", "Well?", timeout=left),
    "callback": lambda ctx, left: answer_of(ctx, left),
}


async def answer_of(ctx, left):
    await (await ctx.callback("due")).wait(left)


@pytest.mark.parametrize("kind", WAITS)
@pytest.mark.parametrize("later", [timedelta(seconds=-1), 10**6, None, "soon", datetime(2027, 1, 2)])
async def test_a_recorded_wait_wins_over_what_the_body_gives_later(tmp_path, kind, later):
    left = [timedelta(days=1)]

    async def body(ctx: ToolContext):
        try:
            await WAITS[kind](ctx, left[0])
        except WaitExpired:
            return "Expired."
        return "Woke."

    with Clock() as clock:
        session, due = session_of(resumable(body), tmp_path), clock.now() + left[0]
        assert (await session.run("Go.")).wake_at == due
        left[0] = later
        clock.advance(due + timedelta(seconds=1))
        assert (await session.resume()).output == ("Woke." if kind == "sleep" else "Expired.")


async def test_a_wait_that_is_first_reached_after_its_time_is_over(tmp_path):
    async def body(ctx: ToolContext):
        await ctx.sleep("due", timedelta(hours=-1))
        return "Woke."

    assert (await session_of(resumable(body), tmp_path).run("Go.")).output == "Woke."
