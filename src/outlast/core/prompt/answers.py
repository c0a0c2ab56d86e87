"""Finding the answer in a reply, among the remarks, reasoning and Markdown that models put around it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

from outlast.messages import Text

T = TypeVar("T")

# Servers with no parser for a model's reasoning pass it on as text, between markers that vary by model.
_THINK_START = r"<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis"
_THINK_END = (
    r"</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|channel\|>final[^\n]{0,40}?<\|message\|>"
)
_THINKING = re.compile(rf"(?:\s*+(?:{_THINK_START})(?:.*?(?:{_THINK_END})|\n.*)\s*+)++", re.DOTALL | re.IGNORECASE)
_ANY_THINKING = re.compile(r"<(think|thinking|thought|reasoning|scratchpad)>.*?(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_FENCED = re.compile(r"(```++|~~~++)(?:json\w*+|[a-z]++(?=\s*\n))?(.*?)(?:\1|\Z)", re.DOTALL | re.IGNORECASE)
_OPENING = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:)|\[\s*+(?:[-\d"\[\]{]|true|false|null)""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_FOOTNOTE_OR_EMPTY = re.compile(r"\[\s*+\d*+\s*+\]|\{\s*+\}")


def answer_text(parts: Iterable[object]) -> str:
    """A reply's text, without its commentary or the reasoning that opens it."""
    text = "".join([part.text for part in parts if isinstance(part, Text) and not part.commentary])
    if thinking := _THINKING.match(text):
        return text[thinking.end() :]
    # Some chat templates write the opening tag themselves, so the reply has only the closing one.
    before, tag, after = text.partition("</think>")
    return after.lstrip() if tag and not _is_mention(before, after) and not _is_json(text) else text


def _is_mention(before: str, after: str) -> bool:
    """Whether a closing tag between these texts is part of a sentence, a quotation or a block of code."""
    left, right = before.rpartition("\n")[2], after.partition("\n")[0]
    is_quoted = any(left.count(mark) % 2 and mark in right for mark in '"`')
    return is_quoted or "<think>" in before or left.endswith((" ", "'")) or before.count("```") % 2 == 1


def typed_answer(text: str, parse: Callable[[str], T]) -> T:
    """The one value in the text that `parse` accepts. Raises `ValueError` if there is none, or if several differ."""
    try:
        return parse(text.strip())
    except ValueError as error:
        if _is_json(text):
            raise
        problem = error
    for candidates in _candidates(text):
        values: list[T] = []
        # The longest comes last, since its error is the most likely to help the model.
        for candidate in sorted(dict.fromkeys(candidates), key=len):
            try:
                values.append(parse(candidate))
            except ValueError as error:
                problem = error
        if any(value != values[0] for value in values[1:]):
            raise ValueError("it holds several different answers")
        if values:
            return values[0]
    raise problem


def _candidates(text: str) -> Iterator[list[str]]:
    """Groups of texts that may be the answer, the most likely group first."""
    yield [text.strip().strip("`").removeprefix("json").strip()]
    # Reasoning often holds a draft, which is no answer. A tag inside a JSON string is only data, however.
    spans = list(_bracketed(text))
    kept, position = [], 0
    for start, end in [*spans, (len(text), len(text))]:
        kept += [text[position:start], text[start:end].replace("<", "\0")]
        position = end
    text = _ANY_THINKING.sub("\n", "".join(kept)).replace("\0", "<")
    yield [text.strip().removeprefix("<answer>").removesuffix("</answer>")]
    yield [fenced[2].strip() for fenced in _FENCED.finditer(text)]
    yield [text[start:end] for start, end in _bracketed(text) if not _is_prose(text, start, end)]


def _bracketed(text: str) -> Iterator[tuple[int, int]]:
    """The outermost objects and arrays. A part of one is never offered alone, even if the whole is broken."""
    position = 0
    while opening := _OPENING.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if depth == 0:
                position = token.end()
                yield opening.start(), position
                break
        else:
            return


def _is_prose(text: str, start: int, end: int) -> bool:
    """Whether the brackets are a footnote or an empty pair in the middle of a sentence."""
    introduced = text[max(start - 8, 0) : start].rstrip(" `*").endswith((":", "\n", ">"))
    return start > 0 and not introduced and _FOOTNOTE_OR_EMPTY.fullmatch(text, start, end) is not None


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True
