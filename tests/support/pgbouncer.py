"""A throwaway PgBouncer on loopback, in front of one test database."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.support.postgres import PASSWORD, free_port
from tests.support.programs import require


@contextmanager
def pgbouncer(url, mode, size=20):
    """Yields the URL of the same database through the pooler, which has at most `size` connections to the server."""
    program, server_port, port = require("pgbouncer", "/usr/sbin"), urlsplit(url).port, free_port()
    pooled = url.replace(f":{server_port}/", f":{port}/")
    with tempfile.TemporaryDirectory(prefix="outlast-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "users").write_text(f'"postgres" "{PASSWORD}"\n')
        Path(folder, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = plain\nauth_file = users\npool_mode = {mode}\ndefault_pool_size = {size}\n"
        )
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        with (log := Path(folder, "log")).open("wb") as output:
            process = subprocess.Popen([program, "ini"], cwd=folder, user=user, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 60
            while psycopg.pq.PGconn.ping(pooled.encode()) != psycopg.pq.Ping.OK:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(log.read_text())
                time.sleep(0.02)
            yield pooled
        finally:
            process.kill()
            process.wait()
