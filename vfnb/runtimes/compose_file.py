"""A task's Compose file: where it is, what it may say, and the changes that make it one rollout's."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from vfnb.records.errors import ConfigError
from vfnb.runtimes.backends.docker import DEFAULT_IMAGE
from vfnb.runtimes.config import DEFAULT_MEMORY, DEFAULT_PROCESSES, GIGABYTE, RuntimeConfig

# An internal network still reaches this machine at the bridge's address, unless the bridge has none.
_NO_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}
_LIMITS = {"memory": "mem_limit", "cpus": "cpus", "pids": "pids_limit"}

Model = dict[str, Any]


@dataclass(frozen=True)
class ComposeSpec:
    """Containers from a Compose file, started for each attempt. `Task.deployment_spec` can give one.

    >>> ComposeSpec("tasks/shop", file="compose.yaml", workspace="main")

    Whatever gives a container power over this machine is refused without `agent={"trust_compose": True}`.
    """

    directory: str | os.PathLike[str]
    """The task's folder. A file that is not trusted can read nothing outside it."""
    file: str | os.PathLike[str] = "environment/docker-compose.yaml"
    """Relative to `directory`."""
    workspace: str = "main"
    """The service in which the agent works."""
    ready_timeout: float = 120
    """Seconds for the health checks to pass, once the containers have started."""

    def __post_init__(self) -> None:
        if not all(isinstance(path, str | os.PathLike) for path in (self.directory, self.file)):
            raise ConfigError("A ComposeSpec's directory and file are paths.")
        if not (isinstance(self.ready_timeout, int | float) and self.ready_timeout > 0):
            raise ConfigError(f"A ComposeSpec's ready_timeout is seconds above 0, not {self.ready_timeout!r}.")


def fit_workspace(service: Model, config: RuntimeConfig, folder: Path) -> None:
    """Give the agent's service an image and a command that keeps it running. `folder` holds the Compose file."""
    if config.image:
        service.pop("build", None)
        service["image"] = _literal(config.image)
    elif not (service.get("image") or service.get("build")):
        has_recipe = (folder / "Dockerfile").is_file()
        service |= {"build": {"context": _literal(str(folder))}} if has_recipe else {"image": DEFAULT_IMAGE}
    if not (service.get("command") or service.get("entrypoint")):
        service["command"] = ["tail", "-f", "/dev/null"]
    # Only the first process outlives the ending of the agent's, so it has to be the one that holds the container.
    service["init"] = False


def apply_limits(model: Model, workspace: str, config: RuntimeConfig, *, is_trusted: bool) -> None:
    for service in model["services"].values():
        # Compose refuses a limit that is given in both of its spellings.
        limits = ((service.get("deploy") or {}).get("resources") or {}).pop("limits", None) or {}
        service |= {ours: limits[theirs] for theirs, ours in _LIMITS.items() if theirs in limits}
        service.setdefault("mem_limit", int(DEFAULT_MEMORY * GIGABYTE))
        service.setdefault("pids_limit", DEFAULT_PROCESSES)
        if not is_trusted:
            service["security_opt"] = ["no-new-privileges:true"]
            service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
        _keep_the_right_to_kill(service)
    service = model["services"][workspace]
    asked = {"mem_limit": int((config.memory or 0) * GIGABYTE), "cpus": config.cpu, "pids_limit": config.max_processes}
    service |= {name: value for name, value in asked.items() if value}
    for each in model["services"].values():
        each.setdefault("memswap_limit", each["mem_limit"])  # Or else it could swap as much again.
    for mount in config.mounts:
        paths = {"source": _literal(mount.source), "target": _literal(mount.target)}
        service.setdefault("volumes", []).append({"type": "bind", **paths, "read_only": mount.read_only})


def _keep_the_right_to_kill(service: Model) -> None:
    """Timeouts and `kill_processes` signal as root, who needs it to reach another user's processes."""
    dropped = {name: name.upper().removeprefix("CAP_") for name in service.get("cap_drop", ())}
    service["cap_drop"] = [name for name, plain in dropped.items() if plain != "KILL"]
    if "ALL" in dropped.values():
        service["cap_add"] = sorted({*service.get("cap_add", ()), "KILL"})


def way_out(model: Model) -> str | None:
    """A setting by which a container keeps a network that is not the project's to close."""
    for name, service in _tables(model, "services"):
        if _joins_outside(service):
            return f"services.{name}.network_mode"
    for name, network in _tables(model, "networks"):
        if network.get("external") or network.get("driver", "bridge") != "bridge":
            return f"networks.{name}"
    return None


