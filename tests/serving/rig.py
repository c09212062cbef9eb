"""Servers on ports of the system's choosing, and a bare client that shows every frame."""

import asyncio
import itertools
import socket
from types import SimpleNamespace

import msgpack
import pytest
import zmq

import vfnb as vf
from tests.endpoint import solve, sums
from tests.support import correct
from vfnb.serving import server as pool
from vfnb.serving.protocol import Assembly, unpack_delta
from vfnb.support.processes import Channel

ANY_PORT = "tcp://127.0.0.1:0"
ONE = {"prompt": "What is 1 + 1?", "answer": "2"}
HELD = {"prompt": "wait: 2 + 2?", "answer": "4"}


async def channel_over(end, kind=Channel):
    return kind(*await asyncio.open_connection(sock=end))


class InThisProcess(Channel):
    """Stands in for a worker's process, with the worker's real code on the server's loop."""

    process = SimpleNamespace(pid=0)

    @classmethod
    async def start(cls, main, grace):
        ours, theirs = socket.socketpair()
        child, far_end = await channel_over(ours, cls), await channel_over(theirs)

        async def live():
            try:
                await main(far_end)
            except EOFError:
                pass
            finally:
                await far_end.drain()
                far_end.close()

        child.life = asyncio.create_task(live())
        return child


def run_request(task_data, url, model="m", sampling=None, **client):
    """As verifiers' client sends it."""
    client = {"type": "eval", "base_url": url, "api_key_var": "PRIME_API_KEY", "headers": {}} | client
    sampling = {"temperature": None, "max_tokens": None} | (sampling or {})
    return {"task_data": task_data, "client": client, "model": model, "sampling": sampling}


class Bare:
    def __init__(self, address):
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(address)
        self.deltas, self.replies, self._ids = {}, {}, itertools.count()

    def send(self, method, payload):
        name = f"r{next(self._ids)}"
        self.socket.send_multipart([name.encode(), method.encode(), msgpack.packb(payload)])
        return name

    def until(self, condition):
        while not condition():
            name, kind, data = self.socket.recv_multipart()
            name = name.decode(errors="replace")
            assert name not in self.replies, "nothing may follow a reply"
            if kind == b"delta":
                self.deltas.setdefault(name, []).append(data)
            else:
                self.replies[name] = msgpack.unpackb(data)

    def reply(self, name):
        self.until(lambda: name in self.replies)
        return self.replies[name]

    def ask(self, method, payload):
        return self.reply(self.send(method, payload))

    def episode(self, name):
        reply, assembly = self.reply(name), Assembly()
        assert reply["success"], reply["error"]
        for data in self.deltas.get(name, ()):
            assembly.apply(unpack_delta(data))
        return assembly.finish(reply)

    def run(self, *arguments, **options):
        return self.episode(self.send("run", run_request(*arguments, **options)))

    def refusal(self, *arguments, **options):
        reply = self.ask("run", run_request(*arguments, **options))
        assert not reply["success"]
        return reply["error"]

    def close(self):
        self.context.destroy(0)


class Gate:
    """An endpoint's `respond` that holds each call whose question has "wait" in it, until it is opened."""

    def __init__(self, respond):
        self.is_open, self.held = False, 0

        async def gated(body):
            if "wait" in str(body["messages"]):
                self.held += 1
                while not self.is_open:
                    await asyncio.sleep(0.005)
            return respond(body)

        self.respond = gated


@pytest.fixture
def start(monkeypatch):
    """Gives a server and a bare client."""
    monkeypatch.setattr(pool, "Child", InThisProcess)
    started = []

    def start(env=None, *models, address=ANY_PORT, **options):
        server = (env or vf.Env(sums(3), rewards=[correct])).serve(*models, address=address, **options)
        started.append((server, Bare(server.address)))
        return started[-1]

    yield start
    for server, bare in started:
        bare.close()
        server.stop()


@pytest.fixture
def gate(serve):
    gate = Gate(solve)
    gate.endpoint = serve(gate.respond)
    gate.url = gate.endpoint.url
    return gate


def remote(env, model, server, **options):
    return env.run(model, executor=vf.Remote(server.address), progress=False, **options)
