"""What providers refuse. It shares no code with the product, so that each can catch the other."""

import base64
import hashlib
import json
import re
import zlib
from itertools import pairwise

from tests.support.strict_schemas import output_fault, tool_fault

THINKING = ("thinking", "redacted_thinking")
LEGAL = re.compile(r"[A-Za-z0-9_-]+")


class Refused(Exception):
    pass


def need(condition, rule, message):
    if not condition:
        raise Refused(f"{message} [{rule}]")


def refusal(protocol, body, *, exacting=False):
    """Why a provider would refuse this body, or None. The body needs only its `messages` or `input`.

    `exacting` adds the rules that only some hosts or models have, and checks signatures against this server's own.
    """
    rules = {"anthropic": _anthropic, "openai-chat": _chat, "openai-responses": _responses}[protocol]
    try:
        json.dumps(body, ensure_ascii=False).encode()
        rules(body, exacting)
        if exacting:
            _settings(protocol, body)
    except Refused as refused:
        return str(refused)
    except UnicodeEncodeError:
        return "The request body is not valid JSON: no low surrogate in string [surrogate]"
    except (LookupError, TypeError, AttributeError) as error:
        return f"The request has the wrong shape: {error!r} [shape]"
    return None


def _settings(protocol, body):
    for index, tool in enumerate(body.get("tools", ())):
        fault = tool_fault(protocol, index, tool.get("function", tool))
        need(not fault, "tool-schema", fault)
    need(not (fault := output_fault(body)), "output-schema", fault)
    for setting in ("tool_choice", "parallel_tool_calls"):
        need(setting not in body or body.get("tools"), "tool-settings", f"'{setting}' is only allowed with 'tools'")


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def _media(media_type, encoded):
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        data = b""
    whole = {
        "image/png": data.startswith(b"\x89PNG\r\n\x1a\n") and data[29:33] == zlib.crc32(data[12:29]).to_bytes(4),
        "image/jpeg": data.startswith(b"\xff\xd8\xff"),
        "image/gif": data.startswith((b"GIF87a", b"GIF89a")),
        "image/webp": data.startswith(b"RIFF") and data[8:12] == b"WEBP",
        "application/pdf": data.startswith(b"%PDF-"),
    }
    need(
        whole.get(media_type, not media_type.startswith("image/")), "media", f"Could not process the {media_type} data"
    )


def _data_url(url):
    if url.startswith("data:"):
        media_type, _, encoded = url[5:].partition(";base64,")
        _media(media_type, encoded)


def _name(name, rule):
    need(LEGAL.fullmatch(name) and len(name) <= 64, rule, f"The tool name {name!r} does not match the pattern")


def _parses(arguments):
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def turns_of(body):
    """Anthropic's messages as (role, blocks), with neighbours of one role merged."""
    turns = []
    for message in body["messages"]:
        if not turns or turns[-1][0] != message["role"]:
            turns.append((message["role"], []))
        turns[-1][1].extend(blocks_of(message["content"]))
    return turns


class Prefix:
    """What a thinking signature binds: model, system, tools, the earlier turns, and the thinking before it."""

    def __init__(self, body):
        self.hash = digest(body.get("model"), body.get("system"), sorted(map(digest, body.get("tools", []))))
        self.previous = ""

    def add(self, role, blocks):
        plain = [{k: v for k, v in b.items() if k != "cache_control"} for b in blocks if b["type"] not in THINKING]
        self.hash = digest(self.hash, role, plain)

    def sign(self, text):
        own = digest(self.hash, text)
        signature, self.previous = f"{own}.{self.previous}", own
        return signature

    def verify(self, block):
        own, _, previous = block["signature"].partition(".")
        need(own == digest(self.hash, block["thinking"]), "a-think-prefix", "Invalid `signature` in `thinking` block")
        need(self.previous in ("", previous), "a-think-chain", "`thinking` blocks cannot be modified")
        self.previous = own


def _anthropic_block(block, role):
    kind = block["type"]
    if kind == "text":
        need(block["text"].strip(), "a-blank", "text content blocks must contain non-whitespace text")
    elif kind in ("image", "document"):
        need(role == "user", "a-version", f"An assistant message cannot hold {kind} blocks")
        if block["source"]["type"] == "base64":
            _media(block["source"]["media_type"], block["source"]["data"])
    elif kind == "tool_use":
        need(role == "assistant", "a-role", "`tool_use` blocks can only be in assistant messages")
        need(LEGAL.fullmatch(block["id"]), "a-id-charset", "tool_use.id does not match the pattern")
        need(isinstance(block["input"], dict), "a-input", "tool_use.input should be a valid dictionary")
        need(block["name"], "a-name", "tool_use.name must not be empty")
    elif kind == "tool_result":
        need(role == "user", "a-role", "`tool_result` blocks can only be in user messages")
        content = block.get("content")
        if block.get("is_error"):
            text_only = content and all(inner["type"] == "text" for inner in blocks_of(content))
            need(text_only, "a-error-result", "content must be text, and not empty, if `is_error` is true")
        for inner in content if isinstance(content, list) else ():
            _anthropic_block(inner, role)


