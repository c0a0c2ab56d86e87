"""`Workspace`: what the model is offered, and the options that make each tool safe to interrupt."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field

from outlast.core.values import Happened, NotHappened
from outlast.errors import ToolError, UsageError
from outlast.toolsets.context import ToolContext
from outlast.toolsets.scratch import Scratch
from outlast.toolsets.tool import AnyTool, ToolOptions, tool
from outlast.toolsets.workspace import changes, commands, editing, files, searching

Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]


class Workspace:
    """The tools of a coding agent, for one folder: `read_file`, `write_file`, `edit_file`, `search` and `shell`.

    List it in an agent's `tools`. Each tool is also an attribute, so that an agent can be given only some.

    - `read_file` reads UTF-8 text, up to 2,000 lines or 30,000 characters at a time.
    - `search` finds up to 200 lines or files, leaving out what git ignores.
    - `write_file` and `edit_file` change a file atomically. After a crash, hashes show whether they did. An edit keeps
      the file's mode, line endings and byte order mark.
    - `shell` runs a command, for up to 30 minutes by default. It keeps the first 10 KB and the last 20 KB of output.

    Args:
        approval: Whether a person must approve a command: a bool, or a function of its arguments, as for `@tool`.
        env: Added to the few variables, such as PATH and HOME, that a command inherits.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        approval: bool | Callable[..., object] = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.folder, self._env = Path(os.path.realpath(os.path.expanduser(folder))), dict(env or {})
        if not self.folder.is_dir():
            raise UsageError(f"A workspace is an existing folder, and {self.folder} is not one.")
        if not all(isinstance(text, str) for pair in self._env.items() for text in pair):
            raise UsageError("Each name and value in a workspace's env must be a string.")
        if not (isinstance(approval, int) or callable(approval)):
            raise UsageError(f"A workspace's approval is True, False or a function, not {approval!r}.")
        self.read_file = self._tool(self._read_file, read_only=True)
        self.search = self._tool(self._search, read_only=True)
        self.write_file = self._tool(self._write_file, identity=["path", "content"], verify=self._verify_change)
        self.edit_file = self._tool(self._edit_file, identity=["path", "old", "new"], verify=self._verify_change)
        self.shell = self._tool(self._shell, identity=["command"], verify=_attach, approval=approval)

    def __iter__(self) -> Iterator[AnyTool]:
        return iter((self.read_file, self.write_file, self.edit_file, self.search, self.shell))

    def __repr__(self) -> str:
        return f"<Workspace {self.folder}>"

    def _tool(self, method: Callable[..., Any], **options: Unpack[ToolOptions]) -> AnyTool:
        if not options.get("read_only"):
            options |= {"settle": 0, "once": False}
        made = tool(method, name=method.__name__.removeprefix("_"), **options)
        made.folder = str(self.folder)
        return made

    def _read_file(self, path: str, ctx: ToolContext, offset: Count = 1, limit: Count = 2_000) -> str:
        """Read a text file. A long one comes a page at a time.

        Args:
            path: From the top of the workspace.
            offset: The first line to read, counting from 1.
            limit: How many lines to read at most.
        """
        with files.refusing(path):
            content = files.read(self._boundary(ctx).resolve(path), path)
        return files.page(files.text_of(content, path), offset, limit)

    def _search(self, ctx: ToolContext, text: str = "", name: str = "") -> str:
        """Find the lines that hold some text, or else list files. What git ignores is left out.

        Args:
            text: Plain text within one line, not a pattern. Case is ignored. Leave it out to list files.
            name: Only the files whose name, path or folder fits this pattern, such as *.py or src/api.
        """
        return searching.search(self._boundary(ctx), text, name)

    def _write_file(self, path: str, content: str, ctx: ToolContext) -> str:
        """Make a file, with any folders that it needs, or replace all that it holds.

        Args:
            path: From the top of the workspace.
        """
        changes.change(_scratch(ctx), self.folder, path, lambda _: content.encode())
        return _saved(path)

    def _edit_file(self, path: str, old: Text, new: str, ctx: ToolContext) -> str:
        """Replace one passage of a text file.

        Args:
            path: From the top of the workspace.
            old: The exact text to replace. It must be in the file just once.
            new: What takes its place.
        """
        changes.change(_scratch(ctx), self.folder, path, lambda content: editing.edited(content, old, new, path))
        return _saved(path)

    async def _shell(
        self, command: Text, ctx: ToolContext, timeout: Annotated[float, Field(gt=0, le=7 * 86_400)] = 1_800
    ) -> str:
        """Run a command in a new shell at the top of the workspace, with no input.

        You get its exit status, and the start and the end of its output.

        Args:
            timeout: The seconds after which it is ended.
        """
        return await commands.run(_scratch(ctx), self.folder, command, timeout, self._env)

    def _verify_change(self, ctx: ToolContext, arguments: dict[str, Any]) -> Happened | NotHappened | None:
        landed = changes.has_landed(ctx.scratch, self.folder) if ctx.scratch else None
        return None if landed is None else Happened(_saved(arguments["path"])) if landed else NotHappened()

    def _boundary(self, ctx: ToolContext) -> files.Boundary:
        return files.Boundary(self.folder, _scratch(ctx).store_folder)


async def _attach(ctx: ToolContext, arguments: dict[str, Any]) -> Happened | NotHappened | None:
    if ctx.scratch is None:
        return None
    await commands.wait(ctx.scratch)
    found = commands.result(ctx.scratch.folder)
    return NotHappened() if found is None else Happened(found)


def _saved(path: str) -> str:
    return f"Saved {path}."


def _scratch(ctx: ToolContext) -> Scratch:
    if ctx.scratch is None:
        raise ToolError("A workspace's tools work only as they are, as the calls or steps of an Outlast agent.")
    return ctx.scratch
