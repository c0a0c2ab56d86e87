"""Replacing one passage of a file, and leaving every other byte as it is."""

import codecs
import re
from itertools import islice

from outlast.errors import ToolError
from outlast.toolsets.workspace.files import text_of, with_line_feeds

_LINE_END = re.compile(r"\r\n?|\n")


def edited(content: bytes | None, old: str, new: str, shown: str) -> bytes:
    text = text_of(content, shown)
    plain, old = with_line_feeds(text), with_line_feeds(old)
    if (start := plain.find(old)) < 0:
        raise ToolError(f"That text is not in {shown}. Read the file, and copy the text exactly.")
    if plain.find(old, start + 1) >= 0:
        raise ToolError(f"That text is in {shown} more than once. Give more of the text around it.")
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    new = with_line_feeds(new).replace("\n", max(counts, key=counts.__getitem__))
    changed = text[: _position_in(text, plain, start)] + new + text[_position_in(text, plain, start + len(old)) :]
    return changed.encode("utf-8-sig" if content and content.startswith(codecs.BOM_UTF8) else "utf-8")


def _position_in(text: str, plain: str, position: int) -> int:
    """Where a position in `plain`, which has only line feeds, lies in the text as it is stored."""
    if not (lines := plain.count("\n", 0, position)):
        return position
    column = position - plain.rindex("\n", 0, position) - 1
    return next(islice(_LINE_END.finditer(text), lines - 1, None)).end() + column
