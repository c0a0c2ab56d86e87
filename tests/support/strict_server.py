"""A loopback HTTP server that speaks three provider protocols, and refuses what the providers refuse.

    with StrictServer([Call("refund", {"order": "7"}), "Done."]) as server:
        subprocess.run([..., MODELS[protocol]], env=os.environ | server.env())
        assert server.refusals == []

The script is a list, indexed by the number of replies in the history (so it survives a restart; the last entry
repeats), or a function of a `Seen` request, called in the server's threads. Either gives a string, a `Call`, a list
of strings, `Call`s and `Think`s, an `Answer`, or a fault: `Fail`, `Cut`, `Hang` or `Raw`. `inject` queues faults
that come before the script. Model names with mistral, deepseek or gemini in them turn on those hosts' Chat rules,
and one with echoless in it refuses its own reasoning.
"""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import SHUT_RDWR

from tests.support.strict_rules import refusal
from tests.support.strict_streams import Answer, Block, Call, Item, Think, events, sse, view

__all__ = ["Answer", "Block", "Call", "Cut", "Fail", "Hang", "Item", "Raw", "Seen", "StrictServer", "Think", "refusal"]

MODELS = {"anthropic": "anthropic:strict", "openai-responses": "openai:strict", "openai-chat": "openai-chat:strict"}
PROTOCOLS = tuple(MODELS)
KEY = "strict-server-key"
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000b49444154789c6360000200000500017a5eab3f0000000049454e44ae426082"
)
PDF = b"%PDF-1.4\n%%EOF\n"
_PATHS = {"/v1/messages": "anthropic", "/v1/responses": "openai-responses", "/v1/chat/completions": "openai-chat"}


@dataclass
class Fail:
    """An error status. `code` is the error's type and code; a `body` replaces the whole of it."""

    status: int = 500
    message: str = "Something went wrong."
    code: str = "api_error"
    headers: dict = field(default_factory=dict)
    body: object = None


@dataclass
class Cut:
    """A stream that stops before its last event, or after `after` events. With no `answer`, it is the script's.

    It ends in an `error` event of that type if one is given, else with a dropped connection unless `clean`.
    """

    answer: object = None
    after: int = -1
    clean: bool = False
    error: str | None = None


@dataclass
class Hang:
    """A stream that pauses where a `Cut` would stop. `reached` is set then, and setting `release` lets it go on."""

    answer: object = None
    after: int = -1
    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


@dataclass
class Raw:
    """A stream of exactly this text, in chunks of `chunk` bytes."""

    text: str
    chunk: int = 1 << 20


@dataclass
class Seen:
    """A request. `system` and `items` are the same in every protocol, and empty if a rule refused it."""

    protocol: str
    raw: bytes
    connection: int
    system: str = ""
    items: list[Item] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    refusal: str | None = None
    headers: dict = field(default_factory=dict)

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def tokens(self):
        return len(self.raw) // 4

    @property
    def replies(self):
        return sum(item.role == "assistant" for item in self.items)

    @property
    def last(self):
        return self.items[-1]

    @property
    def results(self):
        return [item for item in self.items if item.role == "tool"]


