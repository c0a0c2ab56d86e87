"""Check and repair the plain message lists that providers take. Needs no agent, and does no I/O."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from outlast.history.draft import Change, Problem
from outlast.history.formats import Format, mend

__all__ = ["Change", "Format", "Problem", "Repaired", "check", "repair"]


class Repaired(Struct, frozen=True):
    """A history that has no errors left, and the changes that made it so."""

    messages: list[dict[str, Any]]
    """A new list. Whatever needed no change is shared with the input, not copied."""
    changes: list[Change]


def check(messages: Sequence[Any], *, format: Format) -> list[Problem]:
    """What a provider would refuse (errors) or might (warnings), in order. Raises `UsageError` for a non-history.

    Each `Problem.rule` starts with a letter for its format. In every format, `-shape` is a field of the wrong form,
    `-surrogate` is half an emoji, and the warning `-unknown` is a type of block that is not checked.

    | Anthropic | Cause |
    |---|---|
    | `a-answered`, `a-orphan` | A call and its result are not in neighbouring turns. |
    | `a-results-first` | A result follows other content. |
    | `a-id-unique`, `a-id-charset` | An id is used twice, or is not `[A-Za-z0-9_-]+`. |
    | `a-input` | A call's `input` is not an object. |
    | `a-blank` | A text is blank, or a message is empty. |
    | `a-error-result` | An error result is empty, or holds more than text. |
    | `a-running` | A result has both `status` and `is_error`. |
    | `a-prefill` | The history ends with the assistant. That is an error if its text ends in whitespace. |
    | `a-system` | A system message is inside the history. |
    | `a-think-verbatim`, `a-think-last` | Thinking has no signature, or ends a reply. |
    | `a-server-open` | The history goes on past an open call of one of Anthropic's own tools. |
    | `a-think-first` (warning) | The open tool turn does not start with thinking. |
    | `a-compaction` (warning) | A compaction block is not first. |
    | `a-version` (warning) | The assistant sends a document, or a user's text has citations. |
    | `a-count` (warning) | There are more than 100,000 messages. |

    | Chat Completions | Cause |
    |---|---|
    | `c-answered`, `c-orphan` | Tool messages do not directly follow their calls. |
    | `c-empty` | A message has neither content nor calls. |
    | `c-args-json` | `arguments` is not the text of a JSON object. |
    | `c-id-length` (warning) | An id has more than 40 characters. |
    | `c-template` (warning) | A system message comes after the start. |
    | `deepseek-reasoning`, `compat-signature` (warnings) | A call lacks the reasoning or signature that others have. |

    | Responses | Cause |
    |---|---|
    | `r-answered`, `r-orphan` | A call has no output after it, or an output has no call before it. |
    | `r-call-id` | A `call_id` is missing, is used twice, or has more than 64 characters. |
    | `r-item-id` | An item's `id` is taken or illegal. |
    | `r-reason-next` | The item that followed a reasoning item is lost, or its `id` is. |
    | `r-reason-before` (warning) | An item with an `id` lacks the reasoning that came before it. |
    | `r-empty` (warning) | A message is empty. |
    | `r-stateless` (warning) | Reasoning lacks `encrypted_content`, which `store: false` needs. |

    | Gemini | Cause |
    |---|---|
    | `g-count` | The turn after a turn of calls lacks a response, or has one too many. |
    | `g-call-position` | The history starts with a call. |
    | `g-response-only` | Text or media follows a response in its turn. |
    | `g-ref` | `response` is not an object, or has a `$ref` key and no `parts`. |
    | `g-empty` | A turn or a part is empty. |
    | `g-last` (warning) | The history ends with the model. |
    | `g-signature` (warning) | A step of the current turn has no signature on its first call. |
    """
    return sorted(mend(messages, format).problems, key=_position)


def repair(messages: Sequence[Any], *, format: Format) -> Repaired:
    """Repair every error that `check` finds, and leave the warnings. The input is not changed.

    | Found | Repair |
    |---|---|
    | A call with no result | Adds a result that says the call **may have run** |
    | A result in the wrong place | Moves it to its call |
    | A result that answers no call | Keeps its text, marked as a tool's output. Its images become a note. |
    | An exact copy of a call or a result | Removes the copy |
    | An illegal id or name, or two open calls with one id | Renames the call, and its result with it |
    | Arguments that are not a JSON object | Parses them, or keeps them under `raw_arguments` |
    | A result of the wrong type | Writes it as text |
    | Blank text, or an empty message | Removes it |
    | Thinking with no signature, or a reasoning item that no item of the model follows | Removes it |
    | An unanswered call of a provider's own tool | Replaces it with a note |
    | A misplaced system message, for Anthropic | Turns it into marked user text |
    | A lone surrogate (half an emoji) | Replaces it with U+FFFD |

    Signed blocks, and fields and blocks that Outlast does not know, are kept. If a repair would leave the history
    empty, or ending with the model's reply, it adds the user message `[Continue.]`.
    """
    draft = mend(messages, format)
    return Repaired(draft.write() if draft.changes else list(messages), sorted(draft.changes, key=_position))


def _position(finding: Problem | Change) -> tuple[int, int]:
    return finding.index, -1 if finding.part is None else finding.part
