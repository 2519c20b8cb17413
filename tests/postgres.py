"""A throwaway PostgreSQL server."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


class Postgres:
    """A server of our own on a free loopback port, which asks for a password."""

    password = "s3cret-Passw0rd"

    def __init__(self, binaries, folder):
        self._binaries, self._folder = binaries, folder
        self._names = (f"test_{number}" for number in itertools.count())
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        (folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(folder, self._user)
            shutil.chown(folder / "password", self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._run(
            "initdb", "-U", "tuner", "-A", "password", "--pwfile=password", "-N", "-E", "UTF8"
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -F"
        self._run("pg_ctl", "start", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-m", mode)

    def url(self, name="postgres"):
        return f"postgresql://tuner:{self.password}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        """Removing files takes far longer once they have reached the disk."""
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _run(self, program, *arguments):
        command = [self._binaries / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True)


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="needs the `postgres` extra")
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("needs a PostgreSQL server: apt-get install postgresql")
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(initdb).parent, Path(folder))
        server.start()
        yield server
        server.stop("immediate")
