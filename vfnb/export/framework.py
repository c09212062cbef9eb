"""vfnb's own objects, as the calls that make them."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from vfnb.export import tasksets
from vfnb.export.layout import call, listed, quoted, table
from vfnb.export.objects import with_keywords
from vfnb.export.origins import is_installed_at, is_own
from vfnb.export.portrait import CACHES
from vfnb.export.remarks import Uncarried
from vfnb.models.model import Model, spec_of
from vfnb.rollout.flows.base import Flow, FunctionFlow
from vfnb.rollout.flows.bundled import RankedBestOfN
from vfnb.rollout.harnesses.program import Harness
from vfnb.scoring.judges.builtin import RubricJudge
from vfnb.scoring.judges.judge import Asker
from vfnb.scoring.signal import Signal
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.tools.toolset import Toolset

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_PLAIN_ROUTES = ("", "/", "/mcp", "/mcp/")


def build(writer: "Writer", value: Any, hint: str) -> str | None:
    builders: dict[type, Callable[[Writer, Any], str | None]] = {
        Signal: _signal,
        Model: _model,
        MCPServer: _server,
        Asker: _judge,
        Flow: _flow,
        Toolset: _configured,
        Harness: _configured,
        Task: tasksets.task,
        Taskset: tasksets.taskset,
    }
    return next((builder(writer, value) for kind, builder in builders.items() if isinstance(value, kind)), None)


def listed_signal(writer: "Writer", signal: Signal) -> str:
    """In an Env's list, where a bare function will do."""
    is_bare = signal.settings() == Signal(signal.function, signal.kind).settings()
    if is_bare and not _decorated_twin(writer, signal):
        return writer.expression(signal.function, signal.name)
    return writer.expression(signal, signal.name)


def _decorated_twin(writer: "Writer", signal: Signal) -> Signal | None:
    """What `@vf.reward` made of the same function."""
    function = signal.function
    twin = getattr(function, "__globals__", {}).get(getattr(function, "__name__", ""))
    is_twin = isinstance(twin, Signal) and twin.function is function and writer.definitions.keeps_decorators
    return twin if is_twin else None


def _signal(writer: "Writer", signal: Signal) -> str:
    twin = _decorated_twin(writer, signal)
    name = twin and twin is not signal and writer.definitions.decorated(twin)
    base = twin.settings() if twin and name else Signal(signal.function, signal.kind).settings()
    chosen = {key: value for key, value in signal.settings().items() if value != base[key]}
    # A reward that is listed as a metric keeps its weight, which vf.metric does not take.
    maker = "reward" if "weight" in chosen else signal.kind
    function = name or writer.expression(signal.function, signal.name)
    return with_keywords(writer, f"{writer.imported('vfnb')}.{maker}", chosen, function)


