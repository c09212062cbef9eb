"""Reads a role's table and an endpoint's, which may use verifiers' keys."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vfnb.agents.role import Role
from vfnb.loading.tables import as_table, converted, from_text, refuse_unknown, without_nulls
from vfnb.models.model import Model
from vfnb.records.config import RetryConfig, as_config
from vfnb.records.errors import ConfigError
from vfnb.runtimes.config import RuntimeConfig

EVERY_ROLE = "*"
"""In an `env` table, settings that are laid over each role's."""

_HOSTED_KEY = "PRIME_API_KEY"
_CLIENT_KEYS = ("base_url", "api_key_var", "headers", "headers_from_env", "timeout", "type")
_IDLE_IN_HARNESS = ("env", "forward_env", "mcp_header_env", "disabled_tools", "skills", "search")
_LISTS = ("allow", "block", "mounts", "forward_env", "disabled_tools", "skills", "command")


def role_from(value: Any, label: str) -> Role:
    if isinstance(value, Role | Model):
        return value if isinstance(value, Role) else Role(model=value)
    table = without_nulls(value, label)
    refuse_unknown(table, [*Role.model_fields, "client", "deployment", "network_notice"], label)
    table.update(_sandbox(table, label))
    dialect = "auto"
    if isinstance(table.get("harness"), Mapping):
        harness = _with_lists(without_nulls(table["harness"], f"{label}.harness"))
        dialect = harness.pop("dialect", dialect)
        # verifiers saves these empty where nobody set them.
        table["harness"] = {key: item for key, item in harness.items() if item or key not in _IDLE_IN_HARNESS}
    if "client" in table:
        table["model"] = model_from(table.get("model"), table.pop("client"), f"{label}.client", dialect)
    elif dialect not in ("auto", "chat_completions"):
        raise ConfigError(f"{label}.harness.dialect: set the dialect on the model, or give this role a client.")
    elif isinstance(table.get("model"), str):
        table["model_name"] = table.pop("model")
    if "retries" in table:
        table["retries"] = retries_from(table["retries"], f"{label}.retries")
    if "timeout" in table:
        table["timeout"] = without_nulls(table["timeout"], f"{label}.timeout")
    if "sampling" in table:
        table["sampling"] = sampling_from(table["sampling"], f"{label}.sampling")
    return as_config(Role, from_text(Role, table), label)


def _sandbox(table: dict[str, Any], label: str) -> dict[str, Any]:
    """Takes verifiers' keys about the sandbox out of the table, and gives ours."""
    if converted(table.pop("network_notice", True), bool, f"{label}.network_notice") is not True:
        raise ConfigError(f"{label}.network_notice cannot be switched off. Leave it out.")
    deployment = without_nulls(table.pop("deployment", None), f"{label}.deployment")
    refuse_unknown(deployment, ["mode", "trust_compose"], f"{label}.deployment")
    if deployment.pop("mode", "colocated") != "colocated":
        raise ConfigError(f"{label}.deployment.mode can only be 'colocated'.")
    for key in ("runtime", "scoring"):
        if isinstance(table.get(key), Mapping) and (settings := without_nulls(table.pop(key), f"{label}.{key}")):
            deployment[key] = settings
    if "runtime" in deployment:
        deployment["runtime"] = runtime_from(deployment["runtime"], f"{label}.runtime")
    if own := deployment.get("scoring", {}).get("runtime"):
        deployment["scoring"]["runtime"] = runtime_from(own, f"{label}.scoring.runtime")
    return deployment


