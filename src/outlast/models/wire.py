"""Pure pieces of request bodies that the protocols share."""

import base64
import hashlib
from typing import Any

import msgspec

from outlast.core.media import media_type_of
from outlast.core.text import as_json
from outlast.messages import Attachment, Content, SizeLimits, Text, ToolMessage, text_of
from outlast.models.base import Request

Json = dict[str, Any]

EMPTY = "(empty)"
"""Stands in for blank text, which providers refuse."""

OPENAI_LIMITS = SizeLimits(request_bytes=50_000_000, images=500)


def pieces(content: Content) -> list[str | Attachment]:
    """Text that is not blank, and attachments, in order. Never none."""
    parts = (Text(content),) if isinstance(content, str) else content
    found = [part.text if isinstance(part, Text) else _relabelled(part) for part in parts]
    return [piece for piece in found if not isinstance(piece, str) or piece.strip()] or [EMPTY]


def attachments(content: Content) -> list[Attachment]:
    return [] if isinstance(content, str) else [_relabelled(part) for part in content if isinstance(part, Attachment)]


def _relabelled(attachment: Attachment) -> Attachment:
    return msgspec.structs.replace(attachment, media_type=media_type_of(attachment.data) or attachment.media_type)


def result_text(result: ToolMessage) -> str:
    """A result's text, for where its attachments must travel apart."""
    text = text_of(result.content)
    if text.strip():
        return text
    return "(see the attachment)" if attachments(result.content) else "(error)" if result.is_error else EMPTY


def moved_attachments(result: ToolMessage) -> list[str | Attachment]:
    found = attachments(result.content)
    return [f"Attached to the result of {result.name} ({result.label}):", *found] if found else []


def base64_of(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64_of(attachment)}"


def pdf_fields(attachment: Attachment) -> Json:
    return {
        "filename": (attachment.name or "document").removesuffix(".pdf") + ".pdf",
        "file_data": data_url(attachment),
    }


def system_text(request: Request) -> str:
    """The schema is stated beside any native format too, since a compatible server may ignore that silently."""
    texts = [request.instructions] if request.instructions.strip() else []
    if request.output_schema is not None:
        texts.append(
            f"Give your final answer as JSON alone, valid under this schema:\n{as_json(request.output_schema)}"
        )
    return "\n\n".join(texts)


def cache_key(request: Request) -> str | None:
    """A digest, since OpenAI takes at most 64 characters."""
    return hashlib.sha256(request.cache_key.encode()).hexdigest()[:32] if request.cache_key else None


def is_openai(host: str) -> bool:
    return host.endswith((".openai.com", ".openai.azure.com"))