def _changed(function: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """Those that the function takes, and that are not its defaults."""
    parameters = inspect.signature(function).parameters
    return {name: values[name] for name, item in parameters.items() if name in values and values[name] != item.default}


def _model(writer: "Writer", model: Model) -> str:
    spec = spec_of(model)
    kind, sampling = writer.expression(type(model)), model.sampling or None
    if spec.kind == "function":
        named = {"name": model.name} if spec.named else {}
        return with_keywords(writer, f"{kind}.from_function", named, writer.expression(spec.function, "reply"))
    if spec.kind == "transformers":
        cause = Uncarried("its weights are in memory. Serve them, and name the server.")
        return writer.placeholder(f"The model {model.name}", cause)
    if spec.kind == "local":
        writer.extras.add("local")
        if os.path.isdir(model.name):
            writer.remarks.problem(f"The model in {model.name} was not copied. Name one on the Hugging Face hub.")
        settings = _changed(Model.local, {"sampling": sampling, "tokens": spec.tokens})
        return with_keywords(writer, f"{kind}.local", settings, quoted(model.name))
    address, owner = spec.address, f"the model {model.name}"
    if address.dialect == "vllm_tokens":
        writer.extras.add("local")
        if os.path.isdir(folder := spec.tokenizer or model.name):
            writer.remarks.problem(f"The tokenizer in {folder} was not copied. Name one on the Hugging Face hub.")
    variable = address.api_key_var
    if address.api_key is not None:
        variable = writer.keys.variable(address.api_key, "api_key", f"the key for {owner}")
    headers = {
        name: writer.keys.variable(value, name, f"the {name} header for {owner}")
        for name, value in address.headers.items()
    }
    if variable is None and address.base_url is None and spec.client is None:
        writer.keys.purposes.setdefault(address.vendor.key_variable, f"the key for {owner}")
        if os.environ.get(address.vendor.url_variable):
            writer.keys.purposes.setdefault(address.vendor.url_variable, f"where {owner} is served")
    for name in filter(None, [variable, *address.headers_from_env.values()]):
        writer.keys.purposes.setdefault(name, f"a key or header for {owner}")
    values = {
        "api_key_var": variable,
        "headers_from_env": headers | dict(address.headers_from_env) or None,
        "sampling": sampling,
        "client": spec.client,
        "dialect": address.dialect,
        "stream": spec.stream,
        "timeout": spec.timeout,
        "retries": spec.retries if spec.retries.model_fields_set else None,
        "requests_per_minute": spec.pace and round(60 / spec.pace.interval, 9),
        "prices": spec.prices,
        "tokens": spec.tokens,
        "tokenizer": spec.tokenizer,
    }
    place = {"base_url": _url(writer, address.base_url, "base_url", owner)} if address.base_url else {}
    return call(kind, quoted(model.name), named=place | writer.arguments(_changed(Model, values)))


def _url(writer: "Writer", url: str, label: str, owner: str, *, is_private: bool = False) -> str:
    parts = urlsplit(url)
    if is_private or parts.query or "@" in parts.netloc:
        return writer.from_variable(url, label, f"the URL of {owner}, which may hold a key")
    return quoted(url)


def _server(writer: "Writer", server: MCPServer) -> str:
    writer.extras.add("mcp")
    owner = f"the MCP server {mcp_spec_of(server).label}"
    if server.url:
        target = _url(writer, server.url, "mcp_url", owner, is_private=urlsplit(server.url).path not in _PLAIN_ROUTES)
    else:
        words = zip(["", *mcp_spec_of(server).command], mcp_spec_of(server).command, strict=False)
        target = listed("[", (_word(writer, server, before, word) for before, word in words), "]")
    values = {
        "tools": mcp_spec_of(server).only,
        "prefix": mcp_spec_of(server).prefix,
        "shared": mcp_spec_of(server).shared,
    }
    named = writer.arguments(_changed(MCPServer, values | {"start_timeout": mcp_spec_of(server).start_timeout}))
    for argument, held in (("headers", mcp_spec_of(server).headers), ("env", mcp_spec_of(server).env)):
        texts = {key: writer.from_variable(item, key, f"{key} for {owner}") for key, item in held.items()}
        named |= {argument: table(texts)} if texts else {}
    if mcp_spec_of(server).cwd is not None:
        named["cwd"] = writer.expression(mcp_spec_of(server).cwd)
        writer.remarks.problem(
            f"The working folder of {owner}, {mcp_spec_of(server).cwd}, was not copied. Leave cwd= out."
        )
    return call(writer.expression(type(server)), target, named=named)


def _word(writer: "Writer", server: MCPServer, before: str, word: str) -> str:
    """One of a command's."""
    flag, _, value = word.partition("=") if "=" in word else (before, "", word)
    if flag.startswith("-") and re.search(r"key|token|secret|pass|auth", flag) and not value.startswith("-"):
        return writer.from_variable(word, flag, f"an argument of the MCP server {mcp_spec_of(server).label}")
    if word == sys.executable:
        return f"{writer.imported('sys')}.executable"
    if word.endswith(".py") and os.path.isfile(word) and not is_installed_at(os.path.abspath(word)):
        writer.contents.moved[word] = writer.helpers.script(Path(word).resolve())
    elif not before or not writer.contents.carry(word):
        if not before and not Path(word).name.startswith("python"):
            writer.remarks.note(f"The program {word} has to be installed wherever the package runs.")
        if before == "-m":
            writer.remarks.note(f"The module {word} has to be installed wherever the package runs.")
        return quoted(word)
    return f"{writer.support('packaged')}({quoted(writer.contents.moved[word])})"


def _own_sampling(judge: Asker) -> dict[str, Any] | None:
    under = judge.model.sampling
    over = {key: value for key, value in judge.sampling.items() if under.get(key) != value}
    return over | dict.fromkeys(under.keys() - judge.sampling.keys()) or None


def _judge(writer: "Writer", judge: Any) -> str | None:
    kind = type(judge)
    if is_own(kind.__init__):
        return None
    values = vars(judge) | {"name": judge.__name__, "sampling": _own_sampling(judge)}
    if values.get("grades") == {"C": 1, "I": 0}:
        values["grades"] = None
    if isinstance(judge, RubricJudge):
        values["view"] = "transcript" if "transcript" in judge._fields() else "reply"
    chosen = _changed(kind, values)
    return with_keywords(writer, writer.expression(kind), chosen, writer.expression(chosen.pop("model"), "judge_model"))


def _flow(writer: "Writer", flow: Flow) -> str | None:
    kind = type(flow)
    if isinstance(flow, FunctionFlow):
        named = ({"headline": flow.headline} if flow.headline else {}) | flow.roles
        return with_keywords(
            writer, f"{writer.imported('vfnb')}.Flow.from_function", named, writer.expression(flow._function)
        )
    if is_own(kind.__init__):
        return None
    values = dict(vars(flow))
    if isinstance(flow, RankedBestOfN):
        judge = flow.judge
        values |= {"judge": judge.model, "criterion": judge.criterion, "judge_sampling": _own_sampling(judge)}
        del values["threshold"]
    parameters = inspect.signature(kind).parameters
    settings = {name: value for name, value in values.items() if name not in parameters}
    if not all(hasattr(kind, name) and name[0] != "_" for name in settings):
        return None
    return with_keywords(writer, writer.expression(kind), _changed(kind, values) | settings)


def _configured(writer: "Writer", value: Toolset[Any, Any] | Harness[Any]) -> str | None:
    kind = type(value)
    if kind.__init__ in (Toolset.__init__, Harness.__init__) and vars(value).keys() - CACHES == {"config"}:
        has_settings = value.config.model_fields_set
        return call(writer.expression(kind), *([writer.expression(value.config, "config")] if has_settings else []))
    return None