def _anthropic(body, exacting):
    messages = body["messages"]
    need(0 < len(messages) <= 100_000, "a-count", "messages: between 1 and 100000 are required")
    for message in messages:
        need(message["role"] in ("user", "assistant", "system"), "a-role", "Unexpected role")
        need(message["content"], "a-blank", "all messages must have non-empty content")
    turns = turns_of(body)
    need(turns[0][0] != "system", "a-system", "A system message cannot come first")
    prefix, calls, seen, open_server_calls, opener = Prefix(body), [], set(), {}, None
    for role, blocks in turns:
        kinds = [block["type"] for block in blocks]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        need(set(results) <= set(calls), "a-orphan", "unexpected `tool_use_id` found in `tool_result` blocks")
        need(set(calls) <= set(results), "a-answered", "`tool_use` ids were found without `tool_result` blocks")
        need(len(results) == len(calls), "a-results-first", "each tool_use must have a single result")
        need("tool_result" not in kinds[len(results) :], "a-results-first", "`tool_result` blocks must come first")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        need(len(set(calls)) == len(calls), "a-id-unique", "`tool_use` ids must be unique")
        for block in blocks:
            _anthropic_block(block, role)
            if block["type"].endswith("_tool_result"):
                known = block["tool_use_id"] in open_server_calls or not exacting
                need(known, "a-server-orphan", "A server tool's result has no call")
                open_server_calls.pop(block["tool_use_id"], None)
            elif block["type"].endswith("_tool_use"):
                open_server_calls[block["id"]] = block["name"]
        if role == "assistant":
            need(kinds[-1] not in THINKING, "a-think-last", "The final block in an assistant message cannot be thought")
            opener = opener or kinds[0]
            declined = kinds[: max((at for at, kind in enumerate(kinds) if kind == "fallback"), default=0)]
            need({"tool_use", *THINKING}.isdisjoint(declined), "a-fallback", "A block before `fallback` was declined")
        elif role == "user":
            need(not open_server_calls or len(results) == len(blocks), "a-server-open", "A server tool has no result")
            opener = opener if results else None
        if exacting:
            need(seen.isdisjoint(calls), "a-id-unique", "`tool_use` ids must be unique")
            seen.update(calls)
            for block in blocks:
                if block["type"] == "thinking":
                    prefix.verify(block)
            prefix.add(role, blocks)
    need(not calls, "a-answered", "`tool_use` ids were found without `tool_result` blocks")
    role, blocks = turns[-1]
    if role == "assistant" and blocks[-1]["type"] == "text":
        need(blocks[-1]["text"] == blocks[-1]["text"].rstrip(), "a-prefill", "The last text ends in whitespace")
    if exacting:
        running = "code_execution" in open_server_calls.values()
        need(not running or body.get("container"), "a-container", "container_id is required with pending tool uses")
        markers = sum("cache_control" in block for _, turn in turns for block in turn) + ("cache_control" in body)
        need(markers <= 4, "a-cache", "A maximum of 4 blocks with cache_control may be provided")
        paused = any(block["type"] == "server_tool_use" for block in blocks)
        need(role != "assistant" or paused, "a-prefill", "The conversation must end with a user message")
        need(body.get("tools") or not seen, "a-tools", "`tools` must be defined when there are `tool_use` blocks")
        if body.get("thinking", {}).get("type") == "enabled":
            need(opener in (None, *THINKING), "a-think-first", "Expected `thinking` or `redacted_thinking`")
            need(body["max_tokens"] > body["thinking"]["budget_tokens"], "a-budget", "max_tokens is within the budget")
    for tool in body.get("tools", []):
        _name(tool.get("name", "toolset"), "a-name")