def split_networks(model: Model, project: str) -> dict[str, str]:
    """Make the file's networks internal, and give each service that had a way out a network for that alone.

    With a shared one, services would talk over it, and closing it would cut their connections to each other.
    Returns the new networks' names by service.
    """
    networks = model["networks"] = {name: network or {} for name, network in (model.get("networks") or {}).items()}
    was_open = {name for name, network in networks.items() if not network.get("internal")}
    for network in networks.values():
        network |= {"internal": True, "driver_opts": (network.get("driver_opts") or {}) | _NO_ADDRESS}
    exits = {}
    for name, service in model["services"].items():
        if was_open & set(service.get("networks") or ()):
            if (key := f"vfnb-out-{name}") in networks:
                raise ConfigError(f"The Compose file cannot name a network {key}.")
            exits[name] = f"{project}_{key}"
            networks[key], service["networks"][key] = {"name": exits[name]}, None
    return exits


def _joins_outside(service: Model) -> bool:
    return not re.match(r"none\Z|service:", str(service.get("network_mode", "none")))


def _tables(model: Model, kind: str) -> list[tuple[str, Model]]:
    found = model.get(kind)
    return [(name, it) for name, it in found.items() if isinstance(it, dict)] if isinstance(found, dict) else []


def _literal(text: str) -> str:
    return text.replace("$", "$$")


# The keys that an untrusted file may have in each of its mappings. `*` is any name.
_ALLOWED = {
    "": "version name services networks volumes secrets configs include",
    "include": "path",
    "networks": "*",
    "networks.*": "name driver internal",
    "volumes": "*",
    "volumes.*": "name driver",
    "secrets": "*",
    "secrets.*": "name file",
    "configs": "*",
    "configs.*": "name file content",
    "services": "*",
    "services.*": (
        "build cap_drop command configs cpus depends_on deploy entrypoint env_file environment expose extends "
        "healthcheck hostname image init labels links mem_limit mem_reservation network_mode networks pids_limit "
        "platform profiles read_only restart secrets shm_size stdin_open stop_grace_period stop_signal tmpfs tty user "
        "volumes working_dir"
    ),
    "services.*.build": "args context dockerfile dockerfile_inline no_cache target",
    "services.*.build.args": "*",
    "services.*.deploy": "resources",
    "services.*.deploy.resources": "limits reservations",
    "services.*.deploy.resources.limits": "cpus memory pids",
    "services.*.deploy.resources.reservations": "cpus memory pids",
    "services.*.env_file": "path required",
    "services.*.environment": "*",
    "services.*.extends": "file service",
    "services.*.labels": "*",
    "services.*.networks": "*",
    "services.*.networks.*": "aliases",
    "services.*.volumes": "type source target read_only volume tmpfs",
    "services.*.volumes.volume": "nocopy",
}
_LISTS_OF_MAPPINGS = ("include", "services.*.env_file", "services.*.volumes")
_OWN_DRIVER = {"networks": "bridge", "volumes": "local"}
# One letter before a colon is a drive.
_VOLUME_NAME = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
# Compose would expand, or fetch, a path that starts like this.
_NOT_LOCAL = re.compile(r"~|github\.com/|[^/]*[:@]")
_ENGINE_LABELS = ("com.docker.", "io.podman.")
_MAX_VALUES = 100_000


