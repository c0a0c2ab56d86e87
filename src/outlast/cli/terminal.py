"""All output passes through here, so that text from users, models and tools cannot control the terminal."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

import msgspec

from outlast.errors import OutlastError

BOLD, DIM, RED, GREEN, YELLOW, MAGENTA, CYAN = "1", "2", "31", "32", "33", "35", "36"

# Characters that a terminal would act on, or that UTF-8 cannot encode. JSON escapes the C0 controls itself.
_BEYOND_C0 = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE, _UNSAFE_IN_JSON = re.compile(f"[\x00-\x08\x0b-\x1f{_BEYOND_C0}]"), re.compile(f"[{_BEYOND_C0}]")
_WIDEST = 110


def _escaped(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def safe(text: str) -> str:
    return _UNSAFE.sub(_escaped, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dump_json(value: Any, indent: int | None = None) -> str:
    return _UNSAFE_IN_JSON.sub(_escaped, json.dumps(value, ensure_ascii=False, indent=indent))


def plain_data(value: Any) -> Any:
    def from_pydantic(unknown: Any) -> Any:
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(unknown, serialize_unknown=True)

    return msgspec.to_builtins(value, enc_hook=from_pydantic)


class Screen:
    """Standard output or standard error. Colour and wrapping apply only if it is a terminal."""

    def __init__(self, stream: Callable[[], TextIO]) -> None:
        self._stream = stream  # A function, since `sys.stdout` may be replaced.

    @property
    def width(self) -> int:
        return max(40, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))

    def write(self, *parts: str | tuple[str, str]) -> None:
        """Each part is text, or text and its style."""
        stream = self._stream()
        colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        text = "".join(
            f"\x1b[{style}m{safe(text)}\x1b[0m" if colour and style else safe(text) for text, style in styled
        )
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:  # A reader that leaves, a closed terminal or a full log must not interrupt a tool.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if self is out and not isinstance(error, BrokenPipeError):
                raise OutlastError(f"Cannot write to standard output: {error.strerror}.") from error

    def line(self, *parts: str | tuple[str, str]) -> None:
        self.write(*parts, "\n")

    def prose(self, text: str, style: str = "", indent: int = 0) -> None:
        """Print text with every line indented, so that untrusted text cannot imitate the command's own output."""
        lines = safe(text).split("\n")
        if self._stream().isatty():
            wrapper = textwrap.TextWrapper(self.width - indent, break_on_hyphens=False, break_long_words=False)
            lines = [piece for line in lines for piece in wrapper.wrap(line) or [""]]
        self.line(("\n".join(" " * indent + line for line in lines), style))

    def json(self, value: Any) -> None:
        self.line(dump_json(plain_data(value)))


out, err = Screen(lambda: sys.stdout), Screen(lambda: sys.stderr)


class _Aside:
    def write(self, text: str) -> int:
        err.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


@contextmanager
def prints_aside() -> Iterator[None]:
    """Send what the agent's code and its subprocesses print to standard error, to keep the command's output clean."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(cast(TextIO, _Aside())):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def complain(problem: object) -> None:
    err.line(("outlast: ", RED), str(problem))
