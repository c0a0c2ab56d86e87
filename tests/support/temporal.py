"""A throwaway Temporal dev server on loopback, which keeps its state across a restart."""

import asyncio
import shutil
import ssl
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trustme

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

    @asynccontextmanager
    async def behind_tls(self):
        """A front that demands a client certificate. Yields its address, and the variables that a client needs."""
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(["h2"])

        async def pipe(reader, writer):
            with suppress(OSError):
                while data := await reader.read(2**16):
                    writer.write(data)
            writer.close()

        async def forward(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

        client = authority.issue_cert("worker.test")
        pems = {"SERVER_CA_CERT": authority.cert_pem, "CLIENT_CERT": client.cert_chain_pems[0]}
        pems["CLIENT_KEY"] = client.private_key_pem
        front = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
        try:
            variables = {f"TEMPORAL_TLS_{name}_DATA": pem.bytes().decode() for name, pem in pems.items()}
            yield f"127.0.0.1:{front.sockets[0].getsockname()[1]}", variables
        finally:
            front.close()

    def stop(self):
        """Stop as in a crash."""
        if self._server:
            self._server.kill()
            self._server.wait()
            self._server = None