class StrictServer:
    """`window` is the context size in tokens, of four bytes of body each. `thinking` opens each answer with a `Think`.

    `requests` holds every request (only the last `keep`, if given). `refusals` holds the reason for each one that
    broke a rule, and `overflows` counts those that were too long, which are no refusals.
    """

    def __init__(self, script=("Done.",), *, window=None, thinking=False, keep=None):
        self.script, self.window, self.thinking, self.keep = script, window, thinking, keep
        self.requests, self.refusals, self.overflows = [], [], 0
        self._faults, self._hangs, self._errors, self._sockets = deque(), [], [], set()
        self._changed = threading.Condition()

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.strict = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(SHUT_RDWR)
        for hang in self._hangs:
            hang.release.set()
        if self._errors:
            raise self._errors[0]

    def env(self):
        """The variables that point both SDKs here."""
        keys = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
        return keys | {"ANTHROPIC_BASE_URL": self.url, "OPENAI_BASE_URL": f"{self.url}/v1", "no_proxy": "127.0.0.1"}

    def patch(self, monkeypatch):
        """Point this process here, until the test ends."""
        for name, value in self.env().items():
            monkeypatch.setenv(name, value)
        return self

    def inject(self, *faults):
        """Meet the next legal requests with these, one each. Returns the last."""
        self._faults.extend(faults)
        return faults[-1]

    def wait_for(self, condition, timeout=60):
        """Block until `condition()` holds. It is tried after each request and each closed connection."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout), "the strict server waited in vain"

    @property
    def open_connections(self):
        return len(self._sockets)

    def _judge(self, seen, body):
        if not (body.get("model") and body.get("stream") and (seen.protocol != "anthropic" or "max_tokens" in body)):
            seen.refusal = "model, stream and Anthropic's max_tokens are required [shape]"
        else:
            seen.refusal = refusal(seen.protocol, body, exacting=True)
        if not seen.refusal:
            seen.system, seen.items = view(seen.protocol, body)
            if body.get("tool_choice") not in ("none", {"type": "none"}):
                seen.tools = [tool.get("function", tool).get("name") for tool in body.get("tools", ())]
        with self._changed:
            self.requests.append(seen)
            if self.keep:
                del self.requests[: -self.keep]
            self._changed.notify_all()
            if seen.refusal:
                self.refusals.append(seen.refusal)
                return Fail(400, seen.refusal, "invalid_request_error")
            if self.window and seen.tokens > self.window:
                self.overflows += 1
                if seen.protocol == "anthropic":
                    message = f"prompt is too long: {seen.tokens} tokens > {self.window} maximum"
                    return Fail(400, message, "invalid_request_error")
                return Fail(400, f"This model's maximum context length is {self.window}.", "context_length_exceeded")
            if self._faults:
                return self._faults.popleft()
        return self._scripted(seen)

    def _scripted(self, seen):
        return self.script(seen) if callable(self.script) else self.script[min(seen.replies, len(self.script) - 1)]

    def _events(self, answer, seen, body):
        if not isinstance(answer, Answer):
            answer = Answer(*answer) if isinstance(answer, list | tuple) else Answer(answer)
        if self.thinking and not any(isinstance(part, Think) for part in answer.parts):
            answer = Answer(Think(), *answer.parts, stop=answer.stop)
        return events(seen.protocol, answer, body, seen.tokens)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        strict = self.server.strict
        strict._sockets.add(self.connection)
        try:
            super().handle()
        except ConnectionError:
            pass  # Clients get killed.
        except Exception as error:
            strict._errors.append(error)
        finally:
            with strict._changed:
                strict._sockets.discard(self.connection)
                strict._changed.notify_all()

    def do_POST(self):
        strict, length = self.server.strict, int(self.headers["content-length"])
        if len(raw := self.rfile.read(length)) < length:
            raise ConnectionError
        if self.path not in _PATHS:
            return self._fail(Fail(404, "No such route.", "not_found_error"))
        key = self.headers["x-api-key"] or self.headers.get("authorization", "").removeprefix("Bearer ")
        if key != KEY:
            return self._fail(Fail(401, f"Incorrect API key provided: {key}", "authentication_error"))
        seen, body = Seen(_PATHS[self.path], raw, self.client_address[1]), json.loads(raw)
        seen.headers = {name.lower(): self.headers.get_all(name) for name in self.headers}
        outcome = strict._judge(seen, body)
        if isinstance(outcome, Fail):
            return self._fail(outcome)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        if isinstance(outcome, Raw):
            data = outcome.text.encode()
            self._write(data[at : at + outcome.chunk] for at in range(0, len(data), outcome.chunk))
        elif isinstance(outcome, Cut | Hang):
            stream = strict._events(strict._scripted(seen) if outcome.answer is None else outcome.answer, seen, body)
            self._write(stream[: outcome.after])
            if isinstance(outcome, Hang):
                strict._hangs.append(outcome)
                outcome.reached.set()
                outcome.release.wait()
                self._write(stream[outcome.after :])
            elif outcome.error:
                self._write([sse(_error_event(seen.protocol, outcome.error))])
            elif not outcome.clean:
                raise ConnectionError
        else:
            return self._write([*strict._events(outcome, seen, body), b""])
        self._write([b""])

    def _write(self, chunks):
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks))

    def _fail(self, fail):
        body = fail.body or {"type": "error", "error": {"type": fail.code, "code": fail.code, "message": fail.message}}
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(fail.status)
        for name, value in {"content-type": "application/json", "content-length": len(data), **fail.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


def _error_event(protocol, code):
    message = "The stream failed."
    return {
        "anthropic": {"type": "error", "error": {"type": code, "message": message}},
        "openai-responses": {"type": "error", "code": code, "message": message},
        "openai-chat": {"error": {"type": code, "message": message}},
    }[protocol]
