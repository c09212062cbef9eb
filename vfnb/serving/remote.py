"""`vf.Remote`: the client of an env server, as an executor."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from vfnb.engine.runner import EpisodeRunner, Executor, Notify, PreparedRun, fill
from vfnb.engine.settings import env_differences
from vfnb.models.address import public_url
from vfnb.models.journal import SlotJournal
from vfnb.models.model import spec_of
from vfnb.records.config import merge_sampling
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, EndpointError, EnvError, VfnbError, capture_error, describe
from vfnb.records.replies import JournalEntry, as_json, read_entry
from vfnb.records.task_data import to_json
from vfnb.rollout.rescoring import survives_saving
from vfnb.serving.protocol import (
    Assembly,
    BrokenStream,
    Delta,
    Keys,
    Row,
    check_installed,
    checked_address,
    keys_for,
    new_socket,
    pack,
    unpack,
    unpack_delta,
    zmq,
    zmq_asyncio,
)
from vfnb.serving.server_worker import describe_env, has_url, options_of
from vfnb.store.journal import spent_on
from vfnb.support.concurrency import wait
from vfnb.tasks.selection import AnyTask

CONNECT_SECONDS = 10.0
_SILENCE_MILLISECONDS = 60_000
_GOODBYE_MILLISECONDS = 200

# A stopping run waits only so long for its episodes.
_LAST_WORD_SECONDS = 0.25
_WAY_ON = "Finished episodes are saved; a resume makes the rest."


class ServerLost(VfnbError, ConnectionError):
    """The connection to an env server is lost, so what was in flight will get no answer."""


class Connection:
    """A connection to an env server, which any number of requests on one loop share. `connect` makes one."""

    def __init__(self, address: str, socket: Any, events: Any) -> None:
        self._address, self._socket, self._events = address, socket, events
        self._inboxes: dict[bytes, asyncio.Queue[list[bytes] | None]] = {}
        """The frames for each open request. None says that the connection has ended."""
        self.receiver = asyncio.create_task(self._receive())

    async def ask(
        self,
        method: str,
        payload: Row,
        on_delta: Callable[[Delta], None] | None = None,
        request_id: str | None = None,
        journal: SlotJournal | None = None,
    ) -> Row:
        """The reply, successful or not. A run that is given up is cancelled there, and `on_delta` hears no more."""
        request_id = request_id or uuid.uuid4().hex
        inbox = self._inboxes[request_id.encode()] = asyncio.Queue()
        self._send(request_id, method, payload)
        try:
            while not (self.receiver.done() and inbox.empty()):
                frames = await inbox.get()
                if frames is not None and (reply := _take(frames, on_delta, journal)) is not None:
                    return reply
            raise ServerLost(f"The connection to the env server at {self._address} was lost. {_WAY_ON}")
        except BaseException:
            self.cancel(request_id)
            raise
        finally:
            del self._inboxes[request_id.encode()]

    def cancel(self, request_id: str) -> None:
        self._send(uuid.uuid4().hex, "cancel", {"request_id": request_id})

    def _send(self, request_id: str, method: str, payload: Row) -> None:
        if not (self.receiver.done() or self._socket.closed):
            self._socket.send_multipart([request_id.encode(), method.encode(), pack(payload)], zmq.NOBLOCK).result()

    async def _receive(self) -> None:
        """Until the server hangs up. ZeroMQ would connect again, to one that knows none of our requests."""
        poller = zmq_asyncio.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._events, zmq.POLLIN)
        try:
            while self._socket in dict(await poller.poll()):
                while self._socket.get(zmq.EVENTS) & zmq.POLLIN:
                    request_id, *frames = await self._socket.recv_multipart()
                    if request_id in self._inboxes:
                        self._inboxes[request_id].put_nowait(frames)
        finally:
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)


def _take(frames: list[bytes], on_delta: Callable[[Delta], None] | None, journal: SlotJournal | None) -> Row | None:
    """Hand on a delta, or return a reply. A bad frame fails its own request, which would otherwise have a gap."""
    try:
        kind, data = frames
        if kind == b"journal" and journal:
            journal.absorb(read_entry(data))
            return None
        payload = dict({b"delta": unpack_delta, b"reply": unpack}[kind](data))
        if kind == b"delta" and on_delta:
            on_delta(payload)
    except Exception as error:
        raise BrokenStream(describe(error)) from None
    return payload if kind == b"reply" else None


@contextlib.asynccontextmanager
async def connect(address: str, keys: Keys | None = None) -> AsyncIterator[Connection]:
    from zmq.utils.monitor import parse_monitor_message

    with zmq_asyncio.Context() as context, contextlib.ExitStack() as stack:
        socket = new_socket(context, zmq.DEALER, address)
        # Long enough for the last cancels to leave.
        stack.callback(socket.close, _GOODBYE_MILLISECONDS)
        # ZeroMQ's own thread answers these, however busy the server is.
        socket.heartbeat_ivl, socket.heartbeat_timeout = _SILENCE_MILLISECONDS // 6, _SILENCE_MILLISECONDS
        if keys:
            socket.curve_serverkey = keys.server_public
            socket.curve_publickey, socket.curve_secretkey = keys.client_public, keys.client_secret
        events = stack.enter_context(socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED))
        # Before `events` closes: ZeroMQ blocks for ever on an event that has nobody to go to.
        stack.callback(socket.disable_monitor)
        try:
            socket.connect(address)
            event = await asyncio.wait_for(events.recv_multipart(), CONNECT_SECONDS)
        except (TimeoutError, zmq.ZMQError):
            raise ConfigError(f"No env server answers at {address}. Start one with vfnb serve.") from None
        if parse_monitor_message(event)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            fix = "Give both ends the same secret, or none" if keys else "If it has a secret, pass secret_var="
            raise ConfigError(f"The server at {address} refused the connection. {fix}.")
        connection = Connection(address, socket, events)
        stack.callback(connection.receiver.cancel)
        yield connection


class Remote(Executor):
    """An executor whose episodes an env server makes, to be saved here. See `Env.serve` and `vfnb serve`.

    The server must have the same Env, or the run is refused. It calls the model with its own key; yours is not sent.

    >>> await env.run(model, executor=vf.Remote("tcp://127.0.0.1:5000"))

    Args:
        secret_var: The variable that holds the server's secret. Any address but loopback needs one.
    """

    def __init__(self, address: str = "tcp://127.0.0.1:5000", *, secret_var: str | None = None) -> None:
        check_installed()
        self._address = checked_address(address)[0]
        self._keys = keys_for(address, secret_var)

    def _runner(self, prepared: PreparedRun) -> EpisodeRunner:
        runner = _RemoteRunner(self._address, self._keys, prepared)
        wait(runner.check())
        return runner

    def __repr__(self) -> str:
        return f"Remote({self._address!r})"


class _RemoteRunner(EpisodeRunner):
    """The episode runner that asks an env server, once it has checked that the server has the same Env."""

    def __init__(self, address: str, keys: Keys | None, prepared: PreparedRun) -> None:
        self._address, self._keys, self._prepared = address, keys, prepared
        context, model = prepared.context, prepared.model
        sampling = merge_sampling(model.sampling, prepared.sampling)
        url = public_url(spec_of(model).address.url()) if has_url(model) else None
        self._request = {"client": {"base_url": url}, "model": model.name, "sampling": sampling}
        self._extras = {"model": options_of(model), "retries": prepared.retries.model_dump(exclude_unset=True)}
        samples = {context.setups.of(task): task for task in prepared.plan.tasks}
        self._expected = {setup: (task, describe_env(context.env_spec, task, model)) for setup, task in samples.items()}

    async def check(self) -> None:
        async with connect(self._address, self._keys) as connection:
            await self._compare(connection)

    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        self._notify = notify
        self._connection = await stack.enter_async_context(connect(self._address, self._keys))
        # Again, on the connection that makes the episodes: the server may have been started anew since.
        await self._compare(self._connection)

    async def play(self, task: AnyTask, journal: SlotJournal) -> None:
        episode, assembly, request_id, request = journal.episode, Assembly(), uuid.uuid4().hex, self._request_for(task)
        request["vfnb"]["journal"] = as_json(JournalEntry(journal.spent, list(journal.saved)))

        def show(delta: Delta) -> None:
            assembly.apply(delta)
            # A trace that has ended within one tick is not worth building twice.
            if not ("open" in delta and delta.get("set", {}).get("is_completed")):
                episode.traces = assembly.live_traces()

        # What the deltas have shown is not the whole record, so a stop must not save it.
        episode.flow_is_running = True
        asking = asyncio.ensure_future(self._connection.ask("run", request, show, request_id, journal))
        try:
            self._settle(task, episode, assembly, await asyncio.shield(asking))
        except asyncio.CancelledError:
            # A whole transcript is paid for, and comes with the answer to the cancel.
            self._connection.cancel(request_id)
            with contextlib.suppress(VfnbError, BrokenStream, TimeoutError):
                if (reply := await asyncio.wait_for(asking, _LAST_WORD_SECONDS)).get("head"):
                    self._settle(task, episode, assembly, reply)
            raise
        except BrokenStream as error:
            _fail(episode, f"its stream from the env server broke: {error}")
        if not episode.traces:
            journal.adopt()

    def _request_for(self, task: AnyTask) -> Row:
        extras = self._extras | {"is_exact": survives_saving(task, None)}
        return self._request | {"task_data": to_json(task.data), "vfnb": extras}

    async def _compare(self, connection: Connection) -> None:
        for task, expected in self._expected.values():
            reply = await connection.ask("describe", self._request_for(task))
            if "unknown method" in str(reply.get("error")):
                raise ConfigError(
                    f"The server at {self._address} is not vfnb's, so it cannot say which code gives its scores. "
                    "Serve the environment with vfnb serve."
                )
            theirs = self._accepted(task, reply)["settings"]
            if lines := _differences(expected, theirs):
                listed = "".join(f"\n  {line}" for line in lines)
                raise ConfigError(
                    f"The server at {self._address} has another Env than this one. From this one to the server's:"
                    f"{listed}\nStart the server again with the same code and settings."
                )

    def _accepted(self, task: AnyTask, reply: Row) -> Row:
        if not reply["success"] and not reply.get("head"):
            raise ConfigError(f"The server at {self._address} refused task {task.data.idx}: {reply['error']}")
        return reply

    def _settle(self, task: AnyTask, episode: Episode, assembly: Assembly, reply: Row) -> None:
        if reply.get("crashed"):
            _fail(episode, reply["error"])
            return
        if reply.get("is_stopping"):
            raise ServerLost(f"The env server at {self._address} was stopped. {_WAY_ON}")
        row, about = assembly.finish(self._accepted(task, reply)), reply["vfnb"]
        self._check_scorer(task, row)
        fill(episode, Episode.model_validate(row))
        episode.spent = spent_on(episode)  # A server of the first release counts nothing.
        for text in about["warnings"]:
            self._notify(text)
        if about["fatal"]:
            self.fatal = self.fatal or EndpointError(*about["fatal"])

    def _check_scorer(self, task: AnyTask, row: Row) -> None:
        """Each worker has its own copy of the code, so each episode's scores show where they came from."""
        settings = self._expected[self._prepared.context.setups.of(task)][1]["env"]
        own = (trace for trace in row["traces"] if "origin" not in trace["task"] and "graded_by" not in trace["info"])
        versions = {(key, run["version"]) for trace in own for key, run in trace["signals"].items()}
        known = settings["signals"]
        other = [key for key, version in versions if version and key in known and known[key]["version"] != version]
        if row["task"]["hash"] != task.hash or row["task"]["type"] != type(task).__name__:
            other.append("task")
        if row.get("finalized") not in (None, settings["finalize"]):
            other.append("flow's finalize")
        if other:
            raise ConfigError(
                f"The server at {self._address} made task {task.data.idx}'s episode with another version of the "
                f"{other[0].replace('/', ' ', 1)}, so it was not saved. Start the server again with the same code."
            )


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    lines = env_differences(ours, theirs)
    if ours["python"] != theirs["python"]:
        return [f"its code cannot be compared: this is Python {ours['python']}, and it has {theirs['python']}"]
    if ours["client"].get("kind") != "endpoint" and ours["client"] != theirs["client"]:
        lines.append(f"its model {theirs['model']} is another of that name")
    elif ours["function"] != theirs.get("function"):
        lines.append(f"the function of the model {theirs['model']}, or something that it reads, changed")
    for role, digest in ours["role_functions"].items():
        if digest != theirs.get("role_functions", {}).get(role):
            lines.append(f"the function of role {role}'s model, or something that it reads, changed")
    return lines or [f"the {key} differ" for key in ("tools", "headline") if ours["env"][key] != theirs["env"][key]]


def _fail(episode: Episode, reason: str) -> None:
    episode.traces, episode.flow_is_running = [], False
    episode.errors.append(capture_error(EnvError(reason), EnvError, stage="flow"))
