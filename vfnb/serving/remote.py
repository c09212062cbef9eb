"""The executor that has an env server make a run's episodes."""

import asyncio
import contextlib
import uuid
from typing import Any

from vfnb.agents.rescoring import survives_saving
from vfnb.engine.crew import EpisodeRunner, Executor, Notify, Order, fill
from vfnb.engine.settings import env_differences
from vfnb.models.http.address import public_url
from vfnb.records.config import merge_sampling
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, EndpointError, EnvError, VfnbError, capture_error
from vfnb.records.task_data import to_json
from vfnb.serving.client import Connection, ServerLost
from vfnb.serving.deltas import Assembly, BrokenStream, Delta, Row
from vfnb.serving.guards import has_url, options_of
from vfnb.serving.protocol import Keys, check_installed, checked_address, keys_for
from vfnb.serving.server_worker import describe_env
from vfnb.support.loops import wait
from vfnb.tasks.selection import AnyTask

# A stopping run waits only so long for its episodes.
_LAST_WORD_SECONDS = 0.25


class Remote(Executor):
    """An executor: an env server makes the episodes, and they are saved here. See `Env.serve` and `vfnb serve`.

    The server must have the same Env, or the run is refused. It calls the model with its own key; yours is not sent.

    >>> await env.run(model, executor=vf.Remote("tcp://127.0.0.1:5000"))

    Args:
        secret_var: The variable that holds the server's secret. Any address but loopback needs one.
    """

    def __init__(self, address: str = "tcp://127.0.0.1:5000", *, secret_var: str | None = None) -> None:
        check_installed()
        self._address, self._secret_var = checked_address(address)[0], secret_var
        keys_for(address, secret_var)

    def _runner(self, order: Order) -> EpisodeRunner:
        runner = _RemoteCrew(self._address, keys_for(self._address, self._secret_var), order)
        wait(runner.check())
        return runner

    def __repr__(self) -> str:
        return f"Remote({self._address!r})"


class _RemoteCrew(EpisodeRunner):
    def __init__(self, address: str, keys: Keys | None, order: Order) -> None:
        self._address, self._keys, self._order = address, keys, order
        context, model = order.context, order.model
        self._sampling = merge_sampling(model.sampling, order.sampling)
        url = public_url(model._address.url()) if has_url(model) else None
        self._request = {"client": {"base_url": url}, "model": model.name, "sampling": self._sampling}
        self._extras = {"model": options_of(model), "retries": order.retries.model_dump(exclude_unset=True)}
        # Taken now, since a resume adds marks of its own to the signals' versions.
        samples = {context.setups.of(task): task for task in order.plan.tasks}
        self._expected = {
            task_setup: (task, describe_env(context, task_setup, model)) for task_setup, task in samples.items()
        }

    async def check(self) -> None:
        async with Connection(self._address, self._keys) as connection:
            await self._compare(connection)

    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        self._notify = notify
        self._connection = await stack.enter_async_context(Connection(self._address, self._keys))
        # Again, on the connection that makes the episodes: the server may have been started anew since.
        await self._compare(self._connection)

    async def play(self, task: AnyTask, episode: Episode) -> None:
        assembly, request_id = Assembly(), uuid.uuid4().hex

        def show(delta: Delta) -> None:
            assembly.apply(delta)
            # A trace that has ended within one tick is not worth building twice.
            if not ("open" in delta and delta.get("set", {}).get("is_completed")):
                episode.traces = assembly.live_traces()

        # What the deltas have shown is not the whole record, so a stop must not save it.
        episode.flow_is_running = True
        asking = asyncio.ensure_future(self._connection.ask("run", self._request_for(task), show, request_id))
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
        except ServerLost as error:
            raise ServerLost(f"{error} Finished episodes are saved; a resume makes the rest.") from None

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
            raise ServerLost(f"The env server at {self._address} was stopped.")
        row, about = assembly.finish(self._accepted(task, reply)), reply["vfnb"]
        self._check_scorer(task, row)
        fill(episode, Episode.model_validate(row))
        for text in about["warnings"]:
            self._notify(text)
        if about["fatal"]:
            self.fatal = self.fatal or EndpointError(*about["fatal"])

    def _check_scorer(self, task: AnyTask, row: Row) -> None:
        """Each worker has its own copy of the code, so each episode's scores show where they came from."""
        settings = self._expected[self._order.context.setups.of(task)][1]["env"]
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