def read_model(path: Path) -> Model:
    try:
        model = yaml.safe_load(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Could not read the Compose file {path}: {error}") from None
    if not isinstance(model, dict):
        raise ConfigError(f"{path} is not a Compose file: it should start with `services:`.")
    return model


@dataclass
class Inspection:
    """The check that an untrusted Compose file, and those that it names, give no power over this machine.

    Only known settings are allowed. Each method raises ConfigError at the first thing to refuse.
    """

    folder: Path
    file: Path
    project: str | None = None
    seen: set[Path] = field(default_factory=set)

    def of_file(self, name: Any, where: str) -> None:
        """Check a file as it is written, before Compose reads anything."""
        path = self._inside(name, where)
        if path not in self.seen:
            self.seen.add(path)
            replace(self, file=path).of_model(read_model(path))

    def of_model(self, model: Model) -> None:
        """Check a file's content, or what Compose made of the files, which is what runs, in case it differs."""
        for count, text in enumerate(_scalars(model)):
            if count > _MAX_VALUES:
                self._refuse("the file", "is too large once its anchors are filled in")
            if found := re.search(r"\$[\w{][\w}]*", text.replace("$$", " ")):
                self._refuse(found[0], "reads a variable of this machine (write $$ for a plain $)")
        self._mapping(model, "", "")

    def _mapping(self, written: Any, place: str, where: str) -> None:
        """Check one of the mappings in `_ALLOWED`, and those within it. `where` is `place` with the file's names."""
        table = _long_form(written, place)
        if not isinstance(table, dict):
            raise ConfigError(f"{self.file}: {where} should be a mapping.")
        allowed = _ALLOWED[place].split()
        for key, value in table.items():
            name = "*" if allowed == ["*"] else key
            inner, inner_where = f"{place}.{name}".lstrip("."), f"{where}.{key}".lstrip(".")
            # Compose writes an empty table for some settings that nobody made.
            is_filler = self.project and key in ("ipam", "placement") and value == {}
            # Further down, builders and podman act on extensions.
            holds_anchors = not place and str(key).startswith("x-")
            if not (name in allowed or is_filler or holds_anchors):
                self._refuse(inner_where, "is not among the settings known to be harmless")
            if inner in _LISTS_OF_MAPPINGS:
                if not isinstance(value, str | list | None):
                    raise ConfigError(f"{self.file}: {inner_where} should be a list.")
                for item in [value] if isinstance(value, str) else value or []:
                    self._mapping(item, inner, inner_where)
            elif inner in _ALLOWED:
                self._mapping(value, inner, inner_where)
        self._values(table, place, where)

    def _values(self, table: Model, place: str, where: str) -> None:
        """Check the settings of one mapping that are harmless only with some values."""
        match place:
            case "include":
                self.of_file(table.get("path"), where)
            case "services.*.extends" if "file" in table:
                self.of_file(table["file"], f"{where}.file")
            case "networks.*" | "volumes.*" | "secrets.*" | "configs.*":
                kind, _, name = where.partition(".")
                if "file" in table:
                    self._inside(table["file"], f"{where}.file")
                if table.get("driver") not in (None, _OWN_DRIVER.get(kind)):
                    self._refuse(f"{where}.driver", "can reach outside the project")
                if "name" in table and not (self.project and table["name"] == f"{self.project}_{name}"):
                    self._refuse(f"{where}.name", "is shared with whatever else has that name")
            case "services.*":
                if _joins_outside(table):
                    self._refuse(f"{where}.network_mode", "joins a network outside the project")
                if "build" in table and "image" in table:
                    self._refuse(f"{where}.image", "beside `build` replaces this machine's image of that name")
            case "services.*.build":
                context = self._inside(table.get("context", "."), f"{where}.context", must_be_file=False)
                self._inside(table.get("dockerfile", "Dockerfile"), f"{where}.dockerfile", context, must_be_file=False)
            case "services.*.volumes":
                type_, source = table.get("type"), table.get("source")
                if type_ not in ("volume", "tmpfs") or not (source is None or _VOLUME_NAME.fullmatch(str(source))):
                    self._refuse(where, f"mounts {source or type_!r}, which is not a volume of the project")
            case "services.*.environment" | "services.*.build.args":
                if unset := [name for name, value in table.items() if value is None]:
                    self._refuse(f"{where}.{unset[0]}", "has no value, so it takes this machine's")
            case "services.*.labels":
                if any(str(label).strip().startswith(_ENGINE_LABELS) for label in table):
                    self._refuse(where, "sets a label that belongs to the engine")
            case "services.*.env_file":
                path = self._inside(table.get("path"), where)
                lines = map(str.strip, path.read_text("utf-8", "replace").splitlines())
                if any(line and not line.startswith("#") and ("=" not in line or "$" in line) for line in lines):
                    self._refuse(where, f"names {path}, where a $ or a line with no = reads this machine's variables")

    def _inside(self, value: Any, where: str, base: Path | None = None, *, must_be_file: bool = True) -> Path:
        if not isinstance(value, str) or "\0" in value or "$" in value or _NOT_LOCAL.match(value):
            self._refuse(where, f"names {value!r}, which is not a plain path in the task's folder")
        written = (base or self.file.parent) / value
        path, folder = os.path.abspath(written), os.path.realpath(self.folder)
        # `link/..` is one place to Compose and another to the kernel.
        if not all(Path(os.path.realpath(reading)).is_relative_to(folder) for reading in (path, written)):
            self._refuse(where, f"names {value}, which is outside {self.folder}")
        if must_be_file and not os.path.isfile(path):
            raise ConfigError(f"{self.file}: {where} names {value}, which is not a file.")
        return Path(path)

    def _refuse(self, where: str, why: str) -> NoReturn:
        raise ConfigError(
            f'{self.file}: {where} {why}. Remove it, or pass agent={{"trust_compose": True}} if you trust this file '
            "as you would a script run as root."
        )


def _long_form(value: Any, place: str) -> Any:
    """The mapping that one of Compose's short spellings stands for. Any other value stays as it is."""
    match place, value:
        case "include" | "services.*.env_file", str():
            return {"path": value}
        case "services.*.build", str():
            return {"context": value}
        case "services.*.extends", str():
            return {"service": value}
        case "services.*.volumes", str():
            return {"type": "volume", "source": value.partition(":")[0] if ":" in value else None}
        case "services.*.environment" | "services.*.build.args" | "services.*.labels" | "services.*.networks", list():
            return {entry: entry if "=" in entry else None for entry in map(str, value)}
    return {} if value is None else value


def _scalars(value: Any) -> Iterator[str]:
    """Each value's text. It does not recurse, since an anchor can hold itself."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting.extend(value.values() if isinstance(value, dict) else value)
        yield value if isinstance(value, str) else ""
