"""Which format each type of content block belongs to, so that a list in another format never passes as clean."""

import re

from outlast.history.draft import Piece, RepairDraft, malformed, objects, string
from outlast.history.values import Json, shown

OWNERS = {
    kind: format
    for format, kinds in {
        "anthropic": "tool_use tool_result server_tool_use redacted_thinking image document",
        "openai-chat": "image_url file",
        "openai-responses": "input_text output_text input_image input_file",
    }.items()
    for kind in kinds.split()
}
"""The block types that only one format has."""

# The other types that are known to be in use, by a provider or by a compatible host.
_KNOWN = re.compile(
    r"text|thinking|refusal|input_audio|(audio|video|document)_url|reference|search_result|container_upload"
    r"|compaction|fallback|mcp_tool_(use|listing)|tool_(addition|removal)|\w+_tool_result"
)
_TEXTS = ("text", "input_text", "output_text")


def block_type(draft: RepairDraft, at: Piece, block: Json) -> str:
    """A block's type. One from another format is refused. An unknown one may be new, so it only gets a warning."""
    kind = string(at, block, "type")
    if not kind:
        raise malformed(at.index, at.part, "has no 'type'")
    if (owner := OWNERS.get(kind)) and owner != draft.format:
        raise malformed(at.index, at.part, f"is a {kind} block, which belongs to the format {owner}")
    if kind in _TEXTS:
        if "text" not in block and len(block) > 1:
            raise malformed(at.index, at.part, f"is a {kind} block without 'text'")
        string(at, block, "text")
    elif not (owner or _KNOWN.fullmatch(kind)):
        if "-" in kind:  # Frameworks spell their own types so, as in `tool-call`. No provider does.
            raise malformed(at.index, at.part, f"has the type {shown(kind)}, which no provider takes")
        draft.warn(f"{draft.prefix}-unknown", at, f"Blocks of the type {shown(kind)} are unknown, and are not checked.")
    return kind


def check_blocks(draft: RepairDraft, message: Piece) -> None:
    """Check the content of an OpenAI message, which must be a list of blocks since it is not a string."""
    for part, block in objects(message.index, message.data, "content"):
        block_type(draft, Piece(message.index, part, message.home, message.role, block), block)
