"""Starting a command under its supervisor, and getting its result from any process of this machine."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from outlast.errors import OutcomeUnknown, ToolError
from outlast.toolsets.scratch import Scratch, mark_cancelled
from outlast.toolsets.workspace import supervisor

INHERITED = (
    "HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER",
    "VIRTUAL_ENV",
)  # fmt: skip
_SUPERVISE = "import sys; sys.path.append(sys.argv[1]); import supervisor; supervisor.main(*sys.argv[2:])"
"""Unlike a script, a module is compiled only once."""
_ENDINGS = {
    "timeout": "The command reached its timeout, and was ended.",
    "cancelled": "The command was cancelled before it had finished.",
}


async def run(scratch: Scratch, folder: Path, command: str, seconds: float, env: Mapping[str, str]) -> str:
    starter = _start(scratch.folder, folder, command, seconds, env)
    try:
        await wait(scratch)
    finally:
        starter.wait()  # It ends as soon as it has forked.
    try:
        found = result(scratch.folder)
    except OutcomeUnknown:
        raise OutcomeUnknown("The command was lost") from None  # `verify` tells the rest.
    if found is None:
        raise ToolError("The command was not run, because its supervisor could not start.")
    return found


def _start(
    scratch: Path, folder: Path, command: str, seconds: float, env: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    try:
        # The supervisor inherits the lock, so at no instant is a command on its way with the lock free.
        with open(scratch / "lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            arguments = [str(scratch), str(lock.fileno()), str(seconds), shutil.which("bash") or "/bin/sh", command]
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SUPERVISE, os.path.dirname(__file__), *arguments],
                cwd=folder,
                env={name: os.environ[name] for name in INHERITED if name in os.environ} | dict(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        raise ToolError(f"The command could not be started: {error}") from error


async def wait(scratch: Scratch) -> None:
    """Until no supervisor runs. A cancel ends the command, and any other interruption leaves it running."""
    try:
        await _until_unlocked(scratch.folder)
    except asyncio.CancelledError:
        if not scratch.is_cancelled():
            raise
        mark_cancelled(scratch.folder)
        await _until_unlocked(scratch.folder)


async def _until_unlocked(scratch: Path) -> None:
    began = time.monotonic()
    while _is_locked(scratch):
        await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 50, 0.05))


def _is_locked(scratch: Path) -> bool:
    try:
        with open(scratch / "lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def result(scratch: Path) -> str | None:
    """For the model, once no supervisor runs. None if the command never started. Raises `OutcomeUnknown`."""
    try:
        first_line, _, kept = (scratch / "report").read_bytes().partition(b"\n")
    except FileNotFoundError:
        if scratch.is_dir():
            return None
        first_line = kept = b""
    head = re.fullmatch(rb"(\S+) (\d+)", first_line)  # A power cut can leave the file empty.
    state, output = (head[1].decode(), _as_text(kept, int(head[2]))) if head else ("running", "")
    if state == "running":
        raise OutcomeUnknown(f"its supervisor died, so it may still be running. Its output so far: {output or 'none'}")
    ending = _ENDINGS.get(state) or (f"Killed by signal {state[1:]}." if state[0] == "-" else f"Exit status {state}.")
    return f"{ending}\n{output}" if output else ending


def _as_text(kept: bytes, size: int) -> str:
    if b"\0" in kept:
        return f"[The output is binary, so its {size:,} bytes are not shown.]"
    if size > len(kept):
        gap = f"\n[{size - len(kept):,} bytes are left out here.]\n".encode()
        kept = kept[: supervisor.HEAD_BYTES] + gap + kept[supervisor.HEAD_BYTES :]
    return kept.decode(errors="replace")
