"""Every command, flag and config key is promised for good, and `flags.txt` lists them.

A line may be added to it, but never changed or removed. `python -m tests.cli.test_flags` prints today's list.
"""

import argparse
import re
from pathlib import Path

import pytest

from vfnb.cli import checks, keys, optimize, serve, sources
from vfnb.cli.main import COMMANDS, _parsers, main
from vfnb.loading import settings
from vfnb.rollout.config import Role
from vfnb.scoring import plugged

KEYS = {
    "audit": checks.AuditKeys,
    "debug": checks.DebugKeys,
    "eval": keys.EvalKeys,
    "optimize": optimize.OptimizeKeys,
    "replay": keys.ReplayKeys,
    "serve": serve.ServeKeys,
    "validate": checks.ValidateKeys,
}
ENV_TABLES = {
    "env.<role>": Role,
    "env.score": settings.ScoreConfig,
    "env.task": settings.JudgeTaskConfig,
    "env.taskset.task.judges.<n>": plugged.JudgeConfig,
    "env.taskset.task.metrics.<name>": plugged.MetricConfig,
    "env.taskset.task.rewards.<name>": plugged.RewardConfig,
    "env.taskset.task.stops.<name>": plugged.StopConfig,
}


def key_lines(kind, start):
    """A line for each key, with its default, and one for each of its choices."""
    fields = {field.alias or name: field for name, field in kind.model_fields.items() if not field.exclude}
    for name, field in fields.items():
        inner = keys._fields(kind)[name]
        # Long text is a prompt, whose wording is no promise.
        is_shown = isinstance(field.default, int | float | str) and len(str(field.default)) < 40
        yield f"{start}{name}" + f" = {field.default!r}" * is_shown
        for choices in re.findall(r"Literal\[(.*?)\]", str(field.annotation)):
            yield from (f"{start}{name} may be {choice}" for choice in choices.split(", "))
        if inner and inner is not kind:
            yield from key_lines(inner, f"{start}{name}.")


def parser_lines(parser, start):
    for action in parser._actions:
        if not isinstance(action, argparse._SubParsersAction):
            default = f" = {action.default!r}" if action.default not in (None, argparse.SUPPRESS) else ""
            yield from (f"{start} {word}{default}" for word in action.option_strings or [action.dest.upper()])


def lines():
    parser, commands = _parsers()
    yield from parser_lines(parser, "vfnb")
    for name, command in commands.items():
        yield f"vfnb {name} {COMMANDS[name].operands}" if name in KEYS else f"vfnb {name}"
        yield from key_lines(KEYS[name], f"{name} ") if name in KEYS else parser_lines(command, name)
    for place, kind in ENV_TABLES.items():
        yield from key_lines(kind, f"{place}.")
    yield from (f"env.{name}" for name in settings.COMMON_KEYS)
    yield from (f"env.<role>.client.{name}" for name in settings._CLIENT_KEYS)
    yield from (f"env.id may be {name}" for name in settings._FLOWS)
    yield from (f"switch {name}" for name in sources._SWITCHES)
    yield from (f"alias {old} is {new} = {value!r}" for old, (new, value) in sources._SHORTHANDS.items())
    yield from (f"alias {old} is {new}" for old, new in (sources._SHORT | sources._MOVED).items())
    yield from (f"optimize alias {old} is {new}" for old, new in optimize._VERIFIERS_NAMES.items())


def test_the_flags_are_those_that_were_promised():
    promised, found = set(Path(__file__).with_name("flags.txt").read_text("utf-8").splitlines()), set(lines())
    assert sorted(promised - found) == [], "Scripts and configs rely on these."
    assert sorted(found - promised) == [], "Add these to flags.txt, if they are to stay for good."
    assert KEYS.keys() == COMMANDS.keys()


@pytest.mark.parametrize(
    "words",
    [
        "--no-push --no-server --run.dir a --run.attach None --serve.address None --serve.pool.type static",
        "--sampling.max-completion-tokens 5 --sampling.extra-body.top-k 3",
        "--env.timeout.episode 9 --env.timeout.finalize 9 --env.interception.type elastic",
        "--env.agent.network-notice true --env.agent.deployment.mode colocated --harness.dialect auto",
        "--env.id best-of-n --env.n 2 --env.threshold 0.5",
    ],
)
def test_the_keys_that_no_class_holds_are_taken(vfnb, at, words):
    vfnb("eval", at, words, "--dry-run")


@pytest.mark.parametrize("words", ["validate -v", "audit --rich.show-logs", "debug --no-rich", "serve --json"])
def test_a_flag_that_would_do_nothing_is_refused(vfnb, adds, words):
    assert "There is no setting" in vfnb(words, "adds.py", code=2).err


def test_the_keys_of_json_output_stay(vfnb, at):
    run = "name path state env model mean stderr interval scored unscored failed dropped tasks owed rewards metrics"
    run += " roles truncated input_tokens output_tokens cost causes error notes"
    for words, names in {
        f"eval {at} -n 1 --run.name a": run,
        "replay runs/a": run,
        "show runs/a": run,
        "validate adds.py -n 1": "ok counts path tasks",
        "audit adds.py -n 1": "ok holes findings probes",
        "debug adds.py -n 1 --command true --runtime.type subprocess": "ok tasks",
    }.items():
        found = vfnb(words, "--json").json
        assert set(names.split()) <= found.keys(), words
    row = "task_idx task_key ok reason exit_code stdout stderr truncated error seconds"
    assert set(row.split()) <= found["tasks"][0].keys()


def test_a_flag_cannot_be_abbreviated():
    with pytest.raises(SystemExit, match="2"):
        main(["lab", "--copy"])


def test_the_help_names_only_flags_that_its_command_takes():
    aliases = {*sources._MOVED, *sources._SHORTHANDS, "key"}
    for name, kind in KEYS.items():
        named = re.findall(r"(?<![\w-])--(?:no-)?([a-z-]+)", COMMANDS[name].help)
        assert {word.replace("-", "_") for word in named} - aliases <= keys._fields(kind).keys()


if __name__ == "__main__":
    print(*sorted(set(lines())), sep="\n")
