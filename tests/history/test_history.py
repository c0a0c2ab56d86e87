"""Each rule of `check`, and what `repair` does about it."""

import copy
from itertools import permutations

import pytest

from outlast.errors import UsageError
from outlast.history import check, repair
from outlast.history.convert import is_made_up, to_messages
from outlast.messages import AssistantMessage, Attachment, Call, Text, ToolMessage, UserMessage

FORMATS = ["anthropic", "openai-chat", "openai-responses", "gemini"]
PNG, PNG_64 = b"\x89PNG\xfb\xff", "iVBOR/v/"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG_64}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_64}"}}
THINKING = {"type": "thinking", "thinking": "", "signature": "c2ln"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}


def says(format, role, text):
    if format == "gemini":
        return [{"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}]
    return [{"role": role, "content": text}]


def calls(format, *ids, name="pay"):
    """One reply. Each call has arguments of its own."""
    if format == "anthropic":
        return [assistant(*(use(id, name=name, input={"n": n}) for n, id in enumerate(ids)))]
    if format == "gemini":
        parts = [{"functionCall": {"id": id, "name": name, "args": {"n": n}}} for n, id in enumerate(ids)]
        return [{"role": "model", "parts": [parts[0] | {"thoughtSignature": "c2ln"}, *parts[1:]]}]
    functions = [(id, {"name": name, "arguments": f'{{"n": {n}}}'}) for n, id in enumerate(ids)]
    if format == "openai-responses":
        return [{"type": "function_call", "call_id": id, **function} for id, function in functions]
    tool_calls = [{"id": id, "type": "function", "function": function} for id, function in functions]
    return [{"role": "assistant", "content": None, "tool_calls": tool_calls}]


def results(format, *ids, text="paid"):
    if format == "anthropic":
        return [user(*(result(id, content=f"{text} {id}") for id in ids))]
    if format == "gemini":
        responses = [{"id": id, "name": "pay", "response": {"output": f"{text} {id}"}} for id in ids]
        return [{"role": "user", "parts": [{"functionResponse": response} for response in responses]}]
    if format == "openai-responses":
        return [{"type": "function_call_output", "call_id": id, "output": f"{text} {id}"} for id in ids]
    return [{"role": "tool", "tool_call_id": id, "content": f"{text} {id}"} for id in ids]


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def use(id, **fields):
    return {"type": "tool_use", "id": id, "name": "pay", "input": {}} | fields


def result(id, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": "paid"} | fields


def errors(messages, format):
    return [problem for problem in check(messages, format=format) if problem.severity == "error"]


def mended(messages, format):
    """Repair, and hold the repair to everything that it promises."""
    before = copy.deepcopy(messages)
    repaired = repair(messages, format=format)
    assert messages == before
    assert bool(repaired.changes) == bool(errors(messages, format)) == (repaired.messages != messages)
    assert errors(repaired.messages, format) == []
    again = repair(repaired.messages, format=format)
    assert (again.messages, again.changes) == (repaired.messages, [])
    return repaired.messages


def outputs(messages, format):
    """What each call returned, with None for a made-up result."""
    converted = to_messages(mended(messages, format), format)
    return [None if is_made_up(m) else m.content for m in converted if isinstance(m, ToolMessage)]


@pytest.mark.parametrize("format", FORMATS)
class TestPairing:
    def test_a_last_call_without_a_result_may_have_run(self, format):
        history = says(format, "user", "Pay.") + calls(format, "a")
        [problem] = errors(history, format)
        assert (problem.rule, problem.index) == ("g-count" if format == "gemini" else problem.rule[0] + "-answered", 1)
        *kept, added = mended(history, format)
        assert kept == history
        assert "may have run" in str(added)

    def test_only_the_missing_result_is_made_up(self, format):
        history = says(format, "user", "Pay.") + calls(format, "a", "b", "c") + results(format, "a", "c")
        assert outputs(history + says(format, "user", "Hello?"), format) == ["paid a", None, "paid c"]

    def test_a_late_result_is_found_before_one_is_made_up(self, format):
        later = says(format, "user", "Summary.") + says(format, "assistant", "Noted.")
        history = says(format, "user", "Pay.") + calls(format, "a") + later + results(format, "a")
        assert outputs(history, format) == ["paid a"]

    def test_an_early_result_is_found(self, format):
        start = says(format, "user", "Pay.")
        history = start + results(format, "a") + calls(format, "a")
        assert mended(history, format) == start + calls(format, "a") + results(format, "a")

    def test_text_between_two_results_is_kept(self, format):
        between = results(format, "a") + says(format, "user", "Hurry!") + results(format, "b")
        history = says(format, "user", "Pay.") + calls(format, "a", "b") + between
        assert outputs(history, format) == ["paid a", "paid b"]
        assert "Hurry!" in str(mended(history, format))

    def test_a_result_for_another_call_answers_nothing_and_stays_readable(self, format):
        history = says(format, "user", "Pay.") + calls(format, "a") + results(format, "b")
        assert len(errors(history, format)) == 2
        assert outputs(history, format) == [None]
        assert "not from the user]\\npaid b" in str(mended(history, format)[-1])

    def test_a_doubled_result_or_call_is_removed(self, format):
        start, call, answer = says(format, "user", "Pay."), calls(format, "a"), results(format, "a")
        assert mended(start + call + answer + answer, format) == start + call + answer
        assert mended(start + call + call + answer, format) == start + call + answer

    def test_an_id_may_return_in_a_later_turn(self, format):
        first = says(format, "user", "Pay.") + calls(format, "a") + results(format, "a", text="first")
        history = first + calls(format, "a") + results(format, "a", text="second")
        assert errors(history, format) == []
        assert outputs(history, format) == ["first a", "second a"]
        assert [m.label for m in to_messages(history, format) if isinstance(m, ToolMessage)] == ["a", "a_1"]

    def test_an_old_result_does_not_answer_a_new_call_of_the_same_id(self, format):
        cut = results(format, "a", text="old") + calls(format, "a") + results(format, "a") + calls(format, "a")
        assert outputs(cut, format) == ["paid a", None]

    def test_two_calls_with_one_id_keep_their_results(self, format):
        answers = results(format, "a", text="first") + results(format, "a", text="second")
        assert outputs(says(format, "user", "Pay.") + calls(format, "a", "a") + answers, format) == [
            "first a",
            "second a",
        ]

    def test_unknown_fields_survive_a_move(self, format):
        history = says(format, "user", "Pay.") + results(format, "a") + calls(format, "a")
        first, answer, call = (message | {"trace": n} for n, message in enumerate(history))
        assert mended([first, answer, call], format) == [first, call, answer]

    def test_half_an_emoji_is_replaced(self, format):
        assert mended(says(format, "user", "Hi \ud83d"), format) == says(format, "user", "Hi \ufffd")

    def test_no_messages_have_no_problems(self, format):
        assert check([], format=format) == repair([], format=format).messages == to_messages([], format) == []


HI, GEMINI_HI = {"role": "user", "content": "Hi"}, {"role": "user", "parts": [{"text": "Hi"}]}
YES, GEMINI_CALL = {"role": "assistant", "content": "Yes"}, [GEMINI_HI, *calls("gemini", "a")]
SYSTEM = {"role": "system", "content": "Be brief."}
CALL_ITEM, OUTPUT_ITEM = calls("openai-responses", "a")[0], results("openai-responses", "a")[0]
TOOL_MESSAGE = results("openai-chat", "a")[0]


def chat_call(name="pay", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}


def gemini_round(response, *more, args=None):
    call = {"function_call": {"name": "pay", "args": args or {}}, "thought_signature": "c2ln"}
    answer = {"function_response": {"name": "pay", "response": response}}
    return [GEMINI_HI, {"role": "model", "parts": [call]}, {"role": "user", "parts": [answer, *more]}]


def format_of(rule):
    return {"a": "anthropic", "c": "openai-chat", "d": "openai-chat", "r": "openai-responses", "g": "gemini"}[rule[0]]


@pytest.mark.parametrize(
    ("rule", "history", "expected"),
    [
        (
            "a-results-first",
            [HI, assistant(use("a")), user(text("Hurry"), result("a"))],
            [HI, assistant(use("a")), user(result("a"), text("Hurry"))],
        ),
        (
            "a-id-charset",
            [HI, assistant(use("f:0"), use("f_0")), user(result("f:0"), result("f_0"))],
            [HI, assistant(use("f_0_2"), use("f_0")), user(result("f_0_2"), result("f_0"))],
        ),
        (
            "a-input",
            [HI, assistant(use("a", input='{"n": 1}')), user(result("a"))],
            [HI, assistant(use("a", input={"n": 1})), user(result("a"))],
        ),
        ("a-blank", [HI, assistant(text(" \n"), text("Yes")), HI], [HI, assistant(text("Yes")), HI]),
        ("a-blank", [HI, assistant(), HI], [HI, HI]),
        ("a-blank", [HI, assistant(text("Yes")), user()], [HI, assistant(text("Yes")), user(text("[Continue.]"))]),
        (
            "a-blank",
            [HI, assistant(THINKING, text(""), THINKING, text("Yes")), HI],
            [HI, assistant(THINKING, text("[blank]"), THINKING, text("Yes")), HI],
        ),
        (
            "a-error-result",
            [HI, assistant(use("a")), user(result("a", is_error=True, content=""))],
            [HI, assistant(use("a")), user(result("a", is_error=True, content="The tool failed and gave no message."))],
        ),
        (
            "a-running",
            [HI, assistant(use("a")), user(result("a", is_error=True, status="running"))],
            [HI, assistant(use("a")), user(result("a", is_error=True))],
        ),
        (
            "a-shape",
            [HI, assistant(use("a")), user(result("a", content={"n": 1}))],
            [HI, assistant(use("a")), user(result("a", content=[text('{"n":1}')]))],
        ),
        (
            "a-shape",
            [HI, assistant(use("a", name="")), user(result("a"))],
            [HI, assistant(use("a", name="unnamed")), user(result("a"))],
        ),
        ("a-prefill", [HI, assistant(text("It is "))], [HI, assistant(text("It is"))]),
        ("a-system", [SYSTEM, HI], [user(text("[System]\nBe brief.")), HI]),
        (
            "a-think-last",
            [HI, assistant(THINKING), HI],
            [HI, assistant(THINKING, text("[The reply was cut off.]")), HI],
        ),
        (
            "a-think-verbatim",
            [HI, assistant({"type": "thinking", "thinking": "Hm"}, text("Yes")), HI],
            [HI, assistant(text("Yes")), HI],
        ),
        (
            "a-server-open",
            [HI, assistant(SEARCH), HI],
            [HI, assistant(text("[The server tool 'web_search' may have run.]")), HI],
        ),
        ("c-empty", [HI, {"role": "assistant", "content": None}, HI], [HI, HI]),
        ("c-shape", [HI, chat_call(name="bank.pay"), TOOL_MESSAGE], [HI, chat_call(name="bank_pay"), TOOL_MESSAGE]),
        (
            "c-shape",
            [HI, chat_call(), TOOL_MESSAGE | {"content": [IMAGE_URL]}],
            [HI, chat_call(), TOOL_MESSAGE | {"content": "[Left out: content of type 'image_url'.]"}, user(IMAGE_URL)],
        ),
        (
            "c-args-json",
            [HI, chat_call(arguments='{"to": "A'), TOOL_MESSAGE],
            [HI, chat_call(arguments='{"raw_arguments":"{\\"to\\": \\"A"}'), TOOL_MESSAGE],
        ),
        ("c-empty", [user(), HI], [HI]),
        ("c-empty", [SYSTEM | {"content": []}, HI], [HI]),
        (
            "c-shape",
            [HI, chat_call() | {"content": []}, TOOL_MESSAGE],
            [HI, chat_call() | {"content": None}, TOOL_MESSAGE],
        ),
        ("c-shape", [HI, YES | {"tool_calls": []}, HI], [HI, YES, HI]),
        ("c-shape", [HI | {"name": ""}], [HI]),
        ("a-shape", [HI, YES | {"tool_calls": []}, HI], [HI, YES, HI]),
        ("r-shape", [HI, YES | {"tool_calls": []}, HI], [HI, YES, HI]),
        ("r-shape", [user(text("Hi"))], [user({"type": "input_text", "text": "Hi"})]),
        ("r-shape", [HI, assistant(text("Yes"))], [HI, assistant({"type": "output_text", "text": "Yes"})]),
        (
            "r-shape",
            [HI, CALL_ITEM, OUTPUT_ITEM | {"output": [text("Paid")]}],
            [HI, CALL_ITEM, OUTPUT_ITEM | {"output": [{"type": "input_text", "text": "Paid"}]}],
        ),
        ("g-empty", [{"role": "user", "parts": [{}, {"text": "Hi"}]}], [GEMINI_HI]),
        (
            "g-empty",
            [GEMINI_HI, {"role": "model", "parts": [{"thoughtSignature": "c2ln"}]}],
            [GEMINI_HI, {"role": "model", "parts": [{"thoughtSignature": "c2ln", "text": ""}]}],
        ),
        (
            "g-shape",
            [*GEMINI_CALL, {"role": "user", "parts": [{"functionResponse": {"id": "a", "response": {}}}]}],
            [
                *GEMINI_CALL,
                {"role": "user", "parts": [{"functionResponse": {"id": "a", "name": "pay", "response": {}}}]},
            ],
        ),
        ("r-reason-next", [HI, REASONING, HI], [HI, HI]),
        ("r-item-id", [HI, CALL_ITEM | {"id": "toolu_1"}, OUTPUT_ITEM], [HI, CALL_ITEM, OUTPUT_ITEM]),
        ("r-shape", [HI, CALL_ITEM, OUTPUT_ITEM | {"output": 7}], [HI, CALL_ITEM, OUTPUT_ITEM | {"output": "7"}]),
        (
            "r-answered",
            [HI, {"type": "computer_call", "call_id": "a"}],
            [HI, {"role": "assistant", "content": "[The tool call 'a' has no result. It may have run.]"}],
        ),
        ("g-empty", [GEMINI_HI, {"role": "model", "parts": []}, GEMINI_HI], [GEMINI_HI, GEMINI_HI]),
        ("g-ref", gemini_round("paid"), gemini_round({"output": "paid"})),
        ("g-ref", gemini_round({"a": [{"$ref": "#"}]}), gemini_round({"output": '{"a":[{"$ref":"#"}]}'})),
        ("g-shape", gemini_round({}, args='{"n": 1}'), gemini_round({}, args={"n": 1})),
        ("g-response-only", gemini_round({}, {"text": "Hi"}), [*gemini_round({}), GEMINI_HI]),
        (
            "g-call-position",
            gemini_round({})[1:],
            says("gemini", "user", "[The start of this conversation is missing.]") + gemini_round({})[1:],
        ),
    ],
)
def test_an_error_and_its_repair(rule, history, expected):
    assert [problem.rule for problem in errors(history, format_of(rule))] == [rule]
    assert mended(history, format_of(rule)) == expected


@pytest.mark.parametrize(
    ("rule", "history"),
    [
        ("a-prefill", [HI, assistant(text("It is"))]),
        ("a-system", [HI, SYSTEM]),
        ("a-think-first", [HI, assistant(THINKING, text("Yes")), HI, assistant(use("a")), user(result("a"))]),
        ("a-id-unique", [HI, assistant(use("a")), user(result("a")), assistant(use("a")), user(result("a"))]),
        ("a-compaction", [HI, assistant({"type": "compaction", "content": "So far"}), HI]),
        ("a-version", [HI, assistant({"type": "document"}), HI]),
        ("a-count", [HI] * 100_001),
        ("c-id-length", [HI, *calls("openai-chat", "a" * 41), *results("openai-chat", "a" * 41)]),
        ("c-shape", [HI, {"role": "assistant", "content": "Yes", "tool_calls": [], "prefix": False}]),
        ("c-shape", [HI, chat_call() | {"content": [], "prefix": False}, TOOL_MESSAGE]),
        ("a-unknown", [user({"type": "hologram"})]),
        ("c-unknown", [user({"type": "hologram"})]),
        ("r-unknown", [HI, {"type": "hologram"}]),
        ("r-empty", [user()]),
        ("c-template", [HI, SYSTEM]),
        (
            "deepseek-reasoning",
            [
                HI,
                chat_call() | {"reasoning_content": "Hm"},
                TOOL_MESSAGE,
                *calls("openai-chat", "b"),
                *results("openai-chat", "b"),
            ],
        ),
        ("r-call-id", [HI, *calls("openai-responses", "a" * 65), *results("openai-responses", "a" * 65)]),
        ("r-reason-next", [HI, REASONING, CALL_ITEM, OUTPUT_ITEM]),
        ("r-stateless", [HI, REASONING | {"encrypted_content": None}, CALL_ITEM | {"id": "fc_1"}, OUTPUT_ITEM]),
        ("r-reason-before", [HI, REASONING, CALL_ITEM | {"id": "fc_1"}, OUTPUT_ITEM, assistant() | {"id": "msg_1"}]),
        ("g-last", [GEMINI_HI, *says("gemini", "assistant", "Yes")]),
        (
            "g-signature",
            [GEMINI_HI, {"role": "model", "parts": [{"functionCall": {"name": "pay"}}]}, *results("gemini", "a")],
        ),
    ],
)
def test_a_warning_is_left_alone(rule, history):
    assert [(problem.rule, problem.severity) for problem in check(history, format=format_of(rule))] == [
        (rule, "warning")
    ]
    assert mended(history, format_of(rule)) == history


@pytest.mark.parametrize(
    ("format", "history"),
    [
        (
            "anthropic",
            [HI, assistant(THINKING), assistant(use("a")), assistant(use("b")), user(result("b")), user(result("a"))],
        ),
        (
            "anthropic",
            [HI, assistant(use("a")), user(result("a", status="running")), assistant(text("Wait")), user(result("a"))],
        ),
        ("anthropic", [HI, assistant(SEARCH, use("a")), user(result("a")), assistant(FOUND, text("Yes")), HI]),
        ("openai-responses", [HI, CALL_ITEM, HI, OUTPUT_ITEM]),
        ("openai-responses", [HI, {"type": "item_reference", "id": "fc_1"}, OUTPUT_ITEM]),
        ("gemini", [{"parts": [{"text": "Hi", "function_call": None}]}]),
    ],
)
def test_an_unusual_history_that_is_sound(format, history):
    assert check(history, format=format) == []


def test_signed_blocks_stay_in_order_through_a_repair():
    reply = assistant(THINKING, use("a"), {"type": "redacted_thinking", "data": "c2ln"}, use("b"))
    assert mended([HI, reply, user(result("b")), HI], "anthropic")[:2] == [HI, reply]


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def cyclic():
    message = dict(HI)
    message["left"] = message["right"] = message
    return message


@pytest.mark.parametrize(
    ("format", "history", "cause"),
    [
        ("claude", [HI], "format must be one of anthropic, "),
        ("anthropic", {"messages": [HI]}, "list of messages, not dict"),
        ("anthropic", [HI, "Hi"], "message 1 .* is str, not an object"),
        ("anthropic", [{"content": "Hi"}], "message 0 .* has no role"),
        ("anthropic", [HI, {"role": "user"}], "message 1 .* has no 'content'"),
        ("anthropic", [HI, user(text("Hi"), 7)], "message 1, part 1 .* is int"),
        ("anthropic", [HI, user(object())], "message 1 .* not plain data"),
        ("anthropic", [assistant(use(7))], "has 7 as its 'id'"),
        ("anthropic", [HI, chat_call()], "belong to the format openai-chat"),
        ("openai-chat", [HI, assistant(use("a")) | {"tool_calls": []}], "belongs to the format anthropic"),
        ("openai-responses", [HI, TOOL_MESSAGE], "the role 'tool'"),
        ("gemini", [HI], "has no 'parts'"),
        ("openai-chat", [HI | {"x": nested(100)}], "limit of 100 levels"),
        ("openai-chat", [HI | {"x": nested(5000)}], "limit of 100 levels"),
        ("openai-chat", [cyclic()], "limit of 100 levels"),
        ("openai-chat", [HI] * 1_000_001, "limit is 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("function", [check, repair])
def test_what_is_no_history_is_refused_with_place_and_cause(function, format, history, cause):
    with pytest.raises(UsageError, match=cause):
        function(history, format=format)


FRAMEWORK_HISTORIES = {
    "typed parts": [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}],
    "typed parts of a reply": [HI, {"role": "assistant", "content": None, "parts": [text("Yes")]}],
    "parts with a kind": [{"role": "user", "parts": [{"kind": "text", "text": "Hi"}]}],
    "parts with content": [{"kind": "request", "parts": [{"content": "Hi", "part_kind": "user-prompt"}]}],
    "parts of anything": [{"parts": [{"sku": 7}]}],
    "text that is a number": [{"role": "user", "parts": [{"text": 7}]}],
    "a file that is a string": [{"role": "user", "parts": [{"inlineData": "abc"}]}],
    "text beside the role": [{"role": "user", "text": "Hi"}],
    "types for roles": [{"type": "human", "data": {"content": "Hi"}}, {"type": "ai", "data": {"content": "Yes"}}],
    "hyphenated blocks": [HI, assistant({"type": "tool-call", "toolCallId": "a"})],
    "text under another key": [user({"type": "text", "content": "Hi"})],
    "rows": [{"id": "7"}, {"id": "8"}],
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", FRAMEWORK_HISTORIES)
def test_a_list_in_no_providers_format_is_refused(name, format):
    with pytest.raises(UsageError, match="Not a history in this format"):
        check(FRAMEWORK_HISTORIES[name], format=format)


@pytest.mark.parametrize(("written", "read"), list(permutations(FORMATS, 2)))
def test_a_history_read_in_another_format_is_refused(written, read):
    image = {
        "anthropic": user(IMAGE),
        "openai-chat": user(IMAGE_URL),
        "openai-responses": user({"type": "input_image", "image_url": "picture.png"}),
        "gemini": {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": PNG_64}}]},
    }[written]
    for history in ([image], calls(written, "a") + results(written, "a")):
        with pytest.raises(UsageError, match="Not a history in this format"):
            check(history, format=read)


def test_nesting_up_to_the_limit_is_taken():
    assert check([HI | {"x": nested(99), "y": [[]] * 200}], format="openai-chat") == []


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_converts_to_the_same_messages(format):
    history = says(format, "user", "Pay.") + calls(format, "a", "b") + results(format, "b", "a")
    assert to_messages(history + says(format, "assistant", "Done."), format) == [
        UserMessage("Pay."),
        AssistantMessage((Call("", "a", "pay", {"n": 0}), Call("", "b", "pay", {"n": 1}))),
        ToolMessage("a", "pay", "paid a"),
        ToolMessage("b", "pay", "paid b"),
        AssistantMessage((Text("Done."),)),
    ]


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("anthropic", user(IMAGE)),
        ("openai-chat", user(IMAGE_URL)),
        ("openai-responses", user({"type": "input_image", "image_url": IMAGE_URL["image_url"]["url"]})),
        ("gemini", {"parts": [{"inline_data": {"mime_type": "image/png", "data": "iVBOR_v_"}}]}),
    ],
)
def test_an_inline_image_is_carried(format, message):
    assert to_messages([message], format) == [UserMessage((Attachment(PNG, "image/png"),))]


def test_conversion_marks_what_it_cannot_carry():
    link = {"type": "image", "source": {"type": "url", "url": "picture.png"}}
    history = [assistant(THINKING, use("a", name="bank.pay")), user(result("a", is_error=True), link), SYSTEM]
    assert to_messages(history, "anthropic") == [
        UserMessage("[The start of this conversation is missing.]"),
        AssistantMessage((Call("", "a", "bank_pay", {}),)),
        ToolMessage("a", "bank_pay", "paid", is_error=True),
        UserMessage("[Left out: content of type 'image'.]"),
        UserMessage("[System]\nBe brief."),
    ]
