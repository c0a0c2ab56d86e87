"""Putting back the files that a workspace's tools have changed since a checkpoint. It needs no agent's code."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from outlast.admin.rewind_notice import all_calls_since
from outlast.core.values import Restored
from outlast.errors import UsageError
from outlast.journal.disk import Disk
from outlast.runtime.sessions import scratch
from outlast.runtime.sessions.journal import Journal
from outlast.toolsets.workspace import changes
from outlast.toolsets.workspace.changes import FileChange


@dataclass
class Restoration:
    """If `carry_out` is cut short, the next plan finds some files already as they should be, and does the rest."""

    journal: Journal
    by_file: dict[str, list[FileChange]] = field(default_factory=dict)
    """The oldest first."""
    calls: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)

    async def carry_out(self) -> Restored:
        for file, made in reversed(self.by_file.items()):  # So that the first file in a new folder goes last.
            try:
                await asyncio.to_thread(_put_back, Path(file), await self.first_content(made[0]), made)
            except OSError as error:
                raise UsageError(
                    f"{file} cannot be restored: {error.strerror}. Mend that, and rewind again."
                ) from error
        return Restored(sorted(self.by_file), self.commands)

    async def first_content(self, change: FileChange) -> bytes | None:
        if change.before is None:
            return None
        if (content := await self.journal.store.get_blob(self.journal.id, change.before)) is None:
            raise UsageError(f"{change.file} cannot be restored, because the store no longer has its old content.")
        return content


async def plan(journal: Journal, checkpoint: int) -> Restoration:
    """Changes nothing. Raises `UsageError` unless every file can be put back without losing anyone else's work."""
    found, home = Restoration(journal), scratch.home(journal.store, journal.id)
    for call in await all_calls_since(journal, checkpoint):
        folders = [home / attempt.scratch for attempt in call.attempts if attempt.scratch]
        if not folders or call.id in journal.state.matches.restored:
            continue
        if call.tool == "shell":
            found.commands.append(str(call.arguments.get("command")))
            continue
        if not folders[-1].is_dir():
            raise UsageError(
                f"Nothing was rewound: {call.arguments.get('path')} was changed on another machine, or by the session "
                "that this one was copied from, so it cannot be restored from here."
            )
        for change in filter(None, map(changes.recorded, folders)):
            found.by_file.setdefault(change.file, []).append(change)
            found.calls.append(call.id)
    if changed := [file for file, made in found.by_file.items() if not await asyncio.to_thread(_is_intact, made)]:
        raise UsageError(
            f"Nothing was rewound, because that would lose other changes to {', '.join(changed)}. Take those back "
            "first, or rewind without the files."
        )
    for made in found.by_file.values():
        await found.first_content(made[0])
    return found


def _is_intact(made: list[FileChange]) -> bool:
    """Whether these changes, some of which may never have landed, account for all that has happened to the file."""
    content = changes.hash_of(Path(made[0].file))
    for change in reversed(made) if content != made[0].before else ():
        if content == change.after:
            content = change.before
    return content == made[0].before


def _put_back(file: Path, content: bytes | None, made: list[FileChange]) -> None:
    if content is None:
        file.unlink(missing_ok=True)
    elif changes.hash_of(file) != made[0].before:
        changes.replace(file, content)
    for folder in (Path(folder) for change in made for folder in change.new_folders):
        with suppress(OSError):  # It holds other files.
            folder.rmdir()
    Disk().sync_folder(str(next(filter(Path.is_dir, file.parents))))
