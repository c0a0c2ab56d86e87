"""Turning values into HTML in which text stays text, and putting the page's shell together."""

import base64
import hashlib
import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from outlast.runtime import clock
from outlast.server.page import search

_HIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]"
)
_HIDDEN_OR_BLANK = re.compile(
    f"{_HIDDEN.pattern}|[\u00a0\u00ad\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200c\u200d\u206a-\u206f\u3164"
    "\ufe00-\ufe0f\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0080-\U000e0fff]"
)
"""Prose needs joiners and soft hyphens, but in an argument they would let one order number pass for another."""
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]")
_COLOURS_AND_CR = re.compile(r"\x1b\[[0-9;]*[mK]|\r(?=\n)")
_SCRIPTS = (
    "server", "direction", "merge", "notices", "lists", "fields", "actions", "selection", "effects", "navigation",
)  # fmt: skip
"""They are joined into one module, in this order. A browser that has not signed in can load no second file."""


def visible(text: str) -> str:
    """The text without terminal colours, and with an escape in place of each character that hides or reorders."""
    return _HIDDEN.sub(_escape, _COLOURS_AND_CR.sub("", text))


def literal(value: Any, indent: int | None = 2) -> str:
    """A value as JSON that loses nothing, since this is what a person approves."""
    return _HIDDEN_OR_BLANK.sub(_escape, json.dumps(value, ensure_ascii=False, indent=indent))


def editable(value: Any) -> str:
    """JSON for a text box, where markup cannot stop right-to-left letters from reordering the digits on their line."""
    lines = literal(value).split("\n")
    return "\n".join(_RIGHT_TO_LEFT.sub(_escape, line) if re.search(r"\d", line) else line for line in lines)


def _escape(match: re.Match[str]) -> str:
    return "\\u007f" if match[0] == "\x7f" else json.dumps(match[0])[1:-1]


def call_text(tool: str, arguments: dict[str, Any]) -> str:
    """A call on one line, such as `refund(order="7")`."""
    return f"{tool}({', '.join(f'{name}={literal(value, None)}' for name, value in arguments.items())})"


def _finalize(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("outlast.server.page"),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(literal=literal, preview=search.preview)
_templates.globals.update(call_text=call_text, now=lambda: clock.now())  # A test may replace the clock.


def render(template: str, **values: Any) -> Markup:
    return Markup(_templates.get_template(f"{template}.html").render(values))


@cache
def shell_and_policy() -> tuple[str, str]:
    """The one document, which holds no data, and the Content-Security-Policy that lets only its own code run."""
    folder = files("outlast.server.page")
    css = (folder / "page.css").read_text("utf-8")
    js = "\n".join((folder / "scripts" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style, script = (base64.b64encode(hashlib.sha256(part.encode()).digest()).decode() for part in (css, js))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return render("shell", css=Markup(css), js=Markup(js)), policy
