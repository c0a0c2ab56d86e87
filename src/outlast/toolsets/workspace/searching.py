"""Finding files by name, and lines by their text."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from outlast.core.text import clip
from outlast.errors import ToolError
from outlast.toolsets.workspace import files

MOST_MATCHES = 200
_LINE_CHARS = 200


def search(boundary: files.Boundary, text: str, name: str) -> str:
    boundary.resolve(".")
    name, unread = name.removeprefix("./"), []
    patterns = {name, name.replace("**/", ""), f"{name.rstrip('/')}/*"}

    def matches() -> Iterator[str]:
        for path in sorted(set(_paths(boundary, boundary.folder))):
            forms = (path, os.path.basename(path))
            if name and not any(fnmatchcase(form, pattern) for form in forms for pattern in patterns):
                continue
            try:
                file = boundary.resolve(path)
            except ToolError:
                continue
            if not os.path.isfile(file):
                continue
            if not text:
                yield path
                continue
            try:
                content = files.read(file, path) or b""
            except (OSError, ToolError):
                unread.append(path)
                continue
            yield from (f"{path}:{number}: {line}" for number, line in _lines_with(text, content))

    lines = list(islice(matches(), MOST_MATCHES + 1)) or ["Nothing was found."]
    if len(lines) > MOST_MATCHES:
        lines[-1] = f"[These are the first {MOST_MATCHES} matches. Narrow the search to see others.]"
    if unread:
        lines.append(f"[Too large or unreadable, and so not searched: {clip(', '.join(unread), 1_000)}]")
    return "\n".join(lines)


def _lines_with(wanted: str, content: bytes) -> Iterator[tuple[int, str]]:
    text, wanted = "" if b"\0" in content else content.decode("utf-8-sig", "replace"), wanted.lower()
    if wanted in text.lower():
        for number, line in enumerate(files.with_line_feeds(text).split("\n"), 1):
            if (at := line.lower().find(wanted)) >= 0:
                start = max(at - _LINE_CHARS // 2, 0) if len(line) > _LINE_CHARS else 0
                yield number, "…" * bool(start) + clip(line[start:], _LINE_CHARS)


def _paths(boundary: files.Boundary, folder: Path) -> Iterator[str]:
    """The files in a folder that git does not ignore, from the top of the workspace."""
    try:
        listed = _listed_by_git(folder) or _listed_outside_a_repository(folder)
    except FileNotFoundError:  # There is no git, so nothing is ignored.
        listed = [os.path.relpath(file, folder) for file in folder.rglob("*") if not file.is_dir()]
    for path in listed:
        if os.path.isdir(place := folder / path) and not place.is_symlink():  # A repository within this one.
            yield from () if place == folder or boundary.excludes(place) else _paths(boundary, place)
        else:
            yield str(place.relative_to(boundary.folder))


def _listed_by_git(folder: Path, *options: str) -> list[str]:
    # `core.fsmonitor` is the one setting by which a repository could make this listing run a program.
    command = ["git", "-c", "core.fsmonitor=", *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    env = {name: os.environ[name] for name in ("HOME", "PATH", "XDG_CONFIG_HOME") if name in os.environ}
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    if done.returncode and options:
        raise ToolError(f"git cannot list the files: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _listed_outside_a_repository(folder: Path) -> list[str]:
    """Git reads `.gitignore` only for a repository, so it is lent an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
        Path(empty, "objects").mkdir()
        Path(empty, "refs").mkdir()
        return _listed_by_git(folder, f"--git-dir={empty}", "--work-tree=.")
