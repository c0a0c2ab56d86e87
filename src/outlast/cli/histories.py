"""`outlast check` and `outlast repair`."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Annotated, Any, cast

import msgspec
import typer

from outlast import history
from outlast.cli.options import JsonOption
from outlast.cli.terminal import count, dump_json, err, out
from outlast.errors import UsageError
from outlast.history.draft import place
from outlast.history.formats import DRAFTS, guess_format
from outlast.history.values import MAX_DEPTH, shown, too_deep, without

app = typer.Typer()

MAX_BYTES = 256 * 2**20

_SPACE = re.compile(r"\s*")
_BODY_KEYS = {"messages": None, "input": "openai-responses", "contents": "gemini"}

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A message list, a request body or JSONL. - is standard input.")
]
FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="anthropic, openai-chat, openai-responses or gemini. By default, told from the content.",
    ),
]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the history here, not to standard output.")]


@app.command()
def check(file: File, format: FormatOption = None, as_json: JsonOption = False) -> None:
    """Say what a provider would refuse in a message history. Exits with 1 if there are errors."""
    source = _read(file, format)
    problems = history.check(source.messages, format=source.format)
    errors = sum(problem.severity == "error" for problem in problems)
    if as_json:
        out.json({"format": source.format, "problems": problems})
    else:
        for problem in problems:
            out.line(f"{place(problem.index, problem.part)}: {problem.severity} {problem.rule}: {problem.message}")
        found = f"{count(errors, 'error')}, {count(len(problems) - errors, 'warning')}"
        out.line(f"{found} in {count(len(source.messages), 'message')} ({source.format}).")
    if errors:
        raise typer.Exit(1)


@app.command()
def repair(file: File, format: FormatOption = None, output: Output = None, as_json: JsonOption = False) -> None:
    """Write a mended copy of a message history, and list the changes on standard error.

    Do not redirect the output to the input file: the shell would empty that file before it is read.
    """
    source = _read(file, format)
    _refuse_overwrite(source, output)
    repaired = history.repair(source.messages, format=source.format)
    document = source.holding(repaired.messages) if repaired.changes else source.document
    if output:
        try:
            output.write_text(source.dump(document) + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {str(output)!r}: {error.strerror}.") from error
    if as_json:
        report = {"format": source.format, "changes": msgspec.to_builtins(repaired.changes)}
        out.line(dump_json(report if output else report | {"history": document}))
        return
    if not output:
        out.line(source.dump(document))
    for change in repaired.changes:
        err.line(f"{place(change.index, change.part)}: {change.rule}: {change.message}")
    err.line(f"{count(len(repaired.changes), 'change')} ({source.format}).")


@dataclass
class _Source:
    """A history, and the shape that it came in."""

    document: Any
    key: str | None
    """Where the messages are, in a request body."""
    messages: list[Any]
    format: history.Format
    as_lines: bool
    indent: int | None
    stat: os.stat_result

    def holding(self, messages: list[Any]) -> Any:
        return self.document | {self.key: messages} if self.key else messages

    def dump(self, document: Any) -> str:
        if self.as_lines:
            return "\n".join(map(dump_json, document))
        return dump_json(document, self.indent)


def _read(file: str, format: str | None) -> _Source:
    name = "Standard input" if file == "-" else repr(file)
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            stat = os.fstat(stream.fileno())
            data = b"" if stat.st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
        if max(stat.st_size, len(data)) > MAX_BYTES:
            raise UsageError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error

    if re.match(r'\{"type": ?"session_start"', text):
        raise UsageError(f"{name} is an Outlast journal, not a provider's message list. Read it with `outlast show`.")
    values = _values(name, text)
    if len(values) > 1 and any(isinstance(value, list) or _body_key(value) for value in values):
        raise UsageError(
            f"{name} holds {len(values)} JSON values that are not all messages. Give one history at a time."
        )
    key = _body_key(values[0]) if values else None
    as_lines = not key and not (values and isinstance(values[0], list))
    document: Any = values if as_lines else values[0]
    messages = _messages_of(name, document, key) if key else document
    if not messages:
        raise UsageError(f"{name} holds no messages.")
    format = format or (key and _BODY_KEYS[key]) or guess_format(messages, bool(key and "system" in document))
    if not format:
        raise UsageError(f"{name} does not show its format. Name it with --format: {', '.join(DRAFTS)}.")
    indent = 2 if "\n" in text.strip() else None
    return _Source(document, key, messages, cast(history.Format, format), as_lines, indent, stat)


def _values(name: str, text: str) -> list[Any]:
    """The JSON values that follow one another in a text, whatever its line breaks."""
    decoder, values, at = json.JSONDecoder(), [], 0
    while (at := cast(re.Match[str], _SPACE.match(text, at)).end()) < len(text):
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UsageError(f"{name} is not JSON at line {error.lineno}, column {error.colno}: {cause}.") from error
        except (RecursionError, ValueError) as error:
            line = text.count("\n", 0, at) + 1
            deep = isinstance(error, RecursionError)
            cause = f"nests deeper than the limit of {MAX_DEPTH} levels" if deep else "has a number too long to read"
            raise UsageError(f"{name} {cause}, in the value that starts at line {line}.") from error
        values.append(value)
    return values


def _body_key(value: Any) -> str | None:
    if not isinstance(value, dict) or "role" in value or "type" in value:
        return None
    return next((key for key in _BODY_KEYS if key in value), None)


def _messages_of(name: str, body: dict[str, Any], key: str) -> list[Any]:
    for pointer in ("previous_response_id", "conversation"):
        if key == "input" and body.get(pointer):
            raise UsageError(
                f"{name} has '{pointer}': the provider holds the rest of its history, so it cannot be judged."
            )
    if too_deep(without(body, key)):
        raise UsageError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels, outside '{key}'.")
    messages = body[key]
    if key == "input" and isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        raise UsageError(f"{name} has {shown(messages)} as its '{key}', where a list of messages belongs.")
    return messages


def _refuse_overwrite(source: _Source, output: Path | None) -> None:
    """Compare inodes rather than names, since a link or a redirection can give the input another name."""
    try:
        target = os.stat(output or 1)
    except OSError:
        return
    if S_ISREG(target.st_mode) and os.path.samestat(target, source.stat):
        raise UsageError("The output is the input file, and repair never writes over that. Name another file with -o.")