def _chat(body, exacting):
    need(body["messages"], "c-shape", "'messages' must not be empty")
    model = body.get("model", "") if exacting else ""
    waiting, previous = [], None
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        need(role in ("system", "developer", "user", "assistant", "tool"), "c-shape", "Invalid role")
        need(role == "assistant" or content is not None, "c-shape", "'content' is required")
        for part in blocks_of(content):
            need(role != "tool" or part["type"] == "text", "c-shape", "A tool message takes text alone")
            if part["type"] == "image_url":
                _data_url(part["image_url"]["url"])
            elif part["type"] == "file":
                _data_url(part["file"].get("file_data", ""))
        need("mistral" not in model or (previous, role) != ("tool", "user"), "mistral-order", "'user' after 'tool'")
        previous = role
        if role == "tool":
            need(message["tool_call_id"] in waiting, "c-orphan", "A 'tool' message must answer a call before it")
            waiting.remove(message["tool_call_id"])
            continue
        need(not waiting, "c-answered", f"These tool_call_ids did not have response messages: {waiting}")
        if role != "assistant":
            continue
        calls = message.get("tool_calls") or []
        need(calls or content is not None, "c-empty", "An assistant message needs content or tool_calls")
        waiting = [call["id"] for call in calls]
        need(len(set(waiting)) == len(waiting), "c-shape", "Tool call ids must be distinct")
        for call in calls:
            _name(call["function"]["name"], "c-shape")
            need(_parses(call["function"]["arguments"]), "c-args-json", "Failed to parse tool call arguments as JSON")
            need(not exacting or 0 < len(call["id"]) <= 40, "c-id-length", "A tool call id has 1 to 40 characters")
            need("mistral" not in model or re.fullmatch("[A-Za-z0-9]{9}", call["id"]), "mistral-id", "Bad call id")
        if exacting:
            need(message.get("tool_calls") != [], "c-shape", "'tool_calls' must not be empty")
            need(calls or content, "c-empty", "An assistant message needs content or tool_calls")
        if "echoless" in model:
            need("reasoning_content" not in message, "c-echo", "Extra inputs are not permitted: reasoning_content")
        if "deepseek" in model:
            need("reasoning_content" in message, "deepseek-reasoning", "Missing `reasoning_content` field")
        if calls and "gemini" in model:
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            valid = (digest(model, calls[0]["function"]["name"]), "skip_thought_signature_validator")
            need(signature in valid, "compat-signature", "Function call is missing a thought_signature")
    need(not waiting, "c-answered", f"These tool_call_ids did not have response messages: {waiting}")
    need("mistral" not in model or previous != "assistant", "mistral-order", "The last role must be user or tool")
    need(not exacting or body.get("tools") != [], "c-shape", "'tools' must not be empty")


def encrypt(model, item_id, next_id):
    """Ciphertext that only this model accepts, and that knows the item which followed it."""
    return f"{digest(model, item_id, next_id)}.{next_id}"


def _responses(body, exacting):
    items = body["input"]
    need(items, "r-shape", "'input' must not be empty")
    if isinstance(items, str):
        return
    waiting, called, ids, announced = set(), set(), set(), None
    for item, after in pairwise([*items, {"role": "user"}]):
        kind, item_id = item.get("type", "message"), item.get("id")
        if item_id:
            prefix = {"function_call": "fc", "reasoning": "rs", "message": "msg"}.get(kind, "")
            need(LEGAL.fullmatch(item_id) and item_id.startswith(prefix), "r-item-id", f"Invalid item id {item_id!r}")
            need(item_id not in ids, "r-item-id", f"Duplicate item found with id {item_id}")
            ids.add(item_id)
            if exacting and item_id.endswith("-reasoned"):
                need(announced == item_id, "r-reason-before", "An item came without its required 'reasoning' item")
        if kind == "reasoning":
            leads = after.get("role", "assistant") == "assistant" and after.get("type") != "function_call_output"
            lost = "Item of type 'reasoning' was provided without its required following item"
            need(leads, "r-reason-next", lost)
            stored = body.get("store") is not False or item.get("encrypted_content")
            need(stored, "r-stateless", f"Item with id '{item_id}' not found")
            if exacting:
                announced = item["encrypted_content"].partition(".")[2]
                genuine = item["encrypted_content"] == encrypt(body["model"], item_id, announced)
                need(genuine, "r-encrypted", "The encrypted content could not be verified")
                need(after.get("id") == announced, "r-reason-next", lost)
        elif kind == "function_call":
            need(0 < len(item["call_id"]) <= 64, "r-call-id", "A call_id has 1 to 64 characters")
            need(item["call_id"] not in (called if exacting else waiting), "r-call-id", "Duplicate call_id")
            need(_parses(item["arguments"]) or not exacting, "r-arguments", "The arguments are not valid JSON")
            _name(item["name"], "r-name")
            waiting.add(item["call_id"])
            called.add(item["call_id"])
        elif kind == "tool_search_call":
            called.add(item.get("call_id"))
        elif kind == "function_call_output":
            known = item["call_id"] in (waiting if exacting else called)
            need(known, "r-orphan", f"No tool call found for function call output with call_id {item['call_id']}")
            waiting.discard(item["call_id"])
        if kind in ("message", "function_call_output"):
            content = item["content" if kind == "message" else "output"]
            for part in content if isinstance(content, list) else ():
                said = part["type"] in ("output_text", "refusal")
                need(said == (item.get("role") == "assistant"), "r-shape", f"Invalid value: {part['type']!r}")
                _data_url(part.get("image_url") or part.get("file_data") or "")
    need(not waiting, "r-answered", f"No tool output found for function call {sorted(waiting)}")
