"""What a model puts around its answer is no part of it, and no odd reply damages a journal."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from outlast import Agent, Limits, Model, ModelError, ToolCall, Usage, tool
from outlast.messages import Attachment, Call, Opaque, Reply, Text
from tests.support.agents import Watched, call, events_of


class Verdict(BaseModel):
    refund: bool
    note: str = ""


YES, NO = '{"refund": true}', '{"refund": false}'


@pytest.mark.parametrize(
    "text",
    [
        f"```json\n{YES}\n```",
        f"```JSON\r\n{YES}\r\n```\r\n",
        f"```json{YES}```",
        f"`{YES}`",
        f"Here it is:\n\n```\n{YES}\n```\nAnything else?",
        f"The form is {NO}, so:\n~~~json\n{YES}\n~~~",
        f"```json\n{YES}",
        f"Sure! {YES} Let me know.",
        f'Order {{7}} [see "notes] is {{"id": 7}} [1], so {YES}.',
        f"<think>Perhaps {NO}? Or {{</think>\n\n{YES}",
        f"Perhaps {NO}.\n</think>\n\n```json\n{YES}\n```",
        f"Let me see. <reasoning>Perhaps {NO}</reasoning> <answer>{YES}</answer>",
        f"[THINK]{NO}[/THINK]{YES}",
        f"<|channel|>analysis<|message|>{NO}<|end|><|start|>assistant<|channel|>final<|message|>{YES}",
        f'{YES}\nThat is, {{"refund":true}}',
        f"\ufeff{YES}",
    ],
)
async def test_a_typed_answer_is_found_in_one_request(tmp_path, text):
    session = Agent(Watched(text), output_type=Verdict).session(store=tmp_path)
    assert (await session.run("Refund?")).output == Verdict(refund=True)
    assert (await session.resume()).output == Verdict(refund=True)


@pytest.mark.parametrize("around", ["{}", "```json\n{}\n```", "Here: {} Done."])
@pytest.mark.parametrize("note", ["a</think>b", "<think>x</think>", "```json [1] ```", '} \\" ]'])
async def test_markers_inside_the_json_are_data(tmp_path, around, note):
    text = around.format(f'{{"refund": true, "note": "{note}"}}')
    result = await Agent(Watched(text), output_type=Verdict).run("Refund?", store=tmp_path)
    assert result.output.note == note.replace("\\", "")


@pytest.mark.parametrize(
    "text",
    [
        f"Either {YES} or {NO}.",
        f'{{"draft": {YES}}}',
        f'So: {{"draft": {YES}, "final": ',
        f'So: {{"a": 1,, "draft": {YES}}}',
        f"<think>\nI might say {YES}",
        f"<think>{YES}</think>I cannot tell.",
        "[" * 200_000,
    ],
    ids=lambda text: text[:30],
)
async def test_a_draft_or_an_ambiguous_answer_is_asked_for_again(tmp_path, text):
    model = Watched(text, NO)
    assert (await Agent(model, output_type=Verdict).run("Refund?", store=tmp_path)).output == Verdict(refund=False)
    assert "does not fit" in model.seen


async def test_lists_and_numbers_are_found_but_a_footnote_is_not(tmp_path):
    async def answer(kind, *replies):
        return (await Agent(Watched(*replies), output_type=kind).run("?", store=tmp_path)).output

    assert await answer(list[int], "I found nothing [1].", "They are: [4]") == [4]
    assert await answer(list[int], "The ids are [4, 5] [1].") == [4, 5]
    assert await answer(int, "Of 7 orders:\n```\n3\n```") == 3


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>\nHm.\n</think>\n\nParis.", "Paris."),
        ("Hm.</think>Paris.", "Paris."),
        ("<thinking>a</thinking> <think></think>Paris.\n", "Paris.\n"),
        ("Models write <think>x</think> first.", None),
        ("<think> is a tag.", None),
        ("It ends at `</think>`.", None),
        ("```python\nprint(1)\n```", None),
    ],
)
async def test_a_plain_answer_loses_only_its_opening_reasoning(tmp_path, text, answer):
    model = Watched([call("helper", message="Capital?")], text)
    result = await Agent(model, subagents=[Agent(Watched(text), name="helper")]).run("Go", store=tmp_path)
    assert result.output == model.results[0].partition("\n")[2] == (answer or text)


async def test_commentary_stays_in_the_history_and_ends_no_turn(tmp_path):
    remark = Text("I will check.", commentary=True)
    model = Watched(Reply((remark,)), Reply((remark, Text("42"))))
    assert (await Agent(model).run("Go", store=tmp_path)).output == "42"
    assert model.seen == "Go\nI will check."
    endless = await Agent(Watched(*[Reply((remark,))] * 20)).run("Go", store=tmp_path)
    assert (endless.status, endless.reason) == ("stopped", "paused")


class Gives(Model):
    name = "mine:1"

    def __init__(self, first):
        self.first = first

    async def reply(self, request, on_text):
        return self.first if len(request.messages) == 1 else Reply((Text("Done."),))


PAY = ToolCall("1", "pay", {})
LOOP = {}
LOOP["self"] = LOOP


@pytest.mark.parametrize(
    ("reply", "status", "payments"),
    [
        (Reply((PAY,), "tool_calls"), "completed", 1),
        (Reply((PAY,), "length"), "completed", 0),
        (Reply((PAY,), "SAFETY"), "stopped", 0),
        (Reply((PAY,), None), "stopped", 0),
        (Reply((PAY,), ["end"]), "stopped", 0),
        (Reply((), "refused", detail={"why": "\ud800"}), "stopped", 0),
        (Reply([PAY, "Hi", Text(None)], usage=None), "completed", 1),
        (Reply((Call("x", "bad label", "pay", {}),)), "completed", 1),
        (Reply((PAY,), usage=Usage(None, 2.5, -1, "7", Decimal("0.5")), context_tokens=1.5), "completed", 1),
        (Reply((PAY, Opaque({1: b"x", "set": {2}}))), "completed", 1),
        (Reply((ToolCall(None, None, object()),)), "completed", 0),
        (None, "error", 0),
        (Reply(None), "error", 0),
        (Reply((PAY, Text(5))), "error", 0),
        (Reply((PAY, Text("a", extra="b"))), "error", 0),
        (Reply((PAY, Attachment(b"x", "image/png"))), "error", 0),
        (Reply((PAY, Opaque([1]))), "error", 0),
        (Reply((PAY, Opaque(LOOP))), "error", 0),
        (Reply((ToolCall("1", "pay", {}, {"a": object()}),)), "error", 0),
        (Reply((PAY,), usage={"input_tokens": 1}), "error", 0),
        (Reply((PAY,), usage=Usage(10**5000)), "error", 0),
        (Reply((PAY,), usage=Usage(dollars=float("nan"))), "error", 0),
        (Reply((PAY,), model=5), "error", 0),
    ],
)
async def test_an_odd_reply_is_mended_or_refused_and_the_journal_still_reads(tmp_path, reply, status, payments):
    paid = []
    agent = Agent(Gives(reply), tools=[tool(lambda: paid.append(1), name="pay")])
    if status == "error":
        with pytest.raises(ModelError, match="mine:1 gave a reply that cannot be recorded"):
            await agent.run("Go", session="s", store=tmp_path)
    else:
        assert (await agent.run("Go", session="s", store=tmp_path)).status == status
    assert (await agent.run("Again", session="s", store=tmp_path)).output == "Done."
    assert len(paid) == payments


@pytest.mark.parametrize("own_task", [False, True])
async def test_a_model_that_leaks_a_cancellation_fails_once(tmp_path, own_task):
    asked = []

    class Leaks(Model):
        name = "mine:1"

        async def reply(self, request, on_text):
            asked.append(request)
            assert len(asked) == 1
            future = asyncio.get_running_loop().create_future()
            (asyncio.current_task() if own_task else future).cancel()
            await future

    session = Agent(Leaks(), limits=Limits(steps=2)).session(store=tmp_path)
    with pytest.raises(ModelError, match="CancelledError"):
        await session.run("Go")
    assert (await events_of(session))[-1].reason == "failed"
