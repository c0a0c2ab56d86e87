"""The two halves of a provider's protocol: an `Encoder` writes requests, and a `Decoder` reads replies.

Neither does any input or output. That is the job of an `SdkClient`.
"""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from outlast.messages import (
    AssistantMessage,
    Call,
    Opaque,
    Reply,
    Stop,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from outlast.models import failures
from outlast.models.base import Request, ToolSpec
from outlast.models.dialects import Dialect, Translation, translated
from outlast.models.wire import Json

Part = Text | ToolCall | Opaque


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """What an encoder knows about the model and its server."""

    name: str
    """The `Model.name`, which is the `origin` of the model's own replies."""
    model: str
    settings: Json
    host: str
    cloud: str = ""
    """The cloud whose client rewrites requests, such as "bedrock". Empty for any other client."""
    quirks: frozenset[str] = frozenset()
    """What the server's refusals have taught. See `Encoder.quirks_in`."""


class Encoder(ABC):
    """Writes the requests of one session. It keeps the history as bytes, so that each message is encoded once.

    It is used again only for a request that adds messages to the last one and changes nothing else.
    """

    history_field: ClassVar[str] = "messages"
    continuation: ClassVar[Json] = {"role": "user", "content": "Continue."}
    """Follows a reply that nothing else follows, since models refuse a history that ends with their own words."""
    optional_fields: ClassVar[dict[str, str]] = {}
    """Fields that a request can do without, each with a pattern for a server's refusal of it."""
    format_field: ClassVar[str] = ""
    """The optional field that holds the output schema. A refusal of it counts against that schema alone."""
    demands: ClassVar[dict[str, str]] = {}
    """Other quirks that a server may turn out to need, each with a pattern for the refusal that shows it."""
    tool_settings: ClassVar[frozenset[str]] = frozenset()
    """Settings that servers refuse in a request with no tools."""
    turn_settings: ClassVar[frozenset[str]] = frozenset({"tools"})
    """Further settings that a summary request leaves out. `a.b` is the key `b` of the setting `a`."""
    fixed: Json
    """The `fields` that are the same for every request. A subclass sets them."""

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        self.endpoint = endpoint
        self.settings = self._settings_for(request)
        self._plain_schemas = f"with plainer schemas for tool set {hash(msgspec.json.encode(request.tools)):x}"
        dialect = dataclasses.replace(self.dialect(), plain=self._plain_schemas in endpoint.quirks)
        translations = {tool.name: translated(tool.schema, dialect) for tool in request.tools}
        self.tools = [ToolSpec(tool.name, tool.description, translations[tool.name].schema) for tool in request.tools]
        """The request's tools, with their schemas in the provider's dialect."""
        self.index = 0
        """How many messages are encoded. While one is being encoded, this is its index."""
        self.items = bytearray()
        self.has_calls = False
        self.reusable = True
        """False once a message was written in a form that later messages may change."""
        self._renaming = {name: translation for name, translation in translations.items() if translation.aliases}
        self._sent: Json = {}

    def dialect(self) -> Dialect:
        return Dialect()

    def fields(self) -> Json:
        """The body, without its history and the user's settings. Fields that are `None` are left out."""
        return self.fixed

    def adjust(self, fields: Json, request: Request) -> Json:
        """Change the fields after the user's settings were merged into them."""
        return fields

    def opening(self, request: Request) -> list[Json]:
        """What comes before the first message."""
        return []

    @abstractmethod
    def user(self, message: UserMessage, request: Request) -> list[Json]: ...

    @abstractmethod
    def assistant(self, message: AssistantMessage, request: Request) -> list[Json]: ...

    @abstractmethod
    def results(self, results: list[ToolMessage]) -> list[Json]: ...

    def resumes(self, message: AssistantMessage) -> bool:
        """Whether the provider continues this reply by itself when it ends the history."""
        return False

    def history(self) -> Iterable[bytes | bytearray]:
        """The encoded messages, in pieces to be joined."""
        return (self.items,)

    def encode(self, request: Request) -> bytes:
        """The request's JSON body."""
        self._add_new_messages(request)
        self._sent = self.fields()
        if quirks := self.endpoint.quirks:
            self._sent = {key: value for key, value in self._sent.items() if self._without(key) not in quirks}
        fields = self.adjust(_merged(self._sent, self.settings), request)
        head = msgspec.json.encode(fields | {self.history_field: []})
        return b"".join((head[:-2], *self.history(), b"]}"))

    def quirks_in(self, refusal: str) -> set[str]:
        """What to do differently after the server refused the last body with this text. Empty if nothing would help."""
        demanded = {quirk for quirk, pattern in self.demands.items() if re.search(pattern, refusal)}
        if self.tools and failures.is_about_tools(refusal):
            return demanded | {self._plain_schemas}
        sent = [key for key in self.optional_fields if self._sent.get(key) is not None]
        return demanded | {self._without(key) for key in sent if re.search(self.optional_fields[key], refusal)}

    def restore(self, reply: Reply) -> Reply:
        """The reply, with each argument under the name that its tool's own schema gives it."""
        return replace(reply, parts=self._renamed(reply.parts, Translation.restore)) if self._renaming else reply

    def _without(self, field: str) -> str:
        """The name of the quirk that leaves a field out."""
        if field == self.format_field:
            return f"without {field} for schema {hash(msgspec.json.encode(self._sent[field])):x}"
        return f"without {field}"

    def _settings_for(self, request: Request) -> Json:
        settings, unwanted = self.endpoint.settings, frozenset[str]()
        if request.purpose == "summary":
            unwanted = self.tool_settings | self.turn_settings
        elif not request.tools and not settings.get("tools"):
            unwanted = self.tool_settings
        kept: Json = {}
        for key, value in settings.items():
            if isinstance(value, dict) and value:
                value = {name: inner for name, inner in value.items() if f"{key}.{name}" not in unwanted} or None
            if key not in unwanted:
                kept[key] = value
        return kept

    def _add_new_messages(self, request: Request) -> None:
        messages = request.messages
        if not self.index:
            self._add(self.opening(request))
        while self.index < len(messages):
            message, end = messages[self.index], self.index + 1
            if isinstance(message, UserMessage):
                self._add(self.user(message, request))
            elif isinstance(message, AssistantMessage):
                if self._renaming:  # The model sees its calls under the names that it was given.
                    message = replace(message, parts=self._renamed(message.parts, Translation.alias))
                self._add(self.assistant(message, request))
                if (end == len(messages) or isinstance(messages[end], AssistantMessage)) and not self.resumes(message):
                    self._add([self.continuation])
                self.reusable &= end < len(messages)
            else:
                results = [message]
                while end < len(messages) and isinstance(result := messages[end], ToolMessage):
                    results.append(result)
                    end += 1
                self._add(self.results(results))
                self.has_calls = True
            self.index = end

    def _renamed(self, parts: Iterable[Any], rename: Callable[[Translation, Any], Any]) -> tuple[Any, ...]:
        return tuple(
            replace(part, arguments=rename(self._renaming[part.name], part.arguments))
            if isinstance(part, Call | ToolCall) and part.name in self._renaming
            else part
            for part in parts
        )

    def _add(self, items: list[Json]) -> None:
        if items:
            self.items += (b"," if self.items else b"") + msgspec.json.encode(items)[1:-1]


def _merged(ours: Json, settings: Json) -> Json:
    """A dict in the settings is merged into ours, a list extends ours, and `None` removes the field."""
    fields: dict[str, Any] = dict(ours)
    for key, value in settings.items():
        match fields.get(key), value:
            case dict() as old, dict():
                fields[key] = old | value
            case list() as old, list():
                fields[key] = old + [item for item in value if item not in old]
            case _:
                fields[key] = value
    return {key: value for key, value in fields.items() if value is not None}


class Decoder(ABC):
    """Builds one reply from the events of its stream."""

    done = False
    """Set when the stream's last event has come. Later events are ignored."""
    tools: Sequence[ToolSpec] = ()
    """The tools that the request offered."""

    def events_of(self, body: Json) -> list[Json]:
        """The events that stand for a reply in one piece, from a server that ignored the request to stream."""
        return [body]

    @abstractmethod
    def take(self, event: Json) -> str:
        """Read one event, and return the text that it adds."""

    def is_ping(self, event: Json) -> bool:
        """Whether the event only keeps the connection open."""
        return event.get("type") in ("ping", "keepalive")

    def is_complete(self) -> bool:
        """Whether the reply is whole if the stream ends here."""
        return self.done

    def usage(self) -> Usage:
        """What the provider has billed so far."""
        return Usage()

    @abstractmethod
    def reply(self) -> Reply:
        """The reply of a complete stream. Raise `ModelError` if the provider says that it failed."""


def with_remarks_marked(parts: list[Part], is_server_tool: Callable[[Json], bool]) -> list[Part]:
    """Text such as "I'll search for that" is commentary if the provider then ran a tool, and the model wrote more."""
    marked, has_answer, has_tool = list(parts), False, False
    for at, part in reversed(list(enumerate(parts))):
        if isinstance(part, Opaque):
            has_tool |= has_answer and is_server_tool(part.data)
        elif isinstance(part, Text) and part.text.strip():
            has_answer |= not part.commentary
            if has_tool and not (part.extra or {}).get("phase"):
                marked[at] = replace(part, commentary=True)
    return marked


def finish(parts: Iterable[Part], reason: str, stops: Mapping[str, Stop], usage: Usage) -> Reply:
    """The reply for a provider's stop reason. A reason that is not in `stops` is a refusal, and runs nothing."""
    if reason not in stops:
        return Reply(tuple(part for part in parts if isinstance(part, Text)), "refused", usage, reason)
    if stops[reason] != "truncated":  # A call with no arguments may stream none.
        parts = [
            replace(part, arguments="{}") if isinstance(part, ToolCall) and not part.arguments else part
            for part in parts
        ]
    return Reply(tuple(parts), stops[reason], usage)
