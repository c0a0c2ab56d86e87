"""Splits a docstring into what it says of each parameter and all the rest.

Only the entries for parameters are taken out. Whatever else the author wrote, in any style, is for the model to read.
"""

import inspect
import re
from collections.abc import Collection

_HEADING = re.compile(r"(Keyword |Other )?(Args|Arguments|Parameters|Params):?", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE = re.compile(r"([-*] )?[`*]*(?P<names>\w+)[`*]*\s*(\(.*?\))?\s*(:|--? |$)\s*(?P<text>.*)")
_NUMPY = re.compile(r"\**(?P<names>\w+(, *\w+)*)\s*(:.*)?(?P<text>)")
_SPHINX = re.compile(r"[:@](param|parameter|arg|argument|key|keyword) ([^:]* )?(?P<names>\w+):\s*(?P<text>.*)")
_SPHINX_TYPE = re.compile(r"[:@]type (?P<names>\w+):.*(?P<text>)")


def split_docstring(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The description, and the text for each of `parameters` that has an entry in Google, NumPy or Sphinx style."""
    lines = docstring.splitlines()
    kept: list[str] = []
    described: dict[str, str] = {}
    style: re.Pattern[str] | None = None  # How entries look in the section that is being read, if it lists parameters.
    heading_indent = at = 0
    while at < len(lines):
        line, text = lines[at], lines[at].strip()
        at += 1
        if _HEADING.fullmatch(text):
            underlined = at < len(lines) and bool(_UNDERLINE.fullmatch(lines[at].strip()))
            style, heading_indent, at = _NUMPY if underlined else _GOOGLE, _indent(line), at + underlined
            continue
        listed = style is not None and (style is _GOOGLE or _indent(line) == heading_indent) and style.fullmatch(text)
        entry = _SPHINX.fullmatch(text) or _SPHINX_TYPE.fullmatch(text) or listed
        names = re.findall(r"\w+", entry["names"]) if entry else []
        if entry and all(name in parameters for name in names):
            start = at
            while at < len(lines) and (not lines[at].strip() or _indent(lines[at]) > _indent(line)):
                at += 1
            if said := inspect.cleandoc("\n".join([entry["text"], *lines[start:at]])).strip():
                described |= dict.fromkeys(names, said)
        else:
            kept.append(line)
            starts_section = at < len(lines) and _UNDERLINE.fullmatch(lines[at].strip())
            if starts_section or (style is _GOOGLE and text and _indent(line) <= heading_indent):
                style = None
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip(), described


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