def runtime_from(value: Any, label: str) -> dict[str, Any]:
    """A runtime's table in our keys."""
    table = _with_lists(without_nulls(value, label))
    path = table.pop("import_path", None)
    if (table.get("type") == "custom") != bool(path):
        raise ConfigError(f'{label}: type = "custom" and import_path, such as "my_module:MyRuntime", go together.')
    if path:
        table["type"] = path
    file, _, name = table["type"].rpartition(":") if isinstance(table.get("type"), str) else ("", "", "")
    if file.endswith(".py"):
        # A run records it, and a resume must find the same from its saved config.
        table["type"] = f"{Path(file).expanduser().resolve()}:{name}"
    # First by itself, since a hosted runtime has keys of its own, and its name is the thing to report.
    as_config(RuntimeConfig, {"type": table.get("type")}, label)
    if isinstance(mounts := table.get("mounts"), Mapping):
        table["mounts"] = [as_table(mount, f"{label}.mounts") | {"target": at} for at, mount in mounts.items()]
    return table


def _with_lists(table: dict[str, Any]) -> dict[str, Any]:
    """A flag with one value gives text."""
    texts = {key: table[key] for key in _LISTS if isinstance(table.get(key), str)}
    read = {key: converted(text, list[Any], key, else_text=True) for key, text in texts.items()}
    return table | {key: [item] if isinstance(item, str) else item for key, item in read.items()}


def sampling_from(value: Any, label: str) -> dict[str, Any]:
    """A server's own keys have no declared type, so text that is JSON counts as that."""
    kinds = {"reasoning_effort": str | None}
    return {
        key: converted(
            item, kinds.get(key, int | float | bool | list[Any] | dict[str, Any] | None), label, else_text=True
        )
        if isinstance(item, str)
        else item
        for key, item in as_table(value, label).items()
    }


def retries_from(value: Any, label: str) -> RetryConfig:
    if isinstance(value, dict):
        # Older releases saved these two, and empty they select nothing.
        value = {key: item for key, item in value.items() if item or key not in ("include", "exclude")}
        value = from_text(RetryConfig, without_nulls(value, label))
    return as_config(RetryConfig, converted(value, int, label) if isinstance(value, str) else value, label)


def model_from(name: Any, client: Any, label: str, dialect: Any = "auto") -> Model:
    """verifiers falls back on its vendor's endpoint. Nothing is sent here to an address that the user did not give."""
    table = without_nulls(client, label)
    if table.get("type", "eval") not in ("eval", "train"):
        raise ConfigError(f'{label}.type may be "eval", a chat endpoint, or "train", and not {table["type"]!r}.')
    is_train = table.get("type") == "train"
    refuse_unknown(table, [*_CLIENT_KEYS, *(["renderer_model_name"] * is_train)], label)
    if not table.get("base_url"):
        raise ConfigError(
            f"{label} needs a base_url, and api_key_var if that takes a key: there is no default endpoint."
        )
    if not name or not isinstance(name, str):
        raise ConfigError(f"{label} needs `model` set too: the name of the model at {label}.base_url.")
    headers = as_table(table.get("headers"), f"{label}.headers")
    if missing := [header for header, text in headers.items() if text is None]:
        raise ConfigError(f"{label}.headers: values are never saved. Give the value of {', '.join(missing)} again.")
    variable = table.get("api_key_var")
    return Model(
        name,
        base_url=table["base_url"],
        api_key_var=None if variable == _HOSTED_KEY and not os.environ.get(variable) else variable,
        headers=headers,
        headers_from_env=as_table(table.get("headers_from_env"), f"{label}.headers_from_env"),
        dialect="vllm_tokens" if is_train else "chat_completions" if dialect == "auto" else dialect,
        tokenizer=table.get("renderer_model_name"),
        **_read_timeout(without_nulls(table.get("timeout"), f"{label}.timeout"), f"{label}.timeout"),
    )


def _read_timeout(table: dict[str, Any], label: str) -> dict[str, Any]:
    for key, seconds in table.items():
        if key != "read" and (key, converted(seconds, float, label)) != ("connect", 30):
            raise ConfigError(f"{label}.{key} is not supported. There is only `read`: seconds of silence.")
    return {"timeout": converted(table["read"], float, f"{label}.read")} if "read" in table else {}
