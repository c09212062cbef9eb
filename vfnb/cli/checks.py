"""`vfnb validate` and `vfnb audit`."""

from collections.abc import Sequence
from typing import TypeVar

from vfnb.checks.audit import findings_of
from vfnb.cli.attend import load_env
from vfnb.cli.console import print_json, reworded, stdout_kept_clear
from vfnb.cli.keys import AuditKeys, DebugKeys, ValidateKeys, checked, fill_in_headers, only_for_eval, selected
from vfnb.cli.sources import Sources, has, without_eval_keys, without_hosted
from vfnb.loading.settings import EVERY_ROLE
from vfnb.records.errors import ConfigError
from vfnb.support.concurrency import wait

KeysT = TypeVar("KeysT", ValidateKeys, AuditKeys, DebugKeys)


def validate(arguments: Sequence[str]) -> int:
    keys, sources = read_keys(ValidateKeys, arguments)
    if "output_dir" in sources.flags and keys.run.name is None:
        raise ConfigError("-o needs --run.name NAME: a validation is saved only under a name.")
    with stdout_kept_clear(keys.as_json):
        env = load_env(keys.env)
        env.tasks = selected(env.tasks, keys.select, sources)
        checking = env.validate(
            only=keys.only,
            reference=keys.reference,
            threshold=keys.threshold,
            concurrency=keys.max_concurrent,
            name=keys.run.name,
            output_dir=keys.output_dir,
            resume=keys.resume,
            progress=keys.rich is not None,
        )
        found = wait(checking)
    if keys.as_json:
        tasks = found.to_frame().to_dict("records")
        print_json({"ok": found.ok, "counts": found.counts, "path": found.path, "tasks": tasks})
    else:
        print(reworded(repr(found)))
    return 0 if found.ok else 1


def audit(arguments: Sequence[str]) -> int:
    keys, sources = read_keys(AuditKeys, arguments)
    # `-n None` asks for all.
    has_limit = keys.select.limit is not None or has(sources.flags, "select.limit")
    with stdout_kept_clear(keys.as_json):
        env = load_env(keys.env)
        env.tasks = selected(env.tasks, keys.select, sources)
        checking = env.audit(
            **({"n": None} if has_limit else {}),
            probes=keys.probes,
            reference=keys.reference,
            concurrency=keys.max_concurrent,
            progress=keys.rich is not None,
        )
        found = wait(checking)
    if keys.as_json:
        findings = [{"level": finding.level, "text": finding.text} for finding in findings_of(found)]
        probes = found.to_frame().to_dict("records")
        print_json({"ok": found.ok, "holes": found.holes, "findings": findings, "probes": probes})
    else:
        print(reworded(repr(found)))
    return 0 if found.ok else 1


def read_keys(kind: type[KeysT], arguments: Sequence[str]) -> tuple[KeysT, Sources]:
    sources = Sources.read(arguments, EVERY_ROLE)
    sources.take_environment()
    sources.require(["env", "select"])
    sources.files = [without_eval_keys(file) for file in sources.files]
    if sources.saved:
        sources.saved.table = without_eval_keys(sources.saved.table)
    sources.ignore_in_configs(only_for_eval(kind))
    table = without_hosted(sources.table())
    fill_in_headers(table)
    return checked(kind, table), sources
