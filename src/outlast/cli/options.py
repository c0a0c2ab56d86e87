"""The options that commands share."""

import importlib
import json
import os
import sys
import traceback
from typing import Annotated, Any

import typer

from outlast.agent import Agent
from outlast.cli.terminal import prints_aside
from outlast.core.text import describe
from outlast.errors import UsageError
from outlast.journal import FileStore, Store
from outlast.runtime.sessions.tenancy import checked_context
from outlast.service.webhooks import Webhook

AgentOption = Annotated[
    str, typer.Option("--agent", "-A", envvar="OUTLAST_AGENT", metavar="MODULE:NAME", help="The agent to run.")
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="STORE", help="A folder or a postgresql:// URL. Default: $OUTLAST_STORE, else .outlast."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SessionArgument = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")]
RequestIdOption = Annotated[
    str | None, typer.Option("--request-id", metavar="ID", help="Repeating the command with this id is safe.")
]
SessionOption = Annotated[
    str | None,
    typer.Option("--session", "-s", metavar="ID", help="The session to create or continue. Default: a new one."),
]
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="JSON", help="A JSON object to record with a new session.")
]
WebhookOption = Annotated[
    str | None,
    typer.Option(
        "--webhook", metavar="URL", help="Post here when a person is needed, signed with $OUTLAST_WEBHOOK_SECRET."
    ),
]
DepsOption = Annotated[str | None, typer.Option("--deps", metavar="MODULE:NAME", help="What tools get as ctx.deps.")]


def place_of(store: Store) -> str:
    """Name the store for a message, so that the user notices a mistyped folder."""
    return store.folder if isinstance(store, FileStore) else "this database"


def load_object(spec: str) -> Any:
    """Import the object at `module:name` or `path/to/file.py:name`. The current folder is searched first."""
    source, colon, name = spec.rpartition(":")
    if not (source and colon and name):
        raise UsageError(f"{spec!r} should have the form module:name, such as support:agent.")
    folder, module = os.path.split(source.removesuffix(".py"))
    file = source if source.endswith(".py") else None
    if file and not os.path.isfile(file):
        raise UsageError(f"Cannot load {spec}: there is no file {file}.")
    sys.path[:0] = [os.path.abspath(folder), os.getcwd()]
    try:
        with prints_aside():
            loaded = importlib.import_module(module)
        if file and os.path.realpath(file) != os.path.realpath(getattr(loaded, "__file__", None) or ""):
            raise ImportError(f"another module is called {module!r}, so rename the file.")
        return getattr(loaded, name)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(f"Cannot load {spec}: {describe(error)}{place}") from error


def load_agent(spec: str) -> Agent[Any]:
    if not isinstance(agent := load_object(spec), Agent):
        raise UsageError(f"{spec} is a {type(agent).__name__}, not an Agent.")
    return agent


def text_or_stdin(text: str | None) -> str:
    """The argument, or standard input if that is `-` or left out."""
    if text is None and sys.stdin.isatty():
        raise UsageError("Give the text as an argument, or on standard input.")
    if text is not None and text != "-":
        return text
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").strip("\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"Standard input is not UTF-8 text, at byte {error.start}.") from error


def from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} is not JSON: {error}.") from error


def context_of(text: str | None) -> dict[str, Any] | None:
    return None if text is None else checked_context(from_json(text, "--context"))


def webhook_of(url: str | None) -> Webhook | None:
    """The secret is no option, since other users of the machine can read a command line."""
    if url is None:
        return None
    if not (secret := os.environ.get("OUTLAST_WEBHOOK_SECRET", "").strip()):
        raise UsageError("--webhook needs the secret that signs its requests, in OUTLAST_WEBHOOK_SECRET.")
    return Webhook(url, secret)
