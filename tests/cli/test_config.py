import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.support import run_python


@pytest.fixture
def config(vfnb, monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY", raising=False)
    return lambda *parts: vfnb("eval", *parts, "--dry-run").json


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("e.toml", 'num_rollouts = 3\n[sampling]\ntemperature = 0.5\ntop_p = "None"\n[env.taskset]\nsize = 2'),
        ("e.json", '{"group_size": 3, "sampling": {"temperature": 0.5, "top_p": null}, "taskset": {"size": 2}}'),
        ("e.yaml", "rollouts_per_example: 3\nsampling: {extra_body: {temperature: 0.5}}\nenv:\n  taskset: {size: 2}"),
    ],
)
def test_each_format_and_alias_gives_the_same_config(config, at, name, text):
    Path(name).write_text(text)
    found = config(at, f"@ {name}")
    assert (found["num_rollouts"], found["sampling"], found["vfnb"]["num_tasks"]) == (3, {"temperature": 0.5}, 2)


def test_an_empty_list_in_a_yaml_file_stays_a_list(config, at):
    Path("stop.yaml").write_text("[]")
    assert config(at, "--sampling.stop @ stop.yaml")["sampling"] == {"stop": []}


def test_a_flag_of_evals_with_no_value_is_not_ignored_by_another_command(vfnb, adds):
    assert "There is no setting --model" in vfnb("validate adds.py -m", code=2).err


def test_flags_win_over_files_wherever_they_stand_and_later_files_over_earlier(config, at):
    Path("a.toml").write_text("num_rollouts = 2\nmax_concurrent = 2\n[sampling]\nmax_tokens = 5\nseed = 1\ntop_k = 3")
    Path("b.toml").write_text("max_concurrent = 7\n[sampling]\nmax_completion_tokens = 6")
    Path("s.yaml").write_text("seed: 9")
    found = config(at, "-r 4 --sampling @ s.yaml --no-push @ a.toml @b.toml --sampling.top-k None")
    assert (found["num_rollouts"], found["max_concurrent"], found["sampling"]) == (4, 7, {"max_tokens": 6, "seed": 9})


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--num_rollouts=2", "num_rollouts", 2),
        ("-r2", "num_rollouts", 2),
        ("--num-tasks 2", "select.limit", 2),
        ("--shuffle --select.seed 4", "select.seed", 4),
        ("-s false", "select.shuffle", False),
        ("-s --no-select.shuffle", "select.shuffle", False),
        ("-s --select.no-shuffle", "select.shuffle", False),
        ("--select.include.idx 0,2:4", "select.include.idx", [0, "2:4"]),
        ("--select.exclude.ids t1 t2", "select.exclude.ids", ["t1", "t2"]),
        ('--select.include {"idx":[1]}', "select.include.idx", [1]),
        ("--sampling.frequency-penalty -0.5", "sampling.frequency_penalty", -0.5),
        ("--sampling.reasoning-effort none", "sampling.reasoning_effort", "none"),
        ('--sampling.stop ["a"]', "sampling.stop", ["a"]),
        ("--sampling.logprobs True", "sampling.logprobs", True),
        ("--budget.tokens 50", "budget.tokens", 50),
        ("--budget.tokens 50 --no-budget", "budget", None),
        ("--retries 2", "retries.max_retries", 2),
        ("--client.retries 0", "client.retries", {"max_retries": 0}),
        ("--client.timeout.read 5", "client.timeout", 5),
        ("--client.dialect responses", "client.dialect", "responses"),
        ("--client.type train", "client.dialect", "vllm_tokens"),
        ("--client.type train --client.renderer-model-name base", "client.tokenizer", "base"),
        ("--client.tokens", "client.tokens", True),
        ("--env.agent.harness.dialect responses", "client.dialect", "responses"),
        ("--client.api-key-var PRIME_API_KEY", "client.api_key_var", None),
        ("--client.headers.X-My_Team blue", "client.headers", {"X-My_Team": None}),
        ("--env.taskset.size 3", "env.taskset.size", 3),
        ("--run.name a --run.dir b", "run.name", "b"),
    ],
)
def test_a_flag_sets_its_key(config, at, flags, key, value):
    found = config(at, flags)
    for part in key.split("."):
        found = found[part]
    assert found == value


def test_the_environment_may_stand_after_a_flag(config, adds, endpoint):
    found = config(f"-s --env.taskset.size 2 adds.py -m m --client.base-url {endpoint.url}")
    assert (found["select"]["shuffle"], found["vfnb"]["num_tasks"]) == (True, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--modle x", "no setting --modle. Did you mean '--model'?"),
        ("--base-url x", "Did you mean '--client.base-url'?"),
        ("--select.limt 1", "Did you mean '--select.limit'?"),
        ("--temperature 1", "Did you mean '--sampling.temperature'?"),
        ("--env.taskset.sise 1", "Did you mean 'size'?"),
        ("--client.api-key hunter2", "--client.api-key-var"),
        ("--client.api-key-var sk-hunter2", "names of environment variables"),
        ("--client.api-key-var NO_SUCH_KEY", "NO_SUCH_KEY, which is not set"),
        ("-r", "--num-rollouts needs a value"),
        ("-r many", "--num-rollouts: Input should be a valid integer"),
        ("-n 0", "--select.limit"),
        ("-x", "no flag -x"),
        ("--sampling 3", "--sampling: "),
        ("--sampling.extra-body x", "sampling['extra_body'] must be a dict"),
        ("--env 3", "--env: "),
        ("--select.include.idx 5:2", "idx cannot hold"),
        ("--push", "uploads nothing. Pass --no-push"),
        ("--run.attach r1", "hosted run"),
        ("--serve.address tcp://x", "--serve.address None"),
        ("--client.type train --client.base-url None", "needs --client.base-url"),
        ("--local", "takes no base URL"),
        ("--resume", "--resume needs a run"),
        ("--clean", "--clean needs a run"),
        ("--run.name a --resume --clean", "one of the two"),
        ("--run.name a/b", "--run.name 'a/b' must be a plain folder name"),
        ("--sampling.n 2", "Use -r."),
        ("--sampling.model x", "Name the model with -m."),
        ("--sampling.stream true", "Use --client.stream."),
        ("--sampling.api-key hunter2", "Use --client.api-key-var."),
        ("--sampling.base-url x", "Put it in --client.base-url."),
        ("--sampling.tools []", "come from the environment"),
        ("--harness.id bash --runtime.type subprocess --runtime.image x", "use --runtime.type docker"),
        ("--runtime.type modal", "--runtime.type module:Class"),
        ("--workers 0", "--workers: "),
        ("stray", "no flag takes"),
        ("@", "needs a file"),
        ("@ broke.toml", "broke.toml cannot be read: No such file"),
        ("@ broken.toml", "not valid TOML"),
        ("@ broken.yaml", "not valid YAML"),
        ("@ list.json", "must hold a table"),
        ("@ adds.py", "must be a .toml"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(vfnb, at, endpoint, flags, message):
    Path("broken.toml").write_text("a = ")
    Path("broken.yaml").write_text('client: {headers: {A: "hunter2}')
    Path("list.json").write_text("[]")
    err = vfnb("eval", at, flags, code=2).err
    assert (message in err, err.count("\n"), "hunter2" in err) == (True, 1, False), err
    assert (endpoint.requests, Path("runs").exists()) == (0, False)


WORDS = [
    *("@", "-n", "-s", "-r", "1", "None", "{}", "[1]", "x", "--no-", "--run", "--run.name", "--client", "--rich"),
    *("--select", "--select.include", "--client.headers", "--client.headers.A", "--resume", "--env", "--env.taskset"),
    *("--budget", "--retries", "--sampling", "--client.timeout", "--no-client", "--no-run", "-o", "--timeout", "-"),
]


@given(words=st.lists(st.sampled_from(WORDS), max_size=4))
def test_no_command_line_gives_a_traceback(at, capsys, words):
    from vfnb.cli.main import main

    assert main(["eval", *at.split(), "--dry-run", *words]) in (0, 2), capsys.readouterr().err


def test_there_is_no_default_model_or_endpoint(vfnb, adds, monkeypatch):
    assert "Name the model with -m" in vfnb("eval adds.py --dry-run", code=2).err
    assert "Say where m is served" in vfnb("eval adds.py -m m --dry-run", code=2).err
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-only")
    monkeypatch.setenv("PRIME_API_KEY", "for-another-host")
    assert "Say where a/b is served" in vfnb("eval adds.py -m a/b --dry-run", code=2).err
    refusal = vfnb("eval adds.py -m m --client.api-key-var PRIME_API_KEY --dry-run", code=2)
    assert "needs --client.base-url" in refusal.err


def test_a_key_goes_only_where_it_was_named_for(vfnb, at, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-only")
    monkeypatch.setenv("MY_KEY", "the-named-key")
    vfnb("eval", at, "-n 1")
    vfnb("eval", at, "-n 1 --client.api-key-var MY_KEY --run.name a")
    other_host = endpoint.url.replace("127.0.0.1", "localhost")
    moved = vfnb(f"eval @ runs/a/configs/resolved/eval.json --client.base-url {other_host}")
    assert [headers.get("Authorization") for headers in endpoint.headers] == [None, "Bearer the-named-key", None]
    assert "api_key_var went with another host" in moved.err


def test_the_local_model_needs_no_name_or_key(config, adds):
    found = config("adds.py --local")
    assert (found["model"], found["client"]) == (vf.Model.local().name, {"type": "local"})


def test_a_dry_run_calls_nothing_and_its_config_runs_in_its_folder(vfnb, at, endpoint):
    done = vfnb("eval", at, "-n 2 --dry-run")
    (file,) = Path("runs").glob("*/configs/resolved/eval.json")
    assert (endpoint.requests, json.loads(file.read_text()), f"vfnb eval @ {file}" in done.err) == (0, done.json, True)
    vfnb(f"eval @ {file}")
    assert (len(vf.open_run(file.parents[2])), len(list(Path("runs").iterdir()))) == (2, 1)


def test_a_config_copied_into_a_project_does_not_make_the_project_a_run(vfnb, at):
    vfnb("eval", at, "-n 1 --run.name a")
    shutil.copytree("runs/a/configs", "configs")
    vfnb("eval @ configs/resolved/eval.json")
    assert (len(list(Path("runs").iterdir())), Path("traces.jsonl").exists()) == (2, False)


@pytest.mark.parametrize("command", ["eval", "replay", "validate", "audit", "debug", "serve", "optimize"])
def test_help_shows_usage_and_an_example(vfnb, command):
    assert f"\n  vfnb {command} " in vfnb(command, "--help").out
    assert vfnb(command, code=2).out.startswith(f"usage: vfnb {command}")


def test_a_mistyped_command_gets_the_list_of_commands(vfnb, capsys):
    with pytest.raises(SystemExit, match="2"):
        vfnb("evl")
    assert "eval" in capsys.readouterr().err.partition("choose from")[2]


def test_help_imports_nothing_heavy():
    script = "from vfnb.cli.main import main; main(['eval', '-h']); print({'pydantic', 'rich'} & set(sys.modules))"
    assert run_python(script).stdout.endswith("set()\n")
