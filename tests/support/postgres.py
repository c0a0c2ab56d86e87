"""A throwaway PostgreSQL cluster on loopback."""

import asyncio
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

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


class Proxy:
    """Passes connections on to the server, and can hang up in place of one reply, or on everyone."""

    def __init__(self, url):
        self._port, self.lose_reply_to, self.lost = urlsplit(url).port, None, 0
        self._url, self._tasks = url, []
        self.is_cut, self._clients = False, []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = self._url.replace(f":{self._port}/", f":{self._server.sockets[0].getsockname()[1]}/")
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def cut(self):
        self.is_cut = True
        for client in self._clients:
            client.close()

    async def _serve(self, from_client, to_client):
        if self.is_cut:
            return to_client.close()
        self._clients.append(to_client)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        doomed = False

        async def upstream():
            nonlocal doomed
            while data := await from_client.read(65536):
                if self.lose_reply_to and self.lose_reply_to in data:
                    doomed, self.lose_reply_to = True, None
                to_server.write(data)
            to_server.close()

        self._tasks.append(asyncio.create_task(upstream()))
        try:
            while (data := await from_server.read(65536)) and not doomed:
                to_client.write(data)
            self.lost += doomed
        finally:
            to_client.close()
            to_server.close()


def skip_the_grace(url):
    """Free the sessions of killed processes at once."""
    if sql(url, "select to_regclass('outlast.processes')")[0][0]:
        sql(url, "update outlast.processes set grace = '0'")


def sql(url, query, *parameters):
    """The rows of one query, made on a connection of its own."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []
