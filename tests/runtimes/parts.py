"""What the runtime tests share: the backends on offer, a loopback server, and a class as a user would write it."""

import asyncio
import contextlib
import functools
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support import needs_bubblewrap
from vfnb.runtimes.backends import docker
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig

FETCH = """
import sys, urllib.request, urllib.error
try:
    print(urllib.request.urlopen(sys.argv[1], timeout=60).read().decode(), end="")
except urllib.error.HTTPError as error:
    print(error.code, end="")
except OSError:
    print("unreachable", end="")
"""
SERVE = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read().upper())
"""


class Folder(Runtime):
    async def setup(self):
        self.workdir = os.path.realpath(tempfile.mkdtemp())
        self.groups = []

    async def spawn(self, argv, env):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *["sh", "-c", 'exec "$@"', "sh", *argv],
            env={"PATH": os.environ["PATH"]} | env,
            cwd=self.workdir,
            start_new_session=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], pipe),
        )
        self.groups.append(process)
        return process

    async def kill_processes(self):
        for process in self.groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self.groups:
            await process.wait()

    async def teardown(self):
        if hasattr(self, "groups"):
            await self.kill_processes()
            shutil.rmtree(self.workdir)


engine_problem = functools.cache(docker.problem)


def config_for(kind, **settings):
    if kind == "bubblewrap":
        if sys.platform != "linux":
            pytest.skip("bubblewrap needs Linux")
        needs_bubblewrap()
    if kind == "docker" and engine_problem():
        pytest.skip("no container engine answers")
    return RuntimeConfig(type=Folder if kind == "own class" else kind, **settings)


def box(**settings):
    return config_for("bubblewrap", **settings).make()


async def sh(runtime, script, **options):
    return await runtime.run(["sh", "-c", script], **options)


async def python(runtime, source, *arguments, **options):
    return await runtime.run(["python3", "-S", "-c", source, *map(str, arguments)], **options)


async def fetch(runtime, url, **env):
    return (await python(runtime, FETCH, url, env=env)).stdout


def mark():
    """Seconds for `sleep`, by which that process can be told from all others."""
    return f"600.{secrets.randbelow(10**12):012}"


def sleepers(seconds):
    return [found for found in psutil.process_iter(["cmdline"]) if found.info["cmdline"] == ["sleep", seconds]]


@contextlib.contextmanager
def site(text="hello"):
    """A server on loopback. `.seen` has each request's path, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.path, dict(self.headers), body))
            self.send_response(200)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.port = [], server.server_address[1]
        server.url = f"http://127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
