"""`vfnb serve`, which makes episodes on request."""

import logging
import time
from collections.abc import Sequence

from pydantic import Field

from vfnb.cli.console import say
from vfnb.cli.keys import ClientKeys, checked
from vfnb.cli.sources import Sources, Table
from vfnb.loading import load_config
from vfnb.loading.settings import as_table
from vfnb.models.model import Model, describe_model
from vfnb.records.config import BaseConfig
from vfnb.records.errors import ConfigError
from vfnb.serving.server import log
from vfnb.support.concurrency import HEARTBEAT_SECONDS


class ServeKeys(BaseConfig):
    """The keys of `vfnb serve`."""

    env: Table = Field(default_factory=dict)
    address: str = "tcp://127.0.0.1:5000"
    secret_var: str | None = None
    model: str | None = None
    client: ClientKeys = ClientKeys()
    allow: str | list[str] = Field(default_factory=list)
    workers: int | None = Field(default=None, ge=1)
    max_workers: int | None = Field(default=None, ge=1)
    multiplex: int = Field(default=128, ge=1)
    max_concurrent: int | None = Field(default=None, ge=1)
    verbose: bool = False


def serve_command(arguments: Sequence[str]) -> int:
    sources = Sources.read(arguments)
    sources.require(["env"])
    # An eval's config names the environment and the endpoint too. The rest of it is for each request to say.
    for layer in (*sources.files, sources.saved.table if sources.saved else {}):
        for key in ("max_concurrent", "push", "run"):
            layer.pop(key, None)
    for layer in (*sources.files, sources.flags):
        _lift_serve_table(layer)
    keys = checked(ServeKeys, sources.table(), sources.flags)
    models, env = _models(keys), load_config(keys.env)
    if keys.verbose:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    with env.serve(
        *models,
        address=keys.address,
        secret_var=keys.secret_var,
        workers=keys.workers,
        max_workers=keys.max_workers,
        multiplex=keys.multiplex,
        concurrency=keys.max_concurrent,
    ) as server:
        allowed = ", ".join(describe_model(model).get("base_url") or model.name for model in models)
        say(f"Requests may use {allowed or 'endpoints on loopback, with no key'}. Ctrl-C stops the server.")
        print(f"Serving {env.name} at {server.address}", flush=True)
        while server._thread.is_alive():
            time.sleep(HEARTBEAT_SECONDS)
    return 1


def _lift_serve_table(layer: Table) -> None:
    """Move the keys that verifiers keeps under `serve` and `serve.pool` to the top."""
    serve = as_table(layer.pop("serve", None) or None, "serve")
    pool = as_table(serve.pop("pool", None) or None, "serve.pool")
    if pool.pop("type", None) == "static" or "num_workers" in pool:
        pool["workers"] = pool.pop("num_workers", 4)
    layer |= {key: value for key, value in (serve | pool).items() if value is not None and key not in layer}


def _models(keys: ServeKeys) -> list[Model]:
    client = keys.client
    if client.type == "local":
        if keys.allow:
            raise ConfigError("--local serves one model on this machine, so it takes no --allow.")
        return [client.model(keys.model)]
    more = keys.allow.split(",") if isinstance(keys.allow, str) else keys.allow
    urls = [url for url in (client.base_url, *more) if url]
    if not urls and (client.api_key_var or client.headers or client.headers_from_env):
        raise ConfigError("A key variable or header needs --client.base-url, to say where it may be sent.")
    # A request names its own model, so at an endpoint the name only allows a tokenizer.
    name = client.renderer_model_name or keys.model or "any"
    # Each request says whether it wants the chat route or the token route.
    return [client.model_copy(update={"base_url": url, "type": "eval"}).model(name) for url in urls]
