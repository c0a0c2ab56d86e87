"""The strict server's two translations: a request into neutral items, and an answer into a protocol's events."""

import json
import uuid
from dataclasses import dataclass, field

from tests.support.strict_rules import Prefix, blocks_of, digest, encrypt, turns_of


@dataclass
class Call:
    """A tool call. String `arguments` are sent as they are. With no `id`, the server makes one."""

    name: str
    arguments: dict | str = field(default_factory=dict)
    id: str | None = None


@dataclass
class Think:
    """Reasoning, which the server signs."""

    text: str = "Let me think."


@dataclass
class Block:
    """An Anthropic block or a Responses item, which is sent as it is."""

    data: dict


class Answer:
    """Strings, `Call`s, `Think`s and `Block`s in order.

    `stop` is "truncated", "refused" or the protocol's own word. `usage` and `container` end an Anthropic reply.
    """

    def __init__(self, *parts, stop=None, usage=None, container=None):
        self.parts, self.stop, self.usage, self.container = parts, stop, usage, container


@dataclass
class Item:
    """One entry of a history. `role` is user, assistant or tool; a tool item has the `call` that it answers."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    call: Call | None = None
    attachments: int = 0
    thoughts: int = 0


def _text(content):
    return "".join(block.get("text", "") for block in blocks_of(content))


def _attachments(content):
    kinds = ("image", "document", "image_url", "file", "input_image", "input_file")
    return sum(block["type"] in kinds for block in blocks_of(content))


def view(protocol, body):
    """The system text and the history of a legal request."""
    system, items, calls = _text(body.get("system") or body.get("instructions")), [], {}

    def add(role, content, answers=None):
        items.append(Item(role, _text(content), call=calls.get(answers), attachments=_attachments(content)))

    def assistant():
        if not items or items[-1].role != "assistant":
            items.append(Item("assistant"))
        return items[-1]

    def call(name, arguments, label):
        calls[label] = Call(name, json.loads(arguments) if isinstance(arguments, str) else arguments, label)
        assistant().calls.append(calls[label])

    history = body["input" if protocol == "openai-responses" else "messages"]
    for message in [{"role": "user", "content": history}] if isinstance(history, str) else history:
        content = message.get("content")
        blocks = blocks_of(content)
        match message.get("role") or message["type"]:
            case "system" | "developer":
                system += _text(content)
            case "user":
                for block in blocks:
                    if block["type"] == "tool_result":
                        add("tool", block.get("content"), block["tool_use_id"])
                if rest := [block for block in blocks if block["type"] != "tool_result"]:
                    add("user", rest)
            case "assistant":
                assistant().text += _text(content)
                assistant().thoughts += sum(b["type"] == "thinking" for b in blocks) + bool(
                    message.get("reasoning_content")
                )
                for block in blocks:
                    if block["type"] == "tool_use":
                        call(block["name"], block["input"], block["id"])
                for made in message.get("tool_calls") or ():
                    call(made["function"]["name"], made["function"]["arguments"], made["id"])
            case "tool":
                add("tool", content, message["tool_call_id"])
            case "reasoning":
                assistant().thoughts += 1
            case "function_call":
                call(message["name"], message["arguments"], message["call_id"])
            case "function_call_output":
                add("tool", message["output"], message["call_id"])
    return system, items


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _raw(call):
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def _id(prefix, call=None):
    return call.id if call and call.id is not None else f"{prefix}_{uuid.uuid4().hex[:20]}"


def _stop(answer, **words):
    calls = any(isinstance(part, Call) for part in answer.parts)
    return words.get(answer.stop or ("calls" if calls else "end"), answer.stop)


def _anthropic(answer, body, tokens):
    prefix = Prefix(body)
    if any(isinstance(part, Think) for part in answer.parts):
        for turn in turns_of(body):
            prefix.add(*turn)
            for block in turn[1]:
                if block["type"] == "thinking":
                    prefix.previous = block["signature"].partition(".")[0]
    usage = {"input_tokens": tokens, "output_tokens": 1}
    yield {"type": "message_start", "message": {"id": _id("msg"), "role": "assistant", "content": [], "usage": usage}}
    yield {"type": "ping"}
    for index, part in enumerate(answer.parts):
        if isinstance(part, Call):
            block = {"type": "tool_use", "id": _id("toolu", part), "name": part.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(_raw(part))]
        elif isinstance(part, Think):
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(part.text)]
            deltas.append({"type": "signature_delta", "signature": prefix.sign(part.text)})
        elif isinstance(part, Block):
            block = {key: value for key, value in part.data.items() if key != "citations"}
            deltas = [{"type": "citations_delta", "citation": cited} for cited in part.data.get("citations", ())]
        else:
            block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": h} for h in _halves(part)]
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = _stop(answer, end="end_turn", calls="tool_use", truncated="max_tokens", refused="refusal")
    delta = {"stop_reason": stop, "container": answer.container}
    yield {"type": "message_delta", "delta": delta, "usage": answer.usage or {"output_tokens": 10}}
    yield {"type": "message_stop"}


def _chat(answer, body, tokens):
    def chunk(finish=None, **delta):
        return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant")
    index = 0
    for part in answer.parts:
        if isinstance(part, Call):
            call = {"id": _id("call", part), "type": "function", "function": {"name": part.name, "arguments": ""}}
            position = {} if "gemini" in body["model"] else {"index": index}
            yield chunk(tool_calls=[call | position])
            yield from (chunk(tool_calls=[{"function": {"arguments": h}} | position]) for h in _halves(_raw(part)))
            if "gemini" in body["model"] and not index:
                signed = {"google": {"thought_signature": digest(body["model"], part.name)}}
                yield chunk(tool_calls=[{"extra_content": signed}])
            index += 1
        elif isinstance(part, Think):
            yield from (chunk(reasoning_content=half) for half in _halves(part.text))
        else:
            yield from (chunk(content=half) for half in _halves(part))
    yield chunk(_stop(answer, end="stop", calls="tool_calls", truncated="length", refused="content_filter"))
    if body.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": {"prompt_tokens": tokens, "completion_tokens": 10}}
    yield "[DONE]"


def _responses(answer, body, tokens):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    ids = [
        _id({Call: "fc", Think: "rs"}.get(type(part), "msg")) + ("-reasoned" if isinstance(before, Think) else "")
        for before, part in zip([None, *answer.parts], answer.parts, strict=False)
    ]
    output = []
    for index, part in enumerate(answer.parts):
        kind, deltas = "", []
        if isinstance(part, Call):
            item = {"type": "function_call", "call_id": _id("call", part), "name": part.name, "arguments": _raw(part)}
            kind, deltas = "function_call_arguments", _halves(_raw(part))
        elif isinstance(part, Think):
            item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": part.text}]}
            if "reasoning.encrypted_content" in body.get("include", ()):
                item["encrypted_content"] = encrypt(body["model"], ids[index], [*ids, ""][index + 1])
        elif isinstance(part, Block):
            item = part.data
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": part}]}
            kind, deltas = "output_text", _halves(part)
        output.append(item := item | {"id": ids[index]})
        place = {"output_index": index}
        yield {"type": "response.output_item.added", "item": {"type": item["type"], "id": item["id"]}, **place}
        yield from ({"type": f"response.{kind}.delta", "delta": delta, **place} for delta in deltas)
        yield {"type": "response.output_item.done", "item": item, **place}
    reason = _stop(answer, end=None, calls=None, truncated="max_output_tokens", refused="content_filter")
    response = {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": {"input_tokens": tokens, "output_tokens": 10},
    }
    yield {"type": f"response.{response['status']}", "response": response}


def sse(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def events(protocol, answer, body, tokens):
    """An answer's stream, one encoded event at a time."""
    write = {"anthropic": _anthropic, "openai-chat": _chat, "openai-responses": _responses}[protocol]
    return [sse(event) for event in write(answer, body, tokens)]
