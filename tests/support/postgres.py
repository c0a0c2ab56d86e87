"""A throwaway PostgreSQL cluster on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

from tests.support.programs import require

PASSWORD = "hunter2-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    """Runs within a `with` block. `settings` are the server's, such as `fsync="off"`."""

    def __init__(self, **settings):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._programs = Path(require("postgres", *debian)).resolve().parent
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
        self._user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
        self._numbers = itertools.count()
        self._server = None
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="outlast-postgres-"))
        try:
            (self._folder / "password").write_text(PASSWORD)
            if self._user:
                shutil.chown(self._folder, self._user)
                shutil.chown(self._folder / "password", self._user)
            options = ["-U", "postgres", "-A", "password", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N"]
            if self._spawn("initdb", *options).wait():
                raise RuntimeError(self.log())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _spawn(self, program, *options):
        with (self._folder / "log").open("ab") as log:
            command = [self._programs / program, "-D", "data", *options]
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)

    def start(self):
        """Return once the server accepts connections. Does nothing more if it already runs."""
        if self._server is None:
            options = [f"--{name}={setting}" for name, setting in self._settings.items()]
            self._server = self._spawn("postgres", "-p", str(self.port), *options)
        deadline = time.monotonic() + 120
        while psycopg.pq.PGconn.ping(self.url().encode()) != psycopg.pq.Ping.OK:
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(self.log())
            time.sleep(0.02)

    def stop(self):
        """Stop as in a crash: the next start recovers from the write-ahead log."""
        if self._server:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
            self._server = None

    def restart(self):
        self.stop()
        self.start()

    def dump(self, url):
        """The database as plain SQL."""
        return subprocess.check_output([self._programs / "pg_dump", "--no-owner", url])

    def restore(self, url, dump):
        subprocess.run([self._programs / "psql", "-qX", "-v", "ON_ERROR_STOP=1", url], input=dump, check=True)

    def log(self):
        return (self._folder / "log").read_text()

    def url(self, database="postgres"):
        return f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test{next(self._numbers)}"
        sql(self.url(), f"create database {name}")
        return self.url(name)


def skip_the_grace(url):
    """Free the sessions of killed processes at once."""
    if sql(url, "select to_regclass('outlast.processes')")[0][0]:
        sql(url, "update outlast.processes set grace = '0'")


def sql(url, query, *parameters):
    """The rows of one query, made on a connection of its own."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []
