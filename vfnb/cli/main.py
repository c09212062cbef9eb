"""The command's entry point and its help. A subcommand's code is imported only when it runs."""

import argparse
import functools
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vfnb.cli.console import Interrupted, ending_on_signals, plain_warnings, report_error, say
from vfnb.support.version import __version__

_ENVIRONMENT = """\
  ENV                      a bundled id, an installed package, a folder or a .py file
  --env.taskset.KEY VALUE  one of the environment's own settings
"""
_SELECTION = """\
  -n N                     only the first N tasks (--select.limit)
  -s                       shuffle them first; --select.seed N
  --select.include.idx I   positions and ranges, such as 3,10:20; also ids, keys and
                           names, --select.exclude.* and --select.skip N
"""
_RUNTIME = """\
  --runtime.KEY VALUE      the sandbox: type (bubblewrap, docker, subprocess), image,
                           memory, allow, mounts, command-timeout and so on
"""
_SYNTAX = """
Any key of a TOML, JSON or YAML config is a flag, with - or _, and flags win over
files. --key=value works too; --no-key switches off; None is null; a list or table
may be JSON; --key @ FILE reads one table. verifiers' eval configs work as they are.
"""

_EVAL = f"""\
Run a model on an environment, saving each episode as it ends.

  vfnb eval trivia --local -n 8 -r 4
  vfnb eval ./my_env -m Qwen/Qwen3-8B --client.base-url http://localhost:8000/v1
  vfnb eval @ eval.toml --sampling.temperature 0.7 --run.name baseline
  vfnb eval --resume runs/baseline

tasks:
{_ENVIRONMENT}\
  --env.agent.max-turns N  limits, timeouts and retries, by role
  --env.agent.harness.id H chat, bash, python or mini-swe-agent
  --env.agent.runtime.KEY  the sandbox: type, image, memory, allow, mounts and so on
  --env.id FLOW            a flow, such as best-of-n
{_SELECTION}\
  -r N                     rollouts of each task (default: 1)
  --workers N              processes that make the episodes (default: only this one)

model:
  -m NAME                  the model; there is no default
  --client.base-url URL    where it is served; else OPENAI_BASE_URL, or OpenAI if
                           OPENAI_API_KEY is set
  --client.api-key-var V   the variable that holds that server's key
  --local                  run a small model here, with no key or server
  --client.dialect D       chat_completions, responses, anthropic_messages or
                           vllm_tokens
  --client.KEY VALUE       headers.NAME, headers-from-env.NAME, timeout, retries,
                           stream, requests-per-minute, prices.input, prices.output,
                           tokens, tokenizer
  --sampling.KEY VALUE     temperature, max-tokens, or any key that the server takes

run:
  -c N                     episodes in flight (default: 64)
  --retries N              how often a failed episode starts afresh
  --budget.tokens N        stop at a cap; also --budget.cost X
  -o DIR, --run.name NAME  the run goes in DIR/NAME (default: runs, a made-up name)
  --resume [RUN]           make only what the run still owes, with its saved config
  --reuse RUN              make a new run that pays only for what RUN did not ask
  --force                  go on although the settings or the environment differ
  --clean                  delete the named run first
  --dry-run                check everything, print the config, call no model

output:
  --no-rich                plain lines in place of the dashboard
  --rich.show-logs         show the log as it grows; -v adds debug messages
  --json                   only the results on stdout, as JSON
{_SYNTAX}
exit status: 0 something was scored; 1 nothing was, or the run failed; 2 a mistake
in the settings; 130 Ctrl-C, with the finished episodes saved.
"""

_REPLAY = f"""\
Score a run's transcripts again, into a new run, with no call to the policy.
It imports the environment that the run's config names, or else ENV.

  vfnb replay runs/baseline
  vfnb replay runs/baseline --taskset.task.rewards.correct.weight 2
  vfnb replay runs/baseline ./my_env_v2

options:
  -n N                     only the first N episodes
  -r N                     score each N times, to see how steady a judge is
  --only unscored          score only what has no score, and copy the rest
  --tasks current          use the environment's tasks as they are now
  --taskset.task.* VALUE   change rewards, metrics and judges
  -c N                     episodes in flight (default: 64)
  -o DIR, --run.name NAME  where the new run goes (default: beside RUN)
  --resume                 finish the replay that --run.name names
  --budget.tokens N        stop at a cap on what judges spend; also --budget.cost X
  --no-rich, --rich.show-logs, -v, --json   as for eval
{_SYNTAX}"""

_VALIDATE = f"""\
Check each task with no policy: its setup runs, its right answer is rewarded, and
doing nothing is not. Judges are called. Exits with 1 unless that holds.

  vfnb validate ./my_env
  vfnb validate @ eval.toml -n 100

options:
{_ENVIRONMENT}{_SELECTION}{_RUNTIME}\
  --only CHECK             setup, gold or noop; also --only-gold and so on
  --reference TEXT         the right reply: a column or a template (default: answer)
  --threshold X            the total reward that counts as right
  -c N                     tasks in flight (default: 64)
  -o DIR, --run.name NAME  save the verdicts in DIR/NAME, where --resume finds them
  --no-rich, --json        no progress; every verdict, as JSON
{_SYNTAX}"""

_AUDIT = f"""\
See whether the rewards can be gamed, by playing worthless episodes beside right
ones on 50 tasks (-n None for all). Real tools are called, and so are judges, 30
to 60 times a task. Exits with 1 if it finds a hole or cannot tell.

  vfnb audit ./my_env
  vfnb audit ./my_env --probes "See above." --reference "<answer>{{answer}}</answer>"

options:
{_ENVIRONMENT}{_SELECTION}{_RUNTIME}\
  --probes TEXT ...        worthless replies of your own
  --reference TEXT         the right reply: a column or a template (default: answer)
  -c N                     tasks in flight (default: 64)
  -o DIR, --run.name NAME  save the episodes in DIR/NAME, where --resume finds them
  --no-rich, --json        no progress; every probe's score, as JSON
{_SYNTAX}"""

_DEBUG = f"""\
Set each task up in its sandbox, as for an agent, and run one command there. No
model is called, and nothing is saved. Exits with 1 if a setup or a command fails.

  vfnb debug ./my_env -n 1 --command "ls -R /app"
  vfnb debug @ eval.toml --script-path check.sh --json

options:
  --command TEXT           a line for sh
  --script-path FILE       or a script, run by sh unless it starts with #!
{_ENVIRONMENT}{_SELECTION}{_RUNTIME}\
  -c N                     tasks in flight (default: 8)
  --json                   each task's exit code and output, as JSON
{_SYNTAX}"""

_OPTIMIZE = f"""\
Search for a better system prompt with GEPA, then compare it with the starting one
on tasks that the search never saw. Needs the optimize extra.

  vfnb optimize ./my_env -m MODEL --reflection-model STRONGER_MODEL --run.name first
  vfnb optimize @ eval.toml --reflection-model STRONGER_MODEL --max-rollouts 2000

tasks:
{_ENVIRONMENT}{_SELECTION}\
  --num-train N            tasks to learn from (default: a third, up to 100)
  --num-val N              tasks that choose the best prompt (a third, up to 30)
  --num-test N             tasks for the final comparison (a third, up to 50)

models:
  -m NAME, --client.KEY, --local, --sampling.KEY   the policy, as for eval
  --reflection-model NAME  the model that writes new prompts
  --reflection-client.KEY  its endpoint, if that is not the policy's
  --reflection.sampling.KEY VALUE
  --reflection-columns A,B task fields or trace.info keys that it sees
                           (default: answer,feedback)

search:
  --initial-prompt TEXT    the prompt to start from (default: the environment's)
  --max-rollouts N         the most episodes, the test's included (default: 500)
  --max-reward X           full marks; nothing is spent on improving what has them
  --batch-size N           train tasks for each reflection (default: 3)
  --seed N                 for the split and the search
  -c N                     episodes in flight (default: 64)
  -o DIR, --run.name NAME  the search goes in DIR/NAME
  --resume                 go on with the named search, given the same settings
  --force                  resume although the model, rewards or limits differ
  --dry-run                check everything, print the split, call no model
  --no-rich, --json        no progress; only the results on stdout, as JSON
{_SYNTAX}"""

_SERVE = f"""\
Make episodes on request, for vf.Remote and for trainers that speak verifiers'
ZeroMQ protocol. A request names its task, model and sampling.

  vfnb serve trivia
  vfnb serve ./my_env --client.base-url http://gpu:8000/v1 --client.api-key-var KEY

options:
{_ENVIRONMENT}\
  --address ADDRESS        tcp://HOST:PORT or ipc://PATH (default: tcp://127.0.0.1:5000)
  --secret-var V           the variable with the secret that clients must share; any
                           address but loopback needs one
  --client.base-url URL    the endpoint that requests may use; without one they may
                           use endpoints on loopback, which get no key
  --client.api-key-var V   the variable that holds its key; also --client.headers.*
  --allow URL,URL          more endpoints, which get the same key and headers
  --local                  instead, run the small model that -m names here
  --workers N              a fixed number of processes; by default there is one, and
                           one more for each --multiplex (128) episodes in flight
  --max-workers N          how far the pool may grow (default: one for each core)
  -c N                     episodes in flight on each worker (default: no limit)
  -v                       say when each worker is ready
{_SYNTAX}"""


class Command(NamedTuple):
    """A subcommand that takes a config. `function` is where in this package its code is."""

    summary: str
    operands: str
    help: str
    function: str


COMMANDS = {
    "eval": Command("run a model on an environment", "[ENV]", _EVAL, "evaluate:eval_command"),
    "replay": Command("score a run again, with no call to the policy", "RUN [ENV]", _REPLAY, "evaluate:replay_command"),
    "validate": Command("check that each task can be solved", "[ENV]", _VALIDATE, "checks:validate_command"),
    "audit": Command("check whether the rewards can be gamed", "[ENV]", _AUDIT, "checks:audit_command"),
    "serve": Command("make episodes on request, for a trainer", "[ENV]", _SERVE, "serve:serve_command"),
    "debug": Command("run a command in each task's sandbox", "[ENV]", _DEBUG, "checks:debug_command"),
    "optimize": Command("search for a better system prompt", "[ENV]", _OPTIMIZE, "optimize:optimize_command"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0] in COMMANDS:
        if not words[1:] or {"-h", "--help"} & set(words):
            print(f"usage: vfnb {words[0]} {COMMANDS[words[0]].operands} [@ FILE] [--key value ...]\n")
            print(COMMANDS[words[0]].help, end="")
            return 0 if words[1:] else 2
        return _finish(COMMANDS[words[0]].function, words[1:])
    parser, _ = _parsers()
    options = parser.parse_args(words)
    if options.command is None:
        parser.print_help()
        return 2
    return _finish(f"commands:{options.command}", options)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser, and each subcommand's. No flag may be abbreviated, or adding one could break a script."""
    parser = argparse.ArgumentParser(
        prog="vfnb",
        description="Build, run and check RL environments for language models.",
        epilog="vfnb COMMAND --help has each one's options. With no key or server, try: vfnb eval trivia --local -n 8",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"vfnb {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    # These are only listed: argparse cannot take keys that depend on the environment.
    for name in COMMANDS:
        subparsers.add_parser(name, help=COMMANDS[name].summary)
    add_parser = functools.partial(subparsers.add_parser, allow_abbrev=False)

    summary = "print a run's results, an episode's transcript, or a folder of runs"
    command = add_parser("show", help=summary, description=f"{summary.capitalize()}. It reads verifiers' runs too.")
    command.add_argument("path", nargs="?", default="runs", help="a run, or a folder of them (default: runs)")
    parts = command.add_mutually_exclusive_group()
    parts.add_argument("--episodes", action="store_true", help="a line for each episode")
    parts.add_argument("-e", "--episode", type=int, metavar="N", help="the transcript of episode N, counted from 0")
    command.add_argument("--filter", metavar="QUERY", help='only episodes that match, as in "reward < 1"')
    command.add_argument("--json", action="store_true", help="print JSON")

    command = add_parser("init", help="start a package with a small working environment in it")
    command.add_argument("name", metavar="NAME", help="the package's name, such as word-games")
    command.add_argument("-p", "--path", default="environments", help="where its folder goes (default: environments)")
    command.add_argument("-T", "--add-tool", action="store_true", help="give the model a tool")
    command.add_argument(
        "-H", "--add-harness", action="store_true", help="add a harness: your own loop around the model"
    )
    command.add_argument(
        "--force", action="store_true", help="replace the files that init writes, if the folder exists"
    )

    command = add_parser("demo", help="run a bundled environment on a small local model")
    command.add_argument("-o", "--output-dir", default="runs", help="where the run is saved (default: runs)")

    command = add_parser("lab", help="copy the tour notebooks to a folder and open JupyterLab")
    command.add_argument("folder", nargs="?", default="vfnb-tour", type=Path, help="default: vfnb-tour")
    command.add_argument("jupyter", nargs=argparse.REMAINDER, help="after the folder, options for JupyterLab")
    command.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    return parser, subparsers.choices


def _finish(function: str, arguments: object) -> int:
    """Import and run a command's function, and turn how it ended into a message and an exit status."""
    # A model may write characters that this terminal's encoding lacks.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        with ending_on_signals(), plain_warnings():
            status: int = pkgutil.resolve_name(f"vfnb.cli.{function}")(arguments)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt as interrupt:
        say("vfnb: interrupted.")
        return 128 + int(interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # As a shell reports SIGPIPE.
    except Exception as error:
        return report_error(error)
