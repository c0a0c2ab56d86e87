"""Gemini's generateContent, on the Gemini API and on Vertex AI: the model, and how its requests are written."""

import base64
import importlib.util
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from outlast.core.text import as_json
from outlast.errors import MissingExtra, UsageError
from outlast.messages import AssistantMessage, Attachment, Call, SizeLimits, Text, ToolMessage, UserMessage
from outlast.models import google_schemas, wire
from outlast.models.adapter import Adapter
from outlast.models.base import Request
from outlast.models.codec import Encoder, Endpoint
from outlast.models.dialects import Dialect
from outlast.models.google_replies import NAME_ESCAPE, SOURCES, GoogleDecoder
from outlast.models.google_transport import GoogleConnection, from_environment
from outlast.models.transport import Pools, SdkClient
from outlast.models.wire import Json

# Gemini 3 wants a signature on the first call of each reply. Google documents this one for calls that it did not write.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()
# These models take neither a file inside a tool's result, nor an output schema together with tools.
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b|gemma")
_FILES_APART, _WITHOUT_GIFS = "with files after the results", "without GIFs"


class _GeminiEncoder(Encoder):
    history_field = "contents"
    continuation: ClassVar = {"role": "user", "parts": [{"text": "Continue."}]}
    optional_fields: ClassVar = {
        "generationConfig": r"(?i)response.?(json.?)?schema|response.?mime.?type|JSON mode|controlled generation"
        r"|too many states|schema is too complex"
    }
    format_field = "generationConfig"
    demands: ClassVar = {
        _FILES_APART: r"(?i)multimodal function response|function_?response\W+parts",
        _WITHOUT_GIFS: r"(?i)mime.?type.{0,40}image/gif",
    }
    tool_settings = frozenset({"toolConfig"})
    turn_settings = frozenset(
        {"tools", "cachedContent"}
        | {f"generationConfig.{key}" for key in ("responseMimeType", "responseSchema", "responseJsonSchema")}
        | {"generationConfig.stopSequences"}
    )

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        super().__init__(endpoint, request)
        is_old = bool(_BEFORE_GEMINI_3.search(endpoint.model))
        self._files_apart = is_old or _FILES_APART in endpoint.quirks
        functions = [
            {
                "name": _function_name(tool.name),
                "description": tool.description,
                "parametersJsonSchema": google_schemas.narrowed(tool.schema),
            }
            for tool in self.tools
        ]
        has_tools = functions or self.settings.get("tools")
        schema = None if is_old and has_tools else google_schemas.for_output(request.output_schema)
        system = wire.system_text(request)
        self.fixed = {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": [{"functionDeclarations": functions}] if functions else None,
            "generationConfig": schema and {"responseMimeType": "application/json", "responseJsonSchema": schema},
        }

    def dialect(self) -> Dialect:
        return google_schemas.TOOLS

    def user(self, message: UserMessage, request: Request) -> list[Json]:
        return [{"role": "user", "parts": [self._part(piece) for piece in wire.pieces(message.content)]}]

    def assistant(self, message: AssistantMessage, request: Request) -> list[Json]:
        own = message.origin == self.endpoint.name
        parts: list[Json] = []
        placeholder = {"thoughtSignature": _UNSIGNED}
        for part in message.parts:
            if isinstance(part, Call):
                call = {"id": part.label, "name": _function_name(part.name), "args": part.arguments}
                parts.append({"functionCall": call, **placeholder, **((own and part.extra) or {})})
                placeholder = {}
            elif isinstance(part, Text):
                extra = {key: value for key, value in (part.extra or {}).items() if own and key not in SOURCES}
                if part.text.strip() or extra:
                    parts.append({"text": part.text, **extra})
            elif own:
                parts.append(part.data)
        return [{"role": "model", "parts": parts or [{"text": wire.EMPTY}]}]

    def results(self, results: list[ToolMessage]) -> list[Json]:
        responses: list[Json] = []
        moved: list[str | Attachment] = []
        for result in results:
            response: Json = {
                "id": result.label,
                "name": _function_name(result.name),
                # As text, because Gemini takes a `$ref` key anywhere in a response for a reference to a file.
                "response": {"error" if result.is_error else "output": wire.result_text(result)},
            }
            files = wire.attachments(result.content)
            if self._files_apart or any(file.media_type == "image/gif" for file in files):
                moved += wire.moved_attachments(result)
            elif files:
                response["parts"] = [self._part(file) for file in files]
            responses.append({"functionResponse": response})
        turns = [responses, [self._part(piece) for piece in moved]]  # Nothing else may share the responses' turn.
        return [{"role": "user", "parts": parts} for parts in turns if parts]

    def _part(self, piece: str | Attachment) -> Json:
        if isinstance(piece, str):
            return {"text": piece}
        if piece.media_type == "image/gif" and _WITHOUT_GIFS in self.endpoint.quirks:
            return {"text": "[A GIF image is left out here, because this model cannot read that format.]"}
        return {"inlineData": {"mimeType": piece.media_type, "data": wire.base64_of(piece)}}


def _function_name(name: str) -> str:
    """Gemini's names cannot start with a digit or a dash."""
    return name if name[0].isalpha() or name[0] == "_" else NAME_ESCAPE + name


def _camel_cased(fields: Json) -> Json:
    return {re.sub(r"_([a-z])", lambda found: found[1].upper(), key): value for key, value in fields.items()}


class GoogleModel(Adapter):
    """A Gemini model, on the Gemini API or on Vertex AI. It needs the `google` extra.

    `client` is a `google.genai.Client`. `settings` are fields of the REST request, such as `generationConfig`.

    The client's `retry_options` and `extra_body` are not used. `streamFunctionCallArguments` is refused, and
    `cachedContent` cannot be combined with instructions or tools. A very long reply is continued, with up to 8 requests
    in all. An image that the model makes stays in the history, but is not part of the answer. The SDK encodes the whole
    history for each request.
    """

    size_limits = SizeLimits(request_bytes=100_000_000, images=3000)

    _prefix = "google"
    _encoder = _GeminiEncoder
    _decoder = GoogleDecoder
    _reserved = frozenset({"model", "contents", "systemInstruction", "system_instruction"})

    def _check_client(self, name: str, client: Any) -> None:
        if not (importlib.util.find_spec("google") and importlib.util.find_spec("google.genai")):
            raise MissingExtra("google")
        if client is not None and not hasattr(getattr(client, "aio", None), "models"):
            raise UsageError(f"The client must be a google.genai.Client, not {type(client).__name__}.")
        if re.search(r"[?&#\s]|\.\.", name):
            raise UsageError(f"{name!r} cannot be the name of a Gemini model, since the name goes into a URL.")

    def _open(self, pools: Pools) -> SdkClient:
        return GoogleConnection(self._endpoint.model, self._client or from_environment(pools))

    def _checked(self, settings: Mapping[str, Any] | None) -> Json:
        """Google takes names in snake_case too, but refuses a field that comes in both spellings."""
        checked = _camel_cased(super()._checked(settings))
        if misplaced := sorted(checked.keys() & {"temperature", "topP", "topK", "maxOutputTokens", "thinkingConfig"}):
            raise UsageError(f"Gemini takes {misplaced[0]!r} inside the setting 'generationConfig', not beside it.")
        if re.search(r'"stream_?function_?call_?arguments":true', as_json(checked.get("toolConfig")), re.IGNORECASE):
            raise UsageError("Outlast needs each call's arguments in one piece: leave out streamFunctionCallArguments.")
        if isinstance(config := checked.get("generationConfig"), dict):
            checked["generationConfig"] = _camel_cased(config)
        return checked
