"""A server that is a process, and speaks over its standard streams."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from outlast.toolsets.mcp.client import MCPClient
from outlast.toolsets.mcp.messages import MAX_MESSAGE_BYTES, TOO_LARGE, NotSent, encode, request_id

EXIT_SECONDS = 2
"""How long a process gets to exit after its input is closed, and again after SIGTERM."""
_INHERITED = ("HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER")


class StdioClient(MCPClient):
    def __init__(
        self, *common: Any, command: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> None:
        """With no `env`, the process takes this one's place, as behind a proxy: it shares its environment and signals.

        Otherwise it inherits few variables, and has a process group of its own, so that its children can be stopped
        with it and Ctrl-C does not reach it.
        """
        super().__init__(*common)
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._command, self._cwd, self._env = command, cwd, None if env is None else inherited | dict(env)

    async def __aenter__(self) -> None:
        loop, pipe, is_apart = asyncio.get_running_loop(), subprocess.PIPE, self._env is not None
        try:
            # Unlike asyncio's, this start cannot be cancelled halfway, which could leave the process running.
            self._process = process = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, env=self._env, cwd=self._cwd, start_new_session=is_apart
            )
        except OSError as error:
            raise NotSent(f"{error.strerror}: {error.filename!r}") from None
        with ExitStack() as cleanup:
            cleanup.callback(self._kill)
            lines = asyncio.StreamReader(MAX_MESSAGE_BYTES)
            output, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), process.stdout)
            cleanup.callback(output.close)
            self._input, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
            self._reader = asyncio.create_task(self._read(lines))
            self._cleanup = cleanup.pop_all()

    async def __aexit__(self, *_: object) -> None:
        with self._cleanup:
            self._input.close()  # This sends what is left, such as a cancellation, and then asks the server to exit.
            if not await self._exits():
                self._signal(signal.SIGTERM)
                await self._exits()
                self._signal(signal.SIGKILL)
        await self._reader

    def send(self, message: Any, line: bytes | None = None) -> None:
        if not (self.ended.is_set() or self._input.is_closing()):
            self._input.write(line or encode(message))
        elif (id := request_id(message)) is not None:
            self._failed(id, NotSent("it has ended"))

    async def _read(self, lines: asyncio.StreamReader) -> None:
        try:
            while line := await lines.readline():
                self._received(line)
        except ValueError:
            self._end(TOO_LARGE)
        finally:
            self._end("it has ended")

    async def _exits(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                while self._process.poll() is None:
                    await asyncio.sleep(0.01)
        return self._process.returncode is not None

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self._env is None:
                self._process.send_signal(number)
            else:
                os.killpg(self._process.pid, number)

    def _kill(self) -> None:
        if self._process.poll() is None:
            self._signal(signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
