"""A throwaway Temporal dev server on loopback, which keeps its state across a restart."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.postgres import free_port
from tests.support.programs import require


class Temporal:
    """Runs within a `with` block."""

    def __init__(self):
        self._program, self._server, self._port = require("temporal"), None, free_port()
        self.address = f"127.0.0.1:{self._port}"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="outlast-temporal-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        """Return once the namespace answers. Does nothing more if the server already runs."""
        if self._server is None:
            options = ["--headless", "--ip", "127.0.0.1", "--port", str(self._port), "--db-filename", "state.db"]
            options += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
            with (self._folder / "log").open("ab") as log:
                command = [self._program, "server", "start-dev", *options]
                self._server = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        probe = [self._program, "workflow", "count", "--address", self.address, "--namespace", "default"]
        while subprocess.run(probe, capture_output=True).returncode:
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self._folder / "log").read_text())
            time.sleep(0.1)

    def stop(self):
        """Stop as in a crash."""
        if self._server:
            self._server.kill()
            self._server.wait()
            self._server = None
