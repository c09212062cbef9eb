"""The model APIs, one to a module: its `Client` calls an endpoint, and its `Server` answers programs in the proxy.

To add one, write a module with those two classes (see `base`) and put the module's name in `ApiName`.
"""

import importlib
from typing import Literal, cast, get_args

from vfnb.models.dialects.base import DialectClient, DialectServer

ApiName = Literal["chat_completions", "responses", "anthropic_messages"]
DialectName = Literal[ApiName, "vllm_tokens"]
"""`vllm_tokens` carries token ids in place of messages, so it has a backend of its own, in `models.tokens`."""


def client_class(name: str) -> type[DialectClient]:
    return cast(type[DialectClient], importlib.import_module(f"{__name__}.{name}").Client)


def servers_by_route() -> dict[str, DialectServer]:
    servers = [importlib.import_module(f"{__name__}.{name}").Server() for name in get_args(ApiName)]
    return {route: server for server in servers for route in server.routes}
